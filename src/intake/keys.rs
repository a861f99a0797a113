//! Starts the next row of an ordering key once the one before it has been settled.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{sync::mpsc, time::MissedTickBehavior};

use super::Router;
use crate::{
    dispatch::{Context, Hint},
    logging::LogOnChange,
    store::Successor,
};

const BATCH: usize = 250;
const KEY_PAGE: usize = 500;
const HURRIED_INTERVAL: Duration = Duration::from_millis(20);

/// Runs until it is dropped. Each `interval` it also looks at a page of keys, for those whose first row was
/// deleted or cancelled, or ended by a relay that then crashed. After a loss, it looks at all pages at once.
pub async fn follow_keys(router: Arc<Router>, mut successors: mpsc::Receiver<Successor>, interval: Duration) {
    let Context { store, keys_lost, .. } = &*router.context;
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut scanned_to, mut is_hurried) = (None, false);
    let mut logged = LogOnChange::default();
    loop {
        let (mut keys, mut received) = (Vec::new(), Vec::new());
        tokio::select! {
            _ = successors.recv_many(&mut received, BATCH) => {}
            _ = ticks.tick() => {
                if !is_hurried && keys_lost.swap(false, Relaxed) {
                    (scanned_to, is_hurried) = (None, true);
                }
                if let Ok(page) = store.blocked_keys(scanned_to.as_ref(), KEY_PAGE).await {
                    (keys, scanned_to) = page;
                    is_hurried &= scanned_to.is_some();
                    if is_hurried {
                        ticks.reset_after(HURRIED_INTERVAL);
                    }
                }
            }
        }
        let mut known = Vec::new();
        for successor in received {
            match successor {
                Successor::Row(id) => known.push(Hint::polled(id)),
                Successor::FirstOf(key) => keys.push(key),
            }
        }
        router.hint(known);
        let keys: Vec<_> = keys.iter().collect::<HashSet<_>>().into_iter().collect();
        if !keys.is_empty() {
            match store.next_of_keys(&keys).await {
                Ok(ids) => {
                    logged.clear();
                    router.hint(ids.into_iter().map(Hint::polled).collect());
                }
                Err(error) => {
                    keys_lost.store(true, Relaxed);
                    if !error.is_temporary() && logged.is_new(&error) {
                        tracing::error!(%error, "cannot look up the ordering keys");
                    }
                    // No poll looks at blocked rows, so none would notice that the table has changed.
                    store.reinspect_after(&error).await;
                }
            }
        }
    }
}
