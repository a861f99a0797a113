//! One run: a fresh outbox, a receiver, and the processes between them.

mod binlog;
mod ledger;
mod measure;
mod outbox;
mod receiver;

use std::{cell::RefCell, ops::Deref, path::Path, rc::Rc, time::Duration};

use testkit::{Kafka, KafkaConsumer, Mysql, Process, Relay, RelayCommand, Signal};

pub use self::{
    binlog::BinlogPosition,
    outbox::{Age, FAILED_EVERY, Ids, Outbox, Shape, Uncommitted, execute, router_table},
    receiver::Receiver,
};
use crate::lab::Lab;

const PARTITIONS: i32 = 6;
const WEBHOOK_SECRETS: &str = r#"["whsec_YmVuY2htYXJrLWJlbmNobWFyay1iZW5jaG1hcmstMzI="]"#;

/// A table, a destination, and the shipped configuration that joins them.
#[derive(Clone, Copy)]
pub enum Setup {
    Rental,
    RentalWithHold,
    RentalOverHttp2,
    OwnTableToFcm,
    OwnTableToWebhook,
}

impl Setup {
    /// How long the receiver takes to answer.
    pub const fn reply_ms(self) -> u64 {
        match self {
            // Well within a hold.
            Self::RentalWithHold | Self::OwnTableToWebhook => 5,
            Self::Rental | Self::OwnTableToFcm => 20,
            Self::RentalOverHttp2 => 50,
        }
    }
}

pub struct Stage {
    pub outbox: Outbox,
    pub receiver: Receiver,
    pub command: RelayCommand,
    senders: Vec<Rc<dyn Deref<Target = Process>>>,
    /// The rows that must arrive. No other may.
    expected: RefCell<Vec<u64>>,
}

impl Stage {
    /// Starts no sender.
    pub async fn new(lab: &Lab, server: &Mysql, setup: Setup) -> Self {
        let reply_time = Duration::from_millis(setup.reply_ms());
        let (command, receiver) = match setup {
            Setup::Rental => (lab.relay("rental.toml", &[]), Receiver::fcm(false, reply_time)),
            Setup::RentalWithHold => {
                (lab.relay("rental.toml", &[("dispatch.hold", "50ms")]), Receiver::fcm(false, reply_time))
            }
            Setup::RentalOverHttp2 => (lab.relay("rental.toml", &[]), Receiver::fcm(true, reply_time)),
            Setup::OwnTableToFcm => (lab.relay("transfer.toml", &[]), Receiver::fcm(false, reply_time)),
            Setup::OwnTableToWebhook => (lab.relay("webhook.toml", &[]), Receiver::webhook(reply_time)),
        };
        let command = match receiver.as_fcm() {
            Some(fcm) => command.fcm(fcm),
            None => with_webhook(command.without_fcm(), 0, &receiver),
        };
        let outbox = match setup {
            Setup::Rental | Setup::RentalWithHold | Setup::RentalOverHttp2 => Outbox::rental(server).await,
            Setup::OwnTableToFcm | Setup::OwnTableToWebhook => {
                let outbox = Outbox::own(server).await;
                command.clone().database(&outbox.db).output(&["migrate"]).await.expect_success();
                outbox
            }
        };
        let command = command.database(&outbox.db);
        Self { outbox, receiver, command, senders: Vec::new(), expected: RefCell::default() }
    }

    /// A table for Debezium's outbox router, which a relay must first adopt, and its topic. `config` is yet to be written.
    pub async fn for_kafka(lab: &Lab, server: &Mysql, kafka: &Kafka, config: &Path) -> Self {
        let outbox = Outbox::router(server).await;
        kafka.create_topic(&outbox.topic(), PARTITIONS, &[]).await;
        let receiver = Receiver::kafka(KafkaConsumer::new(&kafka.brokers(), &outbox.topic()));
        let command = lab.relay_to_kafka(kafka, config).database(&outbox.db);
        Self { outbox, receiver, command, senders: Vec::new(), expected: RefCell::default() }
    }

    /// Overrides a key for the relays started from now on.
    pub fn set(&mut self, key: &str, value: impl std::fmt::Display) {
        self.command = self.command.clone().set(key, value);
    }

    /// Makes the receiver this many destinations in all, for the relays started from now on.
    pub fn use_webhooks(&mut self, count: u64) {
        self.set("dispatch.destination", outbox::webhook_name(0));
        for number in 1..count {
            self.command = with_webhook(self.command.clone(), number, &self.receiver);
        }
    }

    pub async fn start_relay(&mut self) -> Rc<Relay> {
        let relay = Rc::new(self.command.start().await);
        self.senders.push(relay.clone());
        relay
    }

    pub fn add_sender(&mut self, sender: impl Deref<Target = Process> + 'static) {
        self.senders.push(Rc::new(sender));
    }

    pub fn sender_pids(&self) -> impl Iterator<Item = u32> {
        self.senders.iter().map(|sender| sender.pid())
    }

    /// Stops the senders, checks that each row arrived exactly once and is SENT, and drops the database.
    pub async fn finish(self) {
        for sender in &self.senders {
            sender.signal(Signal::SIGTERM);
            sender.wait_for_exit().await;
        }
        let expected = self.expected.take();
        if let Some(fault) = self.receiver.ledger().fault(&expected) {
            panic!("{fault}");
        }
        let refusal = self.receiver.as_fcm().and_then(|fcm| fcm.refusals().pop());
        assert!(refusal.is_none(), "the fake FCM refused a request: {refusal:?}");
        let unsent = self.outbox.unsent_among(&expected).await;
        assert!(unsent.is_empty(), "{} rows arrived but are not SENT, such as {}", unsent.len(), unsent[0]);
        let db = &self.outbox.db;
        db.server().execute(&format!("DROP DATABASE {}", db.name())).await;
    }
}

fn with_webhook(command: RelayCommand, number: u64, receiver: &Receiver) -> RelayCommand {
    let name = outbox::webhook_name(number);
    command
        .set(&format!("webhooks.{name}.url"), receiver.server().url())
        .set(&format!("webhooks.{name}.secrets"), WEBHOOK_SECRETS)
}
