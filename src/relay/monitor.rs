//! Samples the database in the background, so that no scrape or probe waits on it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use crate::{dispatch::Context, http::Health, intake::Router, store::Store};

const PING_INTERVAL: Duration = Duration::from_secs(1);
const ADDRESS_INTERVAL: Duration = Duration::from_secs(2);
const BACKLOG_INTERVAL: Duration = Duration::from_secs(2);
/// A large backlog is counted less often, so that counting takes a small share of the server's time.
const BACKLOG_INTERVAL_PER_ROW: Duration = Duration::from_micros(200);
const LONGEST_BACKLOG_INTERVAL: Duration = Duration::from_secs(60);

/// Also keeps the relay's copy of the database's clock right, and notices a primary that turned read-only.
pub async fn watch_database(store: Arc<Store>, health: Arc<Health>) {
    let database_up = &health.metrics.database_up;
    loop {
        match (store.pool.ping().await, database_up.get()) {
            (Ok(()), 0) => {
                database_up.set(1);
                tracing::info!("MySQL is back");
            }
            (Err(error), 1) => {
                database_up.set(0);
                tracing::error!(%error, "lost MySQL");
            }
            _ => {}
        }
        if health.broken.load.load(Relaxed) && store.load(&[]).await.is_ok() {
            health.broken.load.store(false, Relaxed);
        }
        health.export_readiness();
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
pub async fn watch_backlog(router: Arc<Router>) {
    let Context { store, metrics, .. } = &*router.context;
    let mut is_zone_cleared = false;
    loop {
        let mut interval = BACKLOG_INTERVAL;
        is_zone_cleared |= store.take_zone_cleared();
        // On an error the gauges keep their values, and `database_up` or the poller tells why.
        if let Ok(Ok(backlog)) = tokio::time::timeout(LONGEST_BACKLOG_INTERVAL, store.backlog()).await {
            metrics.pending_rows.set(backlog.pending as i64);
            metrics.oldest_pending_age.set(backlog.oldest_age.as_secs_f64());
            metrics.scheduled_rows.set(backlog.scheduled as i64);
            metrics.slow_lane_rows.set(backlog.slow_lane as i64);
            metrics.held_rows.set(backlog.held as i64);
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
                router.ring();
            }
        }
        tokio::time::sleep(interval).await;
    }
}
