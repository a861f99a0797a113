//! The configured statements, and the messages that real rows would make.

use std::{collections::BTreeMap, sync::Arc};

use super::{Findings, findings::Level};
use crate::{
    cli::preview::{Previewer, take_sources},
    config::Config,
    relay::Outputs,
    row::{Cause, Failure, Row, RowId, Source},
    store::{self, Pool, Store, checkup::Account},
    words::rows,
};

/// Bounds the memory for payloads.
const LOADED_AT_ONCE: usize = 50;
const MOST_PROBLEMS_SHOWN: usize = 20;

/// Returns a store that can load rows.
pub async fn check_statements(
    pool: Arc<Pool>,
    account: &Account,
    config: &Config,
    findings: &mut Findings,
) -> Option<Store> {
    let mut record = |check: &str, statement: &str, opened: store::Result<Store>| {
        match opened.as_ref().map_err(|error| (error, account.grant_for(error, statement))) {
            Ok(_) => findings.ok(check, "the server accepts it"),
            Err((error, Some(grant))) => findings.fail(check, error, grant),
            Err((error, None)) => _ = findings.explained::<()>(check, Err(error.clone())),
        }
        opened.ok()
    };
    let store = record("load query", "", Store::open_for_loading(pool.clone(), config).await)?;
    if let Some(statement) = config.fcm.as_ref().and_then(|fcm| fcm.clear_token.as_deref()) {
        record("clear token", statement, Store::open(pool, config).await);
    }
    Some(store)
}

pub async fn check_rows(store: &Store, config: &Config, outputs: &Outputs, sample: &[Row], findings: &mut Findings) {
    if findings.explained("templates", outputs.check_columns(store)).is_none() {
        return;
    }
    // Rows that fail alike are one finding.
    let mut problems: BTreeMap<(&str, String), (Cause, &RowId, u64)> = BTreeMap::new();
    for batch in sample.chunks(LOADED_AT_ONCE) {
        let ids: Vec<_> = batch.iter().map(|row| row.id.clone()).collect();
        let mut loaded = match store.load(&ids).await.map_err(store::Error::without_data) {
            Ok(loaded) => loaded,
            Err(error) => return findings.fail("load query", error, "run message.load by hand on the newest rows"),
        };
        for row in batch {
            let rendered =
                take_sources(&mut loaded, &row.id).and_then(|sources| render(store, config, outputs, row, &sources));
            if let Err(Failure { cause, detail, .. }) = rendered {
                problems.entry((cause.code(), detail)).or_insert((cause, &row.id, 0)).2 += 1;
            }
        }
    }

    if sample.is_empty() {
        findings.ok("templates", "they fit the load query; there is no row to try them on");
    } else if problems.is_empty() {
        findings.ok("templates", format!("tried on {}", rows(sample.len() as u64)));
    }
    let mut problems: Vec<_> = problems.into_iter().collect();
    problems.sort_by_key(|(_, (cause, ..))| level(*cause) != Level::Error);
    let not_shown = problems.len().saturating_sub(MOST_PROBLEMS_SHOWN);
    for ((_, detail), (cause, id, count)) in problems.into_iter().take(MOST_PROBLEMS_SHOWN) {
        let which = format!("{cause} for {} of {}, such as row {}", count, rows(sample.len() as u64), id.printable());
        match cause {
            Cause::NoTemplate | Cause::NoDestination => findings.fail("templates", which, detail),
            _ => findings.problem(
                level(cause),
                "templates",
                format!("{which}: {detail}"),
                "fix the writer, the template or message.load; `outbox-relay preview ID` tries a row",
            ),
        }
    }
    if not_shown > 0 {
        findings.skip("templates", format!("{not_shown} more problems are not shown"));
    }
}

/// A fault of the configuration holds back every such row. Others may lie in a few rows' own values.
fn level(cause: Cause) -> Level {
    match cause {
        Cause::NoTemplate | Cause::NoDestination | Cause::LoadFailed => Level::Error,
        _ => Level::Warning,
    }
}

/// With no token, or no destination that could be set up, the template alone can still be tried.
fn render(store: &Store, config: &Config, outputs: &Outputs, row: &Row, sources: &[Source]) -> Result<(), Failure> {
    if !outputs.destinations.is_empty() {
        match (Previewer { config, outputs }).of_row(store, row, sources) {
            Err(failure) if failure.cause == Cause::NoToken => {}
            result => return result.map(drop),
        }
    }
    match config.message.templates {
        Some(_) => outputs.message_builder.message(row, &sources[0], store.now(), None).content().map(drop),
        None => Ok(()),
    }
}
