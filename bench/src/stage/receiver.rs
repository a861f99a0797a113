//! The far end: a fake that answers after a delay and keeps a [`Ledger`].

use std::{sync::Arc, time::Duration};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::Deserialize;
use testkit::{FakeFcm, FakeWebhook, Reply};
use tokio::sync::mpsc;

use super::ledger::{Arrival, Ledger};

pub const REPLY_TIME: Duration = Duration::from_millis(20);

pub struct Receiver {
    fake: Fake,
    state: Arc<Mutex<State>>,
}

enum Fake {
    Fcm(FakeFcm),
    Webhook(FakeWebhook),
}

#[derive(Default)]
struct State {
    ledger: Ledger,
    fails: Option<Box<dyn FnMut(u64) -> bool + Send>>,
    receipts: Option<mpsc::UnboundedSender<String>>,
}

impl State {
    fn answer(&mut self, arrival: Arrival) -> Reply {
        self.ledger.requests += 1;
        if self.fails.as_mut().is_some_and(|fails| fails(arrival.id)) {
            return Reply::unavailable();
        }
        self.ledger.accepted.push(arrival);
        Reply::ok()
    }
}

#[derive(Deserialize)]
struct Payload {
    transfer_id: u64,
}

impl Receiver {
    pub fn fcm(http2: bool, reply_time: Duration) -> Self {
        let builder = FakeFcm::builder().lean();
        let fcm = if http2 { builder.tls() } else { builder }.start();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        fcm.script(move |request| {
            let mut state = shared.lock();
            if let Some((receipts, receipt)) = state.receipts.as_ref().zip(request.data.get("receipt")) {
                receipts.send(receipt.clone()).ok();
            }
            state.answer(Arrival { id: request.id, at: request.arrived }).after(reply_time)
        });
        Self { fake: Fake::Fcm(fcm), state }
    }

    pub fn webhook() -> Self {
        let webhook = FakeWebhook::start();
        webhook.stop_recording();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        webhook.script(move |request| {
            // No row has the id 0, so the ledger reports a mangled body.
            let id = serde_json::from_slice(&request.body).map_or(0, |payload: Payload| payload.transfer_id);
            shared.lock().answer(Arrival { id, at: request.arrived }).after(REPLY_TIME)
        });
        Self { fake: Fake::Webhook(webhook), state }
    }

    pub fn as_fcm(&self) -> Option<&FakeFcm> {
        match &self.fake {
            Fake::Fcm(fcm) => Some(fcm),
            Fake::Webhook(_) => None,
        }
    }

    pub fn url(&self) -> String {
        match &self.fake {
            Fake::Fcm(fcm) => fcm.url(),
            Fake::Webhook(webhook) => webhook.url(),
        }
    }

    /// Answers 503 to the requests for which `rule`, given the row's id, says so.
    pub fn fail_when(&self, rule: impl FnMut(u64) -> bool + Send + 'static) {
        self.state.lock().fails = Some(Box::new(rule));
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
