//! librdkafka's settings: the relay's defaults, the user's over them, and those that the guarantees rest on.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{anyhow, bail};
use rdkafka::{ClientConfig, error::KafkaError, producer::BaseProducer};
use secrecy::{ExposeSecret, SecretString};

use crate::problem::problem;

/// Far below a topic's usual limit, which holds for a whole batch.
pub const BATCH_BYTES: usize = 64 * 1024;

/// Each has a second name, and the order in which the two would be set is not defined.
const ALIASES: [(&str, &str); 5] = [
    ("message.send.max.retries", "retries"),
    ("request.required.acks", "acks"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("metadata.broker.list", "bootstrap.servers"),
];

/// A setting, the values that it may have, and why no other. The relay sets the first.
const GUARDED: [(&str, &[&str], &str); 11] = [
    ("acks", &["all", "-1"], "a row would be SENT before every replica has it"),
    ("enable.idempotence", &["true", "1"], "the client's own retries could double and reorder records"),
    ("partitioner", &["murmur2_random", "murmur2"], "keys would not land where Java's producer puts them"),
    ("delivery.report.only.error", &["false", "0"], "the relay would never learn that a record was accepted"),
    ("retries", &["2147483647"], "a record that runs out of them would be overtaken"),
    ("queuing.strategy", &[], "records would change their order"),
    ("enable.gapless.guarantee", &[], "the relay sets it to keep each key in order"),
    ("transactional.id", &[], "the relay commits no Kafka transaction, so consumers would see nothing"),
    ("test.mock.num.brokers", &[], "rows would be SENT and reach no broker"),
    ("message.timeout.ms", &[], "a record could arrive after its retry; set dispatch.timeout instead"),
    ("bootstrap.servers", &[], "they go in `brokers`"),
];

pub struct Settings(ClientConfig);

impl Settings {
    /// It connects to nothing. No error quotes a value.
    pub fn new(brokers: &str, properties: &BTreeMap<String, SecretString>, timeout: Duration) -> anyhow::Result<Self> {
        let mut config = defaults(timeout);
        for (given_name, value) in properties {
            // librdkafka takes a topic's setting with or without this prefix.
            let short_name =
                given_name.strip_prefix("topic.").filter(|name| !name.contains("metadata") && *name != "blacklist");
            let name = short_name.unwrap_or(given_name);
            let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, name)| name);
            let value = value.expose_secret();
            if let Some((_, allowed, harm)) = GUARDED.iter().find(|(guarded, ..)| *guarded == name)
                && !allowed.contains(&value.trim().to_lowercase().as_str())
            {
                bail!(problem!("{given_name} cannot be set so: {harm}"; "remove it"));
            }
            config.set(name, value);
        }
        let mut settings = Self(config);
        // Only a client checks the settings against each other, and reads the files that they name.
        settings.for_batches().create::<BaseProducer>().map_err(|error| match error {
            KafkaError::ClientConfig(_, problem, name, value) => {
                anyhow!("{name}: {}", problem.replace(&format!("\"{value}\""), "that was given"))
            }
            other => anyhow!("{other}"),
        })?;
        settings.0.set("bootstrap.servers", brokers);
        Ok(settings)
    }

    pub fn for_batches(&self) -> ClientConfig {
        self.with("enable.gapless.guarantee", "true")
    }

    pub fn for_single_records(&self) -> ClientConfig {
        self.with("batch.num.messages", "1")
    }

    fn with(&self, name: &str, value: &str) -> ClientConfig {
        let mut config = self.0.clone();
        config.set(name, value);
        config
    }
}

fn defaults(timeout: Duration) -> ClientConfig {
    let milliseconds = |time: Duration, least, most| time.as_millis().clamp(least, most).to_string();
    let mut config = ClientConfig::new();
    for (name, allowed, _) in GUARDED {
        config.extend(allowed.first().map(|value| (name.to_owned(), (*value).to_owned())));
    }
    config
        .set("client.id", env!("CARGO_PKG_NAME"))
        .set("linger.ms", "0")
        .set("batch.size", BATCH_BYTES.to_string())
        // The topic's own limit decides.
        .set("message.max.bytes", (64 << 20).to_string())
        // The relay's own timeout comes first. This one is for a relay that was frozen.
        .set("message.timeout.ms", milliseconds(timeout + Duration::from_secs(1), 1, i32::MAX as u128))
        // Leaves time to go to a new leader when the old one hangs.
        .set("socket.timeout.ms", milliseconds(timeout / 2, 1000, 300_000))
        .set("socket.connection.setup.timeout.ms", milliseconds(timeout / 2, 1000, 30_000))
        .set("socket.keepalive.enable", "true")
        .set("reconnect.backoff.max.ms", "1000")
        // Records for a topic that does not exist wait for this long.
        .set("topic.metadata.propagation.max.ms", "1000")
        .set("enable.metrics.push", "false");
    config
}
