//! One destination's failure policy, as a pure state machine. Events and the time go in. Out come how many requests
//! may start, and whether a failure counts against its row.
//!
//! - [`ConcurrencyLimit`] finds how many requests the destination can work on at once.
//! - A [`CircuitBreaker`] for each queue cuts that queue's traffic down to probes while its requests only fail.
//! - [`OutageDetector`] tells a row's own failure from an outage, by what becomes of other rows.

mod breaker;
mod concurrency;
mod outage;

use std::time::{Duration, Instant};

pub use self::outage::RowHistory;
use self::{
    breaker::CircuitBreaker,
    concurrency::{ConcurrencyLimit, Slot},
    outage::OutageDetector,
};
use crate::row::{Fault, Outcome};

/// Where rows come from. Each queue has a breaker and a share of the limit, so old failures hold up no new row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    /// Rows that have just been committed, or freed by their ordering key.
    Hints,
    /// Retries and backlogs.
    Poller,
}

/// Leave to claim and send so many rows.
#[derive(Debug, Clone, Copy, Default)]
pub struct Grant {
    pub count: usize,
    pub is_probe: bool,
}

/// A request that has begun.
#[derive(Debug)]
pub struct Request {
    queue: Queue,
    row: RowHistory,
    slot: Slot,
    began_in_outage: bool,
}

/// What a request's end means for its row.
#[derive(Debug)]
pub enum Judgement {
    Accepted,
    Failed(Fault),
    /// Other rows' results will tell: ask [`FailurePolicy::judge`].
    Undecided(Suspect),
}

/// A failure that may be its row's or the destination's.
#[derive(Debug)]
pub struct Suspect {
    request: Request,
    failed_at: Instant,
    fault_if_own: Fault,
    may_be_overload: bool,
}

impl Suspect {
    /// When [`FailurePolicy::judge`] answers at the latest.
    pub fn deadline(&self) -> Instant {
        self.failed_at + self.request.row.patience
    }
}

pub struct FailurePolicy {
    limit: ConcurrencyLimit,
    breakers: [CircuitBreaker; 2],
    outage: OutageDetector,
    /// The end of a wait that the destination asked of every sender.
    blocked_until: Instant,
    last_row_failure: Option<Instant>,
}

impl FailurePolicy {
    pub fn new(max_in_flight: usize, timeout: Duration, now: Instant) -> Self {
        Self {
            limit: ConcurrencyLimit::new(max_in_flight, timeout),
            breakers: [Queue::Hints, Queue::Poller].map(|queue| CircuitBreaker::new(queue, now)),
            outage: OutageDetector::default(),
            blocked_until: now,
            last_row_failure: None,
        }
    }

    /// Grants up to `wanted` permits. Each must be released. Time alone can turn a refusal into a grant.
    pub fn acquire(&mut self, queue: Queue, wanted: usize, now: Instant) -> Option<Grant> {
        if now < self.blocked_until {
            return None;
        }
        let breaker = &mut self.breakers[queue as usize];
        let count = wanted.min(breaker.allowance(now)).min(self.limit.free(queue));
        // Requests that hang must not keep a new row from showing that the destination works.
        let may_probe = breaker.is_open(now) || (queue == Queue::Hints && self.limit.is_stalled(now));
        let grant = if count > 0 {
            Grant { count, is_probe: false }
        } else if may_probe && self.limit.is_below_ceiling() && breaker.take_probe(now) {
            Grant { count: 1, is_probe: true }
        } else {
            return None;
        };
        self.limit.hold(queue, grant.count);
        Some(grant)
    }

    /// `grant.is_probe` says that it was a probe's permit, and that no request came of it.
    pub fn release(&mut self, queue: Queue, grant: Grant) {
        self.limit.release(queue, grant.count);
        if grant.is_probe {
            self.breakers[queue as usize].return_probe();
        }
    }

    /// `None` if the destination has asked every sender to wait.
    pub fn start(&mut self, queue: Queue, row: RowHistory, now: Instant) -> Option<Request> {
        let began_in_outage = self.outage.is_down();
        (now >= self.blocked_until).then(|| Request { queue, row, slot: self.limit.start(queue, now), began_in_outage })
    }

    pub fn finish(&mut self, request: Request, outcome: &Outcome, now: Instant) -> Judgement {
        let Err(failure) = outcome else {
            self.limit.accepted(request.slot, now);
            self.answered(&request, now);
            return Judgement::Accepted;
        };
        let may_be_overload = failure.fault == Fault::Overload && !self.outage.is_known_bad(&request.row);
        let came_with_load = self.limit.failed(request.slot, may_be_overload);
        match failure.fault {
            Fault::Configuration | Fault::Nobody => return Judgement::Failed(failure.fault),
            // The destination has looked at the message, so it works.
            Fault::Row | Fault::Permanent | Fault::DeadToken => {
                self.limit.grow(request.slot);
                self.answered(&request, now);
                return Judgement::Failed(failure.fault);
            }
            Fault::Destination => self.destination_failed(failure.retry_after, now),
            Fault::Unknown | Fault::Overload | Fault::SuspectToken | Fault::SuspectKey => {}
        }
        if !self.outage.is_repeat_of_lone_row(&request.row) {
            self.breakers[request.queue as usize].failed(request.slot.started_at);
        }
        self.last_row_failure = Some(now);
        self.outage.failed(request.slot, &request.row);

        let is_outage = request.began_in_outage || self.outage.is_down();
        let undecided =
            |fault_if_own| Judgement::Undecided(Suspect { request, failed_at: now, fault_if_own, may_be_overload });
        match failure.fault {
            _ if came_with_load => Judgement::Failed(Fault::Overload),
            _ if is_outage => Judgement::Failed(Fault::Destination),
            Fault::Unknown | Fault::Overload => undecided(Fault::Row),
            Fault::SuspectToken => undecided(Fault::DeadToken),
            // It never counts against the row, but no breaker may be holding the row back.
            _ => Judgement::Failed(Fault::Configuration),
        }
    }

    /// `None` while it is too early to tell.
    pub fn judge(&self, suspect: &Suspect, now: Instant) -> Option<Fault> {
        let Suspect { request, failed_at, fault_if_own, may_be_overload } = suspect;
        // A limit on the rate refuses any row, with few requests in flight. Then trying again works for others.
        let is_bad_luck = *may_be_overload && self.outage.retries_passed_since_it_failed(&request.row);
        let is_own = if !self.outage.is_good() || is_bad_luck {
            false
        } else if self.outage.has_accepted_one_after(request.slot.number) {
            true
        } else if now >= suspect.deadline() {
            self.outage.is_singled_out(&request.row, *failed_at, self.limit.in_flight())
        } else {
            return None;
        };
        Some(if is_own { *fault_if_own } else { Fault::Destination })
    }

    /// Takes in a check of the credentials, which is no row's request.
    pub fn checked(&mut self, outcome: &Outcome, now: Instant) {
        match outcome {
            // Rows say more: a key for the wrong project passes the check.
            Ok(()) if self.last_row_failure.is_some_and(|at| now - at < ROWS_STILL_PROBE) => {}
            Ok(()) => {
                self.outage.accepted(None, now);
                self.breakers.iter_mut().for_each(CircuitBreaker::succeeded);
            }
            Err(failure) if failure.fault == Fault::Destination => self.destination_failed(failure.retry_after, now),
            Err(_) => {}
        }
    }

    /// Lets time pass. Call it at least a few times a second.
    pub fn tick(&mut self, now: Instant) {
        self.outage.tick(self.limit.in_flight(), self.limit.timeout, now);
    }

    /// Whether this looks like an outage, and not like a few bad rows.
    pub fn is_down(&self) -> bool {
        self.outage.is_down()
    }

    pub fn is_blocked(&self, now: Instant) -> bool {
        now < self.blocked_until
    }

    /// When the queue may probe next. `None` if it is not limited to probes.
    pub fn next_probe(&self, queue: Queue, now: Instant) -> Option<Instant> {
        let breaker = &self.breakers[queue as usize];
        (breaker.is_open(now) || self.is_blocked(now)).then(|| breaker.next_probe().max(self.blocked_until))
    }

    /// While rows fail or hang, those that waited beside them are likely to do the same.
    pub fn prefers_newest(&self, now: Instant) -> bool {
        let is_strained = self.breakers.iter().any(CircuitBreaker::is_strained);
        is_strained || !self.outage.is_good() || self.limit.is_stalled(now) || self.limit.has_stragglers()
    }

    pub fn answered_within(&self, span: Duration, now: Instant) -> bool {
        self.outage.accepted_within(span, now)
    }

    pub fn concurrency_limit(&self) -> usize {
        self.limit.current()
    }

    fn answered(&mut self, request: &Request, now: Instant) {
        if self.outage.is_down() {
            self.limit.restart();
        }
        self.outage.accepted(Some((request.slot.number, &request.row)), now);
        self.breakers.iter_mut().for_each(CircuitBreaker::succeeded);
    }

    /// One connection that fails while others work is no outage.
    fn destination_failed(&mut self, asked_wait: Option<Duration>, now: Instant) {
        if let Some(wait) = asked_wait {
            self.blocked_until = self.blocked_until.max(now + wait);
        } else if self.outage.accepted_within(SILENCE, now) {
            return;
        }
        self.outage.declare_down(now);
        self.breakers.iter_mut().for_each(CircuitBreaker::open);
    }
}

/// Failures with no success for this long are more than a hiccup.
const SILENCE: Duration = Duration::from_secs(1);
/// Longer than a row waits after it is handed back.
const ROWS_STILL_PROBE: Duration = Duration::from_secs(35);

#[cfg(test)]
pub mod simulation;
#[cfg(test)]
mod tests;
