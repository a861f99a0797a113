//! Sends a claim's runs. A run is one row, or an ordering key's next rows, which go one after the other.

use std::sync::Arc;

use super::{Context, Dispatcher, Finished, Hold, Permits, attempt::Attempt, load::LoadedRow};
use crate::{
    row::{Disposition, Failure, Time},
    store::Claimed,
};

/// Replies are read between groups of this many sends, so that a batch reuses the connections that they free.
const STARTED_TOGETHER: usize = 16;

pub(super) struct Run {
    pub dispatcher: Arc<Dispatcher>,
    pub hold: Arc<Hold>,
    /// Its number in the hold.
    pub number: usize,
    pub permit: Permits,
    pub rows: Vec<RunRow>,
}

pub(super) struct RunRow {
    pub claimed: Arc<Claimed>,
    pub committed_at: Option<Time>,
    pub loaded: Result<LoadedRow, Failure>,
}

impl Context {
    pub(super) async fn start(self: Arc<Self>, runs: Vec<Run>) {
        for (count, run) in (1..).zip(runs) {
            if run.rows[0].loaded.is_ok() {
                self.wait_for_rate().await;
            }
            self.attempts.spawn(run.send());
            if count % STARTED_TOGETHER == 0 {
                tokio::task::yield_now().await;
            }
        }
    }

    pub(super) async fn wait_for_rate(&self) {
        if self.rate.is_limited() {
            // Boxed, so that every run does not carry this wait's state.
            Box::pin(self.stopping.run_until_cancelled(self.rate.turn())).await;
        }
    }
}

impl Run {
    /// After a failure, or at the hold's end, the other rows stay as they are.
    async fn send(self) {
        let Self { dispatcher, hold, number, mut permit, rows } = self;
        let context = &dispatcher.context;
        for (place, row) in rows.into_iter().enumerate() {
            if place > 0 {
                context.wait_for_rate().await;
                if context.stopping.is_cancelled()
                    || !hold.continue_run(number, &row.claimed, dispatcher.pace.reply_time())
                {
                    break;
                }
            }
            let RunRow { claimed, committed_at, loaded } = row;
            let attempt = Attempt { dispatcher: &dispatcher, hold: &hold, claimed: &claimed, committed_at };
            let settlement = attempt.run(loaded, &mut permit).await;
            let is_sent = settlement.disposition == Disposition::Sent;
            let finished =
                Finished { dispatcher: dispatcher.clone(), claimed, settlement, committed_at, was_refused: false };
            if let Some(late) = hold.answer(number, finished) {
                // The settler must know whether the lease was written.
                let _ = hold.committed().await;
                // The permit is held until the result is queued, so a settler that falls behind slows the claims.
                let _ = context.results.send(late).await;
            }
            if !is_sent {
                break;
            }
        }
        hold.end_run(number);
    }
}
