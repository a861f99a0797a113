//! What an incident leaves in the log.

use std::time::Duration;

use testkit::{Push, Reply, Status};

use crate::{outbox::Outbox, probes::due_push, support::stack};

#[tokio::test]
async fn of_thousands_of_expired_rows_and_dead_tokens_the_first_few_are_logged_and_the_rest_counted() {
    let stack = stack().await;
    let members = stack.db.add_members(300).await;
    stack.db.bulk_insert(5000, |_| Push::to(members[0]).aged(Duration::from_secs(700))).await;
    stack.db.commit(Push::to_all(&members)).await;
    stack.fcm.always(Reply::unregistered());
    let relay = stack.relay().start().await;

    stack.db.wait_until_none_pending().await;
    relay.terminate().await;

    let logs = relay.logs();
    assert!(logs.lines().count() < 60, "{logs}");
    for (cause, level, total) in [("EXPIRED", "ERROR", 5000), ("UNREGISTERED", "INFO", 300)] {
        let lines = logs.lines().filter(|line| line.contains(&format!("cause={cause}")));
        let rows = |line: &str| {
            assert!(line.contains(level), "{line}");
            line.split(' ').find_map(|word| word.strip_prefix("rows=")).map_or(1, |count| count.parse().unwrap())
        };
        assert_eq!(lines.map(rows).sum::<u64>(), total, "{logs}");
    }
}

#[tokio::test]
async fn a_row_that_expires_untried_says_so_and_why() {
    let outbox = Outbox::new().await;
    let expired = "payload = 'a', expires_at = NOW(6)";
    let before_the_start = outbox.insert(expired).await;
    let relay = outbox.relay_without_polls().start().await;
    let explains = async |id: u64, why: &str| {
        let last_error = outbox.wait_for_status(id, "EXPIRED").await.last_error;
        assert!(last_error.contains("never tried") && last_error.contains(why), "{last_error}");
        let line = relay.wait_for_log(&format!("not sent row={id} ")).await;
        assert!(line.contains(why) && !line.contains("attempt"), "{line}");
    };
    explains(before_the_start, "when this relay started").await;

    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    stack.fcm.always(Reply::project_quota_exceeded().retry_after(600));
    let relay = stack.relay().set("retry.ttl", "3s").start().await;
    stack.db.push(member).await;
    relay.wait_for_log("delivery is paused").await;
    let row = stack.db.wait_for_status(stack.db.commit(due_push(member)).await, Status::Expired).await;
    assert!(row.error().ends_with("never tried: the destination was down"), "{row:?}");
}
