//! `/status.json`. The status page shows the same.

use axum::{Json, http::header::CACHE_CONTROL, response::IntoResponse};
use serde::Serialize;

use crate::{
    health::{HealthReport, Snapshot, judge},
    identity::RELAY_NAME,
    row::Time,
};

#[derive(Serialize)]
pub struct Status<'a> {
    relay: &'static str,
    version: &'static str,
    table: &'a str,
    started_at: Time,
    reloaded_at: Option<Time>,
    #[serde(flatten)]
    report: HealthReport,
    /// `None` before the first count.
    backlog: Option<BacklogCount>,
}

#[derive(Serialize)]
struct BacklogCount {
    counted_seconds_ago: u64,
    pending: u64,
    oldest_pending_age_seconds: u64,
    overdue_seconds: u64,
    scheduled: u64,
    slow_lane: u64,
    held: u64,
}

impl<'a> Status<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        let state = &snapshot.state;
        Self {
            relay: &RELAY_NAME,
            version: env!("CARGO_PKG_VERSION"),
            table: &state.table,
            started_at: state.started_at,
            reloaded_at: state.reloaded_at,
            report: judge(snapshot),
            backlog: state.backlog.map(|(backlog, counted_at)| BacklogCount {
                counted_seconds_ago: counted_at.elapsed().as_secs(),
                pending: backlog.pending,
                oldest_pending_age_seconds: backlog.oldest_age.as_secs(),
                overdue_seconds: backlog.overdue.as_secs(),
                scheduled: backlog.scheduled,
                slow_lane: backlog.slow_lane,
                held: backlog.held,
            }),
        }
    }
}

pub fn respond(snapshot: &Snapshot) -> axum::response::Response {
    ([(CACHE_CONTROL, "no-store")], Json(Status::of(snapshot))).into_response()
}
