//! Makes a row's new state known: to the log, the metrics, the poller and the row's ordering key.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use tracing::Level;

use super::{Context, Dispatcher, Finished, Unattempted, log_limit};
use crate::{
    logging::log_at,
    row::{Cause, Disposition, Fault, Row, RowState, Settlement, Status, Time, Trigger, without_reason},
    store::{Committed, Successor},
};

impl Dispatcher {
    /// Runs until it is dropped.
    pub async fn log_counts(self: Arc<Self>) {
        loop {
            tokio::time::sleep(log_limit::INTERVAL).await;
            self.flush_log();
        }
    }

    pub fn flush_log(&self) {
        self.log_limit.flush(&self.name);
    }

    pub(super) fn report(&self, row: &Row, settlement: &Settlement, committed_at: Option<Time>) {
        let Settlement { disposition, cause, change } = settlement;
        let trigger = if committed_at.is_some() { Trigger::Binlog } else { Trigger::Poller };
        self.count(row, settlement, trigger);

        let has_dead_token = change.failed_attempt.as_ref().is_some_and(|it| it.failure.fault == Fault::DeadToken);
        let level = match disposition {
            Disposition::Sent => Level::INFO,
            // People uninstall apps every day.
            Disposition::Failed if has_dead_token || *cause == Some(Cause::NoToken) => Level::INFO,
            Disposition::HandedBack if *cause == Some(Cause::NotStarted) && self.context.stopping.is_cancelled() => {
                Level::INFO
            }
            Disposition::Retry | Disposition::HandedBack => Level::WARN,
            Disposition::Failed | Disposition::Expired | Disposition::Held => Level::ERROR,
        };
        let had_attempt = !matches!(cause, Some(Cause::Expired | Cause::ZoneMismatch));
        log_at!(
            if cause.is_some() { self.log_limit.level(level, disposition.label(), *cause) } else { level },
            row = %row.id.printable(),
            attempt = had_attempt.then_some(row.retry_count.saturating_add(1)),
            outcome = %disposition.label(),
            trigger = %trigger.label(),
            destination = %self.name,
            cause = cause.map(tracing::field::display),
            detail = change.last_error.as_deref().map(without_reason),
            "{}",
            if had_attempt { "dispatched" } else { "not sent" }
        );

        if let Some(due) = change.next_retry_at {
            self.wake_poller_at(due);
        }
    }

    fn count(&self, row: &Row, Settlement { disposition, cause, change }: &Settlement, trigger: Trigger) {
        let metrics = &self.context.metrics;
        self.metrics.dispatches(trigger, *disposition).inc();
        if let Some(cause) = cause {
            self.metrics.failures(*cause).inc();
        }
        if row.retry_count > 0 && change.status != Status::Pending {
            metrics.retried_rows.with_label_values(&[change.status.label()]).inc();
        }
        // A poll may well be quicker than the binlog. That is no miss.
        let binlog_was_silent = || {
            let Context { binlog_since, last_announcement, .. } = &*self.context;
            binlog_since.lock().is_some_and(|since| since < row.created_at)
                && *last_announcement.lock() < Some(row.created_at)
        };
        if trigger == Trigger::Poller && row.state == RowState::New && row.deliver_at.is_none() && binlog_was_silent() {
            metrics.binlog_missed_rows.inc();
        }
    }
}

impl Context {
    /// Returns the results that the table refused.
    pub(super) fn report_commit(
        &self,
        committed: Committed,
        results: Vec<Finished>,
        unattempted: Vec<Unattempted>,
    ) -> Vec<Finished> {
        let Committed { refused, successors } = committed;
        if let Some((id, error)) = refused.iter().next() {
            let (row, rows) = (id.printable(), refused.len());
            tracing::error!(%row, rows, %error, "cannot write to rows; check the table's constraints and triggers");
        }
        for Unattempted { dispatcher, row, settlement, committed_at } in unattempted {
            if !refused.contains_key(&row.id) {
                dispatcher.report(&row, &settlement, committed_at);
                self.free_key_of(&row);
            }
        }
        let (unwritten, written): (_, Vec<_>) =
            results.into_iter().partition(|it| refused.contains_key(&it.claimed.row.id));
        written.into_iter().for_each(|finished| finished.report());
        self.claim_next(successors);
        unwritten
    }

    fn free_key_of(&self, row: &Row) {
        self.claim_next(row.ordering_key.clone().map(Successor::FirstOf));
    }

    fn claim_next(&self, successors: impl IntoIterator<Item = Successor>) {
        if successors.into_iter().any(|successor| self.successors.try_send(successor).is_err()) {
            self.keys_lost.store(true, Relaxed);
        }
    }
}

impl Finished {
    fn report(&self) {
        self.dispatcher.report(&self.claimed.row, &self.settlement, self.committed_at);
    }

    /// For a result that was written after its claim's commit.
    pub(super) fn report_late(&self) {
        self.report();
        self.dispatcher.context.refusals.write.record(None);
        self.dispatcher.context.free_key_of(&self.claimed.row);
    }

    pub(super) fn report_refused(&self, error: &str) {
        log_at!(
            self.dispatcher.log_limit.level(Level::ERROR, "result_refused", None),
            row = %self.claimed.row.id.printable(),
            error,
            "cannot write the row's result; check outbox.on_sent, and the grants, constraints and triggers"
        );
    }

    pub(super) fn report_stale(&self) {
        self.dispatcher.context.metrics.stale_results.inc();
        log_at!(
            self.dispatcher.log_limit.level(Level::WARN, "result_dropped", None),
            row = %self.claimed.row.id.printable(),
            attempt = self.claimed.row.retry_count.saturating_add(1),
            outcome = %self.settlement.disposition.label(),
            "result dropped: the row was claimed again, changed or deleted"
        );
        self.dispatcher.context.free_key_of(&self.claimed.row);
    }
}
