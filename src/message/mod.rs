//! Makes a message from what the load query returned.

mod jinja;
mod receipt;
mod templates;

use std::{borrow::Cow, sync::Arc};

use serde_json::{Map, Value};

pub use self::receipt::{ReceiptSigner, Signature};
use self::templates::Templates;
use crate::{
    config::Config,
    problem::Problem,
    row::{Cause, Failure, Fault, Row, RowId, Source, Time},
};

/// Of all of a row's own headers together. Servers refuse a request with much more.
const MOST_HEADER_BYTES: usize = 12 * 1024;
const MOST_HEADERS: usize = 64;
const LONGEST_OWN_ID: usize = 255;

pub type Headers = Vec<(String, String)>;

/// Named texts, in the order of their names.
pub type Fields<'a> = Vec<(Cow<'a, str>, String)>;

#[derive(Debug, Default)]
pub struct Content<'a> {
    pub data: Fields<'a>,
    /// What the device shows by itself. Empty for a data-only message.
    pub notification: Fields<'a>,
    /// FCM's nested fields, such as `android` and `apns`.
    pub platforms: Map<String, Value>,
}

pub struct MessageBuilder {
    templates: Option<Templates>,
    id_prefix: String,
    unique_ids: Option<bool>,
    is_own_table: bool,
    compacts_json: bool,
    /// Absent without `[acks]`.
    pub receipt_signer: Option<Arc<ReceiptSigner>>,
}

impl MessageBuilder {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let Config { message, outbox, acks, .. } = config;
        let templates = message.templates.as_deref().map(|path| Templates::read(path, message)).transpose()?;
        let receipt_signer =
            acks.as_ref().map(|acks| ReceiptSigner::new(acks, &outbox.table, &message.id_prefix)).transpose()?;
        Ok(Self {
            templates,
            id_prefix: message.id_prefix.clone(),
            unique_ids: message.unique_ids,
            is_own_table: outbox.is_own_table(),
            compacts_json: message.compact_json,
            receipt_signer: receipt_signer.map(Arc::new),
        })
    }

    pub fn has_templates(&self) -> bool {
        self.templates.is_some()
    }

    /// Checks that the load query selects what the templates use.
    pub fn check_columns(&self, columns: &[String]) -> anyhow::Result<()> {
        self.templates.as_ref().map_or(Ok(()), |templates| templates.check_columns(columns))
    }

    pub fn check_templates(&self, check: impl Fn(Content<'_>) -> Result<(), Problem>) -> anyhow::Result<()> {
        self.templates.as_ref().map_or(Ok(()), |templates| templates.check_each(check))
    }

    pub fn message<'a>(&'a self, row: &'a Row, source: &'a Source, now: Time, expires_at: Option<Time>) -> Message<'a> {
        let receipt = self.receipt_signer.as_ref().and_then(|receipt_signer| receipt_signer.sign(&row.id, now));
        Message { row, source, now, expires_at, receipt, message_builder: self }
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
    message_builder: &'a MessageBuilder,
}

impl<'a> Message<'a> {
    /// The same in every attempt, so that a receiver can drop a duplicate.
    pub fn id(&self) -> Result<String, Failure> {
        self.format_id(self.message_builder.unique_ids.unwrap_or(true))
    }

    /// The id for a device. An app may look a row of the application's own table up by it.
    pub fn id_for_app(&self) -> Result<String, Failure> {
        self.format_id(self.message_builder.unique_ids.unwrap_or(self.message_builder.is_own_table))
    }

    /// TRUNCATE, and a failover that loses commits, hand a row's number out again. They do not turn the clock back.
    fn format_id(&self, is_unique: bool) -> Result<String, Failure> {
        match self.source.text("message_id")?.filter(|id| !id.is_empty()) {
            Some(id) if id.len() > LONGEST_OWN_ID => {
                return Err(bad_message(format!("`message_id` has {} bytes, and may have {LONGEST_OWN_ID}", id.len())));
            }
            Some(id) => return Ok(id.to_owned()),
            None => {}
        }
        let (prefix, id) = (&self.message_builder.id_prefix, &self.row.id);
        Ok(match self.row.stored_created_at.filter(|_| is_unique && matches!(id, RowId::Integer(_))) {
            Some(created_at) => format!("{prefix}{id}-{}", created_at.and_utc().timestamp_micros()),
            None => format!("{prefix}{id}"),
        })
    }

    /// What a broker partitions by: the load query's `key`, or else the row's ordering key.
    pub fn key(&self) -> Option<&'a [u8]> {
        self.source.bytes("key").or_else(|| Some(&self.row.ordering_key.as_ref()?.0))
    }

    #[cfg(any(feature = "kafka", feature = "amqp"))]
    pub fn topic(&self) -> Result<Option<&'a str>, Failure> {
        Ok(self.source.text("topic")?.filter(|topic| !topic.is_empty()))
    }

    pub fn content_type(&self) -> Result<Option<&'a str>, Failure> {
        Ok(self.source.text("content_type")?.map(str::trim).filter(|text| !text.is_empty()))
    }

    /// The row's own. A number or a boolean counts as its text, and a null as no header.
    pub fn headers(&self) -> Result<Headers, Failure> {
        let mut headers = Headers::new();
        for (name, value) in json_object(self.source, "headers")?.unwrap_or_default() {
            match value {
                Value::Null => {}
                Value::Array(_) | Value::Object(_) => {
                    return Err(bad_message(format!("the header {:?} must be a text", shortened(&name))));
                }
                scalar => headers.push((name, into_text(scalar))),
            }
        }
        let (count, size) = (headers.len(), headers.iter().map(|(name, text)| name.len() + text.len()).sum::<usize>());
        if count > MOST_HEADERS || size > MOST_HEADER_BYTES {
            return Err(bad_message(format!(
                "`headers` has {count} headers of {size} bytes, and may have {MOST_HEADERS} of {MOST_HEADER_BYTES}"
            )));
        }
        Ok(headers)
    }

    /// The kind's template, rendered. With no templates, the members of the JSON object in `payload`.
    pub fn content(&self) -> Result<Content<'a>, Failure> {
        if let Some(templates) = &self.message_builder.templates {
            return templates.render(self.source);
        }
        let members: Map<_, _> =
            serde_json::from_slice(self.payload()?).map_err(|error| not_json("payload", "a JSON object", &error))?;
        Ok(Content {
            data: members.into_iter().map(|(name, value)| (name.into(), into_text(value))).collect(),
            ..Content::default()
        })
    }

    /// `payload` byte for byte. If the load query selects none, the kind's template as a JSON object.
    pub fn body(&self) -> Result<Vec<u8>, Failure> {
        if self.source.has("payload") {
            return Ok(if self.message_builder.compacts_json {
                compacted(self.payload()?)
            } else {
                self.payload()?.to_vec()
            });
        }
        let members = self.content()?.data.into_iter().map(|(name, text)| (name.into_owned(), text.into()));
        Ok(Value::Object(members.collect()).to_string().into_bytes())
    }

    fn payload(&self) -> Result<&'a [u8], Failure> {
        self.source.bytes("payload").ok_or_else(|| bad_message("`payload` is NULL"))
    }
}

/// `None` for a column that is absent, NULL, empty or a JSON null.
pub fn json_object(source: &Source, column: &str) -> Result<Option<Map<String, Value>>, Failure> {
    // PHP writes an empty map as a list.
    let Some(json) = source.bytes(column).filter(|json| !matches!(json.trim_ascii(), b"" | b"[]")) else {
        return Ok(None);
    };
    serde_json::from_slice(json).map_err(|error| not_json(column, "a JSON object", &error))
}

/// JSON without the spaces that MySQL prints between its parts. Keys, numbers and escapes stay as they are.
fn compacted(json: &[u8]) -> Vec<u8> {
    let (mut in_string, mut is_escaped) = (false, false);
    let keep = |byte: &u8| {
        in_string ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        in_string || !byte.is_ascii_whitespace()
    };
    json.iter().copied().filter(keep).collect()
}

/// A name from a row, for an error.
pub fn shortened(name: &str) -> String {
    format!("{name:.60}")
}

fn into_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        other => other.to_string(),
    }
}

pub fn bad_message(detail: impl Into<String>) -> Failure {
    Cause::BadMessage.because(Fault::Permanent, detail)
}

/// Gives the place only: serde's own text may quote the value.
fn not_json(column: &str, expected: &str, error: &serde_json::Error) -> Failure {
    bad_message(format!("`{column}` is not {expected} (line {}, column {})", error.line(), error.column()))
}
