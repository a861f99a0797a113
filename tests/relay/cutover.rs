//! The steps of docs/rental-guide.md, from the monolith's own sender to the relay and back, under load.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use futures_util::future::join_all;
use testkit::{Gate, Push, RelayCommand, Reply, Stack, Status, eventually, seoul_now};

use crate::support::{outbox_row, stack};

const INSTANCES: usize = 3;
/// The sender's 30 s between polls, and its first backoff step.
const POLL_INTERVAL: Duration = Duration::from_millis(300);
const SEND_TIME: Duration = Duration::from_millis(40);

/// The first try of every fifth row fails, whoever makes it, so that retries cross each step.
fn fails(id: u64, earlier_tries: usize) -> bool {
    id.is_multiple_of(5) && earlier_tries == 0
}

#[derive(Clone, Copy, PartialEq)]
enum Release {
    /// Writes a row that is due in a minute, and sends it at once unless sending is off.
    Handler,
    /// Writes a row that is due now, and leaves it.
    NewWriter,
}

/// A stand-in for the monolith. Its sender takes no locks: it sends a new row at once, and polls due rows.
struct Monolith<'a> {
    stack: &'a Stack,
    member: u64,
    instances: [Cell<Release>; INSTANCES],
    /// The setting of step 1.
    sends: Cell<bool>,
    handlers_sending: Cell<usize>,
    rounds_of_polls: Cell<usize>,
    is_open: Cell<bool>,
    written: RefCell<Vec<u64>>,
    delivered: RefCell<Vec<u64>>,
}

impl<'a> Monolith<'a> {
    async fn new(stack: &'a Stack) -> Self {
        Self {
            stack,
            member: stack.db.add_member("token").await,
            instances: [Release::Handler; INSTANCES].map(Cell::new),
            sends: true.into(),
            handlers_sending: 0.into(),
            rounds_of_polls: 0.into(),
            is_open: true.into(),
            written: RefCell::default(),
            delivered: RefCell::default(),
        }
    }

    /// Takes rentals and polls for as long as `steps` run, then until no row is left.
    async fn serve_during(&self, steps: impl Future<Output = ()>) {
        let is_done = Cell::new(false);
        let serve = async |request: usize| {
            while self.is_open.get() {
                self.rent(self.instances[request % INSTANCES].get()).await;
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        let rentals = async {
            join_all((0..2 * INSTANCES).map(serve)).await;
            self.stack.db.wait_until_none_pending().await;
            is_done.set(true);
        };
        let polls = async {
            while !is_done.get() {
                if self.sends.get() {
                    let due = format!("delivery_status = 'PENDING' AND next_retry_at <= '{}'", seoul_now());
                    let rows = self.stack.db.rows_where(&due).await;
                    join_all(rows.iter().map(|row| self.send(row.id, row.retry_count))).await;
                }
                self.rounds_of_polls.update(|rounds| rounds + 1);
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        let steps = async {
            steps.await;
            self.is_open.set(false);
        };
        tokio::join!(rentals, polls, steps);
    }

    async fn rent(&self, release: Release) {
        let sends_at_once = release == Release::Handler && self.sends.get();
        self.handlers_sending.update(|count| count + usize::from(sends_at_once));
        let push = Push::to(self.member);
        let push = if release == Release::Handler { push } else { push.next_retry_at(seoul_now()) };
        let id = self.stack.db.commit(push).await;
        self.written.borrow_mut().push(id);
        if sends_at_once {
            self.send(id, 0).await;
            self.handlers_sending.update(|count| count - 1);
        }
    }

    async fn send(&self, id: u64, retry_count: u32) {
        tokio::time::sleep(SEND_TIME).await;
        let result = if fails(id, retry_count as usize) {
            let due = seoul_now() + POLL_INTERVAL;
            format!("retry_count = 1, last_error = 'java.io.IOException', next_retry_at = '{due}'")
        } else {
            self.delivered.borrow_mut().push(id);
            "delivery_status = 'SENT', last_error = NULL".to_owned()
        };
        let set = format!(" SET {result}, updated_at = '{}' WHERE ", seoul_now());
        let update = outbox_row(id).replace(" WHERE ", &set);
        self.stack.db.execute(&format!("UPDATE {update}")).await;
    }

    async fn take_more_rentals(&self) {
        let goal = self.written.borrow().len() + 50;
        eventually("more rentals came", async || self.written.borrow().len() >= goal).await;
    }

    /// A rolling deploy: the instances change one by one, with rentals in between.
    async fn roll_out(&self, release: Release) {
        for instance in &self.instances {
            instance.set(release);
            self.take_more_rentals().await;
        }
    }

    /// Turning it off returns when the sends under way have ended.
    async fn switch_sending(&self, on: bool) {
        self.sends.set(on);
        let rounds = self.rounds_of_polls.get();
        let has_ended = || self.rounds_of_polls.get() > rounds && self.handlers_sending.get() == 0;
        eventually("the sends end", async || on || has_ended()).await;
        self.take_more_rentals().await;
    }

    /// Every delivery by either sender, by id.
    fn deliveries(&self) -> Vec<u64> {
        let mut ids: Vec<_> = self.stack.fcm.accepted().iter().map(|sent| sent.id).collect();
        ids.extend(self.delivered.borrow().iter());
        ids.sort();
        ids
    }

    async fn assert_each_push_went_once(&self) {
        let mut written = self.written.take();
        written.sort();
        assert_eq!(self.deliveries(), written);
        assert_eq!(self.stack.db.count(Status::Sent).await, written.len() as u64);
    }
}

/// The relay with the shipped head start, and an FCM as slow and as unreliable as the stand-in's.
fn relay(stack: &Stack) -> RelayCommand {
    let mut tried = std::collections::HashSet::new();
    stack.fcm.script(move |sent| {
        let failed = fails(sent.id, usize::from(!tried.insert(sent.id)));
        let reply = if failed { Reply::third_party_auth_error() } else { Reply::ok() };
        reply.after(SEND_TIME)
    });
    let relay = stack.relay().set("poller.interval", "100ms");
    relay.set("retry.backoff", r#"["300ms", "300ms", "300ms"]"#)
}

#[tokio::test]
async fn the_cut_over_and_the_way_back_send_each_push_once() {
    let stack = stack().await;
    let monolith = Monolith::new(&stack).await;

    let steps = async {
        monolith.take_more_rentals().await;
        monolith.switch_sending(false).await; // Step 1
        let relay = relay(&stack).start().await; // Step 2
        monolith.take_more_rentals().await;
        monolith.roll_out(Release::NewWriter).await; // Step 3

        assert!(relay.terminate().await.success()); // Step 4
        monolith.take_more_rentals().await;
        monolith.switch_sending(true).await; // Step 5
        monolith.roll_out(Release::Handler).await; // Step 6
    };
    monolith.serve_during(steps).await;

    monolith.assert_each_push_went_once().await;
    assert!(stack.fcm.accepted_count() > 100 && monolith.delivered.borrow().len() > 100);
}

#[tokio::test]
async fn the_way_back_from_a_relay_that_cannot_deliver_sends_each_push_once() {
    let stack = stack().await;
    let monolith = Monolith::new(&stack).await;
    monolith.sends.set(false);
    monolith.instances.iter().for_each(|instance| instance.set(Release::NewWriter));
    let relay = relay(&stack).start().await;

    let steps = async {
        monolith.take_more_rentals().await;
        stack.fcm.always(Reply::permission_denied());
        relay.wait_for_log("handed_back").await;
        monolith.take_more_rentals().await;

        assert!(relay.terminate().await.success()); // Step 4
        monolith.switch_sending(true).await; // Step 5
        monolith.roll_out(Release::Handler).await; // Step 6
    };
    monolith.serve_during(steps).await;

    monolith.assert_each_push_went_once().await;
}

#[tokio::test]
async fn the_senders_poll_leaves_a_row_alone_until_a_killed_relays_lease_ends() {
    let stack = stack().await;
    let monolith = Monolith::new(&stack).await;
    let relay = stack.relay().set("dispatch.timeout", "2s").set("dispatch.lease", "4s");
    let relay = relay.start().await;
    stack.fcm.always(Reply::hang());
    monolith.rent(Release::NewWriter).await;
    stack.fcm.wait_for_requests(1).await;
    relay.kill().await;
    let leased = stack.db.row(1).await;

    monolith.is_open.set(false);
    monolith.serve_during(async {}).await;

    assert!(stack.db.row(1).await.updated_at >= leased.next_retry_at);
    monolith.assert_each_push_went_once().await;
}

/// Why step 1 comes first.
#[tokio::test]
async fn beside_a_sending_monolith_the_relay_doubles_what_the_monolith_sends_at_once() {
    let stack = stack().await;
    let (monolith, gate) = (Monolith::new(&stack).await, Gate::closed());
    stack.fcm.always(Reply::ok().held_by(&gate));
    let _relay = stack.relay().start().await;

    let id = stack.db.push(monolith.member).await;
    stack.fcm.wait_for_request(id).await;
    monolith.send(id, 0).await;
    gate.open();

    assert_eq!(monolith.deliveries(), [id, id]);
}
