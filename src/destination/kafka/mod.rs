//! Kafka, through librdkafka's idempotent producer.
//!
//! Kafka refuses a whole batch for one bad record, and a client then goes on with the next batch. That would fail good
//! records, and let their successors overtake them. So there are two producers. One sends batches, and stops for good at
//! the first refusal. The other sends each record by itself, and gets those that may be refused: large ones, and those for
//! a topic that has not yet accepted one.

mod client;
mod settings;

use std::{
    collections::HashMap,
    sync::atomic::AtomicUsize,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use self::{
    client::{Producer, Trouble},
    settings::{BATCH_BYTES, Settings},
};
use super::{Batches, Destination, KIND_HEADER, Request, in_time};
use crate::{
    config,
    message::{Message, bad_message},
    problem::problem,
    row::{Cause, Failure, Fault, Outcome},
};

/// As from Debezium's outbox router.
const ID_HEADER: &str = "id";
const CONTENT_TYPE_HEADER: &str = "content-type";
const TOPIC_RULE: &str = "a topic's name has 1 to 249 letters, digits, `.`, `_` and `-`";
/// After a topic has refused a batch, its records go singly for this long.
const TIME_WITHOUT_BATCHES: Duration = Duration::from_secs(60);

pub struct Kafka {
    topic: Option<String>,
    batched: Producer,
    single: Producer,
    /// For each topic that has accepted a record and refused none since, from when it gets batches.
    batches_from: Mutex<HashMap<String, Instant>>,
    trouble: Trouble,
}

impl Kafka {
    pub fn new(name: &str, config: &config::Kafka, dispatch: &config::Dispatch) -> anyhow::Result<Self> {
        let section = format!("kafka.{name}");
        let brokers = config.brokers.as_deref().filter(|brokers| !brokers.trim().is_empty());
        let brokers = brokers.ok_or_else(|| problem!("{section}.brokers is not set"; r#"set it to "host:9092""#))?;
        ensure!(config.topic.as_deref().is_none_or(is_topic_name), "{section}.topic: {TOPIC_RULE}");
        let settings = Settings::new(brokers, &config.properties, *dispatch.timeout);
        let (settings, trouble) = (settings.with_context(|| format!("{section}.properties"))?, Trouble::default());
        Ok(Self {
            topic: config.topic.clone(),
            batched: Producer::new(settings.for_batches(), trouble.clone()),
            single: Producer::new(settings.for_single_records(), trouble.clone()),
            batches_from: Mutex::default(),
            trouble,
        })
    }

    fn is_batchable(&self, request: &Request) -> bool {
        let headers: usize = request.headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        request.body.len() + request.key.as_ref().map_or(0, Vec::len) + headers <= BATCH_BYTES
            && self.batches_from.lock().get(topic_of(request)).is_some_and(|from| *from <= Instant::now())
    }

    async fn send_single(&self, request: Request) -> Outcome {
        let topic = topic_of(&request).to_owned();
        let outcome = self.single.send(&[request], &AtomicUsize::new(0)).await;
        match &outcome {
            Ok(()) => _ = self.batches_from.lock().entry(topic).or_insert_with(Instant::now),
            Err(failure) if failure.cause == Cause::NoTopic => _ = self.batches_from.lock().remove(&topic),
            Err(_) => {}
        }
        outcome
    }
}

fn topic_of(request: &Request) -> &str {
    request.topic.as_deref().unwrap_or_default()
}

fn is_topic_name(name: &str) -> bool {
    (1..=249).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

impl Destination for Kafka {
    fn check_columns(&self, columns: &[String], has_templates: bool) -> anyhow::Result<()> {
        ensure!(
            self.topic.is_some() || columns.iter().any(|name| name == "topic"),
            problem!("Kafka has no topic"; "set `topic` in its section, or select a `topic` in message.load")
        );
        super::needs_payload(columns, has_templates)
    }

    fn request(&self, message: Message<'_>) -> Result<Request, Failure> {
        let topic = message.topic()?.or(self.topic.as_deref()).ok_or_else(|| {
            Cause::NoTopic
                .because(Fault::Configuration, "the row has no `topic`; set one in Kafka's section for such rows")
        })?;
        if !is_topic_name(topic) {
            return Err(bad_message(format!("`topic` is no topic: {TOPIC_RULE}")));
        }
        let id = message.id()?;
        let own = [
            (ID_HEADER, Some(&*id)),
            (KIND_HEADER, message.source.kind()),
            (CONTENT_TYPE_HEADER, message.content_type()?),
        ];
        let mut headers = message.headers()?;
        headers
            .retain(|(name, _)| name != KIND_HEADER && !own.iter().any(|(own, value)| own == name && value.is_some()));
        // A header's name goes to the client as a C string.
        if headers.iter().any(|(name, _)| name.contains('\0')) {
            return Err(bad_message("a header's name has a NUL character"));
        }
        headers.extend(own.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned()))));
        let is_tombstone = message.source.has("payload") && message.source.bytes("payload").is_none();
        let body = if is_tombstone { Vec::new() } else { message.body()? };
        let key = message.key().map(Vec::from);
        Ok(Request { id, topic: Some(topic.to_owned()), key, headers, body, is_tombstone, token: None })
    }

    fn send(&self, request: Request, start_by: Instant) -> BoxFuture<'_, Outcome> {
        Box::pin(async move {
            in_time(start_by)?;
            match self.is_batchable(&request) {
                true => self.send_batch(vec![request], &AtomicUsize::new(0)).await,
                false => self.send_single(request).await,
            }
        })
    }

    fn batches(&self) -> Option<&dyn Batches> {
        Some(self)
    }

    fn stall(&self) -> Option<Failure> {
        self.trouble.get()
    }

    fn advice(&self, cause: Cause) -> Option<&'static str> {
        match cause {
            Cause::Credentials => Some("check sasl.mechanism, sasl.username and sasl.password, and the user's ACLs"),
            Cause::Transport | Cause::Timeout => Some(
                "check `brokers`, security.protocol and ssl.ca.location, and that this host reaches the brokers' advertised addresses",
            ),
            Cause::NoTopic => Some("create the topic, and let the relay's user write to it"),
            _ => None,
        }
    }

    fn warm_up(&self) -> BoxFuture<'_, Outcome> {
        Box::pin(async { self.single.connect().and(self.batched.connect()) })
    }

    fn check(&self) -> Option<BoxFuture<'_, Outcome>> {
        Some(Box::pin(async {
            let topics = self.single.list_topics().await?;
            match self.topic.as_ref().filter(|topic| !topics.contains(topic)) {
                Some(topic) => {
                    Err(Cause::NoTopic.because(Fault::Configuration, format!("the relay sees no topic {topic}")))
                }
                None => Ok(()),
            }
        }))
    }
}

impl Batches for Kafka {
    /// Kafka keeps the order within a partition.
    fn can_join(&self, first: &Request, next: &Request) -> bool {
        first.key.is_some() && (&first.topic, &first.key) == (&next.topic, &next.key) && self.is_batchable(next)
    }

    fn send_batch<'a>(&'a self, requests: Vec<Request>, accepted: &'a AtomicUsize) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let topic = requests.first().map(topic_of).unwrap_or_default().to_owned();
            match self.batched.send(&requests, accepted).await {
                Err(Failure { cause: Cause::Rejected | Cause::NoTopic | Cause::Unavailable, detail, .. }) => {
                    self.batches_from.lock().insert(topic, Instant::now() + TIME_WITHOUT_BATCHES);
                    Err(Cause::NotStarted.because(Fault::Nobody, format!("it goes again by itself, after: {detail}")))
                }
                outcome => outcome,
            }
        })
    }
}
