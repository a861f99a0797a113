//! The database's clock between two readings. The relay's own wall clock decides nothing.

use std::time::{Duration, Instant};

use chrono::Utc;
use parking_lot::Mutex;

use crate::row::Time;

/// How fast two clocks may drift apart, as a divisor of the time passed. It lets a vaguer reading
/// replace a sharper one in time.
const DRIFT: u32 = 100;

#[derive(Default)]
pub(in crate::store) struct Clock(Mutex<Option<Reading>>);

struct Reading {
    time: Time,
    at: Instant,
    round_trip: Duration,
}

impl Clock {
    /// A reading that took long, as when the process was frozen during it, says little and is passed over.
    pub fn set(&self, time: Time, asked: Instant) {
        let round_trip = asked.elapsed();
        let mut reading = self.0.lock();
        if reading.as_ref().is_none_or(|last| round_trip <= last.round_trip + last.at.elapsed() / DRIFT) {
            *reading = Some(Reading { time, at: Instant::now(), round_trip });
        }
    }

    pub fn now(&self) -> Time {
        self.0.lock().as_ref().map_or_else(Utc::now, |reading| reading.time + reading.at.elapsed())
    }
}
