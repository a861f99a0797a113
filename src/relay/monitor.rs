//! Samples the database in the background, so that no scrape or probe waits on it.

use std::{sync::Arc, time::Duration};

use crate::{
    dispatch::Context,
    health::Health,
    intake::Router,
    store::{DestinationFilter, Store},
};

const PING_INTERVAL: Duration = Duration::from_secs(1);
const ADDRESS_INTERVAL: Duration = Duration::from_secs(2);
const BACKLOG_INTERVAL: Duration = Duration::from_secs(2);
/// A large backlog is counted less often, so that counting takes a small share of the server's time.
const BACKLOG_INTERVAL_PER_ROW: Duration = Duration::from_micros(200);
const LONGEST_BACKLOG_INTERVAL: Duration = Duration::from_secs(60);

/// Also keeps the relay's copy of the database's clock right, and notices a primary that turned read-only.
pub async fn watch_database(context: Arc<Context>, health: Arc<Health>) {
    let Context { store, refusals, metrics, .. } = &*context;
    loop {
        let result = store.pool.ping().await;
        match (&result, metrics.database_up.get()) {
            (Ok(()), 0) => tracing::info!("MySQL is back"),
            (Err(error), 1) => tracing::error!(%error, "lost MySQL"),
            _ => {}
        }
        if refusals.load.get().is_some() && store.load(&[]).await.is_ok() {
            refusals.load.record(None);
        }
        health.set_database(result);
        tokio::time::sleep(PING_INTERVAL).await;
    }
}

/// Notices an address that has moved while the old server still answers.
pub async fn watch_address(store: Arc<Store>) {
    loop {
        tokio::time::sleep(ADDRESS_INTERVAL).await;
        // A failure empties the pool, so the next ping meets it too, and reports it.
        let _ = store.pool.check_address().await;
    }
}

/// Notices a locked table even while this relay has nothing to write.
pub async fn watch_writes(store: Arc<Store>) {
    loop {
        store.check_writes().await;
        tokio::time::sleep(PING_INTERVAL).await;
    }
}

/// Also frees the held rows that it counts, once new rows have shown that the time zone is right.
pub async fn watch_backlog(router: Arc<Router>, health: Arc<Health>) {
    let store = &router.context.store;
    let mut is_zone_cleared = false;
    loop {
        let mut interval = BACKLOG_INTERVAL;
        is_zone_cleared |= store.take_zone_cleared();
        let halted = router.dispatchers.iter().filter(|it| it.is_paused || it.limiter.outage().is_some());
        let halted: Vec<_> = halted
            .map(|it| DestinationFilter {
                name: it.name.clone(),
                is_default: it.index == router.context.routing.default,
            })
            .collect();
        // On an error the gauges keep their values, and `database_up` or the poller tells why.
        if let Ok(Ok(backlog)) = tokio::time::timeout(LONGEST_BACKLOG_INTERVAL, store.backlog(&halted)).await {
            health.set_backlog(backlog);
            let rows = (backlog.pending + backlog.scheduled) as f64;
            interval = BACKLOG_INTERVAL_PER_ROW.mul_f64(rows).clamp(BACKLOG_INTERVAL, LONGEST_BACKLOG_INTERVAL);
            is_zone_cleared &= backlog.held > 0;
            if is_zone_cleared {
                match store.release_held().await {
                    Ok(rows) => {
                        tracing::info!(rows, "new rows show no wrong time zone, so the held ones go on");
                        is_zone_cleared = (rows as u64) < backlog.held;
                    }
                    Err(error) => tracing::error!(%error, "cannot free the held rows"),
                }
                router.poll_soon();
            }
        }
        tokio::time::sleep(interval).await;
    }
}
