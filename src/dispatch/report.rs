//! Makes a row's new state known: to the log, the metrics, the poller and the row's ordering key.

use std::sync::atomic::Ordering::Relaxed;

use super::{Dispatcher, Finished};
use crate::row::{Cause, Disposition, Row, RowState, Settlement, Status, Time, Trigger};

impl Dispatcher {
    pub(super) fn report(&self, row: &Row, settlement: &Settlement, committed_at: Option<Time>) {
        let Settlement { disposition, cause, change } = settlement;
        let trigger = if committed_at.is_some() { Trigger::Binlog } else { Trigger::Poller };
        self.count(row, settlement, trigger);

        macro_rules! log {
            ($level:ident) => {
                tracing::$level!(
                    row = %row.id.printable(),
                    attempt = row.retry_count.saturating_add(1),
                    outcome = %disposition.label(),
                    trigger = %trigger.label(),
                    destination = %self.name,
                    cause = cause.map(|cause| tracing::field::display(cause.code())),
                    // FCM's complaint about a message may quote it. The row's last_error has that text.
                    detail = change.last_error.as_deref().filter(|_| *cause != Some(Cause::InvalidArgument)),
                    "dispatched"
                )
            };
        }
        match disposition {
            Disposition::Sent => log!(info),
            Disposition::Retry | Disposition::HandedBack => log!(warn),
            Disposition::Failed | Disposition::Expired | Disposition::Held => log!(error),
        }

        if let Some(due) = change.next_retry_at {
            self.wake_poller_at(due);
        }
        self.free_key(row);
    }

    fn free_key(&self, row: &Row) {
        if row.ordering_key.as_ref().is_some_and(|key| self.context.freed_keys.try_send(key.clone()).is_err()) {
            self.context.keys_lost.store(true, Relaxed);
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
        let binlog_was_open = || self.context.binlog_since.lock().is_some_and(|since| since < row.created_at);
        if trigger == Trigger::Poller && row.state == RowState::New && row.deliver_at.is_none() && binlog_was_open() {
            metrics.binlog_missed_rows.inc();
        }
    }
}

impl Finished {
    pub(super) fn report(&self) {
        self.dispatcher.report(&self.claimed.row, &self.settlement, self.committed_at);
    }

    pub(super) fn report_stale(&self) {
        self.dispatcher.context.metrics.stale_results.inc();
        tracing::warn!(
            row = %self.claimed.row.id.printable(),
            attempt = self.claimed.row.retry_count.saturating_add(1),
            outcome = %self.settlement.disposition.label(),
            "result dropped: the row was claimed again, changed or deleted"
        );
        self.dispatcher.free_key(&self.claimed.row);
    }
}
