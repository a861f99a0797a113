//! Tells a wrong `database.time_zone` from the `created_at` of rows that are known to be new.

use std::{collections::BTreeMap, ops::RangeInclusive};

use chrono::TimeDelta;
use chrono_tz::Tz;

use super::{Cause, Row, RowState, Time};

const OFFSET_STEP: TimeDelta = TimeDelta::minutes(15);
const TOLERANCE: TimeDelta = TimeDelta::minutes(1);
const SLOW_TRANSACTION: TimeDelta = TimeDelta::minutes(10);
const MOST_VOTES: i64 = 100;
/// From UTC-12 to UTC+14.
const WIDEST_OFFSET: TimeDelta = TimeDelta::hours(26);

/// What is known of when the rows of a claim were committed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CommitTime {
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

impl CommitTime {
    /// Takes in the first and last due times that a poll saw. A poll that may already see a row from a wrong zone
    /// proves nothing about that row, so it does not replace an earlier one.
    pub fn after_poll(self, polled_at: Time, due: Option<(Time, Time)>) -> Self {
        let (earliest_due, latest_due) = due.unwrap_or((polled_at, polled_at));
        let unremarkable = polled_at - earliest_due < OFFSET_STEP - TOLERANCE * 3;
        if unremarkable || self == Self::Unknown { Self::Polled { polled_at, earliest_due, latest_due } } else { self }
    }

    /// How far the row's `created_at` is from the time at which it was really written, if that is known.
    pub fn shift(self, row: &Row, now: Time) -> Option<TimeDelta> {
        let due_at = row.next_retry_at.unwrap_or(row.created_at);
        let written = match self {
            _ if row.state != RowState::New => return None,
            Self::CommittedAt(time) => time..=time,
            Self::Polled { polled_at, earliest_due, latest_due }
                if due_at <= polled_at && !(earliest_due..=latest_due).contains(&due_at) =>
            {
                polled_at.min(now)..=now
            }
            Self::Polled { .. } if (row.created_at - now).abs() <= TOLERANCE => now..=now,
            // Nothing is known, but no row is from the future.
            _ if row.created_at <= now + TOLERANCE => return None,
            Self::Polled { polled_at, .. } => polled_at.min(now)..=now,
            Self::Unknown => now..=now,
        };
        zone_offset(row.created_at, written.clone()).or(Some(row.created_at - *written.end()))
    }
}

/// A wrong zone shifts every new row by the same whole offset. So it is suspected only while new rows agree.
#[derive(Debug, Default)]
pub struct ZoneGuard {
    suspicion: Option<Suspicion>,
    is_cleared: bool,
}

#[derive(Debug, Clone, Copy)]
struct Suspicion {
    offset: TimeDelta,
    /// Rows that agree, less those that differ. One backdated row must not free a thousand to expire.
    votes: i64,
}

impl Suspicion {
    /// A slow transaction makes a row look older still.
    fn explains(&self, shift: TimeDelta) -> bool {
        (self.offset - SLOW_TRANSACTION..=self.offset + TOLERANCE).contains(&shift)
    }
}

impl ZoneGuard {
    /// Takes in the shifts of one claim's new rows.
    pub fn observe(&mut self, shifts: impl Iterator<Item = TimeDelta> + Clone) {
        if shifts.clone().any(|shift| shift.abs() <= TOLERANCE) {
            *self = Self { suspicion: None, is_cleared: true };
            return;
        }
        let mut counts = BTreeMap::new();
        for offset in shifts.clone().filter_map(whole_offset) {
            *counts.entry(offset).or_insert(0) += 1;
        }
        let commonest = counts.iter().max_by_key(|(_, count)| **count).map(|(offset, _)| *offset);
        let Some(mut suspicion) = self.suspicion.or(commonest.map(|offset| Suspicion { offset, votes: 0 })) else {
            return;
        };
        let agreeing = counts.get(&suspicion.offset).copied().unwrap_or(0);
        let differing = shifts.filter(|shift| !suspicion.explains(*shift)).count() as i64;
        suspicion.votes = (suspicion.votes + agreeing - differing).min(MOST_VOTES);
        *self = Self { suspicion: Some(suspicion).filter(|it| it.votes > 0), is_cleared: suspicion.votes <= 0 };
    }

    /// The suspected offset, if it explains a row with this shift.
    pub fn wrong_zone(&self, shift: TimeDelta) -> Option<TimeDelta> {
        self.suspicion.filter(|suspicion| suspicion.explains(shift)).map(|suspicion| suspicion.offset)
    }

    /// Whether new rows have cleared the zone of suspicion since the last call.
    pub fn take_cleared(&mut self) -> bool {
        std::mem::take(&mut self.is_cleared)
    }
}

/// How the `last_error` of a row starts that is held under this zone. Under another zone it is free again.
pub fn zone_mark(zone: Tz) -> String {
    format!("{}: {zone} ", Cause::ZoneMismatch)
}

fn whole_offset(shift: TimeDelta) -> Option<TimeDelta> {
    zone_offset(Time::UNIX_EPOCH + shift, Time::UNIX_EPOCH..=Time::UNIX_EPOCH)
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

/// How far the zone's clocks are ahead of UTC at that time.
pub fn offset_of(zone: Tz, time: Time) -> TimeDelta {
    time.with_timezone(&zone).naive_local() - time.naive_utc()
}

/// As in `+09:00`.
pub fn format_offset(offset: TimeDelta) -> String {
    let sign = if offset < TimeDelta::zero() { '-' } else { '+' };
    format!("{sign}{:02}:{:02}", offset.num_hours().abs(), offset.num_minutes().abs() % 60)
}
