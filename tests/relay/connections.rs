//! The database goes away, goes silent or moves, and the fast path comes back by itself.

use std::time::Instant;

use testkit::{Gate, Mysql, Proxy, Push, Relay, Reply, Status, eventually};

use crate::{
    probes::*,
    support::{stack, stack_on},
};

/// Printed for docs/guarantees.md, and not asserted: a busy machine takes longer.
fn report(what: &str, since: Instant) {
    println!("the fast path was back {:.1?} after {what}", since.elapsed());
}

async fn wait_until_unready(relay: &Relay) {
    eventually("the relay is not ready", async || !relay.is_ready().await).await;
}

#[tokio::test]
async fn silent_connections_are_noticed_and_replaced() {
    let stack = stack_on(&Mysql::dedicated().start().await).await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let proxy = Proxy::to(db.server().address());
    let relay = via(without_polling(&stack), db, proxy.address()).start().await;
    assert_fast_path(&relay, db, member).await;

    proxy.stall_existing();
    let stalled = Instant::now();
    let written_in_the_silence = db.push(member).await;
    eventually("the lag shows the silence", async || relay.metric("replication_lag_seconds", &[]).await > 1.0).await;
    sent_before_due(db, written_in_the_silence).await;
    assert_fast_path(&relay, db, member).await;
    report("the connections went silent", stalled);

    proxy.stall_all();
    let written_in_the_silence = db.push(member).await;
    relay.wait_for_metric("binlog_connected", &[], 0.0).await;
    relay.wait_for_metric("database_up", &[], 0.0).await;
    assert!(!relay.is_ready().await);
    assert_eq!(relay.get("/healthz").await.0, 200);
    proxy.resume();
    sent_before_due(db, written_in_the_silence).await;
    assert_fast_path(&relay, db, member).await;
    relay.wait_until_ready().await;
    assert_no_duplicate(&stack);
}

#[tokio::test]
async fn a_relay_waits_for_mysql_keeps_its_results_meanwhile_and_follows_a_restart() {
    let server = Mysql::dedicated().start().await;
    let stack = stack_on(&server).await;
    let members = stack.db.add_members(20).await;
    let ids = stack.db.commit_all(&[Push::to_all(&members)]).await;
    let replies = Gate::closed();
    stack.fcm.always(Reply::ok().held_by(&replies));
    server.stop().await;

    let command = without_polling(&stack).set("dispatch.timeout", "40s");
    let relay = command.spawn(&["run"]);
    relay.wait_for_log("waiting for MySQL").await;
    assert_eq!(relay.get("/readyz").await.0, 503);
    assert_eq!(relay.get("/healthz").await.0, 200);
    server.restart().await;
    stack.fcm.wait_for_requests(ids.len()).await;

    server.kill().await;
    wait_until_unready(&relay).await;
    replies.open();
    relay.wait_for_metric("in_flight_requests", &[], 0.0).await;
    server.restart().await;
    let accepting = Instant::now();
    let db = stack.db.replicated_on(&server);
    assert_fast_path(&relay, &db, members[0]).await;
    report("the restarted server accepted connections", accepting);

    db.wait_until_none_pending().await;
    assert_eq!(db.rows_where("delivery_status <> 'SENT'").await, []);
    assert_no_retry_spent(&db).await;
    assert_no_duplicate(&stack);
}

#[tokio::test]
async fn after_a_failover_the_pool_and_the_stream_follow_the_address() {
    let (old, new) = tokio::join!(Mysql::dedicated().start(), Mysql::dedicated().start());
    let stack = stack_on(&old).await;
    let member = stack.db.add_member("token").await;
    let promoted = stack.db.twin_on(&new).await;
    assert_eq!(promoted.add_member("token").await, member);
    let other_offsets = "FLUSH BINARY LOGS; FLUSH BINARY LOGS; \
                         ALTER TABLE notification_push_outbox AUTO_INCREMENT = 100000";
    promoted.execute(other_offsets).await;
    let proxy = Proxy::to(old.address());
    let relay = via(without_polling(&stack), &stack.db, proxy.address());
    let relay = relay.start().await;
    assert_fast_path(&relay, &stack.db, member).await;
    let_sweeps_end(&relay).await;

    // The old primary keeps its connections open, and goes on answering them.
    old.execute("SET GLOBAL read_only = ON").await;
    let written_before_the_move = promoted.push(member).await;
    proxy.retarget(new.address());
    let moved = Instant::now();
    sent_before_due(&promoted, written_before_the_move).await;
    assert_fast_path(&relay, &promoted, member).await;
    report("the address moved", moved);

    // Back again, with a time in which the address leads to a read-only server.
    new.execute("SET GLOBAL read_only = ON").await;
    wait_until_unready(&relay).await;
    relay.wait_for_log("read-only").await;
    old.execute("SET GLOBAL read_only = OFF").await;
    proxy.retarget(old.address());
    assert_fast_path(&relay, &stack.db, member).await;
    assert_no_duplicate(&stack);
}

#[tokio::test]
async fn every_connection_follows_an_address_whose_old_server_stays_writable() {
    let (old, new) = tokio::join!(Mysql::dedicated().start(), Mysql::dedicated().start());
    let stack = stack_on(&old).await;
    let member = stack.db.add_member("token").await;
    let promoted = stack.db.twin_on(&new).await;
    promoted.add_member("token").await;
    promoted.execute("ALTER TABLE notification_push_outbox AUTO_INCREMENT = 100000").await;
    let proxy = Proxy::to(old.address());
    let relay = via(without_polling(&stack), &stack.db, proxy.address()).start().await;
    assert_fast_path(&relay, &stack.db, member).await;

    proxy.retarget(new.address());

    let left_behind = format!(
        "SELECT COUNT(*) FROM information_schema.processlist WHERE user = '{}' AND command NOT LIKE 'Binlog%'",
        stack.db.name()
    );
    eventually("the old server has no session", async || stack.db.value::<u64>(&left_behind).await == 0).await;
    assert_fast_path(&relay, &promoted, member).await;
    let stranded = stack.db.push(member).await;
    assert_fast_path(&relay, &promoted, member).await;
    assert!(stack.fcm.requests_for(stranded).is_empty());
    assert_no_duplicate(&stack);
}

#[tokio::test]
async fn an_address_that_alternates_between_servers_does_not_keep_closing_the_stream() {
    let servers = <[Mysql; 2]>::from(tokio::join!(Mysql::dedicated().start(), Mysql::dedicated().start()));
    let stack = stack_on(&servers[0]).await;
    let _twin = stack.db.twin_on(&servers[1]).await;
    let proxy = Proxy::to(servers[0].address());
    let relay = via(stack.relay(), &stack.db, proxy.address()).start().await;
    let alternate = async |times| {
        for server in servers.iter().rev().cycle().take(times) {
            proxy.retarget(server.address());
            let before = proxy.connections();
            eventually("the relay connects", async || proxy.connections() > before).await;
        }
        relay.wait_for_metric("binlog_connected", &[], 1.0).await;
        relay.logs().matches("database.url has moved").count()
    };

    let restarts_until_it_knows = alternate(6).await;

    assert_eq!(alternate(4).await, restarts_until_it_knows);
    assert!(!relay.logs().contains("lost MySQL"));
}

#[tokio::test]
async fn a_stream_cut_inside_a_transaction_loses_nothing() {
    let stack = stack_on(&Mysql::dedicated().start().await).await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let proxy = Proxy::to(db.server().address());
    let relay = via(with_short_lease(without_polling(&stack)), db, proxy.address());
    let relay = relay.start().await;
    let_sweeps_end(&relay).await;

    // The notifications come first and take about 50 kB; then come as many of outbox rows.
    proxy.cut_after(70_000);
    let ids = db.commit_all(&vec![due_push(member); 1000]).await;

    assert_all_sent(&stack, &ids).await;
    assert!(!proxy.cut_is_pending());
    assert_fast_path(&relay, db, member).await;
}

#[tokio::test]
async fn each_reconnect_sweeps_for_rows_behind_those_that_are_backing_off() {
    let stack = stack().await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let proxy = Proxy::to(db.server().address());
    let relay = via(without_polling(&stack), db, proxy.address()).start().await;
    // More than a page of them, ahead of a new row in the due index.
    let backing_off = Push::to_all(&[member; 2500])
        .retry_count(1)
        .last_error("TIMEOUT")
        .next_retry_at(testkit::seoul_now() + std::time::Duration::from_secs(59));
    db.commit(backing_off).await;

    for _ in 0..2 {
        proxy.refuse();
        relay.wait_for_metric("binlog_connected", &[], 0.0).await;
        let id = db.push(member).await;
        proxy.resume();
        sent_before_due(db, id).await;
        relay.wait_for_metric("binlog_connected", &[], 1.0).await;
    }
    assert_eq!(db.count(Status::Sent).await, 2);
}
