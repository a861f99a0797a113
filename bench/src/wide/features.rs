//! Retries, several relays, schedules, webhooks and acknowledgements.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use reqwest::{Client, StatusCode};
use testkit::{PATIENCE, Reply, ReservedPort};

use super::{Bench, client::http_client};
use crate::{
    figures::{Case, Figures, Metric, milliseconds},
    stage::{Setup, Shape},
};

const DEVICES_AT_ONCE: usize = 500;

pub(super) async fn failing(bench: &Bench<'_>) -> Vec<Case> {
    let mut stage = bench.stage(Setup::Rental).await;
    // Short steps measure the work, not the waiting, and so many of them leave no row FAILED.
    stage.set("retry.backoff", format!("{:?}", ["100ms"; 20]));
    bench.start_warm(&mut stage).await;
    let mut cases = Vec::new();
    for percent in [0, 30] {
        let mut random = fastrand::Rng::with_seed(1);
        stage.receiver.refuse_when(Reply::unavailable(), move |_| random.u8(0..100) < percent);
        let requests_before = stage.receiver.ledger().requests;
        let mut figures = stage.drain(bench.rows(), Shape::default()).await;
        let requests = stage.receiver.ledger().requests - requests_before;
        figures.insert(Metric::RequestsPerSecond, requests as f64 / figures[&Metric::DrainSeconds]);
        cases.push(Case::new(format!("{percent} % fail"), [figures]));
    }
    stage.finish().await;
    cases
}

pub(super) async fn relays(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for count in [1, 2, 4] {
        let mut stage = bench.stage(Setup::Rental).await;
        for _ in 0..count {
            bench.start_warm(&mut stage).await;
        }
        cases.push(Case::new(format!("{count} at once"), [bench.latency_and_drain(&stage, Shape::default()).await]));
        stage.finish().await;
    }
    cases
}

pub(super) async fn scheduled(bench: &Bench<'_>) -> Vec<Case> {
    let in_seconds = |seconds| Shape { deliver_in_seconds: Some(seconds), ..Shape::default() };
    let mut cases = Vec::new();
    for waiting in [1, bench.scaled(1_000_000)] {
        let mut stage = bench.stage(Setup::OwnTableToWebhook).await;
        stage.outbox.fill(waiting, in_seconds(86_400)).await;
        bench.start_warm(&mut stage).await;
        let idle = stage.idle(bench.idle_time(3)).await;
        cases.push(Case::new(
            format!("{waiting} waiting"),
            [idle, bench.latency_and_drain(&stage, Shape::default()).await],
        ));

        let wait = Duration::from_secs(2);
        let mut figures = stage.latency(bench.commits() / 4 + 1, in_seconds(wait.as_secs())).await;
        figures.retain(|metric, _| matches!(metric, Metric::LatencyP50Ms | Metric::LatencyP99Ms));
        figures.values_mut().for_each(|latency| *latency -= milliseconds(wait));
        cases.push(Case::new(format!("{waiting} waiting: from a scheduled time"), [figures]));
        stage.finish().await;
    }
    cases
}

pub(super) async fn webhooks(bench: &Bench<'_>) -> Vec<Case> {
    let stage = bench.warm_stage(Setup::OwnTableToWebhook).await;
    let mut cases = vec![Case::new("100 B payloads", [bench.latency_and_drain(&stage, Shape::default()).await])];
    let with_headers = Shape { has_headers: true, ..Shape::default() };
    cases.push(Case::new("100 B and three headers", [bench.latency_and_drain(&stage, with_headers).await]));
    for (name, padding, rows) in [("10 kB payloads", 10_000, 10_000), ("500 kB payloads", 500_000, 500)] {
        cases.push(Case::new(name, [stage.drain(bench.scaled(rows), Shape { padding, ..Shape::default() }).await]));
    }
    stage.finish().await;
    cases
}

pub(super) async fn destinations(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for count in [2, 8] {
        let mut stage = bench.stage(Setup::OwnTableToWebhook).await;
        stage.use_webhooks(count);
        bench.start_warm(&mut stage).await;
        let shape = Shape { destinations: Some(count), ..Shape::default() };
        cases.push(Case::new(format!("{count} destinations"), [bench.latency_and_drain(&stage, shape).await]));
        stage.finish().await;
    }
    cases
}

pub(super) async fn acks(bench: &Bench<'_>) -> Vec<Case> {
    let stage = bench.warm_stage(Setup::OwnTableToFcm).await;
    let without = stage.drain(bench.rows(), Shape::default()).await;
    stage.finish().await;

    let mut stage = bench.stage(Setup::OwnTableToFcm).await;
    let port = ReservedPort::find();
    stage.set("acks.listen", port.address());
    stage.set("acks.secrets", r#"["a secret that only the benchmark uses"]"#);
    stage.command.output(&["migrate"]).await.expect_success();
    let relay = bench.start_warm(&mut stage).await;

    let client = http_client();
    let url = format!("http://{}/ack", port.address());
    let mut receipts = stage.receiver.receipts();
    let devices = async {
        let mut first_receipt = None;
        stream::poll_fn(|context| receipts.poll_recv(context))
            .take(bench.rows() as usize)
            .inspect(|_| _ = first_receipt.get_or_insert_with(Instant::now))
            .for_each_concurrent(DEVICES_AT_ONCE, |receipt| acknowledge(&client, &url, receipt))
            .await;
        let seconds = first_receipt.expect("a receipt").elapsed().as_secs_f64();
        Figures::from([(Metric::ReceiptsPerSecond, bench.rows() as f64 / seconds)])
    };
    let devices = async { tokio::time::timeout(PATIENCE * 2, devices).await.expect("a receipt in every message") };
    let (drain, acknowledged) = tokio::join!(stage.drain(bench.rows(), Shape::default()), devices);
    relay.wait_for_metric("acks_total", &[("result", "confirmed")], bench.rows() as f64).await;
    stage.finish().await;
    vec![Case::new("off", [without]), Case::new("on", [drain, acknowledged])]
}

/// Tries again while the listener sheds load, as a device would.
async fn acknowledge(client: &Client, url: &str, receipt: String) {
    loop {
        let reply = client.post(url).body(receipt.clone()).send().await.expect("post a receipt");
        match reply.status() {
            status if status.is_success() => return,
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                tokio::time::sleep(Duration::from_millis(50)).await
            }
            status => panic!("a receipt was answered with {status}"),
        }
    }
}
