//! The benchmark. `bench/README.md` gives the method.
//!
//! As in `testkit`, a run that goes wrong panics with a description, which also prints its contender's log.

mod compare;
mod figures;
mod kafka;
mod lab;
mod peer;
mod perf;
mod router;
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
    #[command(flatten, next_help_heading = "Options of all commands")]
    lab: lab::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Latency, drain, CPU and memory beside Debezium's embedded engine
    Compare(compare::Options),
    /// The same for Kafka, beside Debezium's outbox router
    Kafka(kafka::Options),
    /// Checks that the relay and that router make the same records from the same rows
    Router,
    /// Each feature of the relay, small and large
    Wide(wide::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let lab = lab::Lab::prepare(arguments.lab)?;
    match arguments.command {
        Command::Compare(options) => compare::run(&lab, &options).await,
        Command::Kafka(options) => kafka::run(&lab, &options).await,
        Command::Router => router::run(&lab).await,
        Command::Wide(options) => wide::run(&lab, &options).await,
    }
}
