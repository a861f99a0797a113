//! An adaptive limit on requests in flight. Quick replies raise it. Slow replies lower it, and so do timeouts and
//! refusals for overload, but only those that come with load: a receiver also gives them to single payloads.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use super::Queue;

const FIRST_LIMIT: f64 = 40.0;
const LIMIT_AFTER_AN_OUTAGE: f64 = 16.0;
/// A reply is slow if it takes twice the quickest one's time, and this much more.
const TOLERATED_QUEUEING: Duration = Duration::from_millis(200);
/// At full caution a success adds this much, so about one request in twenty finds the destination full.
const CAUTIOUS_GROWTH: f64 = 0.05;
/// After a failure at low load. One proves little: a request may have been overtaken on its way.
const CAUTION_KEPT: f64 = 0.9;
const PEAK_PERIOD: Duration = Duration::from_secs(5);

/// One request's place among those in flight.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    /// Requests are numbered as they start.
    pub number: u64,
    pub started_at: Instant,
    queue: Queue,
    /// How many were in flight with it, itself included.
    in_flight: usize,
    /// Whether over half of the limit was in use. If not, its reply says nothing of the limit.
    was_busy: bool,
}

pub struct ConcurrencyLimit {
    ceiling: usize,
    pub timeout: Duration,
    limit: f64,
    /// From 0, where the limit doubles with each round of replies, to 1, where each refusal takes a place away.
    caution: f64,
    /// Permits for each queue. They cover a row's claim as well as its request.
    held: [usize; 2],
    in_flight: BTreeMap<u64, Slot>,
    /// For each queue, requests that later ones have overtaken by far. They are slow by themselves, and do not count.
    stragglers: [usize; 2],
    started: u64,
    quickest: Option<Duration>,
    /// Of the slow replies since the last quick one, the one with the most in flight.
    busiest_slow: Option<(usize, Duration)>,
    last_success: Option<Instant>,
    peak: Peak,
}

impl ConcurrencyLimit {
    pub fn new(ceiling: usize, timeout: Duration) -> Self {
        Self {
            ceiling,
            timeout,
            limit: FIRST_LIMIT.min(ceiling as f64),
            caution: 0.0,
            held: [0; 2],
            in_flight: BTreeMap::new(),
            stragglers: [0; 2],
            started: 0,
            quickest: None,
            busiest_slow: None,
            last_success: None,
            peak: Peak::default(),
        }
    }

    pub fn current(&self) -> usize {
        self.limit as usize
    }

    /// Without the stragglers.
    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub fn has_stragglers(&self) -> bool {
        self.stragglers != [0; 2]
    }

    pub fn free(&self, queue: Queue) -> usize {
        let free = |limit: usize, all, own| limit.saturating_sub(all).min(share_of(limit).saturating_sub(own));
        let by_ceiling = free(self.ceiling, self.held.iter().sum(), self.held[queue as usize]);
        free(self.current(), self.in_use(), self.in_use_by(queue)).min(by_ceiling)
    }

    pub fn is_below_ceiling(&self) -> bool {
        self.held.iter().sum::<usize>() < self.ceiling
    }

    /// Whether the limit is used up by requests that get no reply.
    pub fn is_stalled(&self, now: Instant) -> bool {
        let Some((_, oldest)) = self.in_flight.first_key_value() else { return false };
        let last_sign = self.last_success.map_or(oldest.started_at, |success| success.max(oldest.started_at));
        self.in_use() >= share_of(self.current())
            && now - last_sign > self.quickest.unwrap_or_default() + TOLERATED_QUEUEING
    }

    pub fn hold(&mut self, queue: Queue, count: usize) {
        self.held[queue as usize] += count;
    }

    pub fn release(&mut self, queue: Queue, count: usize) {
        self.held[queue as usize] -= count;
    }

    pub fn start(&mut self, queue: Queue, now: Instant) -> Slot {
        self.started += 1;
        let slot = Slot {
            number: self.started,
            started_at: now,
            queue,
            in_flight: self.in_flight() + 1,
            was_busy: self.in_use() * 2 > self.current(),
        };
        self.in_flight.insert(slot.number, slot);
        slot
    }

    pub fn accepted(&mut self, slot: Slot, now: Instant) {
        self.last_success = Some(now);
        if !self.end(slot) {
            return;
        }
        let latency = now - slot.started_at;
        while let Some(oldest) = self.in_flight.first_entry()
            && slot.started_at - oldest.get().started_at > latency.max(TOLERATED_QUEUEING)
        {
            self.stragglers[oldest.remove().queue as usize] += 1;
        }
        let oldest = self.in_flight.first_key_value().map_or(slot.number, |(number, _)| slot.number.min(*number));
        self.peak.accepted(slot.number, oldest..=self.started, now);

        if self.is_queueing(slot, latency) {
            // In step with growth, or replies that are slow by chance would wear a cautious limit down.
            self.add(-0.5 * self.step());
        } else {
            self.grow(slot);
        }
    }

    pub fn grow(&mut self, slot: Slot) {
        if slot.was_busy {
            self.add(self.step());
        }
    }

    /// Returns whether the failure came with load, and so may be the relay's own doing.
    pub fn failed(&mut self, slot: Slot, may_be_overload: bool) -> bool {
        if !self.end(slot) || !may_be_overload {
            return false;
        }
        let peak = self.peak.get();
        let came_with_load = slot.in_flight > (peak / 2).max(1) && (slot.was_busy || slot.in_flight > peak);
        if came_with_load {
            self.caution = (self.caution + 0.5 / self.limit).min(1.0);
            // The destination did have room for those that are still in flight.
            self.add(if self.current() > self.in_flight() { -self.caution } else { 0.0 });
        } else {
            // If such failures come at any load, the earlier ones were no sign of it either.
            self.caution *= if slot.in_flight > 1 { CAUTION_KEPT } else { 0.0 };
        }
        came_with_load
    }

    /// What was learnt before an outage may no longer hold.
    pub fn restart(&mut self) {
        (self.limit, self.caution) = (LIMIT_AFTER_AN_OUTAGE.min(self.ceiling as f64), 0.0);
        self.peak = Peak::default();
    }

    /// Learns from an accepted request's latency. Returns whether it shows a queue at the destination.
    fn is_queueing(&mut self, slot: Slot, latency: Duration) -> bool {
        let quickest = *self.quickest.insert(self.quickest.map_or(latency, |quickest| quickest.min(latency)));
        // Well short of the timeout, because the limit overshoots by a round of replies.
        let slow = (quickest * 2 + TOLERATED_QUEUEING).min((self.timeout / 3).max(quickest.mul_f64(1.25)));
        let own = (slot.in_flight, latency);
        let (most_in_flight, latency_then) = self.busiest_slow.map_or(own, |busiest| busiest.max(own));
        // Half the load is no quicker, so the destination itself has become slower.
        let is_slower = slot.in_flight <= most_in_flight.div_ceil(2) && latency >= latency_then.mul_f64(0.8);
        if latency > slow && is_slower {
            self.quickest = Some(latency);
        }
        self.busiest_slow = (latency > slow && !is_slower).then_some((most_in_flight, latency_then));
        self.busiest_slow.is_some()
    }

    /// Returns false for a straggler.
    fn end(&mut self, slot: Slot) -> bool {
        let was_counted = self.in_flight.remove(&slot.number).is_some();
        self.stragglers[slot.queue as usize] -= usize::from(!was_counted);
        was_counted
    }

    fn step(&self) -> f64 {
        1.0 - (1.0 - CAUTIOUS_GROWTH) * self.caution
    }

    fn add(&mut self, change: f64) {
        self.limit = (self.limit + change).clamp(1.0, self.ceiling as f64);
    }

    fn in_use(&self) -> usize {
        self.in_use_by(Queue::Hints) + self.in_use_by(Queue::Poller)
    }

    fn in_use_by(&self, queue: Queue) -> usize {
        self.held[queue as usize].saturating_sub(self.stragglers[queue as usize])
    }
}

/// One queue leaves an eighth to the other, so that neither starves.
fn share_of(limit: usize) -> usize {
    limit - limit / 8
}

/// The most requests that the destination worked on at once and accepted, in this period and the one before.
///
/// It takes the requests that are in flight at one moment as a sample, and counts how many of those are accepted.
#[derive(Default)]
struct Peak {
    newest_in_sample: u64,
    accepted_in_sample: usize,
    current: usize,
    previous: usize,
    period_end: Option<Instant>,
}

impl Peak {
    /// `in_flight` spans the numbers of the requests in flight, this one included.
    fn accepted(&mut self, request: u64, in_flight: RangeInclusive<u64>, now: Instant) {
        if *in_flight.start() > self.newest_in_sample {
            (self.newest_in_sample, self.accepted_in_sample) = (*in_flight.end(), 0);
        }
        self.accepted_in_sample += usize::from(request <= self.newest_in_sample);
        if self.period_end.is_none_or(|end| now >= end) {
            self.previous = std::mem::take(&mut self.current);
            self.period_end = Some(now + PEAK_PERIOD);
        }
        self.current = self.current.max(self.accepted_in_sample);
    }

    fn get(&self) -> usize {
        self.current.max(self.previous)
    }
}
