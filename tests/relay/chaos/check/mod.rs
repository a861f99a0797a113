//! Compares what the application wrote, what the relays did to the table, and what the destination received.

mod application;
mod attempt;
mod blame;
mod duplicates;
mod order;
mod report;
mod rows;

use std::time::Duration;

use self::report::Report;
pub use self::{
    attempt::{CUT_UNDER_HOLD, LEASED, WRITTEN_ONCE},
    blame::PROMPT,
    order::OVERTAKEN,
};
use super::history::{FaultKind, History};

/// What a healthy relay on a busy machine gets to write a result, or to come back after a fault.
const SLACK: Duration = Duration::from_secs(2);

pub fn check(history: &History) -> Report {
    let mut report = Report::new(history);
    for fault in &history.faults {
        report.tally(format!("faults: {:?}", fault.kind));
        if fault.kind != FaultKind::SlowMachine {
            report.tally("faults injected");
        }
    }
    for exit in &history.unplanned_exits {
        report.violation("a relay exited by itself", None, exit);
    }

    let attempts = attempt::reconstruct(history, &mut report);
    rows::check(history, &mut report);
    for attempt in &attempts {
        attempt.check_claim(history, &mut report);
        attempt.check_timing(history, &mut report);
        attempt.check_result(history, &mut report);
        duplicates::check(attempt, history, &mut report);
    }
    order::check(&attempts, history, &mut report);
    blame::check(&attempts, history, &mut report);
    application::check(history, &mut report);
    report
}
