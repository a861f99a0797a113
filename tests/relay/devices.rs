//! A recipient with several devices.

use testkit::{FakeFcm, Gate, Push, RelayCommand, Reply, Stack, Status, eventually};

use crate::{
    outbox::{Outbox, documented, money_for, transfers, with_webhook},
    support::{quick_retries, stack},
};

/// The rental tables as they are, and beside them a member with these devices.
async fn rental_with(tokens: &[&str]) -> (Stack, u64, RelayCommand) {
    let stack = stack().await;
    let member = stack.db.add_member(None).await;
    stack.db.execute(&documented("fcm.md", "sql", "CREATE TABLE device").replace("relay", stack.db.name())).await;
    for token in tokens {
        stack.db.execute(&format!("INSERT INTO device (member_id, token) VALUES ({member}, '{token}')")).await;
    }
    let config: toml::Table = documented("fcm.md", "toml", "JOIN device").parse().unwrap();
    let command = quick_retries(&stack).set("message.load", &config["message"]["load"]);
    let command = command.set("fcm.clear_token", &config["fcm"]["clear_token"]);
    (stack, member, command)
}

fn tokens(requests: Vec<testkit::FcmRequest>) -> Vec<String> {
    let mut tokens: Vec<_> = requests.into_iter().map(|request| request.token).collect();
    tokens.sort();
    tokens
}

async fn registered(stack: &Stack) -> Vec<String> {
    stack.db.query("SELECT token FROM device ORDER BY token").await
}

#[tokio::test]
async fn each_device_gets_the_push_once_under_one_id() {
    let (stack, member, command) = rental_with(&["laptop", "phone", "phone", " "]).await;
    let _relay = command.start().await;

    let row = stack.db.wait_for_status(stack.db.push(member).await, Status::Sent).await;

    assert_eq!((row.retry_count, row.error()), (0, ""));
    assert_eq!(tokens(stack.fcm.requests_for(row.id)), ["laptop", "phone"]);
    let preview = command.output(&["preview", "1", "--json"]).await.expect_success();
    assert_eq!(preview.json()["others"].as_array().unwrap().len(), 1);
    assert!(!preview.stdout.contains("laptop"));
}

#[tokio::test]
async fn a_retry_goes_only_to_the_devices_that_have_not_accepted() {
    let (stack, member, command) = rental_with(&["laptop", "phone", "tablet"]).await;
    stack.fcm.reply_to("phone", [Reply::internal(), Reply::third_party_auth_error()]);
    stack.fcm.reply_to("tablet", [Reply::unavailable()]);
    let _relay = command.start().await;

    let row = stack.db.wait_for_status(stack.db.push(member).await, Status::Sent).await;

    assert_eq!(tokens(stack.fcm.accepted()), ["laptop", "phone", "tablet"]);
    assert_eq!((stack.fcm.request_count(), row.error()), (6, ""));
}

#[tokio::test]
async fn another_relay_knows_who_has_accepted_though_the_first_was_killed_in_a_retry() {
    let (stack, member, command) = rental_with(&["laptop", "phone"]).await;
    stack.fcm.reply_to("phone", [Reply::third_party_auth_error(), Reply::hang()]);
    let command = command.set("dispatch.timeout", "3s").set("dispatch.lease", "4s");
    let first = command.start().await;
    let id = stack.db.push(member).await;
    stack.fcm.wait_for_requests(3).await;
    stack.db.wait_for_row(id, "the retry is leased", |row| row.error().starts_with("[accepted by ")).await;

    first.kill().await;
    let _second = command.start().await;

    stack.db.wait_for_status(id, Status::Sent).await;
    assert_eq!(tokens(stack.fcm.accepted()), ["laptop", "phone"]);
}

#[tokio::test]
async fn a_stop_between_two_devices_doubles_neither() {
    let (stack, member, command) = rental_with(&["laptop", "phone", "tablet"]).await;
    let gate = Gate::closed();
    stack.fcm.reply_next([Reply::ok().held_by(&gate)]);
    let command = command.set("dispatch.max_in_flight", 1);
    let first = command.start().await;
    let id = stack.db.push(member).await;
    stack.fcm.wait_for_requests(1).await;

    tokio::join!(first.terminate(), async {
        first.wait_for_log("stopping").await;
        gate.open();
    });
    assert_eq!(stack.fcm.request_count(), 1);
    let _second = command.start().await;

    stack.db.wait_for_status(id, Status::Sent).await;
    assert_eq!(tokens(stack.fcm.requests()), ["laptop", "phone", "tablet"]);
}

#[tokio::test]
async fn dead_tokens_are_cleared_one_by_one_and_a_row_fails_only_if_no_device_accepts() {
    let (stack, member, command) = rental_with(&["dead-1", "dead-2", "phone"]).await;
    stack.fcm.script(|request| if request.token == "phone" { Reply::ok() } else { Reply::unregistered() });
    let _relay = command.start().await;

    stack.db.wait_for_status(stack.db.push(member).await, Status::Sent).await;
    assert_eq!((registered(&stack).await, stack.fcm.request_count()), (vec!["phone".to_owned()], 3));

    stack.fcm.always(Reply::unregistered());
    let row = stack.db.wait_for_status(stack.db.push(member).await, Status::Failed).await;
    assert!(row.error().starts_with("UNREGISTERED"), "{row:?}");
    assert!(registered(&stack).await.is_empty());
}

#[tokio::test]
async fn a_row_that_one_device_accepted_ends_sent_and_says_why_the_other_did_not() {
    for limit in [("retry.backoff", r#"["10ms"]"#), ("retry.ttl", "3s")] {
        let (stack, member, command) = rental_with(&["iphone", "laptop"]).await;
        stack.fcm.always_reply_to("iphone", Reply::third_party_auth_error());
        let _relay = command.set("retry.backoff", r#"["1m"]"#).set(limit.0, limit.1).start().await;

        let row = stack.db.wait_for_status(stack.db.push(member).await, Status::Sent).await;

        assert!(row.error().contains("THIRD_PARTY_AUTH"), "{row:?}");
        assert_eq!(tokens(stack.fcm.accepted()), ["laptop"]);
    }
}

#[tokio::test]
async fn a_wrong_key_clears_none_of_a_members_devices() {
    let (stack, member, command) = rental_with(&["a", "b", "c", "d", "e"]).await;
    stack.fcm.always(Reply::sender_id_mismatch());
    let _relay = command.start().await;

    let ids = stack.db.commit_all(&vec![Push::to(member); 3]).await;

    for id in ids {
        stack.db.wait_for_row(id, "it is tried", |row| row.error().starts_with("SENDER_ID_MISMATCH")).await;
    }
    assert_eq!(registered(&stack).await.len(), 5);
}

async fn add_devices(outbox: &Outbox, user: u32, count: usize) {
    let rows: Vec<_> = (0..count).map(|n| format!("('{user}', 'device-{user}-{n}')")).collect();
    outbox.db.execute(&format!("INSERT INTO push_tokens (user_id, token) VALUES {}", rows.join(", "))).await;
}

fn fail_every_tenth_device_once(fcm: &FakeFcm) {
    let mut seen = std::collections::HashSet::new();
    fcm.script(move |request| {
        let is_first = seen.insert(request.token.clone()) && seen.len() % 10 == 0;
        if is_first { Reply::internal() } else { Reply::ok() }
    });
}

#[tokio::test]
async fn fifty_devices_are_served_and_a_row_with_more_waits_and_says_why() {
    let (outbox, fcm, command) = transfers().await;
    add_devices(&outbox, 50, 50).await;
    add_devices(&outbox, 51, 51).await;
    fail_every_tenth_device_once(&fcm);
    let _relay = command.set("retry.backoff", r#"["10ms"]"#).set("retry.slow_lane", "10ms").start().await;

    let (too_many, most) = (outbox.insert(&money_for(51)).await, outbox.insert(&money_for(50)).await);

    outbox.wait_for_status(most, "SENT").await;
    let mut accepted = tokens(fcm.accepted());
    accepted.dedup();
    assert_eq!((accepted.len(), fcm.accepted_count(), fcm.request_count()), (50, 50, 55));
    assert_eq!(outbox.wait_for_error(too_many, "over 50 rows").await.status, "PENDING");
}

#[tokio::test]
async fn the_transfer_preset_clears_one_device_and_a_webhook_gets_such_a_row_once() {
    let (outbox, fcm, command) = transfers().await;
    add_devices(&outbox, 1, 2).await;
    fcm.always_reply_to("device-1-0", Reply::unregistered());
    let command = with_webhook(command, "audit", &outbox.hook.url()).set("dispatch.destination", "fcm");
    let _relay = command.start().await;

    outbox.insert(&money_for(1)).await;
    outbox.insert(&format!("{}, destination = 'audit'", money_for(1))).await;

    eventually("both are sent", async || outbox.count("status = 'SENT'").await == 2).await;
    let left = "SELECT token FROM push_tokens WHERE user_id = '1' AND token IS NOT NULL ORDER BY token";
    assert_eq!(outbox.db.query::<String>(left).await, ["device-1-1", "token-1"]);
    assert_eq!((fcm.accepted_count(), outbox.hook.requests().len()), (2, 1));
}
