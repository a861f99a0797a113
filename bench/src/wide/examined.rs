//! The rows that each of the relay's statements examines, from `performance_schema`.

use std::collections::BTreeMap;

use super::{BOTH_TABLES, Bench, finished};
use crate::{
    figures::{Case, Figures, Metric},
    stage::{Setup, Shape},
};

/// Of a statement's text, a table shows this many characters from each end.
const SHOWN_CHARACTERS: usize = 70;

pub(super) async fn small_and_large(bench: &Bench<'_>) -> Vec<Case> {
    // The benchmark's own statements are left out.
    bench.server.execute("INSERT INTO performance_schema.setup_actors VALUES ('%', 'root', '%', 'NO', 'NO')").await;
    let sizes = [
        (finished::SMALL_TABLE, Metric::CallsOnSmall, Metric::ExaminedPerCallOnSmall),
        (finished::SMALL_TABLE + bench.scaled(990_000), Metric::CallsOnLarge, Metric::ExaminedPerCallOnLarge),
    ];
    let mut cases = Vec::new();
    for (table, setup) in BOTH_TABLES {
        let mut statements = BTreeMap::<String, Figures>::new();
        for (rows, calls_metric, examined_metric) in sizes {
            for (text, calls, examined) in digests(bench, setup, rows).await {
                let figures = [(calls_metric, calls as f64), (examined_metric, examined as f64 / calls as f64)];
                statements.entry(text).or_default().extend(figures);
            }
        }
        cases.extend(
            statements
                .into_iter()
                .map(|(text, figures)| Case::new(format!("{table}: {}", shortened(&text)), [figures])),
        );
    }
    let examined = |case: &Case| case.figures.get(&Metric::ExaminedPerCallOnLarge).copied().unwrap_or_default();
    cases.sort_by(|a, b| examined(b).total_cmp(&examined(a)));
    cases
}

/// Text, calls and rows examined, of each statement that a purge, dispatch, idling and the subcommands run.
async fn digests(bench: &Bench<'_>, setup: Setup, rows: u64) -> Vec<(String, u64, u64)> {
    let mut stage = bench.stage(setup).await;
    let finished = stage.outbox.fill_finished(rows).await;
    finished::purge(&stage, &finished).await;
    bench.start_warm(&mut stage).await;
    stage.latency(bench.commits() / 4, Shape::default()).await;
    stage.idle(bench.idle_time(2)).await;
    finished::operate(&stage, finished).await;
    let db = &stage.outbox.db;
    let digests = format!(
        "SELECT REPLACE(digest_text, '`{0}` . ', '') AS text, SUM(count_star), SUM(sum_rows_examined)
         FROM performance_schema.events_statements_summary_by_digest
         WHERE schema_name = '{0}' AND digest_text REGEXP 'outbox|member'
         GROUP BY text",
        db.name()
    );
    let digests = db.query(&digests).await;
    assert!(!digests.is_empty(), "performance_schema recorded none of the relay's statements");
    stage.finish().await;
    digests
}

fn shortened(statement: &str) -> String {
    let plain = statement.replace('`', "").replace(" . ", ".").replace(" ,", ",").replace("notification_push_", "");
    let characters: Vec<char> = plain.chars().collect();
    if characters.len() <= 2 * SHOWN_CHARACTERS {
        return plain;
    }
    let (start, end) = (&characters[..SHOWN_CHARACTERS], &characters[characters.len() - SHOWN_CHARACTERS..]);
    start.iter().chain(&['…']).chain(end).collect()
}
