//! The server answers, but takes no write for a while.

use std::time::Duration;

use mysql_async::prelude::Queryable;
use testkit::{Gate, Mysql, Reply, Status, eventually, seoul_now};

use crate::{probes::*, support::stack_on};

/// A relay has 200 sends in flight when `lock` is taken. It is released `beyond` the end of their leases.
async fn assert_nothing_is_doubled(lock: &str, beyond: Duration) {
    let stack = stack_on(&Mysql::dedicated().start().await).await;
    let db = &stack.db;
    let members = db.add_members(200).await;
    let command = stack.relay().set("dispatch.timeout", "8s").set("dispatch.lease", "10s");
    let sender = command.start().await;
    warm_up(&stack, &sender, 240).await;
    let (replies, before) = (Gate::closed(), stack.fcm.request_count());
    stack.fcm.always(Reply::ok().held_by(&replies));
    let ids = db.bulk_insert(200, |n| due_push(members[n])).await;
    stack.fcm.wait_for_requests(before + ids.len()).await;
    let _other = command.start().await;
    let lease_end =
        db.rows_where("delivery_status = 'PENDING'").await.iter().map(|row| row.next_retry_at).max().unwrap();

    let mut dump = db.conn().await;
    dump.query_drop(lock).await.unwrap();
    replies.open();
    sender.wait_for_metric("in_flight_requests", &[], 0.0).await;
    sender.freeze();
    eventually("the leases are over", async || seoul_now() > lease_end + beyond).await;

    dump.query_drop("UNLOCK TABLES").await.unwrap();
    // Which relay writes first is otherwise chance. Here it is the one without the results.
    let later = db.commit(due_push(members[0])).await;
    db.wait_for_status(later, Status::Sent).await;
    sender.thaw();

    assert_all_sent(&stack, &ids).await;
    assert_no_duplicate(&stack);
    assert_no_retry_spent(db).await;
}

#[tokio::test]
async fn a_table_lock_that_outlasts_the_leases_doubles_nothing() {
    assert_nothing_is_doubled("LOCK TABLES notification_push_outbox READ", Duration::from_secs(13)).await;
}

#[tokio::test]
async fn a_global_read_lock_that_ends_before_any_claim_has_failed_doubles_nothing() {
    assert_nothing_is_doubled("FLUSH TABLES WITH READ LOCK", Duration::from_secs(2)).await;
}

#[tokio::test]
async fn a_metadata_lock_that_blocks_reads_too_doubles_nothing() {
    assert_nothing_is_doubled("LOCK TABLES notification_push_outbox WRITE", Duration::from_secs(3)).await;
}

#[tokio::test]
async fn a_read_only_database_is_reported_and_waited_for() {
    let stack = stack_on(&Mysql::dedicated().start().await).await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let relay = without_polling(&stack).start().await;
    // MariaDB has no such setting for one database.
    let set = match db.server().is_mariadb() {
        true => "SET GLOBAL read_only =".to_owned(),
        false => format!("ALTER SCHEMA {} READ ONLY =", db.name()),
    };

    db.execute(&format!("{set} 1")).await;
    relay.wait_for_metric("database_up", &[], 0.0).await;
    assert!(relay.wait_for_log("lost MySQL").await.contains("read-only"));

    db.execute(&format!("{set} 0")).await;
    relay.wait_until_ready().await;
    assert_fast_path(&relay, db, member).await;
}
