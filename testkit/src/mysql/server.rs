//! A handle on a server: the shared one, or a dedicated one that a test may stop and restart.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::binary::{SMALL_REDO_LOG, redo_log_flag};
use super::launcher::Launcher;
use super::source::Source;
use crate::{Process, Signal, Wait};

const START_LIMIT: Duration = Duration::from_secs(300);

const COMMON_FLAGS: [&str; 6] = [
    "--log-bin=binlog",
    "--binlog-format=ROW",
    "--character-set-server=utf8mb4",
    "--collation-server=utf8mb4_general_ci",
    "--max-connections=1000",
    "--loose-mysqlx=OFF",
];

/// Commits still survive a killed server, though not a power cut.
const RELAXED_DURABILITY: [&str; 4] = [
    "--innodb-flush-log-at-trx-commit=2",
    "--sync-binlog=0",
    "--innodb-doublewrite=0",
    "--loose-innodb-flush-method=nosync",
];

/// The settings of a dedicated server.
#[derive(Clone, Default)]
#[must_use]
pub struct MysqlBuilder {
    flags: Vec<String>,
    durable: bool,
    redo_log: Option<String>,
}

impl MysqlBuilder {
    /// Adds a server flag, which wins over the defaults. Start it with `--loose-` if only some servers know it.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    pub fn without_binlog(self) -> Self {
        self.flag("--skip-log-bin")
    }

    /// Keeps the server's own defaults for flushing and for the redo log's size, as a benchmark should.
    pub fn durable(mut self) -> Self {
        self.durable = true;
        self
    }

    /// A size such as `"1G"`.
    pub fn buffer_pool(self, size: &str) -> Self {
        self.flag(format!("--innodb-buffer-pool-size={size}"))
    }

    /// A size such as `"1G"`.
    pub fn redo_log(mut self, size: &str) -> Self {
        self.redo_log = Some(size.to_owned());
        self
    }

    pub async fn start(self) -> Mysql {
        self.try_start().await.unwrap_or_else(|error| panic!("{error:#}"))
    }

    pub async fn try_start(self) -> Result<Mysql> {
        let launcher = tokio::task::spawn_blocking(move || {
            let source = Source::find()?;
            let flags = self.into_flags(&source);
            Launcher::create(source, flags)
        })
        .await??;
        let address = launcher.address();
        let admin = Opts::from_url(&format!("mysql://root@{address}"))?;
        let owned = Owned { process: Mutex::default(), launcher };
        let version = owned.start(&admin).await?;
        Ok(Mysql(Arc::new(Server { address, admin, version, owned: Some(owned) })))
    }

    fn into_flags(self, source: &Source) -> Vec<String> {
        let is_mariadb = matches!(source, Source::Binary(binary) if binary.is_mariadb);
        let mut flags = COMMON_FLAGS.map(String::from).to_vec();
        let mut redo_log = self.redo_log.as_deref();
        if !self.durable {
            flags.extend(RELAXED_DURABILITY.map(String::from));
            redo_log = redo_log.or(Some(SMALL_REDO_LOG));
        }
        flags.extend(redo_log.map(|size| redo_log_flag(is_mariadb, size)));
        flags.extend(self.flags);
        flags
    }
}

/// A real server with the binlog on. A dedicated one ends with the last clone of its handle.
#[derive(Clone)]
pub struct Mysql(Arc<Server>);

struct Server {
    address: SocketAddr,
    admin: Opts,
    version: String,
    /// `None` for a server named by `OUTBOX_TEST_MYSQL_URL`.
    owned: Option<Owned>,
}

struct Owned {
    process: Mutex<Option<Arc<Process>>>,
    launcher: Launcher,
}

impl Mysql {
    /// The server that all tests of this process share. Leave its global state alone.
    pub async fn shared() -> Self {
        Self::try_shared().await.unwrap_or_else(|error| panic!("{error:#}"))
    }

    pub async fn try_shared() -> Result<Self> {
        static SHARED: OnceCell<Mysql> = OnceCell::const_new();
        let start = || async {
            match std::env::var("OUTBOX_TEST_MYSQL_URL") {
                Ok(url) => {
                    Self::running_at(&url).await.map_err(|error| error.context("cannot use OUTBOX_TEST_MYSQL_URL"))
                }
                Err(_) => Self::dedicated().try_start().await,
            }
        };
        SHARED.get_or_try_init(start).await.cloned()
    }

    /// A server for one test alone: `Mysql::dedicated().flag("--binlog-row-image=MINIMAL").start().await`.
    pub fn dedicated() -> MysqlBuilder {
        MysqlBuilder::default()
    }

    async fn running_at(url: &str) -> Result<Self> {
        let admin = Opts::from_url(url)?;
        let version = version_of(&admin).await?;
        let addresses = (admin.ip_or_hostname(), admin.tcp_port()).to_socket_addrs()?;
        let Some(address) = addresses.min_by_key(SocketAddr::is_ipv6) else {
            bail!("{} has no address", admin.ip_or_hostname());
        };
        Ok(Self(Arc::new(Server { address, admin, version, owned: None })))
    }

    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Such as `8.4.2` or `10.11.19-MariaDB-log`.
    pub fn version(&self) -> &str {
        &self.0.version
    }

    pub fn is_mariadb(&self) -> bool {
        self.version().contains("MariaDB")
    }

    /// A new connection with every privilege.
    pub async fn conn(&self) -> Conn {
        Conn::new(self.admin_options()).await.expect("connect to MySQL")
    }

    /// Runs statements, separated by semicolons, with every privilege.
    pub async fn execute(&self, sql: &str) {
        super::database::execute(&mut self.conn().await, sql).await;
    }

    /// Shuts the server down cleanly and keeps its data and port.
    pub async fn stop(&self) {
        self.owned().end(Signal::SIGTERM).await;
    }

    /// Ends the server with SIGKILL and keeps its data and port.
    pub async fn kill(&self) {
        self.owned().end(Signal::SIGKILL).await;
    }

    /// Starts the server on its old port, after stopping it if it runs, and waits until it answers.
    pub async fn restart(&self) {
        self.stop().await;
        let started = self.owned().start(&self.0.admin).await;
        started.unwrap_or_else(|error| panic!("{error:#}"));
    }

    /// With Docker, this is the pid of the attached client.
    pub fn pid(&self) -> u32 {
        self.owned().process.lock().as_ref().expect("a running server").pid()
    }

    /// MySQL keeps its self-generated certificates here. With Docker, the folder does not exist.
    pub fn data_dir(&self) -> PathBuf {
        self.owned().launcher.data_dir()
    }

    /// The server's error log.
    pub fn log(&self) -> String {
        self.owned().launcher.log()
    }

    pub(super) fn admin_options(&self) -> OptsBuilder {
        over_tcp(&self.0.admin)
    }

    pub(super) fn is_throwaway(&self) -> bool {
        self.0.owned.is_some()
    }

    fn owned(&self) -> &Owned {
        self.0.owned.as_ref().expect("only a dedicated server can be controlled")
    }
}

impl Owned {
    /// Returns the server's version once it answers.
    async fn start(&self, admin: &Opts) -> Result<String> {
        let process = Arc::new(self.launcher.spawn()?);
        *self.process.lock() = Some(process.clone());
        let mut wait = Wait::at_most(START_LIMIT);
        loop {
            if let Some(status) = process.exit_status() {
                bail!("MySQL ended as it started ({status}):\n{}", self.launcher.log());
            }
            match version_of(admin).await {
                Ok(version) => return Ok(version),
                Err(error) => wait.pause(format!("MySQL answers: {error}")).await,
            }
        }
    }

    async fn end(&self, signal: Signal) {
        let process = self.process.lock().take();
        if let Some(process) = process {
            self.launcher.signal(&process, signal);
            process.wait_for_exit().await;
        }
    }
}

fn over_tcp(options: &Opts) -> OptsBuilder {
    OptsBuilder::from_opts(options.clone()).prefer_socket(false)
}

async fn version_of(admin: &Opts) -> Result<String> {
    let mut conn = Conn::new(over_tcp(admin)).await?;
    let version = conn.query_first("SELECT VERSION()").await?;
    conn.disconnect().await?;
    Ok(version.unwrap_or_default())
}
