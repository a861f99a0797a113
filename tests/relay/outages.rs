//! A fault of the destination spends no retry and clears no token. A few recipients' faults pause nothing.

use std::time::{Duration, Instant};

use testkit::{FakeFcm, Gate, Proxy, Push, Relay, Reply, Stack, Status, eventually};

use crate::{probes::*, support::stack};

const MEMBERS: usize = 30;

async fn one_push_each(stack: &Stack) -> Vec<u64> {
    let members = stack.db.add_members(MEMBERS).await;
    stack.db.commit_all(&[Push::to_all(&members)]).await
}

async fn wait_for_pause(relay: &Relay) {
    relay.wait_for_metric("destination_paused", &[], 1.0).await;
}

async fn assert_unharmed(stack: &Stack, ids: &[u64]) {
    assert_all_sent(stack, ids).await;
    assert_no_retry_spent(&stack.db).await;
    assert_eq!(cleared_tokens(&stack.db).await, 0);
    assert_no_duplicate(stack);
}

/// Every send gets `reply` until a probe has had it too.
async fn outage_of(reply: Reply, cause: &str) {
    let stack = stack().await;
    let ids = one_push_each(&stack).await;
    let together = Gate::closed();
    stack.fcm.always(reply.held_by(&together));
    let relay = without_polling(&stack).start().await;
    stack.fcm.wait_for_requests(MEMBERS).await;
    together.open();

    wait_for_pause(&relay).await;
    stack.fcm.wait_for_requests(MEMBERS + 1).await;
    let handed_back = stack.db.wait_for_row(ids[0], "it is handed back", |row| row.last_error.is_some());
    let row = handed_back.await;
    assert!(row.error().starts_with(cause), "{row:?}");
    assert!(relay.is_ready().await);

    stack.fcm.always(Reply::ok());
    assert_unharmed(&stack, &ids).await;
    relay.wait_for_metric("destination_paused", &[], 0.0).await;
}

#[tokio::test]
async fn an_outage_of_any_kind_spends_no_retry_and_clears_no_token() {
    tokio::join!(
        outage_of(Reply::unavailable(), "UNAVAILABLE"),
        outage_of(Reply::html(502), "UNAVAILABLE"),
        outage_of(Reply::drop_connection(), "TRANSPORT"),
        outage_of(Reply::permission_denied(), "CREDENTIALS"),
        outage_of(Reply::html(404), "WRONG_URL"),
        outage_of(Reply::project_quota_exceeded().retry_after(1), "RATE_LIMITED"),
    );
}

#[tokio::test]
async fn a_destination_that_hangs_or_refuses_connections_spends_no_retry() {
    let stack = stack().await;
    let ids = one_push_each(&stack).await;
    let proxy = Proxy::to(stack.fcm.address());
    let command = without_polling(&stack)
        .set("fcm.endpoint", format!("http://{}", proxy.address()))
        .set("dispatch.timeout", "2s");

    stack.fcm.always(Reply::hang());
    let relay = command.start().await;
    wait_for_pause(&relay).await;
    let connections = proxy.connections();
    proxy.refuse();
    eventually("a probe is refused", async || proxy.connections() > connections).await;
    stack.fcm.always(Reply::ok());
    proxy.resume();

    assert_unharmed(&stack, &ids).await;
}

#[tokio::test]
async fn a_key_that_the_token_service_refuses_pauses_until_it_works_again() {
    let stack = stack().await;
    let ids = one_push_each(&stack).await;
    let refusal = Reply::invalid_grant("Invalid JWT Signature.");
    stack.fcm.token_endpoint_replies(refusal);
    let relay = without_polling(&stack).start().await;

    let line = relay.wait_for_log("delivery is paused").await;
    assert!(line.contains("Invalid JWT Signature"), "{line}");
    stack.fcm.token_endpoint_replies(Reply::ok());

    assert_unharmed(&stack, &ids).await;
}

#[tokio::test]
async fn a_pause_sends_only_probes_and_delivery_resumes_without_a_stampede() {
    let stack = stack().await;
    let members = stack.db.add_members(MEMBERS).await;
    stack.fcm.always(Reply::permission_denied());
    let relay = without_polling(&stack).start().await;
    let mut ids = vec![stack.db.push(members[0]).await];
    wait_for_pause(&relay).await;

    ids.extend(stack.db.bulk_insert(600, |n| Push::to(members[n % MEMBERS])).await);
    let (began, before) = (Instant::now(), stack.fcm.request_count());
    stack.fcm.wait_for_requests(before + 20).await;
    let probes = &stack.fcm.arrivals()[before..];
    // Four a second, and the nine that a quiet time saves up.
    assert!(probes.len() as f64 <= 11.0 + 4.0 * began.elapsed().as_secs_f64());
    assert!(stack.fcm.arrivals().iter().any(|probe| probe.id > ids[590]), "none of the newest rows was a probe");

    let first_wave = Gate::closed();
    stack.fcm.reply_next([Reply::ok()]);
    stack.fcm.always(Reply::ok().held_by(&first_wave));
    eventually("sends have resumed", async || stack.fcm.in_flight() > 10).await;
    assert!(stack.fcm.in_flight() < 100, "{}", stack.fcm.in_flight());
    first_wave.open();

    assert_unharmed(&stack, &ids).await;
}

#[tokio::test]
async fn in_a_pause_rows_still_expire_and_none_is_sent_late() {
    let stack = stack().await;
    let (member, mut first_request) = (stack.db.add_member("token").await, None);
    // The pause outlasts the TTL, and after it FCM would take any row.
    stack.fcm.script(move |_| match first_request.get_or_insert_with(std::time::Instant::now).elapsed().as_secs() {
        ..5 => Reply::project_quota_exceeded().retry_after(6),
        _ => Reply::ok(),
    });
    let relay = stack.relay().set("retry.ttl", "3s").start().await;
    let ids = stack.db.commit_all(&vec![due_push(member); 100]).await;
    wait_for_pause(&relay).await;

    eventually("a new row is sent after the pause", async || {
        stack.db.commit(due_push(member)).await;
        stack.fcm.accepted_count() > 0
    })
    .await;

    stack.db.wait_until_none_pending().await;
    for id in ids {
        assert_eq!(stack.db.row(id).await.status, Status::Expired);
        assert!(stack.fcm.accepted().iter().all(|request| request.id != id));
    }
}

#[tokio::test]
async fn rows_expire_while_a_long_pause_lasts() {
    let stack = stack().await;
    let ids = one_push_each(&stack).await;
    stack.fcm.always(Reply::project_quota_exceeded().retry_after(600));
    let relay = without_polling(&stack).set("retry.ttl", "5s").start().await;

    wait_for_pause(&relay).await;
    stack.db.wait_until_none_pending().await;

    assert_eq!(stack.db.count(Status::Expired).await, ids.len() as u64);
    assert_eq!(relay.metric("destination_paused", &[]).await, 1.0);
}

#[tokio::test]
async fn a_key_for_the_wrong_project_clears_no_token_and_the_right_one_sends_the_rows() {
    let stack = stack().await;
    let ids = one_push_each(&stack).await;
    // To FCM such a key is valid. Only the tokens are another project's, so checks of the key succeed.
    stack.fcm.script(|request| match request.topic {
        Some(_) => Reply::ok(),
        None => Reply::sender_id_mismatch(),
    });
    let wrong = stack.relay().set("fcm.check_interval", "200ms").start().await;
    wait_for_pause(&wrong).await;
    stack.fcm.wait_for_requests(MEMBERS + 2).await;
    wrong.terminate().await;
    assert_eq!(stack.db.count(Status::Pending).await, ids.len() as u64);

    stack.fcm.always(Reply::ok());
    let _right = stack.relay().start().await;
    assert_unharmed(&stack, &ids).await;
}

#[tokio::test]
async fn a_message_to_a_topic_does_not_vouch_for_a_key() {
    let stack = stack().await;
    let db = &stack.db;
    let load = "SELECT notification_push_outbox_id AS id, 'USER_RENTAL_APPLY' AS kind, 'item' AS `values`, member_id, \
                fcm_token AS token, IF(fcm_token IS NULL, 'news', NULL) AS topic \
                FROM notification_push_outbox JOIN member ON member_id = receiver_id \
                WHERE notification_push_outbox_id IN (:ids)";
    stack.fcm.always_reply_to("token", Reply::sender_id_mismatch());
    let _relay = stack.relay().set("message.load", load).start().await;
    let to_topic = db.push(db.add_member(None).await).await;
    db.wait_for_status(to_topic, Status::Sent).await;

    let member = db.add_member("token").await;
    let id = db.push(member).await;
    let row = db.wait_for_row(id, "it has failed", |row| row.last_error.is_some()).await;

    assert_eq!(db.token_of(member).await.as_deref(), Some("token"));
    assert_eq!(row.status, Status::Pending);
}

#[tokio::test]
async fn invalid_argument_for_every_row_clears_no_token() {
    let stack = stack().await;
    one_push_each(&stack).await;
    stack.fcm.always(Reply::invalid_argument());
    let _relay = stack.relay().start().await;

    stack.db.wait_until_none_pending().await;

    assert_eq!(stack.db.count(Status::Failed).await, MEMBERS as u64);
    assert_eq!(cleared_tokens(&stack.db).await, 0);
}

#[tokio::test]
async fn a_few_failing_hanging_or_malformed_rows_pause_nothing_and_hold_up_no_other() {
    let stack = stack().await;
    let db = &stack.db;
    let members = db.add_members(MEMBERS).await;
    let (troubled, healthy) = members.split_at(4);
    for (token, reply) in [
        ("token-1", Reply::hang()),
        ("token-2", Reply::hang()),
        ("token-3", Reply::unavailable()),
        ("token-4", Reply::internal()),
    ] {
        stack.fcm.always_reply_to(token, reply);
    }
    db.execute("ALTER TABLE notifications MODIFY format_values MEDIUMTEXT").await;
    let relay = without_polling(&stack)
        .set("dispatch.timeout", "5m")
        .set("dispatch.lease", "6m")
        .set("retry.backoff", r#"["5m"]"#);
    let relay = relay.start().await;

    let batch = [
        Push::to(healthy[0]).values(&*"x".repeat(2_000_000)),
        Push::to(healthy[0]).values(&*"x".repeat(5000)),
        Push::to(healthy[0]).kind("ADMIN_RENTAL_APPLY").values("too few"),
        Push::to_all(troubled),
        Push::to_all(healthy),
    ];
    let ids = db.commit_all(&batch).await;

    for id in &ids[..3] {
        let row = db.wait_for_status(*id, Status::Failed).await;
        assert!(row.error().starts_with("BAD_MESSAGE"), "{row:?}");
    }
    for id in &ids[7..] {
        sent_before_due(db, *id).await;
    }
    eventually("the hanging sends are still open", async || stack.fcm.in_flight() == 2).await;
    assert!(!relay.logs().contains("delivery is paused"));
}

#[tokio::test]
async fn a_destination_that_fails_a_third_of_its_requests_keeps_flowing() {
    let stack = stack().await;
    let members = stack.db.add_members(MEMBERS).await;
    let ids = stack.db.bulk_insert(600, |n| Push::to(members[n % MEMBERS])).await;
    let mut failed = std::collections::HashSet::new();
    stack.fcm.script(move |request| match request.id % 2 == 0 && failed.insert(request.id) {
        true => Reply::internal(),
        false => Reply::ok(),
    });
    let relay = stack.relay().set("retry.backoff", r#"["200ms"]"#).start().await;

    assert_all_sent(&stack, &ids).await;
    assert!(!relay.logs().contains("delivery is paused"));
    // The last few may have had no later success to be compared with.
    assert!((270..=300).contains(&stack.db.rows_where("retry_count = 1").await.len()));
}

#[tokio::test]
async fn an_access_token_that_expires_under_load_is_refreshed_once() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let ids = stack.db.bulk_insert(1500, |_| Push::to(member)).await;
    let _relay = stack.relay().set("dispatch.rate_limit", 1000).start().await;

    stack.fcm.wait_for_requests(100).await;
    stack.fcm.expire_access_tokens();

    assert_unharmed(&stack, &ids).await;
    assert_eq!(stack.fcm.access_tokens_issued(), 2);
}

#[tokio::test]
async fn a_burst_of_a_thousand_over_http2_survives_a_goaway_midway() {
    let stack = Stack { fcm: FakeFcm::builder().tls().start(), ..stack().await };
    let members = stack.db.add_members(1000).await;
    let replies = Gate::closed();
    stack.fcm.always(Reply::ok().held_by(&replies));
    let relay = without_polling(&stack).set("dispatch.timeout", "40s");
    let relay = relay.set("dispatch.rate_limit", 1000).start().await;
    warm_up(&stack, &relay, 400).await;
    let before = stack.fcm.request_count();

    let ids = stack.db.commit_all(&[Push::to_all(&members)]).await;
    stack.fcm.wait_for_requests(before + 150).await;
    stack.fcm.goaway();
    // At 100 streams a connection, these can only be open at once on several.
    stack.fcm.wait_for_requests(before + 320).await;
    replies.open();

    assert_all_sent(&stack, &ids).await;
    assert_no_duplicate(&stack);
}

#[tokio::test]
async fn the_rate_limit_holds_for_new_rows_and_due_rows_together() {
    const LIMIT: usize = 200;
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let _relay = stack.relay().set("dispatch.rate_limit", LIMIT).start().await;
    let unlogged = "SET sql_log_bin = 0";
    let mut conn = stack.db.conn().await;
    mysql_async::prelude::Queryable::query_drop(&mut conn, unlogged).await.unwrap();

    let began = Instant::now();
    let due = vec![due_push(member); 2 * LIMIT];
    let mut ids = Push::write_all(&due, &mut conn).await.unwrap();
    ids.extend(stack.db.bulk_insert(2 * LIMIT, |_| Push::to(member)).await);
    assert_all_sent(&stack, &ids).await;

    // Counted from a fixed start, so that a send which is received late cannot fail the test.
    for (earlier, arrival) in stack.fcm.arrivals().iter().enumerate() {
        let allowed = LIMIT as f64 * ((arrival.at - began).as_secs_f64() + 0.05);
        assert!(earlier as f64 <= allowed, "{earlier} sends where {allowed} may be");
    }
}

#[tokio::test]
async fn a_wrong_key_that_owns_one_of_the_tokens_clears_no_other() {
    let stack = stack().await;
    let db = &stack.db;
    stack.fcm.always(Reply::sender_id_mismatch());
    stack.fcm.always_reply_to("staging", Reply::ok());
    let relay = stack.relay().start().await;
    db.commit(Push::to_all(&[db.add_member("staging").await; 20])).await;
    db.wait_until_none_pending().await;

    let alone = db.push(db.add_member("real").await).await;
    db.wait_for_row(alone, "it has failed", |row| row.last_error.is_some()).await;
    db.commit(Push::to_all(&db.add_members(40).await)).await;

    wait_for_pause(&relay).await;
    relay.terminate().await;
    assert_eq!((cleared_tokens(db).await, db.count(Status::Pending).await), (0, 41));
}

#[tokio::test]
async fn a_token_service_that_hangs_holds_up_no_send_while_the_access_token_lasts() {
    let stack = stack().await;
    stack.fcm.set_access_token_lifetime(Duration::from_secs(24));
    let relay = stack.relay().set("fcm.check_interval", "100ms");
    let _relay = relay.set("dispatch.timeout", "5m").set("dispatch.lease", "6m").start().await;
    let member = stack.db.add_member("token").await;
    sent_before_due(&stack.db, stack.db.push(member).await).await;

    stack.fcm.token_endpoint_replies(Reply::hang());
    eventually("an early renewal has begun", async || stack.fcm.token_requests() == 2).await;

    sent_before_due(&stack.db, stack.db.push(member).await).await;
}
