//! What all runs share: the relay's binary, the server's settings and the folder for results.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testkit::{Kafka, Mysql, MysqlBuilder, RelayCommand};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The relay's binary [default: builds the release one]
    #[arg(long, global = true, value_name = "FILE")]
    relay: Option<PathBuf>,
    /// Overrides a key of the relay, such as dispatch.max_in_flight=1000; repeatable
    #[arg(long = "set", global = true, value_name = "KEY=VALUE", value_parser = key_and_value)]
    overrides: Vec<(String, String)>,
    /// Adds a server flag, such as --innodb-buffer-pool-size=1G; repeatable
    #[arg(long = "mysql-flag", global = true, value_name = "FLAG", allow_hyphen_values = true)]
    mysql_flags: Vec<String>,
    /// Where results go [default: target/bench-relay]
    #[arg(long, global = true, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

fn key_and_value(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

pub struct Lab {
    relay: PathBuf,
    out: PathBuf,
    options: Options,
}

impl Lab {
    pub fn prepare(options: Options) -> Result<Self> {
        let relay = options.relay.clone().map_or_else(build_relay, Ok)?;
        ensure!(relay.is_file(), "--relay: there is no file {}", relay.display());
        if cfg!(debug_assertions) {
            eprintln!("This is a debug build, so the receiver is slow and the figures mean little.");
        }
        let out = options.out.clone().map_or_else(cache, Ok)?;
        fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
        Ok(Self { relay, out, options })
    }

    /// A server at default durability.
    pub async fn server(&self, settings: MysqlBuilder) -> Result<Mysql> {
        let settings = self.options.mysql_flags.iter().fold(settings.durable(), MysqlBuilder::flag);
        let server = settings.try_start().await?;
        ensure!(
            !server.is_mariadb(),
            "the server found is {}, and the benchmark needs MySQL; set OUTBOX_TEST_MYSQLD to a MySQL 8.4 mysqld",
            server.version()
        );
        Ok(server)
    }

    /// The relay with a file from `config/`, no rate limit, these `keys`, and above all the user's overrides.
    pub fn relay(&self, config: &str, keys: &[(&str, &str)]) -> RelayCommand {
        let command = RelayCommand::new(&self.relay).config(repository().join("config").join(config));
        let command = command.set("dispatch.rate_limit", 0);
        let overrides = self.options.overrides.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        keys.iter().copied().chain(overrides).fold(command, |command, (key, value)| command.set(key, value))
    }

    pub fn relay_to_kafka(&self, kafka: &Kafka, config: &Path) -> RelayCommand {
        self.relay("kafka.toml", &[("kafka.default.brokers", &kafka.brokers())]).without_fcm().config(config)
    }

    /// What a reader needs to know of where figures came from.
    pub fn conditions(&self, mysql_version: &str) -> Value {
        let cpu_info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpu_info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        json!({
            "date": chrono::Utc::now().date_naive(),
            "cpu": model.map(|(_, name)| name),
            "cores": std::thread::available_parallelism().ok(),
            "mysql": mysql_version,
            "mysql_flags": self.options.mysql_flags,
            "relay_overrides": self.options.overrides,
        })
    }

    pub fn save(&self, name: &str, text: &str) -> Result<()> {
        let path = self.out.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("Wrote {}", path.display());
        Ok(())
    }
}

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

fn cache() -> Result<PathBuf> {
    Ok(target_folder()?.join("bench-relay"))
}

fn target_folder() -> Result<PathBuf> {
    let program = env::current_exe()?;
    Ok(program.ancestors().nth(2).context("the benchmark must run from Cargo's target folder")?.into())
}

fn build_relay() -> Result<PathBuf> {
    let mut cargo = Command::new("cargo");
    // `cargo run` sets these, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    run(cargo.current_dir(repository()).args(["build", "--release", "--package", "outbox-relay"]))?;
    Ok(target_folder()?.join("release/outbox-relay"))
}

/// Runs a tool to its end, with its output on stderr, since stdout is for results.
pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.stdout(std::io::stderr()).status();
    let status = status.with_context(|| format!("cannot run {program}; is it installed?"))?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}
