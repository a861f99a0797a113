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
    /// The binlog showed them being committed, at this time or later.
    CommittedSince(Time),
    /// At `polled_at` no pending row was due before `earliest_due`, so one that is came later.
    Polled {
        polled_at: Time,
        earliest_due: Time,
    },
}

impl Newness {
    /// Takes in a poll's finding. A poll that already sees a row from a wrong zone proves nothing about it.
    pub fn after_poll(self, polled_at: Time, earliest_due: Option<Time>) -> Self {
        let earliest_due = earliest_due.map_or(polled_at, |due| due.min(polled_at));
        let unremarkable = polled_at - earliest_due < OFFSET_STEP - TOLERANCE * 3;
        if unremarkable { Self::Polled { polled_at, earliest_due } } else { self }
    }

    pub(super) fn zone_offset(self, row: &Row, now: Time) -> Option<TimeDelta> {
        let since = match self {
            Self::CommittedSince(since) => since,
            Self::Polled { polled_at, earliest_due } if row.next_retry_at.unwrap_or(row.created_at) < earliest_due => {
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
