//! Makes a message from what the load query returned.

mod receipt;
mod templates;

use std::{borrow::Cow, sync::Arc};

use anyhow::ensure;

pub use self::receipt::{Notary, Seal};
use self::templates::Templates;
use crate::{
    config::Config,
    row::{Cause, Failure, Fault, Row, RowId, Source, Time},
};

/// Named texts, in the order of their names.
pub type Fields<'a> = Vec<(Cow<'a, str>, String)>;

#[derive(Debug, Default)]
pub struct Content<'a> {
    pub data: Fields<'a>,
    /// What the device shows by itself. Empty for a data-only message.
    pub notification: Fields<'a>,
}

pub struct Composer {
    templates: Option<Templates>,
    id_prefix: String,
    unique_ids: Option<bool>,
    is_own_table: bool,
    /// Absent without `[acks]`.
    pub notary: Option<Arc<Notary>>,
}

impl Composer {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let Config { message, outbox, acks, .. } = config;
        let templates = message.templates.as_deref().map(|path| Templates::read(path, message)).transpose()?;
        let notary = acks.as_ref().map(|acks| Notary::new(acks, &outbox.table, &message.id_prefix)).transpose()?;
        Ok(Self {
            templates,
            id_prefix: message.id_prefix.clone(),
            unique_ids: message.unique_ids,
            is_own_table: outbox.is_own_table(),
            notary: notary.map(Arc::new),
        })
    }

    /// Checks that the load query's columns are enough to make messages from.
    pub fn check_columns(&self, columns: &[String]) -> anyhow::Result<()> {
        match &self.templates {
            Some(templates) => templates.check_columns(columns),
            None => {
                let has_payload = columns.iter().any(|name| name == "payload");
                ensure!(has_payload, "message.load selects no `payload`; add that column, or set message.templates");
                Ok(())
            }
        }
    }

    pub fn check_fields(&self, destination: &str, is_reserved: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        self.templates.as_ref().map_or(Ok(()), |templates| templates.check_fields(destination, is_reserved))
    }

    pub fn message<'a>(&'a self, row: &'a Row, source: &'a Source, now: Time, expires_at: Option<Time>) -> Message<'a> {
        let receipt = self.notary.as_ref().and_then(|notary| notary.sign(&row.id, now));
        Message { row, source, now, expires_at, receipt, composer: self }
    }
}

/// One attempt's message. Each destination takes the parts that it needs.
pub struct Message<'a> {
    row: &'a Row,
    pub source: &'a Source,
    pub now: Time,
    pub expires_at: Option<Time>,
    /// What a device sends back to confirm that the message arrived.
    pub receipt: Option<String>,
    composer: &'a Composer,
}

impl<'a> Message<'a> {
    /// The same in every attempt, so that a receiver can drop a duplicate.
    pub fn id(&self) -> String {
        self.format_id(self.composer.unique_ids.unwrap_or(true))
    }

    /// The id for a device. An app may look a row of the application's own table up by it.
    pub fn id_for_app(&self) -> String {
        self.format_id(self.composer.unique_ids.unwrap_or(self.composer.is_own_table))
    }

    /// TRUNCATE, and a failover that loses commits, hand a row's number out again. They do not turn the clock back.
    fn format_id(&self, is_unique: bool) -> String {
        let (prefix, id) = (&self.composer.id_prefix, &self.row.id);
        match self.row.stored_created_at.filter(|_| is_unique && matches!(id, RowId::Integer(_))) {
            Some(created_at) => format!("{prefix}{id}-{}", created_at.and_utc().timestamp_micros()),
            None => format!("{prefix}{id}"),
        }
    }

    /// The kind's template, rendered. With no templates, the members of the JSON object in `payload`.
    pub fn content(&self) -> Result<Content<'a>, Failure> {
        if let Some(templates) = &self.composer.templates {
            return templates.render(self.source);
        }
        let members: serde_json::Map<_, _> =
            serde_json::from_slice(self.payload()?).map_err(|error| not_json("payload", "a JSON object", &error))?;
        let text = |value| match value {
            serde_json::Value::String(text) => text,
            other => other.to_string(),
        };
        Ok(Content {
            data: members.into_iter().map(|(name, value)| (name.into(), text(value))).collect(),
            ..Content::default()
        })
    }

    /// `payload` byte for byte. If the load query selects none, the kind's template as a JSON object.
    pub fn body(&self) -> Result<Vec<u8>, Failure> {
        if self.source.has("payload") {
            return Ok(self.payload()?.to_vec());
        }
        let members = self.content()?.data.into_iter().map(|(name, text)| (name.into_owned(), text.into()));
        Ok(serde_json::Value::Object(members.collect()).to_string().into_bytes())
    }

    fn payload(&self) -> Result<&'a [u8], Failure> {
        self.source.bytes("payload").ok_or_else(|| bad_message("`payload` is NULL"))
    }
}

pub fn bad_message(detail: impl Into<String>) -> Failure {
    Cause::BadMessage.because(Fault::Permanent, detail)
}

/// Gives the place only: serde's own text may quote the value.
fn not_json(column: &str, expected: &str, error: &serde_json::Error) -> Failure {
    bad_message(format!("`{column}` is not {expected} (line {}, column {})", error.line(), error.column()))
}
