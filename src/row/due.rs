//! What a claim does with a row that it has locked.

use std::time::Duration;

use chrono::TimeDelta;
use chrono_tz::Tz;

use super::{Cause, Change, Disposition, Policies, Row, RowState, Settlement, Time, format_offset, zone_mark};

/// Writers read their clock twice, and whole-second columns round.
const HEAD_START_SLACK: Duration = Duration::from_secs(1);
const BLOCKED_WITHOUT_TTL: Duration = Duration::from_secs(86_400);

#[derive(Debug, Clone)]
pub struct Rules {
    pub zone: Tz,
    /// Whether `created_at` is read in `zone`. If not, no setting could fix a row that seems to be from another.
    pub guards_zone: bool,
    pub head_start: Duration,
    pub lease: Duration,
    pub policies: Policies,
}

#[derive(Debug, Clone, PartialEq)]
pub enum ClaimAction {
    Send,
    /// Leave the row as it is. It is due at the given time, if any.
    Leave(Option<Time>),
    /// Its `next_retry_at` is to become its time to deliver, which is still to come.
    Postpone(Time),
    /// Expire or hold it, with no attempt.
    Settle(Settlement),
}

impl Rules {
    /// `wrong_zone` is the offset by which the table's new rows, this one among them, seem to be off.
    pub fn judge(&self, row: &Row, now: Time, wrong_zone: Option<TimeDelta>) -> ClaimAction {
        let action = self.judge_by_its_times(row, now);
        // A hold is for a row that the offset would make expire, or go at the wrong time.
        let is_harmless = |offset: &TimeDelta| {
            let has_ttl = row.expiry(self.policies.longest_ttl).is_some();
            let outlives_its_ttl = has_ttl && *offset > TimeDelta::zero();
            let may_expire = has_ttl && row.has_expired(self.policies.shortest_ttl, now);
            action == ClaimAction::Send && row.deliver_at.is_none() && !outlives_its_ttl && !may_expire
        };
        match wrong_zone.filter(|offset| row.state == RowState::New && !is_harmless(offset)) {
            Some(offset) => ClaimAction::Settle(self.hold_for_zone(row, offset)),
            None => action,
        }
    }

    fn judge_by_its_times(&self, row: &Row, now: Time) -> ClaimAction {
        let next_retry_at = row.next_retry_at.unwrap_or(now);
        // A writer may backdate `created_at`, and leave the other times to the table's defaults.
        let written_at = row.updated_at.map_or(row.created_at, |updated_at| updated_at.max(row.created_at));
        let due_at = match row.state {
            RowState::Ended | RowState::Held => return ClaimAction::Leave(None),
            RowState::Leased if next_retry_at > now => return ClaimAction::Leave(Some(next_retry_at)),
            RowState::New if self.is_head_start(next_retry_at - written_at) => now,
            // Its turn comes when its key is free, which the claim looks up.
            RowState::Blocked => now,
            _ => next_retry_at,
        };
        match row.deliver_at.filter(|deliver_at| *deliver_at > now) {
            Some(deliver_at) if deliver_at == next_retry_at => ClaimAction::Leave(Some(deliver_at)),
            Some(deliver_at) => ClaimAction::Postpone(deliver_at),
            None if due_at > now => ClaimAction::Leave(Some(due_at)),
            None if row.has_expired(self.policies.unloaded.ttl, now) => ClaimAction::Settle(Settlement::expired(row)),
            None => ClaimAction::Send,
        }
    }

    /// Whether a new row that is due this long after its creation goes at once.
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

    /// Without a `last_error`, a row that has spent a retry would count as leased.
    pub fn postpone(&self, row: &Row, until: Time) -> Change {
        let reason = || format!("{}: waits for its deliver_at", Cause::NotStarted);
        Change::waiting(row, Some(until), (row.state != RowState::New).then(reason))
    }

    /// Takes a row that waits for its ordering key out of the poller's way, until its TTL ends.
    pub fn block(&self, row: &Row, now: Time) -> Change {
        let last_error = format!("{}: waits for another row with its ordering key", Cause::Blocked);
        let until = row.expiry(self.policies.unloaded.ttl).unwrap_or(now + BLOCKED_WITHOUT_TTL);
        Change::waiting(row, Some(until), Some(last_error))
    }

    /// A row whose last try ended in a lapsed lease may be what killed that process.
    pub fn must_go_alone(&self, row: &Row) -> bool {
        row.state == RowState::Leased && row.retry_count as usize > self.policies.fewest_retries
    }

    /// Leaves `next_retry_at` alone: a time written in the wrong zone would park the row once that is fixed.
    fn hold_for_zone(&self, row: &Row, offset: TimeDelta) -> Settlement {
        let last_error = format!(
            "{}puts this new row's created_at {} from the database's clock; \
             set database.time_zone to the zone that the application writes in",
            zone_mark(self.zone),
            format_offset(offset)
        );
        Settlement {
            disposition: Disposition::Held,
            cause: Some(Cause::ZoneMismatch),
            change: Change::waiting(row, None, Some(last_error)),
        }
    }
}
