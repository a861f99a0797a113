//! What the relay makes of each of FCM's replies.

use std::time::{Duration, SystemTime};

use chrono::{SubsecRound, Utc};
use reqwest::Version;
use serde_json::json;
use testkit::{FakeFcm, Gate, OutboxRow, Push, Reply, Stack, Status};

use crate::{
    probes::warm_up,
    support::{quick_retries, stack},
};

/// A push to a new member, whose token gets `reply` the first time.
async fn push_answered(stack: &Stack, token: &str, reply: Reply) -> u64 {
    stack.fcm.reply_to(token, [reply]);
    stack.db.push(stack.db.add_member(token).await).await
}

/// As [`push_answered`], but waits for the result of a first try that fails.
async fn failed_try(stack: &Stack, token: &str, reply: Reply) -> OutboxRow {
    let id = push_answered(stack, token, reply).await;
    let has_error = |row: &OutboxRow| row.last_error.is_some();
    stack.db.wait_for_row(id, "a try fails", has_error).await
}

async fn deliver_one(stack: &Stack) {
    let id = push_answered(stack, &format!("healthy-{}", stack.fcm.request_count()), Reply::ok()).await;
    stack.db.wait_for_status(id, Status::Sent).await;
}

fn code(row: &OutboxRow) -> &str {
    row.error().split(':').next().unwrap_or_default()
}

#[tokio::test]
async fn a_reply_about_one_message_decides_that_row_and_its_token() {
    #[derive(Debug, PartialEq)]
    enum Fate {
        Retried,
        Failed,
        FailedAndCleared,
    }
    use Fate::{Failed, FailedAndCleared, Retried};
    let fcm_error = "type.googleapis.com/google.firebase.fcm.v1.FcmError";
    let dead = json!({"@type": fcm_error, "errorCode": "UNREGISTERED"});
    let other = json!({"@type": "type.googleapis.com/other", "errorCode": "UNREGISTERED"});
    let bad_request = json!({"@type": "type.googleapis.com/google.rpc.BadRequest"});
    let detailed = |status, details: &[&serde_json::Value]| {
        Reply::google_error(status, "No.", details.iter().copied().cloned().collect())
    };
    #[rustfmt::skip]
    let cases = [
        (Reply::unregistered(), "UNREGISTERED", FailedAndCleared),
        (detailed(404, &[&bad_request, &dead]), "UNREGISTERED", FailedAndCleared),
        (detailed(404, &[&dead, &bad_request]), "UNREGISTERED", FailedAndCleared),
        (detailed(400, &[&dead]), "UNREGISTERED", FailedAndCleared),
        (Reply::sender_id_mismatch(), "SENDER_ID_MISMATCH", FailedAndCleared),
        (Reply::invalid_argument(), "INVALID_ARGUMENT", Failed),
        (detailed(400, &[]), "INVALID_ARGUMENT", Failed),
        (detailed(400, &[&other]), "INVALID_ARGUMENT", Failed),
        (Reply::third_party_auth_error(), "THIRD_PARTY_AUTH_ERROR", Retried),
        (Reply::quota_exceeded(), "QUOTA_EXCEEDED", Retried),
        (Reply::internal(), "INTERNAL", Retried),
        (Reply::unavailable(), "UNAVAILABLE", Retried),
        (detailed(503, &[]), "UNAVAILABLE", Retried),
        (Reply::status(500), "INTERNAL", Retried),
        (Reply::html(502), "UNAVAILABLE", Retried),
        (Reply::html(400), "REJECTED", Retried),
        (Reply::status(503).body(vec![0xff; 1 << 20]), "UNAVAILABLE", Retried),
        (Reply::drop_connection(), "TRANSPORT", Retried),
    ];
    let stack = stack().await;
    let relay = stack.relay().set("retry.backoff", r#"["5m"]"#);
    let _relay = relay.start().await;

    for (n, (reply, expected_code, expected_fate)) in cases.into_iter().enumerate() {
        // Successes between the failures show that the destination and the key work.
        deliver_one(&stack).await;
        // A reused connection that breaks earns one resend, on a new connection.
        let requests = if expected_code == "TRANSPORT" { 2 } else { 1 };
        let token = format!("token-{n}");
        stack.fcm.reply_to(&token, vec![reply.clone(); requests - 1]);
        let row = failed_try(&stack, &token, reply).await;
        let has_token = stack.db.token_of(row.receiver_id).await.is_some();
        let fate = match (row.status, row.retry_count, has_token) {
            (Status::Pending, 1, true) => Retried,
            (Status::Failed, 0, true) => Failed,
            (Status::Failed, 0, false) => FailedAndCleared,
            _ => panic!("case {n}: {row:?}, has a token: {has_token}"),
        };
        assert_eq!((n, code(&row), fate), (n, expected_code, expected_fate));
        assert_eq!(stack.fcm.requests_for(row.id).len(), requests, "case {n}");
    }
    assert_eq!(stack.fcm.token_requests(), 1);
}

#[tokio::test]
async fn a_reply_that_is_not_the_rows_fault_spends_no_retry_and_clears_no_token() {
    let cases = [
        (Reply::permission_denied(), "CREDENTIALS"),
        (Reply::html(403), "CREDENTIALS"),
        (Reply::unauthenticated(), "CREDENTIALS"),
        (Reply::not_found(), "WRONG_URL"),
        (Reply::html(404), "WRONG_URL"),
        (Reply::html(200), "WRONG_URL"),
        (Reply::project_quota_exceeded().retry_after(1), "RATE_LIMITED"),
        // No token has been accepted yet, so the key may be another project's.
        (Reply::sender_id_mismatch(), "SENDER_ID_MISMATCH"),
    ];
    let run = async |(reply, expected_code): (Reply, &str)| {
        let stack = stack().await;
        stack.fcm.always(reply.clone());
        let _relay = stack.relay().start().await;

        let row = failed_try(&stack, "token", reply).await;

        let state = (code(&row), row.status, row.retry_count);
        assert_eq!(state, (expected_code, Status::Pending, 0));
        stack.fcm.always(Reply::ok());
        let sent = stack.db.wait_for_status(row.id, Status::Sent).await;
        assert_eq!(sent.retry_count, 0, "{expected_code}");
        assert!(stack.db.token_of(row.receiver_id).await.is_some());
    };
    futures_util::future::join_all(cases.map(run)).await;
}

#[tokio::test]
async fn a_project_quota_without_retry_after_is_waited_out_for_a_minute() {
    let stack = stack().await;
    let _relay = stack.relay().start().await;

    let row = failed_try(&stack, "token", Reply::project_quota_exceeded()).await;

    assert_eq!((code(&row), row.retry_count), ("RATE_LIMITED", 0));
    assert!(row.next_retry_at >= row.created_at + Duration::from_secs(60));
    assert!(row.next_retry_at <= row.updated_at + Duration::from_secs(61));
}

#[tokio::test]
async fn a_devices_quota_without_retry_after_is_waited_out_for_a_minute_by_that_row_alone() {
    let stack = stack().await;
    let _relay = quick_retries(&stack).start().await;

    let row = failed_try(&stack, "token", Reply::quota_exceeded()).await;

    assert_eq!((code(&row), row.retry_count), ("QUOTA_EXCEEDED", 1));
    assert!(row.next_retry_at >= row.created_at + Duration::from_secs(60));
    deliver_one(&stack).await;
    assert_eq!(stack.fcm.requests_for(row.id).len(), 1);
}

#[tokio::test]
async fn retry_after_wins_over_the_backoff_as_seconds_and_as_a_date() {
    let stack = stack().await;
    let _relay = quick_retries(&stack).start().await;
    let date = Utc::now().trunc_subsecs(0) + Duration::from_secs(3);
    let http_date = date.format("%a, %d %b %Y %H:%M:%S GMT");

    let retried = async |token, reply| {
        let row = stack.db.wait_for_status(push_answered(&stack, token, reply).await, Status::Sent).await;
        assert_eq!(row.retry_count, 1);
        row.id
    };

    let dated = retried("a", Reply::unavailable().retry_after(http_date)).await;
    let in_seconds = retried("b", Reply::quota_exceeded().retry_after(2)).await;
    retried("c", Reply::internal().retry_after("soon")).await;

    let tries = stack.fcm.requests_for(in_seconds);
    assert!(tries[1].arrived - tries[0].arrived >= Duration::from_secs(2));
    assert!(stack.fcm.requests_for(dated)[1].arrived_at >= SystemTime::from(date));
}

#[tokio::test]
async fn a_send_that_gets_no_reply_times_out_and_holds_up_no_other() {
    let stack = stack().await;
    let relay = stack.relay().set("dispatch.timeout", "3s");
    let _relay = relay.start().await;
    let hung = push_answered(&stack, "token", Reply::hang()).await;
    stack.fcm.wait_for_request(hung).await;

    deliver_one(&stack).await;

    let timed_out = |row: &OutboxRow| code(row) == "TIMEOUT";
    let row = stack.db.wait_for_row(hung, "it times out", timed_out).await;
    assert_eq!((row.status, row.retry_count), (Status::Pending, 1));
}

#[tokio::test]
async fn an_expired_access_token_is_renewed_once_for_all_and_spends_no_retry() {
    let stack = stack().await;
    let members = stack.db.add_members(100).await;
    let _relay = stack.relay().start().await;
    deliver_one(&stack).await;

    stack.fcm.expire_access_tokens();
    stack.db.commit(Push::to_all(&members)).await;

    stack.db.wait_until_none_pending().await;
    let first_try = "delivery_status = 'SENT' AND retry_count = 0";
    assert_eq!(stack.db.rows_where(first_try).await.len(), 101);
    assert_eq!(stack.fcm.request_count(), 101);
    assert_eq!(stack.fcm.token_requests(), 2);
}

#[tokio::test]
async fn the_token_services_reason_for_a_refusal_is_shown() {
    let stack = stack().await;
    let reason = "Check your iat and exp values.";
    let refusal = Reply::invalid_grant(reason);
    stack.fcm.token_endpoint_replies(refusal);
    let relay = stack.relay().start().await;

    relay.wait_for_log(reason).await;
}

#[tokio::test]
async fn a_token_replaced_during_the_send_is_kept_and_tried_at_once() {
    let stack = stack().await;
    let relay = stack.relay().set("retry.backoff", r#"["5m"]"#);
    let _relay = relay.set("poller.interval", "10m").start().await;

    // The column's collation takes the last three pairs for equal.
    let pairs = [("old", "new"), ("abc", "ABC"), ("e", "é"), ("x", "x ")];
    for (old, new) in pairs {
        let gate = Gate::closed();
        let id = push_answered(&stack, old, Reply::unregistered().held_by(&gate)).await;
        stack.fcm.wait_for_request(id).await;
        let member = stack.db.row(id).await.receiver_id;
        stack.db.set_token(member, new).await;
        gate.open();

        let row = stack.db.wait_for_status(id, Status::Sent).await;
        assert_eq!(row.retry_count, 0);
        assert_eq!(stack.db.token_of(member).await.as_deref(), Some(new));
        let tries = stack.fcm.requests_for(id).into_iter();
        assert_eq!(tries.map(|sent| sent.token).collect::<Vec<_>>(), [old, new]);
    }
}

#[tokio::test]
async fn many_rows_for_one_dead_token_clear_it_once_and_only_for_their_member() {
    let stack = stack().await;
    let member = stack.db.add_member("dead'\\").await;
    let bystander = stack.db.add_member("dead'\\").await;
    stack.fcm.always(Reply::unregistered());
    let relay = stack.relay().start().await;

    stack.db.bulk_insert(30, |_| Push::to(member)).await;

    stack.db.wait_until_none_pending().await;
    assert_eq!(stack.db.count(Status::Failed).await, 30);
    assert_eq!(stack.db.token_of(member).await, None);
    assert!(stack.db.token_of(bystander).await.is_some());
    assert_eq!(relay.metric("tokens_cleared_total", &[]).await, 1.0);
}

#[tokio::test]
async fn over_tls_it_speaks_http2_on_as_many_connections_as_the_load_needs() {
    let fcm = FakeFcm::builder().tls().start();
    let stack = Stack { fcm, ..stack().await };
    let members = stack.db.add_members(250).await;
    let gate = Gate::closed();
    stack.fcm.always(Reply::ok().held_by(&gate));
    let relay = stack.relay().start().await;
    warm_up(&stack, &relay, 300).await;
    let count = stack.fcm.request_count() + 250;

    stack.db.commit(Push::to_all(&members)).await;

    // The fake allows 100 streams a connection, and has answered none yet.
    stack.fcm.wait_for_requests(count).await;
    gate.open();
    stack.db.wait_until_none_pending().await;
    assert_eq!(stack.db.count(Status::Sent).await, count as u64);
    let requests = stack.fcm.requests();
    assert_eq!(requests.len(), count);
    assert!(requests.iter().all(|sent| sent.version == Version::HTTP_2));
}

#[tokio::test]
async fn nothing_is_sent_to_a_server_whose_certificate_is_not_trusted() {
    let stack = stack().await;
    let stranger = FakeFcm::builder().tls().start();
    let relay = stack.relay().set("fcm.endpoint", stranger.url());
    let _relay = relay.start().await;

    let row = failed_try(&stack, "token", Reply::ok()).await;

    assert_eq!((code(&row), row.retry_count), ("TRANSPORT", 0));
    assert!(row.error().contains("certificate"), "{row:?}");
    assert_eq!(stranger.request_count() + stranger.refusals().len(), 0);
}
