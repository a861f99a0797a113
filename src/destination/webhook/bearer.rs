//! A bearer token, from the configuration or from a file that may be replaced while the relay runs.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use hyper::header::HeaderValue;
use parking_lot::Mutex;
use secrecy::ExposeSecret;

use crate::{
    config::{self, read_text},
    problem::problem,
};

pub struct BearerToken {
    authorization: Mutex<HeaderValue>,
    file: Option<PathBuf>,
}

impl BearerToken {
    pub fn new(section: &str, config: &config::Webhook) -> anyhow::Result<Option<Self>> {
        let authorization = match (&config.bearer_token, &config.bearer_token_file) {
            (None, None) => return Ok(None),
            (Some(token), None) => authorization(token.expose_secret()).context(format!("{section}.bearer_token")),
            (None, Some(file)) => read(file).context(format!("{section}.bearer_token_file")),
            (Some(_), Some(_)) => {
                bail!(problem!("{section} has bearer_token and bearer_token_file"; "remove one of the two"))
            }
        };
        Ok(Some(Self { authorization: authorization?.into(), file: config.bearer_token_file.clone() }))
    }

    pub fn authorization(&self) -> HeaderValue {
        self.authorization.lock().clone()
    }

    /// A file that cannot be read, as while it is being replaced, leaves the token as it is.
    pub fn reload(&self) {
        match self.file.as_deref().map(read) {
            Some(Ok(authorization)) => *self.authorization.lock() = authorization,
            Some(Err(error)) => tracing::warn!(error = format!("{error:#}"), "the bearer token stays as it was"),
            None => {}
        }
    }
}

fn read(file: &Path) -> anyhow::Result<HeaderValue> {
    // The error of reading it would show a token that was given in place of the path.
    ensure!(file.exists(), problem!("there is no such file"; "give the path of a file that holds the token"));
    authorization(&read_text(file)?)
}

fn authorization(token: &str) -> anyhow::Result<HeaderValue> {
    let token = token.trim();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        bail!(problem!("a token is one word of ASCII"; "give the token alone, without `Bearer`"));
    }
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))?;
    value.set_sensitive(true);
    Ok(value)
}
