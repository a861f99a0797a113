//! Under a backlog neither new rows nor retries starve. The order of arrival shows it, whatever the machine's speed.

use std::time::Duration;

use testkit::{Push, Reply, Stack, seoul_now};

use crate::{probes::*, support::stack};

/// At the rate limit, each backlog takes a minute. No test waits for its end.
const BACKLOG: usize = 6000;
const RATE_LIMIT: u32 = 100;

fn new_row(member: u64) -> Push {
    Push::to(member)
}

fn overdue_row(member: u64) -> Push {
    Push::to(member).aged(Duration::from_secs(120))
}

fn due_retry(member: u64) -> Push {
    overdue_row(member).retry_count(1).last_error("UNAVAILABLE")
}

fn sends_before(stack: &Stack, id: u64) -> usize {
    let arrivals = stack.fcm.arrivals();
    let accepted = arrivals.iter().position(|it| it.id == id && it.accepted);
    accepted.unwrap_or_else(|| panic!("row {id} was not accepted"))
}

/// Into a backlog of this kind comes a new row, which fails once. Both its tries must overtake most of the backlog.
async fn assert_overtakes(backlog_row: fn(u64) -> Push, binlog: bool) {
    let stack = stack().await;
    let db = &stack.db;
    let (crowd, latecomer) = (db.add_member("crowd").await, db.add_member("late").await);
    stack.fcm.reply_to("late", [Reply::internal()]);
    let backlog = db.bulk_insert(BACKLOG, |_| backlog_row(crowd)).await;
    let relay = if binlog { without_polling(&stack) } else { stack.relay() };
    let _relay = relay
        .set("binlog.enabled", binlog)
        .set("dispatch.rate_limit", RATE_LIMIT)
        .set("retry.backoff", r#"["500ms","500ms"]"#)
        .start()
        .await;
    // By then the backlog is no longer what has just been written.
    stack.fcm.wait_for_requests(3 * RATE_LIMIT as usize).await;

    let id = db.push(latecomer).await;
    db.wait_for_status(id, testkit::Status::Sent).await;

    let position = sends_before(&stack, id);
    assert!(position < backlog.len() / 3, "it came after {position} others");
}

#[tokio::test]
async fn a_new_row_and_its_retry_overtake_a_backlog_of_overdue_rows() {
    tokio::join!(assert_overtakes(overdue_row, true), assert_overtakes(overdue_row, false));
}

#[tokio::test]
async fn a_new_row_and_its_retry_overtake_a_backlog_of_new_rows() {
    tokio::join!(assert_overtakes(new_row, true), assert_overtakes(new_row, false));
}

#[tokio::test]
async fn a_new_row_and_its_retry_overtake_a_retry_storm() {
    tokio::join!(assert_overtakes(due_retry, true), assert_overtakes(due_retry, false));
}

#[tokio::test]
async fn old_retries_go_on_under_a_flood_of_new_rows() {
    let stack = stack().await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let _relay = without_polling(&stack).set("dispatch.rate_limit", RATE_LIMIT).start().await;
    for _ in 0..BACKLOG / 1000 {
        db.commit(Push::to_all(&[member; 1000])).await;
    }

    let soon = seoul_now() + Duration::from_secs(1);
    let retries = db.commit_all(&vec![due_retry(member).next_retry_at(soon); 20]).await;

    for id in retries {
        stack.fcm.wait_for_request(id).await;
        let position = sends_before(&stack, id);
        assert!(position < BACKLOG / 3, "it came after {position} others");
    }
}

#[tokio::test]
async fn a_transaction_larger_than_every_queue_is_sent_whole_without_the_poller() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let relay = without_polling(&stack).start().await;
    let_sweeps_end(&relay).await;

    let ids = stack.db.commit_all(&[Push::to_all(&[member; 8000])]).await;

    assert_all_sent(&stack, &ids).await;
    sent_before_due(&stack.db, ids[7999]).await;
    assert_no_duplicate(&stack);
}
