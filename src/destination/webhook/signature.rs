//! Signs a request to the Standard Webhooks specification.

use anyhow::ensure;
use aws_lc_rs::{digest, hmac};
use base64::{Engine, prelude::BASE64_STANDARD};
use secrecy::{ExposeSecret, SecretString};

use crate::{config, problem::problem};

/// The specification's least.
const SHORTEST_SECRET: usize = 24;
const MAKE_ONE: &str = r#"make one with: echo "whsec_$(openssl rand -base64 32)""#;

pub struct Signer {
    keys: Vec<hmac::Key>,
    /// The start of each secret's SHA-256, joined by commas.
    pub key_ids: String,
}

impl Signer {
    /// `None` if signing is turned off.
    pub fn new(section: &str, config: &config::Webhook) -> anyhow::Result<Option<Self>> {
        let has_secrets = !config.secrets.is_empty() || config.secrets_file.is_some();
        if !config.sign {
            ensure!(!has_secrets, problem!("{section} has secrets and sign = false"; "remove one of the two"));
            return Ok(None);
        }
        ensure!(
            has_secrets,
            problem!("{section}.secrets is empty"; "list a secret there, set {section}.secrets_file, or set {section}.sign = false")
        );
        let key = |secret: &SecretString| {
            let encoded = secret.expose_secret().trim().strip_prefix("whsec_");
            let bytes = encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
            let bytes =
                bytes.ok_or_else(|| problem!("{section}.secrets: a secret is `whsec_` and base64"; "{MAKE_ONE}"))?;
            ensure!(
                bytes.len() >= SHORTEST_SECRET,
                problem!("{section}.secrets: a secret of under {SHORTEST_SECRET} bytes can be guessed"; "{MAKE_ONE}")
            );
            Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
        };
        let secrets = config::secrets(section, &config.secrets, config.secrets_file.as_deref())?;
        let id = |secret: &SecretString| {
            hex::encode(&digest::digest(&digest::SHA256, secret.expose_secret().trim().as_bytes()).as_ref()[..4])
        };
        let key_ids = secrets.iter().map(id).collect::<Vec<_>>().join(",");
        Ok(Some(Self { keys: secrets.iter().map(key).collect::<anyhow::Result<_>>()?, key_ids }))
    }

    /// One signature for each secret.
    pub fn sign(&self, id: &str, timestamp: &str, body: &[u8]) -> String {
        let sign = |key| {
            let mut signer = hmac::Context::with_key(key);
            for part in [id.as_bytes(), b".", timestamp.as_bytes(), b".", body] {
                signer.update(part);
            }
            format!("v1,{}", BASE64_STANDARD.encode(signer.sign()))
        };
        self.keys.iter().map(sign).collect::<Vec<_>>().join(" ")
    }
}
