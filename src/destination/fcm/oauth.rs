//! Fetches access tokens with a service account's key, one at a time for all senders.
//!
//! `gcp_auth` and `google-cloud-auth` probe a cloud metadata address by default, and `yup-oauth2` logs the signed
//! assertion at debug level.

use std::{
    num::NonZeroUsize,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use chrono::Utc;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::{
    config::{Dispatch, read_text},
    destination::{
        http::{Http, Protocol, ReplyBody},
        tls::Tls,
    },
    problem::problem,
    row::{Cause, Failure, Fault, Outcome},
};

const SCOPE: &str = "https://www.googleapis.com/auth/firebase.messaging";
const GRANT_TYPE: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
const LIFETIME_SECONDS: u32 = 3600;
const WHERE_TO_GET_ONE: &str = "download one in the Firebase console, under Project settings > Service accounts";

#[derive(Deserialize)]
struct KeyFile {
    project_id: String,
    client_email: String,
    private_key: SecretString,
    private_key_id: Option<String>,
    token_uri: String,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct TokenReply {
    access_token: Option<SecretString>,
    expires_in: Option<u32>,
    error: String,
    error_description: String,
}

pub struct Credentials {
    pub project_id: String,
    file: KeyFile,
    key: EncodingKey,
    http: Http,
    timeout: Duration,
    state: Mutex<State>,
    /// Held during a fetch. Senders whose token still works do not wait for it.
    fetching: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    token: Option<Token>,
    /// Those who were waiting when a fetch failed share its failure.
    failed: Option<(Instant, Failure)>,
}

struct Token {
    authorization: HeaderValue,
    asked: Instant,
    lifetime: Duration,
}

impl State {
    /// The token, unless it was refused or more than `share` of its life has passed.
    fn usable(&self, refused: Option<&HeaderValue>, share: f64) -> Option<HeaderValue> {
        let token = self.token.as_ref()?;
        (Some(&token.authorization) != refused && token.asked.elapsed() < token.lifetime.mul_f64(share))
            .then(|| token.authorization.clone())
    }
}

impl Credentials {
    /// As Google's console lists it.
    pub fn key_id(&self) -> Option<&str> {
        self.file.private_key_id.as_deref()
    }

    pub fn read(path: &Path, tls: &Tls, dispatch: &Dispatch) -> anyhow::Result<Self> {
        let file: KeyFile = serde_json::from_str(&read_text(path)?).map_err(|error| {
            // Serde quotes a value of the wrong type, and that may be the whole key.
            let problem = match error.to_string() {
                text if text.starts_with("invalid type") => {
                    format!("a value of the wrong type at line {}", error.line())
                }
                text => text,
            };
            problem!("{} is not a service account's key ({problem})", path.display(); "{WHERE_TO_GET_ONE}")
        })?;
        let bad_key =
            || problem!("{}: `private_key` is not an RSA key in PEM form", path.display(); "{WHERE_TO_GET_ONE}");
        let key = EncodingKey::from_rsa_pem(file.private_key.expose_secret().as_bytes()).map_err(|_| bad_key())?;
        ensure!(
            !file.project_id.is_empty()
                && file.project_id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c)),
            problem!("{}: `project_id` is not a project's id", path.display(); "{WHERE_TO_GET_ONE}")
        );
        let one_at_a_time = Dispatch { max_in_flight: NonZeroUsize::MIN, ..dispatch.clone() };
        let http = Http::new(&file.token_uri, Protocol::Negotiated, tls, &one_at_a_time);
        let http = http.with_context(|| format!("{}: `token_uri`", path.display()))?;
        // Shorter than a send's own limit, so that a silent token service is not taken for a silent recipient.
        let timeout = dispatch.timeout.mul_f64(0.75);
        let credentials = Self {
            project_id: file.project_id.clone(),
            file,
            key,
            http,
            timeout,
            state: Mutex::default(),
            fetching: ().into(),
        };
        credentials.assertion().map_err(|_| bad_key())?;
        Ok(credentials)
    }

    /// The Authorization header's value: another than `refused`, if FCM has just refused one.
    pub async fn access(&self, refused: Option<&HeaderValue>) -> Result<HeaderValue, Failure> {
        self.younger_than(0.95, refused).await
    }

    pub async fn renew_early(&self) -> Outcome {
        self.younger_than(0.75, None).await.map(drop)
    }

    async fn younger_than(&self, share: f64, refused: Option<&HeaderValue>) -> Result<HeaderValue, Failure> {
        let waiting_since = Instant::now();
        let usable = |share| self.state.lock().usable(refused, share);
        if let Some(authorization) = usable(share) {
            return Ok(authorization);
        }
        let _fetching = self.fetching.lock().await;
        if let Some(authorization) = usable(share) {
            return Ok(authorization);
        }
        let shared_failure = self.state.lock().failed.clone().filter(|(at, _)| *at >= waiting_since);
        let failure = match shared_failure {
            Some((_, failure)) => failure,
            // Boxed, so that every send's future does not carry this rare step's state.
            None => match Box::pin(self.fetch_token()).await {
                Ok(token) => return Ok(self.state.lock().token.insert(token).authorization.clone()),
                Err(failure) => self.state.lock().failed.insert((Instant::now(), failure)).1.clone(),
            },
        };
        usable(1.0).ok_or(failure)
    }

    fn assertion(&self) -> jsonwebtoken::errors::Result<String> {
        let now = Utc::now().timestamp();
        let claims = serde_json::json!({
            "iss": self.file.client_email,
            "scope": SCOPE,
            "aud": self.file.token_uri,
            "iat": now,
            "exp": now + i64::from(LIFETIME_SECONDS),
        });
        let mut header = Header::new(Algorithm::RS256);
        header.kid.clone_from(&self.file.private_key_id);
        jsonwebtoken::encode(&header, &claims, &self.key)
    }

    async fn fetch_token(&self) -> Result<Token, Failure> {
        let failure =
            |detail: String| Cause::Credentials.because(Fault::Destination, format!("no access token: {detail}"));
        let asked = Instant::now();
        let assertion = self.assertion().map_err(|error| failure(error.to_string()))?;
        let form = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("grant_type", GRANT_TYPE), ("assertion", &assertion)])
            .finish();
        let headers = [(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"))];
        let reply = self.http.post(&headers, form.into(), ReplyBody::Needed, None);
        let reply = tokio::time::timeout(self.timeout, reply).await;
        let reply = reply
            .map_err(|_| failure("the token service did not answer".into()))?
            .map_err(|error| failure(error.detail))?;

        let granted: TokenReply = serde_json::from_slice(&reply.body).unwrap_or_default();
        let bearer = granted.access_token.filter(|_| reply.status.is_success());
        let Some(mut authorization) =
            bearer.and_then(|token| HeaderValue::try_from(format!("Bearer {}", token.expose_secret())).ok())
        else {
            let said = format!("{} {}", granted.error, granted.error_description).replace(&assertion, "[assertion]");
            return Err(
                failure(format!("HTTP {} {:.300}", reply.status.as_u16(), said.trim())).retry_after(reply.retry_after)
            );
        };
        authorization.set_sensitive(true);
        Ok(Token {
            authorization,
            asked,
            lifetime: Duration::from_secs(granted.expires_in.unwrap_or(LIFETIME_SECONDS).into()),
        })
    }
}
