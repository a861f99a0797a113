//! Several relays with one config share a table, and finish each other's rows.

use futures_util::future::join_all;
use testkit::{Gate, Proxy, Push, Reply, Status, eventually};

use crate::{probes::*, support::stack};

#[tokio::test]
async fn three_relays_send_each_row_once_and_keep_their_streams() {
    let stack = stack().await;
    let db = &stack.db;
    let members = db.add_members(10).await;
    let mut ids = db.bulk_insert(1000, |n| Push::to(members[n % 10])).await;
    let command = stack.relay().set("poller.interval", "50ms");
    let relays = join_all((0..3).map(|_| command.start())).await;

    let write = async |member| {
        let mut ids = Vec::new();
        for _ in 0..50 {
            ids.extend(db.commit_all(&[Push::to(member), due_push(member)]).await);
        }
        ids
    };
    ids.extend(join_all(members.iter().copied().map(write)).await.concat());

    assert_all_sent(&stack, &ids).await;
    assert_eq!(stack.fcm.request_count(), ids.len());
    assert_no_retry_spent(db).await;
    for relay in relays {
        assert_eq!(relay.logs().matches("binlog connected").count(), 1);
        assert_eq!(relay.metric("binlog_connected", &[]).await, 1.0);
    }
}

#[tokio::test]
async fn the_rows_of_a_killed_relay_are_finished_by_another_under_the_same_ids() {
    let stack = stack().await;
    let members = stack.db.add_members(20).await;
    let command = with_short_lease(without_polling(&stack));
    stack.fcm.always(Reply::ok().held_by(&Gate::closed()));
    let killed = command.start().await;
    let ids = stack.db.bulk_insert(20, |n| due_push(members[n])).await;
    stack.fcm.wait_for_requests(ids.len()).await;

    killed.kill().await;
    stack.fcm.always(Reply::ok());
    let _survivor = command.start().await;

    assert_all_sent(&stack, &ids).await;
    for id in ids {
        let requests = stack.fcm.requests_for(id);
        assert_eq!(requests.len(), 2);
        assert_eq!(requests[0].data, requests[1].data);
    }
}

#[tokio::test]
async fn relays_killed_at_any_point_of_a_backlog_lose_no_row() {
    let stack = stack().await;
    let member = stack.db.add_member("token").await;
    let command = with_short_lease(stack.relay());
    let ids = stack.db.bulk_insert(3000, |_| due_push(member)).await;
    let _survivor = command.clone().set("dispatch.rate_limit", 400).start().await;

    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..6 {
        let victim = command.clone().set("dispatch.rate_limit", 2000).start().await;
        let more = stack.fcm.request_count() + random.usize(1..200);
        stack.fcm.wait_for_requests(more.min(ids.len())).await;
        victim.kill().await;
    }

    assert_all_sent(&stack, &ids).await;
    for row in stack.db.rows_where("retry_count = 0").await {
        let sends = stack.fcm.requests_for(row.id).len();
        assert_eq!(sends, 1, "no lease lapsed for {row:?}");
    }
}

#[tokio::test]
async fn a_relay_frozen_past_its_lease_changes_nothing_when_it_resumes() {
    let stack = stack().await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let (first_reply, second_reply) = (Gate::closed(), Gate::closed());
    let replies = [Reply::invalid_argument().held_by(&first_reply), Reply::ok().held_by(&second_reply)];
    stack.fcm.reply_to("token", replies);
    let frozen = with_short_lease(stack.relay()).start().await;
    let id = db.commit(due_push(member)).await;
    stack.fcm.wait_for_requests(1).await;
    frozen.freeze();
    first_reply.open();

    let _other = stack.relay().start().await;
    stack.fcm.wait_for_requests(2).await;
    let claimed_again = db.row(id).await;
    frozen.thaw();
    frozen.wait_for_metric("stale_results_total", &[], 1.0).await;
    assert_eq!(db.row(id).await, claimed_again);

    second_reply.open();
    db.wait_for_status(id, Status::Sent).await;
    assert_eq!(stack.fcm.request_count(), 2);
}

#[tokio::test]
async fn a_relay_frozen_inside_a_transaction_loses_its_locks() {
    let stack = stack().await;
    let db = &stack.db;
    let member = db.add_member("token").await;
    let command = with_short_lease(stack.relay());
    let frozen = command.clone().set("dispatch.rate_limit", 400).start().await;
    let locked_rows = "SELECT (SELECT COUNT(*) FROM notification_push_outbox) - COUNT(*) \
        FROM (SELECT retry_count FROM notification_push_outbox FOR UPDATE SKIP LOCKED) unlocked";

    let mut ids = Vec::new();
    eventually("the relay is frozen while it holds locks", async || {
        frozen.thaw();
        ids.extend(db.commit_all(&vec![due_push(member); 20]).await);
        stack.fcm.wait_for_requests(ids.len() - 19).await;
        frozen.freeze();
        // A commit that was on its way is over by then.
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        db.value::<u64>(locked_rows).await > 0
    })
    .await;

    let _other = command.start().await;
    assert_all_sent(&stack, &ids).await;
}

#[tokio::test]
async fn results_kept_through_an_outage_longer_than_the_lease_are_not_sent_again() {
    let stack = stack().await;
    let db = &stack.db;
    let members = db.add_members(20).await;
    let proxy = Proxy::to(db.server().address());
    let command = via(with_short_lease(stack.relay()), db, proxy.address());
    let _relays = [command.start().await, command.start().await];
    let replies = Gate::closed();
    stack.fcm.always(Reply::ok().held_by(&replies));
    let ids = db.bulk_insert(20, |n| due_push(members[n])).await;
    stack.fcm.wait_for_requests(ids.len()).await;

    proxy.refuse();
    replies.open();
    let lease_end = db.rows().await.iter().map(|row| row.next_retry_at).max();
    eventually("the leases have ended", async || Some(testkit::seoul_now()) > lease_end).await;
    proxy.resume();

    assert_all_sent(&stack, &ids).await;
    assert_no_duplicate(&stack);
    assert_no_retry_spent(db).await;
}
