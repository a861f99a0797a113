//! A circuit breaker with a budget: each success pays for a number of failures, and with none left only probes go.
//!
//! So traffic flows while even a few of its rows are good, and a stray success in an outage lets only a handful through.

use std::time::{Duration, Instant};

use super::{Queue, SILENCE};

const FAILURES_PER_SUCCESS: usize = 32;
const LARGEST_BUDGET: usize = 1000;
/// A new row waits no longer than this for its probe.
const NEW_ROW_PROBE_INTERVAL: Duration = Duration::from_millis(333);
/// Probes that were not needed are saved up, for a transaction that has bad rows after a good one.
const SAVED_NEW_ROW_PROBES: u32 = 8;
const FIRST_OLD_ROW_PROBE_INTERVAL: Duration = Duration::from_millis(10);
const OLD_ROW_PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub struct CircuitBreaker {
    queue: Queue,
    budget: usize,
    /// Since the last success: how many failures, and when the first of them was sent.
    streak: Option<(usize, Instant)>,
    last_probe: Instant,
}

impl CircuitBreaker {
    pub fn new(queue: Queue, now: Instant) -> Self {
        Self { queue, budget: LARGEST_BUDGET, streak: None, last_probe: now }
    }

    pub fn is_open(&self, now: Instant) -> bool {
        let has_lasted = |(failures, since)| failures >= FAILURES_PER_SUCCESS && now >= since + SILENCE;
        self.budget == 0 || self.streak.is_some_and(has_lasted)
    }

    /// Whether it has seen failures that no success has paid for yet.
    pub fn is_strained(&self) -> bool {
        self.budget < LARGEST_BUDGET
    }

    /// How many requests may start together.
    pub fn allowance(&mut self, now: Instant) -> usize {
        if self.is_open(now) {
            self.budget = 0;
        }
        self.budget
    }

    pub fn succeeded(&mut self) {
        self.budget = (self.budget + FAILURES_PER_SUCCESS).min(LARGEST_BUDGET);
        self.streak = None;
    }

    pub fn failed(&mut self, sent_at: Instant) {
        self.budget = self.budget.saturating_sub(1);
        self.streak.get_or_insert((0, sent_at)).0 += 1;
    }

    pub fn open(&mut self) {
        self.budget = 0;
    }

    pub fn next_probe(&self) -> Instant {
        self.last_probe + self.probe_interval()
    }

    pub fn take_probe(&mut self, now: Instant) -> bool {
        let Some(unused) = now.checked_duration_since(self.next_probe()) else { return false };
        let saved = if self.queue == Queue::Hints { SAVED_NEW_ROW_PROBES } else { 0 };
        self.last_probe = now - unused.min(NEW_ROW_PROBE_INTERVAL * saved);
        true
    }

    pub fn return_probe(&mut self) {
        self.last_probe = self.last_probe.checked_sub(self.probe_interval()).unwrap_or(self.last_probe);
    }

    fn probe_interval(&self) -> Duration {
        match self.queue {
            Queue::Hints => NEW_ROW_PROBE_INTERVAL,
            // The gaps double from the first failure, because a limit on the rate has room again soon.
            Queue::Poller => self.streak.map_or(OLD_ROW_PROBE_INTERVAL, |(_, since)| {
                (self.last_probe - since).clamp(FIRST_OLD_ROW_PROBE_INTERVAL, OLD_ROW_PROBE_INTERVAL)
            }),
        }
    }
}
