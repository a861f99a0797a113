//! A throwaway RabbitMQ. `OUTBOX_TEST_RABBITMQ` is the prefix of conda-forge's `rabbitmq-server`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lapin::message::Delivery;
use lapin::options::{BasicGetOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use lapin::{Channel, Connection, ConnectionProperties};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::mysql::source::run;
use crate::{Process, ReservedPort, TestCertificate, scratch_dir};

pub struct RabbitMq {
    prefix: PathBuf,
    plain: ReservedPort,
    secure: ReservedPort,
    distribution: ReservedPort,
    port_mapper: ReservedPort,
    certificate: TestCertificate,
    server: Mutex<Option<Process>>,
    /// Erlang's port mapper, which would otherwise start by itself, listen everywhere and never end.
    epmd: Option<Process>,
    folder: TempDir,
}

impl RabbitMq {
    pub const PASSWORD: &str = "hidden-rabbit-password";
    pub const MOST_BYTES: usize = 100_000;

    pub async fn start() -> Self {
        let prefix = std::env::var_os("OUTBOX_TEST_RABBITMQ").expect("OUTBOX_TEST_RABBITMQ names RabbitMQ's prefix");
        let [plain, secure, distribution, port_mapper] = std::array::from_fn(|_| ReservedPort::find());
        let (certificate, folder) = (TestCertificate::for_names(&["127.0.0.1"]), scratch_dir());
        let mut rabbit = Self {
            prefix: prefix.into(),
            plain,
            secure,
            distribution,
            port_mapper,
            certificate,
            server: None.into(),
            epmd: None,
            folder,
        };
        rabbit.epmd = Some(Process::spawn(&mut rabbit.command("bin/epmd")).expect("start epmd"));
        let settings = format!(
            "listeners.tcp.1 = {}\nlisteners.ssl.1 = {}\nssl_options.certfile = {}\nssl_options.keyfile = {}\n\
             ssl_options.verify = verify_none\nssl_options.fail_if_no_peer_cert = false\n\
             distribution.listener.interface = 127.0.0.1\n\
             default_user = relay\ndefault_pass = {}\nmax_message_size = {}\n",
            rabbit.plain.address(),
            rabbit.secure.address(),
            rabbit.certificate.certificate_file().display(),
            rabbit.certificate.key_file().display(),
            Self::PASSWORD,
            Self::MOST_BYTES,
        );
        fs::write(rabbit.folder.path().join("rabbitmq.conf"), settings).expect("write the settings");
        rabbit.restart().await;
        rabbit
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let (folder, mut command) = (self.folder.path(), Command::new(self.prefix.join(program)));
        let path = format!("{}:{}", self.prefix.join("bin").display(), std::env::var("PATH").unwrap_or_default());
        let on_loopback = "-kernel inet_dist_use_interface {127,0,0,1}";
        command
            .current_dir(folder)
            .env("PATH", path)
            .env("HOME", folder)
            .env("ERL_EPMD_ADDRESS", "127.0.0.1")
            .env("ERL_EPMD_PORT", self.port_mapper.address().port().to_string())
            .env("ERL_FLAGS", on_loopback)
            .env("RABBITMQ_NODENAME", "rabbit@localhost")
            .env("RABBITMQ_DIST_PORT", self.distribution.address().port().to_string())
            .env("RABBITMQ_CONFIG_FILE", folder.join("rabbitmq.conf"))
            .env("RABBITMQ_ENABLED_PLUGINS_FILE", folder.join("plugins"))
            .env("RABBITMQ_MNESIA_BASE", folder.join("data"))
            .env("RABBITMQ_LOG_BASE", folder)
            .env("RABBITMQ_LOGS", "-")
            // The script then becomes the server, so that a signal reaches it.
            .env("RUNNING_UNDER_SYSTEMD", "true");
        command
    }

    pub fn kill(&self) {
        *self.server.lock() = None;
    }

    pub async fn restart(&self) {
        self.kill();
        let log = self.folder.path().join("log");
        let server = Process::spawn_logging(&mut self.command("lib/rabbitmq/sbin/rabbitmq-server"), &log);
        let server = server.expect("start RabbitMQ");
        server.wait_until_started(&log, async || self.connect().await.is_ok()).await;
        *self.server.lock() = Some(server);
    }

    /// Raises or clears the memory alarm, under which the broker blocks publishers.
    pub fn block_publishers(&self, blocks: bool) {
        let share = if blocks { "0.0000001" } else { "0.6" };
        run(self.command("lib/rabbitmq/sbin/rabbitmqctl").args(["set_vm_memory_high_watermark", share]))
            .expect("run rabbitmqctl");
    }

    pub fn url(&self) -> String {
        format!("amqp://relay:{}@{}", Self::PASSWORD, self.plain.address())
    }

    pub fn secure_url(&self) -> String {
        format!("amqps://relay:{}@{}/", Self::PASSWORD, self.secure.address())
    }

    pub fn ca_file(&self) -> PathBuf {
        self.certificate.ca_file()
    }

    async fn connect(&self) -> lapin::Result<(Connection, Channel)> {
        let connection = Connection::connect(&self.url(), ConnectionProperties::default()).await?;
        let channel = connection.create_channel().await?;
        Ok((connection, channel))
    }

    /// Declares a durable queue, and binds it to `amq.topic` with its name as the routing key.
    pub async fn declare(&self, queue: &str) {
        let (_connection, channel) = self.connect().await.expect("connect");
        let durable = QueueDeclareOptions { durable: true, ..Default::default() };
        channel.queue_declare(queue.into(), durable, FieldTable::default()).await.expect("declare a queue");
        let bound = channel.queue_bind(
            queue.into(),
            "amq.topic".into(),
            queue.into(),
            QueueBindOptions::default(),
            FieldTable::default(),
        );
        bound.await.expect("bind a queue");
    }

    /// Takes all the messages out of a queue, in order.
    pub async fn take(&self, queue: &str) -> Vec<Delivery> {
        let ((_connection, channel), mut messages) = (self.connect().await.expect("connect"), Vec::new());
        while let Some(message) =
            channel.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await.expect("get a message")
        {
            messages.push(message.delivery);
        }
        messages
    }
}
