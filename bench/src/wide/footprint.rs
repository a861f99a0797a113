//! What the relay and the application cost each other.

use super::{BOTH_TABLES, Bench};
use crate::{
    figures::Case,
    stage::{Setup, Shape},
};

pub(super) async fn other_tables(bench: &Bench<'_>) -> Vec<Case> {
    let stage = bench.warm_stage(Setup::Rental).await;
    let mut cases = Vec::new();
    for other_rows in [0, 99] {
        let shape = Shape { other_rows, ..Shape::default() };
        let figures = [stage.latency(bench.commits(), shape).await, stage.drain(bench.scaled(10_000), shape).await];
        cases.push(Case::new(format!("{other_rows} other rows to each"), figures));
    }
    stage.finish().await;
    cases
}

pub(super) async fn idle(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, setup) in BOTH_TABLES {
        let mut stage = bench.stage(setup).await;
        if cases.is_empty() {
            cases.push(Case::new("no relay", [stage.idle(bench.idle_time(5)).await]));
        }
        stage.start_relay().await;
        cases.push(Case::new(name, [stage.idle(bench.idle_time(10)).await, stage.peak_memory()]));
        stage.latency(1, Shape::default()).await;
        stage.finish().await;
    }
    cases
}

/// A destination with pending rows has more to poll for than one with none.
pub(super) async fn idle_destinations(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for count in [1, 8] {
        let mut stage = bench.stage(Setup::OwnTableToWebhook).await;
        stage.use_webhooks(count);
        let shape = Shape { destinations: Some(count), ..Shape::default() };
        stage.outbox.fill(count * 100, Shape { deliver_in_seconds: Some(86_400), ..shape }).await;
        stage.start_relay().await;
        cases.push(Case::new(format!("{count} with 100 scheduled rows each"), [stage.idle(bench.idle_time(10)).await]));
        stage.latency(count, shape).await;
        stage.finish().await;
    }
    cases
}

pub(super) async fn commit_time(bench: &Bench<'_>) -> Vec<Case> {
    let shape = Shape::default();
    let mut stage = bench.stage(Setup::Rental).await;
    let alone = stage.commit_steadily(bench.commits() * 2, shape).await;
    stage.start_relay().await;
    stage.expect(alone.ids()).await;

    let beside = stage.commit_steadily(bench.commits() * 2, shape).await;
    stage.expect(beside.ids()).await;

    // Twice the usual backlog outlasts these commits.
    let backlog = stage.prepare_backlog(bench.rows() * 2, shape).await;
    let backlog_ids = backlog.commit().await;
    let during = stage.commit_steadily(bench.commits() / 2, shape).await;
    stage.expect(backlog_ids.chain(during.ids())).await;
    stage.finish().await;

    let cases = [("no relay", alone), ("with a relay", beside), ("while it drains a backlog", during)];
    cases.map(|(name, commits)| Case::new(name, [commits.figures])).into()
}
