//! Prints each message as a line of JSON.

use std::time::Instant;

use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, sync::Mutex};

use super::{Destination, Request, in_time};
use crate::{
    message::Message,
    row::{Cause, Failure, Fault, Outcome},
};

pub struct Stdout(Mutex<tokio::io::Stdout>);

impl Stdout {
    pub fn new() -> Self {
        Self(Mutex::new(tokio::io::stdout()))
    }
}

impl Destination for Stdout {
    fn request(&self, message: Message<'_>) -> Result<Request, Failure> {
        let payload = String::from_utf8_lossy(&message.body()?).into_owned();
        let line: Value = json!({ "id": message.id(), "kind": message.source.kind(), "payload": payload });
        Ok(Request { body: format!("{line}\n").into_bytes(), token: None, id: message.id() })
    }

    fn send(&self, request: Request, start_by: Instant) -> BoxFuture<'_, Outcome> {
        Box::pin(async move {
            let mut stdout = self.0.lock().await;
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
}
