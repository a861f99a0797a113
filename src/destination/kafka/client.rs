//! A producer that is replaced when it has stopped, or when it still holds a record that the relay has given up.

use std::{
    collections::VecDeque,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, ClientContext,
    config::RDKafkaLogLevel,
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::{Header, Message, OwnedHeaders},
    producer::{BaseRecord, DeliveryResult, Producer as _, ProducerContext, PurgeConfig, ThreadedProducer},
};
use tokio::sync::oneshot;

use super::topic_of;
use crate::{
    destination::Request,
    row::{Cause, Failure, Fault, Outcome},
};

const LONGEST_LISTING: Duration = Duration::from_secs(5);
/// How long the requests in flight get for their own replies, after a fatal error.
const LAST_REPLIES: Duration = Duration::from_secs(1);
const UNCONFIRMED: Code = Code::NoOffset;

/// What has gone wrong with the connections since a broker last answered.
#[derive(Clone, Default)]
pub struct Trouble(Arc<Mutex<Option<Failure>>>);

impl Trouble {
    pub fn get(&self) -> Option<Failure> {
        self.0.lock().clone()
    }

    fn set(&self, failure: Option<Failure>) {
        *self.0.lock() = failure;
    }
}

pub struct Producer {
    config: ClientConfig,
    trouble: Trouble,
    client: Mutex<Option<Arc<Client>>>,
}

type Report = oneshot::Receiver<Result<(), Code>>;

/// Absent only while it is dropped.
struct Client(Option<ThreadedProducer<Reports>>);

/// Takes librdkafka's calls, on its own thread.
struct Reports {
    trouble: Trouble,
    /// What the records get that the client drops when it stops.
    stopped_by: OnceLock<Failure>,
}

impl ClientContext for Reports {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, message, "librdkafka");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let cause = match error.rdkafka_error_code() {
            // One of these follows the others, and says less.
            Some(Code::AllBrokersDown) if self.trouble.get().is_some() => return,
            Some(Code::Fatal) => return,
            Some(Code::Authentication | Code::SaslAuthenticationFailed | Code::ClusterAuthorizationFailed) => {
                Cause::Credentials
            }
            _ => Cause::Transport,
        };
        self.trouble.set(Some(cause.because(Fault::Destination, format!("{reason:.300}"))));
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = Box<oneshot::Sender<Result<(), Code>>>;

    fn delivery(&self, result: &DeliveryResult<'_>, report: Self::DeliveryOpaque) {
        let _ = report.send(match result {
            // librdkafka infers this success from a later record's. A broker that did not know the producer may lack the record.
            Ok(record) if record.offset() < 0 => Err(UNCONFIRMED),
            Ok(_) => Ok(()),
            Err((error, _)) => Err(code_of(error)),
        });
    }
}

fn code_of(error: &KafkaError) -> Code {
    error.rdkafka_error_code().unwrap_or(Code::Unknown)
}

impl Producer {
    pub fn new(config: ClientConfig, trouble: Trouble) -> Self {
        Self { config, trouble, client: Mutex::default() }
    }

    pub fn connect(&self) -> Outcome {
        self.client().map(drop)
    }

    /// Hands all the records, which are for one topic, to the same client. A failure is that of the first one not `accepted`.
    pub async fn send(&self, requests: &[Request], accepted: &AtomicUsize) -> Outcome {
        let client = self.client()?;
        // A broker checks a producer's sequence only once it has a record of it. Until then, a later one could overtake.
        let (first, rest) = requests.split_at(requests.len().min(1));
        client.send(first, accepted).await?;
        client.send(rest, accepted).await?;
        self.trouble.set(None);
        Ok(())
    }

    /// Asking for one topic could create it.
    pub async fn list_topics(&self) -> Result<Vec<String>, Failure> {
        let client = self.client()?;
        let list = move || client.producer().client().fetch_metadata(None, LONGEST_LISTING);
        let listed = tokio::task::spawn_blocking(list).await.unwrap_or(Err(KafkaError::Canceled));
        let unreachable = |error: KafkaError| Cause::Transport.because(Fault::Destination, error.to_string());
        let metadata = listed.map_err(|error| self.trouble.get().unwrap_or_else(|| unreachable(error)))?;
        self.trouble.set(None);
        Ok(metadata.topics().iter().map(|topic| topic.name().to_owned()).collect())
    }

    fn client(&self) -> Result<Arc<Client>, Failure> {
        let mut current = self.client.lock();
        if let Some(client) = current.as_ref().filter(|client| client.reports().stopped_by.get().is_none()) {
            return Ok(client.clone());
        }
        let reports = Reports { trouble: self.trouble.clone(), stopped_by: OnceLock::new() };
        let producer = self.config.create_with_context(reports).map_err(|error| {
            Cause::Transport.because(Fault::Destination, format!("cannot start Kafka's client: {error}"))
        })?;
        Ok(current.insert(Arc::new(Client(Some(producer)))).clone())
    }
}

/// A send ends at its timeout or its first failure. Its other records must not go later, behind their retry and what follows that.
struct Unreported<'a> {
    client: &'a Client,
    reports: VecDeque<Report>,
}

impl Drop for Unreported<'_> {
    fn drop(&mut self) {
        if !self.reports.is_empty() {
            self.client.stop_for_silence();
        }
    }
}

impl Client {
    fn producer(&self) -> &ThreadedProducer<Reports> {
        self.0.as_ref().expect("a client that has not been dropped")
    }

    fn reports(&self) -> &Reports {
        self.producer().context()
    }

    async fn send(self: &Arc<Self>, requests: &[Request], accepted: &AtomicUsize) -> Outcome {
        // Its purge may still be under way, and would take only some of the records.
        if let Some(failure) = self.reports().stopped_by.get().filter(|_| !requests.is_empty()) {
            return Err(failure.clone());
        }
        let (mut reports, mut result) = (VecDeque::with_capacity(requests.len()), Ok(()));
        for request in requests {
            result = self.enqueue(request).map(|report| reports.push_back(report));
            if result.is_err() {
                break;
            }
        }
        let mut unreported = Unreported { client: self, reports };
        while let Some(report) = unreported.reports.front_mut() {
            let report = report.await.unwrap_or(Err(Code::PurgeInflight));
            unreported.reports.pop_front();
            report.map_err(|code| self.failure(code, topic_of(&requests[0])))?;
            accepted.fetch_add(1, Relaxed);
        }
        result.map_err(|code| self.failure(code, topic_of(&requests[0])))
    }

    fn enqueue(&self, request: &Request) -> Result<Report, Code> {
        let (sender, report) = oneshot::channel();
        let add = |all: OwnedHeaders, (key, value): &(String, String)| all.insert(Header { key, value: Some(value) });
        let mut record = BaseRecord::with_opaque_to(topic_of(request), Box::new(sender))
            .headers(request.headers.iter().fold(OwnedHeaders::new_with_capacity(request.headers.len()), add));
        (record.key, record.payload) = (request.key.as_ref(), (!request.is_tombstone).then_some(&request.body));
        self.producer().send(record).map(|()| report).map_err(|(error, _)| code_of(&error))
    }

    /// librdkafka cannot take back one record, so it drops them all. What a partition has got is then still in order.
    fn drop_records(&self) {
        self.producer().purge(PurgeConfig::default().queue().inflight().non_blocking());
    }

    fn stop_for_silence(&self) -> Failure {
        let Reports { trouble, stopped_by } = self.reports();
        let stop = || {
            self.drop_records();
            let silence = "a record was not confirmed, so the client was restarted";
            trouble.get().unwrap_or_else(|| Cause::Timeout.because(Fault::Destination, silence))
        };
        stopped_by.get_or_init(stop).clone()
    }

    fn stop_for_fatal_error(self: &Arc<Self>, fatal: Code, reason: String) {
        self.reports().stopped_by.get_or_init(|| {
            // A record that its reply puts back in the queue would stay there.
            let client = self.clone();
            tokio::spawn(tokio::time::sleep(LAST_REPLIES).map(move |()| client.drop_records()));
            match fatal {
                Code::GaplessGuarantee => Cause::NotStarted.because(Fault::Nobody, "Kafka refused an earlier batch"),
                Code::ClusterAuthorizationFailed => Cause::Credentials.because(Fault::Destination, reason),
                _ => Cause::Transport.because(Fault::Destination, reason),
            }
        });
    }

    fn failure(self: &Arc<Self>, code: Code, topic: &str) -> Failure {
        if let Some((fatal, reason)) = self.producer().client().fatal_error() {
            self.stop_for_fatal_error(fatal, reason);
        }
        match code {
            Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => Cause::Rejected
                .because(Fault::Permanent, format!("the record is too large for {topic}; raise its max.message.bytes")),
            Code::InvalidRecord | Code::InvalidTimestamp => {
                Cause::Rejected.because(Fault::Permanent, format!("{topic} refuses the record: {code}"))
            }
            Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicOrPartition | Code::InvalidTopic => {
                Cause::NoTopic.because(Fault::Configuration, format!("there is no topic {topic}; create it"))
            }
            Code::TopicAuthorizationFailed => Cause::NoTopic
                .because(Fault::Configuration, format!("the relay may not write to {topic}; grant it Write")),
            Code::QueueFull => Cause::RateLimited.because(Fault::Overload, "the client's queue is full"),
            Code::PurgeQueue | Code::PurgeInflight | Code::MessageTimedOut | Code::Fatal => self.stop_for_silence(),
            UNCONFIRMED => Cause::Transport.because(Fault::Destination, "Kafka did not confirm the record"),
            other => Cause::Unavailable.because(Fault::Unknown, other.to_string()),
        }
    }
}

impl Drop for Client {
    /// That waits for the client's threads.
    fn drop(&mut self) {
        let producer = self.0.take();
        std::thread::spawn(|| drop(producer));
    }
}
