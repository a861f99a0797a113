//! Order per key.

use std::collections::HashMap;

use testkit::{Reply, eventually};

use super::Bench;
use crate::{
    figures::{Case, Figures, Metric},
    stage::{Setup, Shape, Stage},
};

pub(super) async fn many_keys(bench: &Bench<'_>) -> Vec<Case> {
    let stage = bench.warm_stage(Setup::OwnTableToWebhook).await;
    let mut cases = Vec::new();
    for keys in [bench.rows(), bench.rows() / 30] {
        let figures = drain_in_order(&stage, bench.rows(), keys).await;
        let latency = stage.latency(bench.commits(), with_keys(keys)).await;
        cases.push(Case::new(format!("{} rows, {keys} keys", bench.rows()), [figures, latency]));
    }
    stage.finish().await;
    cases
}

pub(super) async fn hot_key(bench: &Bench<'_>) -> Vec<Case> {
    let stage = bench.warm_stage(Setup::OwnTableToWebhook).await;
    let reply_time = stage.receiver.reply_time();
    let figures = drain_in_order(&stage, bench.scaled(300), 1).await;
    stage.finish().await;
    let ceiling = Figures::from([(Metric::RowsPerSecond, 1.0 / reply_time.as_secs_f64())]);
    vec![Case::new("one key", [figures]), Case::new("the limit that the replies set", [ceiling])]
}

pub(super) async fn blocked_key(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for behind in [1, bench.scaled(50_000)] {
        let mut stage = bench.stage(Setup::OwnTableToWebhook).await;
        let head = stage.outbox.fill(behind + 1, with_keys(1)).await.start;
        stage.receiver.refuse_when(Reply::unavailable(), move |id| id == head);
        stage.start_relay().await;
        eventually("the head row has failed", async || stage.receiver.ledger().requests > 0).await;
        let idle = stage.idle(bench.idle_time(3)).await;
        let other_keys = bench.rows() / 6;
        let drain = drain_in_order(&stage, bench.rows() / 2, other_keys).await;
        let latency = stage.latency(bench.commits(), with_keys(other_keys)).await;
        cases.push(Case::new(format!("other keys, with {behind} blocked"), [idle, drain, latency]));
        stage.finish().await;
    }
    cases
}

fn with_keys(keys: u64) -> Shape {
    Shape { keys: Some(keys), ..Shape::default() }
}

/// Also checks that each row came after the reply to the one before it in its key.
async fn drain_in_order(stage: &Stage, rows: u64, keys: u64) -> Figures {
    let earlier = stage.receiver.ledger().accepted.len();
    let figures = stage.drain(rows, with_keys(keys)).await;
    let reply_time = stage.receiver.reply_time();
    let mut latest = HashMap::new();
    for arrival in &stage.receiver.ledger().accepted[earlier..] {
        if let Some(previous) = latest.insert(arrival.id % keys, *arrival) {
            assert!(previous.id < arrival.id, "row {} overtook row {}", previous.id, arrival.id);
            assert!(
                arrival.at - previous.at >= reply_time,
                "rows {} and {} were in flight together",
                previous.id,
                arrival.id
            );
        }
    }
    figures
}
