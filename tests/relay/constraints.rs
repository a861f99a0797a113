//! Triggers and constraints of the application's neither double a row nor let one row stop the others.

use std::time::Duration;

use testkit::{Push, Reply, Stack, Status, eventually, seoul_now};

use crate::{
    probes::*,
    support::{quick_retries, stack},
};

const TABLE: &str = "notification_push_outbox";

async fn before_update(stack: &Stack, body: &str) {
    stack.db.execute(&format!("CREATE TRIGGER own BEFORE UPDATE ON {TABLE} FOR EACH ROW {body}")).await;
}

#[tokio::test]
async fn a_trigger_that_stamps_or_counts_doubles_no_row() {
    let bodies = [
        "SET NEW.updated_at = NOW(6)",
        "SET NEW.updated_at = NOW() + INTERVAL 9 HOUR",
        "SET NEW.updated_at = OLD.updated_at",
        "SET NEW.retry_count = OLD.retry_count + 2",
        "SET NEW.last_error = IFNULL(NEW.last_error, '')",
    ];
    let run = async |body| {
        let stack = stack().await;
        before_update(&stack, body).await;
        let member = stack.db.add_member("token").await;
        let relay = stack.relay().start().await;

        let ids = stack.db.commit_all(&[Push::to(member), due_push(member)]).await;

        relay.wait_for_metric("dispatch_total", &[("outcome", "sent")], 2.0).await;
        assert_all_sent(&stack, &ids).await;
        assert_eq!((stack.fcm.request_count(), relay.metric("stale_results_total", &[]).await), (2, 0.0), "{body}");
    };
    futures_util::future::join_all(bodies.map(run)).await;
}

#[tokio::test]
async fn a_cap_on_retry_count_stops_no_try() {
    let stack = stack().await;
    let db = &stack.db;
    db.execute(&format!("ALTER TABLE {TABLE} ADD CHECK (retry_count <= 3)")).await;
    let (good, bad) = (db.add_member("good").await, db.add_member("bad").await);
    stack.fcm.always_reply_to("bad", Reply::third_party_auth_error());
    let retry = |member, count| due_push(member).retry_count(count).last_error("UNAVAILABLE");
    let ids = db.commit_all(&[retry(good, 1), retry(good, 3), retry(bad, 3), retry(good, 2)]).await;

    let _relay = quick_retries(&stack).start().await;

    assert_eq!(db.wait_for_status(ids[2], Status::Failed).await.retry_count, 3);
    assert_all_sent(&stack, &[ids[0], ids[1], ids[3]]).await;
    assert_eq!(stack.fcm.request_count(), 4);
}

#[tokio::test]
async fn a_cap_on_retry_count_does_not_end_the_slow_lane() {
    let stack = stack().await;
    stack.db.execute(&format!("ALTER TABLE {TABLE} ADD CHECK (retry_count <= 3)")).await;
    stack.fcm.reply_next(vec![Reply::third_party_auth_error(); 6]);
    let _relay = quick_retries(&stack).set("retry.slow_lane", "100ms").start().await;

    let id = stack.db.push(stack.db.add_member("token").await).await;

    assert_eq!(stack.db.wait_for_status(id, Status::Sent).await.retry_count, 3);
    assert_eq!(stack.fcm.request_count(), 7);
}

#[tokio::test]
async fn a_row_that_cannot_be_claimed_or_expired_waits_alone() {
    let stack = stack().await;
    let db = &stack.db;
    let (member, frozen) = (db.add_member("token").await, db.add_member("frozen").await);
    let refuse = format!(
        "IF OLD.receiver_id = {frozen} OR NEW.delivery_status = 'EXPIRED' THEN \
         SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'private'; END IF"
    );
    before_update(&stack, &refuse).await;
    let late = Push::to(member).aged(Duration::from_secs(700));
    let stuck = db.commit_all(&[due_push(frozen), late]).await;
    let others = db.bulk_insert(50, |_| due_push(member)).await;

    let relay = stack.relay().start().await;

    let line = relay.wait_for_log("cannot write to rows").await;
    assert!(line.contains("ERROR") && line.contains("1644") && !line.contains("private"), "{line}");
    for id in others {
        db.wait_for_status(id, Status::Sent).await;
    }
    assert_eq!(db.count(Status::Pending).await, stuck.len() as u64);
    // No send waits for a write, so the row that can take none has gone, once.
    assert_eq!(stack.fcm.request_count(), 51);
    assert!(relay.is_ready().await);
}

#[tokio::test]
async fn a_row_whose_result_is_refused_keeps_its_lease_and_goes_once() {
    let stack = stack().await;
    let db = &stack.db;
    let (member, frozen) = (db.add_member("token").await, db.add_member("frozen").await);
    let refuse =
        format!("IF OLD.receiver_id = {frozen} AND NEW.delivery_status = 'SENT' THEN SIGNAL SQLSTATE '45000'; END IF");
    before_update(&stack, &refuse).await;
    let command = with_short_lease(stack.relay());
    let _relays = [command.start().await, command.start().await];

    let ids = db.commit_all(&[due_push(frozen), due_push(member)]).await;

    db.wait_for_status(ids[1], Status::Sent).await;
    let two_leases_on = seoul_now() + Duration::from_secs(11);
    eventually("the lease is renewed", async || db.row(ids[0]).await.next_retry_at > two_leases_on).await;
    db.execute("DROP TRIGGER own").await;
    assert_all_sent(&stack, &ids).await;
    assert_eq!(stack.fcm.request_count(), 2);
}
