//! Logs to standard error, from a thread of its own so that a slow reader never delays a send.

use std::io::BufWriter;

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt,
    prelude::*,
};

use crate::config::{Log, LogFormat, LogLevel};

/// Lines past this many are dropped while the reader is stuck.
const QUEUED_LINES: usize = 16_384;

/// Dropping the guard writes out what is queued.
pub fn start(config: &Log) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).finish(BufWriter::new(std::io::stderr()));
    install(config, writer);
    guard
}

/// For a command whose log is a record: it waits for a slow reader, and drops no line.
pub fn start_lossless(config: &Log) {
    install(config, std::io::stderr);
}

fn install(config: &Log, writer: impl for<'a> fmt::MakeWriter<'a> + Send + Sync + 'static) {
    let level = match config.level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let layer = fmt::layer().with_writer(writer).with_target(false);
    let layer = match config.format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    // Libraries' debug output can hold headers and bodies.
    let filter = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level).with_default(level.min(Level::WARN));
    // This one's errors can too, and each reaches a send anyway.
    let filter = filter.with_target("lapin", LevelFilter::OFF);
    tracing_subscriber::registry().with(layer).with(filter).init();
}
