//! How soon a backlog flows again after its destination was down.

use std::time::Instant;

use testkit::Reply;
use tokio::time::sleep;

use super::Bench;
use crate::{
    figures::{Case, Figures, Metric, milliseconds},
    stage::{Setup, Shape},
};

/// Probes grow rarer as a pause goes on, so a long one may be slower to end.
const PAUSE_SECONDS: [u64; 2] = [5, 60];

pub(super) async fn recovery(bench: &Bench<'_>) -> Vec<Case> {
    let mut cases = Vec::new();
    for pause in PAUSE_SECONDS.map(|seconds| bench.idle_time(seconds)) {
        let mut stage = bench.stage(Setup::OwnTableToWebhook).await;
        let relay = bench.start_warm(&mut stage).await;
        stage.receiver.refuse_when(Reply::unavailable(), |_| true);
        let backlog = stage.prepare_backlog(bench.rows(), Shape::default()).await.commit().await;
        relay.wait_for_metric("destination_paused", &[], 1.0).await;
        sleep(pause).await;

        let earlier = stage.receiver.ledger().accepted.len();
        stage.receiver.accept_all();
        let returned = Instant::now();
        stage.expect(backlog).await;
        let all_sent = returned.elapsed();

        let arrivals = stage.receiver.ledger().accepted[earlier..].to_vec();
        let arrived = |percent: usize| milliseconds(arrivals[arrivals.len() * percent / 100].at - returned);
        let figures = Figures::from([
            (Metric::FirstArrivedMs, arrived(0)),
            (Metric::TenthArrivedMs, arrived(10)),
            (Metric::NineTenthsArrivedMs, arrived(90)),
            (Metric::AllSentMs, milliseconds(all_sent)),
        ]);
        cases.push(Case::new(format!("{} rows, paused for {} s", bench.rows(), pause.as_secs()), [figures]));
        stage.finish().await;
    }
    cases
}
