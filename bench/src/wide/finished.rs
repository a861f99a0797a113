//! A table that holds a week's finished rows.

use std::time::Instant;

use super::{
    BOTH_TABLES, Bench,
    subcommand::{time, time_search},
};
use crate::{
    figures::{Case, Figures, Metric, milliseconds, percentile},
    stage::{FAILED_EVERY, Ids, Setup, Shape, Stage},
};

pub(super) const SMALL_TABLE: u64 = 10_000;
const SCRAPES: usize = 21;
/// One row in 5,000 is for recipient 42, and none for 0.
const SEARCHES: [&str; 6] = [
    "list --since 49h --until 48h",
    "list --match COLUMN=42 --since 49h --until 48h",
    "list --match COLUMN=42",
    "list --match COLUMN=0",
    "list --status failed --ended-since 2h",
    "list --status failed --match COLUMN=42",
];

pub(super) async fn small_and_large(bench: &Bench<'_>) -> Vec<Case> {
    let large = bench.options.finished_rows.unwrap_or(bench.scaled(10_000_000));
    let mut cases = Vec::new();
    for ((table, setup), rows) in BOTH_TABLES.into_iter().flat_map(|table| [(table, SMALL_TABLE), (table, large)]) {
        let mut stage = bench.stage(setup).await;
        let finished = stage.outbox.fill_finished(rows).await;
        let mut add = |name: &str, figures| cases.push(Case::new(format!("{table}, {rows} rows: {name}"), [figures]));
        add("purge", purge(&stage, &finished).await);

        let relay = bench.start_warm(&mut stage).await;
        add("dispatch", bench.latency_and_drain(&stage, Shape::default()).await);
        let mut scrapes = Vec::new();
        for _ in 0..SCRAPES {
            let started = Instant::now();
            relay.metrics().await;
            scrapes.push(milliseconds(started.elapsed()));
        }
        add("scrape", [(Metric::ElapsedMs, percentile(&scrapes, 50))].into());
        let column =
            if matches!(setup, Setup::OwnTableToWebhook | Setup::OwnTableToFcm) { "recipient" } else { "member_id" };
        for search in SEARCHES.map(|search| search.replace("COLUMN", column)) {
            add(&search, time_search(&stage, &search.split(' ').collect::<Vec<_>>()).await);
        }
        add("show", time(&stage, &["show", &(finished.end - 1).to_string()]).await);
        for (name, figures) in operate(&stage, finished).await {
            add(&name, figures);
        }
        stage.finish().await;
    }
    cases
}

/// Runs the subcommands that read, then replays the FAILED rows through the running relay.
pub(super) async fn operate(stage: &Stage, finished: Ids) -> Vec<(String, Figures)> {
    let mut timings = Vec::new();
    for arguments in [&["status"][..], &["list"], &["list", "--status", "failed"], &["list", "--status", "sent"]] {
        timings.push((arguments.join(" "), time(stage, arguments).await));
    }
    let failed: Vec<u64> = finished.filter(|id| id % FAILED_EVERY == 0).collect();
    let mut figures = time(stage, &["replay", "--status", "failed", "--yes"]).await;
    figures.insert(Metric::Rows, failed.len() as f64);
    timings.push(("replay --status failed".into(), figures));
    stage.expect(failed).await;
    timings
}

/// Deletes what is past retention, with the cap lifted. It comes first, since a relay purges soon after its start.
pub(super) async fn purge(stage: &Stage, finished: &Ids) -> Figures {
    let old = (finished.end - finished.start) / 100;
    let mut figures = time(stage, &["purge"]).await;
    let left = stage.outbox.count(&(finished.start..finished.start + old)).await;
    assert_eq!(left, old / FAILED_EVERY, "of the rows past seven days, a purge must leave just the FAILED");
    figures.insert(Metric::Rows, (old - left) as f64);
    figures
}
