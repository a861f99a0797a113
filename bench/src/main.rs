//! The benchmark. `bench/README.md` gives the method.
//!
//! As in `testkit`, a run that goes wrong panics with a description, which also prints its contender's log.

mod compare;
mod figures;
mod lab;
mod peer;
mod perf;
mod stage;
mod targets;
mod usage;
mod wide;

use clap::{Parser, Subcommand};

/// Measures outbox-relay on a throwaway MySQL, and checks that every row arrives exactly once.
#[derive(Parser)]
#[command(name = "cargo bench-relay", bin_name = "cargo bench-relay")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Options of both commands")]
    lab: lab::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Latency, drain, CPU and memory beside Debezium's embedded engine
    Compare(compare::Options),
    /// Each feature of the relay, small and large
    Wide(wide::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let lab = lab::Lab::prepare(arguments.lab)?;
    match arguments.command {
        Command::Compare(options) => compare::run(&lab, &options).await,
        Command::Wide(options) => wide::run(&lab, &options).await,
    }
}
