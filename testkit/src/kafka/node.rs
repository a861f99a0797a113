//! One process of a real cluster: a broker that is also a KRaft controller.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{Kafka, java::java};
use crate::mysql::source::run;
use crate::{Process, ReservedPort, Signal, TestCertificate, scratch_dir};

const CLUSTER_ID: &str = "b3V0Ym94LXJlbGF5LXRlcw";

pub struct KafkaNode {
    pub(super) id: usize,
    pub(super) plain: ReservedPort,
    pub(super) secure: ReservedPort,
    pub(super) controller: ReservedPort,
    is_timed: bool,
    folder: TempDir,
    process: Mutex<Option<Process>>,
}

impl KafkaNode {
    pub(super) fn new(id: usize, is_timed: bool) -> Self {
        let [plain, secure, controller] = std::array::from_fn(|_| ReservedPort::find());
        Self { id, plain, secure, controller, is_timed, folder: scratch_dir(), process: Mutex::default() }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Those who come without a login may do anything. The user of the secure listener needs ACLs.
    pub(super) fn format(&self, voters: &str, certificate: &TestCertificate) {
        let identity =
            [certificate.key_file(), certificate.certificate_file()].map(|it| fs::read(it).expect("a PEM file"));
        fs::write(self.file("identity.pem"), identity.concat()).expect("write the key");
        let (user, password) = (Kafka::USER, Kafka::PASSWORD);
        let listeners = format!("PLAINTEXT://{},SASL_SSL://{}", self.plain.address(), self.secure.address());
        let settings = format!(
            "process.roles=broker,controller
             node.id={id}
             controller.quorum.voters={voters}
             controller.listener.names=CONTROLLER
             listeners={listeners},CONTROLLER://{controller}
             advertised.listeners={listeners}
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
             log.dirs={data}
             auto.create.topics.enable=false
             offsets.topic.replication.factor=1
             offsets.topic.num.partitions=1
             broker.session.timeout.ms=4000
             broker.heartbeat.interval.ms=500
             log.cleaner.dedupe.buffer.size=2097152
             ssl.keystore.type=PEM
             ssl.keystore.location={identity}
             sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
             listener.name.sasl_ssl.plain.sasl.jaas.config={LOGIN}.plain.PlainLoginModule required user_{user}=\"{password}\";
             listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={LOGIN}.scram.ScramLoginModule required;
             authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
             super.users=User:ANONYMOUS",
            id = self.id,
            controller = self.controller.address(),
            data = self.file("data").display(),
            identity = self.file("identity.pem").display(),
            LOGIN = "org.apache.kafka.common.security",
        );
        fs::write(self.file("server.properties"), settings).expect("write the settings");
        run(java(false)
            .args(["kafka.tools.StorageTool", "format", "--cluster-id", CLUSTER_ID, "--add-scram"])
            .arg(format!("SCRAM-SHA-512=[name={user},password={password}]"))
            .arg("--config")
            .arg(self.file("server.properties")))
        .expect("format Kafka's storage");
    }

    pub fn address(&self) -> SocketAddr {
        self.plain.address()
    }

    /// Returns once it listens, for which most of the cluster must be running.
    pub async fn start(&self) {
        let log = self.file("log");
        let process =
            Process::spawn_logging(java(self.is_timed).arg("kafka.Kafka").arg(self.file("server.properties")), &log);
        let process = process.expect("start Kafka");
        process.wait_until_started(&log, async || TcpStream::connect(self.address()).await.is_ok()).await;
        *self.process.lock() = Some(process);
    }

    pub fn kill(&self) {
        *self.process.lock() = None;
    }

    pub fn signal(&self, signal: Signal) {
        self.process.lock().as_ref().expect("a running node").signal(signal);
    }
}
