//! Converts between instants and the wall-clock values of one column.
//!
//! When daylight saving ends, an hour's values occur twice. Which instant one means follows from what is
//! known: a row was not written in the future, and is not due before it was written.

use std::fmt;

use chrono::{DurationRound, MappedLocalTime, NaiveDateTime, Offset, TimeDelta, TimeZone};
use chrono_tz::Tz;

use crate::{row::Time, store::sql::time_literal};

/// How far a writer's clock may run ahead of the database's.
const SKEW: TimeDelta = TimeDelta::minutes(1);

#[derive(Debug, Clone)]
pub(in crate::store) struct TimeColumn {
    pub name: String,
    /// UTC for a TIMESTAMP, which the session converts.
    pub zone: Tz,
    pub is_datetime: bool,
    /// The smallest step that the column holds.
    pub tick: TimeDelta,
    /// The last instant that the column holds.
    pub end: Time,
    pub nullable: bool,
}

impl fmt::Display for TimeColumn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl TimeColumn {
    pub fn wall(&self, time: Time) -> NaiveDateTime {
        time.min(self.end).with_timezone(&self.zone).naive_local()
    }

    pub fn literal(&self, time: Time) -> String {
        time_literal(self.wall(time))
    }

    /// As [`TimeColumn::literal`], whatever offset the session's zone has.
    pub fn literal_for_any_session(&self, time: Time) -> String {
        if self.is_datetime {
            return self.literal(time);
        }
        format!("FROM_UNIXTIME({})", time.min(self.end).format("%s%.6f"))
    }

    /// Rounds up, so that no lease or wait is cut short.
    pub fn ceiling(&self, time: Time) -> Time {
        time.duration_round_up(self.tick).unwrap_or(time)
    }

    /// The value for a write at `now`: one that the column holds exactly, and later than `previous`.
    pub fn stamp(&self, previous: Option<Time>, now: Time) -> Time {
        let now = now.duration_trunc(self.tick).unwrap_or(now);
        previous.filter(|previous| *previous < self.end).map_or(now, |previous| now.max(previous + self.tick))
    }

    /// The greatest value that can mean `now` or earlier. In a repeated hour that is later than the clock shows.
    pub fn latest_wall(&self, now: Time) -> NaiveDateTime {
        let wall = self.wall(now);
        let (first, second) = self.instants(wall);
        if now >= second { wall + (second - first) } else { wall }
    }

    /// The instant of something that has happened.
    pub fn past(&self, wall: NaiveDateTime, now: Time) -> Time {
        let (first, second) = self.instants(wall);
        if second <= now + SKEW { second } else { first }
    }

    /// The instant of something planned at `written`.
    pub fn planned(&self, wall: NaiveDateTime, written: Time) -> Time {
        let (first, second) = self.instants(wall);
        if first >= written - SKEW { first } else { second }
    }

    /// The instant of a TTL's end: of two readings the later, so that no row expires early.
    pub fn deadline(&self, wall: NaiveDateTime) -> Time {
        self.instants(wall).1
    }

    fn instants(&self, wall: NaiveDateTime) -> (Time, Time) {
        match self.zone.from_local_datetime(&wall) {
            MappedLocalTime::Single(time) => (time.to_utc(), time.to_utc()),
            MappedLocalTime::Ambiguous(first, second) => (first.to_utc(), second.to_utc()),
            // A skipped hour: the writer added a delay to its wall clock under the earlier offset.
            MappedLocalTime::None => {
                let time = (wall - self.zone.offset_from_utc_datetime(&(wall - TimeDelta::days(1))).fix()).and_utc();
                (time, time)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn new_york() -> TimeColumn {
        TimeColumn {
            name: "t".into(),
            zone: chrono_tz::America::New_York,
            is_datetime: true,
            tick: TimeDelta::seconds(1),
            end: Time::MAX_UTC,
            nullable: false,
        }
    }

    #[test]
    fn a_wait_across_a_daylight_saving_change_ends_on_time_and_is_polled() {
        let column = new_york();
        for change in ["2027-03-14T07:00:00Z", "2027-11-07T06:00:00Z"] {
            let change: Time = change.parse().unwrap();
            for (start, wait) in
                (-4000..4000).step_by(13).flat_map(|start| [0, 1, 45, 300, 1800].map(|wait| (start, wait)))
            {
                let written = change + TimeDelta::seconds(start);
                let due = written + TimeDelta::seconds(wait);
                for now in [written, due, due + TimeDelta::minutes(5)] {
                    assert_eq!(column.past(column.wall(written), now), written);
                    assert_eq!(column.planned(column.wall(due), written), due);
                    assert!(now < due || column.wall(due) <= column.latest_wall(now));
                }
            }
        }
    }

    #[test]
    fn stamps_within_one_tick_still_increase() {
        let now: Time = "2027-01-01T00:00:00.7Z".parse().unwrap();
        let first = new_york().stamp(None, now);
        assert_eq!(first.to_rfc3339(), "2027-01-01T00:00:00+00:00");
        assert_eq!(new_york().stamp(Some(first), now), first + TimeDelta::seconds(1));
    }
}
