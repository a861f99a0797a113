//! How long the status page takes to answer.

use std::time::Instant;

use testkit::Relay;
use tokio::time::sleep;

use super::{Bench, sampling};
use crate::{
    figures::{Case, Figures, Metric, p50_and_p99},
    stage::{Setup, Shape},
};

const DESTINATIONS: u64 = 8;

pub(super) async fn busy_and_idle(bench: &Bench<'_>) -> Vec<Case> {
    let mut stage = bench.stage(Setup::OwnTableToWebhook).await;
    stage.use_webhooks(DESTINATIONS);
    let relay = bench.start_warm(&mut stage).await;
    let shape = Shape { destinations: Some(DESTINATIONS), ..Shape::default() };
    let backlog = stage.prepare_backlog(bench.rows(), shape).await;

    let busy = response_times(&relay, async { stage.expect(backlog.commit().await).await }).await;
    let idle = response_times(&relay, sleep(bench.idle_time(3))).await;
    stage.finish().await;
    vec![Case::new("during a drain", [busy]), Case::new("idle", [idle])]
}

async fn response_times(relay: &Relay, work: impl Future) -> Figures {
    let fetch = async || {
        let started = Instant::now();
        let (status, page) = relay.get("/").await;
        assert_eq!(status, 200, "{page}");
        started.elapsed()
    };
    p50_and_p99(sampling::during(work, fetch).await, Metric::ResponseP50Ms, Metric::ResponseP99Ms)
}
