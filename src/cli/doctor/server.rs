//! The connection, TLS, the clocks and the binlog.

use std::sync::Arc;

use chrono::{TimeDelta, Utc};

use super::Findings;
use crate::{
    config::Config,
    store::{
        Error, Pool,
        checkup::{Role, Server, Tls, is_denial},
    },
    words::span,
};

const MOST_SKEW: TimeDelta = TimeDelta::seconds(5);
const POLLER_ALONE: &str = "new rows wait up to poller.interval";

pub async fn connect(pool: &Arc<Pool>, config: &Config, findings: &mut Findings) -> Option<Server> {
    let error = match pool.describe_server(&config.outbox.table).await {
        Ok(server) => return Some(server),
        Err(error) => error,
    };
    let fix = match &error {
        Error::Refused { code: 1044, .. } => format!(
            "check the database's name in database.url, or run: {}",
            pool.presumed_account().grant("SELECT, UPDATE, DELETE", &config.outbox.table)
        ),
        Error::Refused { code: 1049, .. } => "check the database's name in database.url".to_owned(),
        Error::Refused { .. } => "check the user, the password and ssl-mode in database.url".to_owned(),
        Error::Tls { problem, fix } => {
            findings.fail("tls", problem, fix);
            return None;
        }
        Error::Login { problem, fix } => {
            findings.fail("connection", problem, fix);
            return None;
        }
        _ => "check the host and the port in database.url, and that MySQL runs and lets this host in".to_owned(),
    };
    findings.fail("connection", error, fix);
    None
}

pub async fn check(pool: &Arc<Pool>, server: &Server, config: &Config, findings: &mut Findings) {
    let who = format!("{} on version {}", server.account.name, server.version);
    if server.is_read_only {
        findings.fail("connection", format!("{who}, which is read-only"), "point database.url at the primary");
    } else {
        findings.ok("connection", who);
        check_role(server, config, findings);
    }
    match server.tls {
        Tls::Verified => findings.ok("tls", "encrypted, and the server's certificate is verified"),
        Tls::VerifiedCa => findings.ok("tls", "encrypted, and the server's certificate comes from ssl-ca"),
        Tls::Unverified => findings.ok("tls", "encrypted; ssl-mode=VERIFY_IDENTITY would also verify the server"),
        Tls::NoneOnLoopback => findings.ok("tls", "none, on a loopback address"),
        Tls::None => findings.warn(
            "tls",
            "tokens and messages cross the network unencrypted",
            "turn on TLS on the server, and add ?ssl-mode=VERIFY_IDENTITY&ssl-ca=FILE to database.url",
        ),
    }
    check_clock(pool.now() - Utc::now(), findings);
    check_binlog_format(server, config, findings);
    if !config.binlog.enabled {
        findings.ok("binlog", format!("binlog.enabled is false, so {POLLER_ALONE}"));
    } else if server.binlog_format.is_none() {
        let fix = "start the server with --log-bin, or set binlog.enabled = false";
        findings.warn("binlog", format!("the server's binlog is off, so {POLLER_ALONE}"), fix);
    } else {
        check_stream(pool, server, findings).await;
    }
}

fn check_role(server: &Server, config: &Config, findings: &mut Findings) {
    const CHECK: &str = "replication";
    match &server.role {
        _ if config.database.allow_replica => findings.skip(CHECK, "database.allow_replica is true"),
        Role::Primary => {}
        Role::Replica { primary } => findings.fail(
            CHECK,
            format!(
                "the server is a running replica of {primary}, so a relay here would send that server's rows again"
            ),
            "point database.url at the primary or, if the outbox's rows are written on this server, \
             set database.allow_replica = true",
        ),
        Role::Unknown => {
            let grant = server.account.grant_on(server.monitor_privilege, "*.*");
            findings.skip(CHECK, format!("the user may not see whether the server is a replica; that needs: {grant}"));
        }
    }
}

fn check_clock(skew: TimeDelta, findings: &mut Findings) {
    if skew.abs() <= MOST_SKEW {
        return findings.ok("clock", format!("the database's is within {} s of this host's", MOST_SKEW.num_seconds()));
    }
    let way = if skew > TimeDelta::zero() { "ahead of" } else { "behind" };
    let detail = format!("the database's is {} {way} this host's", span(skew.abs().to_std().unwrap_or_default()));
    findings.warn("clock", detail, "run NTP on both: TTLs go by the database's clock, and signatures by this host's");
}

fn check_binlog_format(server: &Server, config: &Config, findings: &mut Findings) {
    const CHECK: &str = "binlog format";
    match server.binlog_format.as_deref() {
        Some("STATEMENT") => findings.fail(CHECK, "under STATEMENT the server refuses every claim", server.log_rows),
        Some("MIXED") if config.binlog.enabled => {
            findings.warn(CHECK, "under MIXED most inserts bring no id, and each costs a poll", server.log_rows);
        }
        Some(format) => findings.ok(CHECK, format),
        None => {}
    }
}

async fn check_stream(pool: &Arc<Pool>, server: &Server, findings: &mut Findings) {
    let (problem, fix) = match pool.try_binlog().await {
        Ok(true) => return findings.ok("binlog", "the stream opens"),
        Ok(false) => (
            "the server's binlog leaves this database out".to_owned(),
            "change binlog-do-db or binlog-ignore-db on the server".to_owned(),
        ),
        Err(error) if is_denial(&error) => {
            ("the user may not read the binlog".to_owned(), server.account.grant_replication())
        }
        Err(error) => (
            format!("the stream does not open ({error})"),
            "connect to the server directly, not through a proxy, or set binlog.enabled = false".to_owned(),
        ),
    };
    findings.warn("binlog", format!("{problem}, so {POLLER_ALONE}"), fix);
}
