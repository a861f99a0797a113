//! Connections whose every wait is bounded.
//!
//! mysql_async's pool drains a returned connection before it reuses the slot, and on a silent connection that
//! never ends. Here a connection comes back only if its last statement succeeded outside a transaction.

use std::{
    borrow::Cow,
    sync::Arc,
    time::{Duration, Instant},
};

use mysql_async::{BinlogStream, BinlogStreamRequest, Conn, Params, Row, Statement, prelude::Queryable};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    config::Config,
    row::Time,
    store::{
        Address, Error, Result,
        connection::{
            backends::{Backend, Backends},
            clock::Clock,
            grace::Grace,
            replica::Role,
        },
        sql::Cells,
    },
};

/// Nothing may depend on the server's defaults. The short timeouts make a frozen relay lose its locks.
/// MariaDB would turn a long list of ids into a join, which may read the whole table.
const SESSION_SETUP: &str = "SET NAMES utf8mb4; \
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; \
    SET time_zone = '+00:00', sql_mode = 'NO_ENGINE_SUBSTITUTION', completion_type = 0, \
        sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = 18446744073709551615, \
        wait_timeout = 5, net_read_timeout = 5, net_write_timeout = 5, \
        innodb_lock_wait_timeout = 1, lock_wait_timeout = 5 \
        /*M! , in_predicate_conversion_threshold = 0 */";
/// Sooner than the session's `wait_timeout`.
const RETIRE_AFTER: Duration = Duration::from_secs(3);
/// With the claims' three and the binlog's one, twenty relays fit in MySQL's default of 151 connections.
const MOST_SESSIONS: usize = 3;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// MariaDB has no UUID, and takes this comment for a comment.
const IDENTIFY: &str = "SELECT CONCAT_WS(' ', @@hostname, @@port, @@server_id /*!80000 , @@server_uuid */)";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Refuses a replica or a read-only server, even for a user whose privileges would let it write there.
    Write,
}

pub struct Pool {
    pub(in crate::store) address: Address,
    pub(in crate::store) clock: Clock,
    access: Access,
    /// The table that must not come from another server, if that is checked.
    unreplicated_table: Option<String>,
    timeout: Duration,
    slots: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The most recently used comes last.
    idle: Vec<Idle>,
    backends: Backends,
    /// Counts the times that the server turned out not to be the primary.
    failovers: u64,
    grace: Grace,
    /// By the last write check. A read-only schema shows in no variable.
    is_table_read_only: bool,
}

struct Idle {
    conn: Conn,
    origin: Origin,
    since: Instant,
}

/// Where a connection arrived, and when.
#[derive(Clone, Default)]
pub struct Origin {
    backend: Backend,
    failovers: u64,
}

impl State {
    fn is_current(&self, origin: &Origin) -> bool {
        origin.failovers == self.failovers && self.backends.is_current(&origin.backend)
    }
}

impl Pool {
    /// Checks the address. It does not connect yet.
    pub fn configure(config: &Config, access: Access) -> anyhow::Result<Arc<Self>> {
        let refuses_replica = access == Access::Write && !config.database.allow_replica;
        Ok(Arc::new(Self {
            address: Address::new(&config.database)?,
            clock: Clock::default(),
            access,
            unreplicated_table: refuses_replica.then(|| config.outbox.table.clone()),
            timeout: *config.database.timeout,
            slots: Semaphore::new(MOST_SESSIONS).into(),
            state: Mutex::default(),
        }))
    }

    /// A task must not ask for a second one while it has one.
    pub(in crate::store) async fn session(self: &Arc<Self>) -> Result<Session> {
        let slot = self.slots.clone().acquire_owned().await.ok();
        let mut session = self.reuse_or_connect().await?;
        session._slot = slot;
        Ok(session)
    }

    /// A session whose statements are one transaction. Dropping it before `commit` rolls that back.
    pub(in crate::store) async fn transaction(self: &Arc<Self>) -> Result<Session> {
        Ok(self.session().await?.into_transaction())
    }

    /// As [`Pool::transaction`], but outside the limit on sessions, so that it never waits behind a slow statement.
    pub(in crate::store) async fn unlimited_transaction(self: &Arc<Self>) -> Result<Session> {
        Ok(self.reuse_or_connect().await?.into_transaction())
    }

    pub(in crate::store) async fn new_session(self: &Arc<Self>) -> Result<Session> {
        self.connect(&self.address).await
    }

    /// A new session that fails rather than read a packet of more than `max_packet` bytes.
    pub(in crate::store) async fn new_limited_session(self: &Arc<Self>, max_packet: usize) -> Result<Session> {
        let mut session = self.connect(&self.address.with_max_packet(max_packet)).await?;
        session.is_pooled = false;
        Ok(session)
    }

    async fn reuse_or_connect(self: &Arc<Self>) -> Result<Session> {
        let idle = {
            let mut state = self.state.lock();
            let mut idle = std::mem::take(&mut state.idle);
            idle.retain(|idle| idle.since.elapsed() < RETIRE_AFTER && state.is_current(&idle.origin));
            let last = idle.pop();
            state.idle = idle;
            last
        };
        match idle {
            Some(Idle { conn, origin, .. }) => Ok(self.wrap(conn, origin)),
            None => self.connect(&self.address).await,
        }
    }

    async fn connect(self: &Arc<Self>, address: &Address) -> Result<Session> {
        let conn = self.within(CONNECT_TIMEOUT, address.connect()).await?;
        self.set_up(conn).await
    }

    async fn set_up(self: &Arc<Self>, conn: Conn) -> Result<Session> {
        // With no origin yet, a session that fails a check does not join the pool.
        let mut session = self.wrap(conn, Origin::default());
        // `init_connect` may have left a transaction open.
        let set_up = format!("{SESSION_SETUP}, autocommit = 1; {IDENTIFY}; COMMIT");
        let backend = Backend::from(session.row(&set_up).await?.text().unwrap_or_default());
        session.check_server().await?;
        let is_known = self.state.lock().backends.is_current(&backend);
        if !is_known {
            session.refuse_replica().await?;
        }
        let mut state = self.state.lock();
        state.backends.arrived_at(backend.clone());
        session.origin = Origin { backend, failovers: state.failovers };
        drop(state);
        Ok(session)
    }

    /// Opens a connection to see where the address leads now. Busy connections would otherwise never find out.
    pub async fn check_address(self: &Arc<Self>) -> Result<()> {
        // A login that fails, as on a server that is out of connections, is no reason to close those that work.
        let Ok(Ok(conn)) = tokio::time::timeout(CONNECT_TIMEOUT, self.address.connect()).await else { return Ok(()) };
        let mut session = self.set_up(conn).await?;
        session.is_pooled = false;
        session.refuse_replica().await
    }

    /// Runs a statement that waits whenever a write would, so that the grace runs from the end of such a time.
    pub(in crate::store) async fn check_writes(self: &Arc<Self>, sql: &str) {
        self.state.lock().grace.check_began(Instant::now());
        let result = async { self.session().await?.surviving_refusals().execute(sql).await }.await;
        let mut state = self.state.lock();
        state.is_table_read_only = matches!(result, Err(Error::ReadOnly));
        if !result.is_err_and(|error| error.is_temporary()) {
            state.grace.check_passed(Instant::now());
        }
    }

    /// Checks the server on the two connections that a claim and its load use, and so keeps those open.
    pub async fn ping(self: &Arc<Self>) -> Result<()> {
        let ping = async || self.session().await?.check_server().await;
        tokio::try_join!(ping(), ping())?;
        if self.state.lock().is_table_read_only { Err(Error::ReadOnly) } else { Ok(()) }
    }

    /// As in `shop.outbox`.
    pub fn qualify(&self, table: &str) -> String {
        format!("{}.{table}", self.address.database())
    }

    /// The database's clock, as last read.
    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// Whether the address still leads there, and the server has been the primary ever since.
    pub fn is_current(&self, origin: &Origin) -> bool {
        self.state.lock().is_current(origin)
    }

    /// Whether lapsed rows are to be left alone. Ask after locking them: the lock may have been long in coming.
    pub(in crate::store) fn is_in_grace(&self) -> bool {
        self.state.lock().grace.is_on(Instant::now())
    }

    fn wrap(self: &Arc<Self>, conn: Conn, origin: Origin) -> Session {
        Session {
            conn: Some(conn),
            _slot: None,
            pool: self.clone(),
            timeout: self.timeout,
            origin,
            is_pooled: true,
            in_transaction: false,
            has_begun: false,
            survives_refusal: false,
            last_used: Instant::now(),
        }
    }

    async fn within<T, E: Into<Error>>(
        &self,
        timeout: Duration,
        work: impl Future<Output = std::result::Result<T, E>>,
    ) -> Result<T> {
        let error = match tokio::time::timeout(timeout, work).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => error.into(),
            Err(_) => Error::Unavailable(format!("no answer within {}", humantime::format_duration(timeout))),
        };
        Err(self.failed(error))
    }

    /// What broke one connection has most likely broken the idle ones too.
    fn failed(&self, error: Error) -> Error {
        let mut state = self.state.lock();
        if error.is_temporary() {
            state.idle = Default::default();
            state.grace.statement_failed();
        }
        if matches!(error, Error::ReadOnly | Error::Replica { .. }) {
            state.backends = Backends::default();
            state.failovers += 1;
        }
        error
    }
}

pub(in crate::store) struct Session {
    /// Absent while a statement runs, and so for good if that fails or is abandoned.
    conn: Option<Conn>,
    _slot: Option<OwnedSemaphorePermit>,
    pool: Arc<Pool>,
    timeout: Duration,
    pub origin: Origin,
    is_pooled: bool,
    in_transaction: bool,
    has_begun: bool,
    survives_refusal: bool,
    /// When the last statement began. The server has been counting towards its `wait_timeout` for no longer.
    last_used: Instant,
}

impl Session {
    fn into_transaction(mut self) -> Self {
        self.in_transaction = true;
        self
    }

    /// For a statement whose time grows with the table.
    pub fn with_long_timeout(mut self) -> Self {
        self.timeout = self.timeout.max(Duration::from_secs(600));
        self
    }

    /// For a change of a table of any size. The session's settings may be changed, so it is not used again.
    pub fn for_administration(mut self) -> Self {
        (self.timeout, self.is_pooled) = (Duration::from_secs(7 * 86_400), false);
        self
    }

    /// Keeps the connection after a refusal: for a SELECT, or for a caller that undoes what came before it.
    pub fn surviving_refusals(mut self) -> Self {
        self.survives_refusal = true;
        self
    }

    /// Runs one or more statements in one round trip, and passes on the rows of all of them.
    pub async fn each_row(&mut self, sql: &str, mut each: impl FnMut(Row) + Send) -> Result<()> {
        let mut conn = self.take()?;
        // In the first statement's round trip. Behind ProxySQL, `autocommit = 0` would not last.
        let begins = self.in_transaction && !std::mem::replace(&mut self.has_begun, true);
        let sql = if begins { Cow::Owned(format!("START TRANSACTION;{sql}")) } else { Cow::Borrowed(sql) };
        let work = async {
            let mut result = conn.query_iter(&*sql).await?;
            while !result.is_empty() {
                result.for_each(&mut each).await?;
            }
            result.drop_result().await
        };
        let result = self.pool.within(self.timeout, work).await;
        if result.is_ok() || (self.survives_refusal && matches!(result, Err(Error::Refused { .. }))) {
            self.conn = Some(conn);
        }
        result
    }

    /// The rows of a SHOW statement, or `None` if the server refuses it.
    pub async fn show(&mut self, sql: &str) -> Result<Option<Vec<Row>>> {
        let (mut rows, survives_refusal) = (Vec::new(), std::mem::replace(&mut self.survives_refusal, true));
        let result = self.each_row(sql, |row| rows.push(row)).await;
        self.survives_refusal = survives_refusal;
        match result {
            Err(Error::Refused { .. }) => Ok(None),
            result => result.map(|()| Some(rows)),
        }
    }

    pub async fn rows(&mut self, sql: &str) -> Result<Vec<Cells>> {
        let mut rows = Vec::new();
        self.each_row(sql, |row| rows.push(Cells::from(row))).await?;
        Ok(rows)
    }

    /// The only row of a statement that always returns one.
    pub async fn row(&mut self, sql: &str) -> Result<Cells> {
        self.rows(sql).await?.pop().ok_or_else(|| Error::Unavailable("an expected row is missing".into()))
    }

    /// Returns the number of rows that the last statement changed.
    pub async fn execute(&mut self, sql: &str) -> Result<u64> {
        self.each_row(sql, drop).await?;
        Ok(self.conn.as_ref().map_or(0, Conn::affected_rows))
    }

    /// Runs `statements`, each ended by a semicolon, and commits in the same round trip.
    pub async fn commit(mut self, statements: &str) -> Result<()> {
        self.commit_then(statements, "").await
    }

    pub async fn commit_then(&mut self, statements: &str, afterwards: &str) -> Result<()> {
        self.execute(&format!("{statements}COMMIT;{afterwards}")).await?;
        self.in_transaction = false;
        Ok(())
    }

    /// Has the server check a statement's names and privileges without running it.
    pub async fn prepare(&mut self, sql: &str) -> Result<Statement> {
        let mut conn = self.take()?;
        let result = self.pool.within(self.timeout, conn.prep(sql)).await;
        if result.is_ok() || (self.survives_refusal && matches!(result, Err(Error::Refused { .. }))) {
            self.conn = Some(conn);
        }
        result
    }

    pub async fn execute_with(&mut self, sql: &str, params: Params) -> Result<u64> {
        if self.in_transaction && !self.has_begun {
            self.execute("").await?;
        }
        let mut conn = self.take()?;
        self.pool.within(self.timeout, conn.exec_drop(sql, params)).await?;
        Ok(self.conn.insert(conn).affected_rows())
    }

    /// Reads the server's clock, and whether it still takes writes.
    pub async fn check_server(&mut self) -> Result<()> {
        let asked = Instant::now();
        let mut row = self.row("SELECT UTC_TIMESTAMP(6), @@read_only, @@innodb_read_only").await?;
        self.pool.clock.set(row.utc()?, asked);
        let (read_only, innodb_read_only) = (row.is_on(), row.is_on());
        if (read_only || innodb_read_only) && self.pool.access == Access::Write {
            return Err(self.pool.failed(Error::ReadOnly));
        }
        Ok(())
    }

    async fn refuse_replica(&mut self) -> Result<()> {
        let pool = self.pool.clone();
        let Some(table) = &pool.unreplicated_table else { return Ok(()) };
        match self.role(pool.address.database(), table).await? {
            Role::Replica { primary } => Err(pool.failed(Error::Replica { primary })),
            Role::Primary | Role::Unknown => Ok(()),
        }
    }

    /// MariaDB's versions start at 10.
    pub fn is_mariadb(&self) -> bool {
        self.conn.as_ref().is_some_and(|conn| (10..20).contains(&conn.server_version().0))
    }

    pub fn is_mysql_since(&self, version: (u16, u16, u16)) -> bool {
        !self.is_mariadb() && self.conn.as_ref().is_some_and(|conn| conn.server_version() >= version)
    }

    pub async fn into_binlog(mut self, request: BinlogStreamRequest<'_>) -> Result<BinlogStream> {
        let conn = self.take()?;
        self.pool.within(self.timeout, conn.get_binlog_stream(request)).await
    }

    fn take(&mut self) -> Result<Conn> {
        self.last_used = Instant::now();
        self.conn.take().ok_or_else(|| Error::Unavailable("the connection has failed".into()))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        let is_reusable = self.is_pooled && !self.in_transaction && state.is_current(&self.origin);
        if let Some(conn) = self.conn.take().filter(|_| is_reusable) {
            state.idle.push(Idle { conn, origin: self.origin.clone(), since: self.last_used });
        }
    }
}
