//! An accepted message that its relay did not record as SENT is what makes a duplicate. Each needs a fault that
//! hit that very request, or that very relay between the reply and the end of the lease.

use super::attempt::Attempt;
use super::{Report, SLACK};
use crate::chaos::history::{Answer, Fault, FaultKind, History, Request};

pub fn check(attempt: &Attempt, history: &History, report: &mut Report) {
    let Some(request) = attempt.request.filter(|request| request.answer.is_accepted()) else { return };
    // With no next change, the row was deleted or is reported as never having ended.
    if attempt.next.is_none() || attempt.result().is_some_and(|result| result.status == "SENT") {
        return;
    }
    let explanation = if request.answer == Answer::Accepted {
        let fault = match attempt.result() {
            Some(_) => attempt.timed_out_in(history),
            None => kept_from_settling(attempt, request, history),
        };
        fault.map(|fault| format!("{:?}", fault.kind))
    } else {
        Some(format!("{:?}", request.answer))
    };
    let copies = history.requests[&attempt.row].iter().filter(|other| other.answer.is_accepted());
    let is_duplicated = copies.count() > 1;
    match (explanation, is_duplicated) {
        (Some(fault), true) => report.tally(format!("duplicates explained by {fault}")),
        (Some(_), false) => report.tally("rows accepted once, unknown to the relay, that ended otherwise than SENT"),
        (None, true) => report.violation("no fault explains a duplicate", Some(attempt.row), ""),
        (None, false) => report.violation("no fault explains a lost result", Some(attempt.row), ""),
    }
}

/// Follows the faults that left the relay no healthy moment after the reply. Returns the one that killed it,
/// or that lasted to the end of the lease. So a cut connection or a brief freeze explains nothing by itself.
fn kept_from_settling<'a>(attempt: &Attempt<'a>, request: &Request, history: &'a History) -> Option<&'a Fault> {
    let faults = || history.faults.iter().filter(|fault| fault.hits(request.slot) && fault.kind != FaultKind::Outage);
    let kills = || faults().filter(|fault| fault.kind == FaultKind::Kill && fault.from >= attempt.began());
    let mut unable_until = request.at + request.delay;
    let mut last = attempt.frozen_in_mid_send(history);
    loop {
        if let Some(kill) = kills().find(|kill| kill.from <= unable_until + SLACK) {
            return Some(kill);
        }
        if last.is_some() && unable_until + SLACK >= attempt.lease_end() {
            return last;
        }
        let next = faults().filter(|fault| fault.kind != FaultKind::Kill && fault.from <= unable_until + SLACK);
        let next = next.filter(|fault| fault.until > unable_until).max_by_key(|fault| fault.until)?;
        (unable_until, last) = (next.until, Some(next));
    }
}
