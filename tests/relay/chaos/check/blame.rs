//! Bad rows hold up no good one, and an outage ends no row.

use super::attempt::Attempt;
use super::{Report, SLACK};
use crate::chaos::history::{Answer, Fate, FaultKind, History, Recipient};
use crate::chaos::receiver::is_poison;

pub const PROMPT: &str = "good rows that went promptly among poison ones";

pub fn check(attempts: &[Attempt], history: &History, report: &mut Report) {
    check_good_rows(history, report);
    for attempts in attempts.chunk_by(|a, b| a.row == b.row) {
        // Only these can have spent a retry: a lapsed lease does, and a hand-back does not.
        let counts = |attempt: &&Attempt| match attempt.result {
            Some(result) => result.has_ended() || result.retry_count > attempt.retry_count,
            None => attempt.lease.is_some(),
        };
        let was_down =
            |attempt: &Attempt| attempt.request.is_some_and(|it| it.in_outage && it.answer != Answer::DeadToken);
        let has_failed = history.table.get(&attempts[0].row).is_some_and(|status| status == "FAILED");
        report.require(
            !(has_failed && attempts.iter().filter(counts).all(was_down)),
            "an outage ended a row",
            attempts[0].row,
        );
    }
}

fn check_good_rows(history: &History, report: &mut Report) {
    let of_kind = |kind| history.faults.iter().filter(move |fault| fault.kind == kind);
    for (&row, write) in history.writes.iter().filter(|(row, _)| !is_poison(**row)) {
        let Fate::Committed(committed_at) = write.fate else { continue };
        let limit = committed_at + SLACK * 2;
        if !of_kind(FaultKind::Poison).any(|poison| poison.from <= committed_at && limit <= poison.until)
            || of_kind(FaultKind::SlowMachine).any(|slow| slow.overlaps(committed_at, limit))
        {
            continue;
        }
        // A row may wait for its key with no mark.
        let waits_for_its_key = || {
            let mut lower = history.writes.range(..row).filter(|(_, lower)| lower.recipient == write.recipient);
            matches!(write.recipient, Recipient::Key(_))
                && lower.any(|(lower, _)| history.end_of(*lower).is_some_and(|end| end > limit - SLACK))
        };
        // The first change is a lease, a result, or the mark that the row waits for its key. With none, it was deleted.
        match history.changes_of(row).first() {
            Some(first) if first.at > limit => {
                report.require(waits_for_its_key(), "poison rows held up a good one", row)
            }
            Some(_) => report.tally(PROMPT),
            None => {}
        }
    }
}
