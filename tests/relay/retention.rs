//! Retention, by `purge` and on schedule.

use std::{cell::Cell, time::Duration};

use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use serde_json::json;
use testkit::{Push, RentalDb, Status, eventually};

use crate::{
    commands::tables::{Fixture, LAYOUTS},
    support::stack,
};

const DAY: Duration = Duration::from_secs(86_400);
const HOUR: Duration = Duration::from_secs(3600);

async fn add_old(db: &RentalDb, status: Status, count: usize) -> Vec<u64> {
    let member = db.add_member("token").await;
    db.bulk_insert(count, |_| Push::to(member).status(status).aged(DAY * 40)).await
}

#[tokio::test]
async fn purge_deletes_sent_rows_after_a_week_failed_ones_after_a_month_and_pending_ones_never() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let mut kept = Vec::new();
    for (status, age, stays) in [
        (Status::Sent, DAY * 7 - HOUR, true),
        (Status::Sent, DAY * 7 + HOUR, false),
        (Status::Failed, DAY * 30 - HOUR, true),
        (Status::Failed, DAY * 30 + HOUR, false),
        (Status::Expired, DAY * 30 - HOUR, true),
        (Status::Expired, DAY * 30 + HOUR, false),
        (Status::Pending, DAY * 400, true),
    ] {
        let id = stack.db.commit(Push::to(member).status(status).aged(age)).await;
        kept.extend(stays.then_some(id));
    }
    let counts = |dry_run| json!({ "dry_run": dry_run, "sent": 1, "failed": 1, "expired": 1, "complete": true });

    assert_eq!(stack.relay().output(&["purge", "--dry-run", "--json"]).await.expect_success().json(), counts(true));
    assert_eq!(stack.db.rows().await.len(), 7);
    assert_eq!(stack.relay().output(&["purge", "--json"]).await.expect_success().json(), counts(false));
    assert_eq!(stack.db.rows().await.iter().map(|row| row.id).collect::<Vec<_>>(), kept);
}

#[tokio::test]
async fn a_capped_purge_shares_its_batches_among_the_statuses_warns_and_can_be_uncapped() {
    let stack = stack().await;
    add_old(&stack.db, Status::Sent, 100).await;
    add_old(&stack.db, Status::Failed, 10).await;
    let relay = stack.relay().set("retention.batch_size", 10).set("retention.max_batches", 3);

    let capped = relay.output(&["purge", "--json"]).await;
    assert_eq!(capped.code, Some(4));
    assert_eq!(capped.json(), json!({ "dry_run": false, "sent": 20, "failed": 10, "expired": 0, "complete": false }));
    assert!(capped.stderr.contains("retention.max_batches"), "{capped:?}");

    relay.output(&["purge", "--max-batches", "0"]).await.expect_success();
    assert_eq!(stack.db.rows().await, []);

    add_old(&stack.db, Status::Sent, 30).await;
    let exact = relay.output(&["purge"]).await.expect_success();
    assert_eq!(exact.stderr, "", "a run that needs every batch leaves nothing to warn of");
}

#[tokio::test]
async fn a_relay_purges_soon_after_its_start_and_reports_the_cap() {
    let stack = stack().await;
    add_old(&stack.db, Status::Sent, 50).await;

    let relay = stack.relay().set("retention.batch_size", 2).start().await;

    relay.wait_for_log("retention.max_batches").await;
    relay.wait_for_metric("purge_incomplete", &[], 1.0).await;
    assert_eq!(relay.metric("purged_rows_total", &[("status", "sent")]).await, 40.0);
    assert_eq!(stack.db.count(Status::Sent).await, 10);
    assert!(relay.wait_for_log("next purge").await.contains("T04:00:00+09:00"));
}

#[tokio::test]
async fn a_failed_purge_stops_no_delivery_and_the_next_scheduled_one_catches_up() {
    let stack = stack().await;
    add_old(&stack.db, Status::Sent, 3).await;
    stack.db.revoke("DELETE ON notification_push_outbox").await;
    let relay = stack.relay().set("retention.schedule", "* * * * * *").start().await;

    assert!(relay.wait_for_log("the purge failed").await.contains("needs DELETE"));
    relay.wait_for_metric("purge_incomplete", &[], 1.0).await;
    let id = stack.db.push(stack.db.add_member("token").await).await;
    stack.db.wait_for_status(id, Status::Sent).await;

    stack.db.grant("DELETE ON notification_push_outbox").await;
    relay.wait_for_metric("purged_rows_total", &[("status", "sent")], 3.0).await;
    relay.wait_for_metric("purge_incomplete", &[], 0.0).await;
}

#[tokio::test]
async fn two_relays_delete_each_row_once_while_they_deliver() {
    let stack = stack().await;
    add_old(&stack.db, Status::Failed, 3000).await;
    let command = stack.relay().set("retention.batch_size", 50).set("retention.max_batches", 0);
    let relays = join_all([command.start(), command.start()]).await;

    let member = stack.db.add_member("token").await;
    eventually("the old rows are gone", async || {
        stack.db.wait_for_status(stack.db.push(member).await, Status::Sent).await;
        stack.db.count(Status::Failed).await == 0
    })
    .await;

    let mut purged = 0.0;
    for relay in &relays {
        relay.wait_for_log("next purge").await;
        purged += relay.metric("purged_rows_total", &[("status", "failed")]).await;
    }
    assert_eq!(purged, 3000.0);
}

#[tokio::test]
async fn purge_passes_over_rows_and_parents_that_the_application_holds() {
    let stack = stack().await;
    let mut held = Vec::new();
    for _ in 0..3 {
        held.push(stack.db.row(add_old(&stack.db, Status::Sent, 1).await[0]).await);
    }
    add_old(&stack.db, Status::Sent, 5).await;
    let mut application = stack.db.conn().await;
    let locks = format!(
        "BEGIN; UPDATE member SET name = 'renamed' WHERE member_id = {}; \
         UPDATE notifications SET is_read = 1 WHERE notification_id = {}; \
         UPDATE notification_push_outbox SET retry_count = 1 WHERE notification_push_outbox_id = {}",
        held[0].receiver_id, held[1].notification_id, held[2].id
    );
    application.query_drop(locks).await.unwrap();

    let output = stack.relay().set("retention.batch_size", 2).output(&["purge"]).await;

    assert_eq!(output.code, Some(4), "{output:?}");
    assert!(output.stderr.contains("other transactions hold them"), "{output:?}");
    assert_eq!(stack.db.rows().await, held);
    application.query_drop("ROLLBACK").await.unwrap();
    stack.relay().output(&["purge"]).await.expect_success();
    assert_eq!(stack.db.rows().await, []);
}

#[tokio::test]
async fn purge_passes_over_rows_whose_index_entries_the_application_holds() {
    let stack = stack().await;
    let member = stack.db.row(add_old(&stack.db, Status::Sent, 5).await[0]).await.receiver_id;
    add_old(&stack.db, Status::Failed, 3).await;
    let mut application = stack.db.conn().await;

    for (index, condition) in [
        ("idx_push_outbox_purge", "delivery_status = 'SENT'"),
        ("idx_push_outbox_delivery", "delivery_status = 'SENT'"),
        ("fk_push_outbox_receiver", &format!("receiver_id = {member}")),
    ] {
        // As a DELETE along that index, between its lock on an entry and its lock on the row.
        let halfway = format!(
            "BEGIN; SELECT 1 FROM notification_push_outbox FORCE INDEX ({index}) WHERE {condition} LOCK IN SHARE MODE"
        );
        application.query_drop(halfway).await.unwrap();

        let output = stack.relay().output(&["purge"]).await;

        assert_eq!(output.code, Some(4), "{index}: {output:?}");
        assert_eq!((stack.db.count(Status::Sent).await, stack.db.count(Status::Failed).await), (5, 0));
        application.query_drop("ROLLBACK").await.unwrap();
    }
}

#[tokio::test]
async fn the_applications_own_clean_up_is_never_the_victim_of_a_purge() {
    let stack = stack().await;
    let relay = stack.relay().set("retention.max_batches", 0);
    let mut application = stack.db.conn().await;
    // Smaller than the purge's batch, so that it is the one that a deadlock would end.
    let clean_up = "DELETE FROM notification_push_outbox WHERE delivery_status = 'SENT' \
                    AND created_at < NOW() - INTERVAL 7 DAY ORDER BY created_at LIMIT 5";

    for _ in 0..3 {
        add_old(&stack.db, Status::Sent, 5000).await;
        let is_over = Cell::new(false);
        let purge = async {
            let output = relay.output(&["purge"]).await;
            is_over.set(true);
            output
        };
        let clean = async {
            while !is_over.get() {
                application.query_drop(clean_up).await.expect("no deadlock");
            }
        };
        let (output, ()) = tokio::join!(purge, clean);
        assert!(matches!(output.code, Some(0 | 4)), "{output:?}");
    }
}

#[tokio::test]
async fn an_old_row_that_has_just_expired_or_failed_is_kept_from_then() {
    let stack = stack().await;
    let ids = add_old(&stack.db, Status::Pending, 2).await;
    stack.relay().output(&["cancel", &ids[0].to_string()]).await.expect_success();
    let _relay = stack.relay().start().await;
    stack.db.wait_for_status(ids[1], Status::Expired).await;

    stack.relay().output(&["purge"]).await.expect_success();
    assert_eq!(stack.db.rows().await.len(), 2);

    stack.db.execute("UPDATE notification_push_outbox SET updated_at = updated_at - INTERVAL 31 DAY").await;
    stack.relay().output(&["purge"]).await.expect_success();
    assert_eq!(stack.db.rows().await, []);
}

#[tokio::test]
async fn a_cascading_delete_that_races_the_purge_is_never_its_victim() {
    let stack = stack().await;
    let relay = stack.relay().set("retention.max_batches", 0);
    let mut application = stack.db.conn().await;
    application.query_drop("SET innodb_lock_wait_timeout = 10").await.unwrap();
    let mut raced = 0;

    while raced < 3 {
        // Every batch has rows of every member, so each DELETE FROM member meets one.
        let members = stack.db.add_members(100).await;
        let pushes = vec![Push::to_all(&members).status(Status::Sent).aged(DAY * 40); 100];
        let first = stack.db.commit_all(&pushes).await[0];
        let is_over = Cell::new(false);
        let purge = async {
            let output = relay.output(&["purge", "--json"]).await;
            is_over.set(true);
            output
        };
        let delete_members = async {
            eventually("the purge has begun", async || is_over.get() || stack.db.find_row(first).await.is_none()).await;
            for member in members.iter().take_while(|_| !is_over.get()) {
                let delete = format!(
                    "UPDATE notifications SET member_id = NULL WHERE member_id = {member}; \
                     DELETE FROM member WHERE member_id = {member}"
                );
                application.query_drop(delete).await.expect("neither a deadlock nor a lock timeout");
            }
        };
        let (output, ()) = tokio::join!(purge, delete_members);
        assert!(matches!(output.code, Some(0 | 4)), "{output:?}");
        raced += usize::from(output.json()["sent"].as_u64() < Some(10_000));
        relay.output(&["purge"]).await.expect_success();
    }
}

#[tokio::test]
async fn without_retention_nothing_is_deleted_and_without_a_schedule_only_purge_deletes() {
    let fixture = Fixture::new(&LAYOUTS[0], "").await;
    fixture.add(1, "sent", DAY * 40).await;
    let refused = fixture.relay.output(&["purge"]).await;
    assert_eq!(refused.code, Some(1));
    assert!(refused.stderr.contains("[retention]\nsent = \"7d\""), "{refused:?}");

    // A relay that starts later, on another table, shows when the first run would have been.
    let unscheduled = fixture.relay.clone().set("retention.sent", "7d");
    let _relays = join_all([fixture.relay.start(), unscheduled.start()]).await;
    let witness = stack().await;
    witness.relay().start().await.wait_for_log("next purge").await;
    assert_eq!(fixture.listed(&[]).await, [1]);

    unscheduled.output(&["purge"]).await.expect_success();
    assert_eq!(fixture.listed(&[]).await, [0; 0]);
}

#[tokio::test]
async fn purge_works_with_any_id_type_status_words_and_index() {
    for layout in LAYOUTS {
        let fixture = Fixture::new(layout, "[retention]\nbatch_size = 2").await;
        let statuses = ["sent", "failed", "expired", "pending"];
        for (number, status) in (1..).zip(statuses.iter().cycle().take(20)) {
            fixture.add(number, status, if number <= 16 { DAY * 40 } else { DAY }).await;
        }

        let purged = fixture.relay.output(&["purge", "--json"]).await.expect_success().json();

        assert_eq!([&purged["sent"], &purged["failed"], &purged["expired"]], [4, 4, 4], "{}", layout.name);
        assert_eq!(fixture.listed(&[]).await, [4, 8, 12, 16, 17, 18, 19, 20], "{}", layout.name);
    }
}

#[tokio::test]
async fn a_row_that_was_scheduled_far_ahead_is_kept_from_its_time_to_deliver() {
    let fixture = Fixture::new(&LAYOUTS[0], "[retention]").await;
    for (number, days_since_delivery) in [(1, 1), (2, 8)] {
        fixture.add(number, "sent", DAY * 90).await;
        fixture.set(number, &format!("deliver_at = NOW() - INTERVAL {days_since_delivery} DAY")).await;
    }

    fixture.relay.output(&["purge"]).await.expect_success();

    assert_eq!(fixture.listed(&[]).await, [1]);
}
