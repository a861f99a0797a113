//! A strict, scriptable stand-in for FCM HTTP v1 and its OAuth token endpoint.

mod android;
mod apns;
mod errors;
mod message;
mod oauth;
mod service;

use std::net::SocketAddr;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::http::ServerTls;
use crate::port::ANY_LOOPBACK_PORT;
use crate::{HttpServer, Reply, Wait, scratch_dir};
use service::Service;
pub use service::{Arrival, FcmRequest, Refusal};

#[derive(Clone, Default)]
#[must_use]
pub struct FakeFcmBuilder {
    address: Option<SocketAddr>,
    public_url: Option<String>,
    tls: bool,
    lean: bool,
}

impl FakeFcmBuilder {
    /// HTTP/2 over TLS instead of plain HTTP/1.1. Clients must trust [`HttpServer::ca_file`].
    pub fn tls(mut self) -> Self {
        self.tls = true;
        self
    }

    /// Checks as much, but records only [`FakeFcm::arrivals`].
    pub fn lean(mut self) -> Self {
        self.lean = true;
        self
    }

    pub fn listen(mut self, address: SocketAddr) -> Self {
        self.address = Some(address);
        self
    }

    /// The base URL for the key's `token_uri`, where clients reach the fake under another address.
    pub fn public_url(mut self, url: &str) -> Self {
        self.public_url = Some(url.trim_end_matches('/').to_owned());
        self
    }

    pub fn start(self) -> FakeFcm {
        let service = Arc::new(Mutex::new(Service { lean: self.lean, ..Service::default() }));
        let shared = service.clone();
        let address = self.address.unwrap_or(ANY_LOOPBACK_PORT);
        let server = HttpServer::start(address, self.tls.then(ServerTls::loopback), move |request| {
            shared.lock().answer(request)
        });
        service.lock().oauth.uri = format!("{}/token", self.public_url.unwrap_or_else(|| server.url()));
        let fcm = FakeFcm { server, service, keys: scratch_dir() };
        std::fs::write(fcm.key_file(), fcm.key().to_string()).expect("write the key file");
        fcm
    }
}

/// Accepts every valid message unless scripted otherwise. A reply comes from the first of these that
/// applies: [`reply_to`](Self::reply_to), [`always_reply_to`](Self::always_reply_to),
/// [`reply_next`](Self::reply_next), then [`script`](Self::script) or [`always`](Self::always).
///
/// `url()` (the relay's `fcm.endpoint`), `ca_file()`, `goaway()` and the like come from [`HttpServer`].
pub struct FakeFcm {
    server: HttpServer,
    service: Arc<Mutex<Service>>,
    keys: TempDir,
}

impl Deref for FakeFcm {
    type Target = HttpServer;

    fn deref(&self) -> &HttpServer {
        &self.server
    }
}

impl FakeFcm {
    pub const PROJECT: &str = "fake-project";

    /// In plain HTTP/1.1, on a free loopback port.
    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> FakeFcmBuilder {
        FakeFcmBuilder::default()
    }

    /// The service-account key that this fake accepts.
    pub fn key(&self) -> Value {
        self.service.lock().oauth.service_account()
    }

    pub fn key_file(&self) -> PathBuf {
        self.keys.path().join("service-account.json")
    }

    /// Another key file, with one field changed: `key_file_with("project_id", "other")`.
    pub fn key_file_with(&self, field: &str, value: impl Into<Value>) -> PathBuf {
        let mut key = self.key();
        key[field] = value.into();
        let file = NamedTempFile::with_suffix_in(".json", &self.keys).expect("create a key file");
        serde_json::to_writer(&file, &key).expect("write a key file");
        file.into_temp_path().keep().expect("keep a key file")
    }

    /// Decides replies from now on. The closure must not call back into this fake.
    pub fn script(&self, rule: impl FnMut(&FcmRequest) -> Reply + Send + 'static) {
        self.service.lock().script.rule = Box::new(rule);
    }

    /// Replaces the script with one reply; `always(Reply::ok())` ends an outage.
    pub fn always(&self, reply: Reply) {
        self.script(move |_| reply.clone());
    }

    /// Gives these replies to the next sends, one each.
    pub fn reply_next(&self, replies: impl IntoIterator<Item = Reply>) {
        self.service.lock().script.queue.extend(replies);
    }

    /// Gives these replies to the next sends to `token`, one each.
    pub fn reply_to(&self, token: &str, replies: impl IntoIterator<Item = Reply>) {
        self.service.lock().queued_by_token.entry(token.to_owned()).or_default().extend(replies);
    }

    pub fn always_reply_to(&self, token: &str, reply: Reply) {
        self.service.lock().fixed_by_token.insert(token.to_owned(), reply);
    }

    /// Makes every access token issued so far get a 401.
    pub fn expire_access_tokens(&self) {
        self.service.lock().oauth.expiries.clear();
    }

    /// The `expires_in` of tokens issued from now on; an hour at first.
    pub fn set_access_token_lifetime(&self, lifetime: Duration) {
        self.service.lock().oauth.lifetime = lifetime;
    }

    /// The token endpoint's reply from now on, such as [`Reply::invalid_grant`].
    /// [`Reply::ok`], which may be delayed or held, issues tokens again.
    pub fn token_endpoint_replies(&self, reply: Reply) {
        self.service.lock().oauth.fault = Some(reply);
    }

    /// Requests to the token endpoint, successful or not.
    pub fn token_requests(&self) -> usize {
        self.service.lock().oauth.requests
    }

    pub fn access_tokens_issued(&self) -> usize {
        self.service.lock().oauth.issued
    }

    /// Every send that passed the checks, in order of arrival, whatever the reply.
    pub fn requests(&self) -> Vec<FcmRequest> {
        self.requests_where(|_| true)
    }

    pub fn requests_for(&self, id: u64) -> Vec<FcmRequest> {
        self.requests_where(|request| request.id == id)
    }

    pub fn accepted(&self) -> Vec<FcmRequest> {
        self.requests_where(FcmRequest::is_accepted)
    }

    pub fn requests_where(&self, condition: impl Fn(&FcmRequest) -> bool) -> Vec<FcmRequest> {
        let service = self.service.lock();
        assert!(!service.lean, "a lean fake records only arrivals");
        service.requests.iter().filter(|request| condition(request)).cloned().collect()
    }

    /// Hands over the recorded requests and forgets them.
    pub fn take_requests(&self) -> Vec<FcmRequest> {
        std::mem::take(&mut self.service.lock().requests)
    }

    /// The `validate_only` sends, which appear nowhere else.
    pub fn validations(&self) -> Vec<FcmRequest> {
        self.service.lock().validations.clone()
    }

    pub fn refusals(&self) -> Vec<Refusal> {
        self.service.lock().refusals.clone()
    }

    /// The lean form of [`requests`](Self::requests).
    pub fn arrivals(&self) -> Vec<Arrival> {
        self.service.lock().arrivals.clone()
    }

    pub fn request_count(&self) -> usize {
        self.service.lock().arrivals.len()
    }

    pub fn accepted_count(&self) -> usize {
        self.service.lock().accepted
    }

    /// Waits for the first send of a row.
    pub async fn wait_for_request(&self, id: u64) -> FcmRequest {
        let first = || self.requests_for(id).into_iter().next();
        Wait::default().until(&format!("row {id} reaches FCM"), first).await
    }

    /// Waits until at least `count` sends have arrived in all.
    pub async fn wait_for_requests(&self, count: usize) {
        let mut wait = Wait::default();
        while self.request_count() < count {
            wait.pause(format!("FCM has {count} requests; it has {}", self.request_count())).await;
        }
    }
}
