//! Backlogs whose rows end without being sent.

use std::time::Instant;

use testkit::{Reply, eventually};

use super::{BOTH_TABLES, Bench, subcommand};
use crate::{
    figures::{Case, Metric, milliseconds},
    stage::{Age, Setup, Shape},
};

pub(super) async fn dead_tokens(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, dead_every) in [("all dead", 1), ("a tenth dead", 10)] {
        let (mut stage, rows) = (bench.stage(Setup::Rental).await, bench.rows());
        let is_dead = move |id: u64| id.is_multiple_of(dead_every);
        stage.receiver.refuse_when(Reply::unregistered(), is_dead);
        // Rows that shared a recipient would end with no request, once the first had cleared the token.
        stage.outbox.add_members_up_to(rows).await;
        let backlog = stage.outbox.fill(rows, Shape { has_own_recipient: true, ..Shape::default() }).await;
        let (dead, live): (Vec<u64>, Vec<u64>) = backlog.clone().partition(|id| is_dead(*id));

        let mut figures = stage.start_relay_and_end(backlog).await;
        let cleared = async || -> Vec<u64> {
            stage.outbox.db.query("SELECT member_id FROM member WHERE fcm_token IS NULL ORDER BY member_id").await
        };
        let rows_ended = Instant::now();
        eventually("the dead tokens, and no others, are cleared", async || cleared().await == dead).await;
        figures.insert(Metric::TokensClearedAfterMs, milliseconds(rows_ended.elapsed()));

        stage.expect(live).await;
        stage.outbox.assert_ended(&dead, "FAILED", "UNREGISTERED").await;
        assert_eq!(stage.receiver.ledger().requests as u64, rows, "each row must be tried once");
        cases.push(Case::new(format!("{rows} rows, {name}"), [figures]));
        stage.finish().await;
    }
    cases
}

pub(super) async fn expiry(bench: &Bench<'_>) -> Vec<Case> {
    let (mut stage, rows) = (bench.stage(Setup::Rental).await, bench.scaled(200_000));
    let backlog = stage.outbox.fill(rows, Shape { age: Age::Expired, ..Shape::default() }).await;
    let figures = stage.start_relay_and_end(backlog.clone()).await;
    stage.outbox.assert_ended(&Vec::from_iter(backlog), "EXPIRED", "EXPIRED").await;
    stage.finish().await;
    vec![Case::new(format!("{rows} rows"), [figures])]
}

pub(super) async fn cancel(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for (table, setup) in BOTH_TABLES {
        let (stage, rows) = (bench.stage(setup).await, bench.scaled(200_000));
        let backlog = stage.outbox.fill(rows, Shape::default()).await;
        let mut figures = subcommand::time(&stage, &["cancel", "--status", "pending", "--yes"]).await;
        figures.insert(Metric::RowsPerSecond, rows as f64 * 1e3 / figures[&Metric::ElapsedMs]);
        stage.outbox.assert_ended(&Vec::from_iter(backlog), "FAILED", "CANCELLED").await;
        cases.push(Case::new(format!("{table}, {rows} rows"), [figures]));
        stage.finish().await;
    }
    cases
}
