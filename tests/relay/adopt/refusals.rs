//! Tables and flags that cannot work.

use testkit::Mysql;

use super::{App, EVENTS};

const DELETES_ITS_ROW: &str =
    "BEGIN; INSERT INTO events (id, body) VALUES (9, 'gone'); DELETE FROM events WHERE id = 9; COMMIT";

#[tokio::test]
async fn a_table_that_cannot_work_gets_a_statement_that_makes_it_work() {
    for definition in [
        "(payload TEXT)",
        "(a INT, b INT, payload TEXT, PRIMARY KEY (a, b))",
        "(a INT AUTO_INCREMENT, b INT, payload TEXT, PRIMARY KEY (a, b))",
        "(a DECIMAL(30) PRIMARY KEY, payload TEXT)",
        "(id SERIAL PRIMARY KEY, payload TEXT) ENGINE = MyISAM",
    ] {
        let app = App::with(&format!("CREATE TABLE events {definition}")).await;

        let refused = app.adopt(&["--apply"]).await;

        assert!(refused.code == Some(1) && !app.config.exists(), "{refused:?}");
        app.db.execute(&refused.stderr[refused.stderr.find("ALTER TABLE").unwrap()..]).await;
        app.adopt(&["--apply"]).await.expect_success();
    }
}

#[tokio::test]
async fn a_wrong_table_or_flag_is_named_and_changes_nothing() {
    let app = App::with(&format!("{EVENTS}; CREATE VIEW seen AS SELECT * FROM events")).await;
    app.outbox.relay().output(&["migrate"]).await.expect_success();
    app.db.execute("CREATE TABLE taken (id SERIAL PRIMARY KEY, relay_status INT)").await;
    let definition = app.definition().await;
    for (arguments, reason) in [
        (&["absent"][..], "check its name"),
        (&["seen"], "is a view"),
        (&["outbox"], "the relay's own table"),
        (&["taken"], "rename it"),
        (&["events", "--payload", "bdoy"], "name one of: id, event_type, body"),
        (&["events", "--key", "body"], "cannot order rows"),
        (&["events", "--pending", "statsu = 1"], "--pending does not run"),
        (&["events", "--pending", "TRUE); DROP TABLE events; SELECT (1"], "--pending does not run"),
        (&["events", "--pending", "status = 0"], "of another type"),
        (&["events", "--on-sent", "status = 'LONGER THAN THE COLUMN'"], "--on-sent does not run"),
        (&["events", "--on-sent", "remove"], "--on-sent does not run"),
    ] {
        let output = app.command().output(&[&["adopt", "--apply"], arguments].concat()).await;
        assert!(output.code == Some(1) && output.stderr.contains(reason), "{output:?}");
    }
    assert!(app.definition().await == definition && !app.config.exists());
}

#[tokio::test]
async fn a_writer_that_deletes_its_row_at_once_is_found_by_adopt_and_by_a_running_relay() {
    // The search reads the whole binlog, which other tests would make long.
    let server = Mysql::dedicated().start().await;
    let app = App::on(&server, &format!("{EVENTS}; {DELETES_ITS_ROW}")).await;
    let refused = app.adopt(&[]).await;
    assert!(refused.code == Some(1) && refused.stderr.contains("remove-after-insert=false"), "{refused:?}");

    app.db.execute("BEGIN; INSERT INTO events (body) VALUES ('kept'); DELETE FROM events WHERE id = 1; COMMIT").await;
    app.adopt(&["--apply", "--pending", "status = 'NEW'", "--on-sent", "delete"]).await.expect_success();
    let relay = app.relay().start().await;
    app.db.execute("BEGIN; INSERT INTO events (body) VALUES ('kept'); DELETE FROM events WHERE id = 3; COMMIT").await;
    app.wait_until_all_are_sent().await;
    assert_eq!(relay.metric("vanished_rows_total", &[]).await, 0.0);

    app.db.execute(DELETES_ITS_ROW).await;
    assert!(relay.wait_for_log("rows are lost").await.contains("ERROR"));
    relay.wait_for_metric("vanished_rows_total", &[], 1.0).await;
}

#[tokio::test]
async fn doctor_names_all_that_a_table_lacks_and_points_to_adopt() {
    let app = App::with(EVENTS).await;
    let command = app.outbox.relay().set("outbox.table", "events").set("outbox.columns.id", "id");

    let said = command.output(&["doctor"]).await.stdout;

    let names = ["`retry_count`", "`next_retry_at`", "`last_error`", "`created_at`", "`updated_at`", "ADD INDEX"];
    assert!(names.iter().all(|name| said.contains(name)) && said.contains("outbox-relay adopt events"), "{said}");
}
