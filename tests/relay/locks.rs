//! The application's transactions neither wait on the relay nor die by it, and do not hold it up.

use std::time::Duration;

use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use testkit::{Gate, Push, Reply, Status, seoul_now};

use crate::support::{locking, outbox_row, quick_retries, stack};

/// A notice to admins belongs to no member, so deleting a member cascades to the outbox alone.
fn notice(admins: &[u64]) -> Push {
    Push::to_all(admins).kind("ADMIN_RETURN_APPLY").values("회원1,2701,우산")
}

#[tokio::test]
async fn an_open_transaction_holds_up_no_later_row_and_its_own_goes_at_its_commit() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let _relay = stack.relay().set("poller.interval", "10m").start().await;
    let mut slow = stack.db.conn().await;
    slow.query_drop("BEGIN").await.unwrap();
    let earlier = Push::to(member).next_retry_at(seoul_now());
    let earlier = earlier.write(&mut slow).await.unwrap();

    let later = stack.db.push(member).await;

    stack.db.wait_for_status(later, Status::Sent).await;
    assert_eq!(stack.fcm.request_count(), 1);
    slow.query_drop("COMMIT").await.unwrap();
    stack.db.wait_for_status(earlier, Status::Sent).await;
}

#[tokio::test]
async fn nothing_is_locked_during_a_send_and_a_row_deleted_meanwhile_is_let_go() {
    let stack = stack().await;
    let (admins, gate) = (stack.db.add_members(2).await, Gate::closed());
    stack.fcm.always(Reply::ok().held_by(&gate));
    let relay = stack.relay().start().await;
    let ids = stack.db.commit_all(&[notice(&admins)]).await;
    stack.fcm.wait_for_requests(2).await;

    // It would wait until the sends time out, which the rows' states would show.
    let delete = format!("DELETE FROM member WHERE member_id = {}", admins[0]);
    stack.db.execute(&delete).await;
    gate.open();

    let row = stack.db.wait_for_status(ids[1], Status::Sent).await;
    assert_eq!(row.retry_count, 0);
    relay.wait_for_metric("stale_results_total", &[], 1.0).await;
    assert_eq!(stack.db.find_row(ids[0]).await, None);
}

#[tokio::test]
async fn the_result_for_a_locked_row_waits_for_it_while_the_others_are_written() {
    let stack = stack().await;
    let (admins, gate) = (stack.db.add_members(3).await, Gate::closed());
    stack.fcm.always(Reply::ok().held_by(&gate));
    let _relay = stack.relay().start().await;
    let ids = stack.db.commit_all(&[notice(&admins)]).await;
    stack.fcm.wait_for_requests(3).await;
    let mut application = locking(&stack.db, &outbox_row(ids[1])).await;

    gate.open();

    for other in [ids[0], ids[2], stack.db.push(admins[2]).await] {
        stack.db.wait_for_status(other, Status::Sent).await;
    }
    application.query_drop("ROLLBACK").await.unwrap();
    stack.db.wait_for_status(ids[1], Status::Sent).await;
    assert_eq!(stack.fcm.requests_for(ids[1]).len(), 1);
}

#[tokio::test]
async fn a_locked_due_row_is_skipped_and_goes_once_it_is_free() {
    let stack = stack().await;
    let admins = stack.db.add_members(3).await;
    let due = notice(&admins).next_retry_at(seoul_now());
    let ids = stack.db.commit_all(&[due]).await;
    let mut application = locking(&stack.db, &outbox_row(ids[0])).await;

    let _relay = stack.relay().set("poller.interval", "10m").start().await;

    for &other in &ids[1..] {
        stack.db.wait_for_status(other, Status::Sent).await;
    }
    assert_eq!(stack.fcm.request_count(), 2);
    application.query_drop("COMMIT").await.unwrap();
    stack.db.wait_for_status(ids[0], Status::Sent).await;
}

#[tokio::test]
async fn inserts_and_cascading_deletes_that_race_with_the_relay_never_fail() {
    for hold in ["0", "50ms"] {
        race_with_the_relay(hold).await;
    }
}

async fn race_with_the_relay(hold: &str) {
    const ROUNDS: usize = 40;
    let stack = stack().await;
    let members = stack.db.add_members(3 * ROUNDS * 4).await;
    // Every kind of write takes part: results, retries and cleared tokens.
    stack.fcm.script(|sent| match sent.id % 11 {
        0 => Reply::unregistered(),
        1 | 2 => Reply::third_party_auth_error(),
        _ => Reply::ok(),
    });
    let relay = quick_retries(&stack).set("poller.interval", "20ms").set("dispatch.hold", hold);
    let relay = relay.start().await;
    let application = async |(seed, members): (u64, &[u64])| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut conn = stack.db.conn().await;
        // With no gap locks, the writers cannot deadlock with each other.
        let isolation = conn.query_drop("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED");
        isolation.await.unwrap();
        for admins in members.chunks(4) {
            let notices = vec![notice(admins); 5];
            Push::write_all(&notices, &mut conn).await.unwrap();
            for admin in &admins[..3] {
                tokio::time::sleep(Duration::from_millis(random.u64(0..15))).await;
                let delete = format!("DELETE FROM member WHERE member_id = {admin}");
                conn.query_drop(delete).await.unwrap();
            }
        }
    };

    join_all((1..).zip(members.chunks(ROUNDS * 4)).map(application)).await;

    stack.db.wait_until_none_pending().await;
    assert_eq!(stack.db.rows().await.len(), 3 * ROUNDS * 5);
    let raced = relay.metric("stale_results_total", &[]).await;
    // Under a hold the delete waits for the result instead.
    assert!(raced > 0.0 || hold != "0", "no delete met a row in flight");
    assert!(!relay.logs().contains("Deadlock"), "{}", relay.logs());
}
