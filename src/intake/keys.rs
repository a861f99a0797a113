//! Starts the next row of an ordering key once the one before it has been settled.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::{sync::mpsc, time::MissedTickBehavior};

use super::Router;
use crate::{dispatch::Hint, row::OrderingKey};

const BATCH: usize = 250;
const SWEEP_PAGE: usize = 500;

/// Runs until it is dropped. Each `interval` it also looks at a page of keys, for those whose first row was
/// deleted or cancelled, or ended by a relay that then crashed. That sweep makes up for any error here too.
pub async fn follow_keys(router: Arc<Router>, mut freed: mpsc::Receiver<OrderingKey>, interval: Duration) {
    let store = &router.context.store;
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut swept_to = None;
    loop {
        let mut keys = Vec::new();
        tokio::select! {
            _ = freed.recv_many(&mut keys, BATCH) => {}
            _ = ticks.tick() => {
                if let Ok(page) = store.blocked_keys(swept_to.as_ref(), SWEEP_PAGE).await {
                    (keys, swept_to) = page;
                }
            }
        }
        let keys: Vec<_> = keys.iter().collect::<HashSet<_>>().into_iter().collect();
        if !keys.is_empty()
            && let Ok(ids) = store.next_of_keys(&keys).await
        {
            router.hint(ids.into_iter().map(Hint::polled).collect());
        }
    }
}
