//! Turns `database.url` into connection options, and logs in with them.

use std::{panic::AssertUnwindSafe, time::Duration};

use anyhow::{Context, bail};
use futures_util::FutureExt;
use mysql_async::{Conn, DriverError, Opts, OptsBuilder};
use percent_encoding::percent_decode_str;
use secrecy::ExposeSecret;
use url::Url;

use crate::{
    config::{self, read_text},
    problem::problem,
    store::{Error, Result, connection::tls, sql::literal},
};

const FORM: &str = "mysql://user:password@host:port/database";
/// MySQL's own ceiling, so that any row can be loaded.
const MAX_PACKET: usize = 1 << 30;

#[derive(Clone)]
pub struct Address {
    pub(in crate::store) options: Opts,
    /// `ssl-mode=PREFERRED`: a server without TLS is acceptable.
    tls_is_optional: bool,
}

impl Address {
    pub fn new(config: &config::Database) -> anyhow::Result<Self> {
        let text = match (&config.url, &config.url_file) {
            (Some(url), None) => url.expose_secret().to_owned(),
            (None, Some(file)) => read_text(file).context("database.url_file")?,
            (Some(_), Some(_)) => bail!(problem!("database.url and database.url_file are both set"; "keep one")),
            (None, None) => {
                bail!(problem!("database.url is not set"; "set it, or OUTBOX_RELAY_DATABASE__URL, to {FORM}"))
            }
        };
        // With an unescaped `/`, `?` or `#` in the password, any part of the URL may be part of it. Quote none.
        let malformed = || problem!("database.url is not of the form {FORM}"; "percent-encode characters such as / ? # @ in the password");
        let url = Url::parse(text.trim()).map_err(|_| malformed())?;
        let stray_at = url.path().contains('@')
            || url.query_pairs().any(|(name, value)| name.contains('@') || value.contains('@'));
        let database = decoded(url.path().trim_start_matches('/'));
        let host = url.host_str().ok_or_else(malformed)?.trim_matches(['[', ']']);
        if url.scheme() != "mysql"
            || url.fragment().is_some()
            || stray_at
            || database.is_empty()
            || url.username().is_empty()
        {
            bail!(malformed());
        }
        let password = match &config.password_file {
            Some(file) => {
                Some(read_text(file).context("database.password_file")?.trim_end_matches(['\r', '\n']).to_owned())
            }
            None => url.password().map(decoded),
        };

        let (tls, tls_is_optional) = tls::options(&url, host).context("database.url")?;
        let options = OptsBuilder::default()
            .ip_or_hostname(host)
            .tcp_port(url.port().unwrap_or(3306))
            .user(Some(decoded(url.username())))
            .pass(password)
            .db_name(Some(database))
            // PAM and LDAP accounts need the password itself, which may travel only inside TLS.
            .enable_cleartext_plugin(tls.is_some())
            .ssl_opts(tls)
            .prefer_socket(false)
            .tcp_keepalive(Some(Duration::from_secs(30)))
            .max_allowed_packet(Some(MAX_PACKET))
            .connect_attribute("program_name", env!("CARGO_PKG_NAME"));
        Ok(Self { options: options.into(), tls_is_optional })
    }

    pub fn database(&self) -> &str {
        self.options.db_name().unwrap_or_default()
    }

    /// For a connection that fails rather than read a larger packet.
    pub(in crate::store) fn with_max_packet(&self, bytes: usize) -> Self {
        let options = OptsBuilder::from_opts(self.options.clone()).max_allowed_packet(Some(bytes));
        Self { options: options.into(), ..*self }
    }

    pub(in crate::store) async fn connect(&self) -> Result<Conn> {
        // The driver panics when a `parsec` account is given no password.
        match AssertUnwindSafe(self.log_in()).catch_unwind().await {
            Ok(result) => result.map_err(|error| self.explain(error)),
            Err(_) => Err(Error::Login {
                problem: "the driver could not answer the server's request for the password".into(),
                fix: "check that database.url or database.password_file gives one".into(),
            }),
        }
    }

    async fn log_in(&self) -> mysql_async::Result<Conn> {
        match Conn::new(self.options.clone()).await {
            Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)) if self.tls_is_optional => {
                let plain = OptsBuilder::from_opts(self.options.clone()).ssl_opts(None).enable_cleartext_plugin(false);
                Conn::new(plain).await
            }
            result => result,
        }
    }

    /// Names the fix where the fault is in how the account authenticates.
    fn explain(&self, error: mysql_async::Error) -> Error {
        use mysql_async::Error::{Driver, Server};
        let alter = format!("ALTER USER {}@'%' IDENTIFIED", literal(self.options.user().unwrap_or_default()));
        let change_plugin = format!(
            "run, with the account's own host and password: {alter} WITH caching_sha2_password BY '...' \
             (on MariaDB: {alter} BY '...')"
        );
        let (problem, fix) = match error {
            // MySQL answers a user that does not exist with a plugin chosen at random.
            Driver(DriverError::UnknownAuthPlugin { name }) => (
                format!("the server asks for the authentication plugin {name}, which the relay does not have"),
                format!("check the user's name in database.url, and if it is right, {change_plugin}"),
            ),
            Driver(DriverError::MysqlOldPasswordDisabled) => {
                ("the account uses mysql_old_password, which is not safe".to_owned(), change_plugin)
            }
            Driver(DriverError::CleartextPluginDisabled) => (
                "the server asks for the password in clear text, as for PAM or LDAP, and there is no TLS".to_owned(),
                format!("set ssl-mode in database.url to REQUIRED or stricter, or {change_plugin}"),
            ),
            // A plugin that the client lacks, or that the server has not loaded.
            Server(error) if matches!(error.code, 1251 | 1524) => (error.message, change_plugin),
            Server(error) if matches!(error.code, 1820 | 1862) => (
                "the account's password has expired".to_owned(),
                format!("run, with the account's own host and a new password: {alter} BY '...'"),
            ),
            other => return other.into(),
        };
        Error::Login { problem, fix }
    }
}

fn decoded(part: &str) -> String {
    percent_decode_str(part).decode_utf8_lossy().into_owned()
}
