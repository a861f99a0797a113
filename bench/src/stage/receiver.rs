//! The far end: a fake that answers after a delay and keeps a [`Ledger`].

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::Deserialize;
use testkit::{FakeFcm, FakeWebhook, HttpServer, KafkaConsumer, Reply};
use tokio::sync::mpsc;

use super::ledger::{Arrival, Ledger};

pub struct Receiver {
    fake: Fake,
    state: Arc<Mutex<State>>,
}

enum Fake {
    Fcm(FakeFcm),
    Webhook(FakeWebhook),
    /// A thread reads a real broker's topic, for as long as the receiver lives.
    Consumer,
}

#[derive(Default)]
struct State {
    ledger: Ledger,
    reply_time: Duration,
    refusal: Option<Refusal>,
    /// A row has arrived when so many requests for it have, beside the first.
    more_devices: u64,
    requests_by_row: HashMap<u64, u64>,
    receipts: Option<mpsc::UnboundedSender<String>>,
}

struct Refusal {
    applies_to: Box<dyn FnMut(u64) -> bool + Send>,
    reply: Reply,
}

impl State {
    fn shared(reply_time: Duration) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { reply_time, ..Self::default() }))
    }

    fn answer(&mut self, arrival: Arrival) -> Reply {
        self.ledger.requests += 1;
        if let Some(refusal) = &mut self.refusal
            && (refusal.applies_to)(arrival.id)
        {
            return refusal.reply.clone().after(self.reply_time);
        }
        let is_last_device = self.more_devices == 0 || {
            let requests = self.requests_by_row.entry(arrival.id).or_default();
            *requests += 1;
            *requests > self.more_devices
        };
        self.ledger.accepted.extend(is_last_device.then_some(arrival));
        Reply::ok().after(self.reply_time)
    }
}

#[derive(Deserialize)]
struct Payload {
    transfer_id: u64,
}

impl Payload {
    /// No row has the id 0, so the ledger reports a mangled body.
    fn id_in(body: &[u8]) -> u64 {
        serde_json::from_slice(body).map_or(0, |payload: Self| payload.transfer_id)
    }
}

impl Receiver {
    pub fn fcm(http2: bool, reply_time: Duration) -> Self {
        let builder = FakeFcm::builder().lean();
        let fcm = if http2 { builder.tls() } else { builder }.start();
        let state = State::shared(reply_time);
        let shared = state.clone();
        fcm.script(move |request| {
            let mut state = shared.lock();
            if let Some((receipts, receipt)) = state.receipts.as_ref().zip(request.data.get("receipt")) {
                receipts.send(receipt.clone()).ok();
            }
            state.answer(Arrival { id: request.id, at: request.arrived })
        });
        Self { fake: Fake::Fcm(fcm), state }
    }

    pub fn webhook(reply_time: Duration) -> Self {
        let webhook = FakeWebhook::start();
        webhook.stop_recording();
        let state = State::shared(reply_time);
        let shared = state.clone();
        webhook.script(move |request| {
            shared.lock().answer(Arrival { id: Payload::id_in(&request.body), at: request.arrived })
        });
        Self { fake: Fake::Webhook(webhook), state }
    }

    pub fn kafka(consumer: KafkaConsumer) -> Self {
        let state = State::shared(Duration::ZERO);
        let shared = Arc::downgrade(&state);
        std::thread::spawn(move || {
            while let (record, Some(state)) = (consumer.next(Duration::from_millis(100)), shared.upgrade()) {
                let id = record.map(|record| Payload::id_in(record.value.unwrap_or_default().as_bytes()));
                state.lock().ledger.accepted.extend(id.map(|id| Arrival { id, at: Instant::now() }));
            }
        });
        Self { fake: Fake::Consumer, state }
    }

    pub fn as_fcm(&self) -> Option<&FakeFcm> {
        match &self.fake {
            Fake::Fcm(fcm) => Some(fcm),
            Fake::Webhook(_) | Fake::Consumer => None,
        }
    }

    pub fn server(&self) -> &HttpServer {
        match &self.fake {
            Fake::Fcm(fcm) => fcm,
            Fake::Webhook(webhook) => webhook,
            Fake::Consumer => unreachable!("Kafka is no HTTP server"),
        }
    }

    pub fn reply_time(&self) -> Duration {
        self.state.lock().reply_time
    }

    pub fn set_reply_time(&self, reply_time: Duration) {
        self.state.lock().reply_time = reply_time;
    }

    /// Gives this reply to the requests for which `rule`, given the row's id, says so.
    pub fn refuse_when(&self, reply: Reply, rule: impl FnMut(u64) -> bool + Send + 'static) {
        self.state.lock().refusal = Some(Refusal { applies_to: Box::new(rule), reply });
    }

    pub fn expect_devices(&self, count: u64) {
        self.state.lock().more_devices = count - 1;
    }

    pub fn accept_all(&self) {
        self.state.lock().refusal = None;
    }

    /// The receipts in the messages from now on.
    pub fn receipts(&self) -> mpsc::UnboundedReceiver<String> {
        let (sender, receipts) = mpsc::unbounded_channel();
        self.state.lock().receipts = Some(sender);
        receipts
    }

    /// The fake answers nothing while this is held.
    pub fn ledger(&self) -> MappedMutexGuard<'_, Ledger> {
        MutexGuard::map(self.state.lock(), |state| &mut state.ledger)
    }
}
