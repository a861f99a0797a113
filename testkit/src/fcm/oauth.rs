//! The service account, and the endpoint that trades its signed assertions for access tokens.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use rcgen::{KeyPair, PKCS_RSA_SHA256, RsaKeySize};
use serde::Deserialize;
use serde_json::{Value, json};

use super::FakeFcm;
use crate::{HttpRequest, Reply};

const CLIENT_EMAIL: &str = "relay@fake-project.invalid";
const GRANT_TYPE: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
/// Google's clients name this audience whatever the key's `token_uri` is. It is only compared.
const GOOGLE_AUDIENCE: &str = "https://oauth2.googleapis.com/token";
const SCOPES: [&str; 2] =
    ["https://www.googleapis.com/auth/firebase.messaging", "https://www.googleapis.com/auth/cloud-platform"];
const HOUR: Duration = Duration::from_secs(3600);

static KEY: LazyLock<KeyPair> =
    LazyLock::new(|| KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, RsaKeySize::_2048).expect("generate an RSA key"));

pub(super) struct TokenEndpoint {
    pub uri: String,
    pub lifetime: Duration,
    /// Replaces the reply to valid requests.
    pub fault: Option<Reply>,
    pub requests: usize,
    pub issued: usize,
    pub expiries: HashMap<String, Instant>,
}

#[derive(Deserialize)]
struct Form {
    grant_type: String,
    assertion: String,
}

#[derive(Clone, Deserialize)]
struct Claims {
    scope: String,
    iat: u64,
    exp: u64,
}

impl Default for TokenEndpoint {
    fn default() -> Self {
        Self { uri: String::new(), lifetime: HOUR, fault: None, requests: 0, issued: 0, expiries: HashMap::new() }
    }
}

impl TokenEndpoint {
    pub fn service_account(&self) -> Value {
        json!({
            "type": "service_account",
            "project_id": FakeFcm::PROJECT,
            "private_key_id": "fake-key",
            "private_key": KEY.serialize_pem(),
            "client_email": CLIENT_EMAIL,
            "client_id": "1",
            "token_uri": self.uri,
        })
    }

    pub fn answer(&mut self, request: &HttpRequest) -> Result<Reply> {
        self.requests += 1;
        self.verify(request)?;
        if let Some(fault) = self.fault.as_ref().filter(|fault| !fault.is_bare_ok()) {
            return Ok(fault.clone());
        }
        self.issued += 1;
        let token = format!("fake-access-token-{}", self.issued);
        let body = json!({"access_token": token, "expires_in": self.lifetime.as_secs(), "token_type": "Bearer"});
        self.expiries.insert(token, Instant::now() + self.lifetime);
        Ok(self.fault.clone().unwrap_or_else(Reply::ok).json_body(body.to_string()))
    }

    pub fn authorises(&self, request: &HttpRequest) -> bool {
        let token = request.header("authorization").and_then(|value| value.strip_prefix("Bearer "));
        token.and_then(|token| self.expiries.get(token)).is_some_and(|&expiry| request.arrived < expiry)
    }

    fn verify(&self, request: &HttpRequest) -> Result<()> {
        let content_type = request.header("content-type").unwrap_or_default();
        ensure!(content_type.starts_with("application/x-www-form-urlencoded"), "the body is not a form");
        let form: Form = serde_urlencoded::from_bytes(&request.body)?;
        ensure!(form.grant_type == GRANT_TYPE, "the grant type is not supported");

        let mut validation = Validation::new(Algorithm::RS256);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.set_issuer(&[CLIENT_EMAIL]);
        validation.set_audience(&[&self.uri, GOOGLE_AUDIENCE]);
        let key = DecodingKey::from_rsa_der(KEY.public_key_raw());
        let claims: Claims = jsonwebtoken::decode(&form.assertion, &key, &validation).context("invalid JWT")?.claims;

        ensure!(claims.scope.split(' ').any(|scope| SCOPES.contains(&scope)), "the scope does not cover FCM");
        let latest_start = jsonwebtoken::get_current_timestamp() + validation.leeway;
        ensure!(claims.iat <= latest_start, "the JWT was issued in the future");
        let lifetime = claims.exp.saturating_sub(claims.iat);
        ensure!((1..=HOUR.as_secs()).contains(&lifetime), "the JWT must last an hour at most");
        Ok(())
    }
}
