//! SIGTERM and SIGINT.

use testkit::{Gate, Push, Reply, Signal, Status};

use crate::support::stack;

#[tokio::test]
async fn either_signal_stops_the_claims_and_waits_for_what_is_in_flight() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let stack = stack().await;
        let (members, gate) = (stack.db.add_members(2).await, Gate::closed());
        stack.fcm.always(Reply::ok().held_by(&gate));
        let failure = Reply::third_party_auth_error().held_by(&gate);
        stack.fcm.always_reply_to("token-2", failure);
        let relay = stack.relay().start().await;
        stack.db.commit(Push::to_all(&members)).await;
        stack.fcm.wait_for_requests(2).await;

        relay.signal(signal);

        relay.wait_for_log("stopping").await;
        let too_late = stack.db.push(members[0]).await;
        let too_late = stack.db.row(too_late).await;
        assert_eq!(relay.get("/readyz").await.0, 503);
        assert_eq!(relay.get("/healthz").await.0, 200);
        gate.open();
        assert_eq!(relay.wait_for_exit().await.code(), Some(0));
        let rows = stack.db.rows().await;
        assert_eq!(rows[0].status, Status::Sent);
        assert_eq!((rows[1].status, rows[1].retry_count), (Status::Pending, 1));
        assert!(rows[1].error().starts_with("THIRD_PARTY_AUTH_ERROR"));
        assert_eq!(rows[2], too_late);
        assert!(relay.logs().contains("outcome=sent"), "a log line was lost");
    }
}

#[tokio::test]
async fn a_row_that_was_claimed_but_not_sent_is_handed_back_and_due_at_once() {
    let stack = stack().await;
    let members = stack.db.add_members(5).await;
    stack.db.commit(Push::to_all(&members)).await;
    // At one send a second, the next row is nearly always claimed and waiting for its turn.
    let relay = stack.relay().set("dispatch.rate_limit", 1).start().await;
    stack.fcm.wait_for_requests(1).await;

    let waiting = testkit::eventually_some("a claimed row waits", async || {
        relay.freeze();
        let claimed = "delivery_status = 'PENDING' AND retry_count = 1";
        let mut rows = stack.db.rows_where(claimed).await;
        rows.retain(|row| stack.fcm.requests_for(row.id).is_empty());
        if !rows.is_empty() {
            relay.signal(Signal::SIGTERM);
        }
        relay.thaw();
        rows.pop()
    })
    .await;

    assert_eq!(relay.wait_for_exit().await.code(), Some(0));
    let row = stack.db.row(waiting.id).await;
    assert_eq!((row.status, row.retry_count), (Status::Pending, 0));
    assert!(row.error().starts_with("NOT_STARTED"), "{row:?}");
    assert!(row.next_retry_at <= testkit::seoul_now());
    let _next = stack.relay().start().await;
    stack.db.wait_until_none_pending().await;
    assert_eq!(stack.fcm.request_count(), 5);
}

#[tokio::test]
async fn restarts_in_the_middle_of_a_backlog_lose_and_double_nothing() {
    let stack = stack().await;
    let members = stack.db.add_members(50).await;
    let ids = stack.db.bulk_insert(3000, |n| Push::to(members[n % 50])).await;

    for _ in 0..3 {
        let so_far = stack.fcm.request_count();
        let relay = stack.relay().set("dispatch.rate_limit", 1000).start().await;
        stack.fcm.wait_for_requests(so_far + 100).await;
        assert_eq!(relay.terminate().await.code(), Some(0));
        assert_eq!(stack.db.rows_where("retry_count > 0").await, []);
        let sent = stack.db.count(Status::Sent).await;
        assert_eq!(sent, stack.fcm.request_count() as u64);
    }

    let _relay = stack.relay().start().await;
    stack.db.wait_until_none_pending().await;
    let mut sent: Vec<_> = stack.fcm.arrivals().iter().map(|sent| sent.id).collect();
    sent.sort();
    assert_eq!(sent, ids);
}

#[tokio::test]
async fn a_send_that_outlasts_the_drain_is_left_to_its_lease() {
    let stack = stack().await;
    stack.fcm.always(Reply::hang());
    let relay = stack.relay().set("dispatch.drain", "300ms");
    let relay = relay.set("dispatch.timeout", "5m").set("dispatch.lease", "6m");
    let relay = relay.start().await;
    let id = stack.db.push(stack.db.add_member("token").await).await;
    stack.fcm.wait_for_request(id).await;
    let leased = stack.db.row(id).await;

    assert_eq!(relay.terminate().await.code(), Some(0));

    assert_eq!(stack.db.row(id).await, leased);
    relay.wait_for_log("when their leases end").await;
}
