//! Turns `database.url` into connection options, with TLS chosen as the `mysql` client does.

use std::{net::IpAddr, path::Path, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use mysql_async::{ClientIdentity, Conn, DriverError, Opts, OptsBuilder, SslOpts};
use percent_encoding::percent_decode_str;
use secrecy::ExposeSecret;
use url::Url;

use crate::config::{self, read_text};

const FORM: &str = "mysql://user:password@host:port/database";
/// MySQL's own ceiling. One larger binlog event, of any table, would end the stream.
const MAX_PACKET: usize = 1 << 30;

pub struct Address {
    pub(super) options: Opts,
    /// `ssl-mode=PREFERRED`: a server without TLS is acceptable.
    tls_is_optional: bool,
}

impl Address {
    pub fn new(config: &config::Database) -> anyhow::Result<Self> {
        let text = match (&config.url, &config.url_file) {
            (Some(url), None) => url.expose_secret().to_owned(),
            (None, Some(file)) => read_text(file).context("database.url_file")?,
            (Some(_), Some(_)) => bail!("database.url and database.url_file are both set; keep one"),
            (None, None) => bail!("database.url is not set; set it, or OUTBOX_RELAY_DATABASE__URL, to {FORM}"),
        };
        // With an unescaped `/`, `?` or `#` in the password, any part of the URL may be part of it. Quote none.
        let malformed = || {
            anyhow!("database.url is not of the form {FORM}; percent-encode characters such as / ? # @ in the password")
        };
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
            return Err(malformed());
        }
        let password = match &config.password_file {
            Some(file) => {
                Some(read_text(file).context("database.password_file")?.trim_end_matches(['\r', '\n']).to_owned())
            }
            None => url.password().map(decoded),
        };

        let (tls, tls_is_optional) = tls(&url, host).context("database.url")?;
        let options = OptsBuilder::default()
            .ip_or_hostname(host)
            .tcp_port(url.port().unwrap_or(3306))
            .user(Some(decoded(url.username())))
            .pass(password)
            .db_name(Some(database))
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

    pub(super) async fn connect(&self) -> mysql_async::Result<Conn> {
        match Conn::new(self.options.clone()).await {
            Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)) if self.tls_is_optional => {
                Conn::new(OptsBuilder::from_opts(self.options.clone()).ssl_opts(None)).await
            }
            result => result,
        }
    }
}

fn decoded(part: &str) -> String {
    percent_decode_str(part).decode_utf8_lossy().into_owned()
}

fn tls(url: &Url, host: &str) -> anyhow::Result<(Option<SslOpts>, bool)> {
    let (mut mode, mut ca, mut certificate, mut key) = (None, None, None, None);
    for (name, value) in url.query_pairs() {
        let pem = || read_text(Path::new(&*value)).map(String::into_bytes).with_context(|| name.to_string());
        match name.to_lowercase().replace(['-', '_'], "").as_str() {
            "sslmode" => mode = Some(value.to_uppercase().replace('-', "_")),
            "sslca" => ca = Some(pem()?),
            "sslcert" => certificate = Some(pem()?),
            "sslkey" => key = Some(pem()?),
            _ => bail!("unknown parameter {name:?}; the known ones are ssl-mode, ssl-ca, ssl-cert and ssl-key"),
        }
    }
    ensure!(certificate.is_some() == key.is_some(), "ssl-cert and ssl-key go together; give both");

    let mode = mode.as_deref().unwrap_or(match (&ca, &certificate) {
        (Some(_), _) => "VERIFY_IDENTITY",
        (None, Some(_)) => "REQUIRED",
        (None, None) if is_loopback(host) => "DISABLED",
        (None, None) => "PREFERRED",
    });

    let identity = certificate.zip(key).map(|(certificate, key)| ClientIdentity::new(certificate.into(), key.into()));
    let options = SslOpts::default().with_client_identity(identity);
    let options = match (mode, ca) {
        ("DISABLED", None) => None,
        ("PREFERRED" | "REQUIRED", None) => Some(options.with_danger_accept_invalid_certs(true)),
        ("VERIFY_IDENTITY", None) => Some(options),
        ("VERIFY_IDENTITY", Some(ca)) => {
            Some(options.with_root_certs(vec![ca.into()]).with_disable_built_in_roots(true))
        }
        ("VERIFY_CA", _) => bail!(
            "ssl-mode=VERIFY_CA cannot be honoured: the driver always checks the host name too; \
             use VERIFY_IDENTITY, or REQUIRED to encrypt without checking"
        ),
        ("DISABLED" | "PREFERRED" | "REQUIRED", Some(_)) => {
            bail!("ssl-mode={mode} would ignore ssl-ca; use VERIFY_IDENTITY, or remove ssl-ca")
        }
        _ => bail!("unknown ssl-mode {mode:?}; use DISABLED, PREFERRED, REQUIRED or VERIFY_IDENTITY"),
    };
    Ok((options, mode == "PREFERRED"))
}

pub(super) fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
