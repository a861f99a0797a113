//! Prints each message as a line of JSON.

use std::{sync::LazyLock, time::Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::BoxFuture;
use serde_json::{Map, Value, json};
use tokio::{io::AsyncWriteExt, sync::Mutex};

use super::{Destination, Request, in_time};
use crate::{
    message::Message,
    row::{Cause, Failure, Fault, Outcome},
};

/// One for the process, so that lines stay whole through a reload.
static STDOUT: LazyLock<Mutex<tokio::io::Stdout>> = LazyLock::new(|| Mutex::new(tokio::io::stdout()));

pub struct Stdout;

impl Destination for Stdout {
    fn request(&self, message: Message<'_>) -> Result<Request, Failure> {
        let (id, key, headers) = (message.id()?, message.key().map(Vec::from), message.headers()?);
        let mut line = json!({ "id": id, "kind": message.source.kind() });
        set_bytes(&mut line, "payload", &message.body()?);
        if let Some(key) = &key {
            set_bytes(&mut line, "key", key);
        }
        if let Some(content_type) = message.content_type()? {
            line["content_type"] = content_type.into();
        }
        if !headers.is_empty() {
            line["headers"] = headers.into_iter().map(|(name, text)| (name, text.into())).collect::<Map<_, _>>().into();
        }
        Ok(Request { id, key, body: format!("{line}\n").into_bytes(), ..Request::default() })
    }

    fn send(&self, request: Request, start_by: Instant) -> BoxFuture<'_, Outcome> {
        Box::pin(async move {
            let mut stdout = STDOUT.lock().await;
            in_time(start_by)?;
            let written = async {
                stdout.write_all(&request.body).await?;
                stdout.flush().await
            };
            written.await.map_err(|error| {
                Cause::Transport.because(Fault::Destination, format!("cannot write to stdout: {error}"))
            })
        })
    }

    /// Ends a line whose send timed out.
    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { drop(STDOUT.lock().await.flush().await) })
    }
}

/// What is not UTF-8 text goes in base64, under `NAME_base64`.
fn set_bytes(line: &mut Value, name: &str, bytes: &[u8]) {
    match str::from_utf8(bytes) {
        Ok(text) => line[name] = text.into(),
        Err(_) => line[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into(),
    }
}
