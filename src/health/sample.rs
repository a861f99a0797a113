//! The counters at one moment, and what happened between such moments.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    dispatch::Dispatcher,
    metrics::{LATENCY_BUCKETS, LatencyRange, Metrics},
    row::{Cause, Disposition, Trigger},
};

pub struct Sample {
    pub at: Instant,
    pub lag: Duration,
    /// `None` while it is not known.
    pub pending_rows: Option<u64>,
    pub(super) vanished_rows: u64,
    pub(super) binlog_missed_rows: u64,
    pub(super) destinations: BTreeMap<String, Counts>,
    /// Since the sample before.
    pub(super) latency_range: Option<LatencyRange>,
}

/// One destination's, since the start.
#[derive(Clone)]
pub(super) struct Counts {
    pub dispatches: [u64; Disposition::ALL.len()],
    pub failures: [u64; Cause::ALL.len()],
    pub deliveries_by_latency: Vec<u64>,
}

impl Sample {
    pub(super) fn empty(at: Instant) -> Self {
        Self {
            at,
            lag: Duration::ZERO,
            pending_rows: None,
            vanished_rows: 0,
            binlog_missed_rows: 0,
            destinations: BTreeMap::new(),
            latency_range: None,
        }
    }

    pub(super) fn of(metrics: &Metrics, dispatchers: &[Arc<Dispatcher>], pending_rows: Option<u64>) -> Self {
        let counts = |dispatcher: &Arc<Dispatcher>| {
            let metrics = &dispatcher.metrics;
            let by_any_trigger = |outcome| Trigger::ALL.iter().map(|it| metrics.dispatches(*it, outcome).get()).sum();
            let counts = Counts {
                dispatches: Disposition::ALL.map(by_any_trigger),
                failures: std::array::from_fn(|place| metrics.failures(Cause::ALL[place]).get()),
                deliveries_by_latency: metrics.deliveries_by_latency(),
            };
            (dispatcher.name.clone(), counts)
        };
        let latency_ranges = dispatchers.iter().filter_map(|dispatcher| *dispatcher.metrics.latency_range.lock());
        Self {
            at: Instant::now(),
            lag: metrics.replication_lag(),
            pending_rows,
            vanished_rows: metrics.vanished_rows.get(),
            binlog_missed_rows: metrics.binlog_missed_rows.get(),
            destinations: dispatchers.iter().map(counts).collect(),
            latency_range: latency_ranges.reduce(LatencyRange::join),
        }
    }
}

/// From the first of some samples to the last.
#[derive(Clone, Copy)]
pub struct Period<'a> {
    /// Never empty.
    samples: &'a [Arc<Sample>],
    /// `None` counts them all.
    destination: Option<&'a str>,
}

impl<'a> Period<'a> {
    pub(super) fn all(samples: &'a [Arc<Sample>]) -> Self {
        Self { samples, destination: None }
    }

    pub fn of(self, destination: &'a str) -> Self {
        Self { destination: Some(destination), ..self }
    }

    pub fn last(self, span: Duration) -> Self {
        let start = self.samples.partition_point(|sample| self.end().at - sample.at > span);
        Self { samples: &self.samples[start..], ..self }
    }

    /// The shortest end of the period that is `enough`, or else all of it.
    pub fn shortest_end(self, enough: impl Fn(Self) -> bool) -> Self {
        let mut ends = (0..self.samples.len()).rev().map(|start| Self { samples: &self.samples[start..], ..self });
        ends.find(|end| enough(*end)).unwrap_or(self)
    }

    /// For each sample but the first, the part that ends with it and reaches back so many samples.
    pub fn steps(self, reach: usize) -> impl Iterator<Item = Self> {
        (1..self.samples.len()).map(move |end| Self { samples: &self.samples[end.saturating_sub(reach)..=end], ..self })
    }

    pub fn end(self) -> &'a Sample {
        &self.samples[self.samples.len() - 1]
    }

    pub fn length(self) -> Duration {
        self.end().at - self.samples[0].at
    }

    pub fn dispatches(self, outcomes: &[Disposition]) -> u64 {
        self.increase(|counts| outcomes.iter().map(|outcome| counts.dispatches[*outcome as usize]).sum())
    }

    pub fn dispatches_a_second(self, outcomes: &[Disposition]) -> f64 {
        self.dispatches(outcomes) as f64 / self.length().as_secs_f64()
    }

    pub fn failures(self, causes: &[Cause]) -> u64 {
        self.increase(|counts| causes.iter().map(|cause| counts.failures[*cause as usize]).sum())
    }

    /// Of these causes, the one that occurred most, if any did.
    pub fn commonest(self, causes: impl IntoIterator<Item = Cause>) -> Option<Cause> {
        let counted = causes.into_iter().map(|cause| (cause, self.failures(&[cause])));
        counted.filter(|(_, count)| *count > 0).max_by_key(|(_, count)| *count).map(|(cause, _)| cause)
    }

    pub fn vanished_rows(self) -> u64 {
        self.end().vanished_rows - self.samples[0].vanished_rows
    }

    pub fn binlog_missed_rows(self) -> u64 {
        self.end().binlog_missed_rows - self.samples[0].binlog_missed_rows
    }

    /// Interpolated within its bucket, but never outside what was seen. `None` if nothing was delivered.
    pub fn latency_seconds(self, quantile: f64) -> Option<f64> {
        let seen = self.samples[1..].iter().filter_map(|sample| sample.latency_range).reduce(LatencyRange::join)?;
        let within = |bucket: usize| self.increase(|counts| counts.deliveries_by_latency[bucket]) as f64;
        let rank = quantile * within(LATENCY_BUCKETS.len());
        let (mut lower, mut quicker) = (seen.quickest, 0.0);
        LATENCY_BUCKETS.into_iter().chain([f64::INFINITY]).enumerate().find_map(|(bucket, upper)| {
            let (upper, count) = (upper.clamp(seen.quickest, seen.slowest), within(bucket));
            let found =
                (count > 0.0 && count >= rank).then(|| lower + (upper - lower) * (rank - quicker) / (count - quicker));
            (lower, quicker) = (upper, count);
            found
        })
    }

    fn increase(self, count: impl Fn(&Counts) -> u64) -> u64 {
        let at_start = |name| self.samples[0].destinations.get(name).map_or(0, &count);
        let wanted = self.end().destinations.iter().filter(|(name, _)| self.destination.is_none_or(|it| it == *name));
        wanted.map(|(name, counts)| count(counts).saturating_sub(at_start(name))).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quantiles(latencies: &[Duration]) -> [f64; 2] {
        let metrics = Metrics::new().unwrap().destination("a");
        latencies.iter().for_each(|latency| metrics.observe_delivery(*latency));
        let counts =
            Counts { dispatches: [0; _], failures: [0; _], deliveries_by_latency: metrics.deliveries_by_latency() };
        let (now, latency_range) = (Instant::now(), *metrics.latency_range.lock());
        let end = Sample { destinations: [("a".into(), counts)].into(), latency_range, ..Sample::empty(now) };
        let samples = [Sample::empty(now).into(), end.into()];
        [0.5, 0.99].map(|quantile| Period::all(&samples).latency_seconds(quantile).unwrap())
    }

    #[test]
    fn no_percentile_lies_outside_the_latencies_that_were_seen() {
        for seconds in [93, 200_000] {
            assert_eq!(quantiles(&[Duration::from_secs(seconds)]), [seconds as f64; 2]);
        }
        let [median, p99] = quantiles(&[6, 7, 8, 9, 93_000].map(Duration::from_millis));
        assert!((0.006..0.01).contains(&median) && (60.0..=93.0).contains(&p99), "{median} {p99}");
    }
}
