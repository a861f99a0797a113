//! A running relay.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::ops::Deref;
use std::process::{Command, ExitStatus};
use std::sync::OnceLock;

use tempfile::TempDir;

use super::Metrics;
use crate::{PATIENCE, Process, Signal, Wait, scratch_dir};

const LINES_SHOWN_ON_PANIC: usize = 40;

/// Killed when dropped; if the test is failing, the end of its log is printed.
/// `pid()`, `signal()`, `exit_status()` and `wait_for_exit()` come from [`Process`].
#[must_use = "the relay is killed when this is dropped"]
pub struct Relay {
    process: Process,
    output: TempDir,
    address: OnceLock<SocketAddr>,
    client: reqwest::Client,
}

impl Deref for Relay {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Relay {
    pub(super) fn spawn(mut command: Command) -> Self {
        let output = scratch_dir();
        let file = |name| File::create(output.path().join(name)).expect("create an output file");
        let process = Process::spawn(command.stdout(file("stdout")).stderr(file("stderr")))
            .unwrap_or_else(|error| panic!("cannot run {}: {error}", command.get_program().display()));
        // No roots to load, and no idle connection for a frozen or stopping relay to deal with.
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0);
        let client = client.timeout(PATIENCE).build().expect("an HTTP client");
        Self { process, output, address: OnceLock::new(), client }
    }

    /// Everything written to stderr so far.
    pub fn logs(&self) -> String {
        self.read("stderr")
    }

    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// Waits for a log line that contains `text`, and returns it.
    pub async fn wait_for_log(&self, text: &str) -> String {
        let mut wait = Wait::default();
        loop {
            let exit_status = self.exit_status();
            let logs = self.logs();
            let mut whole_lines = logs.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            if let Some(line) = whole_lines.find(|line| line.contains(text)) {
                return line.trim_end().to_owned();
            }
            assert_eq!(exit_status, None, "the relay exited without logging {text:?}");
            wait.pause(format!("the relay logs {text:?}")).await;
        }
    }

    /// Waits until the HTTP server listens.
    pub async fn address(&self) -> SocketAddr {
        if let Some(address) = self.address.get() {
            return *address;
        }
        let line = self.wait_for_log("listening").await;
        let address = line.split(['=', '"', ' ']).find_map(|word| word.parse().ok());
        *self.address.get_or_init(|| address.unwrap_or_else(|| panic!("no address in {line:?}")))
    }

    /// The status and the body of a GET, such as of `/healthz`.
    pub async fn get(&self, path: &str) -> (u16, String) {
        self.try_get(path).await.unwrap_or_else(|error| panic!("GET {path}: {error:?}"))
    }

    async fn try_get(&self, path: &str) -> reqwest::Result<(u16, String)> {
        let url = format!("http://{}{path}", self.address().await);
        let response = self.client.get(url).send().await?;
        Ok((response.status().as_u16(), response.text().await?))
    }

    pub async fn is_ready(&self) -> bool {
        matches!(self.try_get("/readyz").await, Ok((200, _)))
    }

    pub async fn wait_until_ready(&self) {
        let mut wait = Wait::default();
        while !self.is_ready().await {
            assert_eq!(self.exit_status(), None, "the relay exited before it was ready");
            wait.pause("the relay is ready").await;
        }
    }

    pub async fn metrics(&self) -> Metrics {
        let (status, text) = self.get("/metrics").await;
        assert_eq!(status, 200, "{text}");
        Metrics { text }
    }

    /// As [`Metrics::get`], with 0 for a missing series: `metric("dispatch_total", &[("trigger", "binlog")])`.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.metrics().await.get(name, labels).unwrap_or_default()
    }

    /// Waits until a metric exists and has exactly this value.
    pub async fn wait_for_metric(&self, name: &str, labels: &[(&str, &str)], value: f64) {
        let mut wait = Wait::default();
        loop {
            let seen = self.metrics().await.get(name, labels);
            if seen == Some(value) {
                return;
            }
            wait.pause(format!("{name}{labels:?} is {value}; it is {seen:?}")).await;
        }
    }

    /// SIGTERM, then waits for the exit.
    pub async fn terminate(&self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.wait_for_exit().await
    }

    /// SIGKILL, then waits for the exit.
    pub async fn kill(&self) {
        self.signal(Signal::SIGKILL);
        self.wait_for_exit().await;
    }

    /// SIGHUP. Returns the log line that says how the reload ended.
    pub async fn reload(&self) -> String {
        let earlier = self.logs().lines().count();
        self.signal(Signal::SIGHUP);
        let is_the_end = |line: &&str| line.contains("INFO reloaded") || line.contains("the reload was refused");
        let ending = || self.logs().lines().skip(earlier).find(is_the_end).map(String::from);
        Wait::default().until("the reload ends", ending).await
    }

    /// `/status.json`.
    pub async fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.get("/status.json").await.1).expect("JSON")
    }

    /// Waits until the check of this name shows the alert, and returns that problem's cause and fix.
    pub async fn wait_for_problem(&self, check: &str, alert: &str) -> String {
        let mut wait = Wait::default();
        loop {
            let status = self.status().await;
            let checks = status["checks"].as_array().into_iter().flatten().filter(|it| it["name"] == check);
            let mut problems = checks.flat_map(|check| check["problems"].as_array().into_iter().flatten());
            if let Some(problem) = problems.find(|problem| problem["alert"] == format!("OutboxRelay{alert}")) {
                return format!("{} {}", problem["cause"], problem["fix"]);
            }
            wait.pause(format!("{check} shows {alert}; the status is {status}")).await;
        }
    }

    pub async fn wait_until_healthy(&self) {
        let mut wait = Wait::default();
        while let status = self.status().await
            && status["level"] != "ok"
        {
            wait.pause(format!("the relay is healthy; the status is {status}")).await;
        }
    }

    /// SIGSTOP.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    /// SIGCONT.
    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.output.path().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = self.logs();
            let lines: Vec<&str> = logs.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LINES_SHOWN_ON_PANIC)..];
            eprintln!("--- the log of relay {} ends with:\n{}", self.pid(), tail.join("\n"));
        }
    }
}
