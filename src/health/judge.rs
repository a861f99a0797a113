//! Says what is wrong, why, and what to do. Each problem is one alert's condition, without that alert's delay.

use std::time::Duration;

use serde::Serialize;

use super::{
    Binlog, DestinationState, LONG_WINDOW, Level, Period, Phase, SHORT_WINDOW, Snapshot, State,
    advice::{for_cause, for_database},
    alert::Alert,
};
use crate::{
    row::{Cause, Disposition},
    words::{count, rows, span},
};

const TOLERATED_LAG: Duration = Duration::from_secs(5);
const TOLERATED_WAIT: Duration = Duration::from_mins(2);
const SMALL_BACKLOG: u64 = 1000;
/// A row that waits for the set-up fails again at least this often.
const CONFIGURATION_WINDOW: Duration = Duration::from_mins(2);
/// A busy relay is also judged by its latest results, since a fault would need minutes to outweigh a whole window.
const LATEST_RESULTS: u64 = 20;
const LATEST_SPAN: Duration = Duration::from_secs(10);

/// Everyday failures, which nobody can fix.
const UNREACHABLE: [Cause; 2] = [Cause::Unregistered, Cause::NoToken];
const NO_ANSWER: [Cause; 4] = [Cause::Transport, Cause::Timeout, Cause::Unavailable, Cause::Internal];
const REFUSED: [Cause; 2] = [Cause::Credentials, Cause::WrongUrl];
const OTHER_ATTEMPTS: [Cause; 6] = [
    Cause::SenderIdMismatch,
    Cause::ThirdPartyAuth,
    Cause::QuotaExceeded,
    Cause::RateLimited,
    Cause::Rejected,
    Cause::NotLoaded,
];
const ENDED: [Disposition; 2] = [Disposition::Sent, Disposition::Failed];

#[derive(Serialize)]
pub struct HealthReport {
    pub level: Level,
    pub checks: Vec<Check>,
}

#[derive(Serialize)]
pub struct Check {
    /// `relay`, `database`, `binlog`, `backlog` or `destination`.
    subject: &'static str,
    name: String,
    level: Level,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct Problem {
    level: Level,
    alert: &'static str,
    cause: String,
    fix: &'static str,
}

impl Check {
    fn new(subject: &'static str, name: &str) -> Self {
        Self { subject, name: name.to_owned(), level: Level::Ok, problems: Vec::new() }
    }

    fn add(&mut self, alert: Alert, cause: impl Into<String>, fix: &'static str) {
        self.level = self.level.max(alert.level());
        self.problems.push(Problem { level: alert.level(), alert: alert.name(), cause: cause.into(), fix });
    }

    /// `what` happened, and `cause` is why.
    fn add_caused(&mut self, alert: Alert, what: &str, cause: Cause) {
        self.add(alert, format!("{what} {cause}: {}", cause.meaning()), for_cause(cause));
    }
}

pub fn judge(snapshot: &Snapshot) -> HealthReport {
    let (state, history) = (&snapshot.state, snapshot.last(LONG_WINDOW));
    let mut checks = vec![relay(state), database(state), backlog(state, history)];
    checks.extend((state.binlog != Binlog::Off && state.is_database_up()).then(|| binlog(state, history)));
    checks.extend(state.destinations.iter().map(|it| destination(it, state, history.of(&it.name))));
    HealthReport { level: checks.iter().map(|check| check.level).max().unwrap_or(Level::Ok), checks }
}

fn relay(state: &State) -> Check {
    let mut check = Check::new("relay", "Relay");
    match state.phase {
        Phase::Starting => {
            check.add(Alert::DatabaseDown, "It has not started to deliver.", "Wait. If that lasts, read its log.")
        }
        Phase::Stopping => {
            check.add(Alert::DatabaseDown, "It is stopping.", "Start it again, unless other relays run.")
        }
        Phase::Running => {}
    }
    if let Some(error) = &state.reload_error {
        let fix = "Fix that, and reload again. The old configuration is in use, and a restart may fail.";
        check.add(Alert::ReloadFailed, format!("The last reload was refused: {error}"), fix);
    }
    if state.is_purge_incomplete {
        let fix = "The log says why. Fix the grant, or raise retention.max_batches.";
        check.add(Alert::PurgeIncomplete, "The last purge failed, or left old rows.", fix);
    }
    check
}

fn database(state: &State) -> Check {
    let mut check = Check::new("database", "MySQL");
    match (&state.database, &state.refusal) {
        (None, _) => check.add(Alert::DatabaseDown, "It has not answered yet.", "Wait. If that lasts, run doctor."),
        (Some(Err(error)), _) => check.add(Alert::DatabaseDown, error.to_string(), for_database(error)),
        (_, Some((statement, error))) => {
            check.add(Alert::DatabaseDown, format!("It refuses {statement}: {error}"), for_database(error));
        }
        _ => {}
    }
    check
}

fn binlog(state: &State, history: Period) -> Check {
    let mut check = Check::new("binlog", "Binlog");
    let (lag, missed) = (history.end().lag, history.binlog_missed_rows());
    if state.binlog == Binlog::Disconnected {
        let cause = "There is no stream. The poller finds new rows, a little later.";
        check.add(Alert::BinlogLost, cause, "Run doctor: it checks the grants and the server's settings.");
    } else if lag > TOLERATED_LAG {
        let cause = format!("The stream is {} behind. The poller finds new rows meanwhile.", span(lag));
        check.add(Alert::BinlogLagging, cause, "Look for a bulk load on the server, and at this relay's CPU.");
    }
    if missed >= 3 && missed * 4 > history.dispatches(&ENDED) * 3 {
        let cause = format!("The stream did not bring {}. The poller found them.", rows(missed));
        check.add(Alert::BinlogMissingRows, cause, "Look for a writer or a filter that keeps rows out of the binlog.");
    }
    if let vanished @ 1.. = history.last(SHORT_WINDOW).vanished_rows() {
        let cause = format!("The writer deleted {} in the transaction that inserted them.", rows(vanished));
        check.add(Alert::RowsVanishing, cause, r#"Make the writer keep its rows, and set outbox.on_sent = "delete"."#);
    }
    check
}

fn backlog(state: &State, history: Period) -> Check {
    let mut check = Check::new("backlog", "Backlog");
    let Some((backlog, _)) = state.backlog.filter(|_| state.is_database_up()) else { return check };
    if backlog.held > 0 {
        check.add_caused(
            Alert::TimeZoneWrong,
            &format!("The relay holds {}.", rows(backlog.held)),
            Cause::ZoneMismatch,
        );
    }
    if backlog.slow_lane > 0 {
        let cause = format!("The quick retries of {} are used up.", rows(backlog.slow_lane));
        check.add(
            Alert::RowsInSlowLane,
            cause,
            "`outbox-relay list --status pending` shows why. Fix that, or cancel them.",
        );
    }
    // That destination's own problem then tells why rows wait.
    let is_explained = state.destinations.iter().any(|it| it.is_paused || it.outage.is_some());
    let (recent, waiting) = (history.last(SHORT_WINDOW), backlog.pending.saturating_sub(backlog.slow_lane));
    let work_done =
        history.last(TOLERATED_WAIT).dispatches(&[Disposition::Sent, Disposition::Retry, Disposition::Failed]);
    let is_idle = history.length() >= SHORT_WINDOW && recent.dispatches(&Disposition::ALL) == 0;
    if !is_explained && waiting > SMALL_BACKLOG.max(work_done) && backlog.oldest_age > TOLERATED_WAIT && work_done > 0 {
        let cause = format!("{} wait, which is over two minutes of work for this relay.", rows(waiting));
        check.add(Alert::FallingBehind, cause, "The runbook shows how to find the limit.");
    } else if backlog.overdue > TOLERATED_WAIT && state.is_overdue_growing {
        let cause = format!("A row has been due for {}, and no relay has taken it.", span(backlog.overdue));
        let fix = "Most likely an open transaction locks it. Find that in information_schema.innodb_trx.";
        check.add(Alert::Stalled, cause, fix);
    } else if !is_explained && is_idle && backlog.oldest_age > SHORT_WINDOW && backlog.slow_lane + backlog.held == 0 {
        let cause = format!("A row has waited for {}, and this relay sends nothing.", span(backlog.oldest_age));
        check.add(Alert::Stalled, cause, "`outbox-relay list --status pending` shows when the rows are due.");
    }
    check
}

fn destination(destination: &DestinationState, state: &State, history: Period) -> Check {
    let mut check = Check::new("destination", &destination.name);
    let recent = history.last(SHORT_WINDOW);
    let latest =
        recent.shortest_end(|end| end.length() >= LATEST_SPAN && end.dispatches(&Disposition::ALL) >= LATEST_RESULTS);
    let in_the_last = |period: Period| format!("In the last {}", span(period.length()));
    let (sent, several_wait) =
        (recent.dispatches(&[Disposition::Sent]), state.backlog.is_some_and(|(it, _)| it.pending > 1));
    let failed_checks = recent.failures(&NO_ANSWER).saturating_sub(recent.dispatches(&Disposition::ALL) - sent);

    let attempt_causes = [&NO_ANSWER[..], &REFUSED, &OTHER_ATTEMPTS].concat();
    let attempts_fail =
        |period: &Period| period.failures(&attempt_causes) > period.dispatches(&[Disposition::Sent]).max(2);
    if destination.is_paused {
        check.add(
            Alert::DestinationPaused,
            "It is paused, so its rows wait. Those with a TTL may expire meanwhile.",
            "Take it out of dispatch.paused, and reload.",
        );
    } else if let Some(failure) = &destination.outage {
        let alert = if REFUSED.contains(&failure.cause) { Alert::CredentialsFailing } else { Alert::DestinationDown };
        let cause =
            format!("Nothing gets through. {}: {} ({})", failure.cause, failure.cause.meaning(), failure.detail);
        check.add(alert, cause, for_cause(failure.cause));
    } else if let Some(cause) = recent.commonest(NO_ANSWER).filter(|_| failed_checks >= 2 && sent == 0) {
        check.add_caused(Alert::DestinationDown, "The relay's checks of it fail.", cause);
    } else if let Some(period) = [latest, recent].into_iter().find(attempts_fail).filter(|_| several_wait)
        && let Some(cause) = period.commonest(attempt_causes.clone())
    {
        let (failed, sent) = (count(period.failures(&attempt_causes)), count(period.dispatches(&[Disposition::Sent])));
        check.add_caused(
            Alert::AttemptsFailing,
            &format!("{}, {failed} attempts failed and {sent} worked.", in_the_last(period)),
            cause,
        );
    }

    let unconfigured = Cause::ALL.iter().copied().filter(|cause| cause.needs_configuration());
    if let Some(cause) = history.last(CONFIGURATION_WINDOW).commonest(unconfigured) {
        check.add_caused(Alert::ConfigurationIncomplete, "Rows wait for the set-up.", cause);
    }
    if let expired @ 1.. = recent.dispatches(&[Disposition::Expired]) {
        let fix = "`outbox-relay list --status expired --ended-since 1h` shows why. Fix that, then replay them.";
        check.add(Alert::RowsExpiring, format!("{}, {} expired.", in_the_last(recent), rows(expired)), fix);
    }

    let failed =
        |period: Period| period.dispatches(&[Disposition::Failed]).saturating_sub(period.failures(&UNREACHABLE));
    let most_fail = |period: &Period| failed(*period) >= 5 && failed(*period) * 2 > period.dispatches(&ENDED);
    let some_fail = failed(history) >= 3 && failed(history) * 100 > history.dispatches(&ENDED);
    let failing = [latest, recent, history].into_iter().find(most_fail).map(|period| (Alert::MostRowsFailing, period));
    if let Some((alert, period)) = failing.or(some_fail.then_some((Alert::SomeRowsFailing, history)))
        && let Some(cause) = period.commonest(Cause::ALL.iter().copied().filter(|cause| can_fail_a_row(*cause)))
    {
        let what = format!(
            "{}, {} of {} failed.",
            in_the_last(period),
            count(failed(period)),
            rows(period.dispatches(&ENDED))
        );
        check.add_caused(alert, &what, cause);
    }
    let (unreachable, ended) = (history.failures(&UNREACHABLE), history.dispatches(&ENDED));
    if let Some(cause) = history.commonest(UNREACHABLE).filter(|_| unreachable >= 8 && unreachable * 4 > ended * 3) {
        let what = format!("{}, {} of {} reached no device.", in_the_last(history), count(unreachable), rows(ended));
        check.add_caused(Alert::RecipientsUnreachable, &what, cause);
    }
    check
}

fn can_fail_a_row(cause: Cause) -> bool {
    let leaves_it_pending = matches!(cause, Cause::NotStarted | Cause::TokenChanged | Cause::ZoneMismatch);
    !(leaves_it_pending || cause.needs_configuration() || cause == Cause::Expired || UNREACHABLE.contains(&cause))
}
