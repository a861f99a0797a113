//! The server's settings, and a trial of its binlog.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;

use super::Account;
use crate::store::{
    Error, Pool, Result,
    binlog::stream_request,
    connection::{replica::Role, tls::is_loopback},
};

const FIRST_EVENT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Server {
    pub version: String,
    pub account: Account,
    pub is_read_only: bool,
    pub role: Role,
    /// What the user needs to see the role.
    pub monitor_privilege: &'static str,
    pub tls: Tls,
    /// `None` if the binlog is off.
    pub binlog_format: Option<String>,
    /// The statement that makes the server log rows.
    pub log_rows: &'static str,
}

pub enum Tls {
    Verified,
    /// The certificate's authority, but not its name.
    VerifiedCa,
    Unverified,
    NoneOnLoopback,
    None,
}

impl Pool {
    pub async fn describe_server(self: &Arc<Self>, table: &str) -> Result<Server> {
        let mut session = self.session().await?;
        let mut cipher = session.row("SHOW SESSION STATUS LIKE 'Ssl_cipher'").await?;
        let (_name, cipher) = (cipher.text(), cipher.text());
        let options = &self.address.options;
        let host = options.ip_or_hostname();
        let tls = match options.ssl_opts().filter(|_| cipher.is_some_and(|cipher| !cipher.is_empty())) {
            Some(tls) if tls.accept_invalid_certs() => Tls::Unverified,
            Some(tls) if tls.skip_domain_validation() => Tls::VerifiedCa,
            Some(_) => Tls::Verified,
            None if is_loopback(host) => Tls::NoneOnLoopback,
            None => Tls::None,
        };

        let sql = "SELECT VERSION(), CURRENT_USER(), @@read_only, @@innodb_read_only, \
                   IF(@@log_bin, @@GLOBAL.binlog_format, NULL)";
        let mut cells = session.row(sql).await?;
        Ok(Server {
            version: cells.text().unwrap_or_default(),
            account: Account::new(&cells.text().unwrap_or_default(), self.address.database()),
            is_read_only: [cells.is_on(), cells.is_on()].contains(&true),
            role: session.role(self.address.database(), table).await?,
            monitor_privilege: if session.is_mariadb() { "SLAVE MONITOR" } else { "REPLICATION CLIENT" },
            tls,
            binlog_format: cells.text(),
            log_rows: match session.is_mysql_since((8, 0, 0)) {
                true => "SET PERSIST binlog_format = 'ROW';",
                false => "SET GLOBAL binlog_format = 'ROW'; -- and in the server's option file",
            },
        })
    }

    /// The account that the URL most likely means, for when the server lets nobody in to ask.
    pub fn presumed_account(&self) -> Account {
        Account::new(&format!("{}@%", self.address.options.user().unwrap_or_default()), self.address.database())
    }

    /// Reads one event. Returns whether the server's filters let the database into the log.
    pub async fn try_binlog(self: &Arc<Self>) -> Result<bool> {
        let mut session = self.new_session().await?;
        let mut status = session.row(session.show_log_status()).await?;
        let (file, position) = (status.bytes().unwrap_or_default(), status.number().unwrap_or(0));
        let [only, ignored] = std::array::from_fn(|_| status.text().unwrap_or_default());
        let lists_it = |list: &str| list.split(',').any(|name| name == self.address.database());

        // A blocking stream would keep its thread on the server until the next write.
        let mut stream = session.into_binlog(stream_request(&file, position).with_non_blocking()).await?;
        match tokio::time::timeout(FIRST_EVENT_TIMEOUT, stream.next()).await {
            Ok(Some(event)) => drop(event?),
            _ => return Err(Error::Unavailable("the binlog stream brought no event".into())),
        }
        Ok(if only.is_empty() { !lists_it(&ignored) } else { lists_it(&only) })
    }
}
