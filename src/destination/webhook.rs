//! Webhooks, signed to the Standard Webhooks specification.

use std::time::Instant;

use anyhow::{Context, bail};
use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::Utc;
use futures_util::future::BoxFuture;
use hyper::header::{HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret;

use super::{
    Destination, Request,
    http::{Authorities, Http, JSON, Protocol, ReplyBody},
};
use crate::{
    config,
    message::{Message, bad_message},
    row::{Failure, Fault, Outcome},
};

/// An id goes into a header, and may hold no dot, which separates the signed parts.
const ESCAPED_IN_ID: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

pub struct Webhook {
    http: Http,
    keys: Vec<hmac::Key>,
    permanent_statuses: Vec<u16>,
}

impl Webhook {
    pub fn new(name: &str, config: &config::Webhook, dispatch: &config::Dispatch) -> anyhow::Result<Self> {
        let section = format!("webhooks.{name}");
        let url =
            config.url.as_ref().with_context(|| format!("{section}.url is not set; set it to the receiver's URL"))?;
        let authorities = Authorities::read(config.ca_file.as_deref()).with_context(|| format!("{section}.ca_file"))?;
        let http = Http::new(url.expose_secret(), Protocol::Negotiated, &authorities, dispatch);
        let http = http.with_context(|| format!("{section}.url"))?;

        let secrets = config::secrets(&section, &config.secrets, config.secrets_file.as_deref())?;
        let keys = secrets.iter().map(|secret| {
            let bytes = BASE64_STANDARD.decode(secret.expose_secret().trim().strip_prefix("whsec_")?).ok()?;
            (!bytes.is_empty()).then(|| hmac::Key::new(hmac::HMAC_SHA256, &bytes))
        });
        let keys = keys.collect::<Option<_>>().with_context(|| {
            format!(r#"{section}.secrets: a secret is `whsec_` and base64; make one with: echo "whsec_$(openssl rand -base64 32)""#)
        })?;
        if let Some(status) = config.permanent_statuses.iter().find(|status| !(300..=599).contains(*status)) {
            bail!("{section}.permanent_statuses: {status} is no status of a failure; list only 300 to 599");
        }
        Ok(Self { http, keys, permanent_statuses: config.permanent_statuses.clone() })
    }

    fn signed_headers(&self, request: &Request) -> Result<Vec<(HeaderName, HeaderValue)>, Failure> {
        let timestamp = Utc::now().timestamp().to_string();
        let sign = |key| {
            let mut signer = hmac::Context::with_key(key);
            for part in [request.id.as_bytes(), b".", timestamp.as_bytes(), b".", &request.body] {
                signer.update(part);
            }
            format!("v1,{}", BASE64_STANDARD.encode(signer.sign()))
        };
        let signatures = self.keys.iter().map(sign).collect::<Vec<_>>().join(" ");

        let mut headers = vec![JSON];
        for (name, value) in
            [("webhook-id", &request.id), ("webhook-timestamp", &timestamp), ("webhook-signature", &signatures)]
        {
            let value =
                HeaderValue::from_str(value).map_err(|_| bad_message(format!("{name} does not fit a header")))?;
            headers.push((HeaderName::from_static(name), value));
        }
        Ok(headers)
    }
}

impl Destination for Webhook {
    fn request(&self, message: Message<'_>) -> Result<Request, Failure> {
        let id = utf8_percent_encode(&message.id(), ESCAPED_IN_ID).to_string();
        Ok(Request { id, body: message.body()?, token: None })
    }

    fn send(&self, request: Request, start_by: Instant) -> BoxFuture<'_, Outcome> {
        Box::pin(async move {
            let headers = self.signed_headers(&request)?;
            let reply = self.http.post(&headers, request.body.into(), ReplyBody::Optional, Some(start_by)).await?;
            // A receiver's reply may echo the payload, so only its status is kept.
            let failure = || reply.failure(format!("HTTP {}", reply.status));
            match reply.status.as_u16() {
                200..=299 => Ok(()),
                status if self.permanent_statuses.contains(&status) => Err(failure().blame(Fault::Permanent)),
                _ => Err(failure()),
            }
        })
    }
}
