//! `outbox-relay show`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{
    Exit, find_row, open_for_loading, open_table,
    output::{Format, Report, remark, table},
    row_view::{LocalTime, RowView, clock},
};
use crate::{
    config::Config,
    destination::MASK,
    row::RowId,
    store::{Access, HistoryEntry},
};

const MOST_ATTEMPTS: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// The row's id
    #[arg(allow_negative_numbers = true)]
    id: String,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    row: RowView,
    #[serde(flatten)]
    subject: Subject,
    /// `None` without `[history]`.
    failed_attempts: Option<Vec<Attempt>>,
}

/// What the load query says of a row.
#[derive(Default, Serialize)]
struct Subject {
    kind: Option<String>,
    /// The columns that name the recipient, and their values.
    recipient: BTreeMap<String, String>,
}

#[derive(Serialize)]
struct Attempt {
    at: LocalTime,
    relay: String,
    cause: String,
    detail: String,
}

impl Report for Shown {
    fn text(&self) -> String {
        let mut fields: Vec<_> = self.row.fields().collect();
        let kind = self.subject.kind.iter().map(|kind| ["kind".to_owned(), kind.clone()]);
        let recipient = self.subject.recipient.iter().map(|(column, value)| {
            ["recipient".to_owned(), if column == "recipient" { value.clone() } else { format!("{column}={value}") }]
        });
        fields.splice(1..1, kind.chain(recipient));
        let Some(attempts @ [_, ..]) = self.failed_attempts.as_deref() else { return table(fields) };
        let lines = attempts.iter().map(|it| [clock(it.at), it.relay.clone(), it.cause.clone(), it.detail.clone()]);
        let header = ["FAILED AT", "RELAY", "CAUSE", "DETAIL"].map(String::from);
        format!("{}\n\n{}", table(fields), table([header].into_iter().chain(lines)))
    }
}

pub async fn run(config: &Config, args: Args) -> anyhow::Result<Exit> {
    let store = open_table(config, Access::Read).await?;
    let Some(row) = find_row(&store, &args.id).await? else { return Ok(Exit::NoSuchRow) };
    // The row itself is still worth showing to a user who may read nothing else.
    let subject = subject(config, &row.id).await.unwrap_or_else(|error| {
        remark(&format!("the kind and the recipient are left out: {error}"));
        Subject::default()
    });
    let history = store.history_of(&row.id, MOST_ATTEMPTS).await;
    let history = history.inspect_err(|error| remark(&format!("the failed attempts are left out: {error}"))).ok();
    if history.as_ref().is_some_and(|entries| entries.len() == MOST_ATTEMPTS) {
        remark(&format!("only the last {MOST_ATTEMPTS} failed attempts are shown"));
    }
    let attempt = |HistoryEntry { failed_at, relay, cause, detail }| Attempt {
        at: failed_at.with_timezone(&store.rules.zone).fixed_offset(),
        relay,
        cause,
        detail,
    };
    let failed_attempts = history.filter(|_| store.has_history()).map(|all| all.into_iter().map(attempt).collect());
    args.format.print(&Shown { row: RowView::new(&row, &store), subject, failed_attempts })?;
    Ok(Exit::Done)
}

async fn subject(config: &Config, id: &RowId) -> anyhow::Result<Subject> {
    let store = open_for_loading(config, Access::Read).await?;
    let clear_token = config.fcm.as_ref().and_then(|fcm| fcm.clear_token.as_deref()).unwrap_or_default();
    let is_parameter = |name: &str| {
        clear_token
            .split(':')
            .skip(1)
            .any(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next() == Some(name))
    };
    // The statement that clears a token has to say whose it is.
    let names_recipient = |name: &str| matches!(name, "recipient" | "topic") || (name != "token" && is_parameter(name));
    let mut columns: Vec<_> = store.source_columns().iter().map(String::as_str).collect();
    columns.retain(|name| matches!(*name, "kind" | "token") || names_recipient(name));

    let sources = store.load_columns([id], &columns, &[]).await?.remove(id).unwrap_or_default();
    let Some(first) = sources.first() else { return Ok(Subject::default()) };
    let is_token =
        |text: &str| config.fcm.is_some() && sources.iter().any(|it| it.bytes("token") == Some(text.as_bytes()));
    let field = |name: &&str| {
        let text = first.text(name).ok()??;
        Some(((*name).to_owned(), if is_token(text) { MASK } else { text }.to_owned()))
    };
    let recipient = columns.iter().filter(|name| names_recipient(name)).filter_map(field).collect();
    Ok(Subject { kind: first.kind().map(String::from), recipient })
}
