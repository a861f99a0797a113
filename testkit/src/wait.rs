//! Waiting on conditions.

use std::fmt::Display;
use std::time::{Duration, Instant};

/// How long a wait lasts before it fails. Generous, because tests share busy machines.
pub const PATIENCE: Duration = Duration::from_secs(90);

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Waits until `condition` holds: `eventually("the row is gone", async || …).await`.
pub async fn eventually(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually_some(description, async || condition().await.then_some(())).await;
}

/// Waits until `probe` yields a value.
pub async fn eventually_some<T>(description: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let mut wait = Wait::default();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        wait.pause(description).await;
    }
}

/// The pacing and the deadline of a polling loop, for waits that [`eventually`] does not fit.
pub struct Wait {
    started: Instant,
    limit: Duration,
    pause: Duration,
}

impl Default for Wait {
    fn default() -> Self {
        Self::at_most(PATIENCE)
    }
}

impl Wait {
    pub fn at_most(limit: Duration) -> Self {
        Self { started: Instant::now(), limit, pause: FIRST_PAUSE }
    }

    /// Sleeps before the next look, or panics with `description` once the time is up.
    pub async fn pause(&mut self, description: impl Display) {
        let limit = self.limit;
        assert!(self.started.elapsed() < limit, "gave up after {limit:?} of waiting until {description}");
        tokio::time::sleep(self.pause).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 3 / 2);
    }

    /// Polls a probe that needs no `await`.
    pub async fn until<T>(mut self, description: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(value) = probe() {
                return value;
            }
            self.pause(description).await;
        }
    }
}
