//! A webhook receiver that records what it gets.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::http::{Script, ServerTls};
use crate::port::ANY_LOOPBACK_PORT;
use crate::{HttpRequest, HttpServer, Reply, TestCertificate, Wait};

/// A request to any path, and the reply that it got.
#[derive(Clone, Debug)]
pub struct WebhookRequest {
    pub http: HttpRequest,
    pub reply: Reply,
}

impl Deref for WebhookRequest {
    type Target = HttpRequest;

    fn deref(&self) -> &HttpRequest {
        &self.http
    }
}

/// Answers 200 unless scripted otherwise. `url()` and the like come from [`HttpServer`].
pub struct FakeWebhook {
    server: HttpServer,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    script: Script<HttpRequest>,
    requests: Vec<WebhookRequest>,
    forgetful: bool,
}

impl Deref for FakeWebhook {
    type Target = HttpServer;

    fn deref(&self) -> &HttpServer {
        &self.server
    }
}

impl FakeWebhook {
    pub fn start() -> Self {
        Self::serve(None)
    }

    pub fn start_with_tls() -> Self {
        Self::serve(Some(ServerTls::loopback()))
    }

    /// With `clients`, it wants a client certificate from that one's authority.
    pub fn start_with_certificate(certificate: &TestCertificate, clients: Option<&TestCertificate>) -> Self {
        Self::serve(Some(ServerTls::new(certificate, clients)))
    }

    fn serve(tls: Option<ServerTls>) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let server = HttpServer::start(ANY_LOOPBACK_PORT, tls, move |http| {
            let mut state = shared.lock();
            let reply = state.script.reply(&http);
            if !state.forgetful {
                state.requests.push(WebhookRequest { http, reply: reply.clone() });
            }
            reply
        });
        Self { server, state }
    }

    /// Decides every reply from now on. The closure must not call back into this receiver.
    pub fn script(&self, rule: impl FnMut(&HttpRequest) -> Reply + Send + 'static) {
        self.state.lock().script.rule = Box::new(rule);
    }

    pub fn always(&self, reply: Reply) {
        self.script(move |_| reply.clone());
    }

    /// Gives these replies to the next requests, before the script applies again.
    pub fn reply_next(&self, replies: impl IntoIterator<Item = Reply>) {
        self.state.lock().script.queue.extend(replies);
    }

    /// Keeps no further requests, for a benchmark whose script notes what it needs.
    pub fn stop_recording(&self) {
        self.state.lock().forgetful = true;
    }

    pub fn requests(&self) -> Vec<WebhookRequest> {
        self.state.lock().requests.clone()
    }

    /// Waits until at least `count` requests have arrived, and returns all.
    pub async fn wait_for_requests(&self, count: usize) -> Vec<WebhookRequest> {
        let enough = || Some(self.requests()).filter(|requests| requests.len() >= count);
        Wait::default().until(&format!("the webhook has {count} requests"), enough).await
    }
}
