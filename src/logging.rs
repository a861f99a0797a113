//! Logs to standard error, from a thread of its own so that a slow reader never delays a send.

use std::{fmt::Display, io::BufWriter, sync::OnceLock};

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    Registry,
    filter::{LevelFilter, Targets},
    fmt,
    prelude::*,
    reload,
};

use crate::config::{Log, LogFormat, LogLevel};

/// Lines past this many are dropped while the reader is stuck.
const QUEUED_LINES: usize = 16_384;

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// As `tracing::event!`, with a level that is chosen at run time.
macro_rules! log_at {
    ($level:expr, $($event:tt)+) => {
        match $level {
            tracing::Level::ERROR => tracing::error!($($event)+),
            tracing::Level::WARN => tracing::warn!($($event)+),
            tracing::Level::INFO => tracing::info!($($event)+),
            _ => tracing::debug!($($event)+),
        }
    };
}
pub(crate) use log_at;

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

pub fn set_level(level: LogLevel) {
    if let Some(handle) = FILTER.get() {
        let _ = handle.reload(filter(level));
    }
}

fn install(config: &Log, writer: impl for<'a> fmt::MakeWriter<'a> + Send + Sync + 'static) {
    let layer = fmt::layer().with_writer(writer).with_target(false);
    let layer = match config.format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    let (filter, handle) = reload::Layer::new(filter(config.level));
    let _ = FILTER.set(handle);
    tracing_subscriber::registry().with(filter).with(layer).init();
}

fn filter(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Libraries' debug output can hold headers and bodies.
    let filter = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level).with_default(level.min(Level::WARN));
    // This one's errors can too, and each reaches a send anyway.
    filter.with_target("lapin", LevelFilter::OFF)
}

/// Lets an error that lasts be logged only once.
#[derive(Default)]
pub struct LogOnChange(Option<String>);

impl LogOnChange {
    /// Remembers the error, and says whether it differs from the one before.
    pub fn is_new(&mut self, error: &impl Display) -> bool {
        let text = Some(error.to_string());
        std::mem::replace(&mut self.0, text.clone()) != text
    }

    pub fn clear(&mut self) {
        self.0 = None;
    }
}
