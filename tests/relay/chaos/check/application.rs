//! The relay does the application no harm.

use std::collections::HashSet;

use super::Report;
use crate::chaos::history::{Answer, FaultKind, History};

const LOCK_WAIT_TIMEOUT: u16 = 1205;
const DEADLOCK: u16 = 1213;

pub fn check(history: &History, report: &mut Report) {
    let restarts =
        history.faults.iter().filter(|fault| matches!(fault.kind, FaultKind::MysqlRestart | FaultKind::MysqlKill));
    for failure in &history.application_errors {
        let is_about_locks = matches!(&failure.error, mysql_async::Error::Server(error) if [LOCK_WAIT_TIMEOUT, DEADLOCK].contains(&error.code));
        if is_about_locks || !restarts.clone().any(|restart| restart.overlaps(failure.connected_at, failure.at)) {
            report.violation(
                "an application's transaction failed, and no restart did it",
                None,
                format!("{failure:?}"),
            );
        }
    }

    let requests = history.requests.values().flatten();
    let dead: HashSet<_> =
        requests.filter(|request| request.answer == Answer::DeadToken).map(|request| &request.token).collect();
    for change in history.token_changes.iter().filter(|change| change.slot.is_some()) {
        if change.new.is_none() && change.old.as_ref().is_some_and(|token| dead.contains(token)) {
            report.tally("dead tokens cleared");
        } else {
            report.violation("a token was cleared that FCM had not called dead", None, format!("{change:?}"));
        }
    }
}
