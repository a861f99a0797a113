//! Wakes a destination's poller before its interval is over.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// A row that the binlog has announced may become visible this much later.
const VISIBILITY_LAG: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PollTrigger {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    wake_at: Option<Instant>,
    triggered_at: Option<Instant>,
    sweep_now: bool,
    sweep_again_at: Option<Instant>,
}

impl PollTrigger {
    pub fn wake_at(&self, instant: Instant) {
        let mut state = self.state.lock();
        if state.wake_at.is_none_or(|earlier| instant < earlier) {
            state.wake_at = Some(instant);
            self.changed.notify_one();
        }
    }

    /// Rows may have been committed whose ids are unknown: poll now, and a few more times until they are visible.
    pub fn poll_soon(&self) {
        let now = Instant::now();
        self.state.lock().triggered_at = Some(now);
        self.wake_at(now);
    }

    /// Any number of new rows may have been missed: look at all that could have a head start.
    pub fn request_sweep(&self) {
        let mut state = self.state.lock();
        state.sweep_now = true;
        state.sweep_again_at = Some(Instant::now() + VISIBILITY_LAG);
        drop(state);
        self.poll_soon();
    }

    pub fn is_due(&self) -> bool {
        self.state.lock().wake_at.is_some_and(|instant| instant <= Instant::now())
    }

    /// Called as a poll begins. Returns whether it has to sweep.
    pub fn reset(&self) -> bool {
        let now = Instant::now();
        let mut state = self.state.lock();
        let sweep =
            std::mem::take(&mut state.sweep_now) | state.sweep_again_at.take_if(|instant| *instant <= now).is_some();
        // After a ring, the time to the next poll doubles with each.
        let echo = state
            .triggered_at
            .map(|triggered_at| now - triggered_at)
            .filter(|since| *since < VISIBILITY_LAG)
            .map(|since| now + since);
        state.wake_at =
            [state.wake_at.filter(|instant| *instant > now), echo, state.sweep_again_at].into_iter().flatten().min();
        sweep
    }

    pub fn next(&self, latest: Instant) -> Instant {
        self.state.lock().wake_at.map_or(latest, |instant| instant.min(latest))
    }

    /// Returns at `latest`, or when a poll is due.
    pub async fn wait(&self, latest: Instant) {
        loop {
            if tokio::time::timeout_at(self.next(latest).into(), self.changed.notified()).await.is_err() {
                return;
            }
        }
    }
}
