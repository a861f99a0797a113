//! What the page says, as values for `page.html`.

use minijinja::{Value, context, value::Serde};

use super::plot::{Axis, Line, plot};
use crate::{
    health::{Binlog, Period, SHORT_WINDOW, Snapshot, State},
    http::status::Status,
    row::{Cause, Disposition},
    words::{self, span},
};

/// A plotted rate or percentile covers this many samples, or it would show mostly noise.
const SMOOTHING_SAMPLES: usize = 5;

pub fn describe(snapshot: &Snapshot) -> Value {
    let (state, window) = (&snapshot.state, snapshot.last(SHORT_WINDOW));
    let rows = |outcome: Disposition| words::count(window.dispatches(&[outcome]));
    let time_or_dash = |seconds: Option<f64>| seconds.map_or("–".into(), time);
    let lag = |period: Period| (state.binlog != Binlog::Off).then(|| period.end().lag.as_secs_f64());
    context! {
        status => Value::from(Serde(Status::of(snapshot))),
        time => chrono::Utc::now().format("%F %T UTC").to_string(),
        window_minutes => SHORT_WINDOW.as_secs() / 60,
        covered => time(window.length().as_secs_f64()),
        lag => time_or_dash(lag(window)),
        sent => rows(Disposition::Sent),
        retried => rows(Disposition::Retry),
        failed => rows(Disposition::Failed),
        expired => rows(Disposition::Expired),
        p50 => time_or_dash(window.latency_seconds(0.5)),
        p99 => time_or_dash(window.latency_seconds(0.99)),
        backlog => backlog(state),
        plots => plots(window, &lag),
        failures => failures(state, window),
    }
}

fn backlog(state: &State) -> Option<Value> {
    let (backlog, counted_at) = state.backlog.filter(|_| state.is_database_up())?;
    Some(context! {
        age => span(counted_at.elapsed()),
        pending => words::count(backlog.pending),
        oldest => if backlog.pending == 0 { "–".to_owned() } else { span(backlog.oldest_age) },
        scheduled => words::count(backlog.scheduled),
        slow_lane => words::count(backlog.slow_lane),
        held => words::count(backlog.held),
    })
}

fn plots(window: Period, lag: &dyn Fn(Period) -> Option<f64>) -> Vec<Value> {
    let line = |name, tone, value: &dyn Fn(Period) -> Option<f64>| Line {
        name,
        tone,
        points: window.steps(SMOOTHING_SAMPLES).map(|step| (window.end().at - step.end().at, value(step))).collect(),
    };
    // A line that lay on zero all the time would hide the others there.
    let unless_zero = |step: Period, outcomes| Some(step.dispatches_a_second(outcomes)).filter(|rate| *rate > 0.0);
    let throughput = [
        line("sent", "main", &|step| Some(step.dispatches_a_second(&[Disposition::Sent]))),
        line("to try again", "warn", &|step| unless_zero(step, &[Disposition::Retry, Disposition::HandedBack])),
        line("failed or expired", "bad", &|step| unless_zero(step, &[Disposition::Failed, Disposition::Expired])),
    ];
    let latency = [
        line("median", "main", &|step| step.latency_seconds(0.5)),
        line("99th percentile", "other", &|step| step.latency_seconds(0.99)),
    ];
    let backlog = [line("pending rows", "main", &|step| step.end().pending_rows.map(|rows| rows as f64))];
    vec![
        plot("Rows a second", Axis::Linear { least_top: 4.0 }, count, &throughput),
        plot("Commit to acceptance", Axis::Logarithmic { bottom: 0.001, least_top: 0.5 }, decade, &latency),
        plot("Replication lag", Axis::Linear { least_top: 0.15 }, time, &[line("behind", "main", lag)]),
        plot("Backlog", Axis::Linear { least_top: 4.0 }, count, &backlog),
    ]
}

fn failures(state: &State, window: Period) -> Vec<Value> {
    let mut failures = Vec::new();
    for name in state.destinations.iter().map(|destination| destination.name.as_str()) {
        let counted = Cause::ALL.iter().map(|cause| (window.of(name).failures(&[*cause]), *cause, name));
        failures.extend(counted.filter(|(attempts, ..)| *attempts > 0));
    }
    failures.sort_by_key(|(attempts, ..)| std::cmp::Reverse(*attempts));
    let describe = |(attempts, cause, destination): (u64, Cause, &str)| {
        let since_latest = window.of(destination).shortest_end(|end| end.failures(&[cause]) > 0).length();
        context! {
            cause => cause.code(),
            meaning => cause.meaning(),
            destination,
            count => words::count(attempts),
            within => span(since_latest),
        }
    };
    failures.into_iter().map(describe).collect()
}

fn count(value: f64) -> String {
    words::count(value.round() as u64)
}

/// Stays in seconds, since 1,000 s is no round number of minutes.
fn decade(seconds: f64) -> String {
    if seconds < 1.0 { time(seconds) } else { format!("{} s", count(seconds)) }
}

fn time(seconds: f64) -> String {
    let (value, unit) = match seconds {
        ..1.0 => (seconds * 1000.0, "ms"),
        ..=120.0 => (seconds, "s"),
        ..7200.0 => (seconds / 60.0, "min"),
        _ => (seconds / 3600.0, "h"),
    };
    let rounded = if value < 10.0 { (value * 10.0).round() / 10.0 } else { value.round() };
    format!("{rounded} {unit}")
}
