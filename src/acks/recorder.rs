//! Writes receipts in batches, on one connection.

use std::{sync::Arc, time::Duration};

use tokio::sync::{mpsc, oneshot};

use crate::{
    metrics::Metrics,
    row::between,
    store::receipts::{Receipt, Receipts},
};

const QUEUED: usize = 4000;
const LARGEST_BATCH: usize = 500;
/// Under a steady flow, makes few commits of many receipts, and leaves the disk to the claims.
const BETWEEN_BATCHES: Duration = Duration::from_millis(5);
const AFTER_FAILURE: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

struct Entry {
    receipt: Receipt,
    stored: oneshot::Sender<()>,
}

/// The recorder's task ends once this is dropped.
pub struct Queue(mpsc::Sender<Entry>);

impl Queue {
    /// Whether the row's receipt is known to be committed.
    pub async fn record(&self, receipt: Receipt) -> bool {
        let (stored, answer) = oneshot::channel();
        self.0.try_send(Entry { receipt, stored }).is_ok()
            && matches!(tokio::time::timeout(LONGEST_WAIT, answer).await, Ok(Ok(())))
    }
}

pub fn start(table: Receipts, metrics: Arc<Metrics>) -> (Queue, impl Future<Output = ()>) {
    let (queue, queued) = mpsc::channel(QUEUED);
    (Queue(queue), run(table, queued, metrics))
}

async fn run(table: Receipts, mut queued: mpsc::Receiver<Entry>, metrics: Arc<Metrics>) {
    let (mut batch, mut is_failing) = (Vec::new(), false);
    while queued.recv_many(&mut batch, LARGEST_BATCH).await > 0 {
        let receipts: Vec<_> = batch.iter().map(|entry| &entry.receipt).collect();
        match table.record(&receipts).await {
            Ok(new) => {
                if std::mem::take(&mut is_failing) {
                    tracing::info!("receipts are recorded again");
                }
                metrics.acks.with_label_values(&["confirmed"]).inc_by(new.len() as u64);
                metrics.acks.with_label_values(&["repeated"]).inc_by((batch.len() - new.len()) as u64);
                for receipt in new {
                    metrics.ack_latency.observe(between(receipt.sent_at, receipt.confirmed_at).as_secs_f64());
                }
                batch.drain(..).for_each(|entry| _ = entry.stored.send(()));
                if queued.len() < LARGEST_BATCH {
                    tokio::time::sleep(BETWEEN_BATCHES).await;
                }
            }
            Err(error) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::error!(%error, "cannot record receipts; devices are told to try again");
                }
                batch.clear();
                if queued.is_closed() {
                    return;
                }
                tokio::time::sleep(AFTER_FAILURE).await;
            }
        }
    }
}
