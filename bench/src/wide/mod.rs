//! Each feature of the relay, small and large, through the interface that users call.

mod backlog;
mod client;
mod connections;
mod examined;
mod fcm;
mod features;
mod finished;
mod footprint;
mod ordered;
mod outage;
mod sampling;
mod status_page;
mod subcommand;
mod unsent;

use std::{
    panic::AssertUnwindSafe,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use futures_util::FutureExt;
use serde::Serialize;
use serde_json::json;
use testkit::Mysql;

use crate::{
    figures::{self, Case, Figures, Metric},
    lab::Lab,
    stage::{Setup, Shape, Stage},
    targets::{self, Verdict},
};

const BOTH_TABLES: [(&str, Setup); 2] = [("rental table", Setup::Rental), ("own table", Setup::OwnTableToWebhook)];

/// Figures that matter to few scenarios. All of them are in the JSON.
const RARELY_SHOWN: [Metric; 5] = [
    Metric::ReceiverCpuUsPerRow,
    Metric::CommitsPerSecond,
    Metric::TransactionP50Ms,
    Metric::TransactionP99Ms,
    Metric::DrainSeconds,
];

#[derive(clap::Args, Serialize)]
pub struct Options {
    /// [default: all]
    #[arg(value_enum, default_values_t = Scenario::value_variants().to_vec(), hide_default_value = true)]
    scenarios: Vec<Scenario>,
    /// Shrinks every size and duration to this many percent
    #[arg(long, default_value_t = 100, value_name = "PERCENT", value_parser = clap::value_parser!(u64).range(1..=100))]
    scale: u64,
    /// The size of the large table in `finished` [default: ten million, scaled]
    #[arg(long, value_name = "ROWS", value_parser = clap::value_parser!(u64).range(1000..))]
    finished_rows: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Scenario {
    /// The rental table, the same over HTTP/2 and TLS, and the own table
    Fcm,
    /// Recipients with one, three and twenty devices
    Devices,
    /// A drain with the binlog off
    PollerOnly,
    /// 30 % of the sends fail
    Failing,
    /// A backlog in which all tokens, or a tenth, are dead
    DeadTokens,
    /// 200,000 rows past their TTL
    Expiry,
    /// A backlog, from the moment its paused destination is back
    Recovery,
    /// `cancel` of 200,000 rows
    Cancel,
    /// One, two and four relays on one table
    Relays,
    /// Many ordering keys, against none
    OrderedMany,
    /// One ordering key, against a plain loop of requests
    OrderedHot,
    /// 50,000 rows wait behind one blocked key
    OrderedBlocked,
    /// A million rows wait for their time
    Scheduled,
    /// Small and large payloads to a webhook, and rows with headers
    Webhooks,
    /// Rows that take turns among two and eight webhooks
    Destinations,
    /// Every message is acknowledged
    Acks,
    /// Dispatch, a scrape and the subcommands among ten million finished rows
    Finished,
    /// Backlogs of 60,000, 600,000 and a million rows
    Backlog,
    /// Backlogs of overdue rows, whose times are in no order
    Overdue,
    /// A backlog while another session holds a snapshot open
    Snapshot,
    /// Writers that commit single rows without a pause
    SmallTransactions,
    /// 200,000 rows in one transaction
    BigTransaction,
    /// A binlog that is 99 % other tables
    OtherTables,
    /// CPU and queries with nothing to do
    Idle,
    /// CPU and queries while rows wait for each of eight webhooks
    IdleDestinations,
    /// The most connections of one relay, in a drain and under eight writers
    Connections,
    /// The status page of a relay with eight webhooks
    StatusPage,
    /// The application's transactions without and with a relay
    CommitTime,
    /// Rows examined by each statement, on a small and a large table
    RowsExamined,
}

impl Scenario {
    async fn run(self, bench: &Bench<'_>) -> Vec<Case> {
        match self {
            Self::Fcm => fcm::setups(bench).await,
            Self::Devices => fcm::devices(bench).await,
            Self::PollerOnly => backlog::poller_only(bench).await,
            Self::Failing => features::failing(bench).await,
            Self::DeadTokens => unsent::dead_tokens(bench).await,
            Self::Expiry => unsent::expiry(bench).await,
            Self::Recovery => outage::recovery(bench).await,
            Self::Cancel => unsent::cancel(bench).await,
            Self::Relays => features::relays(bench).await,
            Self::OrderedMany => ordered::many_keys(bench).await,
            Self::OrderedHot => ordered::hot_key(bench).await,
            Self::OrderedBlocked => ordered::blocked_key(bench).await,
            Self::Scheduled => features::scheduled(bench).await,
            Self::Webhooks => features::webhooks(bench).await,
            Self::Destinations => features::destinations(bench).await,
            Self::Acks => features::acks(bench).await,
            Self::Finished => finished::small_and_large(bench).await,
            Self::Backlog => backlog::growing(bench).await,
            Self::Overdue => backlog::overdue(bench).await,
            Self::Snapshot => backlog::beside_a_snapshot(bench).await,
            Self::SmallTransactions => backlog::small_transactions(bench).await,
            Self::BigTransaction => backlog::big_transaction(bench).await,
            Self::OtherTables => footprint::other_tables(bench).await,
            Self::Idle => footprint::idle(bench).await,
            Self::IdleDestinations => footprint::idle_destinations(bench).await,
            Self::Connections => connections::drain_and_writers(bench).await,
            Self::StatusPage => status_page::busy_and_idle(bench).await,
            Self::CommitTime => footprint::commit_time(bench).await,
            Self::RowsExamined => examined::small_and_large(bench).await,
        }
    }

    fn judge(self, cases: &[Case]) -> Vec<Verdict> {
        match self {
            Self::Fcm => fcm::judge_http2(cases),
            Self::OrderedMany => ordered::judge_many_keys(cases),
            Self::OrderedHot => ordered::judge_hot_key(cases),
            _ => Vec::new(),
        }
    }

    fn shows(self, metric: Metric) -> bool {
        match (self, metric) {
            (Self::CommitTime, _)
            | (Self::Backlog | Self::DeadTokens | Self::Expiry, Metric::DrainSeconds)
            | (Self::SmallTransactions, Metric::CommitsPerSecond) => true,
            _ => !RARELY_SHOWN.contains(&metric),
        }
    }
}

/// What a scenario works with: a fresh server, and the sizes.
struct Bench<'a> {
    lab: &'a Lab,
    options: &'a Options,
    server: Mysql,
}

impl Bench<'_> {
    fn scaled(&self, size: u64) -> u64 {
        (size * self.options.scale).div_ceil(100)
    }

    fn rows(&self) -> u64 {
        self.scaled(60_000)
    }

    fn commits(&self) -> u64 {
        self.scaled(800)
    }

    /// Never less than a few polls.
    fn idle_time(&self, seconds: u64) -> Duration {
        Duration::from_secs(self.scaled(seconds).max(2))
    }

    async fn stage(&self, setup: Setup) -> Stage {
        Stage::new(self.lab, &self.server, setup).await
    }

    /// Starts a relay and has it open its connections.
    async fn start_warm(&self, stage: &mut Stage) -> std::rc::Rc<testkit::Relay> {
        let relay = stage.start_relay().await;
        stage.warm_up_with_backlog(self.scaled(3000)).await;
        relay
    }

    async fn warm_stage(&self, setup: Setup) -> Stage {
        let mut stage = self.stage(setup).await;
        self.start_warm(&mut stage).await;
        stage
    }

    async fn latency_and_drain(&self, stage: &Stage, shape: Shape) -> Figures {
        let mut figures = stage.latency(self.commits(), shape).await;
        figures.extend(stage.drain(self.rows(), shape).await);
        figures
    }
}

pub async fn run(lab: &Lab, options: &Options) -> Result<()> {
    let (mut results, mut failed, mut version) = (Vec::new(), Vec::new(), String::new());
    for &scenario in &options.scenarios {
        let described = scenario.to_possible_value().unwrap_or_default();
        let name = described.get_name().to_owned();
        println!("### {name}: {}\n", described.get_help().cloned().unwrap_or_default());
        let started = Instant::now();
        // Sized as a server with tables this large would be. Neither setting bears on durability.
        let server = lab.server(Mysql::dedicated().buffer_pool("2G").redo_log("1G")).await?;
        server.version().clone_into(&mut version);
        let bench = Bench { lab, options, server };
        match AssertUnwindSafe(scenario.run(&bench)).catch_unwind().await {
            Ok(cases) => {
                println!("{}\n", figures::table(&cases, |metric| scenario.shows(metric)));
                let verdicts = scenario.judge(&cases);
                targets::print(&verdicts);
                results.push(json!({"scenario": scenario, "cases": cases, "targets": verdicts}));
            }
            Err(_) => {
                println!("FAILED\n");
                failed.push(name.clone());
            }
        }
        eprintln!("{name} took {} s\n", started.elapsed().as_secs());
    }
    let results =
        json!({"conditions": lab.conditions(&version), "options": options, "results": results, "failed": failed});
    lab.save("wide.json", &format!("{results:#}\n"))?;
    ensure!(failed.is_empty(), "these scenarios failed: {}", failed.join(", "));
    println!("Every row arrived exactly once, or ended as its scenario expects.");
    Ok(())
}
