//! What the relay knows of its own state, and the one judgement of it. Nothing here waits on MySQL.

mod advice;
mod alert;
mod judge;
mod sample;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use chrono::Utc;
use parking_lot::Mutex;
use tokio::time::MissedTickBehavior;

pub use self::{
    alert::Level,
    judge::{HealthReport, judge},
    sample::{Period, Sample},
};
use crate::{
    config::Config,
    intake::Router,
    metrics::Metrics,
    row::{Failure, Time},
    store::{self, Backlog},
};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// The two windows of the alerts. The page plots the short one.
pub const SHORT_WINDOW: Duration = Duration::from_mins(10);
const LONG_WINDOW: Duration = Duration::from_hours(2);
/// Between the samples that are kept for the long window only.
const SPARSE_INTERVAL: Duration = Duration::from_mins(1);

pub struct Health {
    pub metrics: Arc<Metrics>,
    state: Mutex<State>,
    router: Mutex<Option<Arc<Router>>>,
    /// Oldest first.
    samples: Mutex<Vec<Arc<Sample>>>,
}

/// How things stand now.
#[derive(Clone, Default)]
pub struct State {
    pub table: String,
    pub started_at: Time,
    pub reloaded_at: Option<Time>,
    pub phase: Phase,
    /// `None` before the first try.
    pub database: Option<store::Result<()>>,
    /// What MySQL refuses to run, and its error.
    pub refusal: Option<(&'static str, store::Error)>,
    /// With the time of its count.
    pub backlog: Option<(Backlog, Instant)>,
    /// Between the last two counts. It falls while a backlog is being worked off.
    pub is_overdue_growing: bool,
    pub binlog: Binlog,
    pub destinations: Vec<DestinationState>,
    pub reload_error: Option<String>,
    pub is_purge_incomplete: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Phase {
    #[default]
    Starting,
    Running,
    Stopping,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Binlog {
    #[default]
    Off,
    Disconnected,
    Connected,
}

#[derive(Clone, Default)]
pub struct DestinationState {
    pub name: String,
    pub is_paused: bool,
    pub outage: Option<Failure>,
}

/// The state, and the samples that led up to it.
pub struct Snapshot {
    pub state: State,
    /// The last is of this moment.
    samples: Vec<Arc<Sample>>,
}

impl State {
    pub fn is_database_up(&self) -> bool {
        matches!(self.database, Some(Ok(())))
    }

    /// Why the relay cannot deliver, if it cannot. A destination's fault is no reason: another relay would meet it too.
    pub fn readiness(&self) -> Result<(), String> {
        match (&self.database, &self.refusal) {
            (Some(Err(error)), _) => Err(error.to_string()),
            _ if self.phase != Phase::Running => Err("starting or stopping".to_owned()),
            (_, Some((statement, error))) => Err(format!("{statement} does not run: {error}")),
            _ => Ok(()),
        }
    }
}

impl Snapshot {
    pub fn last(&self, span: Duration) -> Period<'_> {
        Period::all(&self.samples).last(span)
    }
}

impl Health {
    pub fn new(metrics: Metrics, config: &Config) -> Arc<Self> {
        metrics.binlog_enabled.set(config.binlog.enabled.into());
        let state = State { table: config.outbox.table.clone(), started_at: Utc::now(), ..State::default() };
        let samples = Mutex::new(vec![Arc::new(Sample::empty(Instant::now()))]);
        Arc::new(Self { metrics: metrics.into(), state: state.into(), router: None.into(), samples })
    }

    /// From now on, the health is that of these dispatchers. Their store has just been opened.
    pub fn watch(&self, router: Arc<Router>) {
        self.state.lock().table = router.context.store.table_name();
        *self.router.lock() = Some(router);
        self.set_database(Ok(()));
    }

    pub fn set_started(&self) {
        if self.state.lock().phase == Phase::Starting {
            self.update(|state| state.phase = Phase::Running);
            tracing::info!(version = env!("CARGO_PKG_VERSION"), relay = %*crate::identity::RELAY_NAME, "ready");
        }
    }

    pub fn set_stopping(&self) {
        self.update(|state| state.phase = Phase::Stopping);
    }

    pub fn set_database(&self, result: store::Result<()>) {
        self.metrics.database_up.set(result.is_ok().into());
        self.update(|state| state.database = Some(result));
    }

    pub fn set_backlog(&self, backlog: Backlog) {
        let metrics = &self.metrics;
        metrics.pending_rows.set(backlog.pending as i64);
        metrics.oldest_pending_age.set(backlog.oldest_age.as_secs_f64());
        metrics.overdue.set(backlog.overdue.as_secs_f64());
        metrics.scheduled_rows.set(backlog.scheduled as i64);
        metrics.slow_lane_rows.set(backlog.slow_lane as i64);
        metrics.held_rows.set(backlog.held as i64);
        let mut state = self.state.lock();
        let earlier = state.backlog.replace((backlog, Instant::now()));
        state.is_overdue_growing = earlier.is_some_and(|(it, _)| !it.overdue.is_zero() && it.overdue < backlog.overdue);
    }

    pub fn set_reload_error(&self, error: Option<String>) {
        self.metrics.reload_failed.set(error.is_some().into());
        let mut state = self.state.lock();
        state.reloaded_at = error.is_none().then(Utc::now).or(state.reloaded_at);
        state.reload_error = error;
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.metrics.ready.set(self.state().readiness().is_ok().into());
    }

    pub fn state(&self) -> State {
        let (mut state, metrics) = (self.state.lock().clone(), &self.metrics);
        state.binlog = match (metrics.binlog_enabled.get(), metrics.binlog_connected.get()) {
            (0, _) => Binlog::Off,
            (_, 0) => Binlog::Disconnected,
            _ => Binlog::Connected,
        };
        state.is_purge_incomplete = metrics.purge_incomplete.get() == 1;
        if let Some(router) = &*self.router.lock() {
            let refusals = &router.context.refusals;
            let statements =
                [("message.load", &refusals.load), ("the poll", &refusals.poll), ("a claim's write", &refusals.write)];
            state.refusal = statements.into_iter().find_map(|(name, refusal)| Some((name, refusal.get()?)));
            state.destinations.extend(router.dispatchers.iter().map(|dispatcher| DestinationState {
                name: dispatcher.name.clone(),
                is_paused: dispatcher.is_paused,
                outage: dispatcher.limiter.outage(),
            }));
        }
        state
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut samples = self.samples.lock().clone();
        samples.push(self.sample().into());
        Snapshot { state: self.state(), samples }
    }

    fn sample(&self) -> Sample {
        let router = self.router.lock().clone();
        let state = self.state.lock();
        let pending = state.backlog.filter(|_| state.is_database_up()).map(|(backlog, _)| backlog.pending);
        Sample::of(&self.metrics, router.as_ref().map_or(&[], |router| &router.dispatchers), pending)
    }

    /// Runs until it is dropped.
    pub async fn keep_samples(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(SAMPLE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.reset();
        loop {
            ticks.tick().await;
            let mut samples = self.samples.lock();
            samples.push(self.sample().into());
            for dispatcher in self.router.lock().iter().flat_map(|router| &router.dispatchers) {
                dispatcher.metrics.latency_range.lock().take();
            }
            samples.retain(|sample| sample.at.elapsed() < LONG_WINDOW);
            samples.dedup_by(|later, kept| later.at.elapsed() > SHORT_WINDOW && later.at - kept.at < SPARSE_INTERVAL);
        }
    }
}
