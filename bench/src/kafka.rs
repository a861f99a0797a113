//! The relay beside Debezium's outbox router, from the same table to a real Kafka.

use std::{collections::BTreeMap, num::NonZeroU64};

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;
use testkit::{Kafka, Mysql, scratch_dir};

use crate::{
    compare::{HEADLINE, summary},
    figures::{self, Case, Figures, Metric},
    lab::Lab,
    peer::Installation,
    stage::{Shape, Stage},
    targets::{self, Bound},
};

pub const ADOPT: [&str; 9] =
    ["adopt", "outbox", "--apply", "--pending", "FALSE", "--on-sent", "delete", "--key", "aggregateid"];
const WORKLOADS: [(&str, u64); 2] = [("10,000 keys", 10_000), ("one key", 1)];
const TARGETS: [(Metric, Bound); 4] = [
    (Metric::LatencyP50Ms, Bound::AtMost(0.5)),
    (Metric::OwnCpuUsPerRow, Bound::AtMost(0.5)),
    (Metric::PeakMemoryMb, Bound::AtMost(0.1)),
    (Metric::RowsPerSecond, Bound::AtLeast(1.0)),
];

#[derive(clap::Args, Serialize)]
pub struct Options {
    /// Separated by commas
    #[arg(long, value_delimiter = ',', default_value = "debezium,relay", value_enum)]
    contenders: Vec<Contender>,
    /// Each figure is the median of this many runs
    #[arg(long, default_value = "3")]
    rounds: NonZeroU64,
    /// The size of the backlog to drain
    #[arg(long, default_value = "60000")]
    rows: NonZeroU64,
    /// The commits whose latency is measured, 200 a second
    #[arg(long, default_value = "1000")]
    commits: NonZeroU64,
    /// Rows sent before anything is measured. The JVMs of Debezium and of the broker need the default
    #[arg(long, default_value = "180000", value_name = "ROWS")]
    warm_up: NonZeroU64,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Contender {
    Debezium,
    Relay,
}

impl Contender {
    fn case(self, workload: &str) -> String {
        match self {
            Self::Debezium => format!("{workload}: Debezium, tuned"),
            Self::Relay => format!("{workload}: relay"),
        }
    }
}

pub async fn run(lab: &Lab, options: &Options) -> Result<()> {
    let (peer, server) = (Installation::prepare()?, lab.server(Mysql::dedicated()).await?);
    let kafka = Kafka::for_a_benchmark().await;
    let (mut runs, mut order) = (BTreeMap::<String, Vec<Figures>>::new(), options.contenders.clone());
    for round in 1..=options.rounds.get() {
        for &contender in &order {
            let folder = scratch_dir();
            let mut stage = Stage::for_kafka(lab, &server, &kafka, &folder.path().join("relay.toml")).await;
            match contender {
                Contender::Debezium => stage.add_sender(peer.start_for_kafka(&stage.outbox.db, &kafka, true).await?),
                Contender::Relay => {
                    stage.command.output(&ADOPT).await.expect_success();
                    stage.start_relay().await;
                }
            }
            stage.warm_up(options.warm_up.get(), true).await;
            for (workload, keys) in WORKLOADS {
                let mut figures = stage.latency(options.commits.get(), Shape::with_keys(keys)).await;
                figures.extend(stage.drain_in_order(options.rows.get(), keys).await);
                eprintln!("Round {round}, {}: {}", contender.case(workload), summary(&figures));
                runs.entry(contender.case(workload)).or_default().push(figures);
            }
            stage.finish().await;
        }
        order.reverse();
    }

    let cases: Vec<_> = runs.iter().map(|(name, runs)| Case::new(name, [figures::medians(runs)])).collect();
    let mut verdicts = Vec::new();
    for (workload, _) in WORKLOADS {
        let (relay, debezium) = (Contender::Relay.case(workload), Contender::Debezium.case(workload));
        verdicts.extend(
            TARGETS.into_iter().filter_map(|(metric, bound)| targets::judge(&cases, metric, &relay, &debezium, bound)),
        );
    }
    println!("Every row arrived exactly once, and in its key's order. Medians of {}.\n", options.rounds);
    println!("{}\n", figures::table(&cases, |metric| HEADLINE.contains(&metric)));
    targets::print(&verdicts);
    let conditions = lab.conditions(server.version());
    let results =
        json!({"conditions": conditions, "options": options, "medians": cases, "targets": verdicts, "runs": runs});
    lab.save("kafka.json", &format!("{results:#}\n"))
}
