//! The command line.

mod filter;
mod health;
mod list;
mod migrate;
mod output;
mod purge;
mod row_view;
mod status;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;
use clap::{Parser, Subcommand};

use crate::{
    config::Config,
    logging, relay,
    store::{Access, Pool, Store},
};

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 no such row, 4 not done or not in full";

#[derive(Parser)]
#[command(version, about, after_help = EXIT_CODES)]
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
    #[command(after_help = examples(&["run"]))]
    Run,
    /// Create the relay's own tables, or bring them up to date
    #[command(after_help = examples(&["migrate"]))]
    Migrate,
    /// Exit with 0 if the relay on this host answers on http.listen, else with 1
    #[command(after_help = examples(&["health"]))]
    Health,
    /// Count the rows by status, and recent failures by cause
    #[command(after_help = examples(&["status", "status --newer-than 1h --json"]))]
    Status(status::Args),
    /// List rows, newest first
    #[command(after_help = examples(&["list --status failed,expired --newer-than 2h", "list --cause NO_TEMPLATE --json"]))]
    List(list::Args),
    /// Delete the ended rows that are past retention
    #[command(after_help = examples(&["purge --dry-run", "purge --max-batches 0"]))]
    Purge(purge::Args),
}

fn examples(commands: &[&str]) -> String {
    let lines = commands.iter().map(|command| format!("\n  outbox-relay {command} --config relay.toml"));
    format!("Example{}:{}", if commands.len() > 1 { "s" } else { "" }, lines.collect::<String>())
}

/// 2 is clap's, for wrong usage.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Exit {
    Done = 0,
    Failed = 1,
    Incomplete = 4,
}

pub fn main() -> ExitCode {
    let exit = execute(Cli::parse()).unwrap_or_else(|error| {
        output::remark(&format!("error: {error:#}"));
        Exit::Failed
    });
    ExitCode::from(exit as u8)
}

fn execute(cli: Cli) -> anyhow::Result<Exit> {
    let path = cli.config.context("no configuration; pass --config FILE, or write one with `outbox-relay init`")?;
    let config = Config::load(&path)?;
    let _log = match cli.command {
        Command::Run => Some(logging::start(&config.log)),
        _ => {
            logging::start_lossless(&config.log);
            None
        }
    };
    // One thread is enough to keep a MySQL server busy, and spares each row the hand-offs between threads.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        match cli.command {
            Command::Run => relay::run(config).await.map(|()| Exit::Done),
            Command::Migrate => migrate::run(&config).await.map(|()| Exit::Done),
            Command::Health => health::run(&config).await.map(|()| Exit::Done),
            Command::Status(args) => status::run(&config, args).await,
            Command::List(args) => list::run(&config, args).await,
            Command::Purge(args) => purge::run(&config, args).await,
        }
    });
    // A name lookup or a write to a full pipe must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn open_table(config: &Config, access: Access) -> anyhow::Result<Store> {
    Ok(Store::open_table(Pool::configure(config, access)?, config).await?)
}
