//! How the fake destinations answer. Each relay has a fake of its own, so every request has a known sender.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use fastrand::Rng;
use parking_lot::Mutex;
use testkit::{FakeFcm, FakeWebhook, Reply};
use tokio::sync::oneshot;

use super::TIMEOUT;
use super::history::{Answer, Request, RowId, Slot, Time};

pub const DEAD_TOKEN_PREFIX: &str = "dead-";
/// Rows whose id is a multiple of this fail until they are out of retries.
const DOOMED: u64 = 211;
/// How long a request waits for the fault that is aimed at it.
const AIMED_DELAY: Duration = Duration::from_millis(400);

const BETWEEN_STRAYS: Duration = Duration::from_millis(1500);

pub fn is_poison(row: RowId) -> bool {
    (row / 40).is_multiple_of(2)
}

/// How one kind of destination refuses a row.
struct Refusals {
    for_good: Reply,
    for_now: Reply,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Weather {
    Flaky,
    Outage(Answer),
    /// As an outage, but the first request after this time passes.
    Flapping(Time),
    Poison,
    Calm,
}

#[derive(Clone)]
pub struct Receiver(Arc<Mutex<State>>);

struct State {
    rng: Rng,
    weather: Weather,
    aims: HashMap<Slot, oneshot::Sender<RowId>>,
    requests: BTreeMap<RowId, Vec<Request>>,
}

impl Receiver {
    pub fn new(rng: Rng) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng,
            weather: Weather::Flaky,
            aims: HashMap::new(),
            requests: BTreeMap::new(),
        })))
    }

    pub fn fcm(&self, slot: Slot) -> FakeFcm {
        let (fcm, receiver) = (FakeFcm::builder().lean().start(), self.clone());
        fcm.script(move |request| {
            if request.topic.is_some() {
                return Reply::ok(); // The check of the credentials.
            }
            // The message says when it expires, and how long that was from its making, both rounded down.
            let message = request.message();
            let number = |path| message.pointer(path).and_then(|text| text.as_str()?.parse::<i64>().ok()).expect(path);
            let made_at = number("/apns/headers/apns-expiration") - number("/webpush/headers/TTL");
            receiver.answer(
                slot,
                request.id,
                &request.token,
                second(made_at - 1)..second(made_at + 1),
                Refusals { for_good: Reply::invalid_argument(), for_now: Reply::internal() },
            )
        });
        fcm
    }

    pub fn webhook(&self, slot: Slot) -> FakeWebhook {
        let (webhook, receiver) = (FakeWebhook::start(), self.clone());
        webhook.script(move |request| {
            let number =
                |name| request.header(name).and_then(|text| text.split('-').next()?.parse::<u64>().ok()).expect(name);
            let made_at = number("webhook-timestamp").cast_signed();
            let row = number("webhook-id");
            let for_now = Reply::status([400, 401, 403, 404, 429, 500][row as usize % 6]);
            let refusals = Refusals { for_good: Reply::status(422), for_now };
            receiver.answer(slot, row, "", second(made_at)..second(made_at + 1), refusals)
        });
        webhook
    }

    pub fn set_weather(&self, weather: Weather) {
        self.0.lock().weather = weather;
    }

    /// Yields the next row that is accepted from this relay, while the reply is still to come.
    pub fn aim_at(&self, slot: Slot) -> oneshot::Receiver<RowId> {
        let (sender, row) = oneshot::channel();
        self.0.lock().aims.insert(slot, sender);
        row
    }

    pub fn is_taken_over(&self, row: RowId, from: Slot) -> bool {
        self.0.lock().requests[&row].last().is_some_and(|request| request.slot != from)
    }

    pub fn take_requests(&self) -> BTreeMap<RowId, Vec<Request>> {
        std::mem::take(&mut self.0.lock().requests)
    }

    fn answer(&self, slot: Slot, row: RowId, token: &str, made: Range<Time>, refusals: Refusals) -> Reply {
        let state = &mut *self.0.lock();
        let answer = state.choose(row, token);
        let delay = match answer {
            Answer::ReplyLate => TIMEOUT + Duration::from_millis(500),
            Answer::Accepted if state.aims.remove(&slot).is_some_and(|aim| aim.send(row).is_ok()) => AIMED_DELAY,
            // Mostly quick, or a busy machine's relays would give up their hold.
            _ if state.rng.u8(..4) > 0 => Duration::from_millis(state.rng.u64(..5)),
            _ => Duration::from_millis(state.rng.u64(..70)),
        };
        let in_outage = matches!(state.weather, Weather::Outage(_) | Weather::Flapping(_));
        let request = Request { slot, at: Utc::now(), made, token: token.to_owned(), answer, delay, in_outage };
        state.requests.entry(row).or_default().push(request);
        let reply = match answer {
            Answer::Accepted | Answer::ReplyLate => Reply::ok(),
            Answer::ReplyLost => Reply::ok().lost(),
            Answer::Unavailable => Reply::unavailable(),
            Answer::Dropped => Reply::drop_connection(),
            Answer::Refused => refusals.for_now,
            Answer::Rejected => refusals.for_good,
            Answer::DeadToken => Reply::unregistered(),
        };
        reply.after(delay)
    }
}

impl State {
    fn choose(&mut self, row: RowId, token: &str) -> Answer {
        match self.weather {
            Weather::Outage(answer) => answer,
            Weather::Flapping(next_stray) if Utc::now() < next_stray => Answer::Unavailable,
            _ if token.starts_with(DEAD_TOKEN_PREFIX) => Answer::DeadToken,
            Weather::Flapping(_) => {
                self.weather = Weather::Flapping(Utc::now() + BETWEEN_STRAYS);
                Answer::Accepted
            }
            Weather::Poison if is_poison(row) => Answer::Refused,
            Weather::Poison | Weather::Calm => Answer::Accepted,
            Weather::Flaky if row.is_multiple_of(DOOMED) => Answer::Unavailable,
            Weather::Flaky => match self.rng.u32(..1000) {
                0 => Answer::ReplyLate,
                1..4 => Answer::ReplyLost,
                4..7 => Answer::Dropped,
                7..10 => Answer::Rejected,
                10..40 => Answer::Unavailable,
                _ => Answer::Accepted,
            },
        }
    }
}

fn second(since_epoch: i64) -> Time {
    DateTime::from_timestamp(since_epoch, 0).expect("a time")
}
