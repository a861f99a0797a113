//! Deletes ended rows that are past their retention, in small transactions and on a schedule.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use backon::{ExponentialBuilder, Retryable};

use crate::{
    config::Retention,
    metrics::Metrics,
    row::{Status, Time, between},
    store::{self, PurgeLocks, RowScan, Store},
};

/// Lets the backlog of a start go first.
const FIRST_RUN_AFTER: Duration = Duration::from_secs(2);
/// Rows that were locked get this many chances in one run.
const PASSES: usize = 4;
const BETWEEN_PASSES: Duration = Duration::from_millis(500);
/// After each batch, the server is left alone for the batch's time divided by this.
const REST_DIVISOR: u32 = 4;
/// A long sleep would drift from the database's clock.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Complete,
    Capped,
    /// Other transactions held some rows, or their parents, throughout.
    Locked,
}

impl Ending {
    pub fn warning(self) -> Option<&'static str> {
        match self {
            Self::Complete => None,
            Self::Capped => {
                Some("rows past retention remain: the purge stopped at retention.max_batches; 0 lifts the cap")
            }
            Self::Locked => {
                Some("rows past retention remain: other transactions hold them; the next purge tries again")
            }
        }
    }
}

/// For each ended status, the rows that are past retention now.
pub fn overdue(store: &Store, config: &Retention) -> [RowScan; 3] {
    Status::ENDED.map(|status| store.past_retention(status, kept_for(config, status)))
}

pub fn kept_for(config: &Retention, status: Status) -> Duration {
    if status == Status::Sent { *config.sent } else { *config.failed }
}

/// One run. `deleted` hears of each batch once it is committed.
pub async fn purge(store: &Store, config: &Retention, deleted: impl FnMut(Status, usize)) -> store::Result<Ending> {
    let cap = Batches { left: if config.max_batches == 0 { usize::MAX } else { config.max_batches } };
    let mut run = Run {
        store,
        config,
        purge_locks: store.purge_locks().await?,
        of_rows: cap,
        of_receipts: cap,
        of_history: cap,
        deleted,
    };
    let mut passes = 1;
    loop {
        let (rows, receipts) = (run.rows().await?, run.receipts().await?);
        if passes == PASSES || ![rows, receipts].contains(&Ending::Locked) {
            let endings = [rows, receipts, run.history().await?];
            return Ok(endings.into_iter().find(|ending| *ending != Ending::Complete).unwrap_or(Ending::Complete));
        }
        passes += 1;
        tokio::time::sleep(BETWEEN_PASSES).await;
    }
}

#[derive(Clone, Copy)]
struct Batches {
    left: usize,
}

impl Batches {
    /// Runs `delete` and rests, or returns `None` at the cap. A batch that deletes nothing is not counted.
    async fn spend(&mut self, delete: impl Future<Output = store::Result<usize>>) -> store::Result<Option<usize>> {
        if self.left == 0 {
            return Ok(None);
        }
        let began = Instant::now();
        let count = delete.await?;
        self.left -= usize::from(count > 0);
        tokio::time::sleep(began.elapsed() / REST_DIVISOR).await;
        Ok(Some(count))
    }
}

struct Run<'a, F> {
    store: &'a Store,
    config: &'a Retention,
    purge_locks: PurgeLocks,
    of_rows: Batches,
    of_receipts: Batches,
    of_history: Batches,
    deleted: F,
}

impl<F: FnMut(Status, usize)> Run<'_, F> {
    /// The statuses take turns, so that under a cap the sent rows do not keep the others for ever.
    async fn rows(&mut self) -> store::Result<Ending> {
        let mut scans = VecDeque::from(overdue(self.store, self.config));
        let mut ending = Ending::Complete;
        while let Some(mut scan) = scans.pop_front() {
            let ids = self.store.next_ids(&mut scan, self.config.batch_size.get()).await?;
            if ids.is_empty() {
                continue;
            }
            let Some(count) = self.of_rows.spend(self.store.delete(&scan, &ids, &self.purge_locks)).await? else {
                return Ok(Ending::Capped);
            };
            (self.deleted)(scan.status, count);
            if count < ids.len() {
                ending = Ending::Locked;
            }
            scans.push_back(scan);
        }
        Ok(ending)
    }

    /// A receipt outlasts its row, which would otherwise look unconfirmed, and the time in which it could come again.
    async fn receipts(&mut self) -> store::Result<Ending> {
        let Self { store, config, .. } = *self;
        let Some(acks) = &config.acks else { return Ok(Ending::Complete) };
        let mut before = store.now() - *config.sent.max(acks.max_age);
        if let Some(oldest_left) = store.next_ids(&mut store.past_retention(Status::Sent, *config.sent), 1).await?.pop()
        {
            before = store.find(&oldest_left).await?.map_or(before, |row| row.created_at.min(before));
        }
        let table = store.receipts(acks);
        let (mut last, mut deleted, mut ending) = (None, 0, Ending::Complete);
        loop {
            let mut receipts = table.sent_before(before, last.as_ref(), config.batch_size.get()).await?;
            if receipts.is_empty() {
                break;
            }
            let Some(count) = self.of_receipts.spend(table.delete(&receipts)).await? else {
                ending = Ending::Capped;
                break;
            };
            if count < receipts.len() {
                ending = Ending::Locked;
            }
            (last, deleted) = (receipts.pop(), deleted + count);
        }
        tracing::info!(receipts = deleted, "deleted old receipts");
        Ok(ending)
    }

    async fn history(&mut self) -> store::Result<Ending> {
        let mut last: Option<String> = None;
        loop {
            let mut ids = self.store.ids_with_history(last.as_deref(), self.config.batch_size.get()).await?;
            if ids.is_empty() {
                return Ok(Ending::Complete);
            }
            if self.of_history.spend(self.store.delete_orphaned_history(&ids)).await?.is_none() {
                return Ok(Ending::Capped);
            }
            last = ids.pop();
        }
    }
}

/// Purges soon after the start and then on schedule, if there is one. Runs until it is dropped.
pub async fn follow_schedule(store: Arc<Store>, config: Option<Retention>, metrics: Arc<Metrics>) {
    if let Some(config @ Retention { schedule: Some(schedule), .. }) = &config {
        let zone = config.time_zone.unwrap_or(store.rules.zone);
        tokio::time::sleep(FIRST_RUN_AFTER).await;
        loop {
            purge_and_report(&store, config, &metrics).await;
            match schedule.0.find_next_occurrence(&store.now().with_timezone(&zone), false) {
                Ok(next) => {
                    tracing::info!(at = %next.to_rfc3339(), "next purge");
                    sleep_until(&store, next.to_utc()).await;
                }
                Err(error) => {
                    tracing::error!(%error, "retention.schedule names no time to come; fix it, and reload");
                    break;
                }
            }
        }
    }
    std::future::pending().await
}

async fn sleep_until(store: &Store, time: Time) {
    while store.now() <= time {
        tokio::time::sleep(between(store.now(), time).min(LONGEST_SLEEP)).await;
    }
}

/// Waits out a database that is away, so that an outage at the scheduled time skips nothing.
async fn purge_and_report(store: &Store, config: &Retention, metrics: &Metrics) {
    let counter = |status: Status| metrics.purged_rows.with_label_values(&[status.label()]);
    let total = || Status::ENDED.into_iter().map(|status| counter(status).get()).sum::<u64>();
    let earlier = total();
    let result = (|| purge(store, config, |status, count| counter(status).inc_by(count as u64)))
        .retry(ExponentialBuilder::new().with_max_delay(Duration::from_secs(300)).without_max_times())
        .when(store::Error::is_temporary)
        .notify(|error, _| {
            metrics.purge_incomplete.set(1);
            tracing::warn!(%error, "the purge was interrupted, and will be tried again");
        })
        .await;
    let rows = total() - earlier;
    metrics.purge_incomplete.set((!matches!(result, Ok(Ending::Complete))).into());
    match result.map(Ending::warning) {
        Ok(None) => tracing::info!(rows, "purged"),
        Ok(Some(warning)) => tracing::warn!(rows, "{warning}"),
        Err(error) => tracing::error!(rows, %error, "the purge failed"),
    }
}
