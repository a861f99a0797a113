//! Firebase Cloud Messaging, HTTP v1.

mod body;
mod key_trust;
mod oauth;
mod platforms;
mod reply;
mod schema;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use futures_util::future::BoxFuture;
use hyper::{body::Bytes, header::AUTHORIZATION};
use parking_lot::Mutex;

use self::{
    body::{Options, WRITERS_MESSAGE},
    key_trust::KeyTrust,
    oauth::Credentials,
};
use super::{
    Destination, Request,
    http::{Http, JSON, Protocol, ReplyBody},
    needs_payload,
    tls::Tls,
};
use crate::{
    config,
    message::{Content, Message},
    problem::{Problem, problem},
    row::{Cause, Failure, Outcome, Source},
};

pub struct Fcm {
    http: Http,
    credentials: Credentials,
    options: Options,
    key_trust: Mutex<KeyTrust>,
}

impl Fcm {
    pub fn new(config: &config::Fcm, dispatch: &config::Dispatch) -> anyhow::Result<Self> {
        let from_environment =
            || std::env::var_os("GOOGLE_APPLICATION_CREDENTIALS").filter(|path| !path.is_empty()).map(PathBuf::from);
        let key_file = config.credentials_file.clone().or_else(from_environment).ok_or_else(|| problem!("fcm.credentials_file is not set"; "set it, or GOOGLE_APPLICATION_CREDENTIALS, to the service account's key file"))?;
        let tls = Tls::trusting("fcm", config.ca_file.as_deref())?;
        let credentials = Credentials::read(&key_file, &tls, dispatch).context("fcm.credentials_file")?;
        let url = format!(
            "{}/v1/projects/{}/messages:send",
            config.endpoint.trim().trim_end_matches('/'),
            credentials.project_id
        );
        let http = Http::new(&url, Protocol::Http2, &tls, dispatch).context("fcm.endpoint")?;
        Ok(Self {
            http,
            credentials,
            options: Options { priority: config.priority, min_ttl: *config.min_ttl },
            key_trust: Mutex::default(),
        })
    }

    async fn post(&self, body: Bytes, token: Option<&str>, start_by: Option<Instant>) -> Outcome {
        let mut refused = None;
        loop {
            let access = self.credentials.access(refused.as_ref()).await?;
            let headers = [(AUTHORIZATION, access.clone()), JSON];
            let reply = self.http.post(&headers, body.clone(), ReplyBody::Needed, start_by).await?;
            let outcome = reply::classify(&reply, token);
            if refused.is_some() || !reply::is_access_expired(&reply, &outcome) {
                return outcome;
            }
            refused = Some(access);
        }
    }
}

impl Destination for Fcm {
    fn check_columns(&self, columns: &[String], has_templates: bool) -> anyhow::Result<()> {
        let has = |wanted: &str| columns.iter().any(|name| name == wanted);
        if has(WRITERS_MESSAGE) {
            return Ok(());
        }
        needs_payload(columns, has_templates)?;
        ensure!(
            has("token") || has("topic"),
            problem!("message.load selects neither `token` nor `topic`, so FCM has no recipient"; "add one of them")
        );
        Ok(())
    }

    fn check_template(&self, template: Content<'_>, has_receipt: bool) -> Result<(), Problem> {
        body::check_template(template, has_receipt)
    }

    fn device<'a>(&self, source: &'a Source) -> Option<&'a str> {
        body::token(source)
    }

    /// FCM's replies are slower than a hold should be.
    fn default_hold(&self) -> Duration {
        Duration::ZERO
    }

    fn request(&self, message: Message<'_>) -> Result<Request, Failure> {
        body::request(message, self.options)
    }

    fn send(&self, request: Request, start_by: Instant) -> BoxFuture<'_, Outcome> {
        Box::pin(async move {
            let outcome = self.post(request.body.into(), request.token.as_deref(), Some(start_by)).await;
            match &request.token {
                Some(token) => self.key_trust.lock().review(token, outcome),
                None => outcome,
            }
        })
    }

    fn advice(&self, cause: Cause) -> Option<&'static str> {
        match cause {
            Cause::Credentials => Some(
                "use a current key of an account that may send messages, enable the FCM API, and check this host's clock",
            ),
            Cause::WrongUrl => Some("check fcm.endpoint, and the key's project_id and token_uri"),
            Cause::Transport | Cause::Timeout => Some("check DNS, the firewall and HTTPS_PROXY from this host"),
            _ => None,
        }
    }

    fn key_id(&self) -> Option<&str> {
        self.credentials.key_id()
    }

    fn warm_up(&self) -> BoxFuture<'_, Outcome> {
        Box::pin(self.credentials.renew_early())
    }

    fn check(&self) -> Option<BoxFuture<'_, Outcome>> {
        let body = serde_json::json!({ "validate_only": true, "message": { "topic": "outbox-relay-check" } });
        Some(Box::pin(self.post(body.to_string().into(), None, None)))
    }
}
