//! Decides how much may be sent to one destination: room for requests in flight, and pauses.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Alarm;
use crate::{
    metrics::DestinationMetrics,
    row::{Failure, Fault, Outcome},
};

/// This many recipients failing, with no success between them or within `QUIET`, pause the destination.
const FAILING_RECIPIENTS: usize = 5;
pub const QUIET: Duration = Duration::from_secs(1);
/// A transient failure waits at least this long for others, so that an outage's first rows spend no retry.
const GATHER: Duration = Duration::from_millis(100);
const FIRST_PROBE_DELAY: Duration = Duration::from_secs(1);
const LONGEST_PROBE_DELAY: Duration = Duration::from_secs(30);
/// Delivery resumes with this many requests, and each answer allows one more.
const RESUME_WINDOW: usize = 8;

/// Who asks for room. Neither can take all of it, so neither starves the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Hints,
    Poller,
}

pub struct Gate {
    name: String,
    pub max_in_flight: usize,
    state: Mutex<State>,
    room_changed: Notify,
    verdict_changed: Notify,
    alarm: Arc<Alarm>,
    metrics: Arc<DestinationMetrics>,
}

struct State {
    held: [usize; 2],
    window: usize,
    /// Goes up with each pause and each resumption. A request speaks only of the period in which it started.
    period: u64,
    pause: Option<Pause>,
    failing: Vec<String>,
    last_answer: Option<Instant>,
}

struct Pause {
    next_probe: Instant,
    delay: Duration,
    probe_reserved: bool,
}

/// The right to have some requests in flight. Dropping it gives that back.
pub struct Room {
    gate: Arc<Gate>,
    pub lane: Lane,
    size: usize,
    is_probe: bool,
}

/// When a request began.
#[derive(Clone, Copy)]
pub struct Started {
    period: u64,
    pub at: Instant,
}

impl Gate {
    pub fn new(name: &str, max_in_flight: usize, alarm: Arc<Alarm>, metrics: Arc<DestinationMetrics>) -> Arc<Self> {
        let state = State {
            held: [0; 2],
            window: max_in_flight,
            period: 0,
            pause: None,
            failing: Vec::new(),
            last_answer: None,
        };
        let (room_changed, verdict_changed) = Default::default();
        Arc::new(Self {
            name: name.to_owned(),
            max_in_flight,
            state: Mutex::new(state),
            room_changed,
            verdict_changed,
            alarm,
            metrics,
        })
    }

    /// Waits for room for at least one request, and takes up to `wanted`. In a pause the poller gets none
    /// rather than wait, because it still has rows to expire.
    pub async fn room(self: &Arc<Self>, lane: Lane, wanted: usize) -> Room {
        loop {
            let changed = self.room_changed.notified();
            let next_probe = {
                let state = &mut *self.state.lock();
                let (size, is_probe) = match &mut state.pause {
                    Some(pause) if !pause.probe_reserved && pause.next_probe <= Instant::now() => {
                        pause.probe_reserved = true;
                        (1, true)
                    }
                    Some(_) => (0, false),
                    None => {
                        let free = state.window.saturating_sub(state.held.iter().sum());
                        let share = (state.window - state.window / 8).saturating_sub(state.held[lane as usize]);
                        (wanted.min(free).min(share), false)
                    }
                };
                if size > 0 || (state.pause.is_some() && lane == Lane::Poller) {
                    state.held[lane as usize] += size;
                    return Room { gate: self.clone(), lane, size, is_probe };
                }
                state.pause.as_ref().filter(|pause| !pause.probe_reserved).map(|pause| pause.next_probe)
            };
            match next_probe {
                Some(instant) => drop(tokio::time::timeout_at(instant.into(), changed).await),
                None => changed.await,
            }
        }
    }

    /// `None` unless paused.
    pub fn next_probe(&self) -> Option<Instant> {
        self.state.lock().pause.as_ref().map(|pause| pause.next_probe)
    }

    pub fn answered_within(&self, span: Duration) -> bool {
        self.state.lock().last_answer.is_some_and(|at| at.elapsed() < span)
    }

    /// Begins a request that takes no room, such as a check of the credentials.
    pub fn start(&self) -> Started {
        Started { period: self.state.lock().period, at: Instant::now() }
    }

    /// Learns from a request's outcome, and returns it with the blame settled: a failure that turns out to be
    /// part of an outage is the destination's.
    pub async fn record(&self, started: Started, recipient: &str, outcome: Outcome) -> Outcome {
        match outcome.as_ref().map_err(|failure| (failure.fault, failure)) {
            Ok(()) | Err((Fault::Permanent | Fault::DeadToken | Fault::Recipient, _)) => self.answered(started),
            Err((Fault::Destination, failure)) => self.pause(&mut self.state.lock(), started, failure),
            Err((Fault::Transient | Fault::Unproven, failure)) => {
                // Boxed, so that every attempt does not carry this step's timer.
                if Box::pin(self.is_outage(started, recipient, failure)).await {
                    return outcome.map_err(|failure| failure.blame(Fault::Destination));
                }
            }
            Err((Fault::Configuration | Fault::Nobody, _)) => {}
        }
        outcome
    }

    fn answered(&self, started: Started) {
        let mut state = self.state.lock();
        state.last_answer = Some(Instant::now());
        state.window = (state.window + 1).min(self.max_in_flight);
        if !state.failing.is_empty() {
            state.failing.clear();
            self.verdict_changed.notify_waiters();
        }
        if started.period == state.period && state.pause.take().is_some() {
            state.period += 1;
            state.window = (state.held.iter().sum::<usize>() + RESUME_WINDOW).min(self.max_in_flight);
            self.metrics.paused.set(0);
            self.room_changed.notify_waiters();
            self.alarm.sweep();
            tracing::info!(destination = self.name, "delivery resumes");
        }
    }

    fn pause(&self, state: &mut State, started: Started, failure: &Failure) {
        let (now, asked_wait) = (Instant::now(), failure.retry_after.unwrap_or_default());
        match &mut state.pause {
            Some(pause) => pause.next_probe = pause.next_probe.max(now + asked_wait),
            None if started.period == state.period => {
                let next_probe = now + FIRST_PROBE_DELAY.max(asked_wait);
                state.pause = Some(Pause { next_probe, delay: FIRST_PROBE_DELAY, probe_reserved: false });
                state.period += 1;
                self.metrics.paused.set(1);
                self.room_changed.notify_waiters();
                self.verdict_changed.notify_waiters();
                self.alarm.wake_at(next_probe);
                tracing::error!(destination = self.name, cause = %failure.cause, detail = ?failure.detail, "delivery is paused");
            }
            None => {}
        }
    }

    /// Waits, for a second at most, until a success or a pause tells.
    async fn is_outage(&self, started: Started, recipient: &str, failure: &Failure) -> bool {
        let failed_at = Instant::now();
        loop {
            let changed = self.verdict_changed.notified();
            let deadline = {
                let (mut state, now) = (self.state.lock(), Instant::now());
                if state.pause.is_some() || started.period != state.period {
                    return true;
                }
                if state.last_answer.is_some_and(|at| at > failed_at) {
                    return false;
                }
                if state.failing.len() < FAILING_RECIPIENTS && !state.failing.iter().any(|other| other == recipient) {
                    state.failing.push(recipient.to_owned());
                }
                let quiet_from = state.last_answer.map_or(failed_at, |at| at + QUIET);
                if state.failing.len() == FAILING_RECIPIENTS && now >= quiet_from {
                    // One recipient's Retry-After says nothing of the others.
                    self.pause(&mut state, started, &failure.clone().retry_after(None));
                    return true;
                }
                let deadline = quiet_from.max(failed_at + GATHER);
                if now >= deadline {
                    return false;
                }
                deadline
            };
            let _ = tokio::time::timeout_at(deadline.into(), changed).await;
        }
    }
}

impl Room {
    pub fn size(&self) -> usize {
        self.size
    }

    /// Splits off the room for one request.
    pub fn take_one(&mut self) -> Self {
        let size = self.size.min(1);
        self.size -= size;
        Self { gate: self.gate.clone(), lane: self.lane, size, is_probe: std::mem::take(&mut self.is_probe) }
    }

    /// Begins a request. `None` if the destination was paused after this room was given.
    pub fn start(&mut self) -> Option<Started> {
        let (mut state, at) = (self.gate.state.lock(), Instant::now());
        if let Some(pause) = &mut state.pause {
            if !std::mem::take(&mut self.is_probe) {
                return None;
            }
            pause.delay = (pause.delay * 2).min(LONGEST_PROBE_DELAY);
            pause.next_probe = at + pause.delay;
            pause.probe_reserved = false;
            self.gate.room_changed.notify_waiters();
        }
        Some(Started { period: state.period, at })
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        if self.size == 0 {
            return;
        }
        let mut state = self.gate.state.lock();
        state.held[self.lane as usize] -= self.size;
        if let Some(pause) = state.pause.as_mut().filter(|_| self.is_probe) {
            pause.probe_reserved = false;
        }
        self.gate.room_changed.notify_waiters();
    }
}
