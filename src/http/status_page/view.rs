//! What the page says, as values for `page.html`.

use minijinja::{Value, context};

use super::{
    WINDOW,
    plot::{Axis, Line, plot},
    sample::{Period, Sample},
};
use crate::row::{Cause, Disposition};

/// As in the alert `OutboxRelayBinlogLagging`.
const TOLERATED_LAG_SECONDS: f64 = 5.0;

/// A plotted rate or percentile covers this many samples, or it would show mostly noise.
const SMOOTHING_SAMPLES: usize = 5;

/// Failures of these causes wait for someone to mend the configuration.
const UNCONFIGURED: [Cause; 3] = [Cause::NoTemplate, Cause::NoDestination, Cause::LoadFailed];

pub fn describe(history: &[Sample], now: &Sample) -> Value {
    let window = Period { start: history.first().unwrap_or(now), end: now };
    let rows = |outcome: Disposition| count(window.dispatches(&[outcome]));
    let latency = |quantile| window.latency_seconds(quantile).map_or("–".into(), time);
    let destination = |(name, paused): (&String, &bool)| context! { name => name.as_str(), paused => *paused };
    context! {
        version => env!("CARGO_PKG_VERSION"),
        time => chrono::Utc::now().format("%F %T UTC").to_string(),
        window_minutes => WINDOW.as_secs() / 60,
        covered => time((now.at - window.start.at).as_secs_f64()),
        faults => faults(window),
        database_up => now.database_up,
        binlog_enabled => now.binlog_enabled,
        binlog_connected => now.binlog_connected,
        lagging => now.lag_seconds > TOLERATED_LAG_SECONDS,
        lag => time(now.lag_seconds),
        destinations => now.paused_by_destination.iter().map(destination).collect::<Value>(),
        sent => rows(Disposition::Sent),
        retried => rows(Disposition::Retry),
        failed => rows(Disposition::Failed),
        expired => rows(Disposition::Expired),
        p50 => latency(0.5),
        p99 => latency(0.99),
        pending => count(now.pending_rows),
        oldest => time(now.oldest_pending_seconds),
        scheduled => count(now.scheduled_rows),
        slow_lane => count(now.slow_lane_rows),
        held => count(now.held_rows),
        plots => plots(history, now),
        failures => failures(window, history),
    }
}

/// What keeps messages from their recipients.
fn faults(window: Period) -> Vec<String> {
    let now = window.end;
    let mut faults = Vec::new();
    if !now.database_up {
        faults.push("MySQL does not answer or is read-only. The backlog shown is the last one known.".into());
    } else if !now.ready {
        faults.push("The relay is starting or stopping, or MySQL refuses its statements. The log says which.".into());
    }
    for (name, _) in now.paused_by_destination.iter().filter(|(_, paused)| **paused) {
        faults.push(format!("The destination {name} is paused. The relay resumes when a probe succeeds."));
    }
    if now.held_rows > 0.0 {
        faults.push("Rows are held because their time zone looks wrong.".into());
    }
    if window.failures().any(|(kind, _)| UNCONFIGURED.iter().any(|cause| cause.code() == kind.cause)) {
        faults.push("Rows recently lacked a template, a destination or a working load query.".into());
    }
    if window.dispatches(&[Disposition::Expired]) > 0.0 {
        faults.push("Rows recently expired without being sent.".into());
    }
    if window.dispatches(&[Disposition::Failed]) > window.dispatches(&[Disposition::Sent]).max(4.0) {
        faults.push("More rows recently failed than were sent.".into());
    }
    faults
}

fn plots(history: &[Sample], now: &Sample) -> Vec<Value> {
    let step_until = |end: usize| Period { start: &history[end.saturating_sub(SMOOTHING_SAMPLES)], end: &history[end] };
    let steps: Vec<_> = (1..history.len()).map(step_until).collect();
    let line = |name, tone, value: &dyn Fn(Period) -> Option<f64>| Line {
        name,
        tone,
        points: steps.iter().map(|step| (now.at - step.end.at, value(*step))).collect(),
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
    let lag = [line("behind", "main", &|step| now.binlog_enabled.then_some(step.end.lag_seconds))];
    let backlog = [line("pending rows", "main", &|step| step.end.database_up.then_some(step.end.pending_rows))];
    vec![
        plot("Rows a second", Axis::Linear { least_top: 4.0 }, count, &throughput),
        plot("Commit to acceptance", Axis::Logarithmic { bottom: 0.001, least_top: 0.5 }, decade, &latency),
        plot("Replication lag", Axis::Linear { least_top: 0.15 }, time, &lag),
        plot("Backlog", Axis::Linear { least_top: 4.0 }, count, &backlog),
    ]
}

fn failures(window: Period, history: &[Sample]) -> Vec<Value> {
    let mut failures: Vec<_> = window.failures().collect();
    failures.sort_by(|a, b| b.1.total_cmp(&a.1));
    let describe = |(kind, failed)| {
        let latest = history.iter().rfind(|start| Period { start, ..window }.failures_of(kind) > 0.0);
        context! {
            cause => kind.cause.as_str(),
            destination => kind.destination.as_str(),
            count => count(failed),
            within => time((window.end.at - latest.unwrap_or(window.start).at).as_secs_f64().ceil()),
        }
    };
    failures.into_iter().map(describe).collect()
}

fn count(value: f64) -> String {
    indicatif::HumanCount(value.round() as u64).to_string()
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
