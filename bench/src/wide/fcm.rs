//! The ways to reach FCM.

use super::Bench;
use crate::{
    figures::{Case, Metric},
    stage::{Setup, Shape},
    targets::{Bound, Verdict, judge},
};

const HTTP1: &str = "rental table";
const HTTP2: &str = "rental table, HTTP/2 and TLS";

pub(super) async fn setups(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, setup) in [(HTTP1, Setup::Rental), (HTTP2, Setup::RentalOverHttp2), ("own table", Setup::OwnTableToFcm)]
    {
        let stage = bench.warm_stage(setup).await;
        cases.push(Case::new(name, [bench.latency_and_drain(&stage, Shape::default()).await]));
        stage.finish().await;
    }
    cases
}

pub(super) async fn devices(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for count in [1, 3, 20] {
        let mut stage = bench.stage(Setup::OwnTableToFcm).await;
        stage.outbox.give_devices(count).await;
        stage.receiver.expect_devices(count);
        bench.start_warm(&mut stage).await;
        let mut figures = stage.latency(bench.commits(), Shape::default()).await;
        figures.extend(stage.drain(bench.rows().div_ceil(count), Shape::default()).await);
        figures.insert(Metric::RequestsPerSecond, figures[&Metric::RowsPerSecond] * count as f64);
        cases.push(Case::new(format!("{count} a row"), [figures]));
        stage.finish().await;
    }
    cases
}

pub(super) fn judge_http2(cases: &[Case]) -> Vec<Verdict> {
    Vec::from_iter(judge(cases, Metric::RowsPerSecond, HTTP2, HTTP1, Bound::AtLeast(0.8)))
}
