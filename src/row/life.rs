//! What becomes of a row after an attempt.

use std::{collections::HashMap, time::Duration};

use super::{AcceptedDevices, Cause, Failure, Fault, Row, RowState, Status, Time, between};

/// Follows the code in `last_error` once the quick retries are used up.
pub const SLOW_LANE_MARK: &str = " (slow lane)";

const JITTER: f64 = 0.2;
/// Jitter brings no try closer to the TTL's end than this, so that it can still start in time.
const EXPIRY_MARGIN: Duration = Duration::from_secs(2);
const SHORTEST_HAND_BACK: Duration = Duration::from_secs(1);
const LONGEST_HAND_BACK_IN_AN_OUTAGE: Duration = Duration::from_secs(10);
const LONGEST_HAND_BACK: Duration = Duration::from_secs(30);

pub type Outcome = Result<(), Failure>;

#[derive(Debug, Clone)]
pub struct Policy {
    pub backoff: Vec<Duration>,
    /// The interval of further retries once `backoff` is used up.
    pub slow_lane: Option<Duration>,
    pub ttl: Option<Duration>,
}

impl Policy {
    /// The wait before the next retry, once so many are spent. `None` if none is left.
    pub fn wait_after(&self, retries: u32) -> Option<Duration> {
        self.backoff.get(retries as usize).copied().or(self.slow_lane)
    }
}

#[derive(Debug, Clone)]
pub struct Policies {
    default: Policy,
    by_kind: HashMap<String, Policy>,
    /// For a row whose kind is not known: at its claim, or when it cannot be loaded. It expires last of all.
    pub unloaded: Policy,
    /// Of the TTLs that are set.
    pub shortest_ttl: Option<Duration>,
    pub longest_ttl: Option<Duration>,
    pub fewest_retries: usize,
}

impl Policies {
    pub fn new(default: Policy, by_kind: HashMap<String, Policy>) -> Self {
        let all = || by_kind.values().chain([&default]);
        let shortest_ttl = all().filter_map(|policy| policy.ttl).min();
        let longest_ttl = all().filter_map(|policy| policy.ttl).max();
        let ttl = longest_ttl.filter(|_| all().all(|policy| policy.ttl.is_some()));
        let fewest_retries = all().map(|policy| policy.backoff.len()).min().unwrap_or_default();
        Self {
            unloaded: Policy { ttl, ..default.clone() },
            default,
            by_kind,
            shortest_ttl,
            longest_ttl,
            fewest_retries,
        }
    }

    pub fn of(&self, kind: Option<&str>) -> &Policy {
        kind.and_then(|kind| self.by_kind.get(kind)).unwrap_or(&self.default)
    }
}

/// New values for a row's state columns.
#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    pub status: Status,
    pub retry_count: u32,
    /// `None` leaves the column, and so its index, alone.
    pub next_retry_at: Option<Time>,
    pub last_error: Option<String>,
    pub accepted: AcceptedDevices,
    /// What the history is to keep.
    pub failed_attempt: Option<Box<FailedAttempt>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct FailedAttempt {
    pub at: Time,
    pub failure: Failure,
}

impl Change {
    pub fn ended(row: &Row, status: Status, last_error: Option<String>) -> Self {
        // A replay of a cancelled row must still know them.
        let accepted = if status == Status::Sent { AcceptedDevices::default() } else { row.accepted.clone() };
        Self { status, retry_count: row.retry_count, next_retry_at: None, last_error, accepted, failed_attempt: None }
    }

    pub fn is_lease(&self) -> bool {
        self.status == Status::Pending && self.retry_count > 0 && self.last_error.is_none()
    }

    /// Stays PENDING and spends no retry.
    pub fn waiting(row: &Row, until: Option<Time>, last_error: Option<String>) -> Self {
        Self { next_retry_at: until, ..Self::ended(row, Status::Pending, last_error) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Disposition {
    Sent,
    Retry,
    Failed,
    Expired,
    HandedBack,
    Held,
}

impl Disposition {
    pub const ALL: [Self; 6] = [Self::Sent, Self::Retry, Self::Failed, Self::Expired, Self::HandedBack, Self::Held];

    pub fn label(self) -> &'static str {
        match self {
            Self::Sent => "sent",
            Self::Retry => "retry",
            Self::Failed => "failed",
            Self::Expired => "expired",
            Self::HandedBack => "handed_back",
            Self::Held => "held",
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Settlement {
    pub disposition: Disposition,
    pub cause: Option<Cause>,
    pub change: Change,
}

impl Settlement {
    /// The TTL ended before a send could start.
    pub(super) fn expired(row: &Row) -> Self {
        let last = match &row.last_error {
            Some(last_error) => format!("; before that: {last_error}"),
            None if row.state == RowState::Leased => "; the last try's outcome is unknown".to_owned(),
            None => String::new(),
        };
        let untried = if row.was_tried() { "" } else { ", and the row was never tried" };
        let last_error = format!("{}: the TTL ended{untried}{last}", Cause::Expired);
        Self::given_up(row, Status::Expired, Cause::Expired, last_error)
    }

    /// Adds why a row expired untried, unless its earlier `last_error` tells.
    pub fn explain_expiry(&mut self, row: &Row, why: impl FnOnce() -> &'static str) {
        if self.disposition == Disposition::Expired && !row.was_tried() && row.last_error.is_none() {
            self.change.last_error.get_or_insert_default().extend([": ", why()]);
        }
    }

    /// The row is SENT all the same if one of its devices has accepted it.
    fn given_up(row: &Row, status: Status, cause: Cause, last_error: String) -> Self {
        let (status, disposition) = match status {
            _ if !row.accepted.is_empty() => (Status::Sent, Disposition::Sent),
            Status::Expired => (status, Disposition::Expired),
            _ => (status, Disposition::Failed),
        };
        Self { disposition, cause: Some(cause), change: Change::ended(row, status, Some(last_error)) }
    }
}

/// `row` is as it was before its claim, but for the devices that have accepted it. `jitter` is uniform in `0.0..=1.0`.
pub fn after_attempt(row: &Row, outcome: &Outcome, policy: &Policy, now: Time, jitter: f64) -> Settlement {
    let Err(failure) = outcome else {
        return Settlement {
            disposition: Disposition::Sent,
            cause: None,
            change: Change::ended(row, Status::Sent, None),
        };
    };
    let mut settlement = after_failure(row, failure, policy, now, jitter);
    // A row that waits for the set-up would add an entry every 30 s, without end.
    let is_repeat = failure.cause.needs_configuration() && row.cause() == Some(failure.cause);
    if !is_repeat && !matches!(failure.cause, Cause::NotStarted | Cause::Expired) {
        settlement.change.failed_attempt = Some(FailedAttempt { at: now, failure: failure.clone() }.into());
    }
    settlement
}

fn after_failure(row: &Row, failure: &Failure, policy: &Policy, now: Time, jitter: f64) -> Settlement {
    let (cause, detail) = (failure.cause, failure.stored_detail());
    let expiry = row.expiry(policy.ttl).unwrap_or(Time::MAX_UTC);
    let retries = row.retry_count as usize;
    let asked_wait = failure.retry_after.unwrap_or_default();

    let settle = |disposition, change| Settlement { disposition, cause: Some(cause), change };
    let fail = || Settlement::given_up(row, Status::Failed, cause, format!("{cause}: {detail}"));
    let wait = |until: Time, retries_spent: usize| {
        let slow = policy.slow_lane.is_some() && retries_spent > policy.backoff.len();
        let mark = if slow { SLOW_LANE_MARK } else { "" };
        Change::waiting(row, Some(until), Some(format!("{cause}{mark}: {detail}")))
    };
    let hand_back =
        |delay: Duration| settle(Disposition::HandedBack, wait((now + delay.max(asked_wait)).min(expiry), retries));

    match failure.fault {
        _ if cause == Cause::Expired => Settlement::expired(row),
        Fault::Permanent | Fault::DeadToken => fail(),
        Fault::Nobody => hand_back(Duration::ZERO),
        Fault::Overload => hand_back(SHORTEST_HAND_BACK),
        // A row that fails again and again leaves the probes to others.
        Fault::Destination | Fault::Unknown | Fault::SuspectToken => {
            let since_last_try =
                row.updated_at.filter(|_| row.was_tried()).map_or(Duration::ZERO, |at| between(at, now));
            hand_back((since_last_try * 2).clamp(SHORTEST_HAND_BACK, LONGEST_HAND_BACK_IN_AN_OUTAGE))
        }
        // No breaker holds these back, so they slow down as they age.
        Fault::SuspectKey | Fault::Configuration => {
            hand_back((between(row.start(), now) / 2).clamp(SHORTEST_HAND_BACK, LONGEST_HAND_BACK))
        }
        Fault::Row => {
            let Some(step) = policy.wait_after(row.retry_count) else {
                return fail();
            };
            let planned = now + step.max(asked_wait);
            if planned >= expiry {
                let last_error =
                    format!("{}: the next try would be past the TTL; before that: {cause}: {detail}", Cause::Expired);
                return Settlement::given_up(row, Status::Expired, cause, last_error);
            }
            let jittered = now + step.mul_f64(1.0 + JITTER * (2.0 * jitter - 1.0)).max(asked_wait);
            let due = jittered.min(planned.max(expiry - EXPIRY_MARGIN));
            settle(
                Disposition::Retry,
                Change { retry_count: row.retry_count.saturating_add(1), ..wait(due, retries + 1) },
            )
        }
    }
}
