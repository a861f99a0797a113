//! Keeps a destination's credentials fresh, and finds out that they fail before a message does.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::Dispatcher;
use crate::{destination::check_within, policy::Queue};

/// A pause with no rows to probe with ends through a check, so those come sooner.
const INTERVAL_IN_A_PAUSE: Duration = Duration::from_secs(15);

impl Dispatcher {
    /// Runs until it is dropped.
    pub async fn watch_credentials(self: Arc<Self>, interval: Duration) {
        let mut last_check = Instant::now();
        loop {
            let mut outcome = self.destination.warm_up().await.err().map(Err);
            let is_wanted = self.limiter.ask(|policy, now| match policy.next_probe(Queue::Poller, now) {
                // Only if no row has taken the probe. A check says nothing of the load query.
                Some(next_probe) => {
                    next_probe + interval.min(INTERVAL_IN_A_PAUSE) / 2 <= now
                        && self.context.refusals.load.get().is_none()
                }
                None => policy.is_down() || (now - last_check >= interval && !policy.answered_within(interval, now)),
            });
            if outcome.is_none() && is_wanted {
                last_check = Instant::now();
                outcome = check_within(&*self.destination, self.context.timeout).await;
            }
            if let Some(outcome) = outcome {
                if let Err(failure) = &outcome {
                    self.metrics.failures(failure.cause).inc();
                    tracing::warn!(destination = self.name, cause = %failure.cause, detail = ?failure.detail, "the credential check failed");
                }
                self.limiter.checked(&outcome);
            }
            tokio::time::sleep(interval.min(INTERVAL_IN_A_PAUSE)).await;
        }
    }
}
