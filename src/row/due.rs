//! What a claim does with a row that it has locked.

use std::time::Duration;

use chrono::TimeDelta;
use chrono_tz::Tz;

use super::{Cause, Change, Disposition, Newness, Policies, Row, Settlement, Status, Time, format_offset};

/// Writers read their clock twice, and whole-second columns round.
const HEAD_START_SLACK: Duration = Duration::from_secs(1);
const BLOCKED_WITHOUT_TTL: Duration = Duration::from_secs(86_400);

#[derive(Debug, Clone)]
pub struct Rules {
    pub zone: Tz,
    /// Whether `created_at` is read in `zone`. If not, no setting could mend a row that seems to be from another.
    pub guards_zone: bool,
    pub head_start: Duration,
    pub lease: Duration,
    pub policies: Policies,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    Send,
    /// Leave the row as it is. It is due at the given time, if any.
    Leave(Option<Time>),
    /// Its time to deliver is later than its `next_retry_at`.
    Postpone(Time),
    /// Expire or hold it, with no attempt.
    Settle(Settlement),
}

impl Rules {
    pub fn judge(&self, row: &Row, now: Time, newness: Newness) -> Verdict {
        if row.status != Some(Status::Pending) || self.is_held(row) {
            return Verdict::Leave(None);
        }
        let due_at = row.next_retry_at.unwrap_or(now);
        if row.is_untouched() {
            if let Some(offset) = newness.zone_offset(row, now).filter(|_| self.guards_zone) {
                return Verdict::Settle(self.hold(row, offset));
            }
            if let Some(deliver_at) = row.deliver_at.filter(|deliver_at| *deliver_at > now) {
                return if due_at == deliver_at { Verdict::Leave(Some(due_at)) } else { Verdict::Postpone(deliver_at) };
            }
        }
        let early = row.is_untouched() && self.is_head_start(due_at - row.created_at);
        // A blocked row's turn comes when its key is free, which the claim looks up.
        let due_at = if row.cause() == Some(Cause::Blocked) { row.deliver_at.unwrap_or(now) } else { due_at };
        if due_at > now && !early {
            Verdict::Leave(Some(due_at))
        } else if row.has_expired(self.policies.unloaded.ttl, now) {
            Verdict::Settle(Settlement::expired(row))
        } else {
            Verdict::Send
        }
    }

    /// Whether an untouched row that is due this long after its creation goes at once.
    pub fn is_head_start(&self, delay: TimeDelta) -> bool {
        delay.to_std().unwrap_or_default() <= self.head_start + HEAD_START_SLACK
    }

    /// Records an attempt as if it had already failed, so that a crash leaves an ordinary retry.
    pub fn lease(&self, row: &Row, now: Time) -> Change {
        let lease_end = now + self.lease;
        let near_enough = lease_end..=lease_end + self.head_start + HEAD_START_SLACK;
        let covered = row.next_retry_at.is_some_and(|due_at| near_enough.contains(&due_at));
        Change {
            retry_count: row.retry_count.saturating_add(1),
            ..Change::waiting(row, (!covered).then_some(lease_end), None)
        }
    }

    /// Takes a row that waits for its ordering key out of the poller's way, until its TTL ends.
    pub fn block(&self, row: &Row, now: Time) -> Change {
        let last_error = format!("{}: waits for another row with its ordering key", Cause::Blocked);
        let until = row.expiry(self.policies.unloaded.ttl).unwrap_or(now + BLOCKED_WITHOUT_TTL);
        Change::waiting(row, Some(until), Some(last_error))
    }

    /// A row whose last try ended in a lapsed lease may be what killed that process.
    pub fn must_go_alone(&self, row: &Row) -> bool {
        row.is_unsettled() && row.retry_count as usize > self.policies.fewest_retries
    }

    /// How the `last_error` of a row starts that is held under this zone. Under another zone it is free again.
    pub fn hold_mark(&self) -> String {
        format!("{}: {} ", Cause::ZoneMismatch, self.zone)
    }

    fn is_held(&self, row: &Row) -> bool {
        row.cause() == Some(Cause::ZoneMismatch)
            && row.last_error.as_ref().is_some_and(|text| text.starts_with(&self.hold_mark()))
    }

    /// Leaves `next_retry_at` alone: a time written in the wrong zone would park the row once that is mended.
    fn hold(&self, row: &Row, offset: TimeDelta) -> Settlement {
        let last_error = format!(
            "{}puts this new row's created_at {} from the database's clock; \
             set database.time_zone to the zone that the application writes in",
            self.hold_mark(),
            format_offset(offset)
        );
        Settlement {
            disposition: Disposition::Held,
            cause: Some(Cause::ZoneMismatch),
            change: Change::waiting(row, None, Some(last_error)),
        }
    }
}
