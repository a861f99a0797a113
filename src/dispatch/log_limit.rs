//! Keeps an incident from flooding the log: the first few lines of a kind are written, and the others are counted.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tracing::Level;

use crate::{logging::log_at, row::Cause};

const FIRST_LINES: u64 = 10;
/// How often the counts are to be flushed.
pub const INTERVAL: Duration = Duration::from_secs(10);

/// For one destination.
#[derive(Default)]
pub struct LogLimit(Mutex<HashMap<LineKind, Lines>>);

#[derive(PartialEq, Eq, Hash)]
struct LineKind {
    level: Level,
    outcome: &'static str,
    cause: Option<Cause>,
}

struct Lines {
    still_allowed: u64,
    left_out: u64,
}

impl LogLimit {
    /// The level to write the line at: DEBUG once there have been enough of its kind.
    pub fn level(&self, level: Level, outcome: &'static str, cause: Option<Cause>) -> Level {
        let mut kinds = self.0.lock();
        let lines = kinds.entry(LineKind { level, outcome, cause });
        let lines = lines.or_insert(Lines { still_allowed: FIRST_LINES, left_out: 0 });
        if lines.still_allowed == 0 {
            lines.left_out += 1;
            return Level::DEBUG;
        }
        lines.still_allowed -= 1;
        level
    }

    /// Logs the counts. A kind gets lines again after an interval in which none was left out.
    pub fn flush(&self, destination: &str) {
        self.0.lock().retain(|&LineKind { level, outcome, cause }, lines| {
            let (rows, cause) = (std::mem::take(&mut lines.left_out), cause.map(tracing::field::display));
            if rows > 0 {
                log_at!(level, rows, %outcome, %destination, cause, "more rows went the same way");
            }
            rows > 0
        });
    }
}
