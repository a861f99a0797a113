//! `outbox.on_sent`.

use testkit::Reply;

use super::{APPLY, App, EVENTS};
use crate::{
    outbox::{body, refusal},
    support::locking,
};

#[tokio::test]
async fn only_a_send_changes_the_applications_columns_and_now_is_in_its_zone() {
    for hold in ["50ms", "0"] {
        let app = App::with(&format!("{EVENTS}, ('refused', 'NEW'), ('later', 'NEW')")).await;
        app.db.execute("ALTER TABLE events ADD touched DATETIME NULL ON UPDATE CURRENT_TIMESTAMP").await;
        app.hook.script(|request| match body(request).as_str() {
            "refused" => Reply::status(422),
            "later" => Reply::status(500).retry_after(600),
            _ => Reply::ok(),
        });
        app.adopt(APPLY).await.expect_success();
        let _relay = app.relay().set("database.time_zone", "Asia/Seoul").set("dispatch.hold", hold).start().await;

        app.wait_until_none("relay_status = 'PENDING' AND relay_last_error IS NULL").await;

        assert_eq!(
            app.db.query::<String>("SELECT body FROM events WHERE touched IS NOT NULL ORDER BY 1").await,
            ["a", "b"]
        );
        let is_now = |time: &str| format!("IFNULL(ABS(TIMESTAMPDIFF(MINUTE, {time})) < 30, FALSE)");
        let sql = format!(
            "SELECT body, status, {}, {} FROM events WHERE body <> 'old' ORDER BY id",
            is_now("published_at, UTC_TIMESTAMP() + INTERVAL 9 HOUR"),
            is_now("relay_updated_at, NOW()")
        );
        let row = |body: &str, status: &str, is_stamped| (body.to_owned(), status.to_owned(), is_stamped, true);
        let expected =
            [row("a", "DONE", true), row("b", "DONE", true), row("refused", "NEW", false), row("later", "NEW", false)];
        assert_eq!(app.db.query::<(String, String, bool, bool)>(&sql).await, expected);
    }
}

#[tokio::test]
async fn a_row_that_the_application_holds_holds_up_no_other() {
    for on_sent in ["delete", "status = 'DONE' -- as the old sender did"] {
        let app = App::with(EVENTS).await;
        app.adopt(&[APPLY, &["--on-sent", on_sent]].concat()).await.expect_success();
        let held = locking(&app.db, "events WHERE id IN (1, 2)").await;
        let relay = app.relay().start().await;

        app.wait_until_none("status = 'NEW' AND id <> 2").await;
        assert_eq!(app.bodies(), ["b"]);
        drop(held);

        app.wait_until_none("status = 'NEW'").await;
        assert_eq!(app.bodies(), ["b", "a"]);
        assert!(!relay.logs().contains("ERROR"), "{}", relay.logs());
    }
}

#[tokio::test]
async fn a_mark_that_the_table_refuses_is_tried_again_and_the_row_is_not_sent_again() {
    let app = App::with(EVENTS).await;
    app.adopt(APPLY).await.expect_success();
    let relay = app.relay().set("outbox.on_sent", "status = 'LONGER THAN THE COLUMN'").start().await;

    relay.wait_for_log("cannot write the row's result").await;
    assert_eq!(app.db.value::<u64>("SELECT COUNT(*) FROM events WHERE status = 'NEW'").await, 2);
    app.db.execute("ALTER TABLE events MODIFY status VARCHAR(30) NOT NULL").await;

    app.wait_until_none("status = 'NEW'").await;
    assert_eq!(app.sorted_bodies(), ["a", "b"]);
}

#[tokio::test]
async fn a_mark_that_cannot_run_stops_the_start() {
    let app = App::with(EVENTS).await;
    app.adopt(APPLY).await.expect_success();
    app.db.revoke("DELETE ON *").await;
    for (on_sent, fix) in [
        ("statsu = 'DONE'", "statsu"),
        ("status = ?", "no parameter"),
        ("status = 'DONE'; DROP TABLE events", "write it as"),
        ("delete", "grant DELETE"),
    ] {
        let error = refusal(&app.relay().set("outbox.on_sent", toml::Value::from(on_sent))).await;
        assert!(error.contains("outbox.on_sent does not run") && error.contains(fix), "{error}");
    }
}
