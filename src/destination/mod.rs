//! Where messages go. A destination knows nothing of MySQL.

mod fcm;
mod http;
mod stdout;
mod webhook;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;

use crate::{
    config::Config,
    message::Message,
    row::{Cause, Failure, Fault, Outcome},
};

/// A message, made ready for one destination.
pub struct Request {
    pub id: String,
    pub body: Vec<u8>,
    /// The device's token, in a message to one.
    pub token: Option<String>,
}

pub trait Destination: Send + Sync {
    /// Checks that the load query selects what this destination needs.
    fn check_columns(&self, _columns: &[String]) -> anyhow::Result<()> {
        Ok(())
    }

    /// Whether a template's field of this name would fail every message.
    fn refuses_field(&self, _name: &str, _has_receipt: bool) -> bool {
        false
    }

    /// How long a claim's transaction waits for replies, unless `dispatch.hold` says.
    fn default_hold(&self) -> Duration {
        Duration::from_millis(50)
    }

    fn request(&self, message: Message<'_>) -> Result<Request, Failure>;

    /// Puts nothing on the wire after `start_by`. A failure's fault is only what the reply itself proves.
    fn send(&self, request: Request, start_by: Instant) -> BoxFuture<'_, Outcome>;

    /// Gets credentials ahead of need, so that no message waits for them.
    fn warm_up(&self) -> BoxFuture<'_, Outcome> {
        Box::pin(async { Ok(()) })
    }

    /// Shows that a message would be accepted, without delivering one. `None` where that cannot be done.
    fn check(&self) -> Option<BoxFuture<'_, Outcome>> {
        None
    }
}

/// Every configured destination, by name. Nothing is sent or fetched yet.
pub fn from_config(config: &Config) -> anyhow::Result<Vec<(String, Arc<dyn Destination>)>> {
    let mut destinations: Vec<(String, Arc<dyn Destination>)> = Vec::new();
    if let Some(fcm) = &config.fcm {
        destinations.push(("fcm".into(), Arc::new(fcm::Fcm::new(fcm, &config.dispatch)?)));
    }
    if config.stdout.is_some() {
        destinations.push(("stdout".into(), Arc::new(stdout::Stdout::new())));
    }
    for (name, hook) in &config.webhooks {
        destinations.push((name.clone(), Arc::new(webhook::Webhook::new(name, hook, &config.dispatch)?)));
    }
    Ok(destinations)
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
                format!("configure a destination named {value:?}, and restart; there are: {}", self.names.join(", "));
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
