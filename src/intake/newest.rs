//! While a destination's requests fail or hang, finds the newest untried rows for its probes.

use std::{sync::Arc, time::Duration};

use crate::{
    dispatch::{Dispatcher, Hint},
    policy::FailurePolicy,
    row::between,
    store,
};

const INTERVAL: Duration = Duration::from_millis(400);

/// Runs until it is dropped.
pub async fn hint_newest_rows(dispatcher: Arc<Dispatcher>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let is_needed = match *dispatcher.context.binlog_since.lock() {
            // The binlog brings newer ones, but not those from before the start.
            Some(_) => dispatcher.limiter.next_probe().is_some() && dispatcher.hints.is_empty(),
            None => dispatcher.limiter.ask(FailurePolicy::prefers_newest),
        };
        if is_needed && !dispatcher.limiter.ask(FailurePolicy::is_blocked) {
            // The poller reports a database that fails.
            let _ = look_up(&dispatcher).await;
        }
    }
}

async fn look_up(dispatcher: &Dispatcher) -> store::Result<()> {
    let store = &dispatcher.context.store;
    for route in dispatcher.routes(false).await? {
        let untried = store.newest_untried(&route).await?.into_iter();
        dispatcher
            .hints
            .push_again(untried.map(|(created_at, id)| Hint::aged(id, between(created_at, store.now()))).collect());
    }
    Ok(())
}
