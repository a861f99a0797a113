//! What the relay shows of its work: probes, metrics and logs.

use serde_json::Value;
use testkit::{Database, Gate, Proxy, Push, Relay, Reply, Stack, Status};

use crate::support::{quick_retries, stack};

const ITEM: &str = "private-item";

#[tokio::test]
async fn before_mysql_answers_the_relay_is_alive_but_not_ready_and_can_be_stopped() {
    let stack = stack().await;
    let proxy = Proxy::to(stack.db.server().address());
    proxy.refuse();
    let url = stack.db.url_via(proxy.address());
    let command = stack.relay().set("database.url", url);
    let (stopped, relay) = (command.spawn(&["run"]), command.spawn(&["run"]));

    relay.wait_for_log("waiting for MySQL").await;
    assert_eq!(relay.get("/healthz").await.0, 200);
    assert_eq!(relay.get("/readyz").await.0, 503);
    assert_eq!(relay.metrics().await.get("database_up", &[]), Some(0.0));
    stopped.wait_for_log("waiting for MySQL").await;
    assert_eq!(stopped.terminate().await.code(), Some(0));

    proxy.resume();
    relay.wait_until_ready().await;
    assert_eq!(relay.metric("binlog_connected", &[]).await, 1.0);
}

#[tokio::test]
async fn the_metrics_follow_a_row_from_pending_to_sent() {
    let stack = stack().await;
    let gate = Gate::closed();
    stack.fcm.reply_next([Reply::internal().held_by(&gate)]);
    let relay = quick_retries(&stack).start().await;
    let idle = relay.metrics().await;
    for name in ["pending_rows", "oldest_pending_age_seconds", "dispatch_total", "delivery_latency_seconds_count"] {
        assert_eq!(idle.get(name, &[]), Some(0.0), "{name}");
    }
    assert!(idle.get("replication_lag_seconds", &[]).is_some());

    let push = Push::to(stack.db.add_member("token").await);
    let age = std::time::Duration::from_secs(100);
    stack.db.commit(push.aged(age)).await;

    relay.wait_for_metric("in_flight_requests", &[], 1.0).await;
    relay.wait_for_metric("pending_rows", &[], 1.0).await;
    let oldest = relay.metric("oldest_pending_age_seconds", &[]).await;
    assert!((100.0..600.0).contains(&oldest), "{oldest}");
    gate.open();
    relay.wait_for_metric("dispatch_total", &[], 2.0).await;
    relay.wait_for_metric("pending_rows", &[], 0.0).await;
    let done = relay.metrics().await;
    let by_the_poller = [("trigger", "poller"), ("outcome", "sent")];
    for (name, labels, value) in [
        ("dispatch_total", &[("outcome", "retry")][..], 1.0),
        ("dispatch_total", &by_the_poller, 1.0),
        ("failures_total", &[("cause", "INTERNAL")], 1.0),
        ("retried_rows_total", &[("outcome", "sent")], 1.0),
        ("delivery_latency_seconds_count", &[], 1.0),
        ("request_duration_seconds_count", &[], 2.0),
        ("in_flight_requests", &[], 0.0),
    ] {
        assert_eq!(done.get(name, labels), Some(value), "{name} {labels:?}");
    }
}

/// Runs rows 1 to 4 through a relay at debug level, against an FCM that quotes what it was sent.
async fn logs_of_every_outcome(format: &str) -> String {
    let stack = stack().await;
    let members = stack.db.add_members(3).await;
    let quoting = |status, code, text: &str| Reply::fcm_error(status, Some(code), text);
    let forging = "token-1 is busy\nERROR forged \u{1b}[2J";
    stack.fcm.reply_to("token-1", [quoting(503, "UNAVAILABLE", forging)]);
    stack.fcm.reply_to("token-2", [quoting(404, "UNREGISTERED", "token-2 is dead")]);
    let complaint = format!("token-3 cannot take {ITEM}");
    stack.fcm.reply_to("token-3", [quoting(400, "INVALID_ARGUMENT", &complaint)]);
    let relay = quick_retries(&stack).set("log.level", "debug");
    let relay = relay.set("log.format", format).env("RUST_LOG", "trace");
    let relay = relay.start().await;

    let too_few_values = Push::to(members[0]).kind("ADMIN_RENTAL_APPLY");
    let pushes = [Push::to_all(&members), too_few_values].map(|push| push.values(ITEM));
    stack.db.commit_all(&pushes).await;

    stack.db.wait_until_none_pending().await;
    assert_eq!(stack.db.count(Status::Failed).await, 3);
    let metrics = relay.metrics().await.text;
    relay.terminate().await;
    assert_keeps_secrets(&stack, &relay, &metrics);
    for row in stack.db.rows().await {
        assert!(!row.error().contains("token-"), "{row:?}");
    }
    relay.logs()
}

fn assert_keeps_secrets(stack: &Stack, relay: &Relay, metrics: &str) {
    let key = stack.fcm.key();
    let key_line = key["private_key"].as_str().unwrap().lines().nth(3).unwrap();
    let shown = [&relay.logs(), &relay.stdout(), metrics].concat();
    // Every JWT starts with "eyJ".
    let secrets = ["token-", "eyJ", Database::PASSWORD, key_line, ITEM, "대여"];
    for secret in secrets.into_iter().chain(["\u{1b}", "\nERROR forged"]) {
        assert!(!shown.contains(secret), "{secret:?} is in:\n{shown}");
    }
}

const DISPATCHES: [(&str, u64, u64, &str); 5] = [
    ("WARN", 1, 1, "retry"),
    ("INFO", 1, 2, "sent"),
    ("INFO", 2, 1, "failed"),
    ("ERROR", 3, 1, "failed"),
    ("ERROR", 4, 1, "failed"),
];

#[tokio::test]
async fn text_logs_give_row_attempt_and_outcome_and_no_secret() {
    let logs = logs_of_every_outcome("text").await;

    for (level, row, attempt, outcome) in DISPATCHES {
        let entry = format!("{level} dispatched row={row} attempt={attempt} outcome={outcome} ");
        assert_eq!(logs.matches(&entry).count(), 1, "{entry:?} in:\n{logs}");
    }
}

#[tokio::test]
async fn json_logs_give_row_attempt_and_outcome_and_no_secret() {
    let logs = logs_of_every_outcome("json").await;

    let parse = |line| serde_json::from_str(line).expect(line);
    let entries: Vec<Value> = logs.lines().map(parse).collect();
    for (level, row, attempt, outcome) in DISPATCHES {
        let row = row.to_string();
        let is_it = |entry: &&Value| entry["row"] == row && entry["attempt"] == attempt;
        let entry = entries.iter().find(is_it).expect(&logs);
        assert!(entry["level"] == level && entry["outcome"] == outcome, "{entry}");
    }
}
