//! Order per key, once as the table shows it and once as the receiver saw it.

use std::collections::HashMap;

use super::Report;
use super::attempt::Attempt;
use crate::chaos::history::{Fate, History, Recipient, RowId, Time, Write};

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
        attempts.sort_by_key(|attempt| attempt.claim.at);
        check_claims(&rows, &attempts, history, report);
        check_requests(&attempts, history, report);
    }
}

fn check_claims(rows: &[RowId], attempts: &[&Attempt], history: &History, report: &mut Report) {
    for pair in attempts.windows(2).filter(|pair| pair[0].row != pair[1].row && pair[1].claim.at < pair[0].ended()) {
        report.violation("two rows of a key were leased at once", Some(pair[1].row), format!("({})", pair[0].row));
    }
    let end_of = |row| Some(history.changes.get(row)?.iter().find(|change| change.has_ended())?.at);
    let lives: Vec<_> = rows.iter().map(|row| (*row, &history.writes[row], end_of(row))).collect();
    for attempt in attempts {
        let skipped = lives.iter().take_while(|(row, ..)| *row < attempt.row).find(|(_, write, end)| {
            committed_before(write, attempt.began()) && end.is_none_or(|end| end > attempt.claim.at)
        });
        if let Some((lower, ..)) = skipped {
            report.violation("a row was claimed before a lower id had ended", Some(attempt.row), format!("({lower})"));
        }
    }
}

fn check_requests(attempts: &[&Attempt], history: &History, report: &mut Report) {
    let mut sent: Vec<_> = attempts
        .iter()
        .flat_map(|attempt| attempt.resent.into_iter().chain(attempt.request).map(move |request| (attempt, request)))
        .collect();
    sent.sort_by_key(|(_, request)| request.at);
    for (index, (attempt, request)) in sent.iter().enumerate() {
        let mut blame = |what: &'static str, other: &Attempt| {
            if attempt.frozen_in_mid_send(history).is_some() {
                report.tally(format!("frozen in mid-send: {what}"));
            } else {
                report.violation(what, Some(attempt.row), format!("({})", other.row));
            }
        };
        let earlier = || sent[..index].iter().rev();
        // A request that its relay has given up on no longer counts as in flight.
        if let Some((other, _)) = earlier().find(|(other, its)| request.at < other.ended().min(its.at + its.delay)) {
            blame("two requests of a key were in flight at once", other);
        }
        let higher = || earlier().map(|(other, _)| other).filter(|other| other.row > attempt.row);
        match higher().find(|other| committed_before(attempt.write, other.began())) {
            Some(other) => blame("a request came after that of a higher id", other),
            None if higher().next().is_some() => report.tally(OVERTAKEN),
            None => {}
        }
    }
}

fn committed_before(write: &Write, time: Time) -> bool {
    matches!(write.fate, Fate::Committed(at) if at < time)
}
