//! The command line.

mod adopt;
mod doctor;
mod edit;
mod filter;
mod health;
mod init;
mod list;
mod migrate;
mod output;
mod preview;
mod purge;
mod row_view;
mod show;
mod status;
mod when;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};

use crate::{
    config::{Config, Log, LogLevel},
    logging, relay,
    row::Row,
    store::{Access, Pool, Store, edit::RowEdit},
};

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 no such row, 4 not done or not in full";
const COMPLETION_EXAMPLES: &str = "Examples:
  source <(outbox-relay completions bash)
  outbox-relay completions zsh > _outbox-relay";

#[derive(Parser)]
#[command(version, about, after_help = format!("{}\n\n{EXIT_CODES}", examples(&["init --preset webhook", "migrate", "doctor", "run"])))]
struct Cli {
    /// The configuration file. OUTBOX_RELAY_<SECTION>__<KEY> overrides any key in it.
    #[arg(long, short, global = true, value_name = "FILE", env = "OUTBOX_RELAY_CONFIG")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a commented configuration, and its templates, to --config or relay.toml
    #[command(after_help = examples(&["init --preset rental", "init --preset webhook"]))]
    Init(init::Options),
    /// Fit the relay to an outbox table that you have. Writes --config or relay.toml, and SQL beside it
    #[command(after_help = examples(&["adopt outbox_event", r#"adopt outbox_event --apply --pending "status = 'NEW'""#]))]
    Adopt(adopt::Args),
    #[command(flatten)]
    Configured(Box<Configured>),
    /// Print a shell's completion script
    #[command(after_help = COMPLETION_EXAMPLES)]
    Completions { shell: clap_complete::Shell },
}

/// The subcommands that read the configuration.
#[derive(Subcommand)]
enum Configured {
    /// Deliver rows until SIGTERM or SIGINT. SIGHUP reloads the configuration
    #[command(after_help = examples(&["run"]))]
    Run,
    /// Create the relay's own tables, or bring them up to date
    #[command(after_help = examples(&["migrate"]))]
    Migrate,
    /// Exit with 0 if the relay on this host answers on http.listen, else with 1
    #[command(after_help = examples(&["health"]))]
    Health,
    /// Check the set-up, and print the fix for each problem. It changes nothing
    #[command(after_help = examples(&["doctor", "doctor --json"]))]
    Doctor(doctor::Args),
    /// Count the rows by status, and recent failures by cause
    #[command(after_help = examples(&["status", "status --newer-than 1h --json"]))]
    Status(status::Args),
    /// List rows, newest first
    #[command(after_help = examples(&["list --status failed,expired --ended-since 2h", "list --match member_id=42 --since 14:00 --until 14:10", "list --cause NO_TEMPLATE --json"]))]
    List(list::Args),
    /// Show one row in full, with its recipient and its failed attempts
    #[command(after_help = examples(&["show 17", "show 17 --json"]))]
    Show(show::Args),
    /// Print the request that a row, or some values, would make. It sends nothing
    #[command(after_help = examples(&["preview 17", "preview --kind USER_RENTAL_APPROVED --values umbrella"]))]
    Preview(preview::Args),
    /// Send ended rows again, with fresh retries and a fresh TTL. Sent ones need --status sent
    #[command(after_help = examples(&["replay 17 18", "replay 17 --status sent", "replay --status expired --ended-since 2h --dry-run", "replay --cause UNAVAILABLE --yes"]))]
    Replay(edit::Args),
    /// End pending rows as failed, except those in flight
    #[command(after_help = examples(&["cancel 17", "cancel --until 5m --dry-run", "cancel --cause NO_TEMPLATE --yes"]))]
    Cancel(edit::Args),
    /// Delete the ended rows that are past retention
    #[command(after_help = examples(&["purge --dry-run", "purge --max-batches 0"]))]
    Purge(purge::Args),
}

fn examples(commands: &[&str]) -> String {
    let lines = commands.iter().map(|command| format!("\n  outbox-relay {command} --config relay.toml"));
    format!("Example{}:{}", if commands.len() > 1 { "s" } else { "" }, lines.collect::<String>())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Exit {
    Done = 0,
    Failed = 1,
    /// Also clap's.
    Usage = 2,
    NoSuchRow = 3,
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
    let new_config = cli.config.as_deref().unwrap_or(Path::new("relay.toml"));
    match cli.command {
        Command::Init(options) => init::run(&options, new_config)?,
        Command::Adopt(args) => {
            logging::start_lossless(&Log::default());
            return block_on(adopt::run(new_config, args));
        }
        Command::Completions { shell } => {
            // Through a buffer, because `generate` panics if the reader has gone.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), env!("CARGO_PKG_NAME"), &mut script);
            // For bash, clap_complete 4.6 spells the hyphen in the program's name in two ways, and so offers no options.
            output::print(&String::from_utf8_lossy(&script).replace("outbox__subcmd__relay", "outbox__relay"))?;
        }
        Command::Configured(command) => {
            let path =
                cli.config.context("no configuration; pass --config FILE, or write one with `outbox-relay init`")?;
            return execute_with(&path, *command);
        }
    }
    Ok(Exit::Done)
}

fn execute_with(path: &Path, command: Configured) -> anyhow::Result<Exit> {
    let config = Config::load(path)?;
    let _log = match command {
        Configured::Run => Some(logging::start(&config.log)),
        // Their log is the only record of what they overwrite, so no setting silences it.
        Configured::Replay(_) | Configured::Cancel(_) => {
            logging::start_lossless(&Log { level: LogLevel::Info, ..config.log });
            None
        }
        _ => {
            logging::start_lossless(&config.log);
            None
        }
    };
    block_on(async {
        match command {
            Configured::Run => relay::run(path, config).await.map(|()| Exit::Done),
            Configured::Migrate => migrate::run(&config).await.map(|()| Exit::Done),
            Configured::Health => health::run(&config).await.map(|()| Exit::Done),
            Configured::Status(args) => status::run(&config, args).await,
            Configured::List(args) => list::run(&config, args).await,
            Configured::Doctor(args) => doctor::run(&config, args).await,
            Configured::Show(args) => show::run(&config, args).await,
            Configured::Preview(args) => preview::run(&config, args).await,
            Configured::Replay(args) => edit::run(&config, RowEdit::Replay, args).await,
            Configured::Cancel(args) => edit::run(&config, RowEdit::Cancel, args).await,
            Configured::Purge(args) => purge::run(&config, args).await,
        }
    })
}

fn block_on(command: impl Future<Output = anyhow::Result<Exit>>) -> anyhow::Result<Exit> {
    // One thread is enough to keep a MySQL server busy, and spares each row the hand-offs between threads.
    // Few events a tick keep few replies in memory at once.
    let runtime = tokio::runtime::Builder::new_current_thread().max_io_events_per_tick(64).enable_all().build()?;
    let result = runtime.block_on(command);
    // A name lookup or a write to a full pipe must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn open_table(config: &Config, access: Access) -> anyhow::Result<Store> {
    Ok(Store::open_table(Pool::configure(config, access)?, config).await?)
}

async fn open_for_loading(config: &Config, access: Access) -> anyhow::Result<Store> {
    Ok(Store::open_for_loading(Pool::configure(config, access)?, config).await?)
}

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write it as NAME=VALUE")
}

/// Says so if there is no such row.
async fn find_row(store: &Store, id: &str) -> anyhow::Result<Option<Row>> {
    let id = store.parse_id(id)?;
    let row = store.find(&id).await?;
    if row.is_none() {
        output::remark(&format!("there is no row {}; it may have been purged", id.printable()));
    }
    Ok(row)
}
