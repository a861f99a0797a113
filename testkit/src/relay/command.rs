//! The relay's command line and environment.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use super::Relay;
use crate::{Database, FakeFcm, ReservedPort};

const PREFIX: &str = "OUTBOX_RELAY_";

/// A port of ours on which nothing listens, so that a forgotten `fcm.endpoint` cannot mean Google.
static NOWHERE: LazyLock<ReservedPort> = LazyLock::new(ReservedPort::find);

/// A way to start the relay. Clone it, or call it again, for several relays with one config.
#[derive(Clone, Debug)]
#[must_use]
pub struct RelayCommand {
    binary: PathBuf,
    config: Option<PathBuf>,
    environment: BTreeMap<String, String>,
    folder: Option<PathBuf>,
}

/// What a finished subcommand left.
#[derive(Clone, Debug)]
pub struct Output {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Asserts exit code 0.
    #[track_caller]
    pub fn expect_success(self) -> Self {
        assert_eq!(self.code, Some(0), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

impl RelayCommand {
    /// With a free port for `http.listen`, and an `fcm.endpoint` that leads nowhere.
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self { binary: binary.into(), config: None, environment: BTreeMap::new(), folder: None }
            .set("http.listen", "127.0.0.1:0")
            .set("fcm.endpoint", format!("http://{}", NOWHERE.address()))
    }

    /// Passed as `--config`, after the other arguments.
    pub fn config(mut self, file: impl Into<PathBuf>) -> Self {
        self.config = Some(file.into());
        self
    }

    /// Overrides a key through the environment: `set("retry.backoff", r#"["1s"]"#)`.
    pub fn set(self, key: &str, value: impl Display) -> Self {
        self.env(&variable(key), value)
    }

    /// Takes an override back.
    pub fn unset(mut self, key: &str) -> Self {
        assert_ne!(key, "fcm.endpoint", "the default is Google's; see `without_fcm`");
        self.environment.remove(&variable(key));
        self
    }

    /// Takes all `fcm.*` overrides back. Only for a config that has no FCM destination.
    pub fn without_fcm(mut self) -> Self {
        self.environment.retain(|name, _| !name.starts_with(&variable("fcm.")));
        self
    }

    pub fn env(mut self, name: &str, value: impl Display) -> Self {
        self.environment.insert(name.to_owned(), value.to_string());
        self
    }

    pub fn current_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folder = Some(folder.into());
        self
    }

    pub fn database(self, database: &Database) -> Self {
        self.set("database.url", database.url())
    }

    /// Sets the endpoint, the key and, for TLS, the authority to trust.
    pub fn fcm(self, fcm: &FakeFcm) -> Self {
        let command = self.set("fcm.endpoint", fcm.url()).set("fcm.credentials_file", fcm.key_file().display());
        match fcm.ca_file() {
            Some(file) => command.set("fcm.ca_file", file.display()),
            None => command.unset("fcm.ca_file"),
        }
    }

    /// Starts `run` and waits until it is ready.
    pub async fn start(&self) -> Relay {
        let relay = self.spawn(&["run"]);
        relay.wait_until_ready().await;
        relay
    }

    /// Starts a subcommand, such as `["run"]`, and waits for nothing.
    pub fn spawn(&self, arguments: &[&str]) -> Relay {
        Relay::spawn(self.command(arguments))
    }

    /// Runs a subcommand to its end: `output(&["show", "7", "--json"])`.
    pub async fn output(&self, arguments: &[&str]) -> Output {
        let relay = self.spawn(arguments);
        let code = relay.wait_for_exit().await.code();
        Output { code, stdout: relay.stdout(), stderr: relay.logs() }
    }

    /// The bare command, for a caller that needs its own stdin or pipes.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments);
        if let Some(config) = &self.config {
            command.arg("--config").arg(config);
        }
        if let Some(folder) = &self.folder {
            command.current_dir(folder);
        }
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with(PREFIX)
                || upper.ends_with("_PROXY")
                || matches!(upper.as_str(), "GOOGLE_APPLICATION_CREDENTIALS" | "RUST_LOG")
            {
                command.env_remove(name);
            }
        }
        command.envs(&self.environment);
        command
    }
}

fn variable(key: &str) -> String {
    format!("{PREFIX}{}", key.to_uppercase().replace('.', "__"))
}
