//! The tables: their columns and indexes, and the privileges that claims and purges need.

use std::sync::Arc;

use super::Findings;
use crate::{
    config::{Config, OnSent},
    store::{
        self, Pool, Store,
        checkup::{Account, Server, is_denial},
    },
};

pub async fn check(pool: &Arc<Pool>, server: &Server, config: &Config, findings: &mut Findings) -> Option<Store> {
    let is_granted = check_grants(pool, &server.account, config, findings).await;
    let store = findings.explained("table", Store::open_table(pool.clone(), config).await)?;
    findings.ok("table", format!("`{}` has the columns and indexes that delivery needs", config.outbox.table));
    // Each of these three would fail it, and has been reported with a better fix.
    if is_granted && !server.is_read_only && server.binlog_format.as_deref() != Some("STATEMENT") {
        findings.explained("claims", store.check_claims().await);
    }
    if config.retention.is_some() {
        check_purge(&store, &server.account, findings).await;
    } else {
        findings.ok("purge", "there is no [retention], so no row is purged");
    }
    if let Some(acks) = &config.acks {
        report_side_table("receipts", &acks.table, store.check_receipts(config).await, &server.account, findings);
    }
    if let Some(history) = &config.history {
        report_side_table("history", &history.table, store.check_history(config).await, &server.account, findings);
    }
    Some(store)
}

async fn check_grants(pool: &Arc<Pool>, account: &Account, config: &Config, findings: &mut Findings) -> bool {
    let table = &config.outbox.table;
    let deletes = config.retention.is_some() || config.outbox.on_sent == Some(OnSent::Delete);
    let is_needed = |privilege: &&str| *privilege != "DELETE" || deletes;
    let missing = match pool.missing_privileges(&config.outbox).await {
        Ok(missing) => missing.into_iter().filter(is_needed).collect::<Vec<_>>().join(", "),
        Err(error) => {
            findings.skip("grants", error);
            return false;
        }
    };
    if missing.is_empty() {
        findings.ok("grants", format!("the user has what it needs on `{table}`"));
    } else {
        findings.fail("grants", format!("the user lacks {missing} on `{table}`"), account.grant(&missing, table));
    }
    missing.is_empty()
}

async fn check_purge(store: &Store, account: &Account, findings: &mut Findings) {
    match findings.explained("purge", store.missing_parent_grants(account).await).as_deref() {
        Some([]) => findings.ok("purge", "it can lock the rows that foreign keys refer to, if there are any"),
        Some(grants) => findings.fail("purge", "it cannot lock the rows that foreign keys refer to", grants.join(" ")),
        None => {}
    }
    match store.missing_purge_index() {
        Some(fix) => findings.warn("purge index", "there is none, so each purge reads the whole table", fix),
        None => findings.ok("purge index", "present"),
    }
}

fn report_side_table(check: &str, table: &str, result: store::Result<()>, account: &Account, findings: &mut Findings) {
    match result {
        Ok(()) => findings.ok(check, format!("`{table}` exists, and the user has what it needs on it")),
        // The server does not tell a user with no grant on a table whether it exists.
        Err(error) if is_denial(&error) => {
            findings.fail(check, error, account.grant("SELECT, INSERT, DELETE", table));
        }
        error => _ = findings.explained(check, error),
    }
}
