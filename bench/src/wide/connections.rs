//! The most connections that one relay has open.

use super::{BOTH_TABLES, Bench, sampling};
use crate::{
    figures::{Case, Figures, Metric},
    stage::{Shape, Stage},
};

/// Each case has a new relay, since idle connections stay open.
pub(super) async fn drain_and_writers(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for (table, setup) in BOTH_TABLES {
        let name = |work| format!("{table}, {} ms replies: {work}", setup.reply_ms());

        let mut stage = bench.stage(setup).await;
        stage.start_relay().await;
        cases.push(Case::new(name("a drain"), [peaks(&stage, stage.drain(bench.rows(), Shape::default())).await]));
        stage.finish().await;

        let mut stage = bench.stage(setup).await;
        stage.start_relay().await;
        cases.push(Case::new(name("8 writing"), [peaks(&stage, stage.latency_flat_out(8, bench.rows() / 40)).await]));
        stage.finish().await;
    }
    cases
}

async fn peaks(stage: &Stage, work: impl Future) -> Figures {
    let db = &stage.outbox.db;
    // Only the relay logs in as the database's own user.
    let sessions = format!("SELECT COUNT(*) FROM performance_schema.processlist WHERE user = '{}'", db.name());
    let count = async || (db.value::<usize>(&sessions).await, stage.receiver.server().open_connections());
    let (mysql, receiver): (Vec<usize>, Vec<usize>) = sampling::during(work, count).await.into_iter().unzip();
    let most = |counts: Vec<usize>| counts.into_iter().max().unwrap_or_default() as f64;
    [(Metric::MysqlConnections, most(mysql)), (Metric::ReceiverConnections, most(receiver))].into()
}
