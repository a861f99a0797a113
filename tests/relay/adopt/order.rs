//! Order per key on an adopted table.

use std::collections::HashMap;

use futures_util::future::join_all;
use testkit::Reply;

use super::App;
use crate::outbox::body;

const WITH_UUIDS: &str =
    "CREATE TABLE events (id CHAR(32) PRIMARY KEY, aggregate_id VARCHAR(255), payload TEXT, created_at DATETIME)";

/// Rows whose payload is their key and their number.
fn rows(numbers: std::ops::Range<u32>, time: impl Fn(u32) -> String) -> String {
    let row = |n| format!("(LEFT(SHA2({n}, 256), 32), {0}, '{0} {n}', {1})", n % 3, time(n));
    format!("INSERT INTO events VALUES {}", numbers.map(row).collect::<Vec<_>>().join(", "))
}

#[tokio::test]
async fn rows_with_uuids_go_in_the_order_of_their_inserts_through_retries_and_two_relays() {
    for (on_sent, hold) in [("delete", "50ms"), ("none", "0")] {
        let app = App::with(WITH_UUIDS).await;
        app.db.execute(&rows(0..60, |n| format!("NOW() + INTERVAL {n} SECOND"))).await;
        let flags = ["--apply", "--pending", "TRUE", "--key", "aggregate_id", "--on-sent", on_sent];
        let said = app.adopt(&flags).await.expect_success().stdout;
        assert!(said.contains("Writes are blocked") && said.contains("LAST_INSERT_ID()"), "{said}");
        let mut random = fastrand::Rng::with_seed(1);
        app.hook.script(move |_| Reply::status(if random.u8(..15) == 0 { 500 } else { 200 }));
        let command = app.relay().set("retry.backoff", "[]").set("retry.slow_lane", "10ms").set("dispatch.hold", hold);

        app.db.execute(&rows(60..120, |_| "NOW()".into())).await;
        let _relays = join_all([command.start(), command.start()]).await;
        app.db.execute(&rows(120..180, |_| "NOW()".into())).await;

        app.wait_until_all_are_sent().await;
        let mut by_key: HashMap<u32, Vec<u32>> = HashMap::new();
        for request in app.hook.requests().iter().filter(|request| request.reply.is_success()) {
            let numbers: Vec<u32> = body(request).split(' ').map(|number| number.parse().unwrap()).collect();
            by_key.entry(numbers[0]).or_default().push(numbers[1]);
        }
        assert_eq!(by_key, (0..3).map(|key| (key, (key..180).step_by(3).collect())).collect());
    }
}

#[tokio::test]
async fn a_guessed_key_never_makes_writers_wait_and_can_be_added_later() {
    let app = App::with(WITH_UUIDS).await;

    let said = app.adopt(&["--apply"]).await.expect_success().stdout;
    assert!(said.contains("give --key aggregate_id") && !app.config_text().contains("ordering_key"), "{said}");
    assert!(!app.definition().await.contains("AUTO_INCREMENT"));

    let of_one_key = |rows: String| rows.replace(", 1, '", ", 0, '").replace(", 2, '", ", 0, '");
    app.db.execute(&of_one_key(rows(0..15, |n| format!("NOW() + INTERVAL {n} SECOND")))).await;

    app.adopt(&["--apply", "--key", "aggregate_id"]).await.expect_success();
    let _relay = app.relay().start().await;
    app.db.execute(&of_one_key(rows(15..30, |_| "NOW()".into()))).await;
    app.wait_until_all_are_sent().await;
    assert_eq!(app.bodies(), (0..30).map(|n| format!("{} {n}", n % 3)).collect::<Vec<_>>());
}
