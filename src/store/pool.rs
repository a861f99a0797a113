//! Connections whose every wait is bounded.
//!
//! mysql_async's pool drains a returned connection before it reuses the slot, and on a silent connection that
//! never ends. Here a connection comes back only if its last statement succeeded outside a transaction.
//! The pool needs no size limit: a fixed number of tasks use it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use mysql_async::{BinlogStream, BinlogStreamRequest, Conn, Params, Row, Statement, prelude::Queryable};
use parking_lot::Mutex;

use super::{Address, Error, Result, clock::Clock, sql::Cells};
use crate::row::Time;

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
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// After an outage, other relays get this long to write the results that they kept before their rows count as lapsed.
const SETTLE_GRACE: Duration = Duration::from_secs(6);
/// Connections that keep failing must not keep lapsed rows waiting for ever.
const BETWEEN_GRACES: Duration = Duration::from_secs(3);

/// A connection keeps its mode, so that a claim spends no time on a BEGIN.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Transactions = 0,
    Autocommit = 1,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Refuses a read-only server, even for a user whose privileges would let it write there.
    Write,
}

pub struct Pool {
    pub(super) address: Address,
    pub(super) clock: Clock,
    access: Access,
    timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// For each mode. The most recently used comes last.
    idle: [Vec<(Conn, Instant)>; 2],
    /// Counts the times that the server turned out to be read-only.
    failovers: u64,
    is_down: bool,
    recovered_at: Option<Instant>,
}

impl Pool {
    pub fn new(address: Address, access: Access, timeout: Duration) -> Arc<Self> {
        Arc::new(Self { address, clock: Clock::default(), access, timeout, state: Mutex::default() })
    }

    pub(super) async fn session(self: &Arc<Self>) -> Result<Session> {
        self.reuse_or_connect(Mode::Autocommit).await
    }

    /// A session whose statements are one transaction. Dropping it before `commit` rolls that back.
    pub(super) async fn transaction(self: &Arc<Self>) -> Result<Session> {
        let mut session = self.reuse_or_connect(Mode::Transactions).await?;
        session.in_transaction = true;
        Ok(session)
    }

    pub(super) async fn new_session(self: &Arc<Self>) -> Result<Session> {
        self.connect(Mode::Autocommit).await
    }

    async fn reuse_or_connect(self: &Arc<Self>, mode: Mode) -> Result<Session> {
        let idle = {
            let idle = &mut self.state.lock().idle[mode as usize];
            idle.retain(|(_, since)| since.elapsed() < RETIRE_AFTER);
            idle.pop()
        };
        match idle {
            Some((conn, _)) => Ok(self.wrap(conn, mode)),
            None => self.connect(mode).await,
        }
    }

    async fn connect(self: &Arc<Self>, mode: Mode) -> Result<Session> {
        let mut session = self.wrap(self.within(CONNECT_TIMEOUT, self.address.connect()).await?, mode);
        // `init_connect` may have left a transaction open.
        session.execute(&format!("{SESSION_SETUP}, autocommit = {}; COMMIT", mode as u8)).await?;
        session.check_server().await?;
        let mut state = self.state.lock();
        if std::mem::take(&mut state.is_down)
            && state.recovered_at.is_none_or(|at| at.elapsed() > SETTLE_GRACE + BETWEEN_GRACES)
        {
            state.recovered_at = Some(Instant::now());
        }
        Ok(session)
    }

    /// Checks the server on the two connections that a claim and its load use, and so keeps those open.
    pub async fn ping(self: &Arc<Self>) -> Result<()> {
        let ping = async |mode| self.reuse_or_connect(mode).await?.check_server().await;
        tokio::try_join!(ping(Mode::Transactions), ping(Mode::Autocommit)).map(drop)
    }

    /// The database's clock, as last read.
    pub fn now(&self) -> Time {
        self.clock.now()
    }

    pub fn failovers(&self) -> u64 {
        self.state.lock().failovers
    }

    pub(super) fn is_in_grace(&self) -> bool {
        self.state.lock().recovered_at.is_some_and(|at| at.elapsed() < SETTLE_GRACE)
    }

    fn wrap(self: &Arc<Self>, conn: Conn, mode: Mode) -> Session {
        Session {
            conn: Some(conn),
            mode,
            pool: self.clone(),
            timeout: self.timeout,
            failovers: self.failovers(),
            in_transaction: false,
            reads_only: false,
            last_used: Instant::now(),
        }
    }

    async fn within<T>(&self, timeout: Duration, work: impl Future<Output = mysql_async::Result<T>>) -> Result<T> {
        let error = match tokio::time::timeout(timeout, work).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => error.into(),
            Err(_) => Error::Unavailable(format!("no answer within {}", humantime::format_duration(timeout))),
        };
        Err(self.failed(error))
    }

    /// What broke one connection has most likely broken the idle ones too.
    fn failed(&self, error: Error) -> Error {
        if error.is_temporary() {
            let mut state = self.state.lock();
            state.idle = Default::default();
            state.is_down = true;
            state.failovers += u64::from(matches!(error, Error::ReadOnly));
        }
        error
    }
}

pub(super) struct Session {
    /// Absent while a statement runs, and so for good if that fails or is abandoned.
    conn: Option<Conn>,
    mode: Mode,
    pool: Arc<Pool>,
    timeout: Duration,
    failovers: u64,
    in_transaction: bool,
    reads_only: bool,
    /// When the last statement began. The server has been counting towards its `wait_timeout` for no longer.
    last_used: Instant,
}

impl Session {
    /// For a statement whose time grows with the table.
    pub fn patient(mut self) -> Self {
        self.timeout = self.timeout.max(Duration::from_secs(600));
        self
    }

    /// For a plain SELECT, whose refusal leaves nothing behind on the connection.
    pub fn reading(mut self) -> Self {
        self.reads_only = true;
        self
    }

    /// Runs one or more statements in one round trip, and passes on the rows of all of them.
    pub async fn each_row(&mut self, sql: &str, mut each: impl FnMut(Row) + Send) -> Result<()> {
        let mut conn = self.take()?;
        let work = async {
            let mut result = conn.query_iter(sql).await?;
            while !result.is_empty() {
                result.for_each(&mut each).await?;
            }
            result.drop_result().await
        };
        let result = self.pool.within(self.timeout, work).await;
        if result.is_ok() || (self.reads_only && matches!(result, Err(Error::Refused { .. }))) {
            self.conn = Some(conn);
        }
        result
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
        let statement = self.pool.within(self.timeout, conn.prep(sql)).await?;
        self.conn = Some(conn);
        Ok(statement)
    }

    pub async fn execute_with(&mut self, sql: &str, params: Params) -> Result<u64> {
        let mut conn = self.take()?;
        self.pool.within(self.timeout, conn.exec_drop(sql, params)).await?;
        Ok(self.conn.insert(conn).affected_rows())
    }

    /// Reads the server's clock, and whether it still takes writes.
    pub async fn check_server(&mut self) -> Result<()> {
        let asked = Instant::now();
        let mut row = self.row("SELECT UTC_TIMESTAMP(6), @@read_only OR @@innodb_read_only").await?;
        self.pool.clock.set(row.utc()?, asked);
        if row.flag() && self.pool.access == Access::Write {
            return Err(self.pool.failed(Error::ReadOnly));
        }
        Ok(())
    }

    /// MariaDB's versions start at 10.
    pub fn is_mysql_since(&self, version: (u16, u16, u16)) -> bool {
        self.conn
            .as_ref()
            .is_some_and(|conn| conn.server_version() >= version && !(10..20).contains(&conn.server_version().0))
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
        if let Some(conn) = self.conn.take().filter(|_| !self.in_transaction && self.failovers == state.failovers) {
            state.idle[self.mode as usize].push((conn, self.last_used));
        }
    }
}
