//! Tells a wrong `database.time_zone` from the `created_at` of rows that are known to be new.

use std::ops::RangeInclusive;

use chrono::TimeDelta;

use super::{Row, Time};

const OFFSET_STEP: TimeDelta = TimeDelta::minutes(15);
const TOLERANCE: TimeDelta = TimeDelta::minutes(1);
/// From UTC-12 to UTC+14.
const WIDEST_OFFSET: TimeDelta = TimeDelta::hours(26);

/// What is known of when the rows of a claim were committed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Newness {
    Unknown,
    /// The binlog showed them being committed at this time.
    CommittedAt(Time),
    /// At `polled_at` the due rows lay between these two times. A row that was due then, but outside them, came later.
    Polled {
        polled_at: Time,
        earliest_due: Time,
        latest_due: Time,
    },
}

impl Newness {
    /// Takes in the first and last due times that a poll saw. A poll that may already see a row from a wrong zone
    /// proves nothing about that row, so it does not replace an earlier one.
    pub fn after_poll(self, polled_at: Time, due: Option<(Time, Time)>) -> Self {
        let (earliest_due, latest_due) = due.unwrap_or((polled_at, polled_at));
        let unremarkable = polled_at - earliest_due < OFFSET_STEP - TOLERANCE * 3;
        if unremarkable || self == Self::Unknown { Self::Polled { polled_at, earliest_due, latest_due } } else { self }
    }

    pub(super) fn zone_offset(self, row: &Row, now: Time) -> Option<TimeDelta> {
        let due_at = row.next_retry_at.unwrap_or(row.created_at);
        let since = match self {
            Self::CommittedAt(time) => return zone_offset(row.created_at, time..=time),
            Self::Polled { polled_at, earliest_due, latest_due }
                if due_at <= polled_at && !(earliest_due..=latest_due).contains(&due_at) =>
            {
                polled_at
            }
            // Nothing is known, but no row is from the future.
            _ if row.created_at <= now => return None,
            Self::Polled { polled_at, .. } => polled_at,
            Self::Unknown => now,
        };
        zone_offset(row.created_at, since.min(now)..=now)
    }
}

/// The whole zone offset that separates `created_at` from the span in which the row was really written.
pub fn zone_offset(created_at: Time, written: RangeInclusive<Time>) -> Option<TimeDelta> {
    let written = *written.start() - TOLERANCE..=*written.end() + TOLERANCE;
    if written.contains(&created_at) {
        return None;
    }
    let steps = -(*written.end() - created_at).num_seconds().div_euclid(OFFSET_STEP.num_seconds());
    let offset = TimeDelta::seconds(steps * OFFSET_STEP.num_seconds());
    (offset.abs() <= WIDEST_OFFSET && written.contains(&(created_at - offset))).then_some(offset)
}

/// As in `+09:00`.
pub fn format_offset(offset: TimeDelta) -> String {
    let sign = if offset < TimeDelta::zero() { '-' } else { '+' };
    format!("{sign}{:02}:{:02}", offset.num_hours().abs(), offset.num_minutes().abs() % 60)
}
