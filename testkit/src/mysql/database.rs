//! A fresh database with a user of its own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{Conn, OptsBuilder, Pool, PoolOpts};

use super::Mysql;
use crate::background::RUNTIME;

/// A database for one test, and a user for the relay. The methods here use every privilege;
/// only [`url`](Self::url) is limited to the user's grants.
#[derive(Clone)]
pub struct Database {
    account: Arc<Account>,
    pool: Pool,
}

/// The database and its user share a name.
struct Account {
    server: Mysql,
    name: String,
}

impl Database {
    pub const PASSWORD: &str = "relay-Test-pw-1";

    /// An empty database on the shared server.
    pub async fn new() -> Self {
        Self::on(&Mysql::shared().await).await
    }

    /// An empty database, whose user may do anything in it and read the binlog.
    pub async fn on(server: &Mysql) -> Self {
        let database = Self::without_grants(server, None).await;
        database.grant("ALL ON *").await;
        database.grant_replication().await;
        database
    }

    pub(crate) async fn without_grants(server: &Mysql, name: Option<&str>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let fresh = || format!("t{}x{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let name = name.map_or_else(fresh, str::to_owned);
        let password = Self::PASSWORD;
        let create = format!(
            "CREATE DATABASE {name} CHARACTER SET utf8mb4; \
             CREATE USER {name} IDENTIFIED BY '{password}'"
        );
        server.execute(&create).await;
        Self::open(server, name)
    }

    fn open(server: &Mysql, name: String) -> Self {
        let account = Arc::new(Account { server: server.clone(), name });
        let pool_options = PoolOpts::new().with_reset_connection(false);
        let pool = Pool::new(account.admin_options().pool_opts(pool_options));
        Self { account, pool }
    }

    /// This database as a replica on `server` holds it. Creates nothing.
    pub fn replicated_on(&self, server: &Mysql) -> Self {
        Self::open(server, self.name().to_owned())
    }

    pub fn server(&self) -> &Mysql {
        &self.account.server
    }

    /// The name of the database, and of the relay's user (at host `%`).
    pub fn name(&self) -> &str {
        &self.account.name
    }

    /// The relay's `database.url`.
    pub fn url(&self) -> String {
        self.url_via(self.server().address())
    }

    /// The relay's `database.url` through a [`Proxy`](crate::Proxy).
    pub fn url_via(&self, address: SocketAddr) -> String {
        format!("mysql://{0}:{1}@{address}/{0}", self.name(), Self::PASSWORD)
    }

    /// Gives the relay's user more, as in `grant("SELECT ON member")`.
    pub async fn grant(&self, privileges: &str) {
        self.execute(&format!("GRANT {privileges} TO {}", self.name())).await;
    }

    /// Takes privileges from the relay's user, as in `revoke("DELETE ON notification_push_outbox")`.
    pub async fn revoke(&self, privileges: &str) {
        self.execute(&format!("REVOKE {privileges} FROM {}", self.name())).await;
    }

    /// For the relay's user. Its open connections stay.
    pub async fn set_password(&self, password: &str) {
        self.execute(&format!("ALTER USER {} IDENTIFIED BY '{password}'", self.name())).await;
    }

    pub(crate) async fn grant_replication(&self) {
        self.grant(REPLICATION).await;
    }

    /// Forbids the relay's user to read the binlog.
    pub async fn revoke_replication(&self) {
        self.revoke(REPLICATION).await;
    }

    /// A new connection, for transactions and session settings.
    pub async fn conn(&self) -> Conn {
        Conn::new(self.account.admin_options()).await.expect("connect to MySQL")
    }

    /// Runs statements, separated by semicolons, on a pooled connection.
    pub async fn execute(&self, sql: &str) {
        execute(&mut self.pooled().await, sql).await;
    }

    pub async fn query<T: FromRow + Send + 'static>(&self, sql: &str) -> Vec<T> {
        let rows = self.pooled().await.query(sql).await;
        rows.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    /// The first row of a query that has one: `let count: u64 = db.value("SELECT COUNT(*) …").await`.
    pub async fn value<T: FromRow + Send + 'static>(&self, sql: &str) -> T {
        let first = self.query(sql).await.into_iter().next();
        first.unwrap_or_else(|| panic!("{sql}: no row"))
    }

    pub(crate) async fn pooled(&self) -> Conn {
        self.pool.get_conn().await.expect("connect to MySQL")
    }
}

const REPLICATION: &str = "REPLICATION SLAVE, REPLICATION CLIENT ON *.*";

impl Account {
    fn admin_options(&self) -> OptsBuilder {
        self.server.admin_options().db_name(Some(&self.name))
    }
}

impl Drop for Account {
    /// Leaves nothing behind on a server that outlives this process.
    fn drop(&mut self) {
        if self.server.is_throwaway() {
            return;
        }
        let options = self.server.admin_options();
        let sql = format!("DROP USER {0}; DROP DATABASE {0}", self.name);
        let (done, finished) = std::sync::mpsc::channel();
        RUNTIME.spawn(async move {
            if let Ok(mut conn) = Conn::new(options).await {
                done.send(conn.query_drop(sql).await).ok();
            }
        });
        finished.recv_timeout(Duration::from_secs(5)).ok();
    }
}

pub(super) async fn execute(conn: &mut Conn, sql: &str) {
    let outcome = conn.query_drop(sql).await;
    outcome.unwrap_or_else(|error| panic!("{sql}: {error}"));
}
