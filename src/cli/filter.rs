//! The options that choose rows.

use std::num::NonZeroUsize;

use anyhow::ensure;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::{name_and_value, open_table, output::remark, row_view::clock, when::When};
use crate::{
    config::Config,
    row::{Cause, Status},
    store::{Access, Cutoff, DestinationFilter, Filter, MOST_ROWS_READ, Store},
};

#[derive(clap::Args)]
#[group(id = "filters")]
#[command(next_help_heading = "Filters")]
pub struct FilterArgs {
    /// Only rows with this status; several may be given
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = one_of(&Status::ALL, Status::label))]
    pub status: Vec<Status>,
    /// Only rows whose last error starts with this code, such as NO_TEMPLATE
    #[arg(long, ignore_case = true, hide_possible_values = true, value_parser = one_of(Cause::ALL, Cause::code))]
    cause: Option<Cause>,
    /// Only rows for which message.load gives exactly this, such as member_id=42; may be repeated
    #[arg(long = "match", value_name = "COLUMN=VALUE", value_parser = name_and_value)]
    matches: Vec<(String, String)>,
    /// Only rows created since then: an age such as 2h, or a time in database.time_zone such as "2027-01-31 14:00"
    #[arg(long, value_name = "WHEN", visible_alias = "newer-than")]
    since: Option<When>,
    /// Only rows created before then. A scheduled row counts from its time to deliver
    #[arg(long, value_name = "WHEN", visible_alias = "older-than")]
    until: Option<When>,
    /// Only rows that were sent, failed or expired since then
    #[arg(long, value_name = "WHEN")]
    ended_since: Option<When>,
    /// Only rows for this destination
    #[arg(long, value_name = "NAME")]
    destination: Option<String>,
}

#[derive(clap::Args)]
pub struct SearchLimit {
    /// Stop the search after reading this many rows for one status
    #[arg(long, value_name = "COUNT", default_value_t = NonZeroUsize::new(MOST_ROWS_READ).unwrap())]
    max_rows_read: NonZeroUsize,
}

impl FilterArgs {
    pub fn statuses_or<'a>(&'a self, default: &'a [Status]) -> &'a [Status] {
        if self.status.is_empty() { default } else { &self.status }
    }

    /// The table, with the load query only if the filters need it.
    pub async fn open(&self, config: &Config, access: Access) -> anyhow::Result<Store> {
        if self.matches.is_empty() {
            open_table(config, access).await
        } else {
            super::open_for_loading(config, access).await
        }
    }

    pub fn resolve(&self, limit: &SearchLimit, config: &Config, store: &Store) -> anyhow::Result<Filter> {
        let (now, zone) = (store.now(), store.rules.zone);
        let time = |when: Option<When>| when.map(|when| when.instant(now, zone)).transpose();
        let (since, before, ended_since) = (time(self.since)?, time(self.until)?, time(self.ended_since)?);
        ensure!(
            since.zip(before).is_none_or(|(since, before)| since < before),
            "no row can match, because --since is not before --until; swap the two"
        );
        let columns = store.source_columns();
        for (name, _) in &self.matches {
            ensure!(
                columns.iter().any(|column| column.eq_ignore_ascii_case(name)),
                "--match: message.load selects no column `{name}`; name one of {}, or add it to the query",
                columns.join(", ")
            );
        }
        Ok(Filter {
            cause: self.cause,
            before,
            since,
            ended_since,
            destination: self.destination.as_ref().map(|name| destination(name, config)).transpose()?,
            loaded: self.matches.clone(),
            most_rows_read: Some(limit.max_rows_read.get()),
        })
    }
}

/// Rows may name a destination that is not configured, if a column holds the name.
fn destination(name: &str, config: &Config) -> anyhow::Result<DestinationFilter> {
    let is_default = config.default_destination().is_some_and(|default| default.eq_ignore_ascii_case(name));
    ensure!(
        is_default || config.outbox.columns().destination.is_some(),
        "--destination: every row goes to {}; name that one, or leave the filter out",
        config.default_destination().unwrap_or_default()
    );
    let configured = config.destination_names();
    if !configured.iter().any(|other| other.eq_ignore_ascii_case(name)) {
        remark(&format!("note: no destination {name:?} is configured; there are: {}", configured.join(", ")));
    }
    Ok(DestinationFilter { name: name.to_owned(), is_default })
}

pub fn describe_cutoff(Cutoff { status, rows_read, reached }: &Cutoff, store: &Store) -> String {
    let local = reached.map(|time| clock(time.with_timezone(&store.rules.zone).fixed_offset()));
    let place = local.map(|time| format!(", at a row created {time}")).unwrap_or_default();
    format!(
        "the search for {} rows stopped after reading {rows_read}{place}, so more may match; \
         narrow it with --since and --until, or raise --max-rows-read",
        status.label()
    )
}

fn one_of<T: Copy + Send + Sync>(all: &'static [T], name: fn(T) -> &'static str) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().copied().map(name)).try_map(move |text| {
        all.iter().copied().find(|value| name(*value).eq_ignore_ascii_case(&text)).ok_or("unknown")
    })
}
