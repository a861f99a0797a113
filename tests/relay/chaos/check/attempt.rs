//! Ties each request to its claim, and each result to the reply that justifies it.
//!
//! A claim shows in the table as a lease, or only as a result, or not at all if its transaction was lost.

use std::time::Duration;

use super::rows::is_result_of;
use super::{Report, SLACK};
use crate::chaos::history::FaultKind::*;
use crate::chaos::history::{Answer, Change, Fault, History, Recipient, Request, RowId, Slot, Time, Write};
use crate::chaos::{BACKOFF, DATABASE_TIMEOUT, LEASE, TIMEOUT};

pub const WRITTEN_ONCE: &str = "attempts whose result was their only write";
pub const LEASED: &str = "attempts that were leased";
pub const CUT_UNDER_HOLD: &str = "requests that were out under a hold when their relay's connections were cut";

/// From the relay's last look at its clock to the fake's, on a busy machine.
const TRANSIT: Duration = Duration::from_secs(1);
/// From a claim to its request, and from there to its commit, on a busy machine.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

/// A claim, and what came of it.
pub struct Attempt<'a> {
    pub row: RowId,
    pub write: &'a Write,
    pub slot: Slot,
    /// Its first trace: the claim's time in the lease, or else the request, or else the result.
    pub seen_at: Time,
    /// The row was claimed no earlier. Only a lease tells the exact time.
    pub began: Time,
    /// The row's count before the claim.
    pub retry_count: u32,
    pub lease: Option<&'a Change>,
    /// The claim's last request, which decides its result.
    pub request: Option<&'a Request>,
    /// The request before it, whose connection broke. Over HTTP/1.1 a claim resends once at most.
    pub resent: Option<&'a Request>,
    /// What its relay wrote, if it got to.
    pub result: Option<&'a Change>,
}

pub fn reconstruct<'a>(history: &'a History, report: &mut Report) -> Vec<Attempt<'a>> {
    let mut all = Vec::new();
    for &row in history.writes.keys() {
        let changes = history.changes_of(row);
        let leases = changes.iter().filter(|change| change.is_lease());
        let mut attempts: Vec<_> = leases.map(|lease| Attempt::leased(history, row, lease)).collect();
        for request in history.requests.get(&row).into_iter().flatten() {
            report.tally(format!("requests: {:?}", request.answer));
            match latest(&mut attempts, request.slot, request.at).filter(|it| it.may_have_sent(request, history)) {
                Some(attempt) => attempt.resent = attempt.request.replace(request),
                None => attempts
                    .push(Attempt { request: Some(request), ..Attempt::new(history, row, request.slot, request.at) }),
            }
        }
        for result in changes.iter().filter(|change| !change.is_lease() && !change.has_cause("BLOCKED")) {
            match latest(&mut attempts, result.slot, result.at).filter(|it| it.may_have_written(result, history)) {
                Some(attempt) => attempt.result = Some(result),
                None => attempts
                    .push(Attempt { result: Some(result), ..Attempt::new(history, row, result.slot, result.at) }),
            }
        }
        attempts.sort_by_key(|attempt| attempt.seen_at);
        all.extend(attempts);
    }
    all
}

/// A relay has one attempt at a row at a time.
fn latest<'a, 'b>(attempts: &'b mut [Attempt<'a>], slot: Slot, by: Time) -> Option<&'b mut Attempt<'a>> {
    attempts.iter_mut().filter(|it| it.slot == slot && it.seen_at <= by).max_by_key(|it| it.seen_at)
}

/// The faults that hit a relay around `time`. While it is frozen or stalled, its hold goes on.
fn faults_around(history: &History, slot: Slot, time: Time) -> Vec<&Fault> {
    let (mut from, mut until) = (time - LONGEST_HOLD, time + LONGEST_HOLD);
    loop {
        let faults = history.faults.iter().filter(|fault| !matches!(fault.kind, Outage | Flapping | Poison));
        let faults: Vec<_> = faults.filter(|fault| fault.hits(slot) && fault.overlaps(from, until)).collect();
        let before = (from, until);
        for pause in faults.iter().filter(|fault| is_pause(fault)) {
            (from, until) = (from.min(pause.from - LONGEST_HOLD), until.max(pause.until + LONGEST_HOLD));
        }
        if (from, until) == before {
            return faults;
        }
    }
}

fn is_pause(fault: &Fault) -> bool {
    matches!(fault.kind, Freeze | FreezePastLease | StallOpenConnections | Stall | StallPastLease | SlowMachine)
}

impl<'a> Attempt<'a> {
    fn new(history: &'a History, row: RowId, slot: Slot, seen_at: Time) -> Self {
        let (write, faults) = (&history.writes[&row], faults_around(history, slot, seen_at));
        let previous = history.changes_of(row).iter().rfind(|change| change.at < seen_at);
        let pauses = faults.iter().filter(|fault| is_pause(fault));
        let earliest = pauses.map(|pause| pause.from).fold(seen_at, Time::min) - LONGEST_HOLD;
        // After a lost transaction, another relay may have changed the row since the claim.
        let free_since = previous.filter(|_| faults.is_empty()).map_or(write.inserted_at, |change| change.at);
        Self {
            row,
            write,
            slot,
            seen_at,
            began: earliest.max(free_since),
            retry_count: previous.map_or(0, |change| change.retry_count),
            lease: None,
            request: None,
            resent: None,
            result: None,
        }
    }

    fn leased(history: &'a History, row: RowId, lease: &'a Change) -> Self {
        let (began, retry_count) = (lease.updated_at, lease.retry_count - 1);
        // That is when the claim's statement began. It may have reached the row only after another write.
        let previous = history.changes_of(row).iter().rfind(|change| change.at < lease.at);
        let seen_at = previous.map_or(began, |change| began.max(change.at + Duration::from_micros(1)));
        Self { began, retry_count, lease: Some(lease), ..Self::new(history, row, lease.slot, seen_at) }
    }

    fn may_have_sent(&self, request: &Request, history: &History) -> bool {
        let may_send = self.resent.is_none()
            && self.request.is_none_or(|last| matches!(last.answer, Answer::Dropped | Answer::ReplyLost));
        let has_written = (history.changes_of(self.row).iter())
            .any(|it| it.slot == self.slot && !it.is_lease() && (self.seen_at..request.at).contains(&it.at));
        let last_start = self.lease.map_or(self.seen_at + TIMEOUT, Change::lease_end);
        let is_a_later_process = request.at > last_start && self.was_killed(history, request.at);
        may_send && !has_written && !is_a_later_process && request.made.start <= last_start
    }

    fn was_killed(&self, history: &History, by: Time) -> bool {
        history.faults.iter().any(|it| it.kind == Kill && it.hits(self.slot) && (self.seen_at..by).contains(&it.until))
    }

    fn may_have_written(&self, result: &Change, history: &History) -> bool {
        if self.result.is_some() {
            return false;
        }
        if result.status == "SENT" {
            return true;
        }
        // A later claim may have come to this result without a request.
        let was_killed = self.was_killed(history, result.at);
        let is_requestless =
            ["EXPIRED", "NO_TOKEN", "NOT_STARTED", "LOAD_FAILED"].iter().any(|code| result.has_cause(code));
        let was_accepted = self.request.is_some_and(|request| request.answer == Answer::Accepted);
        let may_have_timed_out = result.has_cause("EXPIRED") && self.suspension(history, result.at).is_some();
        let is_anothers = was_killed || self.is_overtaken(history, result) || (was_accepted && !may_have_timed_out);
        self.lease.is_none_or(|lease| is_result_of(lease, result)) && !(is_requestless && is_anothers)
    }

    /// Whether the row was changed between this claim and `result`, other than by its lease.
    fn is_overtaken(&self, history: &History, result: &Change) -> bool {
        let since = self.lease.map_or(self.seen_at, |lease| lease.at);
        history.changes_of(self.row).iter().any(|change| since < change.at && change.at < result.at)
    }

    pub fn requests(&self) -> impl Iterator<Item = &'a Request> + use<'a> {
        self.resent.into_iter().chain(self.request)
    }

    /// When its relay had written the result, or had no more right to the row.
    pub fn ended(&self) -> Time {
        let limit = self.lease.map_or(self.seen_at + TIMEOUT, Change::lease_end);
        self.result.map_or(limit, |result| result.at.min(limit))
    }

    /// A fault that hit this relay between the claim and its commit, and can end a transaction.
    /// A brief freeze or stall cannot.
    pub fn lost_in(&self, history: &'a History) -> Option<&'a Fault> {
        if self.lease.is_some() {
            return None;
        }
        let faults = faults_around(history, self.slot, self.seen_at).into_iter();
        let faults = faults.filter(|it| !is_pause(it) || it.until + LONGEST_HOLD >= it.from + DATABASE_TIMEOUT);
        faults.min_by_key(|fault| (fault.from - self.seen_at).abs())
    }

    fn suspension(&self, history: &'a History, until: Time) -> Option<&'a Fault> {
        history.faults.iter().find(|fault| fault.suspends(self.slot) && fault.overlaps(self.began, until))
    }

    /// With no fault, every claim leaves a lease or a result, and has the row to itself.
    pub fn check_claim(&self, history: &History, report: &mut Report) {
        let Some(request) = self.request else { return };
        if self.lease.is_some() {
            return report.tally(LEASED);
        }
        let is_cut = |it: &Fault| {
            it.kind == CutUnderHold && it.hits(self.slot) && it.overlaps(request.at, request.at + request.delay)
        };
        if history.faults.iter().any(is_cut) {
            report.tally(CUT_UNDER_HOLD);
        }
        if self.result.is_some() {
            report.tally(WRITTEN_ONCE);
        }
        if self.lost_in(history).is_some() {
            return;
        }
        report.require(self.result.is_some(), "a request had no claim of its own", self.row);
        let previous = history.changes_of(self.row).iter().rfind(|change| change.at < self.seen_at);
        let is_leased = previous.is_some_and(|change| change.is_lease() && self.seen_at < change.lease_end());
        report.require(!is_leased, "a row was claimed during another claim's lease", self.row);
    }

    /// A relay that is frozen while it waits for a reply wakes up to a timeout.
    pub fn timed_out_in(&self, history: &'a History) -> Option<&'a Fault> {
        let result = self.result.filter(|result| {
            result.has_cause("TIMEOUT") || result.has_cause("TRANSPORT") || result.has_cause("EXPIRED")
        })?;
        self.suspension(history, result.at)
    }

    /// The relay was frozen after it had made the request, and before the request was on the wire.
    /// No check of a clock can prevent that.
    pub fn frozen_in_mid_send(&self, history: &'a History) -> Option<&'a Fault> {
        let request = self.request?;
        let not_before = self.resent.map_or(self.began, |first| first.at);
        history.faults.iter().find(|fault| {
            fault.suspends(request.slot)
                && (request.made.start.max(not_before)..request.at).contains(&fault.from)
                && request.at <= fault.until + SLACK
        })
    }

    pub fn check_timing(&self, history: &History, report: &mut Report) {
        let Some(request) = self.request else { return };
        report.require(self.began < self.write.expires_at, "a row was claimed and sent after its TTL", self.row);
        let limits = [
            (self.write.expires_at + TRANSIT, "a request came after its row's TTL"),
            (self.lease.map_or(self.seen_at + LEASE, Change::lease_end), "a request came after its lease"),
        ];
        for (_, what) in limits.into_iter().filter(|(limit, _)| request.at > *limit) {
            if self.frozen_in_mid_send(history).is_some() {
                report.tally(format!("frozen in mid-send: {what}"));
            } else {
                report.violation(what, Some(self.row), "");
            }
        }
    }

    pub fn check_result(&self, history: &History, report: &mut Report) {
        let Some(result) = self.result else { return };
        report.require(!self.is_overtaken(history, result), "a stale result overwrote a newer state", self.row);
        let answer = self.request.map(|request| request.answer);
        let failed_for_now = || {
            matches!(
                answer,
                Some(Answer::Unavailable | Answer::Refused | Answer::Dropped | Answer::ReplyLost | Answer::ReplyLate)
            ) || self.timed_out_in(history).is_some()
        };
        match result.status.as_str() {
            "SENT" => report.require(answer.is_some_and(Answer::is_accepted), "a SENT row was not accepted", self.row),
            "FAILED" => {
                let cause = result.cause.as_deref().unwrap_or_default();
                report.tally(format!("rows FAILED as {cause}"));
                let is_justified = match cause {
                    "NO_TOKEN" => self.had_no_token(history, result.at),
                    "UNREGISTERED" => answer == Some(Answer::DeadToken),
                    "INVALID_ARGUMENT" | "REJECTED" if answer == Some(Answer::Rejected) => true,
                    _ => failed_for_now() && self.retry_count as usize >= BACKOFF.len(),
                };
                report.require(is_justified, "a row FAILED without the replies that justify it", self.row);
            }
            "PENDING" if result.retry_count > self.retry_count => {
                report.require(failed_for_now(), "a retry was spent without a failed request", self.row);
            }
            _ => {}
        }
    }

    fn had_no_token(&self, history: &History, failed_at: Time) -> bool {
        let changes = history.token_changes.iter().rev();
        let changes = changes.filter(|change| Recipient::Member(change.member) == self.write.recipient);
        for change in changes.filter(|change| change.at <= failed_at) {
            // A change is audited a little before it is committed.
            if change.new.is_none() || change.at + SLACK < self.began {
                return change.new.is_none();
            }
        }
        false
    }
}
