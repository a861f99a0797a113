//! Each row's end, and each step that a relay took it through.

use std::time::Duration;

use super::{Report, SLACK};
use crate::chaos::history::{Change, Fate, History, Recipient, RowId, Write};
use crate::chaos::{BACKOFF, LEASE};

pub fn check(history: &History, report: &mut Report) {
    for (&row, write) in &history.writes {
        check_end(history, row, write, report);
    }
    for &row in history.requests.keys() {
        let may_exist = history.writes.get(&row).is_some_and(|write| write.fate != Fate::RolledBack);
        report.require(may_exist, "a row was sent that was never committed", row);
    }
    for (&row, changes) in &history.changes {
        let befores = std::iter::once(None).chain(changes.iter().map(Some));
        for (before, change) in befores.zip(changes) {
            check_step(row, before, change, report);
            if change.status == "EXPIRED" {
                // A row also expires if its next try would be too late.
                let is_time = change.at + BACKOFF[BACKOFF.len() - 1] >= history.writes[&row].expires_at;
                report.require(is_time, "a row expired early", row);
            }
        }
    }
}

fn check_end(history: &History, row: RowId, write: &Write, report: &mut Report) {
    report.tally(match write.fate {
        Fate::Committed(_) => "rows committed",
        Fate::RolledBack => "rows rolled back",
        Fate::Unknown => "rows whose COMMIT got no answer",
    });
    let member_left = matches!(write.recipient, Recipient::Member(member) if history.deleted_members.contains(&member));
    match (history.table.get(&row), write.fate) {
        (Some(status), _) => {
            report.tally(format!("rows {status}"));
            report.require(status != "PENDING", "a committed row never ended", row);
            let last_change = history.changes.get(&row).and_then(|changes| changes.last());
            let audited = last_change.map_or("PENDING", |change| &change.status);
            report.require(status == audited, "the audit missed a change", row);
        }
        (None, Fate::Committed(_)) if member_left => report.tally("rows deleted with their member"),
        (None, Fate::Committed(_)) => report.violation("a committed row is gone", Some(row), ""),
        (None, _) => {}
    }
}

fn check_step(row: RowId, before: Option<&Change>, change: &Change, report: &mut Report) {
    if before.is_some_and(Change::has_ended) {
        return report.violation("a row was changed after it had ended", Some(row), "");
    }
    let retry_count = before.map_or(0, |before| before.retry_count);
    let lease = before.filter(|before| before.is_lease());
    let is_leased = lease.is_some_and(|lease| change.at < lease.lease_end());
    if change.is_lease() {
        report.require(!is_leased, "a row was claimed during another claim's lease", row);
        // `updated_at` never goes back, so it is later than the claim if that began before the row's last write.
        let is_raised = before.is_some_and(|before| change.updated_at == before.updated_at + Duration::from_micros(1));
        let shortest = if is_raised { LEASE - SLACK } else { LEASE };
        let is_whole = change.retry_count == retry_count + 1 && change.next_retry_at >= change.updated_at + shortest;
        report.require(is_whole, "a claim did not record its attempt and its lease", row);
    } else {
        let is_holders = lease.is_some_and(|lease| is_result_of(lease, change));
        let spends_a_retry =
            !change.has_ended() && !change.has_cause("BLOCKED") && change.retry_count == retry_count + 1;
        let is_current = is_holders || (!is_leased && (change.retry_count == retry_count || spends_a_retry));
        report.require(is_current, "a stale result overwrote a newer state", row);
    }
}

/// A result takes back its lease's raise of `retry_count`, unless it schedules a retry.
pub fn is_result_of(lease: &Change, change: &Change) -> bool {
    let schedules_retry = !change.has_ended() && !change.has_cause("BLOCKED");
    let count_fits =
        change.retry_count + 1 == lease.retry_count || (schedules_retry && change.retry_count == lease.retry_count);
    change.slot == lease.slot && !change.is_lease() && count_fits
}
