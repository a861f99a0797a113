//! The basic paths from a commit to FCM. CI runs this module on every supported server.

use std::time::Duration;

use mysql_async::prelude::Queryable;
use testkit::{Mysql, Push, Relay, Reply, Stack, Status, eventually};

use crate::{
    probes::{assert_fast_path, let_sweeps_end, without_polling},
    support::{locking, quick_retries, stack, stack_on},
};

async fn wait_for_sent(relay: &Relay, trigger: &str, count: f64) {
    let labels = [("trigger", trigger), ("outcome", "sent")];
    relay.wait_for_metric("dispatch_total", &labels, count).await;
}

/// A relay that is past the sweeps that follow a connect, so that only the binlog brings it new rows.
async fn without_polls(stack: &Stack) -> Relay {
    let relay = without_polling(stack).start().await;
    let_sweeps_end(&relay).await;
    relay
}

fn sent_ids(stack: &Stack) -> Vec<u64> {
    let mut ids: Vec<_> = stack.fcm.requests().iter().map(|sent| sent.id).collect();
    ids.sort();
    ids
}

#[tokio::test]
async fn the_binlog_brings_a_committed_row_and_never_one_that_was_rolled_back() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let relay = without_polls(&stack).await;
    let mut application = stack.db.conn().await;

    application.query_drop("BEGIN").await.unwrap();
    Push::to(member).write(&mut application).await.unwrap();
    application.query_drop("ROLLBACK; BEGIN").await.unwrap();
    let id = Push::to(member).write(&mut application).await.unwrap();
    application.query_drop("SAVEPOINT kept").await.unwrap();
    Push::to(member).write(&mut application).await.unwrap();
    let end = application.query_drop("ROLLBACK TO kept; COMMIT");
    end.await.unwrap();

    let row = stack.db.wait_for_status(id, Status::Sent).await;
    assert_eq!((row.retry_count, row.last_error), (0, None));
    // Another test's statement on the shared server starts a poll, which may have won that row.
    assert_fast_path(&relay, &stack.db, member).await;
    assert!(relay.terminate().await.success());
    let committed = stack.db.rows_where("TRUE").await;
    assert_eq!(committed[0].id, id);
    assert_eq!(sent_ids(&stack), committed.iter().map(|row| row.id).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_row_whose_event_comes_before_it_is_visible_does_not_wait_for_the_poller() {
    // MySQL then announces each commit 20 ms before it shows. On MariaDB the race is left to chance.
    let server = Mysql::dedicated().flag("--loose-binlog-group-commit-sync-delay=20000");
    let stack = stack_on(&server.start().await).await;
    let member = stack.db.add_member("token").await;
    let relay = without_polls(&stack).await;

    for _ in 0..30 {
        let id = stack.db.push(member).await;
        stack.fcm.wait_for_request(id).await;
    }

    wait_for_sent(&relay, "binlog", 30.0).await;
    assert_eq!(stack.fcm.request_count(), 30);
}

#[tokio::test]
async fn rows_written_while_the_relay_was_down_go_at_its_start() {
    let stack = stack().await;
    let members = stack.db.add_members(20).await;
    // Every other row is past its next_retry_at. The rest have only their head start.
    let age = |n: usize| Duration::from_secs([0, 1000][n % 2]);
    let written = |n| {
        let push = Push::to(members[n % members.len()]).aged(age(n));
        let due = testkit::seoul_now() - age(n) + Duration::from_secs(600);
        push.next_retry_at(due)
    };
    let ids = stack.db.bulk_insert(2400, written).await;

    // A head start that outlasts the test's patience, so that none of the rows merely comes due.
    let relay = stack.relay().set("poller.head_start", "10m");
    let relay = relay.set("poller.interval", "10m").set("retry.ttl", "1h");
    let relay = relay.start().await;

    wait_for_sent(&relay, "poller", 2400.0).await;
    assert_eq!(sent_ids(&stack), ids);
    assert_eq!(stack.db.count(Status::Sent).await, 2400);
}

async fn the_poller_delivers_new_rows(stack: &Stack, relay: &Relay) {
    let member = stack.db.add_member("token").await;
    for _ in 0..2 {
        let id = stack.db.push(member).await;
        let written = stack.db.row(id).await;
        let row = stack.db.wait_for_status(id, Status::Sent).await;
        assert!(row.updated_at < written.next_retry_at, "no head start");
    }
    wait_for_sent(relay, "poller", 2.0).await;
    assert_eq!(relay.metric("binlog_connected", &[]).await, 0.0);
    assert_eq!(stack.fcm.request_count(), 2);
}

#[tokio::test]
async fn the_poller_delivers_with_the_binlog_off_in_the_configuration() {
    let stack = stack().await;
    let relay = stack.relay().set("binlog.enabled", false).start().await;
    the_poller_delivers_new_rows(&stack, &relay).await;
    assert!(!relay.logs().contains("WARN"), "{}", relay.logs());
}

#[tokio::test]
async fn the_poller_delivers_without_replication_grants_and_the_log_names_them() {
    let stack = stack().await;
    stack.db.revoke_replication().await;
    let relay = stack.relay().start().await;
    the_poller_delivers_new_rows(&stack, &relay).await;
    let warning = relay.wait_for_log("no binlog").await;
    assert!(warning.contains("REPLICATION"), "{warning}");
}

#[tokio::test]
async fn the_poller_delivers_from_a_server_that_has_no_binlog() {
    let stack = stack_on(&Mysql::dedicated().without_binlog().start().await).await;
    let relay = stack.relay().start().await;
    the_poller_delivers_new_rows(&stack, &relay).await;
    relay.wait_for_log("no binlog").await;
}

#[tokio::test]
async fn a_retry_wakes_the_poller_and_comes_no_sooner_than_its_step() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let failures = [Reply::unavailable(), Reply::internal()];
    stack.fcm.reply_to("token", failures);
    let relay = stack.relay().set("retry.backoff", r#"["300ms", "3s"]"#);
    let _relay = relay.set("poller.interval", "10m").start().await;

    let id = stack.db.push(member).await;

    let row = stack.db.wait_for_status(id, Status::Sent).await;
    assert_eq!((row.retry_count, row.last_error), (2, None));
    let [first, second, third] = &stack.fcm.requests_for(id)[..] else {
        panic!("not three tries: {:?}", stack.fcm.arrivals());
    };
    assert!(second.arrived - first.arrived >= Duration::from_millis(240));
    assert!(third.arrived - second.arrived >= Duration::from_millis(2400));
    assert_eq!(first.data, third.data);
}

#[tokio::test]
async fn one_recipients_dead_token_is_cleared_and_touches_no_other() {
    let stack = stack().await;
    let admins = stack.db.add_members(3).await;
    stack.fcm.always_reply_to("token-2", Reply::unregistered());
    let relay = stack.relay().start().await;

    let ids = stack.db.commit_all(&[Push::to_all(&admins)]).await;

    let dead = stack.db.wait_for_status(ids[1], Status::Failed).await;
    assert!(dead.error().starts_with("UNREGISTERED"), "{dead:?}");
    assert_eq!(stack.db.token_of(admins[1]).await, None);
    for other in [0, 2] {
        stack.db.wait_for_status(ids[other], Status::Sent).await;
        assert!(stack.db.token_of(admins[other]).await.is_some());
    }
    assert_eq!(sent_ids(&stack), ids);
    assert_eq!(relay.metric("tokens_cleared_total", &[]).await, 1.0);
}

#[tokio::test]
async fn a_dead_token_of_a_locked_member_is_cleared_later_and_no_insert_queues_behind_that() {
    let stack = stack().await;
    let member = stack.db.add_member("dead").await;
    stack.fcm.always_reply_to("dead", Reply::unregistered());
    let mut open = stack.db.conn().await;
    open.query_drop("BEGIN").await.unwrap();
    // Its foreign key share-locks the member.
    Push::to(member).write(&mut open).await.unwrap();
    let _relay = stack.relay().start().await;
    let mut writer = stack.db.conn().await;
    let impatient = writer.query_drop("SET innodb_lock_wait_timeout = 1");
    impatient.await.unwrap();

    for _ in 0..3 {
        let id = Push::to(member).write(&mut writer).await.unwrap();
        let row = stack.db.wait_for_status(id, Status::Failed).await;
        assert!(row.error().starts_with("UNREGISTERED"), "{row:?}");
    }

    assert_eq!(stack.db.token_of(member).await.as_deref(), Some("dead"));
    open.query_drop("ROLLBACK").await.unwrap();
    let is_cleared = async || stack.db.token_of(member).await.is_none();
    eventually("the token is cleared", is_cleared).await;
}

#[tokio::test]
async fn a_token_that_an_open_transaction_replaces_is_never_cleared() {
    let stack = stack().await;
    let member = stack.db.add_member("dead").await;
    stack.fcm.always_reply_to("dead", Reply::unregistered());
    let id = stack.db.push(member).await;
    let mut login = locking(&stack.db, "member").await;
    let register = login.query_drop("UPDATE member SET fcm_token = 'new'");
    register.await.unwrap();
    let relay = quick_retries(&stack).set("log.level", "debug").start().await;
    stack.db.wait_for_status(id, Status::Failed).await;
    assert!(!relay.logs().contains("no more tries"));

    login.query_drop("COMMIT").await.unwrap();

    relay.wait_for_log("no more tries to clear the token").await;
    let next = stack.db.push(member).await;
    assert_eq!(stack.fcm.wait_for_request(next).await.token, "new");
    assert_eq!(relay.metric("tokens_cleared_total", &[]).await, 0.0);
}
