//! The command line.

mod health;
mod migrate;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;
use clap::{Parser, Subcommand};

use crate::{config::Config, logging, relay};

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    /// The configuration file. OUTBOX_RELAY_<SECTION>__<KEY> overrides any key in it.
    #[arg(long, short, global = true, value_name = "FILE", env = "OUTBOX_RELAY_CONFIG")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Deliver rows until SIGTERM or SIGINT
    Run,
    /// Create the relay's own tables, or bring them up to date
    Migrate,
    /// Exit with 0 if the relay on this host answers on http.listen, else with 1
    Health,
}

pub fn main() -> ExitCode {
    execute(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn execute(cli: Cli) -> anyhow::Result<ExitCode> {
    let path = cli.config.context("no configuration; pass --config FILE, or write one with `outbox-relay init`")?;
    let config = Config::load(&path)?;
    let _log = logging::start(&config.log);
    // One thread is enough to keep a MySQL server busy, and spares each row the hand-offs between threads.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        match cli.command {
            Command::Run => relay::run(config).await?,
            Command::Health => health::run(&config).await?,
            Command::Migrate => migrate::run(&config).await?,
        }
        Ok(ExitCode::SUCCESS)
    });
    // A name lookup or a write to a full pipe must not hold up the exit.
    runtime.shutdown_background();
    result
}
