//! The relay beside Debezium, in interleaved rounds.

mod plot;
mod targets;

use std::{collections::BTreeMap, num::NonZeroU64, path::PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;
use testkit::Mysql;

use crate::{
    figures::{self, Case, Figures, Metric, Rounded},
    lab::Lab,
    peer::{Installation, Settings},
    perf::Recording,
    stage::{Setup, Shape, Stage},
};

/// The warm-up's rows come as several backlogs, since a JIT also has to see one begin and end.
const WARM_UP_DRAINS: u64 = 3;
const WARM_UP_ROWS_PER_COMMIT: u64 = 50;
const WARM_JIT_PERCENT: f64 = 10.0;

const HEADLINE: [Metric; 6] = [
    Metric::LatencyP50Ms,
    Metric::LatencyP99Ms,
    Metric::RowsPerSecond,
    Metric::OwnCpuUsPerRow,
    Metric::MysqlCpuUsPerRow,
    Metric::PeakMemoryMb,
];

#[derive(clap::Args, Serialize)]
pub struct Options {
    /// Separated by commas [default: all]
    #[arg(long, value_delimiter = ',', default_values_t = Contender::value_variants().to_vec(), hide_default_value = true, value_enum)]
    contenders: Vec<Contender>,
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

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Contender {
    DebeziumDefaults,
    Debezium,
    Relay,
    RelayHttp2,
    RelayOwnFcm,
    RelayOwnWebhook,
}

impl Contender {
    fn label(self) -> &'static str {
        match self {
            Self::DebeziumDefaults => "Debezium, defaults",
            Self::Debezium => "Debezium, tuned",
            Self::Relay => "relay",
            Self::RelayHttp2 => "relay, HTTP/2 and TLS",
            Self::RelayOwnFcm => "relay, own table, FCM",
            Self::RelayOwnWebhook => "relay, own table, webhook",
        }
    }

    fn setup(self) -> Setup {
        match self {
            Self::DebeziumDefaults | Self::Debezium | Self::Relay => Setup::Rental,
            Self::RelayHttp2 => Setup::RentalOverHttp2,
            Self::RelayOwnFcm => Setup::OwnTableToFcm,
            Self::RelayOwnWebhook => Setup::OwnTableToWebhook,
        }
    }

    fn peer_settings(self) -> Option<Settings> {
        match self {
            Self::DebeziumDefaults => Some(Settings::Default),
            Self::Debezium => Some(Settings::Tuned),
            _ => None,
        }
    }

    /// The relay's other setups have targets for their drain alone.
    fn is_variant(self) -> bool {
        !matches!(self.setup(), Setup::Rental)
    }
}

type Medians = BTreeMap<Contender, Figures>;

pub async fn run(lab: &Lab, options: &Options) -> Result<()> {
    let needs_peer = options.contenders.iter().any(|contender| contender.peer_settings().is_some());
    let peer = needs_peer.then(|| Installation::prepare(options.debezium_in_flight)).transpose()?;
    let server = lab.server(Mysql::dedicated()).await?;

    let mut runs = BTreeMap::<Contender, Vec<Figures>>::new();
    let mut order = options.contenders.clone();
    for round in 1..=options.rounds.get() {
        for &contender in &order {
            let mut stage = Stage::new(lab, &server, contender.setup()).await;
            if let Some((settings, peer)) = contender.peer_settings().zip(peer.as_ref()) {
                let fcm = stage.receiver.as_fcm().context("Debezium sends only to FCM")?;
                stage.add_sender(peer.start(settings, &stage.outbox.db, fcm).await?);
            } else {
                stage.start_relay().await;
            }
            let figures = measure(&stage, contender, options).await?;
            stage.finish().await;
            let summary: Vec<String> =
                figures.iter().map(|(metric, value)| format!("{} {}", metric.heading(), Rounded(*value))).collect();
            eprintln!("Round {round}, {}: {}", contender.label(), summary.join("; "));
            runs.entry(contender).or_default().push(figures);
        }
        // No contender always has the same one before it.
        order.reverse();
    }

    let medians: Medians = runs.iter().map(|(contender, runs)| (*contender, figures::medians(runs))).collect();
    let cases: Vec<Case> =
        medians.iter().map(|(contender, figures)| Case::new(contender.label(), [figures.clone()])).collect();
    let verdicts = targets::judge(&medians);
    println!("Every row arrived exactly once. MySQL {}, medians of {}.\n", server.version(), options.rounds);
    println!("{}\n", figures::table(&cases, |metric| HEADLINE.contains(&metric)));
    if !verdicts.is_empty() {
        println!("{}\n", targets::table(&verdicts));
    }
    warn_of_cold_jit(&medians);
    let conditions = lab.conditions(server.version());
    let results =
        json!({"conditions": conditions, "options": options, "medians": medians, "targets": verdicts, "runs": runs});
    lab.save("compare.json", &format!("{results:#}\n"))?;
    lab.save("compare.svg", &plot::svg(&medians))
}

async fn measure(stage: &Stage, contender: Contender, options: &Options) -> Result<Figures> {
    let shape = Shape::default();
    let measures_latency = options.only.map_or(!contender.is_variant(), |part| part == Part::Latency);
    for _ in 0..WARM_UP_DRAINS {
        stage.drain(options.warm_up.get().div_ceil(WARM_UP_DRAINS), shape).await;
    }

    let mut figures = Figures::new();
    if measures_latency {
        stage.warm_up_with_commits(options.warm_up.get().div_ceil(WARM_UP_ROWS_PER_COMMIT)).await;
        figures.extend(stage.latency(options.commits.get(), shape).await);
    }
    if options.only != Some(Part::Latency) {
        let backlog = stage.prepare_backlog(options.rows.get(), shape).await;
        let profiled = stage.sender_pids().next().filter(|_| contender.peer_settings().is_none());
        let recording = match profiled.zip(options.perf.as_ref()) {
            Some((pid, file)) => Some(Recording::start(pid, file, &options.perf_options).await?),
            None => None,
        };
        figures.extend(stage.commit_and_drain(backlog).await);
        if let Some(recording) = recording {
            recording.finish().await;
        }
    }
    Ok(figures)
}

fn warn_of_cold_jit(medians: &Medians) {
    for (contender, figures) in medians {
        let share = figures.get(&Metric::JitCpuUsPerRow).map(|jit| 100.0 * jit / figures[&Metric::OwnCpuUsPerRow]);
        if let Some(share) = share.filter(|share| *share > WARM_JIT_PERCENT) {
            println!(
                "{}: the JIT still took {share:.0} % of its CPU in the drain. Raise --warm-up.\n",
                contender.label()
            );
        }
    }
}
