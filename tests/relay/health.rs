//! The judgement of health, as `/status.json` serves it.

use std::time::Duration;

use serde_json::json;
use testkit::{Database, FakeWebhook, Mysql, Push, Reply, ReservedPort, Status, eventually};

use crate::{
    monitoring::proxied,
    outbox::{Outbox, with_webhook},
    support::{locking, stack, stack_on},
};

#[tokio::test]
async fn pushes_that_all_fail_or_all_wait_name_the_destination_and_the_cause() {
    for (reply, count, alert, words) in [
        (Reply::invalid_argument(), 5, "MostRowsFailing", "5 of 5 rows failed. INVALID_ARGUMENT"),
        (Reply::third_party_auth_error(), 4, "AttemptsFailing", "Renew those credentials"),
        (Reply::unavailable(), 4, "DestinationDown", "goes on by itself"),
        (Reply::permission_denied(), 1, "CredentialsFailing", "Install a working key"),
        (Reply::not_found(), 1, "CredentialsFailing", "Correct the URL"),
    ] {
        let stack = stack().await;
        let members = stack.db.add_members(count).await;
        stack.fcm.always(reply);
        let relay = stack.relay().start().await;
        relay.wait_until_healthy().await;

        stack.db.commit(Push::to_all(&members)).await;

        let problem = relay.wait_for_problem("fcm", alert).await;
        assert!(problem.contains(words), "{problem}");
        assert!(!relay.get("/").await.1.contains("<h1>Delivering"));
    }
}

#[tokio::test]
async fn a_fault_shows_within_seconds_although_most_earlier_rows_were_sent() {
    let outbox = Outbox::new().await;
    let relay = outbox.relay().start().await;
    outbox.insert_many(3000, "payload", "n").await;
    outbox.wait_for_count("status = 'SENT'", 3000).await;

    outbox.hook.always(Reply::status(422));

    eventually("the destination is failing", async || {
        outbox.insert_many(3, "payload", "n").await;
        relay.status().await["level"] == "failing"
    })
    .await;
    assert!(relay.wait_for_problem("default", "MostRowsFailing").await.contains("REJECTED"));
    assert!(outbox.count("status = 'FAILED'").await < 3000);
}

#[tokio::test]
async fn one_of_three_webhooks_that_rejects_its_rows_is_the_only_one_named() {
    let (outbox, partner) = (Outbox::new().await, FakeWebhook::start());
    partner.always(Reply::status(422));
    let command = with_webhook(with_webhook(outbox.relay(), "partner", &partner.url()), "audit", &outbox.hook.url());
    let relay = command.start().await;

    outbox.insert_many(60, "payload, destination", "n, IF(n < 6, 'partner', IF(n % 2, 'audit', ''))").await;

    relay.wait_for_problem("partner", "MostRowsFailing").await;
    let status = relay.status().await;
    let named = status["checks"].as_array().unwrap().iter().filter(|check| check["level"] != "ok");
    assert_eq!(named.map(|check| &check["name"]).collect::<Vec<_>>(), ["partner"]);
    assert_eq!(
        (&status["level"], &status["table"]),
        (&json!("failing"), &json!(format!("{}.outbox", outbox.db.name())))
    );
}

#[tokio::test]
async fn due_rows_that_stay_locked_show_in_the_backlog_until_they_go() {
    let stack = stack().await;
    let push = Push::to(stack.db.add_member("token").await).aged(Duration::from_secs(370));
    stack.db.bulk_insert(200, |_| push.clone()).await;
    let lock = locking(&stack.db, "notification_push_outbox").await;
    let relay = stack.relay().start().await;

    let problem = relay.wait_for_problem("Backlog", "Stalled").await;

    assert!(problem.contains("due for 5m") && problem.contains("locks it"), "{problem}");
    assert!(relay.metric("overdue_seconds", &[]).await > 300.0);
    drop(lock);
    relay.wait_until_healthy().await;
    assert_eq!(stack.db.count(Status::Sent).await, 200);
}

#[tokio::test]
async fn five_dead_tokens_on_a_quiet_relay_are_routine() {
    let stack = stack().await;
    let members = stack.db.add_members(5).await;
    stack.fcm.always(Reply::unregistered());
    let relay = stack.relay().start().await;

    stack.db.commit(Push::to_all(&members)).await;

    relay.wait_for_metric("dispatch_total", &[("outcome", "failed")], 5.0).await;
    relay.wait_until_healthy().await;
    assert!(!relay.logs().contains("ERROR") && !relay.logs().contains("WARN"), "{}", relay.logs());
}

#[tokio::test]
async fn the_backlog_is_a_dash_while_mysql_is_away_at_the_start_or_stalls() {
    const UNKNOWN: &str = "<dt>Pending</dt><dd>–</dd>";
    let (stack, nowhere) = (stack().await, ReservedPort::find());
    let waiting = stack.relay().set("database.url", stack.db.url_via(nowhere.address())).spawn(&["run"]);
    waiting.wait_for_log("waiting for MySQL").await;
    assert!(waiting.wait_for_problem("MySQL", "DatabaseDown").await.contains("Check the server"));
    assert!(waiting.get("/").await.1.contains(UNKNOWN) && waiting.status().await["backlog"].is_null());

    let (relay, proxy) = proxied(&stack).await;
    eventually("the backlog is counted", async || relay.get("/").await.1.contains("<dt>Pending</dt><dd>0</dd>")).await;
    proxy.stall_all();
    assert!(relay.wait_for_problem("MySQL", "DatabaseDown").await.contains("no answer"));
    assert!(relay.get("/").await.1.contains(UNKNOWN));
    assert!(relay.status().await["backlog"]["counted_seconds_ago"].as_u64() >= Some(4));
}

#[tokio::test]
async fn a_read_only_server_a_wrong_password_and_a_refused_poll_are_each_called_what_they_are() {
    let stack = stack_on(&Mysql::dedicated().start().await).await;
    let (relay, proxy) = proxied(&stack).await;
    let shows = async |words: &str| {
        eventually(words, async || relay.wait_for_problem("MySQL", "DatabaseDown").await.contains(words)).await;
        relay.wait_for_metric("ready", &[], 0.0).await;
    };

    stack.db.execute("SET GLOBAL read_only = ON").await;
    shows("is read-only").await;
    stack.db.execute("SET GLOBAL read_only = OFF").await;
    relay.wait_until_healthy().await;

    stack.db.execute("RENAME TABLE notification_push_outbox TO elsewhere").await;
    shows("It refuses the poll").await;
    assert_eq!(relay.metric("database_up", &[]).await, 1.0);
    stack.db.execute("RENAME TABLE elsewhere TO notification_push_outbox").await;
    relay.wait_for_metric("ready", &[], 1.0).await;

    stack.db.set_password("another").await;
    proxy.cut_all();
    shows("the password is wrong").await;
    assert!(!relay.get("/").await.1.contains(Database::PASSWORD));
}

#[tokio::test]
async fn a_paused_destination_makes_no_row_overdue_and_hides_no_other_that_is() {
    let outbox = Outbox::new().await;
    let command = with_webhook(outbox.relay(), "partner", &outbox.hook.url()).set("dispatch.paused", r#"["partner"]"#);
    let due = |minutes: u32| {
        format!("payload = '', created_at = NOW() - INTERVAL {minutes} MINUTE, next_retry_at = created_at")
    };
    outbox.insert(&format!("{}, destination = 'partner'", due(30))).await;
    let id = outbox.insert(&due(10)).await;
    let _lock = locking(&outbox.db, &format!("outbox WHERE id = {id}")).await;

    let relay = command.start().await;

    assert!(relay.wait_for_problem("Backlog", "Stalled").await.contains("due for 10m"));
}
