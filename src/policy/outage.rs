//! Whether a destination works, judged by first tries: a row that fails again says little, since it may be bad.

use std::time::{Duration, Instant};

use super::{SILENCE, concurrency::Slot};
use crate::row::{Policy, Row, RowId, Time, between};

/// Of one first try in the moving average.
const WEIGHT: f64 = 0.125;
/// Once the share of successes falls below this, no failure counts against its row.
const BAD: f64 = 0.25;
/// That lasts until the share is back at this: from nothing, four successes in a row.
const GOOD: f64 = 0.4;
/// A success that no failure follows for this long ends an outage, where too few rows wait to show more.
const CALM: Duration = Duration::from_secs(3);
const STRAY_MEMORY: Duration = Duration::from_secs(600);
/// Enough for the other failures of one batch to come in.
const SHORTEST_PATIENCE: Duration = Duration::from_millis(100);

/// What the policy needs to know of a row.
#[derive(Debug, Clone)]
pub struct RowHistory {
    id: RowId,
    /// `None` before its first try.
    failed_at: Option<Instant>,
    has_spent_a_retry: bool,
    is_ordered: bool,
    /// How long a failure may wait for other rows' results.
    pub(super) patience: Duration,
}

impl RowHistory {
    /// `time` and `now` are the same moment, on the database's clock and on the relay's.
    pub fn of(row: &Row, retries: &Policy, time: Time, now: Instant) -> Self {
        let age = |failed_at: Time| between(failed_at.max(row.created_at), time);
        let failed_at = now.checked_sub(row.updated_at.map_or(Duration::ZERO, age)).unwrap_or(now);
        Self {
            id: row.id.clone(),
            failed_at: row.was_tried().then_some(failed_at),
            has_spent_a_retry: row.retry_count > 0,
            is_ordered: row.ordering_key.is_some(),
            // No longer than the row would wait anyway.
            patience: retries.wait_after(row.retry_count).unwrap_or(SILENCE).clamp(SHORTEST_PATIENCE, SILENCE),
        }
    }
}

pub struct OutageDetector {
    success_share: f64,
    is_good: bool,
    down_since: Option<Instant>,
    last_success: Option<Instant>,
    last_success_at_first_try: Option<Instant>,
    last_success_at_retry: Option<Instant>,
    /// The number of the latest request to start, among those that were accepted.
    newest_accepted: u64,
    /// Since the last success.
    failed: FailedRows,
    /// Those of them that are not known to be bad rows.
    unexplained: FailedRows,
}

/// Enough to tell no row, one row and several apart.
#[derive(Default)]
struct FailedRows {
    /// With the time at which it was sent.
    first: Option<(RowId, Instant)>,
    /// Failures of rows other than the first.
    others: usize,
}

impl FailedRows {
    fn add(&mut self, id: &RowId, sent_at: Instant) {
        let (first, _) = self.first.get_or_insert_with(|| (id.clone(), sent_at));
        self.others += usize::from(first != id);
    }

    fn is_only(&self, id: &RowId) -> bool {
        self.others == 0 && self.first.as_ref().is_some_and(|(first, _)| first == id)
    }
}

impl Default for OutageDetector {
    fn default() -> Self {
        Self {
            success_share: 1.0,
            is_good: true,
            down_since: None,
            last_success: None,
            last_success_at_first_try: None,
            last_success_at_retry: None,
            newest_accepted: 0,
            failed: FailedRows::default(),
            unexplained: FailedRows::default(),
        }
    }
}

impl OutageDetector {
    pub fn is_good(&self) -> bool {
        self.is_good
    }

    pub fn is_down(&self) -> bool {
        self.down_since.is_some()
    }

    pub fn accepted_within(&self, span: Duration, now: Instant) -> bool {
        self.last_success.is_some_and(|at| now - at < span)
    }

    pub fn has_accepted_one_after(&self, request: u64) -> bool {
        self.newest_accepted > request
    }

    pub fn retries_passed_since_it_failed(&self, row: &RowHistory) -> bool {
        row.failed_at.is_some() && self.last_success_at_retry > row.failed_at
    }

    pub fn is_known_bad(&self, row: &RowHistory) -> bool {
        row.has_spent_a_retry && self.looks_bad(row)
    }

    pub fn is_repeat_of_lone_row(&self, row: &RowHistory) -> bool {
        self.failed.is_only(&row.id)
    }

    /// With no later request to compare it to: whether the row is the only one that fails, or fails on although
    /// new rows pass.
    pub fn is_singled_out(&self, row: &RowHistory, failed_at: Instant, in_flight: usize) -> bool {
        let is_followed_by_success = self.last_success >= Some(failed_at) && self.failed.first.is_none();
        // A key's rows fail one at a time, so each seems alone, even in an outage with stray successes.
        let follows_a_stray =
            self.last_success_at_retry.is_some_and(|at| Some(at) == self.last_success && failed_at - at < STRAY_MEMORY);
        let is_lone = self.failed.is_only(&row.id) && in_flight == 0 && !(row.is_ordered && follows_a_stray);
        is_followed_by_success || is_lone || (self.looks_bad(row) && self.unexplained.first.is_none())
    }

    /// `request` is its number and its row, unless it was a check of the credentials.
    pub fn accepted(&mut self, request: Option<(u64, &RowHistory)>, now: Instant) {
        let is_first_try = request.is_some_and(|(_, row)| row.failed_at.is_none());
        // In an outage, a retry that passes between failures is a stray.
        if is_first_try || self.failed.first.is_none() {
            self.set_share(self.success_share + (1.0 - self.success_share) * WEIGHT);
        }
        if is_first_try {
            self.last_success_at_first_try = Some(now);
        } else if request.is_some() {
            self.last_success_at_retry = Some(now);
        }
        self.last_success = Some(now);
        self.newest_accepted = self.newest_accepted.max(request.map_or(0, |(number, _)| number));
        (self.failed, self.unexplained) = (FailedRows::default(), FailedRows::default());
    }

    pub fn failed(&mut self, slot: Slot, row: &RowHistory) {
        if row.failed_at.is_none() {
            self.set_share(self.success_share * (1.0 - WEIGHT));
        }
        self.failed.add(&row.id, slot.started_at);
        if !row.has_spent_a_retry && !self.looks_bad(row) && !self.has_accepted_one_after(slot.number) {
            self.unexplained.add(&row.id, slot.started_at);
        }
    }

    pub fn declare_down(&mut self, now: Instant) {
        self.set_share(0.0);
        self.down_since = Some(now);
    }

    pub fn tick(&mut self, in_flight: usize, timeout: Duration, now: Instant) {
        let FailedRows { first, others } = &self.unexplained;
        // Requests in flight may yet be accepted by a slow destination.
        let silence = if *others > in_flight { SILENCE } else { timeout.max(SILENCE) };
        if *others > 0 && first.as_ref().is_some_and(|(_, since)| now >= *since + silence) {
            self.declare_down(now);
        } else if self.failed.first.is_none() && self.last_success > self.down_since && !self.accepted_within(CALM, now)
        {
            self.set_share(self.success_share.max(GOOD));
        }
    }

    fn set_share(&mut self, share: f64) {
        self.success_share = share;
        self.is_good = share >= if self.is_good { BAD } else { GOOD };
        self.down_since.take_if(|_| self.is_good);
    }

    /// For a row that fails again: since its last failure new rows have passed, and no row has passed by trying again.
    fn looks_bad(&self, row: &RowHistory) -> bool {
        row.failed_at.is_some()
            && self.last_success_at_first_try > row.failed_at
            && !self.retries_passed_since_it_failed(row)
    }
}
