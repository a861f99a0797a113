//! One run: a fresh outbox, a receiver, and the processes between them.

mod ledger;
mod measure;
mod outbox;
mod receiver;

use std::{cell::RefCell, ops::Deref, rc::Rc, time::Duration};

use testkit::{Mysql, Process, Relay, RelayCommand, Signal};

pub use self::{
    outbox::{FAILED_EVERY, Ids, Outbox, Shape, Uncommitted, execute},
    receiver::{REPLY_TIME, Receiver},
};
use crate::lab::Lab;

const HTTP2_REPLY_TIME: Duration = Duration::from_millis(50);
const WEBHOOK_SECRETS: &str = r#"["whsec_YmVuY2htYXJrLWJlbmNobWFyay1iZW5jaG1hcmstMzI="]"#;

/// A table, a destination, and the shipped configuration that joins them.
#[derive(Clone, Copy)]
pub enum Setup {
    Rental,
    RentalOverHttp2,
    OwnTableToFcm,
    OwnTableToWebhook,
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
        let (config, receiver) = match setup {
            Setup::Rental => ("rental.toml", Receiver::fcm(false, REPLY_TIME)),
            Setup::RentalOverHttp2 => ("rental.toml", Receiver::fcm(true, HTTP2_REPLY_TIME)),
            Setup::OwnTableToFcm => ("transfer.toml", Receiver::fcm(false, REPLY_TIME)),
            Setup::OwnTableToWebhook => ("webhook.toml", Receiver::webhook()),
        };
        let command = match receiver.as_fcm() {
            Some(fcm) => lab.relay(config).fcm(fcm),
            None => with_webhook(lab.relay(config).without_fcm(), "default", &receiver),
        };
        let outbox = match setup {
            Setup::Rental | Setup::RentalOverHttp2 => Outbox::rental(server).await,
            Setup::OwnTableToFcm | Setup::OwnTableToWebhook => {
                let outbox = Outbox::own(server).await;
                command.clone().database(&outbox.db).output(&["migrate"]).await.expect_success();
                outbox
            }
        };
        let command = command.database(&outbox.db);
        Self { outbox, receiver, command, senders: Vec::new(), expected: RefCell::default() }
    }

    /// Overrides a key for the relays started from now on.
    pub fn set(&mut self, key: &str, value: impl std::fmt::Display) {
        self.command = self.command.clone().set(key, value);
    }

    /// Gives the receiver one more name, for the relays started from now on.
    pub fn add_webhook(&mut self, name: &str) {
        self.command = with_webhook(self.command.clone(), name, &self.receiver);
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

fn with_webhook(command: RelayCommand, name: &str, receiver: &Receiver) -> RelayCommand {
    command
        .set(&format!("webhooks.{name}.url"), receiver.url())
        .set(&format!("webhooks.{name}.secrets"), WEBHOOK_SECRETS)
}
