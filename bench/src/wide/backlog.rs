//! Many rows at once.

use super::Bench;
use crate::{
    figures::Case,
    stage::{Setup, Shape},
};

pub(super) async fn poller_only(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, setup) in [("rental table", Setup::Rental), ("own table", Setup::OwnTableToFcm)] {
        let mut stage = bench.stage(setup).await;
        stage.set("binlog.enabled", false);
        let backlog = stage.outbox.fill(bench.rows(), Shape::default()).await;
        cases.push(Case::new(name, [stage.start_relay_and_drain(backlog).await]));
        stage.finish().await;
    }
    cases
}

pub(super) async fn growing(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for rows in [bench.rows(), bench.rows() * 10, bench.scaled(1_000_000)] {
        let mut stage = bench.stage(Setup::Rental).await;
        let backlog = stage.outbox.fill(rows, Shape::default()).await;
        cases.push(Case::new(format!("{rows} rows"), [stage.start_relay_and_drain(backlog).await]));
        stage.finish().await;
    }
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
