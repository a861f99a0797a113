//! The sections that each set up a destination.

use std::{collections::BTreeMap, path::PathBuf};

use secrecy::SecretString;
use serde::Deserialize;

use super::{Config, Span, values};

pub enum DestinationSection<'a> {
    Fcm(&'a Fcm),
    Stdout,
    Webhook(&'a Webhook),
    Kafka(&'a Kafka),
    Amqp(&'a Amqp),
}

impl Config {
    /// Each destination's name and section. The order gives each its position.
    pub fn destinations(&self) -> impl Iterator<Item = (&str, DestinationSection<'_>)> {
        let fcm = self.fcm.iter().map(|fcm| ("fcm", DestinationSection::Fcm(fcm)));
        let stdout = self.stdout.iter().map(|_| ("stdout", DestinationSection::Stdout));
        let webhooks = self.webhooks.iter().map(|(name, hook)| (name.as_str(), DestinationSection::Webhook(hook)));
        let kafka = self.kafka.iter().map(|(name, kafka)| (name.as_str(), DestinationSection::Kafka(kafka)));
        let amqp = self.amqp.iter().map(|(name, amqp)| (name.as_str(), DestinationSection::Amqp(amqp)));
        fcm.chain(stdout).chain(webhooks).chain(kafka).chain(amqp)
    }

    /// The names that rows can be routed to.
    pub fn destination_names(&self) -> Vec<&str> {
        self.destinations().map(|(name, _)| name).collect()
    }

    pub fn is_paused(&self, destination: &str) -> bool {
        self.dispatch.paused.iter().any(|name| name.eq_ignore_ascii_case(destination))
    }

    /// Where a row goes that names no destination. Among several it is never guessed: with one of them removed,
    /// the guess would hand its rows to another.
    pub fn default_destination(&self) -> Option<&str> {
        match (&self.dispatch.destination, self.destination_names().as_slice()) {
            (Some(name), _) => Some(name),
            (None, [only]) => Some(only),
            (None, _) => None,
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fcm {
    pub credentials_file: Option<PathBuf>,
    pub endpoint: String,
    pub ca_file: Option<PathBuf>,
    pub priority: Priority,
    pub min_ttl: Span,
    pub clear_token: Option<String>,
    pub check_interval: Span,
}

impl Default for Fcm {
    fn default() -> Self {
        Self {
            credentials_file: None,
            endpoint: "https://fcm.googleapis.com".into(),
            ca_file: None,
            priority: Priority::High,
            min_ttl: Span::seconds::<0>(),
            clear_token: None,
            check_interval: Span::seconds::<180>(),
        }
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Priority {
    High,
    Normal,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Webhook {
    pub url: Option<SecretString>,
    #[serde(deserialize_with = "values::secrets")]
    pub secrets: Vec<SecretString>,
    pub secrets_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub client_cert_file: Option<PathBuf>,
    pub client_key_file: Option<PathBuf>,
    pub permanent_statuses: Vec<u16>,
    pub sign: bool,
    pub bearer_token: Option<SecretString>,
    pub bearer_token_file: Option<PathBuf>,
    #[serde(deserialize_with = "values::headers")]
    pub headers: BTreeMap<String, SecretString>,
}

impl Default for Webhook {
    fn default() -> Self {
        Self {
            url: None,
            secrets: Vec::new(),
            secrets_file: None,
            ca_file: None,
            client_cert_file: None,
            client_key_file: None,
            // Not 400: many receivers answer a wrong signature with it.
            permanent_statuses: vec![413, 422],
            sign: true,
            bearer_token: None,
            bearer_token_file: None,
            headers: BTreeMap::new(),
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stdout {}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kafka {
    pub brokers: Option<String>,
    pub topic: Option<String>,
    #[serde(deserialize_with = "values::properties")]
    pub properties: BTreeMap<String, SecretString>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Amqp {
    pub url: Option<SecretString>,
    pub exchange: String,
    pub routing_key: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub client_cert_file: Option<PathBuf>,
    pub client_key_file: Option<PathBuf>,
}
