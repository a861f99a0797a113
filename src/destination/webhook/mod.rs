//! Webhooks: a POST of each row's payload, with the headers of the Standard Webhooks specification.

mod bearer;
mod headers;
mod signature;

use std::time::Instant;

use anyhow::{Context, bail, ensure};
use chrono::Utc;
use futures_util::future::BoxFuture;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, COOKIE, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret;

use self::{bearer::BearerToken, signature::Signer};
use super::{
    Destination, KIND_HEADER, MASK, Request, content_type_of,
    http::{Http, Protocol, ReplyBody},
    tls::Tls,
};
use crate::{
    config,
    message::{Headers, Message, bad_message, shortened},
    problem::{Problem, problem},
    row::{Failure, Fault, Outcome},
};

/// An id goes into a header, and may hold no dot, which separates the signed parts.
const ESCAPED_IN_ID: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
/// Any kind must fit a header.
const ESCAPED_IN_KIND: &AsciiSet = &CONTROLS.add(b'%');

/// A shorter part of a URL or a header is an ordinary word.
const SHORTEST_SECRET: usize = 8;

pub struct Webhook {
    http: Http,
    signer: Option<Signer>,
    bearer_token: Option<BearerToken>,
    /// From the configured headers.
    content_type: Option<String>,
    permanent_statuses: Vec<u16>,
}

impl Webhook {
    pub fn new(name: &str, config: &config::Webhook, dispatch: &config::Dispatch) -> anyhow::Result<Self> {
        let section = format!("webhooks.{name}");
        let url =
            config.url.as_ref().ok_or_else(|| problem!("{section}.url is not set"; "set it to the receiver's URL"))?;
        let tls = Tls::trusting(&section, config.ca_file.as_deref())?.with_identity(
            &section,
            config.client_cert_file.as_deref(),
            config.client_key_file.as_deref(),
        )?;
        let http = Http::new(url.expose_secret(), Protocol::Negotiated, &tls, dispatch);
        let http = http.with_context(|| format!("{section}.url"))?;
        if let Some(status) = config.permanent_statuses.iter().find(|status| !(300..=599).contains(*status)) {
            bail!(problem!("{section}.permanent_statuses: {status} is no status of a failure"; "list only 300 to 599"));
        }
        let mut webhook = Self {
            http,
            signer: Signer::new(&section, config)?,
            bearer_token: BearerToken::new(&section, config)?,
            content_type: None,
            permanent_statuses: config.permanent_statuses.clone(),
        };

        let logins = usize::from(webhook.http.has_header(&AUTHORIZATION))
            + usize::from(webhook.bearer_token.is_some())
            + config.headers.keys().filter(|name| name.eq_ignore_ascii_case(AUTHORIZATION.as_str())).count();
        ensure!(
            logins <= 1,
            problem!("{section} sets Authorization twice"; "keep one of the URL's user, the bearer token and the header")
        );
        for (name, value) in &config.headers {
            // A name with a colon or a space may be a whole header, with its secret.
            let shown = name.split([':', ' ']).next().unwrap_or_default();
            let added = webhook.add_fixed_header(name, value.expose_secret().trim());
            added.map_err(|Problem { what, fix }| problem!("{section}.headers: {shown:?} {what}"; "{fix}"))?;
        }
        Ok(webhook)
    }

    fn add_fixed_header(&mut self, name: &str, text: &str) -> Result<(), Problem> {
        let (name, mut value) = headers::parse(name, text)?;
        if headers::is_relays_own(&name) {
            return Err(problem!("is set by the relay"; "remove it"));
        } else if name == CONTENT_TYPE {
            self.content_type = Some(text.to_owned());
        } else {
            // Nothing tells an API key from another value.
            value.set_sensitive(true);
            self.http.set_header(name, value);
        }
        Ok(())
    }

    /// Whether a row's header of this name is left out.
    fn sets_itself(&self, name: &HeaderName) -> bool {
        headers::is_relays_own(name)
            || name == CONTENT_TYPE
            || self.http.has_header(name)
            || (name == AUTHORIZATION && self.bearer_token.is_some())
    }

    /// Those that are not the same in every request.
    fn headers(&self, request: &Request) -> Result<Vec<(HeaderName, HeaderValue)>, Failure> {
        let timestamp = Utc::now().timestamp().to_string();
        let mut all = Vec::with_capacity(request.headers.len() + 4);
        for (name, value) in &request.headers {
            all.push(row_header(name, value)?);
        }
        all.extend([row_header(headers::ID, &request.id)?, row_header(headers::TIMESTAMP, &timestamp)?]);
        if let Some(signer) = &self.signer {
            let signature = signer.sign(&request.id, &timestamp, &request.body);
            all.push_mut(row_header(headers::SIGNATURE, &signature)?).1.set_sensitive(true);
        }
        all.extend(self.bearer_token.iter().map(|token| (AUTHORIZATION, token.authorization())));
        Ok(all)
    }

    /// A refusal may quote the request's URL or its login.
    fn without_secrets(&self, reply: &[u8], headers: &[(HeaderName, HeaderValue)]) -> String {
        let logins = headers.iter().filter(|(name, _)| name == AUTHORIZATION || name == COOKIE);
        let secrets =
            self.http.secrets().chain(logins.filter_map(|(_, value)| value.to_str().ok()?.rsplit(' ').next()));
        let secrets = secrets.filter(|secret| secret.len() >= SHORTEST_SECRET);
        secrets.fold(String::from_utf8_lossy(reply).into_owned(), |text, secret| text.replace(secret, MASK))
    }
}

fn row_header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), Failure> {
    headers::parse(name, value).map_err(|problem| bad_message(format!("the header {:?} {problem}", shortened(name))))
}

impl Destination for Webhook {
    fn request(&self, message: Message<'_>) -> Result<Request, Failure> {
        let (id, body) = (utf8_percent_encode(&message.id()?, ESCAPED_IN_ID).to_string(), message.body()?);
        let mut headers = Headers::new();
        for (name, value) in message.headers()? {
            if !self.sets_itself(&row_header(&name, &value)?.0) {
                headers.push((name, value));
            }
        }
        let content_type = match message.content_type()?.or(self.content_type.as_deref()) {
            Some(given) => row_header(CONTENT_TYPE.as_str(), given).map(|_| given)?,
            None => content_type_of(&body),
        };
        headers.push((CONTENT_TYPE.to_string(), content_type.to_owned()));
        let kind = message.source.kind().map(|kind| utf8_percent_encode(kind, ESCAPED_IN_KIND).to_string());
        headers.extend(kind.map(|kind| (KIND_HEADER.to_owned(), kind)));
        Ok(Request { id, headers, body, ..Request::default() })
    }

    fn preview_headers(&self, request: &Request) -> Headers {
        let own = self.headers(request).unwrap_or_default();
        let show = |(name, value): &(HeaderName, HeaderValue)| {
            let is_secret = value.is_sensitive() || [AUTHORIZATION, COOKIE].contains(name);
            (name.to_string(), if is_secret { MASK.into() } else { String::from_utf8_lossy(value.as_bytes()).into() })
        };
        self.http.headers().iter().chain(&own).map(show).collect()
    }

    fn send(&self, request: Request, start_by: Instant) -> BoxFuture<'_, Outcome> {
        Box::pin(async move {
            let headers = self.headers(&request)?;
            let reply = self.http.post(&headers, request.body.into(), ReplyBody::Optional, Some(start_by)).await?;
            let reason = || self.without_secrets(&reply.body, &headers);
            let failure = || reply.failure(format!("HTTP {}", reply.status)).with_reason(&reason());
            match reply.status.as_u16() {
                200..=299 => Ok(()),
                status if self.permanent_statuses.contains(&status) => Err(failure().blame(Fault::Permanent)),
                _ => Err(failure()),
            }
        })
    }

    fn key_id(&self) -> Option<&str> {
        Some(&self.signer.as_ref()?.key_ids)
    }

    fn warm_up(&self) -> BoxFuture<'_, Outcome> {
        self.bearer_token.iter().for_each(BearerToken::reload);
        Box::pin(async { Ok(()) })
    }
}
