//! Every metric that the relay exports. Reading them never waits on MySQL.
//!
//! Each series exists from the start, at zero, so that `increase()` sees its first event.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus::{
    Gauge, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    TextEncoder,
    core::{Collector, Metric},
};

use crate::row::{Cause, Disposition, Status, Trigger};

pub const LATENCY_BUCKETS: [f64; 19] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 600.0, 3600.0,
    86400.0,
];

/// An idle stream is silent between heartbeats. Only a longer silence counts as lag.
const EXPECTED_SILENCE: Duration = Duration::from_secs(1);

pub struct Metrics {
    registry: Registry,
    pub ready: IntGauge,
    pub database_up: IntGauge,
    pub binlog_enabled: IntGauge,
    pub binlog_connected: IntGauge,
    pub binlog_missed_rows: IntCounter,
    pub vanished_rows: IntCounter,
    pub pending_rows: IntGauge,
    pub oldest_pending_age: Gauge,
    pub overdue: Gauge,
    pub scheduled_rows: IntGauge,
    pub slow_lane_rows: IntGauge,
    pub held_rows: IntGauge,
    pub retried_rows: IntCounterVec,
    pub stale_results: IntCounter,
    pub tokens_cleared: IntCounter,
    pub purged_rows: IntCounterVec,
    pub purge_incomplete: IntGauge,
    pub reload_failed: IntGauge,
    pub acks: IntCounterVec,
    pub ack_latency: Histogram,
    replication_lag: Gauge,
    last_heard: Mutex<Heard>,
    dispatches: IntCounterVec,
    failures: IntCounterVec,
    delivery_latency: HistogramVec,
    request_duration: HistogramVec,
    in_flight: IntGaugeVec,
    concurrency_limit: IntGaugeVec,
    paused: IntGaugeVec,
    paused_by_config: IntGaugeVec,
}

struct Heard {
    at: Instant,
    lag: Duration,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("outbox_relay".into()), None)?;
        let add = Registrar(&registry);
        add.gauges("build_info", "The running version.", &["version"])?
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        add.gauge("start_time_seconds", "When the process started, as Unix time.")?.set(chrono::Utc::now().timestamp());
        let ended = Status::ENDED.map(Status::label);
        Ok(Self {
            ready: add.gauge("ready", "1 while /readyz answers 200.")?,
            database_up: add.gauge("database_up", "1 while MySQL answers and is writable.")?,
            binlog_enabled: add.gauge("binlog_enabled", "1 if the configuration asks for the binlog.")?,
            binlog_connected: add.gauge("binlog_connected", "1 while the binlog stream is open.")?,
            binlog_missed_rows: add.counter(
                "binlog_missed_rows_total",
                "New rows that the poller claimed while the open binlog stream brought none.",
            )?,
            vanished_rows: add.counter(
                "vanished_rows_total",
                "Rows that were deleted in the transaction that inserted them, and so never sent.",
            )?,
            pending_rows: add.gauge("pending_rows", "PENDING rows, without those scheduled for later.")?,
            oldest_pending_age: add
                .add(Gauge::new("oldest_pending_age_seconds", "Age of the oldest of those rows."))?,
            overdue: add
                .add(Gauge::new("overdue_seconds", "How long the row that came due first has waited for a claim."))?,
            scheduled_rows: add.gauge("scheduled_rows", "PENDING rows whose time to deliver has not come.")?,
            slow_lane_rows: add.gauge("slow_lane_rows", "PENDING rows that wait in the slow retry lane.")?,
            held_rows: add.gauge("held_rows", "PENDING rows held because their time zone looks wrong.")?,
            retried_rows: add.counters_of(
                "retried_rows_total",
                "Rows that failed their first try, by how they ended.",
                "outcome",
                &ended,
            )?,
            stale_results: add.counter(
                "stale_results_total",
                "Results dropped because the row was claimed again, changed or deleted meanwhile.",
            )?,
            tokens_cleared: add.counter("tokens_cleared_total", "Dead tokens cleared.")?,
            purged_rows: add.counters_of("purged_rows_total", "Rows deleted by retention.", "status", &ended)?,
            purge_incomplete: add
                .gauge("purge_incomplete", "1 if the last purge failed or left rows past retention.")?,
            reload_failed: add.gauge("reload_failed", "1 if the last reload was refused.")?,
            acks: add.counters_of(
                "acks_total",
                "Receipts that devices sent back.",
                "result",
                &["confirmed", "repeated", "invalid", "refused"],
            )?,
            ack_latency: add
                .add(Histogram::with_opts(latency("ack_latency_seconds", "From the send to the device's receipt.")))?,
            replication_lag: add
                .add(Gauge::new("replication_lag_seconds", "How far the binlog stream is behind the last commit."))?,
            last_heard: Mutex::new(Heard { at: Instant::now(), lag: Duration::ZERO }),
            dispatches: add.counters(
                "dispatch_total",
                "Rows dispatched, by what became of them.",
                &["trigger", "destination", "outcome"],
            )?,
            failures: add.counters(
                "failures_total",
                "Dispatches and credential checks that failed.",
                &["destination", "cause"],
            )?,
            delivery_latency: add.histograms("delivery_latency_seconds", "From a row's commit to its acceptance.")?,
            request_duration: add.histograms("request_duration_seconds", "Time of one request.")?,
            in_flight: add.gauges("in_flight_requests", "Requests that await a reply.", &["destination"])?,
            concurrency_limit: add.gauges(
                "concurrency_limit",
                "How many requests may be in flight now.",
                &["destination"],
            )?,
            paused: add.gauges("destination_paused", "1 while the destination is taken for down.", &["destination"])?,
            paused_by_config: add.gauges(
                "destination_paused_by_config",
                "1 while dispatch.paused names the destination.",
                &["destination"],
            )?,
            registry,
        })
    }

    pub fn destination(&self, name: &str) -> Arc<DestinationMetrics> {
        Arc::new(DestinationMetrics {
            dispatches: Trigger::ALL.map(|trigger| {
                Disposition::ALL
                    .map(|outcome| self.dispatches.with_label_values(&[trigger.label(), name, outcome.label()]))
            }),
            failures: Cause::ALL.iter().map(|cause| self.failures.with_label_values(&[name, cause.code()])).collect(),
            delivery_latency: self.delivery_latency.with_label_values(&[name]),
            request_duration: self.request_duration.with_label_values(&[name]),
            in_flight: self.in_flight.with_label_values(&[name]),
            concurrency_limit: self.concurrency_limit.with_label_values(&[name]),
            paused: self.paused.with_label_values(&[name]),
            paused_by_config: self.paused_by_config.with_label_values(&[name]),
            latency_range: Mutex::default(),
        })
    }

    /// For one that a reload has removed. Its counters stay, so that no alert takes them for reset.
    pub fn remove_destination(&self, name: &str) {
        for gauges in [&self.paused, &self.paused_by_config, &self.concurrency_limit] {
            let _ = gauges.remove_label_values(&[name]);
        }
    }

    /// Records that the binlog stream delivered something that was committed `lag` ago.
    pub fn heard_from_binlog(&self, lag: Duration) {
        *self.last_heard.lock() = Heard { at: Instant::now(), lag };
    }

    pub fn replication_lag(&self) -> Duration {
        if self.binlog_enabled.get() == 0 {
            return Duration::ZERO;
        }
        let heard = self.last_heard.lock();
        heard.lag + heard.at.elapsed().saturating_sub(EXPECTED_SILENCE)
    }

    pub fn render(&self) -> prometheus::Result<String> {
        self.replication_lag.set(self.replication_lag().as_secs_f64());
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

/// The quickest and the slowest of some deliveries, in seconds.
#[derive(Clone, Copy)]
pub struct LatencyRange {
    pub quickest: f64,
    pub slowest: f64,
}

impl LatencyRange {
    pub fn join(self, other: Self) -> Self {
        Self { quickest: self.quickest.min(other.quickest), slowest: self.slowest.max(other.slowest) }
    }
}

/// One destination's series, looked up once so that a dispatch pays for no label hashing.
pub struct DestinationMetrics {
    dispatches: [[IntCounter; Disposition::ALL.len()]; Trigger::ALL.len()],
    failures: Vec<IntCounter>,
    delivery_latency: Histogram,
    /// Since it was last taken. A histogram's bucket may reach far beyond what was seen.
    pub latency_range: Mutex<Option<LatencyRange>>,
    pub request_duration: Histogram,
    pub in_flight: IntGauge,
    pub concurrency_limit: IntGauge,
    pub paused: IntGauge,
    pub paused_by_config: IntGauge,
}

impl DestinationMetrics {
    pub fn dispatches(&self, trigger: Trigger, outcome: Disposition) -> &IntCounter {
        &self.dispatches[trigger as usize][outcome as usize]
    }

    pub fn observe_delivery(&self, latency: Duration) {
        let (seconds, mut range) = (latency.as_secs_f64(), self.latency_range.lock());
        self.delivery_latency.observe(seconds);
        let this = LatencyRange { quickest: seconds, slowest: seconds };
        *range = Some(range.map_or(this, |earlier| earlier.join(this)));
    }

    /// For each of [`LATENCY_BUCKETS`] and then for no bound, how many deliveries took no longer.
    pub fn deliveries_by_latency(&self) -> Vec<u64> {
        let metric = self.delivery_latency.metric();
        let histogram = metric.get_histogram();
        let bounded = histogram.get_bucket().iter().map(|bucket| bucket.cumulative_count());
        bounded.chain([histogram.get_sample_count()]).collect()
    }

    pub fn failures(&self, cause: Cause) -> &IntCounter {
        &self.failures[cause as usize]
    }
}

fn latency(name: &str, help: &str) -> HistogramOpts {
    HistogramOpts::new(name, help).buckets(LATENCY_BUCKETS.to_vec())
}

struct Registrar<'a>(&'a Registry);

impl Registrar<'_> {
    fn add<M: Collector + Clone + 'static>(&self, metric: prometheus::Result<M>) -> prometheus::Result<M> {
        let metric = metric?;
        self.0.register(Box::new(metric.clone()))?;
        Ok(metric)
    }

    fn gauge(&self, name: &str, help: &str) -> prometheus::Result<IntGauge> {
        self.add(IntGauge::new(name, help))
    }

    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> prometheus::Result<IntGaugeVec> {
        self.add(IntGaugeVec::new(Opts::new(name, help), labels))
    }

    fn counter(&self, name: &str, help: &str) -> prometheus::Result<IntCounter> {
        self.add(IntCounter::new(name, help))
    }

    fn counters(&self, name: &str, help: &str, labels: &[&str]) -> prometheus::Result<IntCounterVec> {
        self.add(IntCounterVec::new(Opts::new(name, help), labels))
    }

    fn counters_of(&self, name: &str, help: &str, label: &str, values: &[&str]) -> prometheus::Result<IntCounterVec> {
        let counters = self.counters(name, help, &[label])?;
        for value in values {
            counters.with_label_values(&[value]);
        }
        Ok(counters)
    }

    fn histograms(&self, name: &str, help: &str) -> prometheus::Result<HistogramVec> {
        self.add(HistogramVec::new(latency(name, help), &["destination"]))
    }
}
