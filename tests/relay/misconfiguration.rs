//! A fault of the configuration loses no row: each waits until it is mended.

use std::{fs, time::Duration};

use mysql_async::prelude::Queryable;
use testkit::{Push, RelayCommand, Stack, Status, eventually, rental_config, seoul_now};

use crate::{probes::*, support::stack};

/// The application writes Seoul's time. Read in these zones, a new row seems to be from the future or long expired.
const WRONG_ZONES: [(&str, &str); 3] =
    [("UTC", "+09:00"), ("Asia/Kathmandu", "+03:15"), ("Pacific/Kiritimati", "-05:00")];

fn in_zone(stack: &Stack, zone: &str, binlog: bool) -> RelayCommand {
    let relay = stack.relay().set("database.time_zone", zone);
    relay.set("binlog.enabled", binlog)
}

async fn assert_held(stack: &Stack, id: u64, offset: &str) {
    let judged = stack.db.wait_for_row(id, "it is judged", |row| row.last_error.is_some());
    let row = judged.await;
    assert_eq!((row.status, row.retry_count), (Status::Pending, 0), "{row:?}");
    assert!(row.error().starts_with("ZONE_MISMATCH"), "{row:?}");
    assert!(row.error().contains(offset), "{row:?}");
}

async fn hold_restart_and_mend(zone: &str, offset: &str, binlog: bool) {
    let stack = stack().await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let wrong = in_zone(&stack, zone, binlog);
    let mut ids = Vec::new();

    for held in [1.0, 2.0] {
        let relay = wrong.start().await;
        ids.push(db.push(member).await);
        for id in ids.iter().rev() {
            assert_held(&stack, *id, offset).await;
        }
        let line = relay.wait_for_log("ZONE_MISMATCH").await;
        assert!(line.contains("ERROR") && line.contains(offset), "{line}");
        relay.wait_for_metric("held_rows", &[], held).await;
        relay.terminate().await;
    }
    assert_eq!(stack.fcm.request_count(), 0);

    let _mended = in_zone(&stack, "Asia/Seoul", binlog).start().await;
    for id in ids {
        sent_before_due(db, id).await;
    }
    assert_no_retry_spent(db).await;
}

#[tokio::test]
async fn a_wrong_zone_holds_new_rows_through_a_restart_until_it_is_mended() {
    for (zone, offset) in WRONG_ZONES {
        tokio::join!(hold_restart_and_mend(zone, offset, true), hold_restart_and_mend(zone, offset, false));
    }
}

/// The relay starts while the application writes, so that it never sees the table without a wrong row in it.
async fn start_among_writes(binlog: bool) {
    let stack = stack().await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let write = async || {
        let mut conn = db.conn().await;
        loop {
            Push::to(member).write(&mut conn).await.unwrap();
        }
    };
    let watch = async {
        let relay = in_zone(&stack, "Pacific/Kiritimati", binlog).set("log.level", "debug").start().await;
        let first_new = db.push(member).await;
        assert_held(&stack, first_new, "-05:00").await;
        wait_for_polls(&relay, 4).await;
        (relay, first_new)
    };
    let (_relay, first_new) = tokio::select! {
        () = write() => unreachable!(),
        watched = watch => watched,
    };
    let lost = format!("notification_push_outbox_id >= {first_new} AND delivery_status <> 'PENDING'");
    assert_eq!(db.rows_where(&lost).await.first(), None);
}

#[tokio::test]
async fn a_wrong_zone_expires_no_new_row_of_a_busy_application() {
    start_among_writes(true).await;
    start_among_writes(false).await;
}

#[tokio::test]
async fn rows_that_are_backdated_by_different_amounts_are_not_held() {
    for (ttl, ending) in [("24h", Status::Sent), ("30s", Status::Expired)] {
        let stack = stack().await;
        let member = stack.db.add_member("token").await;
        let relay = stack.relay().set("retry.ttl", ttl).start().await;

        stack.db.bulk_insert(120, |n| Push::to(member).aged(Duration::from_secs(60 * (n as u64 + 1)))).await;

        stack.db.wait_until_none_pending().await;
        assert_eq!(stack.db.count(ending).await, 120);
        assert!(ending == Status::Expired || !relay.logs().contains("ZONE_MISMATCH"));
    }
}

#[tokio::test]
async fn a_row_that_is_on_time_or_off_by_another_amount_frees_the_held_ones() {
    let run = async |binlog, minutes_ahead: u64, restarts| {
        let stack = stack().await;
        let db = &stack.db;
        let member = db.add_member("token").await;
        let ahead = |minutes: u64| Push::to(member).created_at(seoul_now() + Duration::from_secs(minutes * 60));
        let command = in_zone(&stack, "Asia/Seoul", binlog);
        let mut relay = command.start().await;
        let held = db.commit(ahead(60)).await;
        assert_held(&stack, held, "+01:00").await;
        if restarts {
            relay.terminate().await;
            relay = command.start().await;
        }

        let other = db.commit(ahead(minutes_ahead)).await;

        assert_all_sent(&stack, &[held, other]).await;
        assert_no_retry_spent(db).await;
        relay.wait_for_metric("held_rows", &[], 0.0).await;
    };
    tokio::join!(run(true, 0, false), run(true, 0, true), run(true, 180, false), run(false, 0, false));
}

#[tokio::test]
async fn a_load_query_that_stops_running_stops_work_loudly_and_loses_nothing() {
    let stack = stack().await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let relay = without_polling(&stack).start().await;

    db.execute("ALTER TABLE member RENAME COLUMN fcm_token TO push_token").await;
    let ids = db.commit_all(&[Push::to_all(&[member; 20])]).await;
    let line = relay.wait_for_log("delivery is paused").await;
    assert!(line.contains("ERROR") && line.contains("fcm_token"), "{line}");
    eventually("the relay is not ready", async || !relay.is_ready().await).await;

    db.execute("ALTER TABLE member RENAME COLUMN push_token TO fcm_token").await;
    assert_all_sent(&stack, &ids).await;
    assert_no_retry_spent(db).await;
    relay.wait_until_ready().await;
}

#[tokio::test]
async fn a_kind_with_no_template_waits_for_one_while_other_rows_flow() {
    let stack = stack().await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let relay = stack.relay().start().await;

    let id = db.commit(Push::to(member).kind("USER_OVERDUE")).await;
    let line = relay.wait_for_log("NO_TEMPLATE").await;
    assert!(line.contains("USER_OVERDUE"), "{line}");
    sent_before_due(db, db.push(member).await).await;
    relay.terminate().await;
    assert_eq!(db.row(id).await.status, Status::Pending);

    let folder = testkit::scratch_dir();
    let templates = folder.path().join("templates.toml");
    let shipped = fs::read_to_string(rental_config().with_file_name("rental-templates.toml")).unwrap();
    let added = "[USER_OVERDUE]\nvalues = ['item']\ntitle = 'Overdue'\nbody = '{{ item }}'\n";
    fs::write(&templates, format!("{shipped}\n{added}")).unwrap();
    let _mended = stack.relay().set("message.templates", templates.display()).start().await;
    assert_eq!(db.wait_for_status(id, Status::Sent).await.retry_count, 0);
}

#[tokio::test]
async fn a_revoked_grant_or_a_locked_account_loses_nothing() {
    let stack = stack().await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let relay = without_polling(&stack).start().await;

    db.revoke("UPDATE ON notification_push_outbox").await;
    let id = db.push(member).await;
    let line = relay.wait_for_log("denied").await;
    assert!(line.contains("ERROR"), "{line}");
    eventually("the relay is not ready", async || !relay.is_ready().await).await;
    db.grant("UPDATE ON notification_push_outbox").await;
    sent_before_due(db, id).await;
    relay.wait_until_ready().await;

    let user = db.name();
    db.execute(&format!("ALTER USER {user} ACCOUNT LOCK")).await;
    let sessions = format!("SELECT id FROM information_schema.processlist WHERE user = '{user}'");
    let mut conn = db.conn().await;
    for session in db.query::<u64>(&sessions).await {
        // It may have ended by itself.
        conn.query_drop(format!("KILL {session}")).await.ok();
    }
    eventually("the relay is not ready", async || !relay.is_ready().await).await;
    let id = db.push(member).await;
    db.execute(&format!("ALTER USER {user} ACCOUNT UNLOCK")).await;
    sent_before_due(db, id).await;
    assert_no_duplicate(&stack);
}
