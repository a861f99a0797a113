//! Firebase Cloud Messaging, HTTP v1.

mod body;
mod oauth;
mod reply;

use std::{path::PathBuf, time::Instant};

use anyhow::{Context, ensure};
use futures_util::future::BoxFuture;
use hyper::{body::Bytes, header::AUTHORIZATION};

use self::{body::Options, oauth::Credentials};
use super::{
    Destination, Request,
    http::{Authorities, Http, JSON, Protocol, Reply, ReplyBody},
};
use crate::{
    config,
    message::Message,
    row::{Failure, Outcome},
};

pub struct Fcm {
    http: Http,
    credentials: Credentials,
    options: Options,
}

impl Fcm {
    pub fn new(config: &config::Fcm, dispatch: &config::Dispatch) -> anyhow::Result<Self> {
        let from_environment =
            || std::env::var_os("GOOGLE_APPLICATION_CREDENTIALS").filter(|path| !path.is_empty()).map(PathBuf::from);
        let key_file = config.credentials_file.clone().or_else(from_environment).context(
            "fcm.credentials_file is not set; set it, or GOOGLE_APPLICATION_CREDENTIALS, to the service account's key file",
        )?;
        let authorities = Authorities::read(config.ca_file.as_deref()).context("fcm.ca_file")?;
        let credentials = Credentials::read(&key_file, &authorities, dispatch).context("fcm.credentials_file")?;
        let url = format!(
            "{}/v1/projects/{}/messages:send",
            config.endpoint.trim().trim_end_matches('/'),
            credentials.project_id
        );
        let http = Http::new(&url, Protocol::Http2, &authorities, dispatch).context("fcm.endpoint")?;
        Ok(Self { http, credentials, options: Options { priority: config.priority, min_ttl: *config.min_ttl } })
    }

    async fn post(&self, body: Bytes, target: &str, start_by: Option<Instant>) -> Outcome {
        let mut refused = None;
        loop {
            let access = self.credentials.access(refused.as_ref()).await?;
            let headers = [(AUTHORIZATION, access.clone()), JSON];
            let reply = self.http.post(&headers, body.clone(), ReplyBody::Needed, start_by).await?;
            if is_accepted_by_its_head(&reply) {
                return Ok(());
            }
            let outcome = reply::judge(&reply, target);
            if refused.is_some() || !reply::is_access_expired(&reply, &outcome) {
                return outcome;
            }
            refused = Some(access);
        }
    }
}

/// A success whose body never came in full. The content type tells it from the page of a proxy or a wrong URL.
fn is_accepted_by_its_head(reply: &Reply) -> bool {
    reply.is_incomplete
        && reply.status.is_success()
        && reply.content_type.as_ref().is_some_and(|value| value.as_bytes().starts_with(b"application/json"))
}

impl Destination for Fcm {
    fn check_columns(&self, columns: &[String]) -> anyhow::Result<()> {
        let has_target = columns.iter().any(|name| name == "token" || name == "topic");
        ensure!(
            has_target,
            "message.load selects neither `token` nor `topic`, so FCM has no recipient; add one of them"
        );
        Ok(())
    }

    fn refuses_field(&self, name: &str, has_receipt: bool) -> bool {
        body::is_reserved(name, has_receipt)
    }

    fn request(&self, message: Message<'_>) -> Result<Request, Failure> {
        body::request(message, self.options)
    }

    fn send(&self, request: Request, start_by: Instant) -> BoxFuture<'_, Outcome> {
        Box::pin(async move { self.post(request.body.into(), &request.recipient, Some(start_by)).await })
    }

    fn warm_up(&self) -> BoxFuture<'_, Outcome> {
        Box::pin(self.credentials.renew_early())
    }

    fn check(&self) -> Option<BoxFuture<'_, Outcome>> {
        const TOPIC: &str = "outbox-relay-check";
        let body = serde_json::json!({ "validate_only": true, "message": { "topic": TOPIC } });
        Some(Box::pin(self.post(body.to_string().into(), TOPIC, None)))
    }
}
