//! Apache Kafka from its jars, and librdkafka's mock cluster for machines with no Java.

mod java;
mod node;

use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join_all;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::Headers;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde::Deserialize;

use self::java::java;
pub use self::java::maven_class_path;
pub use self::node::KafkaNode;
use crate::mysql::source::run;
use crate::{PATIENCE, TestCertificate, eventually};

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Record {
    pub partition: i32,
    pub key: Option<String>,
    pub value: Option<String>,
    pub headers: Vec<(String, String)>,
    /// Where Java's producer would have put this key. Known only from a real cluster.
    pub javas_partition: Option<i32>,
}

impl Record {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }
}

/// A real cluster in KRaft mode. It needs Java 25 and Maven 3.10, and creates no topic by itself.
pub struct Kafka {
    pub nodes: Vec<KafkaNode>,
    certificate: TestCertificate,
}

impl Kafka {
    pub const USER: &str = "relay";
    pub const PASSWORD: &str = "hidden-kafka-password";

    pub async fn start(nodes: usize) -> Self {
        Self::with((1..=nodes).map(|id| KafkaNode::new(id, false)).collect()).await
    }

    /// One node, with the JVM's full JIT.
    pub async fn for_a_benchmark() -> Self {
        Self::with(vec![KafkaNode::new(1, true)]).await
    }

    async fn with(nodes: Vec<KafkaNode>) -> Self {
        let certificate = TestCertificate::for_names(&["127.0.0.1", "localhost"]);
        let voters: Vec<_> = nodes.iter().map(|node| format!("{}@{}", node.id, node.controller.address())).collect();
        nodes.iter().for_each(|node| node.format(&voters.join(","), &certificate));
        join_all(nodes.iter().map(KafkaNode::start)).await;
        Self { nodes, certificate }
    }

    pub fn brokers(&self) -> String {
        self.nodes.iter().map(|node| node.address().to_string()).collect::<Vec<_>>().join(",")
    }

    /// With TLS and SASL, in PLAIN and SCRAM-SHA-512.
    pub fn secure_broker(&self) -> String {
        self.nodes[0].secure.address().to_string()
    }

    pub fn ca_file(&self) -> PathBuf {
        self.certificate.ca_file()
    }

    /// Every node has a replica of it.
    pub async fn create_topic(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        let admin: AdminClient<DefaultClientContext> = client_of(&self.brokers()).create().expect("an admin client");
        let topic = NewTopic::new(name, partitions, TopicReplication::Fixed(self.nodes.len() as i32));
        let topic = settings.iter().fold(topic, |topic, (key, value)| topic.set(key, value));
        // A node listens before the controller counts it.
        eventually(&format!("Kafka has created {name}"), async || {
            admin.create_topics([&topic], &AdminOptions::new()).await.is_ok_and(|results| results[0].is_ok())
        })
        .await;
    }

    /// Lets [`USER`](Self::USER) do this, such as `Write` or `Describe`.
    pub fn allow(&self, topic: &str, operation: &str) {
        self.tool(&["allow", topic, Self::USER, operation]);
    }

    /// All that the topic has now, read by Java's consumer. Each partition's come in order.
    pub fn records(&self, topic: &str) -> Vec<Record> {
        // The client's warnings come between them.
        let output = self.tool(&["read", topic]);
        output
            .lines()
            .filter(|line| line.starts_with('{'))
            .map(|line| serde_json::from_str(line).expect("a record"))
            .collect()
    }

    fn tool(&self, arguments: &[&str]) -> String {
        run(java(false).args(["Tool", &self.brokers()]).args(arguments)).expect("run Java's client")
    }
}

pub struct MockKafka(pub MockCluster<'static, DefaultProducerContext>);

impl MockKafka {
    /// It has one broker, whose id is 1.
    pub fn with_topics(topics: &[&str]) -> Self {
        let cluster = MockCluster::new(1).expect("start a mock cluster");
        topics.iter().for_each(|topic| cluster.create_topic(topic, 4, 1).expect("create a topic"));
        Self(cluster)
    }

    pub fn brokers(&self) -> String {
        self.0.bootstrap_servers()
    }

    /// As [`Kafka::records`].
    pub fn records(&self, topic: &str) -> Vec<Record> {
        let consumer = KafkaConsumer::new(&self.brokers(), topic);
        (0..consumer.records_at_start).map(|_| consumer.next(PATIENCE).expect("a record")).collect()
    }
}

/// Reads a topic from its start.
pub struct KafkaConsumer {
    consumer: BaseConsumer,
    records_at_start: i64,
}

impl KafkaConsumer {
    pub fn new(brokers: &str, topic: &str) -> Self {
        let mut config = client_of(brokers);
        config.set("group.id", "unused").set("enable.auto.commit", "false").set("fetch.wait.max.ms", "100");
        let consumer: BaseConsumer = config.set("fetch.queue.backoff.ms", "1").create().expect("a consumer");
        let metadata = consumer.fetch_metadata(Some(topic), PATIENCE).expect("the topic's partitions");
        let (mut partitions, mut records_at_start) = (TopicPartitionList::new(), 0);
        for partition in metadata.topics()[0].partitions() {
            partitions.add_partition_offset(topic, partition.id(), Offset::Offset(0)).expect("a valid offset");
            records_at_start += consumer.fetch_watermarks(topic, partition.id(), PATIENCE).expect("the log's end").1;
        }
        assert!(partitions.count() > 0, "{topic} has no partition");
        consumer.assign(&partitions).expect("assign the partitions");
        Self { consumer, records_at_start }
    }

    pub fn next(&self, longest_wait: Duration) -> Option<Record> {
        // An error is a lost connection, which the client mends by itself.
        let message = self.consumer.poll(longest_wait)?.ok()?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let headers = message.headers().into_iter().flat_map(Headers::iter);
        Some(Record {
            partition: message.partition(),
            key: message.key().map(text),
            value: message.payload().map(text),
            headers: headers.map(|header| (header.key.to_owned(), text(header.value.unwrap_or_default()))).collect(),
            javas_partition: None,
        })
    }
}

fn client_of(brokers: &str) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers);
    config
}
