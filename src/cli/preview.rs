//! `outbox-relay preview`: makes a request as the relay would, and sends nothing.

use chrono::Utc;
use serde::Serialize;

use super::{
    Exit, find_row,
    output::{Format, Report, remark, table},
};
use crate::{
    config::Config,
    destination::Routing,
    relay::Parts,
    row::{Cause, Failure, Fault, Row, RowId, Source, Status, Time},
    store::{Access, Loaded, Pool, Store},
};

const MASK: &str = "********";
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

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write it as NAME=VALUE")
}

impl Given {
    fn source(&self) -> Source {
        let mut columns: Vec<(&str, &str)> = self.column.iter().map(|(name, value)| (&**name, &**value)).collect();
        let named = [("kind", &self.kind), ("values", &self.values), ("payload", &self.payload)];
        columns.extend(named.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?))));
        if !columns.iter().any(|(name, _)| matches!(*name, "token" | "topic")) {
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
    message_id: String,
    body: String,
    /// The body, parsed, if it is JSON.
    json: Option<serde_json::Value>,
}

impl Report for Preview {
    fn text(&self) -> String {
        let head = table([["destination", self.destination.as_str()], ["message id", self.message_id.as_str()]]);
        // Other destinations get their bodies byte for byte.
        match self.json.as_ref().filter(|_| self.destination == "fcm") {
            Some(json) => format!("{head}\n\n{json:#}"),
            None => format!("{head}\n\n{}", self.body),
        }
    }
}

pub async fn run(config: &Config, args: Args) -> anyhow::Result<Exit> {
    let parts = Parts::new(config)?;
    let previewer = Previewer { config, parts: &parts };
    let preview = match &args.id {
        Some(id) => {
            let store = Store::open_for_loading(Pool::configure(config, Access::Read)?, config).await?;
            parts.check_columns(&store)?;
            let Some(row) = find_row(&store, id).await? else { return Ok(Exit::NoSuchRow) };
            let mut loaded = store.load(std::slice::from_ref(&row.id)).await?;
            take_source(&mut loaded, &row.id).and_then(|source| previewer.of_row(&store, &row, source))
        }
        None => {
            let (source, now) = (args.given.source(), Utc::now());
            let row = Row { destination: args.given.destination, ..Row::new(RowId::Integer(0), now) };
            let expiry = row.expiry(config.retry.policies().of(source.kind()).ttl);
            previewer.of_values(&row, source, now, expiry)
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

pub fn take_source(loaded: &mut Loaded, id: &RowId) -> Result<Source, Failure> {
    let absent = || Cause::NotLoaded.because(Fault::Row, "message.load returned nothing for this row");
    loaded.remove(id).ok_or_else(absent)?
}

pub struct Previewer<'a> {
    pub config: &'a Config,
    pub parts: &'a Parts,
}

impl Previewer<'_> {
    /// A row that has ended, or is about to expire, gets the TTL that a replay would give it.
    pub fn of_row(&self, store: &Store, row: &Row, source: Source) -> Result<Preview, Failure> {
        let (now, ttl) = (store.now(), store.rules.policies.of(source.kind()).ttl);
        let is_alive = row.status == Some(Status::Pending) && !row.has_expired(ttl, now);
        let expiry = if is_alive { row.expiry(ttl) } else { ttl.map(|ttl| now + ttl) };
        self.of_values(row, source, now, expiry)
    }

    fn of_values(&self, row: &Row, mut source: Source, now: Time, expiry: Option<Time>) -> Result<Preview, Failure> {
        let (name, destination) =
            &self.parts.destinations[Routing::new(self.config).resolve(row.destination.as_deref())?];
        let token = mask_token(&mut source);
        let mut message = self.parts.composer.message(row, &source, now, expiry);
        // A real one could confirm the row. Its length counts towards FCM's limit.
        message.receipt = message.receipt.map(|receipt| "*".repeat(receipt.len()));
        let request = destination.request(message)?;
        let mut body = String::from_utf8_lossy(&request.body).into_owned();
        // Other columns may hold it too.
        if let Some(token) = token.filter(|token| token.len() >= LONG_TOKEN) {
            body = body.replace(&token, &masked(&token));
        }
        Ok(Preview { destination: name.clone(), message_id: request.id, json: serde_json::from_str(&body).ok(), body })
    }
}

/// Returns the token as it was. One that is no use stays, so that it fails as it would in a send.
fn mask_token(source: &mut Source) -> Option<String> {
    let token = source.text("token").ok()?.filter(|token| !token.trim().is_empty())?.to_owned();
    let position = source.columns.iter().position(|name| name == "token")?;
    source.values[position] = Some(masked(&token).into_bytes());
    Some(token)
}

fn masked(token: &str) -> String {
    let end = (token.len() >= LONG_TOKEN).then(|| token.get(token.len() - SHOWN_OF_A_LONG_TOKEN..)).flatten();
    format!("{MASK}{}", end.unwrap_or_default())
}
