//! Order per key.

use std::time::{Duration, Instant};

use serde_json::json;
use testkit::{Reply, eventually};

use super::{Bench, client::http_client};
use crate::{
    figures::{Case, Figures, Metric},
    stage::{Receiver, Setup, Shape},
    targets::{Bound, Verdict, judge},
};

const UNORDERED: &str = "no keys";
/// A case's name, and its rows for each key.
const ORDERED: [(&str, u64); 2] = [("a key for each row", 1), ("30 rows a key", 30)];
const HOT_KEY: &str = "one key";
const PLAIN_LOOP: &str = "a plain loop";
/// A name, the time to answer, and the rows to send.
const HOT_KEY_RECEIVERS: [(&str, Duration, u64); 2] =
    [("instant replies", Duration::ZERO, 10_000), ("1 ms replies", Duration::from_millis(1), 2000)];

pub(super) async fn many_keys(bench: &Bench<'_>) -> Vec<Case> {
    let stage = bench.warm_stage(Setup::OwnTableToWebhook).await;
    let mut cases = vec![Case::new(UNORDERED, [bench.latency_and_drain(&stage, Shape::default()).await])];
    for (name, rows_per_key) in ORDERED {
        let keys = bench.rows() / rows_per_key;
        let figures = stage.drain_in_order(bench.rows(), keys).await;
        let latency = stage.latency(bench.commits(), Shape::with_keys(keys)).await;
        cases.push(Case::new(name, [figures, latency]));
    }
    stage.finish().await;
    cases
}

pub(super) fn judge_many_keys(cases: &[Case]) -> Vec<Verdict> {
    let cost = |(name, _)| judge(cases, Metric::MysqlCpuUsPerRow, name, UNORDERED, Bound::AtMost(1.5));
    ORDERED.into_iter().filter_map(cost).collect()
}

pub(super) async fn hot_key(bench: &Bench<'_>) -> Vec<Case> {
    let (stage, mut cases) = (bench.warm_stage(Setup::OwnTableToWebhook).await, Vec::new());
    for (receiver, reply_time, rows) in HOT_KEY_RECEIVERS {
        stage.receiver.set_reply_time(reply_time);
        let rows = bench.scaled(rows);
        cases.push(Case::new(format!("{HOT_KEY}, {receiver}"), [stage.drain_in_order(rows, 1).await]));
        cases.push(Case::new(format!("{PLAIN_LOOP}, {receiver}"), [post_one_by_one(rows, reply_time).await]));
    }
    stage.finish().await;
    cases
}

pub(super) fn judge_hot_key(cases: &[Case]) -> Vec<Verdict> {
    let rate = |(receiver, _, _)| {
        let [key, plain] = [HOT_KEY, PLAIN_LOOP].map(|sender| format!("{sender}, {receiver}"));
        judge(cases, Metric::RowsPerSecond, &key, &plain, Bound::AtLeast(0.5))
    };
    HOT_KEY_RECEIVERS.into_iter().filter_map(rate).collect()
}

/// The most that one key could reach: payloads like the table's, on one connection, with no database.
async fn post_one_by_one(rows: u64, reply_time: Duration) -> Figures {
    let (receiver, client) = (Receiver::webhook(reply_time), http_client());
    let (url, ids) = (receiver.server().url(), Vec::from_iter(1..=rows));
    let started = Instant::now();
    for id in &ids {
        let payload = json!({"transfer_id": id, "sender": "account 123", "amount": "15,000 KRW", "memo": ""});
        let request = client.post(&url).header("content-type", "application/json").body(payload.to_string());
        request.send().await.and_then(reqwest::Response::error_for_status).expect("post a payload");
    }
    let seconds = started.elapsed().as_secs_f64();
    assert_eq!(receiver.ledger().fault(&ids), None);
    [(Metric::RowsPerSecond, rows as f64 / seconds)].into()
}

pub(super) async fn blocked_key(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for behind in [1, bench.scaled(50_000)] {
        let mut stage = bench.stage(Setup::OwnTableToWebhook).await;
        let head = stage.outbox.fill(behind + 1, Shape::with_keys(1)).await.start;
        stage.receiver.refuse_when(Reply::unavailable(), move |id| id == head);
        stage.start_relay().await;
        eventually("the head row has failed", async || stage.receiver.ledger().requests > 0).await;
        let idle = stage.idle(bench.idle_time(3)).await;
        let other_keys = bench.rows() / 6;
        let drain = stage.drain_in_order(bench.rows() / 2, other_keys).await;
        let latency = stage.latency(bench.commits(), Shape::with_keys(other_keys)).await;
        cases.push(Case::new(format!("other keys, with {behind} blocked"), [idle, drain, latency]));
        stage.finish().await;
    }
    cases
}
