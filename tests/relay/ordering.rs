//! Rows with one `ordering_key` go one at a time, in id order.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use testkit::{FakeWebhook, Gate, Reply};

use crate::outbox::{Outbox, StatementLog, body, with_webhook};

fn keyed(payload: &str) -> String {
    format!("payload = '{payload}', ordering_key = 'k'")
}

#[tokio::test]
async fn a_key_waits_for_its_head_across_retries_while_other_rows_flow() {
    let outbox = Outbox::new().await;
    let gate = Gate::closed();
    outbox.hook.reply_next([Reply::status(500), Reply::ok().held_by(&gate)]);
    let command = outbox.relay_without_polls().set("retry.backoff", r#"["100ms"]"#);
    let _relay = command.set("dispatch.timeout", "40s").start().await;

    outbox.insert_many(3, "payload, ordering_key", "n, 'k'").await;
    outbox.hook.wait_for_requests(2).await;
    for other in ["ordering_key = 'K'", "ordering_key = NULL", "ordering_key = ''"] {
        let id = outbox.insert(&format!("payload = 'other', {other}")).await;
        outbox.wait_for_status(id, "SENT").await;
    }
    assert_eq!(outbox.count("status = 'PENDING' AND retry_count = 0").await, 2);
    gate.open();

    outbox.wait_for_count("status = 'SENT'", 6).await;
    assert_eq!(outbox.bodies(), ["0", "0", "other", "other", "other", "1", "2"]);
}

#[tokio::test]
async fn several_relays_keep_each_key_in_order_through_failures() {
    const KEYS: usize = 12;
    const ROWS_A_KEY: usize = 25;
    const REPLY_DELAY: Duration = Duration::from_millis(3);
    let outbox = Outbox::new().await;
    let mut random = fastrand::Rng::with_seed(5);
    outbox.hook.script(move |_| Reply::status(if random.u8(..10) == 0 { 503 } else { 200 }).after(REPLY_DELAY));
    let command = outbox.relay_without_polls().set("retry.backoff", "[]").set("retry.slow_lane", "20ms");
    let _relays = join_all((0..3).map(|_| command.start())).await;

    let write = async |key| {
        for step in 0..ROWS_A_KEY {
            let sql = format!("INSERT INTO outbox (payload, ordering_key) VALUES ('[{key}, {step}]', 'key {key}')");
            outbox.db.execute(&sql).await;
        }
    };
    join_all((0..KEYS).map(write)).await;

    outbox.wait_for_count("status = 'SENT'", KEYS * ROWS_A_KEY).await;
    let mut keys = HashMap::new();
    for request in outbox.hook.requests() {
        let (key, step): (usize, usize) = serde_json::from_slice(&request.body).unwrap();
        let (next, free_at) = keys.entry(key).or_insert((0, request.arrived));
        assert_eq!(step, *next, "key {key}");
        assert!(request.arrived >= *free_at, "two rows of key {key} were in flight");
        *next += usize::from(request.reply.is_success());
        *free_at = request.arrived + REPLY_DELAY;
    }
    assert!(keys.len() == KEYS && keys.values().all(|(next, _)| *next == ROWS_A_KEY));
}

#[tokio::test]
async fn a_backlog_of_many_keys_drains_in_order() {
    let outbox = Outbox::new().await;
    outbox.insert_many(2400, "payload, ordering_key", "n, n MOD 800").await;

    let _relay = outbox.relay().set("dispatch.max_in_flight", 300).start().await;

    outbox.wait_for_count("status = 'SENT'", 2400).await;
    let mut numbers: Vec<usize> = outbox.bodies().iter().map(|body| body.parse().unwrap()).collect();
    numbers.sort_by_key(|n| n % 800);
    let in_order: Vec<_> = (0..800).flat_map(|key| [key, key + 800, key + 1600]).collect();
    assert_eq!(numbers, in_order);
}

#[tokio::test]
async fn a_lower_id_that_commits_late_waits_for_the_row_in_flight_and_then_goes_first() {
    let outbox = Outbox::new().await;
    let gate = Gate::closed();
    outbox.hook.reply_next([Reply::status(500).held_by(&gate)]);
    let command = outbox.relay_without_polls().set("retry.backoff", r#"["10ms"]"#).set("dispatch.timeout", "40s");
    let _relays = [command.start().await, command.start().await];
    let mut slow_writer = outbox.db.conn().await;
    let begin = format!("BEGIN; INSERT INTO outbox SET {}", keyed("late"));
    slow_writer.query_drop(begin).await.unwrap();
    outbox.insert(&keyed("second")).await;
    outbox.insert(&keyed("third")).await;
    outbox.hook.wait_for_requests(1).await;

    slow_writer.query_drop("COMMIT").await.unwrap();
    outbox.wait_for_error(1, "BLOCKED").await;
    assert_eq!(outbox.bodies(), ["second"]);
    gate.open();

    outbox.wait_for_count("status = 'SENT'", 3).await;
    assert_eq!(outbox.bodies(), ["second", "late", "second", "third"]);
}

#[tokio::test]
async fn the_next_row_goes_without_a_poll_once_the_head_has_failed_or_expired() {
    let cases =
        [(422, "", "FAILED"), (500, "", "FAILED"), (200, ", expires_at = NOW() - INTERVAL 1 SECOND", "EXPIRED")];
    let outbox = Outbox::new().await;
    outbox.hook.script(|request| Reply::status(body(request).parse().unwrap_or(200)));
    let command = outbox.relay_without_polls().set("retry.backoff", r#"["10ms"]"#);
    let _relay = command.set("retry.slow_lane", 0).start().await;

    for (head, (reply, more, end)) in (10..).step_by(2).zip(cases) {
        let sql = format!(
            "BEGIN; INSERT INTO outbox SET id = {head}, {}{more}; INSERT INTO outbox SET id = {head} + 1, {}; COMMIT",
            keyed(&reply.to_string()),
            keyed("next")
        );
        outbox.db.execute(&sql).await;

        outbox.wait_for_status(head + 1, "SENT").await;
        assert_eq!(outbox.state(head).await.status, end);
    }
    assert_eq!(outbox.bodies(), ["422", "next", "500", "500", "next", "next"]);
}

#[tokio::test]
async fn the_next_row_goes_once_a_waiting_head_is_deleted_or_ended_by_hand() {
    let outbox = Outbox::new().await;
    let _relay = outbox.relay().set("poller.interval", "100ms").start().await;

    for removal in ["DELETE FROM outbox", "UPDATE outbox SET status = 'FAILED'"] {
        let head = outbox.insert(&format!("{}, deliver_at = NOW() + INTERVAL 1 HOUR", keyed("head"))).await;
        let next = outbox.insert(&keyed("next")).await;
        outbox.wait_for_error(next, "BLOCKED").await;

        outbox.db.execute(&format!("{removal} WHERE id = {head}")).await;

        outbox.wait_for_status(next, "SENT").await;
    }
    assert_eq!(outbox.bodies(), ["next", "next"]);
}

#[tokio::test]
async fn a_blocked_row_expires_at_its_own_time() {
    let outbox = Outbox::new().await;
    let _relay = outbox.relay_without_polls().start().await;
    outbox.insert(&format!("{}, deliver_at = NOW() + INTERVAL 1 HOUR", keyed("head"))).await;

    let id = outbox.insert(&format!("{}, expires_at = NOW(6) + INTERVAL 1 SECOND", keyed("next"))).await;

    outbox.wait_for_status(id, "EXPIRED").await;
    assert!(outbox.bodies().is_empty());
}

#[tokio::test]
async fn a_head_whose_relay_was_killed_goes_again_before_the_next_row() {
    let outbox = Outbox::new().await;
    outbox.hook.reply_next([Reply::hang()]);
    let command = outbox.relay().set("dispatch.timeout", "2s").set("dispatch.lease", "4s");
    let command = command.set("poller.head_start", 0).set("retry.backoff", r#"["10ms"]"#);
    let first = command.start().await;
    outbox.insert_many(2, "payload, ordering_key, deliver_at", "n, 'k', NOW() - INTERVAL 1 SECOND").await;
    outbox.hook.wait_for_requests(1).await;

    first.kill().await;
    let _second = command.start().await;

    outbox.wait_for_count("status = 'SENT'", 2).await;
    assert_eq!(outbox.bodies(), ["0", "0", "1"]);
}

#[tokio::test]
async fn a_key_holds_across_destinations() {
    let (outbox, other, gate) = (Outbox::new().await, FakeWebhook::start(), Gate::closed());
    outbox.hook.always(Reply::ok().held_by(&gate));
    let command = outbox.relay_without_polls().set("dispatch.timeout", "40s");
    let _relay = with_webhook(command, "other", &other.url()).start().await;

    outbox.insert(&keyed("head")).await;
    let next = outbox.insert(&format!("{}, destination = 'other'", keyed("next"))).await;
    outbox.wait_for_error(next, "BLOCKED").await;
    assert!(other.requests().is_empty());
    gate.open();

    outbox.wait_for_status(next, "SENT").await;
    assert_eq!(other.requests().len(), 1);
}

#[tokio::test]
async fn thousands_of_rows_behind_one_key_cost_a_poll_nothing() {
    let log = StatementLog::start().await;
    let outbox = Outbox::on(&log.server).await;
    let head = outbox.insert(&format!("{}, deliver_at = NOW() + INTERVAL 1 HOUR", keyed("head"))).await;
    outbox.insert_many(8000, "payload, ordering_key", "n, 'k'").await;
    let command = outbox.relay().set("poller.interval", "50ms");
    let relay = command.start().await;
    outbox.wait_for_error(head + 8000, "BLOCKED").await;
    outbox.wait_for_count("last_error IS NULL", 1).await;
    relay.terminate().await;
    log.record().await;

    let _relay = command.start().await;
    let other = outbox.insert("payload = 'other', ordering_key = 'z'").await;
    outbox.wait_for_status(other, "SENT").await;
    outbox.db.execute(&format!("DELETE FROM outbox WHERE id = {head}")).await;
    outbox.hook.wait_for_requests(4).await;

    // One page of the sweep over the keys.
    assert!(log.most_rows_examined(&outbox.db).await <= 500);
    assert_eq!(outbox.bodies()[..4], ["other", "0", "1", "2"]);
}
