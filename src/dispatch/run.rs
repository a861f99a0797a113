//! Sends a claim's runs. A run is one row, or an ordering key's next rows, which go one after the other or as a batch.

use std::{collections::VecDeque, sync::Arc};

use super::{
    Context, Dispatcher, Finished, Hold, Permits,
    attempt::{Attempt, not_started},
    load::LoadedRow,
};
use crate::{
    row::{Disposition, Failure, Settlement, Time, after_attempt},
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
    pub rows: VecDeque<RunRow>,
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

impl RunRow {
    pub fn attempt<'a>(&'a self, dispatcher: &'a Arc<Dispatcher>, hold: &'a Hold) -> Attempt<'a> {
        Attempt { dispatcher, hold, claimed: &self.claimed, committed_at: self.committed_at }
    }
}

impl Run {
    /// After a failure, or at the hold's end, the other rows stay as they are.
    async fn send(mut self) {
        while self.send_next().await && self.may_go_on().await {}
        // Rows that got a lease with their batch in view must not keep their key waiting for it to end.
        if !self.hold.leave_out_rest(self.number) && self.dispatcher.destination.batches().is_some() {
            while let Some(RunRow { claimed, .. }) = self.rows.front() {
                let (failure, policy) = (
                    not_started("an earlier row with its key did not go"),
                    &self.dispatcher.context.store.rules.policies.unloaded,
                );
                self.finish_first(after_attempt(&claimed.row, &Err(failure), policy, claimed.now(), 0.0)).await;
            }
        }
        self.hold.end_run(self.number);
    }

    /// Sends the first row, or a batch. Returns whether all of that was accepted.
    async fn send_next(&mut self) -> bool {
        let Self { dispatcher, hold, permit, rows, .. } = self;
        let mut settlements = Vec::new();
        if let Some(batches) = dispatcher.destination.batches().filter(|_| rows.len() > 1) {
            // Boxed, so that every run does not carry this step's state.
            settlements = Box::pin(dispatcher.send_batch(batches, hold, rows.make_contiguous(), permit)).await;
        }
        if settlements.is_empty() {
            let loaded = std::mem::replace(&mut rows[0].loaded, Err(not_started("")));
            settlements.push(rows[0].attempt(dispatcher, hold).run(loaded, permit).await);
        }
        let is_sent = settlements.iter().all(|settlement| settlement.disposition == Disposition::Sent);
        for settlement in settlements {
            self.finish_first(settlement).await;
        }
        is_sent
    }

    async fn may_go_on(&self) -> bool {
        let Self { dispatcher, hold, number, rows, .. } = self;
        let Some(next) = rows.front() else { return false };
        dispatcher.context.wait_for_rate().await;
        !dispatcher.context.stopping.is_cancelled()
            && (dispatcher.destination.batches().is_some()
                || hold.continue_run(*number, &next.claimed, dispatcher.claim_sizer.reply_time()))
    }

    async fn finish_first(&mut self, settlement: Settlement) {
        let Some(RunRow { claimed, committed_at, .. }) = self.rows.pop_front() else { return };
        let finished =
            Finished { dispatcher: self.dispatcher.clone(), claimed, settlement, committed_at, was_refused: false };
        if let Some(late) = self.hold.answer(self.number, finished) {
            // The settler must know whether the lease was written.
            let _ = self.hold.committed().await;
            // The permit is held until the result is queued, so a settler that falls behind slows the claims.
            let _ = self.dispatcher.context.results.send(late).await;
        }
    }
}
