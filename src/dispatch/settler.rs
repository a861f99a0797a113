//! Writes the results that missed their claim's commit, in batches. It keeps them for as long as MySQL is away, or their rows are locked or refuse them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use backon::{ExponentialBuilder, Retryable};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::Dispatcher;
use crate::{
    row::{Settlement, Time},
    store::{self, Claimed, Settled, Store},
};

const BATCH: usize = 1000;
/// Past this, no more results are taken, and so no more rows are sent.
const MOST_POSTPONED: usize = 10_000;
const GATHER: Duration = Duration::from_millis(50);
const SHORTEST_WAIT: Duration = Duration::from_millis(2);
const LONGEST_WAIT: Duration = Duration::from_millis(500);

/// An attempt's result that is yet to be written.
pub struct Finished {
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) claimed: Arc<Claimed>,
    pub(super) settlement: Settlement,
    pub(super) committed_at: Option<Time>,
    pub(super) was_refused: bool,
}

/// A reload replaces the store. So a new password or a corrected `outbox.on_sent` also serves the results that wait.
type CurrentStore = watch::Receiver<Arc<Store>>;

/// Returns once `no_more` is cancelled and every result is written.
pub async fn settle_results(store: CurrentStore, mut results: mpsc::Receiver<Finished>, no_more: CancellationToken) {
    let mut postponed = Postponed { results: Vec::new(), wait: SHORTEST_WAIT, retry_at: Instant::now() };
    while !(results.is_closed() && results.is_empty() && postponed.results.is_empty()) {
        let mut batch = Vec::new();
        tokio::select! {
            biased;
            () = tokio::time::sleep_until(postponed.retry_at.into()), if !postponed.results.is_empty() => batch = postponed.take(),
            1.. = results.recv_many(&mut batch, BATCH), if postponed.results.len() < MOST_POSTPONED => gather(&mut results, &mut batch).await,
            () = no_more.cancelled(), if !results.is_closed() => results.close(),
            else => {}
        }
        postponed.add(settle(&store, batch).await);
    }
}

/// Each commit costs MySQL as much as many rows, and delays the commits of the application and the claims.
async fn gather(results: &mut mpsc::Receiver<Finished>, batch: &mut Vec<Finished>) {
    // The next row of an ordering key waits for this write.
    let is_awaited = |finished: &Finished| finished.claimed.row.ordering_key.is_some();
    let fill = async {
        let mut checked = 0;
        while batch.len() < BATCH && !batch[checked..].iter().any(is_awaited) {
            checked = batch.len();
            if results.recv_many(batch, BATCH - checked).await == 0 {
                break;
            }
        }
    };
    let _ = tokio::time::timeout(GATHER, fill).await;
}

/// Results that could not be written yet.
struct Postponed {
    results: Vec<Finished>,
    wait: Duration,
    retry_at: Instant,
}

impl Postponed {
    fn add(&mut self, results: Vec<Finished>) {
        if self.results.is_empty() {
            self.wait = if results.is_empty() { SHORTEST_WAIT } else { (self.wait * 2).min(LONGEST_WAIT) };
            self.retry_at = Instant::now() + self.wait;
        }
        self.results.extend(results);
    }

    fn take(&mut self) -> Vec<Finished> {
        self.retry_at = Instant::now() + self.wait;
        self.results.drain(..self.results.len().min(BATCH)).collect()
    }
}

/// Returns the results that have to wait.
async fn settle(store: &CurrentStore, batch: Vec<Finished>) -> Vec<Finished> {
    if batch.is_empty() {
        return batch;
    }
    let refuse_all = |error: store::Error| vec![Settled::Refused(error.to_string()); batch.len()];
    let states = write(store, &batch).await.unwrap_or_else(refuse_all);
    let mut postponed = Vec::new();
    for (mut finished, state) in batch.into_iter().zip(states) {
        match state {
            Settled::Written => finished.report_late(),
            Settled::Stale => finished.report_stale(),
            Settled::Locked => postponed.push(finished),
            Settled::Refused(error) => {
                if !std::mem::replace(&mut finished.was_refused, true) {
                    finished.report_refused(&error);
                }
                postponed.push(finished);
            }
        }
    }
    postponed
}

async fn write(store: &CurrentStore, batch: &[Finished]) -> store::Result<Vec<Settled>> {
    let changes: Vec<_> = batch.iter().map(|finished| (&*finished.claimed, &finished.settlement.change)).collect();
    let backoff =
        ExponentialBuilder::new().with_min_delay(SHORTEST_WAIT).with_max_delay(LONGEST_WAIT).without_max_times();
    let attempt = || async {
        let store = store.borrow().clone();
        store.settle(&changes).await
    };
    attempt.retry(backoff).when(store::Error::is_temporary).await
}
