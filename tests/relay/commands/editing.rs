//! `replay` and `cancel`.

use std::{
    io::{BufRead, BufReader, Write},
    process::Stdio,
    time::Duration,
};

use chrono::{DateTime, FixedOffset, TimeDelta, Utc};
use mysql_async::prelude::Queryable;
use serde_json::Value;
use testkit::{Gate, Push, RelayCommand, Reply, Status, eventually, seoul_now};

use super::{
    assert_refused, run,
    tables::{Fixture, LAYOUTS},
};
use crate::support::{locking, outbox_row, quick_retries, stack};

const HOUR: Duration = Duration::from_secs(3600);

async fn shown(fixture: &Fixture, number: u64) -> Value {
    fixture.relay.output(&["show", &fixture.id(number), "--json"]).await.expect_success().json()
}

fn time(value: &Value) -> DateTime<FixedOffset> {
    value.as_str().unwrap().parse().unwrap()
}

/// Gives `answer` once the command has asked and `meanwhile` has run. Returns the question and the exit code.
async fn converse(relay: &RelayCommand, arguments: &[&str], meanwhile: impl Future, answer: &str) -> (String, i32) {
    let mut command = relay.command(arguments);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let question = lines.find(|line| line.ends_with("[y/N]")).expect("a question");
    meanwhile.await;
    child.stdin.take().unwrap().write_all(answer.as_bytes()).unwrap();
    lines.for_each(drop);
    (question, child.wait().unwrap().code().unwrap())
}

#[tokio::test]
async fn a_replayed_row_gets_fresh_retries_and_a_fresh_ttl_and_what_it_had_is_logged() {
    let stack = stack().await;
    let old = Push::to(stack.db.add_member("token").await).aged(HOUR * 9).retry_count(3);
    let id = stack.db.commit(old.status(Status::Expired).last_error("EXPIRED: the TTL ended")).await;
    let before = stack.db.row(id).await;
    stack.fcm.reply_to("token", [Reply::unavailable(), Reply::unavailable(), Reply::unavailable()]);
    let _relay = quick_retries(&stack).start().await;

    let quiet = stack.relay().set("log.level", "error").set("log.format", "json").unset("fcm.credentials_file");
    let output = run(&quiet, &format!("replay {id}")).await.expect_success();

    assert_eq!(output.stdout, "replayed 1 row\n");
    let logged: Value = serde_json::from_str(&output.stderr).unwrap();
    assert_eq!([&logged["status"], &logged["last_error"]], ["expired", "EXPIRED: the TTL ended"]);
    assert_eq!(logged["retry_count"], 3);
    assert_eq!(time(&logged["created_at"]).naive_utc() + TimeDelta::hours(9), before.created_at);
    let row = stack.db.wait_for_status(id, Status::Sent).await;
    assert_eq!((row.retry_count, stack.fcm.requests_for(id).len()), (3, 4));
    assert!(row.created_at >= before.created_at + HOUR * 9 - Duration::from_secs(1), "{row:?}");
}

#[tokio::test]
async fn rows_that_are_old_by_a_whole_zone_offset_are_replayed_and_cancelled_on_any_table() {
    for layout in LAYOUTS {
        let fixture = Fixture::new(layout, "[retention]\nsent = '30m'").await;
        for (number, status) in (1..).zip(["failed", "expired", "sent", "pending"]) {
            fixture.add(number, status, HOUR * 9).await;
        }
        // A stamp from a clock that is ahead must still be outdone.
        fixture.set(4, "updated_at = NOW() + INTERVAL 1 MINUTE, next_retry_at = NOW()").await;
        let stamp = time(&shown(&fixture, 4).await["updated_at"]);

        fixture.relay.output(&["cancel", &fixture.id(4)]).await.expect_success();
        let cancelled = shown(&fixture, 4).await;
        assert_eq!([&cancelled["status"], &cancelled["cause"]], ["failed", "CANCELLED"], "{}", layout.name);
        assert!(time(&cancelled["updated_at"]) > stamp, "{cancelled}");

        let relay = fixture.relay.start().await;
        run(&fixture.relay, "replay --status expired --yes").await.expect_success();
        assert_eq!(fixture.listed(&["--status", "failed"]).await, [1, 4], "{}", layout.name);
        run(&fixture.relay, "replay --older-than 1h --yes").await.expect_success();
        eventually(layout.name, async || fixture.listed(&["--status", "sent"]).await == [1, 2, 3, 4]).await;
        assert_eq!(relay.stdout().lines().count(), 3, "{}", layout.name);

        run(&fixture.relay, "purge").await.expect_success();
        assert_eq!(fixture.listed(&[]).await, [1, 2, 4], "retention starts afresh too, on {}", layout.name);
    }
}

#[tokio::test]
async fn a_replay_replaces_a_passed_expiry_but_keeps_a_later_one_and_a_schedule() {
    let fixture = Fixture::new(&LAYOUTS[0], "").await;
    let ahead = "NOW() + INTERVAL 1 DAY";
    let columns =
        ["expires_at = created_at".to_owned(), format!("expires_at = {ahead}"), format!("deliver_at = {ahead}")];
    for (number, assignment) in (1..).zip(&columns) {
        fixture.add(number, "failed", HOUR).await;
        fixture.set(number, assignment).await;
    }

    run(&fixture.relay, "replay --status failed --yes").await.expect_success();
    let _relay = fixture.relay.start().await;

    eventually("two are sent", async || fixture.listed(&["--status", "sent"]).await == [1, 2]).await;
    assert_eq!(shown(&fixture, 1).await["expires_at"], Value::Null);
    assert!(time(&shown(&fixture, 2).await["expires_at"]) > Utc::now() + HOUR * 23);
    let scheduled = shown(&fixture, 3).await;
    assert!(time(&scheduled["deliver_at"]) > Utc::now() + HOUR * 23);
    assert_eq!((&scheduled["status"], &scheduled["next_retry_at"]), (&"pending".into(), &scheduled["deliver_at"]));
}

#[tokio::test]
async fn rows_held_for_their_time_zone_go_once_they_are_cancelled_and_replayed() {
    let stack = stack().await;
    let push = Push::to(stack.db.add_member("token").await);
    let _relay = stack.relay().start().await;
    let pushes = [-9, -9].map(|hours| push.clone().created_at(seoul_now() + TimeDelta::hours(hours)));
    let ids = stack.db.commit_all(&pushes).await;
    for id in &ids {
        stack.db.wait_for_row(*id, "held", |row| row.error().starts_with("ZONE_MISMATCH")).await;
    }

    run(&stack.relay(), "cancel --cause ZONE_MISMATCH --yes").await.expect_success();
    assert!(stack.db.row(ids[0]).await.error().starts_with("CANCELLED: by an operator; before that: ZONE_MISMATCH"));
    run(&stack.relay(), "replay --cause CANCELLED --yes").await.expect_success();

    for id in ids {
        stack.db.wait_for_status(id, Status::Sent).await;
    }
}

#[tokio::test]
async fn a_bulk_change_asks_first_and_touches_only_the_rows_that_it_counted() {
    let stack = stack().await;
    let failed = Push::to(stack.db.add_member("token").await).status(Status::Failed);
    let ids = stack.db.bulk_insert(1203, |_| failed.clone()).await;
    let (relay, before) = (stack.relay(), stack.db.rows().await);
    let arguments = ["replay", "--status", "failed"];

    let dry = run(&relay, "replay --status failed --dry-run --json").await.expect_success().json();
    assert_eq!([&dry["matched"], &dry["changed"]], [1203, 0]);
    assert_eq!(dry["sample"][0]["id"], ids[0].to_string());
    for answer in ["n\n", "\n", ""] {
        assert_eq!(converse(&relay, &arguments, async {}, answer).await, ("replay 1203 rows? [y/N]".into(), 4));
    }
    assert_eq!(stack.db.rows().await, before);

    let limited = run(&relay, "replay --status failed --limit 3 --yes --json").await;
    assert_eq!((limited.code, &limited.json()["more_match"]), (Some(4), &true.into()));
    assert_eq!(stack.db.count(Status::Pending).await, 3);

    let meanwhile = async {
        stack.db.commit(failed.clone()).await;
        let set = "SET delivery_status = 'SENT' WHERE notification_push_outbox_id";
        stack.db.execute(&format!("UPDATE notification_push_outbox {set} = {}", ids[700])).await;
        stack.db.execute(&format!("DELETE FROM {}", outbox_row(ids[701]))).await;
    };
    assert_eq!(converse(&relay, &arguments, meanwhile, "y\n").await, ("replay 1200 rows? [y/N]".into(), 0));
    for (status, count) in [(Status::Pending, 1201), (Status::Sent, 1), (Status::Failed, 1)] {
        assert_eq!(stack.db.count(status).await, count, "{status}");
    }
}

#[tokio::test]
async fn a_row_in_flight_is_left_alone_and_its_result_counts() {
    let stack = stack().await;
    let (member, gate) = (stack.db.add_member("token").await, Gate::closed());
    stack.fcm.always(Reply::ok().held_by(&gate));
    let _relay = stack.relay().set("dispatch.timeout", "2m").set("dispatch.lease", "5m").start().await;
    let id = stack.db.push(member).await;
    stack.fcm.wait_for_request(id).await;
    let waiting = Push::to(member).retry_count(1).last_error("TIMEOUT: no reply").next_retry_at(seoul_now() + HOUR);
    let (waiting, leased, relay) = (stack.db.commit(waiting).await, stack.db.row(id).await, stack.relay());

    let lines = [format!("cancel {id}"), format!("replay {id}"), format!("show {id}")];
    let (one, replay, shown) = tokio::join!(run(&relay, &lines[0]), run(&relay, &lines[1]), run(&relay, &lines[2]));
    // Afterwards, or each cancel might find the row locked by the other.
    let bulk = run(&relay, "cancel --status pending --yes --json").await;

    assert!(one.code == Some(4) && one.stdout.contains("in flight"), "{one:?}");
    assert_refused(&replay, 4, "is pending");
    assert!(shown.stdout.contains("pending (in flight)"), "{shown:?}");
    assert_eq!(bulk.code, Some(4));
    assert_eq!([&bulk.json()["changed"], &bulk.json()["in_flight"]], [1, 1]);
    assert_eq!(stack.db.row(id).await, leased);
    assert_eq!(stack.db.row(waiting).await.status, Status::Failed);
    gate.open();
    stack.db.wait_for_status(id, Status::Sent).await;
}

#[tokio::test]
async fn a_locked_row_is_skipped_tried_again_and_reported_if_it_stays_locked() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let ids = stack.db.commit_all(&[Push::to_all(&[member; 3]).status(Status::Failed)]).await;
    let mut brief = locking(&stack.db, &outbox_row(ids[0])).await;
    let _lasting = locking(&stack.db, &outbox_row(ids[1])).await;

    let command = stack.relay().spawn(&["replay", "--status", "failed", "--yes"]);
    stack.db.wait_for_status(ids[2], Status::Pending).await;
    brief.query_drop("ROLLBACK").await.unwrap();

    assert_eq!(command.wait_for_exit().await.code(), Some(4));
    assert!(command.stdout().starts_with("replayed 2 rows\nleft 1 row: locked"), "{}", command.stdout());
    assert_eq!(stack.db.row(ids[1]).await.status, Status::Failed);
}

#[tokio::test]
async fn a_cancel_that_races_the_relay_never_marks_a_delivered_row() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let ids = stack.db.bulk_insert(3000, |_| Push::to(member)).await;
    stack.fcm.always(Reply::ok().after(Duration::from_millis(50)));
    let _relay = stack.relay().set("dispatch.max_in_flight", 10).start().await;
    stack.fcm.wait_for_requests(1).await;

    let output = run(&stack.relay(), "cancel --status pending --yes --json").await;

    stack.db.wait_until_none_pending().await;
    let mut delivered: Vec<_> = stack.fcm.requests().iter().map(|request| request.id).collect();
    delivered.sort_unstable();
    let sent = stack.db.rows_where("delivery_status = 'SENT'").await;
    assert_eq!(sent.iter().map(|row| row.id).collect::<Vec<_>>(), delivered);
    assert!(delivered.len() < ids.len());
    assert_eq!(output.json()["changed"], ids.len() - delivered.len());
}

#[tokio::test]
async fn what_cannot_be_done_is_refused_with_its_own_exit_code() {
    let stack = stack().await;
    let push = Push::to(stack.db.add_member("token").await);
    stack.db.commit_all(&[push.clone().status(Status::Sent), push.status(Status::Failed)]).await;
    stack.db.revoke("UPDATE ON notification_push_outbox").await;
    let before = stack.db.rows().await;

    for (line, code, hint) in [
        ("replay --yes", 2, "<ID>"),
        ("cancel --yes", 2, "<ID>"),
        ("replay 2 --cause TIMEOUT", 2, "cannot be used with"),
        ("replay --status pending --yes", 2, "only sent or failed or expired rows"),
        ("cancel --status failed --yes", 2, "only pending rows"),
        ("replay 1", 4, "row 1 is sent"),
        ("cancel 2", 4, "row 2 is failed"),
        ("replay 3", 3, "no row 3"),
        ("show -3", 3, "no row -3"),
        ("preview 3", 3, "no row 3"),
        ("cancel 1;--", 1, "is no value of"),
        ("replay 2", 1, "needs UPDATE"),
    ] {
        assert_refused(&run(&stack.relay(), line).await, code, hint);
    }
    assert_eq!(run(&stack.relay(), "cancel --older-than 1h").await.expect_success().stdout, "no row matches\n");
    assert_eq!(stack.db.rows().await, before);
}
