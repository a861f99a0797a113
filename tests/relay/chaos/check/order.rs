//! Order per key, once as the table shows it and once as the receiver saw it.

use std::collections::HashMap;

use super::Report;
use super::attempt::Attempt;
use crate::chaos::history::{Answer, Fate, History, Recipient, Request, RowId, Time, Write};

pub const OVERTAKEN: &str = "requests that followed a higher id's because their row committed late";

pub fn check(attempts: &[Attempt], history: &History, report: &mut Report) {
    let mut keys: HashMap<usize, (Vec<RowId>, Vec<&Attempt>)> = HashMap::new();
    for (&row, write) in &history.writes {
        if let Recipient::Key(key) = write.recipient {
            keys.entry(key).or_default().0.push(row);
        }
    }
    for attempt in attempts {
        if let Recipient::Key(key) = attempt.write.recipient {
            keys.entry(key).or_default().1.push(attempt);
        }
    }
    for (rows, mut attempts) in keys.into_values() {
        attempts.sort_by_key(|attempt| attempt.seen_at);
        check_leases(&attempts, report);
        check_claims(&rows, &attempts, history, report);
        check_requests(&attempts, history, report);
    }
}

fn check_leases(attempts: &[&Attempt], report: &mut Report) {
    let mut leases: Vec<_> = attempts.iter().filter_map(|attempt| Some((attempt, attempt.lease?))).collect();
    leases.sort_by_key(|(_, lease)| lease.at);
    for ((first, _), (second, lease)) in leases.iter().zip(leases.iter().skip(1)) {
        if first.row != second.row && lease.at < first.ended() {
            report.violation("two rows of a key were leased at once", Some(second.row), format!("({})", first.row));
        }
    }
}

/// A row's turn comes when each lower id has ended, or was accepted earlier in the same run.
fn check_claims(rows: &[RowId], attempts: &[&Attempt], history: &History, report: &mut Report) {
    let lives: Vec<_> = rows.iter().map(|row| (*row, &history.writes[row], history.end_of(*row))).collect();
    for attempt in attempts {
        let first_request = attempt.requests().next().map(|request| request.at);
        let Some(at) = first_request.or(attempt.lease.map(|lease| lease.at)) else { continue };
        let is_in_its_run = |lower: RowId| {
            let last = attempts.iter().rfind(|it| it.row == lower && it.slot == attempt.slot && it.seen_at < at);
            last.is_some_and(|it| {
                it.lease.is_none()
                    && it.request.is_some_and(|its| its.answer == Answer::Accepted && attempt.began <= its.at)
            })
        };
        let skipped = lives.iter().take_while(|(row, ..)| *row < attempt.row).find(|(lower, write, end)| {
            committed_before(write, attempt.began) && end.is_none_or(|end| end > at) && !is_in_its_run(*lower)
        });
        if let Some((lower, ..)) = skipped {
            report.violation("a row was claimed before a lower id had ended", Some(attempt.row), format!("({lower})"));
        }
    }
}

type Sent<'a> = (&'a Attempt<'a>, &'a Request);

fn check_requests(attempts: &[&Attempt], history: &History, report: &mut Report) {
    let mut sent: Vec<Sent> =
        attempts.iter().flat_map(|attempt| attempt.requests().map(move |request| (*attempt, request))).collect();
    sent.sort_by_key(|(_, request)| request.at);
    let is_lost = |attempt: &Attempt| attempt.lost_in(history).is_some();
    for (index, &(attempt, request)) in sent.iter().enumerate() {
        let (earlier, later) = (&sent[..index], &sent[index + 1..]);
        let mut judge = |what: &'static str, other: &Attempt, is_explained: bool| {
            if is_explained {
                report.tally(format!("after a lost transaction: {what}"));
            } else if attempt.frozen_in_mid_send(history).is_some() {
                report.tally(format!("frozen in mid-send: {what}"));
            } else {
                report.violation(what, Some(attempt.row), format!("({})", other.row));
            }
        };
        // A request that its relay has given up on no longer counts as in flight.
        for (other, _) in earlier.iter().filter(|(other, its)| request.at < other.ended().min(its.at + its.delay)) {
            let is_explained =
                (other.slot != attempt.slot || other.result.is_none()) && (is_lost(other) || is_lost(attempt));
            judge("two requests of a key were in flight at once", other, is_explained);
        }

        let is_ahead = |other: &Attempt| other.row > attempt.row && committed_before(attempt.write, other.began);
        let Some(first_ahead) = earlier.iter().position(|(other, _)| is_ahead(other)) else {
            if earlier.iter().any(|(other, _)| other.row > attempt.row) {
                report.tally(OVERTAKEN);
            }
            continue;
        };
        // Only a repeat may go back, so first deliveries are in order.
        let repeats_a_lost_run = deliveries(&earlier[..first_ahead])
            .any(|first| first.row == attempt.row && (is_lost(first) || is_lost(attempt)));
        judge("a request came after that of a higher id", earlier[first_ahead].0, repeats_a_lost_run);

        // The rest of the run must follow again, unless it has expired or failed by then.
        let is_left_out = |other: &&Attempt| {
            is_ahead(other)
                && history.table.get(&other.row).is_some_and(|status| status == "SENT")
                && deliveries(later).all(|again| again.row < other.row)
        };
        if let Some(other) = deliveries(earlier).find(is_left_out).filter(|_| request.answer.is_accepted()) {
            judge("a repeat left a key on an older row", other, false);
        }
    }
}

fn deliveries<'a>(sent: &[Sent<'a>]) -> impl Iterator<Item = &'a Attempt<'a>> {
    sent.iter().filter(|(_, request)| request.answer.is_accepted()).map(|(attempt, _)| *attempt)
}

fn committed_before(write: &Write, time: Time) -> bool {
    matches!(write.fate, Fate::Committed(at) if at < time)
}
