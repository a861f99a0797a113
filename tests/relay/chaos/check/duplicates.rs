//! An accepted message that its relay did not record as SENT is what makes a duplicate. Each needs a fault that
//! hit that very request, or that very relay: before its claim's commit, or between the reply and the end of the lease.

use std::time::Duration;

use super::attempt::Attempt;
use super::{Report, SLACK};
use crate::chaos::history::FaultKind::*;
use crate::chaos::history::{Answer, Change, Fault, History, Request, Time};

/// A settle queues behind the one before it, and gives way to each relay's claims that lock its row.
const CLAIMS_BEFORE_A_SETTLE: u32 = 5;
/// The `wait_timeout` of a relay's sessions.
const LONGEST_LOCK: Duration = Duration::from_secs(5);

pub fn check(attempt: &Attempt, history: &History, report: &mut Report) {
    if let Some(first) = attempt.resent {
        report.tally(format!("resends after {:?}", first.answer));
        if first.answer == Answer::ReplyLost {
            account_for(Some(format!("{:?}", first.answer)), attempt, history, report);
        }
    }
    let Some(request) = attempt.request.filter(|request| request.answer.is_accepted()) else { return };
    // With no change after its lease, the row was deleted or is reported as never having ended.
    let is_last = attempt.lease.is_some_and(|lease| history.changes_of(attempt.row).iter().all(|it| it.at <= lease.at));
    if is_last || attempt.result.is_some_and(|result| result.status == "SENT") {
        return;
    }
    let explanation = if request.answer == Answer::Accepted {
        let kind = |fault: &Fault| format!("{:?}", fault.kind);
        match (attempt.result, attempt.lease) {
            (Some(_), _) => attempt.timed_out_in(history).map(kind),
            (None, Some(lease)) => kept_from_settling(attempt, lease, request, history).map(kind),
            (None, None) => attempt.lost_in(history).map(|fault| kind(fault) + ", before the claim's commit"),
        }
    } else {
        Some(format!("{:?}", request.answer))
    };
    account_for(explanation, attempt, history, report);
}

fn account_for(explanation: Option<String>, attempt: &Attempt, history: &History, report: &mut Report) {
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
fn kept_from_settling<'a>(
    attempt: &Attempt<'a>,
    lease: &Change,
    request: &Request,
    history: &'a History,
) -> Option<&'a Fault> {
    // The claim's own duration shows how slow the machine was just then.
    let slack = SLACK + (lease.at - attempt.began).to_std().unwrap_or_default() * CLAIMS_BEFORE_A_SETTLE;
    let is_its_kill = |fault: &&Fault| fault.kind == Kill && fault.hits(request.slot) && fault.from >= attempt.began;
    let mut unable_until = request.at + request.delay;
    let mut last = attempt.frozen_in_mid_send(history);
    loop {
        let begun = || history.faults.iter().filter(move |fault| fault.from <= unable_until + slack);
        if let Some(kill) = begun().find(is_its_kill) {
            return Some(kill);
        }
        if last.is_some() && unable_until + slack >= lease.lease_end() {
            return last;
        }
        let hindrances = begun().filter_map(|fault| Some((hinders_until(fault, attempt)?, fault)));
        let (until, next) = hindrances.filter(|(until, _)| *until > unable_until).max_by_key(|(until, _)| *until)?;
        unable_until = until;
        last = Some(next).filter(|next| next.hits(request.slot)).or(last);
    }
}

fn hinders_until(fault: &Fault, attempt: &Attempt) -> Option<Time> {
    match fault.kind {
        Kill | Outage | Flapping | Poison => None,
        _ if fault.hits(attempt.slot) => Some(fault.until),
        // Another relay may have been stopped in a claim that had locked this row to look at it.
        Freeze | FreezePastLease | StallOpenConnections | Stall | StallPastLease if fault.from >= attempt.began => {
            Some(fault.until.min(fault.from + LONGEST_LOCK))
        }
        _ => None,
    }
}
