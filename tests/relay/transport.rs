//! Bodies that stall, connections that break, and addresses that move or are silent, in HTTP/1.1 and HTTP/2.

use std::{collections::HashSet, time::Duration};

use futures_util::future::join_all;
use testkit::{
    FakeFcm, FakeWebhook, Gate, OutboxRow, Proxy, Relay, RelayCommand, Reply, SilentPort, Stack, Status, eventually,
};

use crate::{
    outbox::{Outbox, State},
    support::stack,
};

#[derive(Clone, Copy, PartialEq)]
enum Version {
    Http1,
    Http2,
}
use Version::{Http1, Http2};

impl Version {
    fn webhook(self) -> FakeWebhook {
        if self == Http2 { FakeWebhook::start_with_tls() } else { FakeWebhook::start() }
    }
}

async fn in_both_versions(test: impl AsyncFn(Version)) {
    tokio::join!(test(Http1), test(Http2));
}

/// A webhook behind a proxy, which stands for its address.
struct Setup {
    outbox: Outbox,
    hook: FakeWebhook,
    proxy: Proxy,
}

impl Setup {
    async fn new(version: Version) -> Self {
        let hook = version.webhook();
        Self { outbox: Outbox::new().await, proxy: Proxy::to(hook.address()), hook }
    }

    /// A row that spends a retry does not come again during the test.
    fn relay(&self) -> RelayCommand {
        let url = self.hook.url().replace(&self.hook.address().to_string(), &self.proxy.address().to_string());
        let command = self.outbox.relay().set("webhooks.default.url", url).set("retry.backoff", r#"["5m"]"#);
        // Only then does every failure get a line.
        let command = command.set("log.level", "debug");
        match self.hook.ca_file() {
            Some(file) => command.set("webhooks.default.ca_file", file.display()),
            None => command,
        }
    }

    /// Inserts a row, and waits for its first result.
    async fn try_one(&self, relay: &Relay) -> State {
        let id = self.outbox.insert("payload = '{}'").await;
        relay.wait_for_log(&format!("dispatched row={id} ")).await;
        self.outbox.state(id).await
    }

    /// Delivers `count` rows that are all in flight together. In HTTP/1.1 that leaves as many connections.
    async fn deliver_together(&self, count: usize) {
        let (gate, sent) = (Gate::closed(), self.outbox.count("status = 'SENT'").await);
        self.hook.reply_next(vec![Reply::ok().held_by(&gate); count]);
        self.outbox.insert_many(count, "payload", "n").await;
        eventually("all are in flight", async || self.hook.in_flight() == count).await;
        gate.open();
        eventually("all are sent", async || (self.outbox.count("status = 'SENT'").await - sent) as usize == count)
            .await;
    }

    /// The row's id of each request.
    fn ids(&self) -> Vec<u64> {
        let row = |message_id: &str| message_id.split('-').next()?.parse().ok();
        self.hook.requests().iter().map(|request| request.header("webhook-id").and_then(row).unwrap()).collect()
    }
}

/// The status, the retries spent and the error's code.
fn summary(state: &State) -> (&str, u32, &str) {
    (&state.status, state.retry_count, state.last_error.split(':').next().unwrap())
}

const SENT: (&str, u32, &str) = ("SENT", 0, "");
const BROKEN: (&str, u32, &str) = ("PENDING", 1, "TRANSPORT");

async fn fcm_stack(version: Version) -> Stack {
    let fcm = if version == Http2 { FakeFcm::builder().tls().start() } else { FakeFcm::start() };
    Stack { fcm, ..stack().await }
}

/// Pushes to a new member, and waits for the first result.
async fn try_push(stack: &Stack) -> OutboxRow {
    let id = stack.db.push(stack.db.add_member("token").await).await;
    stack.db.wait_for_row(id, "it is tried", |row| row.status != Status::Pending || row.last_error.is_some()).await
}

#[tokio::test]
async fn a_webhooks_status_decides_though_its_body_stalls_or_never_ends() {
    in_both_versions(async |version| {
        let setup = Setup::new(version).await;
        let relay = setup.relay().start().await;
        let cases = [
            (Reply::ok().stalled_body(), SENT),
            (Reply::status(503).stalled_body(), ("PENDING", 1, "UNAVAILABLE")),
            (Reply::ok().endless_body(), SENT),
            (Reply::status(422).stalled_body(), ("FAILED", 0, "REJECTED")),
            (Reply::ok().body(vec![b' '; 8 << 20]), SENT),
            (Reply::status(500).endless_body(), ("PENDING", 1, "INTERNAL")),
        ];
        for (reply, expected) in cases {
            setup.hook.always(reply);
            assert_eq!(summary(&setup.try_one(&relay).await), expected);
        }
        assert_eq!(setup.ids(), [1, 2, 3, 4, 5, 6]);
    })
    .await;
}

#[tokio::test]
async fn a_connection_is_reused_when_the_body_comes_after_the_head() {
    const ROWS: usize = 20;
    in_both_versions(async |version| {
        let setup = Setup::new(version).await;
        let relay = setup.relay().start().await;
        for _ in 0..ROWS {
            let body = Gate::closed();
            setup.hook.always(Reply::ok().body("fine").body_held_by(&body));
            assert_eq!(summary(&setup.try_one(&relay).await), SENT);
            body.open();
        }
        // On a busy machine a row may overtake the body before it.
        assert!(setup.hook.connections() <= ROWS / 2, "{} connections", setup.hook.connections());
    })
    .await;
}

#[tokio::test]
async fn stalled_bodies_beyond_a_connections_streams_hold_up_no_row() {
    in_both_versions(async |version| {
        let setup = Setup::new(version).await;
        setup.hook.always(Reply::ok().stalled_body());
        let _relay = setup.relay().set("dispatch.max_in_flight", 20).start().await;

        setup.outbox.insert_many(600, "payload", "n").await;

        setup.outbox.wait_for_count("status = 'SENT' AND retry_count = 0", 600).await;
        assert_eq!(setup.ids().len(), 600);
    })
    .await;
}

#[tokio::test]
async fn fcms_body_is_waited_for_briefly_and_then_its_head_decides() {
    in_both_versions(async |version| {
        let stack = fcm_stack(version).await;
        let _relay = stack.relay().set("retry.backoff", r#"["5m"]"#).start().await;
        let cases = [
            (Reply::ok().stalled_body(), Status::Sent, 0, ""),
            (Reply::unavailable().stalled_body(), Status::Pending, 1, "UNAVAILABLE"),
            (Reply::html(200).stalled_body(), Status::Pending, 0, "WRONG_URL"),
        ];
        for (reply, status, retries, code) in cases {
            stack.fcm.always(reply);
            let row = try_push(&stack).await;
            assert_eq!((row.status, row.retry_count, row.error().split(':').next()), (status, retries, Some(code)));
        }
    })
    .await;
}

#[tokio::test]
async fn fcms_body_counts_when_it_comes_after_the_head() {
    in_both_versions(async |version| {
        let (stack, body) = (fcm_stack(version).await, Gate::closed());
        stack.fcm.always(Reply::invalid_argument().body_held_by(&body));
        let _relay = stack.relay().start().await;

        let (row, ()) = tokio::join!(try_push(&stack), async {
            stack.fcm.wait_for_requests(1).await;
            body.open();
        });

        assert!(row.error().starts_with("INVALID_ARGUMENT"), "{row:?}");
    })
    .await;
}

#[tokio::test]
async fn a_token_services_status_is_reported_though_its_body_stalls() {
    in_both_versions(async |version| {
        let stack = fcm_stack(version).await;
        stack.fcm.token_endpoint_replies(Reply::unavailable().stalled_body());
        let _relay = stack.relay().start().await;

        let row = try_push(&stack).await;

        assert!(row.error().starts_with("CREDENTIALS: no access token: HTTP 503"), "{row:?}");
    })
    .await;
}

#[tokio::test]
async fn a_request_whose_reused_connection_closes_goes_again_on_a_new_one() {
    in_both_versions(async |version| {
        let setup = Setup::new(version).await;
        let relay = setup.relay().start().await;
        setup.deliver_together(5).await;
        let stale: Vec<_> = setup.hook.requests().iter().map(|request| request.connection).collect();
        setup.hook.script(
            move |request| {
                if stale.contains(&request.connection) { Reply::drop_connection() } else { Reply::ok() }
            },
        );

        assert_eq!(summary(&setup.try_one(&relay).await), SENT);
        let [first, second] = &setup.hook.requests()[5..] else { panic!("{:?}", setup.ids()) };
        assert_eq!(first.header("webhook-id"), second.header("webhook-id"));
    })
    .await;
}

#[tokio::test]
async fn fcm_and_its_token_service_are_asked_again_when_a_reused_connection_closes() {
    in_both_versions(async |version| {
        let stack = fcm_stack(version).await;
        let _relay = stack.relay().set("retry.backoff", r#"["5m"]"#).start().await;
        try_push(&stack).await;

        stack.fcm.reply_next([Reply::drop_connection()]);
        let row = try_push(&stack).await;
        assert_eq!((row.status, row.retry_count, stack.fcm.requests_for(row.id).len()), (Status::Sent, 0, 2));

        // The token service closes only the connection that it has, on which this reply is held.
        let (asked, close) = (stack.fcm.token_requests(), Gate::closed());
        stack.fcm.token_endpoint_replies(Reply::drop_connection().held_by(&close));
        stack.fcm.expire_access_tokens();
        let (row, ()) = tokio::join!(try_push(&stack), async {
            eventually("a token is asked for", async || stack.fcm.token_requests() > asked).await;
            stack.fcm.token_endpoint_replies(Reply::ok());
            close.open();
        });
        assert_eq!((row.status, row.error(), stack.fcm.token_requests()), (Status::Sent, "", asked + 2));
    })
    .await;
}

#[tokio::test]
async fn a_new_connection_that_breaks_spends_a_retry() {
    in_both_versions(async |version| {
        let setup = Setup::new(version).await;
        let relay = setup.relay().start().await;
        let closed = Reply::drop_connection;
        setup.hook.reply_next([closed(), Reply::ok(), closed(), closed()]);

        for expected in [BROKEN, SENT, BROKEN] {
            assert_eq!(summary(&setup.try_one(&relay).await), expected);
        }
        assert_eq!(setup.ids(), [1, 2, 3, 3]);
    })
    .await;
}

#[tokio::test]
async fn a_reply_that_breaks_off_or_a_reset_stream_earns_no_resend() {
    in_both_versions(async |version| {
        let setup = Setup::new(version).await;
        let relay = setup.relay().start().await;
        setup.try_one(&relay).await;

        match version {
            Http1 => setup.proxy.cut_after("HTTP/1.1 2".len()),
            Http2 => setup.hook.reply_next([Reply::reset_stream()]),
        }

        assert_eq!(summary(&setup.try_one(&relay).await), BROKEN);
        assert_eq!(setup.ids(), [1, 2]);
    })
    .await;
}

const TTL: Duration = Duration::from_secs(4);

async fn wait_until_past_the_ttl(outbox: &Outbox, id: u64) {
    let past = format!("id = {id} AND created_at < NOW(6) - INTERVAL {} SECOND", TTL.as_secs() + 1);
    outbox.wait_for_count(&past, 1).await;
}

fn with_short_ttl(command: RelayCommand) -> RelayCommand {
    command.set("retry.ttl", format!("{TTL:?}")).set("dispatch.timeout", "40s")
}

#[tokio::test]
async fn no_resend_starts_after_the_ttl() {
    in_both_versions(async |version| {
        let (setup, close) = (Setup::new(version).await, Gate::closed());
        let relay = with_short_ttl(setup.relay()).start().await;
        setup.try_one(&relay).await;
        setup.hook.reply_next([Reply::drop_connection().held_by(&close)]);

        let id = setup.outbox.insert("payload = '{}'").await;
        wait_until_past_the_ttl(&setup.outbox, id).await;
        close.open();

        setup.outbox.wait_for_status(id, "EXPIRED").await;
        assert_eq!(setup.ids(), [1, 2]);
    })
    .await;
}

#[tokio::test]
async fn a_connection_that_opens_after_the_ttl_carries_no_request() {
    let setup = Setup::new(Http2).await;
    let _relay = with_short_ttl(setup.relay()).start().await;
    setup.proxy.stall_all();

    let id = setup.outbox.insert("payload = '{}'").await;
    wait_until_past_the_ttl(&setup.outbox, id).await;
    setup.proxy.resume();

    setup.outbox.wait_for_status(id, "EXPIRED").await;
    assert_eq!((setup.proxy.connections(), setup.ids().len()), (1, 0));
}

#[tokio::test]
async fn delivery_follows_an_address_that_moves_from_a_host_that_fails() {
    let follow = async |(version, old_reply): (Version, Reply)| {
        let (setup, new_host) = (Setup::new(version).await, version.webhook());
        let command = setup.relay().set("dispatch.timeout", "3s");
        let _relay = command.set("retry.backoff", format!("{:?}", ["1s"; 60])).start().await;
        // Far more idle connections than a pause has probes.
        setup.deliver_together(40).await;

        setup.hook.always(old_reply);
        setup.proxy.retarget(new_host.address());
        setup.outbox.insert_many(10, "payload", "n").await;

        setup.outbox.wait_for_count("status = 'SENT'", 50).await;
        assert_eq!(new_host.requests().len(), 10);
    };
    let cases =
        [(Http1, Reply::status(503)), (Http2, Reply::status(503)), (Http1, Reply::status(404)), (Http2, Reply::hang())];
    join_all(cases.map(follow)).await;
}

#[tokio::test]
async fn a_busy_connection_to_the_old_host_is_retired_and_its_requests_in_flight_finish() {
    in_both_versions(async |version| {
        let (setup, new_host, slow) = (Setup::new(version).await, version.webhook(), Gate::closed());
        let command = setup.relay().set("dispatch.timeout", "2m").set("dispatch.lease", "3m");
        let relay = command.start().await;
        setup.deliver_together(2).await;
        setup.hook.reply_next([Reply::ok().held_by(&slow)]);
        let in_flight = setup.outbox.insert("payload = '{}'").await;
        setup.hook.wait_for_requests(3).await;

        // A rejection pauses nothing, so the connection is never idle for long.
        setup.hook.always(Reply::status(422));
        setup.proxy.retarget(new_host.address());
        eventually("a row reaches the new host", async || setup.try_one(&relay).await.status == "SENT").await;
        slow.open();

        assert_eq!(summary(&setup.outbox.wait_for_status(in_flight, "SENT").await), SENT);
        assert_eq!(new_host.requests().len(), 1);
    })
    .await;
}

#[tokio::test]
async fn idle_connections_to_a_host_that_only_fails_are_not_tried_one_by_one() {
    let (setup, new_host) = (Setup::new(Http1).await, FakeWebhook::start());
    let relay = setup.relay().start().await;
    setup.deliver_together(20).await;

    setup.hook.always(Reply::status(422));
    setup.proxy.retarget(new_host.address());
    eventually("a row reaches the new host", async || setup.try_one(&relay).await.status == "SENT").await;

    let tried: HashSet<_> = setup.hook.requests()[20..].iter().map(|request| request.connection).collect();
    assert_eq!(tried.len(), 1);
}

#[tokio::test]
async fn a_connection_to_the_old_host_is_retired_while_others_deliver_to_the_new_one() {
    let (setup, new_host) = (Setup::new(Http1).await, FakeWebhook::start());
    let relay = setup.relay().start().await;
    setup.try_one(&relay).await;
    setup.proxy.retarget(new_host.address());

    // Two rows at once need two connections, so one of them reaches the new host.
    eventually("the old host has no connection", async || {
        let (gate, before) = (Gate::closed(), setup.ids().len() + new_host.requests().len());
        setup.hook.always(Reply::status(422).held_by(&gate));
        new_host.always(Reply::ok().held_by(&gate));
        setup.outbox.insert_many(2, "payload", "n").await;
        eventually("both arrive", async || setup.ids().len() + new_host.requests().len() == before + 2).await;
        gate.open();
        setup.outbox.wait_for_count("status = 'PENDING'", 0).await;
        setup.hook.open_connections() == 0
    })
    .await;
}

#[tokio::test]
async fn a_connection_that_delivers_is_kept_though_some_of_its_rows_fail() {
    in_both_versions(async |version| {
        let setup = Setup::new(version).await;
        let relay = setup.relay().start().await;

        eventually("it has outlived a connection that only fails", async || {
            setup.hook.reply_next([Reply::ok(), Reply::status(422)]);
            setup.try_one(&relay).await;
            setup.try_one(&relay).await;
            setup.hook.requests()[0].arrived.elapsed() > Duration::from_secs(7)
        })
        .await;

        assert_eq!(setup.hook.connections(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_silent_host_is_a_failure_to_connect_and_spends_no_retry() {
    let (silent, stalled) = (SilentPort::open().await, Setup::new(Http2).await);
    stalled.proxy.stall_all();
    let silent_in_tcp = stalled.relay().set("webhooks.default.url", format!("http://{}", silent.address()));

    for (command, timeout) in [(silent_in_tcp, 2), (stalled.relay(), 4)] {
        let relay = command.set("dispatch.timeout", format!("{timeout}s")).start().await;
        let id = stalled.outbox.insert("payload = '{}'").await;

        let state = stalled.outbox.wait_for_error(id, ":").await;
        assert!(
            state.last_error.starts_with(&format!("TRANSPORT: no connection within {}s", timeout / 2)),
            "{state:?}"
        );
        assert_eq!(state.retry_count, 0);
        relay.terminate().await;
        stalled.outbox.db.execute("DELETE FROM outbox").await;
    }
}
