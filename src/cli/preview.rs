//! `outbox-relay preview`: makes a request as the relay would, and sends nothing.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::Utc;
use serde::Serialize;

use super::{
    Exit, find_row, name_and_value, open_for_loading,
    output::{Format, Report, remark, table},
};
use crate::{
    config::Config,
    destination::{MASK, Request, Routing, requests},
    relay::Outputs,
    row::{Cause, Failure, Fault, Row, RowId, Source, Status, Time},
    store::{Access, Loaded, Store},
};

/// A token this long can spare its last characters, and does not occur in a text by chance.
const LONG_TOKEN: usize = 20;
const SHOWN_OF_A_LONG_TOKEN: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The id of a row in any status. Without it, the values below make the message
    #[arg(allow_negative_numbers = true, required_unless_present = "given", conflicts_with = "given")]
    id: Option<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    given: Given,
}

#[derive(clap::Args)]
#[group(id = "given")]
#[command(next_help_heading = "Values, in place of a row")]
struct Given {
    /// The kind, which chooses the template
    #[arg(long)]
    kind: Option<String>,
    /// The template's values, joined by commas
    #[arg(long, allow_hyphen_values = true)]
    values: Option<String>,
    /// The payload
    #[arg(long, allow_hyphen_values = true)]
    payload: Option<String>,
    /// Any other column of message.load; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    column: Vec<(String, String)>,
    /// The destination, if it is not the default one
    #[arg(long, value_name = "NAME")]
    destination: Option<String>,
}

impl Given {
    fn source(&self) -> Source {
        let mut columns: Vec<(&str, &str)> = self.column.iter().map(|(name, value)| (&**name, &**value)).collect();
        let named = [("kind", &self.kind), ("values", &self.values), ("payload", &self.payload)];
        columns.extend(named.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?))));
        if !columns.iter().any(|(name, _)| matches!(*name, "token" | "topic" | "fcm_message")) {
            columns.push(("token", MASK));
        }
        Source {
            columns: columns.iter().map(|(name, _)| (*name).to_owned()).collect(),
            values: columns.iter().map(|(_, value)| Some(value.as_bytes().to_vec())).collect(),
        }
    }
}

#[derive(Serialize)]
pub struct Preview {
    destination: String,
    #[serde(flatten)]
    first: RequestView,
    /// The requests to the row's other devices.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    others: Vec<RequestView>,
    /// Why a device gets no request.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failures: Vec<String>,
}

#[derive(Serialize)]
struct RequestView {
    message_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    topic: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    headers: BTreeMap<String, String>,
    #[serde(flatten)]
    body: Body,
    /// The body, parsed, if it is JSON.
    json: Option<serde_json::Value>,
}

#[derive(Serialize)]
enum Body {
    #[serde(rename = "body")]
    Text(String),
    #[serde(rename = "body_base64")]
    Base64(String),
    #[serde(rename = "body")]
    Tombstone(()),
}

impl Report for Preview {
    fn text(&self) -> String {
        let requests = [&self.first].into_iter().chain(&self.others).map(|request| request.text(&self.destination));
        let failures = self.failures.iter().map(|failure| format!("one device gets no request: {failure}"));
        requests.chain(failures).collect::<Vec<_>>().join("\n\n")
    }
}

impl RequestView {
    fn text(&self, destination: &str) -> String {
        let mut head = vec![["destination", destination], ["message id", &self.message_id]];
        head.extend(self.topic.iter().map(|topic| ["topic", topic]));
        head.extend(self.key.iter().map(|key| ["key", key]));
        let headers = self.headers.iter().map(|(name, value)| format!("{name}: {value}")).collect::<Vec<_>>();
        head.extend(headers.iter().map(|header| ["header", header]));
        let head = table(head);
        match (&self.body, &self.json) {
            // Other destinations get their bodies byte for byte.
            (_, Some(json)) if destination == "fcm" => format!("{head}\n\n{json:#}"),
            (Body::Text(text), _) => format!("{head}\n\n{text}"),
            (Body::Tombstone(()), _) => format!("{head}\n\nno value: a tombstone"),
            (Body::Base64(base64), _) => format!("{head}\n\nnot text; in base64: {base64}"),
        }
    }
}

pub async fn run(config: &Config, args: Args) -> anyhow::Result<Exit> {
    let outputs = Outputs::new(config)?;
    let previewer = Previewer { config, outputs: &outputs };
    let preview = match &args.id {
        Some(id) => {
            let store = open_for_loading(config, Access::Read).await?;
            outputs.check_columns(&store)?;
            let Some(row) = find_row(&store, id).await? else { return Ok(Exit::NoSuchRow) };
            let mut loaded = store.load(std::slice::from_ref(&row.id)).await?;
            take_sources(&mut loaded, &row.id).and_then(|sources| previewer.of_row(&store, &row, &sources))
        }
        None => {
            let (source, now) = (args.given.source(), Utc::now());
            let row = Row { destination: args.given.destination, ..Row::new(RowId::Integer(0), now) };
            let expiry = row.expiry(config.retry.policies().of(source.kind()).ttl);
            previewer.of_values(&row, &[source], now, expiry)
        }
    };
    match preview {
        Ok(preview) => args.format.print(&preview).map(|()| Exit::Done),
        Err(failure) => {
            remark(&format!("no request would go out: {failure}"));
            Ok(Exit::Incomplete)
        }
    }
}

pub fn take_sources(loaded: &mut Loaded, id: &RowId) -> Result<Vec<Source>, Failure> {
    let absent = || Cause::NotLoaded.because(Fault::Row, "message.load returned nothing for this row");
    loaded.remove(id).ok_or_else(absent)?
}

pub struct Previewer<'a> {
    pub config: &'a Config,
    pub outputs: &'a Outputs,
}

impl Previewer<'_> {
    /// A row that has ended, or is about to expire, gets the TTL that a replay would give it.
    pub fn of_row(&self, store: &Store, row: &Row, sources: &[Source]) -> Result<Preview, Failure> {
        let (now, ttl) = (store.now(), store.rules.policies.of(sources[0].kind()).ttl);
        let is_alive = row.status == Some(Status::Pending) && !row.has_expired(ttl, now);
        let expiry = if is_alive { row.expiry(ttl) } else { ttl.map(|ttl| now + ttl) };
        self.of_values(row, sources, now, expiry)
    }

    fn of_values(&self, row: &Row, sources: &[Source], now: Time, expiry: Option<Time>) -> Result<Preview, Failure> {
        let (name, destination) =
            &self.outputs.destinations[Routing::new(self.config).resolve(row.destination.as_deref())?];
        // With no FCM, the own table's `token` is only a recipient's name.
        let secret_sources = if self.config.fcm.is_some() { sources } else { &[] };
        let make = |source: &Source| {
            let source = if secret_sources.is_empty() { source.clone() } else { with_masked_token(source) };
            let mut message = self.outputs.message_builder.message(row, &source, now, expiry);
            // A real one could confirm the row. Its length counts towards FCM's limit.
            message.receipt = message.receipt.map(|receipt| "*".repeat(receipt.len()));
            destination.request(message)
        };
        let view = |request: Request| {
            let mut headers = BTreeMap::new();
            for (name, value) in destination.preview_headers(&request) {
                headers.entry(name).and_modify(|first| *first = format!("{first}, {value}")).or_insert(value);
            }
            let (body, json) = match String::from_utf8(request.body) {
                _ if request.is_tombstone => (Body::Tombstone(()), None),
                Ok(text) => {
                    let text = without_tokens(text, secret_sources, request.token.as_deref());
                    let json = serde_json::from_str(&text).ok();
                    (Body::Text(text), json)
                }
                Err(error) => (Body::Base64(BASE64_STANDARD.encode(error.as_bytes())), None),
            };
            let key = request.key.map(|key| String::from_utf8_lossy(&key).into_owned());
            RequestView { message_id: request.id, topic: request.topic, key, headers, body, json }
        };

        let (mut views, mut failures) = (Vec::new(), Vec::new());
        for (_, request) in requests(&**destination, sources, &row.accepted, make) {
            match request {
                Ok(request) => views.push(view(request)),
                Err(failure) => failures.push(failure),
            }
        }
        if views.is_empty() {
            let none_left = || Cause::NoToken.because(Fault::Permanent, "every device has accepted the message");
            return Err(failures.pop().unwrap_or_else(none_left));
        }
        let failures = failures.iter().map(ToString::to_string).collect();
        Ok(Preview { destination: name.clone(), first: views.remove(0), others: views, failures })
    }
}

/// One that is no use stays, so that it fails as it would in a send.
fn token_of(source: &Source) -> Option<&str> {
    source.text("token").ok()?.filter(|token| !token.trim().is_empty())
}

fn with_masked_token(source: &Source) -> Source {
    let mut copy = source.clone();
    if let Some((token, place)) = token_of(source).zip(source.columns.iter().position(|name| name == "token")) {
        copy.values[place] = Some(masked(token).into_bytes());
    }
    copy
}

/// Other columns may hold a token too, and a writer's own message may name its `target`.
fn without_tokens(body: String, sources: &[Source], target: Option<&str>) -> String {
    let long_tokens = sources.iter().filter_map(token_of).filter(|token| token.len() >= LONG_TOKEN);
    let body = long_tokens.fold(body, |body, token| body.replace(token, &masked(token)));
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    match target.filter(|token| !token.starts_with(MASK)) {
        Some(token) => body.replace(&quoted(token), &quoted(&masked(token))),
        None => body,
    }
}

fn masked(token: &str) -> String {
    let end = (token.len() >= LONG_TOKEN).then(|| token.get(token.len() - SHOWN_OF_A_LONG_TOKEN..)).flatten();
    format!("{MASK}{}", end.unwrap_or_default())
}
