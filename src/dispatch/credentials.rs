//! Keeps a destination's credentials fresh, and finds out that they fail before a message does.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::Dispatcher;
use crate::row::{Cause, Fault, Outcome};

/// A pause with no rows to probe with ends through a check, so those come sooner.
const INTERVAL_IN_A_PAUSE: Duration = Duration::from_secs(15);

impl Dispatcher {
    /// Runs until it is dropped.
    pub async fn watch_credentials(self: Arc<Self>, interval: Duration) {
        let mut last_check = Instant::now();
        loop {
            let started = self.gate.start();
            let mut outcome = self.destination.warm_up().await.err().map(Err);
            let is_wanted = match self.gate.next_probe() {
                // A check says nothing of the load query, and must not come before a Retry-After has passed.
                Some(next_probe) => {
                    next_probe + interval.min(INTERVAL_IN_A_PAUSE) / 2 <= Instant::now()
                        && !self.context.broken.load.load(Relaxed)
                }
                None => last_check.elapsed() >= interval && !self.gate.answered_within(interval),
            };
            if outcome.is_none() && is_wanted {
                last_check = Instant::now();
                outcome = self.check().await;
            }
            if let Some(outcome) = outcome {
                if let Err(failure) = &outcome {
                    self.metrics.failures(failure.cause).inc();
                    tracing::warn!(destination = self.name, cause = %failure.cause, detail = ?failure.detail, "the credential check failed");
                }
                let _ = self.gate.record(started, "", outcome).await;
            }
            tokio::time::sleep(interval.min(INTERVAL_IN_A_PAUSE)).await;
        }
    }

    async fn check(&self) -> Option<Outcome> {
        let outcome = tokio::time::timeout(self.context.timeout, self.destination.check()?).await;
        Some(outcome.unwrap_or_else(|_| Err(Cause::Timeout.because(Fault::Transient, "no reply"))))
    }
}
