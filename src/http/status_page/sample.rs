//! The metrics at one moment, and what happened between two such moments.

use std::{collections::BTreeMap, time::Instant};

use prometheus::proto::Metric;

use crate::{metrics::Metrics, row::Disposition};

pub struct Sample {
    pub at: Instant,
    pub ready: bool,
    pub database_up: bool,
    pub binlog_enabled: bool,
    pub binlog_connected: bool,
    pub lag_seconds: f64,
    pub pending_rows: f64,
    pub oldest_pending_seconds: f64,
    pub scheduled_rows: f64,
    pub slow_lane_rows: f64,
    pub held_rows: f64,
    pub paused_by_destination: BTreeMap<String, bool>,
    dispatches_by_outcome: BTreeMap<String, f64>,
    /// Only those above zero.
    failures: BTreeMap<FailureKind, f64>,
    /// Each bucket's upper bound in seconds, and the deliveries that took no longer.
    latency_buckets: Vec<(f64, u64)>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct FailureKind {
    pub cause: String,
    pub destination: String,
}

impl Sample {
    pub fn of(metrics: &Metrics) -> Self {
        let mut sample = Self {
            at: Instant::now(),
            ready: metrics.ready.get() == 1,
            database_up: metrics.database_up.get() == 1,
            binlog_enabled: metrics.binlog_enabled.get() == 1,
            binlog_connected: metrics.binlog_connected.get() == 1,
            lag_seconds: metrics.replication_lag().as_secs_f64(),
            pending_rows: metrics.pending_rows.get() as f64,
            oldest_pending_seconds: metrics.oldest_pending_age.get(),
            scheduled_rows: metrics.scheduled_rows.get() as f64,
            slow_lane_rows: metrics.slow_lane_rows.get() as f64,
            held_rows: metrics.held_rows.get() as f64,
            paused_by_destination: BTreeMap::new(),
            dispatches_by_outcome: BTreeMap::new(),
            failures: BTreeMap::new(),
            latency_buckets: Vec::new(),
        };
        for family in metrics.gather() {
            for series in family.get_metric() {
                sample.add_labelled(family.name(), series);
            }
        }
        sample
    }

    fn add_labelled(&mut self, name: &str, series: &Metric) {
        let label = |name| {
            let pair = series.get_label().iter().find(|pair| pair.name() == name);
            pair.map(|pair| pair.value().to_owned()).unwrap_or_default()
        };
        let count = series.get_counter().get_value();
        match name {
            "outbox_relay_destination_paused" => {
                self.paused_by_destination.insert(label("destination"), series.get_gauge().get_value() > 0.0);
            }
            "outbox_relay_dispatch_total" => *self.dispatches_by_outcome.entry(label("outcome")).or_default() += count,
            "outbox_relay_failures_total" if count > 0.0 => {
                self.failures.insert(FailureKind { cause: label("cause"), destination: label("destination") }, count);
            }
            "outbox_relay_delivery_latency_seconds" => {
                let buckets = series.get_histogram().get_bucket();
                self.latency_buckets.resize(buckets.len(), (0.0, 0));
                for (sum, bucket) in self.latency_buckets.iter_mut().zip(buckets) {
                    *sum = (bucket.upper_bound(), sum.1 + bucket.cumulative_count());
                }
            }
            _ => {}
        }
    }
}

#[derive(Clone, Copy)]
pub struct Period<'a> {
    pub start: &'a Sample,
    pub end: &'a Sample,
}

impl<'a> Period<'a> {
    pub fn dispatches(self, outcomes: &[Disposition]) -> f64 {
        let total = |sample: &Sample| -> f64 {
            outcomes.iter().filter_map(|outcome| sample.dispatches_by_outcome.get(outcome.label())).sum()
        };
        total(self.end) - total(self.start)
    }

    pub fn dispatches_a_second(self, outcomes: &[Disposition]) -> f64 {
        self.dispatches(outcomes) / (self.end.at - self.start.at).as_secs_f64()
    }

    pub fn failures_of(self, kind: &FailureKind) -> f64 {
        let total = |sample: &Sample| sample.failures.get(kind).copied().unwrap_or_default();
        total(self.end) - total(self.start)
    }

    pub fn failures(self) -> impl Iterator<Item = (&'a FailureKind, f64)> {
        self.end.failures.keys().map(move |kind| (kind, self.failures_of(kind))).filter(|(_, count)| *count > 0.0)
    }

    /// Interpolated within its bucket, as Prometheus does it. `None` if nothing was delivered.
    pub fn latency_seconds(self, quantile: f64) -> Option<f64> {
        let delivered_within = |index: usize| {
            let (bound, count) = self.end.latency_buckets[index];
            let earlier = self.start.latency_buckets.get(index).map_or(0, |bucket| bucket.1);
            (bound, count.saturating_sub(earlier) as f64)
        };
        let mut buckets = (0..self.end.latency_buckets.len()).map(delivered_within);
        let rank = quantile * buckets.clone().next_back()?.1;
        let (mut lower, mut quicker) = (0.0, 0.0);
        buckets.find_map(|(upper, count)| {
            let found =
                (count > 0.0 && count >= rank).then(|| lower + (upper - lower) * (rank - quicker) / (count - quicker));
            (lower, quicker) = (upper, count);
            found
        })
    }
}
