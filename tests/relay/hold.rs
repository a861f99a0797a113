//! Lock, send, write once: a claim's transaction stays open while its rows are sent, but never beyond `dispatch.hold`.

use std::{collections::HashSet, time::Duration};

use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use testkit::{Gate, Mysql, Proxy, Push, RelayCommand, Reply, Status, eventually, seoul_now};

use crate::{
    outbox::{Outbox, refusal},
    probes::*,
    support::{locking, outbox_row, stack},
};

/// The longest hold, so that a busy machine's replies still come within it.
fn holding(outbox: &Outbox) -> RelayCommand {
    outbox.relay().set("dispatch.hold", "1s")
}

/// Records each committed update in the table `updates`, with its transaction's connection and its statement's time.
async fn record_updates(outbox: &Outbox) {
    let sql = "CREATE TABLE updates (id BIGINT, status VARCHAR(8), at DATETIME(6)); \
               CREATE TRIGGER record AFTER UPDATE ON outbox FOR EACH ROW \
               INSERT INTO updates VALUES (NEW.id, NEW.status, NOW(6))";
    outbox.db.execute(sql).await;
}

async fn updates_of(outbox: &Outbox, id: u64) -> Vec<String> {
    outbox.db.query(&format!("SELECT status FROM updates WHERE id = {id} ORDER BY at")).await
}

#[tokio::test]
async fn no_send_waits_for_a_commit_of_the_relays() {
    for hold in ["0", "50ms"] {
        let outbox = Outbox::new().await;
        // Every update of the relay's waits for a lock that the test has.
        let gate = format!("gate-{}", outbox.db.name());
        let wait = format!("SET @got = GET_LOCK('{gate}', 60), @freed = RELEASE_LOCK('{gate}')");
        outbox.db.execute(&format!("CREATE TRIGGER stall BEFORE UPDATE ON outbox FOR EACH ROW {wait}")).await;
        let mut keeper = outbox.db.conn().await;
        keeper.query_drop(format!("DO GET_LOCK('{gate}', 0)")).await.unwrap();
        let _relay = outbox.relay().set("dispatch.hold", hold).set("database.timeout", "5m").start().await;

        let id = outbox.insert("payload = 'a'").await;

        outbox.hook.wait_for_requests(1).await;
        assert_eq!(outbox.count("status = 'PENDING' AND retry_count = 0 AND last_error IS NULL").await, 1);
        drop(keeper);
        assert_eq!(outbox.wait_for_status(id, "SENT").await.retry_count, 0);
        assert_eq!(outbox.bodies(), ["a"]);
    }
}

#[tokio::test]
async fn a_row_that_is_answered_within_the_hold_is_updated_once_and_a_slower_one_is_leased() {
    let (outbox, gate) = (Outbox::new().await, Gate::closed());
    record_updates(&outbox).await;
    let slow = Reply::ok().held_by(&gate);
    outbox.hook.script(move |request| match &request.body[..] {
        b"slow" => slow.clone(),
        b"bad" => Reply::status(422),
        _ => Reply::ok(),
    });
    let _relay = holding(&outbox).start().await;

    outbox.insert_many(3, "payload", "ELT(n + 1, 'quick', 'bad', 'slow')").await;

    outbox.wait_for_count("status = 'PENDING' AND retry_count = 1 AND last_error IS NULL", 1).await;
    gate.open();
    outbox.wait_for_count("status = 'PENDING'", 0).await;
    assert_eq!(updates_of(&outbox, 1).await, ["SENT"]);
    assert_eq!(updates_of(&outbox, 2).await, ["FAILED"]);
    assert_eq!(updates_of(&outbox, 3).await, ["PENDING", "SENT"]);
}

#[tokio::test]
async fn the_application_gets_a_held_row_whatever_the_receiver_or_the_load_query_does() {
    let run = async |is_load_stuck: bool| {
        let outbox = Outbox::new().await;
        outbox.hook.always(Reply::hang());
        let gate = format!("gate-{}", outbox.db.name());
        let mut keeper = outbox.db.conn().await;
        keeper.query_drop(format!("DO IF({is_load_stuck}, GET_LOCK('{gate}', 0), 0)")).await.unwrap();
        let load = format!("SELECT id, payload, GET_LOCK('{gate}', 600) AS waits FROM outbox WHERE id IN (:ids)");
        let command = holding(&outbox).set("message.load", load).set("database.timeout", "10m");
        let _relay = command.set("dispatch.timeout", "10m").set("dispatch.lease", "20m").start().await;
        let id = outbox.insert("payload = 'a'").await;
        let is_free = format!("SELECT id FROM outbox WHERE id = {id} AND retry_count = 0 FOR UPDATE SKIP LOCKED");
        eventually("it is claimed", async || outbox.db.query::<u64>(&is_free).await.is_empty()).await;

        // The server would end a forgotten transaction after 5 s, and then there would be no lease.
        drop(locking(&outbox.db, "outbox").await);

        assert_eq!(outbox.count("retry_count = 1 AND last_error IS NULL").await, 1);
        assert!(!is_load_stuck || outbox.hook.requests().is_empty());
    };
    tokio::join!(run(false), run(true));
}

#[tokio::test]
async fn fcm_gets_no_hold_unless_one_is_set() {
    for (hold, updates) in [(None, 2), (Some("1s"), 1)] {
        let stack = stack().await;
        let count = "CREATE TABLE updates (n INT); CREATE TRIGGER count AFTER UPDATE ON notification_push_outbox \
                     FOR EACH ROW INSERT INTO updates VALUES (1)";
        stack.db.execute(count).await;
        stack.fcm.always(Reply::ok().after(Duration::from_millis(20)));
        let _relay = hold.into_iter().fold(stack.relay(), |relay, hold| relay.set("dispatch.hold", hold)).start().await;

        let id = stack.db.push(stack.db.add_member("token").await).await;

        stack.db.wait_for_status(id, Status::Sent).await;
        assert_eq!(stack.db.value::<u64>("SELECT COUNT(*) FROM updates").await, updates);
    }
}

#[tokio::test]
async fn a_destination_that_is_usually_slower_gets_no_hold_until_it_is_quick_again() {
    let outbox = Outbox::new().await;
    record_updates(&outbox).await;
    outbox.hook.always(Reply::ok().after(Duration::from_millis(1100)));
    let _relay = holding(&outbox).start().await;
    outbox.insert_many(30, "payload", "n").await;
    outbox.wait_for_count("status = 'SENT'", 30).await;
    outbox.hook.always(Reply::ok().after(Duration::from_millis(20)));
    let updates_of_a_new_row = async || {
        let id = outbox.insert("payload = 'a'").await;
        outbox.wait_for_status(id, "SENT").await;
        updates_of(&outbox, id).await.len()
    };

    assert_eq!(updates_of_a_new_row().await, 2);
    eventually("the hold is back", async || updates_of_a_new_row().await == 1).await;
}

#[tokio::test]
async fn after_a_kill_a_held_row_goes_again_with_no_lease_to_wait_for() {
    let outbox = Outbox::new().await;
    let command = holding(&outbox).set("dispatch.timeout", "10m").set("dispatch.lease", "20m");
    // On a busy machine the kill may come too late for the hold.
    let id = testkit::eventually_some("a relay dies under its hold", async || {
        outbox.hook.always(Reply::hang());
        let (relay, requests) = (command.start().await, outbox.hook.requests().len());
        let id = outbox.insert("payload = 'a'").await;
        outbox.hook.wait_for_requests(requests + 1).await;
        relay.kill().await;
        (outbox.state(id).await.retry_count == 0).then_some(id)
    })
    .await;
    outbox.hook.always(Reply::ok());

    let _relay = command.start().await;

    assert_eq!(outbox.wait_for_status(id, "SENT").await.retry_count, 0);
    assert_eq!(outbox.count("status = 'SENT' AND updated_at < next_retry_at").await, 1);
}

#[tokio::test]
async fn after_a_kill_a_leased_row_goes_again_when_the_lease_ends_and_not_with_its_head_start() {
    let stack = stack().await;
    stack.fcm.reply_next([Reply::hang()]);
    let command = with_short_lease(without_polling(&stack));
    let relay = command.start().await;
    let id = stack.db.push(stack.db.add_member("token").await).await;
    let leased = stack.db.wait_for_row(id, "it is leased", |row| row.retry_count == 1).await;
    stack.fcm.wait_for_request(id).await;

    relay.kill().await;
    let _relay = command.start().await;

    sent_before_due(&stack.db, id).await;
    assert!(stack.db.row(id).await.updated_at >= leased.updated_at + Duration::from_secs(5));
}

#[tokio::test]
async fn results_outlive_a_connection_that_is_cut_under_the_hold() {
    let (outbox, gate) = (Outbox::new().await, Gate::closed());
    let proxy = Proxy::to(outbox.db.server().address());
    let slow = Reply::ok().held_by(&gate);
    outbox.hook.script(move |request| if request.body == "0" { slow.clone() } else { Reply::ok() });
    let _relay = holding(&outbox).set("database.url", outbox.db.url_via(proxy.address())).start().await;
    outbox.insert_many(20, "payload, ordering_key", "n, IF(n > 10, 'key', NULL)").await;
    outbox.hook.wait_for_requests(12).await;

    proxy.cut_all();

    outbox.wait_for_count("status = 'SENT'", 19).await;
    gate.open();
    outbox.wait_for_count("status = 'SENT' AND retry_count = 0", 20).await;
    assert_eq!((outbox.bodies().len(), outbox.bodies().iter().collect::<HashSet<_>>().len()), (20, 20));
}

#[tokio::test]
async fn a_lost_claims_result_is_not_written_over_another_relays_lease() {
    let (stack, gate) = (stack().await, Gate::closed());
    let proxy = Proxy::to(stack.db.server().address());
    stack.fcm.always(Reply::ok().held_by(&gate));
    let command = stack.relay().set("dispatch.hold", "1s").set("dispatch.timeout", "20s").set("dispatch.lease", "40s");
    let relay = via(command, &stack.db, proxy.address()).start().await;
    let id = stack.db.push(stack.db.add_member("token").await).await;
    stack.fcm.wait_for_request(id).await;

    proxy.cut_all();
    // Within the head start, another relay's lease differs from the lost one only in `updated_at`.
    let lease = "retry_count = retry_count + 1, updated_at = updated_at + INTERVAL 3 SECOND";
    stack.db.execute(&format!("UPDATE notification_push_outbox SET {lease}")).await;
    gate.open();

    let line = relay.wait_for_log(&format!("row={id} ")).await;
    assert!(line.contains("result dropped"), "{line}");
}

#[tokio::test]
async fn a_server_that_locks_but_does_not_write_gets_no_row_sent_twice_and_soon_none_at_all() {
    let stack = stack().await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let relay = stack.relay().set("dispatch.hold", "50ms").set("log.level", "debug").start().await;
    db.revoke("UPDATE ON notification_push_outbox").await;

    let mut ids = vec![db.commit(due_push(member)).await];
    relay.wait_for_log("commit failed").await;
    stack.fcm.wait_for_requests(1).await;
    ids.extend(db.commit_all(&[Push::to_all(&[member; 20]).next_retry_at(seoul_now())]).await);
    relay.wait_for_log("the poll failed").await;
    wait_for_polls(&relay, 8).await;

    assert_eq!(stack.fcm.request_count(), 1);
    db.grant("UPDATE ON notification_push_outbox").await;
    assert_all_sent(&stack, &ids).await;
    assert_no_duplicate(&stack);
    drop(locking(db, &outbox_row(ids[0])).await);
}

#[tokio::test]
async fn a_keys_rows_go_as_a_run_that_is_written_together_and_stops_at_a_failure() {
    let outbox = Outbox::new().await;
    record_updates(&outbox).await;
    outbox.hook.script(|request| Reply::status(if request.body == "3" { 500 } else { 200 }));
    let _relay = holding(&outbox).set("retry.backoff", r#"["1h"]"#).start().await;

    outbox.insert_many(5, "payload, ordering_key", "n, 'key'").await;

    outbox.wait_for_error(4, "INTERNAL").await;
    outbox.wait_for_error(5, "BLOCKED").await;
    assert_eq!(outbox.bodies(), ["0", "1", "2", "3"]);
    let first_three = "SELECT COUNT(*), COUNT(DISTINCT at) FROM updates WHERE id <= 3";
    assert_eq!(outbox.db.value::<(u64, u64)>(first_three).await, (3, 1));
}

#[tokio::test]
async fn a_relay_keeps_to_seven_connections_at_any_commit_rate() {
    let outbox = Outbox::on(&Mysql::dedicated().start().await).await;
    outbox.hook.always(Reply::ok().after(Duration::from_millis(30)));
    // The eighth is the short one that checks the address, and one more may be closing.
    outbox.db.execute(&format!("ALTER USER {} WITH MAX_USER_CONNECTIONS 9", outbox.db.name())).await;
    let relay = outbox.relay().start().await;

    let write = async |_| {
        for _ in 0..150 {
            outbox.db.execute("INSERT INTO outbox (payload) VALUES ('a')").await;
        }
    };
    join_all((0..8).map(write)).await;

    outbox.wait_for_count("status = 'SENT'", 1200).await;
    assert!(!relay.logs().contains("max_user_connections"), "{}", relay.logs());
    assert_eq!(outbox.hook.requests().len(), 1200);
}

#[tokio::test]
async fn a_hold_that_the_application_would_feel_is_refused() {
    let outbox = Outbox::new().await;
    assert!(refusal(&outbox.relay().set("dispatch.hold", "2s")).await.contains("dispatch.hold must be 1s or less"));
}
