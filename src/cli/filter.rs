//! The options that choose rows.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::{
    config::Span,
    row::{Cause, Status, Time},
    store::Filter,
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
    /// Only rows older than this, such as 15m. A scheduled row's age starts at its time to deliver
    #[arg(long, value_name = "AGE")]
    older_than: Option<Span>,
    /// Only rows newer than this, such as 2h
    #[arg(long, value_name = "AGE")]
    newer_than: Option<Span>,
}

impl FilterArgs {
    pub fn statuses_or<'a>(&'a self, default: &'a [Status]) -> &'a [Status] {
        if self.status.is_empty() { default } else { &self.status }
    }

    pub fn at(&self, now: Time) -> anyhow::Result<Filter> {
        if let Some((older, newer)) = self.older_than.zip(self.newer_than) {
            anyhow::ensure!(older < newer, "no row is older than {older} and newer than {newer}; swap the two");
        }
        let ago = |age: Option<Span>| age.map(|age| now - *age);
        Ok(Filter { cause: self.cause, before: ago(self.older_than), since: ago(self.newer_than) })
    }
}

fn one_of<T: Copy + Send + Sync>(all: &'static [T], name: fn(T) -> &'static str) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().copied().map(name)).try_map(move |text| {
        all.iter().copied().find(|value| name(*value).eq_ignore_ascii_case(&text)).ok_or("unknown")
    })
}
