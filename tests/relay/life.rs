//! Each way that a row can go from PENDING.

use std::time::Duration;

use chrono::TimeDelta;
use testkit::{Gate, OutboxRow, Push, Reply, Status, rental_config, scratch_dir, seoul_now};

use crate::support::{quick_retries, stack};

fn has_error(row: &OutboxRow) -> bool {
    row.last_error.is_some()
}

#[tokio::test]
async fn a_row_that_keeps_failing_is_tried_four_times_and_ends_failed() {
    let stack = stack().await;
    stack.fcm.always(Reply::unavailable());
    let relay = quick_retries(&stack).start().await;

    let id = stack.db.push(stack.db.add_member("token").await).await;

    let row = stack.db.wait_for_status(id, Status::Failed).await;
    assert_eq!(row.retry_count, 3);
    assert!(row.error().starts_with("UNAVAILABLE"), "{row:?}");
    assert_eq!(stack.fcm.request_count(), 4);
    let line = relay.wait_for_log("outcome=failed").await;
    assert!(line.contains("ERROR") && line.contains("attempt=4"), "{line}");
}

#[tokio::test]
async fn the_shipped_steps_are_30_seconds_2_minutes_and_5_minutes_with_jitter() {
    let stack = stack().await;
    // This one is always the row's own, even if every row gets it.
    stack.fcm.always(Reply::third_party_auth_error());
    let push = Push::to(stack.db.add_member("token").await).next_retry_at(seoul_now());
    let _relay = stack.relay().start().await;

    for (retries, step) in [(0, 30.0), (1, 120.0), (2, 300.0)] {
        let earlier = push.clone().retry_count(retries).last_error("earlier");
        let mut waits = Vec::new();
        for id in stack.db.bulk_insert(20, |_| earlier.clone()).await {
            let failed = |row: &OutboxRow| row.error().starts_with("THIRD_PARTY");
            let row = stack.db.wait_for_row(id, "a try fails", failed).await;
            assert_eq!(row.retry_count, retries + 1);
            // The wait was chosen between the row's creation and its last write.
            let wait_from = |time| TimeDelta::as_seconds_f64(row.next_retry_at - time) / step;
            assert!(wait_from(row.created_at) >= 0.8, "{row:?}");
            assert!(wait_from(row.updated_at) <= 1.21, "{row:?}");
            waits.push(wait_from(row.created_at));
        }
        waits.sort_by(f64::total_cmp);
        assert!(waits[19] - waits[0] > 0.05, "no jitter: {waits:?}");
    }
}

#[tokio::test]
async fn a_retry_reads_the_members_token_again() {
    let stack = stack().await;
    let (member, gate) = (stack.db.add_member("old").await, Gate::closed());
    stack.fcm.reply_next([Reply::internal().held_by(&gate)]);
    let _relay = quick_retries(&stack).start().await;
    let id = stack.db.push(member).await;
    stack.fcm.wait_for_request(id).await;

    stack.db.set_token(member, "new").await;
    gate.open();

    stack.db.wait_for_status(id, Status::Sent).await;
    assert_eq!(stack.fcm.accepted()[0].token, "new");
}

#[tokio::test]
async fn a_row_past_its_ttl_expires_unsent_and_keeps_its_last_error() {
    let stack = stack().await;
    let late = Push::to(stack.db.add_member("token").await).aged(Duration::from_secs(601));
    let retried = late.clone().retry_count(2).last_error("INTERNAL: earlier");
    let ids = stack.db.commit_all(&[late, retried]).await;

    let relay = stack.relay().start().await;

    let untried = stack.db.wait_for_status(ids[0], Status::Expired).await;
    let retried = stack.db.wait_for_status(ids[1], Status::Expired).await;
    assert!(untried.error().starts_with("EXPIRED"), "{untried:?}");
    assert!(retried.error().ends_with("INTERNAL: earlier"), "{retried:?}");
    assert_eq!((untried.retry_count, retried.retry_count), (0, 2));
    assert_eq!(stack.fcm.request_count(), 0);
    assert!(relay.wait_for_log("outcome=expired").await.contains("ERROR"));
}

#[tokio::test]
async fn a_row_expires_at_once_if_its_next_try_would_be_too_late() {
    let stack = stack().await;
    let members = stack.db.add_members(2).await;
    stack.fcm.always_reply_to("token-1", Reply::unavailable());
    let much_later = Reply::quota_exceeded().retry_after(3600);
    stack.fcm.always_reply_to("token-2", much_later);
    let last_step = Push::to(members[0]).retry_count(2).last_error("earlier");
    let last_step = last_step.aged(Duration::from_secs(400));

    for (push, retries, cause) in [(last_step, 2, "UNAVAILABLE"), (Push::to(members[1]), 0, "QUOTA_EXCEEDED")] {
        let id = stack.db.commit(push).await;
        let _relay = stack.relay().start().await;

        let row = stack.db.wait_for_status(id, Status::Expired).await;
        assert!(row.error().starts_with("EXPIRED") && row.error().contains(cause));
        assert_eq!(row.retry_count, retries);
        assert_eq!(stack.fcm.requests_for(id).len(), 1);
    }
}

#[tokio::test]
async fn a_row_in_flight_is_not_expired_when_its_ttl_ends() {
    let stack = stack().await;
    let (member, gate) = (stack.db.add_member("token").await, Gate::closed());
    stack.fcm.always(Reply::ok().held_by(&gate));
    let relay = stack.relay().set("retry.ttl", "4s");
    let _relay = relay.set("poller.interval", "100ms").start().await;
    let id = stack.db.push(member).await;
    stack.fcm.wait_for_request(id).await;

    let expiry = stack.db.row(id).await.created_at + Duration::from_secs(4);
    testkit::eventually("the TTL has ended", async || testkit::seoul_now() > expiry).await;
    let late = Push::to(member).aged(Duration::from_secs(100));
    let late = stack.db.commit(late).await;
    stack.db.wait_for_status(late, Status::Expired).await;
    gate.open();

    stack.db.wait_for_status(id, Status::Sent).await;
}

#[tokio::test]
async fn a_row_that_is_due_later_than_its_head_start_waits_for_its_time() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let relay = stack.relay().set("poller.head_start", "0");
    let _relay = relay.set("poller.interval", "10m").start().await;
    let due = seoul_now() + Duration::from_secs(4);
    let push = Push::to(member).aged(Duration::ZERO).next_retry_at(due);

    let id = stack.db.commit(push).await;

    stack.fcm.wait_for_request(id).await;
    assert!(seoul_now() >= due);
}

#[tokio::test]
async fn a_type_with_no_template_is_handed_back_until_one_comes() {
    let stack = stack().await;
    let push = Push::to(stack.db.add_member("token").await).kind("USER_OVERDUE");
    let relay = stack.relay().start().await;
    let id = stack.db.commit(push).await;

    let row = stack.db.wait_for_row(id, "it is handed back", has_error).await;

    assert_eq!((row.status, row.retry_count), (Status::Pending, 0));
    assert!(row.error().starts_with("NO_TEMPLATE") && row.error().contains("USER_OVERDUE"));
    relay.terminate().await;
    let folder = scratch_dir();
    let templates = folder.path().join("templates.toml");
    let shipped = std::fs::read_to_string(rental_config().with_file_name("rental-templates.toml"));
    std::fs::write(&templates, shipped.unwrap() + "[USER_OVERDUE]\ntitle = '연체'").unwrap();
    let relay = stack.relay().set("message.templates", templates.display());
    let _relay = relay.start().await;
    let row = stack.db.wait_for_status(id, Status::Sent).await;
    assert_eq!((row.retry_count, row.last_error), (0, None));
}

#[tokio::test]
async fn a_row_that_is_handed_back_again_and_again_expires_with_its_ttl() {
    let stack = stack().await;
    let push = Push::to(stack.db.add_member("token").await).kind("USER_OVERDUE");
    let _relay = stack.relay().set("retry.ttl", "4s").start().await;

    let id = stack.db.commit(push).await;

    let row = stack.db.wait_for_status(id, Status::Expired).await;
    assert!(row.error().contains("NO_TEMPLATE"), "{row:?}");
    assert!(row.updated_at >= row.created_at + Duration::from_secs(4));
    assert_eq!(row.retry_count, 0);
}

#[tokio::test]
async fn a_killed_relays_row_goes_again_when_its_lease_ends_even_if_out_of_tries() {
    let stack = stack().await;
    let members = stack.db.add_members(3).await;
    let due = |member| Push::to(member).next_retry_at(seoul_now());
    let last_try = |member| due(member).retry_count(3).last_error("earlier");
    let pushes = [due(members[0]), last_try(members[1]), last_try(members[2])];
    let ids = stack.db.commit_all(&pushes).await;
    stack.fcm.always(Reply::hang());
    let command = stack.relay().set("poller.interval", "10m");
    let command = command.set("dispatch.timeout", "3s").set("dispatch.lease", "5s");
    let relay = command.start().await;
    stack.fcm.wait_for_requests(3).await;

    relay.kill().await;

    let leased = stack.db.rows().await;
    stack.fcm.always(Reply::ok());
    stack.fcm.always_reply_to("token-3", Reply::third_party_auth_error());
    let _relay = command.start().await;
    let endings = [Status::Sent, Status::Sent, Status::Failed];
    for ((id, leased), ending) in ids.into_iter().zip(leased).zip(endings) {
        let row = stack.db.wait_for_status(id, ending).await;
        assert!(row.updated_at >= leased.next_retry_at, "{leased:?} {row:?}");
        assert_eq!(stack.fcm.requests_for(id).len(), 2);
    }
}

#[tokio::test]
async fn rows_that_have_ended_are_left_as_they_are() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let ended = [Status::Sent, Status::Failed, Status::Expired];
    let ended = ended.map(|status| Push::to(member).status(status).next_retry_at(seoul_now()));
    let _relay = stack.relay().start().await;

    stack.db.commit_all(&ended).await;
    let before = stack.db.rows().await;

    let next = stack.db.push(member).await;
    stack.db.wait_for_status(next, Status::Sent).await;
    assert_eq!(stack.db.rows().await[..3], before);
    assert_eq!(stack.fcm.request_count(), 1);
}
