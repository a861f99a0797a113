//! Owns the long-running tasks. None is meant to end before the relay stops, so one that does is a failure.

use std::collections::HashMap;

use anyhow::anyhow;
use tokio::task::{Id, JoinSet};

/// Dropping it ends them all.
#[derive(Default)]
pub struct Tasks {
    running: JoinSet<()>,
    names: HashMap<Id, &'static str>,
}

impl Tasks {
    pub fn spawn(&mut self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.names.insert(self.running.spawn(task).id(), name);
    }

    pub async fn first_failure(&mut self) -> anyhow::Error {
        match self.running.join_next_with_id().await {
            Some(Ok((id, ()))) => anyhow!("{} ended unexpectedly", self.names[&id]),
            Some(Err(error)) => anyhow!("{} died: {error}", self.names[&error.id()]),
            None => std::future::pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_panics_is_reported_by_name() {
        let mut tasks = Tasks::default();
        tasks.spawn("the steady task", std::future::pending());
        tasks.spawn("the faulty task", async { panic!("on purpose") });
        assert!(tasks.first_failure().await.to_string().starts_with("the faulty task died"));
    }
}
