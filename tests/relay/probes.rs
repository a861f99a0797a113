//! Ways to tell how a row reached its destination, for the tests of faults.

use std::{collections::HashSet, net::SocketAddr, time::Duration};

use testkit::{Push, Relay, RelayCommand, RentalDb, Reply, Stack, Status, Wait, eventually, seoul_now};

/// A relay whose poller does not come by itself, so a row goes through the binlog or a sweep, or not in time.
pub fn without_polling(stack: &Stack) -> RelayCommand {
    stack.relay().set("poller.interval", "10m").set("log.level", "debug")
}

pub fn via(relay: RelayCommand, db: &RentalDb, address: SocketAddr) -> RelayCommand {
    relay.set("database.url", db.url_via(address))
}

/// Goes with [`due_push`].
pub fn with_short_lease(relay: RelayCommand) -> RelayCommand {
    relay
        .set("dispatch.timeout", "3s")
        .set("dispatch.lease", "5s")
        .set("retry.backoff", r#"["1s","1s","1s","1s","1s"]"#)
}

/// A row with no head start. Its lease is `dispatch.lease` long, where a head start would stretch it to a minute.
pub fn due_push(member: u64) -> Push {
    Push::to(member).next_retry_at(seoul_now())
}

/// Waits until a row with a head start is SENT, and checks that this was not for its own due time having come.
pub async fn sent_before_due(db: &RentalDb, id: u64) {
    let row = db.wait_for_status(id, Status::Sent).await;
    let due = row.created_at + Duration::from_secs(60);
    assert!(row.updated_at < due, "only its due time sent {row:?}");
}

/// Writes rows until one is sent because its id was read from the binlog. A sweep may take the first few.
pub async fn assert_ids_are_read(relay: &Relay, db: &RentalDb, mut write: impl AsyncFnMut() -> u64) {
    let sent_by_binlog = async || {
        let labels = [("trigger", "binlog"), ("outcome", "sent")];
        relay.metric("dispatch_total", &labels).await
    };
    let before = sent_by_binlog().await;
    eventually("a row's id is read from the binlog", async || {
        sent_before_due(db, write().await).await;
        sent_by_binlog().await > before
    })
    .await;
}

pub async fn assert_fast_path(relay: &Relay, db: &RentalDb, member: u64) {
    assert_ids_are_read(relay, db, async || db.push(member).await).await;
}

/// A connect, or a statement in the binlog, is followed by a few polls. For a relay that logs at `debug`.
pub async fn let_sweeps_end(relay: &Relay) {
    let rests_for_long = || {
        let logs = relay.logs();
        let latest = logs.lines().rfind(|line| line.contains("DEBUG the poller "))?;
        latest.split_once("seconds=")?.1.parse::<u64>().ok().filter(|seconds| *seconds > 3)
    };
    Wait::default().until("the poller rests", rests_for_long).await;
}

/// For a relay that logs at `debug`.
pub async fn wait_for_polls(relay: &Relay, count: usize) {
    let polls = || relay.logs().matches("the poller looks").count();
    let goal = polls() + count;
    eventually("the relay has polled", async || polls() >= goal).await;
}

/// Waits until no row is PENDING, and checks that each of these is SENT and was accepted.
pub async fn assert_all_sent(stack: &Stack, ids: &[u64]) {
    stack.db.wait_until_none_pending().await;
    let arrivals = stack.fcm.arrivals().into_iter();
    let accepted: HashSet<_> = arrivals.filter(|it| it.accepted).map(|it| it.id).collect();
    let unsent = stack.db.rows_where("delivery_status <> 'SENT'").await;
    for id in ids {
        assert_eq!(unsent.iter().find(|row| row.id == *id), None);
        assert!(accepted.contains(id), "row {id} was never accepted");
    }
}

pub fn assert_no_duplicate(stack: &Stack) {
    let mut seen = HashSet::new();
    for arrival in stack.fcm.arrivals().iter().filter(|it| it.accepted) {
        assert!(seen.insert(arrival.id), "row {} went twice", arrival.id);
    }
}

pub async fn assert_no_retry_spent(db: &RentalDb) {
    assert_eq!(db.rows_where("retry_count > 0").await.first(), None);
}

pub async fn cleared_tokens(db: &RentalDb) -> u64 {
    db.value("SELECT COUNT(*) FROM member WHERE fcm_token IS NULL").await
}

/// Sends rows until the relay allows this many requests in flight, as a destination that answers quickly earns.
pub async fn warm_up(stack: &Stack, relay: &Relay, limit: u32) {
    let member = stack.db.add_member("warm-up").await;
    stack.fcm.always_reply_to("warm-up", Reply::ok().after(Duration::from_secs(1)));
    eventually("the limit has grown", async || {
        stack.db.commit(Push::to_all(&vec![member; limit as usize])).await;
        stack.db.wait_until_none_pending().await;
        relay.metric("concurrency_limit", &[]).await >= limit.into()
    })
    .await;
}
