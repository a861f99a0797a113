//! The tasks of attempts. One that panics leaves its row and its request unaccounted for, so it stops the relay.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

#[derive(Clone, Default)]
pub struct AttemptTasks {
    pub running: TaskTracker,
    panicked: CancellationToken,
}

impl AttemptTasks {
    /// Another set of tasks, whose panics are reported together with these.
    pub fn sibling(&self) -> Self {
        Self { running: TaskTracker::new(), panicked: self.panicked.clone() }
    }

    pub fn spawn(&self, task: impl Future + Send + 'static) {
        let panicked = self.panicked.clone();
        self.running.spawn(AssertUnwindSafe(task).catch_unwind().map(move |result| {
            if result.is_err() {
                panicked.cancel();
            }
        }));
    }

    /// Returns once a task has panicked.
    pub async fn first_panic(self) {
        self.panicked.cancelled().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_task_that_panics_is_reported() {
        for panics in [false, true] {
            let tasks = AttemptTasks::default();
            tasks.spawn(async move { assert!(!panics, "on purpose") });
            tasks.running.close();
            tasks.running.wait().await;
            assert_eq!(tasks.first_panic().now_or_never().is_some(), panics);
        }
    }
}
