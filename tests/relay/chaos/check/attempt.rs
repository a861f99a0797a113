//! Ties each request to the claim that allowed it, and each result to the reply that justifies it.

use std::time::Duration;

use super::rows::is_result_of;
use super::{Report, SLACK};
use crate::chaos::history::{Answer, Change, Fault, History, Recipient, Request, RowId, Time, Write};
use crate::chaos::{BACKOFF, LEASE};

/// From the relay's last look at its clock to the fake's, on a busy machine.
const TRANSIT: Duration = Duration::from_secs(1);

/// A claim, and what came of it.
pub struct Attempt<'a> {
    pub row: RowId,
    pub write: &'a Write,
    pub claim: &'a Change,
    /// The claim's last request, which decides its result.
    pub request: Option<&'a Request>,
    /// The request before it, whose connection broke. Over HTTP/1.1 a claim resends once at most.
    pub resent: Option<&'a Request>,
    /// The row's next change, whoever made it.
    pub next: Option<&'a Change>,
}

pub fn reconstruct<'a>(history: &'a History, report: &mut Report) -> Vec<Attempt<'a>> {
    let mut attempts = Vec::new();
    for (&row, write) in &history.writes {
        let first = attempts.len();
        let changes = history.changes.get(&row).map_or(&[][..], Vec::as_slice);
        for (index, claim) in changes.iter().enumerate().filter(|(_, change)| change.is_claim()) {
            attempts.push(Attempt { row, write, claim, request: None, resent: None, next: changes.get(index + 1) });
        }
        for request in history.requests.get(&row).into_iter().flatten() {
            report.tally(format!("requests: {:?}", request.answer));
            let made_by = request.at.min(request.made.end);
            let allows = |attempt: &&mut Attempt| attempt.claim.slot == request.slot && attempt.began() <= made_by;
            match attempts[first..].iter_mut().rfind(allows).filter(|attempt| attempt.may_send()) {
                Some(attempt) => attempt.resent = attempt.request.replace(request),
                None => report.violation("a request had no claim of its own", Some(row), ""),
            }
        }
    }
    attempts
}

impl<'a> Attempt<'a> {
    fn may_send(&self) -> bool {
        self.resent.is_none()
            && self.request.is_none_or(|last| matches!(last.answer, Answer::Dropped | Answer::ReplyLost))
    }

    /// The database's clock as the claim locked the row.
    pub fn began(&self) -> Time {
        self.claim.updated_at
    }

    pub fn lease_end(&self) -> Time {
        self.claim.next_retry_at
    }

    /// What the holder wrote, if it got to.
    pub fn result(&self) -> Option<&'a Change> {
        self.next.filter(|next| is_result_of(self.claim, next))
    }

    pub fn ended(&self) -> Time {
        self.result().map_or(self.lease_end(), |result| result.at.min(self.lease_end()))
    }

    /// A relay that is frozen while it waits for a reply wakes up to a timeout.
    pub fn timed_out_in(&self, history: &'a History) -> Option<&'a Fault> {
        let result = self.result().filter(|result| {
            result.has_cause("TIMEOUT") || result.has_cause("TRANSPORT") || result.has_cause("EXPIRED")
        })?;
        history.faults.iter().find(|fault| fault.suspends(self.claim.slot) && fault.overlaps(self.began(), result.at))
    }

    /// The relay was frozen after it had made the request, and before the request was on the wire.
    /// No check of a clock can prevent that.
    pub fn frozen_in_mid_send(&self, history: &'a History) -> Option<&'a Fault> {
        let request = self.request?;
        let not_before = self.resent.map_or(self.began(), |first| first.at);
        history.faults.iter().find(|fault| {
            fault.suspends(request.slot)
                && (request.made.start.max(not_before)..request.at).contains(&fault.from)
                && request.at <= fault.until + SLACK
        })
    }

    pub fn check_timing(&self, history: &History, report: &mut Report) {
        let Some(request) = self.request else { return };
        report.require(self.began() < self.write.expires_at, "a row was claimed and sent after its TTL", self.row);
        let limits = [
            (self.write.expires_at + TRANSIT, "a request came after its row's TTL"),
            (self.began() + LEASE, "a request came after its lease"),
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
        let Some(result) = self.result() else { return };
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
                    _ => failed_for_now() && self.claim.retry_count as usize > BACKOFF.len(),
                };
                report.require(is_justified, "a row FAILED without the replies that justify it", self.row);
            }
            "PENDING" if result.retry_count == self.claim.retry_count => {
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
            if change.new.is_none() || change.at + SLACK < self.began() {
                return change.new.is_none();
            }
        }
        false
    }
}
