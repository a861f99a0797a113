//! Where messages go. A destination knows nothing of MySQL.

#[cfg(feature = "amqp")]
mod amqp;
mod fcm;
mod http;
#[cfg(feature = "kafka")]
mod kafka;
mod requests;
mod stdout;
mod tls;
mod webhook;

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::{Duration, Instant},
};

use anyhow::ensure;
use futures_util::future::BoxFuture;

pub use self::requests::requests;
use crate::{
    config::{Config, DestinationSection},
    message::{Content, Headers, Message},
    problem::{Problem, problem},
    row::{Cause, Failure, Fault, Outcome, Source},
};

/// Stands for a secret where a request is shown.
pub const MASK: &str = "********";
const KIND_HEADER: &str = "outbox-kind";

/// A message, made ready for one destination.
#[derive(Default, PartialEq)]
pub struct Request {
    pub id: String,
    /// Kafka's topic, or AMQP's routing key.
    pub topic: Option<String>,
    /// What a broker partitions by.
    pub key: Option<Vec<u8>>,
    /// Those that depend on the row.
    pub headers: Headers,
    pub body: Vec<u8>,
    /// The body is NULL, and not just empty.
    pub is_tombstone: bool,
    /// The device's token, in a message to one.
    pub token: Option<String>,
}

/// Turns messages into requests, sends them, and says what each reply means. Retries, pauses and order are not its job.
///
/// - **Concurrency.** Up to `dispatch.max_in_flight` sends run at once, and none may block its thread. A row with an
///   ordering key is sent only after the row before it has been answered, or in one [batch](Batches) with it.
/// - **Deadlines.** A send hands nothing to the network or to a broker's client after its `start_by`. Its future is dropped after
///   `dispatch.timeout`, and then the request must not go later, behind the rows that follow it.
/// - **Duplicates.** `Ok` means that the receiver has taken the message over. Every other end, a dropped future
///   included, may be followed by another request with the same id. A destination repeats a request by itself only
///   within the one send.
/// - **Shutdown.** At a stop no send begins, and those that run are waited for. Then [`close`](Self::close) is called
///   once. All that has `dispatch.drain`. After a crash it is never called, so no accepted message may depend on it.
pub trait Destination: Send + Sync {
    /// Checks that the load query selects what this destination needs.
    fn check_columns(&self, columns: &[String], has_templates: bool) -> anyhow::Result<()> {
        needs_payload(columns, has_templates)
    }

    /// Refuses a template that would fail every message. The error starts with the field's name.
    fn check_template(&self, _template: Content<'_>, _has_receipt: bool) -> Result<(), Problem> {
        Ok(())
    }

    /// How long a claim's transaction waits for replies, unless `dispatch.hold` says.
    fn default_hold(&self) -> Duration {
        Duration::from_millis(50)
    }

    /// The token of the device that this row of the load query is for. Each device gets a request of its own.
    fn device<'a>(&self, _source: &'a Source) -> Option<&'a str> {
        None
    }

    /// Does no I/O, so `preview` can call it.
    fn request(&self, message: Message<'_>) -> Result<Request, Failure>;

    /// All the headers that the request would go with, and [`MASK`] for each secret.
    fn preview_headers(&self, request: &Request) -> Headers {
        request.headers.clone()
    }

    /// A failure's fault is only what the reply itself proves.
    fn send(&self, request: Request, start_by: Instant) -> BoxFuture<'_, Outcome>;

    /// `None` unless the receiver itself keeps the order of messages that are sent together.
    fn batches(&self) -> Option<&dyn Batches> {
        None
    }

    /// Why sends get no reply now, if that is known.
    fn stall(&self) -> Option<Failure> {
        None
    }

    /// What to do about a [`check`](Self::check) that fails with this cause.
    fn advice(&self, _cause: Cause) -> Option<&'static str> {
        None
    }

    /// Tells the key in use from others, and is no secret.
    fn key_id(&self) -> Option<&str> {
        None
    }

    /// Gets credentials ahead of need, so that no message waits for them. It is called every 15 s or more often.
    fn warm_up(&self) -> BoxFuture<'_, Outcome> {
        Box::pin(async { Ok(()) })
    }

    /// Shows that a message would be accepted, without delivering one. `None` where that cannot be done.
    fn check(&self) -> Option<BoxFuture<'_, Outcome>> {
        None
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

/// Sends an ordering key's next rows without waiting for each reply. None is accepted unless all before it are.
pub trait Batches: Sync {
    /// Whether `next` may be in a batch that starts with `first`. The two may be the same request.
    fn can_join(&self, first: &Request, next: &Request) -> bool;

    /// As [`Destination::send`]. It counts the `accepted` ones as their replies come, and a failure is the next one's.
    fn send_batch<'a>(&'a self, requests: Vec<Request>, accepted: &'a AtomicUsize) -> BoxFuture<'a, Outcome>;
}

/// Every configured destination, by name. Nothing is sent or fetched yet.
pub fn from_config(config: &Config) -> anyhow::Result<Vec<(String, Arc<dyn Destination>)>> {
    let open = |(name, section): (&str, _)| {
        let destination: Arc<dyn Destination> = match section {
            DestinationSection::Fcm(fcm) => Arc::new(fcm::Fcm::new(fcm, &config.dispatch)?),
            DestinationSection::Stdout => Arc::new(stdout::Stdout),
            DestinationSection::Webhook(hook) => Arc::new(webhook::Webhook::new(name, hook, &config.dispatch)?),
            #[cfg(feature = "kafka")]
            DestinationSection::Kafka(kafka) => Arc::new(kafka::Kafka::new(name, kafka, &config.dispatch)?),
            #[cfg(feature = "amqp")]
            DestinationSection::Amqp(amqp) => Arc::new(amqp::Amqp::new(name, amqp)?),
            #[cfg(not(all(feature = "kafka", feature = "amqp")))]
            _ => anyhow::bail!(
                problem!("this build cannot send to the destination {name}"; "build it with the default features")
            ),
        };
        Ok((name.to_owned(), destination))
    };
    config.destinations().map(open).collect()
}

/// The failure of a send or a check that has had no reply within `timeout`.
pub fn timed_out(destination: &dyn Destination, timeout: Duration) -> Failure {
    let no_reply = || format!("no reply within {}", humantime::format_duration(timeout));
    destination.stall().unwrap_or_else(|| Cause::Timeout.because(Fault::Overload, no_reply()))
}

/// `None` if the destination has no check.
pub async fn check_within(destination: &dyn Destination, timeout: Duration) -> Option<Outcome> {
    let outcome = tokio::time::timeout(timeout, destination.check()?).await;
    Some(outcome.unwrap_or_else(|_| Err(timed_out(destination, timeout))))
}

/// For a body whose type nobody has given.
fn content_type_of(body: &[u8]) -> &'static str {
    if str::from_utf8(body).is_ok() { "application/json" } else { "application/octet-stream" }
}

fn needs_payload(columns: &[String], has_templates: bool) -> anyhow::Result<()> {
    ensure!(
        has_templates || columns.iter().any(|name| name == "payload"),
        problem!("message.load selects no `payload`"; "add that column, or set message.templates")
    );
    Ok(())
}

/// Which destination a value of the destination column means.
#[derive(Debug, Clone)]
pub struct Routing {
    names: Vec<String>,
    pub default: usize,
}

impl Routing {
    /// Positions are those of [`from_config`].
    pub fn new(config: &Config) -> Self {
        let names = config.destination_names();
        let default = names.iter().position(|name| Some(*name) == config.default_destination()).unwrap_or(0);
        Self { names: names.into_iter().map(String::from).collect(), default }
    }

    pub fn resolve(&self, value: Option<&str>) -> Result<usize, Failure> {
        let Some(value) = value.map(str::trim_end).filter(|value| !value.is_empty()) else { return Ok(self.default) };
        self.names.iter().position(|name| name.eq_ignore_ascii_case(value)).ok_or_else(|| {
            let detail =
                format!("configure a destination named {value:?}, and reload; there are: {}", self.names.join(", "));
            Cause::NoDestination.because(Fault::Configuration, detail)
        })
    }

    /// The destination that claims such a row. The default one hands back those that name none that exists.
    pub fn owner(&self, value: Option<&str>) -> usize {
        self.resolve(value).unwrap_or(self.default)
    }
}

/// Fails once it is too late to start a send.
pub fn in_time(start_by: Instant) -> Outcome {
    if Instant::now() < start_by {
        return Ok(());
    }
    Err(too_late())
}

fn too_late() -> Failure {
    Cause::NotStarted.because(Fault::Nobody, "too little of the lease or the TTL was left")
}
