//! The relay beside Debezium, in interleaved rounds.

mod contender;
mod plot;
mod targets;

use std::{collections::BTreeMap, num::NonZeroU64, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;
use testkit::Mysql;

use self::contender::{Contender, SLOW_REPLY_MS, Trial};
use crate::{
    figures::{self, Case, Figures, Metric, Rounded},
    lab::Lab,
    peer::Installation,
    perf::Recording,
    stage::{BinlogPosition, Shape, Stage},
};

/// Enough for a sender to open the connections that a new reply time needs.
const ROWS_TO_ADAPT: u64 = 6000;
const WARM_JIT_PERCENT: f64 = 10.0;

pub const HEADLINE: [Metric; 7] = [
    Metric::LatencyP50Ms,
    Metric::LatencyP99Ms,
    Metric::RowsPerSecond,
    Metric::OwnCpuUsPerRow,
    Metric::MysqlCpuUsPerRow,
    Metric::PeakMemoryMb,
    Metric::BinlogBytesPerRow,
];

#[derive(clap::Args, Serialize)]
pub struct Options {
    /// Separated by commas
    #[arg(long, value_delimiter = ',', default_value = "debezium,relay,relay-hold", value_enum)]
    contenders: Vec<Contender>,
    /// The receiver's reply times, separated by commas [default: each contender's own, of 5, 20 and 100]
    #[arg(long, value_delimiter = ',', value_name = "MS")]
    reply_ms: Option<Vec<u64>>,
    /// Each figure is the median of this many runs
    #[arg(long, default_value = "3")]
    rounds: NonZeroU64,
    /// Measures only this
    #[arg(long)]
    only: Option<Part>,
    /// The size of the backlog to drain
    #[arg(long, default_value = "60000")]
    rows: NonZeroU64,
    /// The commits whose latency is measured, 200 a second
    #[arg(long, default_value = "1600")]
    commits: NonZeroU64,
    /// Rows sent before anything is measured. Debezium needs the default; the relay, a few thousand
    #[arg(long, default_value = "180000", value_name = "ROWS")]
    warm_up: NonZeroU64,
    /// The most requests that Debezium's driver keeps in flight. The default is the relay's
    #[arg(long, default_value_t = 1500, value_name = "REQUESTS", value_parser = clap::value_parser!(u32).range(1..))]
    debezium_in_flight: u32,
    /// Records the relay's drain into this file with `perf record`. The last run's is kept
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    perf: Option<PathBuf>,
    /// Adds an option to `perf record`, such as -g; repeatable
    #[arg(long = "perf-option", value_name = "OPTION", allow_hyphen_values = true, requires = "perf")]
    #[serde(skip)]
    perf_options: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Part {
    Latency,
    Drain,
}

type Medians = BTreeMap<Trial, Figures>;

pub async fn run(lab: &Lab, options: &Options) -> Result<()> {
    let needs_peer = options.contenders.iter().any(|contender| contender.peer_settings().is_some());
    let peer = needs_peer.then(Installation::prepare).transpose()?;
    let server = lab.server(Mysql::dedicated()).await?;

    let mut runs = BTreeMap::<Trial, Vec<Figures>>::new();
    let mut order = options.contenders.clone();
    for round in 1..=options.rounds.get() {
        for &contender in &order {
            let mut stage = Stage::new(lab, &server, contender.setup()).await;
            if let Some((settings, peer)) = contender.peer_settings().zip(peer.as_ref()) {
                let fcm = stage.receiver.as_fcm().context("Debezium sends only to FCM")?;
                stage
                    .add_sender(peer.start_for_fcm(settings, &stage.outbox.db, fcm, options.debezium_in_flight).await?);
            } else {
                stage.start_relay().await;
            }
            let reply_times = options.reply_ms.as_deref().unwrap_or(contender.reply_ms());
            for (index, &reply_ms) in reply_times.iter().enumerate() {
                stage.receiver.set_reply_time(Duration::from_millis(reply_ms));
                if index == 0 {
                    stage.warm_up(options.warm_up.get(), options.only != Some(Part::Drain)).await;
                } else {
                    stage.warm_up_with_backlog(ROWS_TO_ADAPT.min(options.warm_up.get())).await;
                }
                let trial = Trial { reply_ms, contender };
                let figures = measure(&stage, trial, options).await?;
                eprintln!("Round {round}, {trial}: {}", summary(&figures));
                runs.entry(trial).or_default().push(figures);
            }
            stage.finish().await;
        }
        // No contender always has the same one before it.
        order.reverse();
    }

    report(lab, options, server.version(), runs)
}

async fn measure(stage: &Stage, trial: Trial, options: &Options) -> Result<Figures> {
    let mut figures = Figures::new();
    // The latency with slow replies has no target, so it is taken only on request.
    if options.only.map_or(trial.reply_ms < SLOW_REPLY_MS, |part| part == Part::Latency) {
        figures.extend(stage.latency(options.commits.get(), Shape::default()).await);
    }
    if options.only != Some(Part::Latency) {
        figures.extend(drain(stage, trial.contender, options).await?);
    }
    Ok(figures)
}

async fn drain(stage: &Stage, contender: Contender, options: &Options) -> Result<Figures> {
    let (rows, db) = (options.rows.get(), &stage.outbox.db);
    let backlog = stage.prepare_backlog(rows, Shape::default()).await;
    let binlog = BinlogPosition::now(db).await;
    let profiled = stage.sender_pids().next().filter(|_| contender.peer_settings().is_none());
    let recording = match profiled.zip(options.perf.as_ref()) {
        Some((pid, file)) => Some(Recording::start(pid, file, &options.perf_options).await?),
        None => None,
    };
    let mut figures = stage.commit_and_drain(backlog).await;
    if let Some(recording) = recording {
        recording.finish().await;
    }
    figures.insert(Metric::BinlogBytesPerRow, binlog.sender_bytes_since(db).await as f64 / rows as f64);
    Ok(figures)
}

pub fn summary(figures: &Figures) -> String {
    let parts: Vec<String> =
        figures.iter().map(|(metric, value)| format!("{} {}", metric.heading(), Rounded(*value))).collect();
    parts.join("; ")
}

fn report(lab: &Lab, options: &Options, mysql_version: &str, runs: BTreeMap<Trial, Vec<Figures>>) -> Result<()> {
    let medians: Medians = runs.iter().map(|(trial, runs)| (*trial, figures::medians(runs))).collect();
    let cases: Vec<Case> =
        medians.iter().map(|(trial, figures)| Case::new(trial.to_string(), [figures.clone()])).collect();
    let verdicts = targets::judge(&cases);
    println!("Every row arrived exactly once. MySQL {mysql_version}, medians of {}.\n", options.rounds);
    println!("{}\n", figures::table(&cases, |metric| HEADLINE.contains(&metric)));
    crate::targets::print(&verdicts);
    warn_of_cold_jit(&medians);

    let conditions = lab.conditions(mysql_version);
    let runs: BTreeMap<_, _> = runs.into_iter().map(|(trial, runs)| (trial.to_string(), runs)).collect();
    let results =
        json!({"conditions": conditions, "options": options, "medians": cases, "targets": verdicts, "runs": runs});
    lab.save("compare.json", &format!("{results:#}\n"))?;
    lab.save("compare.svg", &plot::svg(&medians))
}

fn warn_of_cold_jit(medians: &Medians) {
    for (trial, figures) in medians {
        let share = figures.get(&Metric::JitCpuUsPerRow).map(|jit| 100.0 * jit / figures[&Metric::OwnCpuUsPerRow]);
        if let Some(share) = share.filter(|share| *share > WARM_JIT_PERCENT) {
            println!("{trial}: the JIT still took {share:.0} % of its CPU in the drain. Raise --warm-up.\n");
        }
    }
}
