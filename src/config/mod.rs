//! The configuration's keys and defaults. `docs/configuration.md` describes them.

mod destinations;
mod file;
mod retry;
mod rules;
mod values;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    num::{NonZeroU32, NonZeroUsize},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use chrono_tz::Tz;
use secrecy::SecretString;
use serde::Deserialize;

pub use self::{
    destinations::{Amqp, DestinationSection, Fcm, Kafka, Priority, Stdout, Webhook},
    file::{read_text, read_toml},
    retry::Retry,
    values::{OnSent, Origin, Schedule, Span},
};
use crate::{problem::problem, row::Status};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub database: Database,
    #[serde(default)]
    pub outbox: Outbox,
    #[serde(default)]
    pub message: Message,
    pub fcm: Option<Fcm>,
    #[serde(default)]
    pub webhooks: BTreeMap<String, Webhook>,
    #[serde(default)]
    pub kafka: BTreeMap<String, Kafka>,
    #[serde(default)]
    pub amqp: BTreeMap<String, Amqp>,
    pub stdout: Option<Stdout>,
    #[serde(default)]
    pub binlog: Binlog,
    #[serde(default)]
    pub poller: Poller,
    #[serde(default)]
    pub retry: Retry,
    #[serde(default)]
    pub dispatch: Dispatch,
    /// Absent, nothing is ever deleted.
    pub retention: Option<Retention>,
    pub acks: Option<Acks>,
    pub history: Option<History>,
    #[serde(default)]
    pub http: Http,
    #[serde(default)]
    pub log: Log,
}

impl Config {
    /// Reads the file, lays the environment over it, and checks the keys against each other.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let config = Self::parse(path, &read_text(path)?)?;
        rules::check(&config).with_context(|| format!("{}, with any OUTBOX_RELAY_ overrides", path.display()))?;
        Ok(config)
    }

    /// As [`Config::load`] for a file that has this text, but it may be unfinished.
    pub fn parse(path: &Path, text: &str) -> anyhow::Result<Self> {
        let mut config: Self = file::parse_toml(path, text, std::env::vars_os())?;
        config.anchor_paths(path.parent().unwrap_or(Path::new("")));
        if let Some(retention) = &mut config.retention {
            retention.acks.clone_from(&config.acks);
        }
        Ok(config)
    }

    fn anchor_paths(&mut self, folder: &Path) {
        let mut paths =
            vec![&mut self.database.url_file, &mut self.database.password_file, &mut self.message.templates];
        paths.extend(self.fcm.iter_mut().flat_map(|fcm| [&mut fcm.credentials_file, &mut fcm.ca_file]));
        for hook in self.webhooks.values_mut() {
            paths.extend([&mut hook.secrets_file, &mut hook.bearer_token_file]);
            paths.extend([&mut hook.ca_file, &mut hook.client_cert_file, &mut hook.client_key_file]);
        }
        for amqp in self.amqp.values_mut() {
            paths.extend([&mut amqp.ca_file, &mut amqp.client_cert_file, &mut amqp.client_key_file]);
        }
        paths.extend(self.acks.iter_mut().map(|acks| &mut acks.secrets_file));
        for path in paths.into_iter().flatten() {
            *path = folder.join(&*path);
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Database {
    pub url: Option<SecretString>,
    pub url_file: Option<PathBuf>,
    pub password_file: Option<PathBuf>,
    #[serde(deserialize_with = "values::zone")]
    pub time_zone: Tz,
    #[serde(default = "Span::seconds::<10>")]
    pub timeout: Span,
    #[serde(default)]
    pub allow_replica: bool,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Outbox {
    pub table: String,
    /// Absent, the table is the relay's own.
    pub columns: Option<Columns>,
    pub statuses: Statuses,
    pub on_sent: Option<OnSent>,
}

impl Default for Outbox {
    fn default() -> Self {
        Self { table: "outbox".into(), columns: None, statuses: Statuses::default(), on_sent: None }
    }
}

impl Outbox {
    pub fn is_own_table(&self) -> bool {
        self.columns.is_none()
    }

    pub fn columns(&self) -> Columns {
        self.columns.clone().unwrap_or_else(|| Columns {
            deliver_at: Some("deliver_at".into()),
            expires_at: Some("expires_at".into()),
            destination: Some("destination".into()),
            ordering_key: Some("pending_key".into()),
            key_leased: Some("key_leased".into()),
            ..Columns::default()
        })
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Columns {
    pub id: String,
    pub status: String,
    pub retry_count: String,
    pub next_retry_at: String,
    pub last_error: String,
    pub created_at: String,
    pub updated_at: String,
    pub deliver_at: Option<String>,
    pub expires_at: Option<String>,
    pub destination: Option<String>,
    pub ordering_key: Option<String>,
    pub key_leased: Option<String>,
    pub sequence: Option<String>,
}

impl Columns {
    /// Each key that is set, and its column.
    pub fn by_key(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let keys = [
            ("id", Some(&self.id)),
            ("status", Some(&self.status)),
            ("retry_count", Some(&self.retry_count)),
            ("next_retry_at", Some(&self.next_retry_at)),
            ("last_error", Some(&self.last_error)),
            ("created_at", Some(&self.created_at)),
            ("updated_at", Some(&self.updated_at)),
            ("deliver_at", self.deliver_at.as_ref()),
            ("expires_at", self.expires_at.as_ref()),
            ("destination", self.destination.as_ref()),
            ("ordering_key", self.ordering_key.as_ref()),
            ("key_leased", self.key_leased.as_ref()),
            ("sequence", self.sequence.as_ref()),
        ];
        keys.into_iter().filter_map(|(key, column)| Some((key, column?)))
    }
}

impl Default for Columns {
    fn default() -> Self {
        Self {
            id: "id".into(),
            status: "status".into(),
            retry_count: "retry_count".into(),
            next_retry_at: "next_retry_at".into(),
            last_error: "last_error".into(),
            created_at: "created_at".into(),
            updated_at: "updated_at".into(),
            deliver_at: None,
            expires_at: None,
            destination: None,
            ordering_key: None,
            key_leased: None,
            sequence: None,
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Statuses {
    pub pending: String,
    pub sent: String,
    pub failed: String,
    pub expired: String,
}

impl Default for Statuses {
    fn default() -> Self {
        Self { pending: "PENDING".into(), sent: "SENT".into(), failed: "FAILED".into(), expired: "EXPIRED".into() }
    }
}

impl Statuses {
    pub fn word(&self, status: Status) -> &str {
        match status {
            Status::Pending => &self.pending,
            Status::Sent => &self.sent,
            Status::Failed => &self.failed,
            Status::Expired => &self.expired,
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Message {
    pub load: Option<String>,
    pub templates: Option<PathBuf>,
    pub single_line: Vec<String>,
    pub json_columns: Vec<String>,
    pub compact_json: bool,
    pub max_bytes: usize,
    pub id_prefix: String,
    /// Absent, it is on, except for FCM on an application's table.
    pub unique_ids: Option<bool>,
}

impl Default for Message {
    fn default() -> Self {
        Self {
            load: None,
            templates: None,
            single_line: Vec::new(),
            json_columns: Vec::new(),
            compact_json: false,
            max_bytes: 1 << 20,
            id_prefix: String::new(),
            unique_ids: None,
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Binlog {
    pub enabled: bool,
}

impl Default for Binlog {
    fn default() -> Self {
        Self { enabled: true }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Poller {
    pub interval: Span,
    pub head_start: Option<Span>,
}

impl Default for Poller {
    fn default() -> Self {
        Self { interval: Span::seconds::<1>(), head_start: None }
    }
}

impl Config {
    pub fn purges_on_schedule(&self) -> bool {
        self.retention.as_ref().is_some_and(|retention| retention.schedule.is_some())
    }

    /// An application's table gets no head start unless asked: it would send scheduled rows early.
    pub fn head_start(&self) -> Duration {
        let default = if self.outbox.is_own_table() { Span::seconds::<60>() } else { Span::seconds::<0>() };
        *self.poller.head_start.unwrap_or(default)
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Dispatch {
    pub destination: Option<String>,
    pub paused: Vec<String>,
    pub timeout: Span,
    /// Absent, each destination has its own default.
    pub hold: Option<Span>,
    pub lease: Span,
    pub rate_limit: u32,
    pub max_in_flight: NonZeroUsize,
    pub max_bytes_in_flight: NonZeroUsize,
    pub drain: Span,
}

impl Default for Dispatch {
    fn default() -> Self {
        Self {
            destination: None,
            paused: Vec::new(),
            timeout: Span::seconds::<15>(),
            hold: None,
            lease: Span::seconds::<45>(),
            rate_limit: 10_000,
            max_in_flight: const { NonZeroUsize::new(1500).unwrap() },
            max_bytes_in_flight: const { NonZeroUsize::new(64 << 20).unwrap() },
            drain: Span::seconds::<20>(),
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    /// Absent, only the `purge` command deletes.
    pub schedule: Option<Schedule>,
    /// Absent, the schedule is in `database.time_zone`.
    #[serde(deserialize_with = "values::some_zone")]
    pub time_zone: Option<Tz>,
    pub sent: Span,
    pub failed: Span,
    pub batch_size: NonZeroUsize,
    pub max_batches: usize,
    /// A copy of `[acks]`, whose table a purge also covers.
    #[serde(skip)]
    pub acks: Option<Acks>,
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            schedule: None,
            time_zone: None,
            sent: Span::seconds::<{ 7 * 86_400 }>(),
            failed: Span::seconds::<{ 30 * 86_400 }>(),
            batch_size: const { NonZeroUsize::new(500).unwrap() },
            max_batches: 0,
            acks: None,
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Acks {
    pub listen: SocketAddr,
    #[serde(deserialize_with = "values::secrets")]
    pub secrets: Vec<SecretString>,
    pub secrets_file: Option<PathBuf>,
    pub table: String,
    pub allowed_origins: Vec<Origin>,
    pub max_age: Span,
    pub rate_limit: NonZeroU32,
    pub max_connections: NonZeroU32,
}

impl Default for Acks {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 9465).into(),
            secrets: Vec::new(),
            secrets_file: None,
            table: "outbox_receipts".into(),
            allowed_origins: Vec::new(),
            max_age: Span::seconds::<{ 2 * 86_400 }>(),
            rate_limit: const { NonZeroU32::new(20_000).unwrap() },
            max_connections: const { NonZeroU32::new(2000).unwrap() },
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct History {
    pub table: String,
}

impl Default for History {
    fn default() -> Self {
        Self { table: "outbox_history".into() }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    pub listen: SocketAddr,
}

impl Default for Http {
    fn default() -> Self {
        Self { listen: ([127, 0, 0, 1], 9464).into() }
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: LogFormat,
    pub level: LogLevel,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

/// The secrets listed under `{section}.secrets`, or one a line in `{section}.secrets_file`.
pub fn secrets(section: &str, listed: &[SecretString], file: Option<&Path>) -> anyhow::Result<Vec<SecretString>> {
    let mut secrets = listed.to_vec();
    if let Some(file) = file {
        let text = read_text(file).with_context(|| format!("{section}.secrets_file"))?;
        secrets.extend(text.lines().map(str::trim).filter(|line| !line.is_empty()).map(SecretString::from));
    }
    anyhow::ensure!(
        !secrets.is_empty(),
        problem!("{section}.secrets is empty"; "list a secret there, or set {section}.secrets_file")
    );
    Ok(secrets)
}
