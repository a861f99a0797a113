//! Many rows at once.

use super::{BOTH_TABLES, Bench};
use crate::{
    figures::Case,
    stage::{Age, Setup, Shape, execute},
};

pub(super) async fn poller_only(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, setup) in BOTH_TABLES {
        let mut stage = bench.stage(setup).await;
        stage.set("binlog.enabled", false);
        let backlog = stage.outbox.fill(bench.rows(), Shape::default()).await;
        cases.push(Case::new(name, [stage.start_relay_and_drain(backlog).await]));
        stage.finish().await;
    }
    cases
}

pub(super) async fn growing(bench: &Bench<'_>) -> Vec<Case> {
    drain_each(bench, &[bench.rows(), bench.rows() * 10, bench.scaled(1_000_000)], Shape::default()).await
}

/// Each claim has to move `next_retry_at`, and finds ids that lie far apart.
pub(super) async fn overdue(bench: &Bench<'_>) -> Vec<Case> {
    drain_each(bench, &[bench.rows(), bench.rows() * 5], Shape { age: Age::Overdue, ..Shape::default() }).await
}

async fn drain_each(bench: &Bench<'_>, sizes: &[u64], shape: Shape) -> Vec<Case> {
    let mut cases = Vec::new();
    for &rows in sizes {
        let mut stage = bench.stage(Setup::Rental).await;
        let backlog = stage.outbox.fill(rows, shape).await;
        cases.push(Case::new(format!("{rows} rows"), [stage.start_relay_and_drain(backlog).await]));
        stage.finish().await;
    }
    cases
}

/// While a snapshot is open, as in a dump, InnoDB keeps the index entries that a settle replaces.
pub(super) async fn beside_a_snapshot(bench: &Bench<'_>) -> Vec<Case> {
    let (mut stage, rows) = (bench.stage(Setup::Rental).await, bench.rows() * 5);
    let backlog = stage.outbox.fill(rows, Shape::default()).await;
    let mut dump = stage.outbox.db.conn().await;
    execute(&mut dump, "START TRANSACTION WITH CONSISTENT SNAPSHOT").await;
    let figures = [stage.start_relay_and_drain(backlog).await, stage.idle(bench.idle_time(3)).await];
    execute(&mut dump, "COMMIT").await;
    stage.finish().await;
    vec![Case::new(format!("{rows} rows, and idle afterwards"), figures)]
}

pub(super) async fn small_transactions(bench: &Bench<'_>) -> Vec<Case> {
    let stage = bench.warm_stage(Setup::Rental).await;
    let mut cases = Vec::new();
    for writers in [1, 8] {
        cases.push(Case::new(format!("{writers} writing"), [stage.latency_flat_out(writers, bench.rows() / 20).await]));
    }
    stage.finish().await;
    cases
}

pub(super) async fn big_transaction(bench: &Bench<'_>) -> Vec<Case> {
    let stage = bench.warm_stage(Setup::Rental).await;
    let rows = bench.scaled(200_000);
    let transaction = stage.outbox.write_uncommitted(rows, 1, Shape::default()).await;
    let figures = stage.commit_and_drain(transaction).await;
    stage.finish().await;
    vec![Case::new(format!("{rows} rows"), [figures])]
}
