//! Everything that is said to MySQL. No statement here waits for a row lock.

mod admin;
pub mod adopt;
mod binlog;
mod bisection;
pub mod checkup;
mod connection;
mod delivery;
mod error;
mod side_tables;
mod sql;
mod table;

use std::{sync::Arc, time::Duration};

use chrono_tz::Tz;
use parking_lot::{Mutex, RwLock};

pub use self::{
    admin::{
        edit,
        filter::{DestinationFilter, Filter},
        find::{COUNT_LIMIT, RowScan},
        migrations::Migrations,
        purge::PurgeLocks,
        search::{Cutoff, Found, MOST_ROWS_READ},
    },
    binlog::{
        HEARTBEAT, LogEnd, check_event_size,
        row_events::{IdLayout, InsertedIds, KEEP_THE_ROWS},
        stream_error,
    },
    bisection::Bisection,
    connection::{
        address::Address,
        pool::{Access, Origin, Pool},
    },
    delivery::{
        backlog::Backlog,
        claim::{Capacity, ClaimOutcome, ClaimTransaction, Committed},
        claimed::Claimed,
        load::Loaded,
        runs::Successor,
        scan::{Cursor, Route},
        settle::Settled,
    },
    error::{Error, Result},
    side_tables::{history::HistoryEntry, receipts},
    table::ids::IdType,
};
use self::{
    connection::pool::Session,
    delivery::{claim::Quarantine, claimed::InProgress, load::Statements, runs::RunningKeys, scan::KnownRoutes},
    side_tables::history::History,
    table::{Table, schema::Schema},
};
use crate::{
    config::{Config, Outbox},
    problem::problem,
    row::{Rules, Time, ZoneGuard},
};

/// The outbox table, checked and ready for work.
pub struct Store {
    pub pool: Arc<Pool>,
    pub rules: Rules,
    outbox: Outbox,
    table: RwLock<Arc<Table>>,
    statements: Statements,
    history: Option<History>,
    zone_guard: Mutex<ZoneGuard>,
    quarantine: Mutex<Quarantine>,
    in_progress: InProgress,
    running_keys: Mutex<RunningKeys>,
    known_routes: tokio::sync::Mutex<KnownRoutes>,
}

impl Store {
    /// Checks the table and the configured statements, and touches no row.
    pub async fn open(pool: Arc<Pool>, config: &Config) -> Result<Self> {
        let mut session = pool.session().await.map_err(|error| match error {
            // A relay that runs waits for a promotion. At a start, the address is more likely wrong.
            Error::Replica { .. } => Error::Misconfigured(error.problems()),
            error => error.explain("cannot log in", "check database.url"),
        })?;
        let zone = config.database.time_zone;
        let table = inspect(&mut session, &config.outbox, zone, *config.dispatch.lease).await?;
        let rules = Rules {
            zone,
            guards_zone: table.created_at.is_datetime,
            head_start: config.head_start(),
            lease: *config.dispatch.lease,
            policies: config.retry.policies(),
        };

        let statements = Statements::prepare(&mut session, &table, config).await?;
        Ok(Self {
            pool,
            rules,
            outbox: config.outbox.clone(),
            table: RwLock::new(Arc::new(table)),
            statements,
            history: History::configured(config),
            zone_guard: Mutex::default(),
            quarantine: Mutex::default(),
            in_progress: InProgress::default(),
            running_keys: Mutex::default(),
            known_routes: Default::default(),
        })
    }

    /// After a reload, no claim takes the rows that are still at work under the earlier configuration.
    pub fn succeed(&mut self, earlier: &Self) {
        self.in_progress = earlier.in_progress.clone();
    }

    /// Checks that the user may claim rows, and that the server can.
    pub async fn check_claims(&self) -> Result<()> {
        let table = self.table();
        let mut session = self.pool.session().await?;
        session.prepare(&table.empty_update()).await.map_err(|error| {
            error.explain(
                "cannot claim rows",
                format!("grant SELECT, UPDATE and DELETE on {} to the relay's user", table.name),
            )
        })?;
        session
            .prepare(&format!("SELECT 1 FROM {} WHERE FALSE FOR UPDATE SKIP LOCKED", table.name))
            .await
            .map_err(|error| error.explain("cannot claim rows", "SKIP LOCKED needs MySQL 8.0 or MariaDB 10.6"))?;
        table.check_on_sent(&mut session, self.now()).await?;
        // InnoDB refuses to log a READ COMMITTED write as a statement.
        if session.row("SELECT @@log_bin AND @@binlog_format = 'STATEMENT'").await?.flag() {
            return Err(Error::from(
                problem!("cannot claim rows while the server's binlog_format is STATEMENT"; "set it to ROW or MIXED"),
            ));
        }
        Ok(())
    }

    /// Waits as a write would, behind LOCK TABLES, FLUSH TABLES WITH READ LOCK or an ALTER, and locks no row.
    pub async fn check_writes(&self) {
        self.pool.check_writes(&format!("SELECT 1 FROM {} WHERE FALSE FOR UPDATE", self.table().name)).await;
    }

    /// Reads the table's definition again, after it may have been altered or swapped.
    pub async fn reinspect(&self) -> Result<()> {
        let table = inspect(&mut self.pool.session().await?, &self.outbox, self.rules.zone, self.rules.lease).await?;
        *self.table.write() = Arc::new(table);
        Ok(())
    }

    /// A statement that the server refuses may mean that the table has changed.
    pub async fn reinspect_after(&self, error: &Error) {
        if !error.is_temporary() {
            let _ = self.reinspect().await;
        }
    }

    pub fn table_name(&self) -> String {
        self.pool.qualify(&self.outbox.table)
    }

    pub fn now(&self) -> Time {
        self.pool.now()
    }

    fn table(&self) -> Arc<Table> {
        self.table.read().clone()
    }
}

async fn inspect(session: &mut Session, outbox: &Outbox, zone: Tz, lease: Duration) -> Result<Table> {
    let schema = Schema::read(session, &outbox.table).await.map_err(|error| {
        let create = if outbox.is_own_table() { "create it with `outbox-relay migrate`, " } else { "" };
        error.explain(
            format!("cannot read table `{}`", outbox.table),
            format!("{create}check outbox.table, and grant SELECT on it"),
        )
    })?;
    Table::fit(&schema, outbox, zone, lease)
}
