//! The outbox table: the configured names fitted to the real schema. What cannot work is refused here.

pub mod ids;
pub mod keyset;
pub mod on_sent;
pub mod requirements;
pub mod rows;
pub mod schema;
pub mod state;
pub mod time_column;
pub mod writes;

use std::time::Duration;

use chrono::TimeDelta;
use chrono_tz::Tz;

use crate::{
    config::{Columns, OnSent, Outbox, Statuses},
    problem::problem,
    row::{Status, Time, zone_mark},
    store::{
        Error, Result,
        sql::{identifier, literal},
        table::{
            ids::IdType,
            keyset::SortedIndex,
            schema::{Column, Schema},
            time_column::TimeColumn,
        },
    },
};

/// Room for the longest code, and for the zone's name in a hold.
const SHORTEST_LAST_ERROR: usize = 50;
const LAST_TIMESTAMP: Time = Time::from_timestamp(i32::MAX as i64, 0).unwrap();
/// A day short of the last DATETIME, in any zone.
const LAST_DATETIME: Time = Time::from_timestamp(253_402_128_000, 0).unwrap();

/// Every name in it is quoted, ready for SQL text.
pub(in crate::store) struct Table {
    pub name: String,
    pub id: String,
    pub id_type: IdType,
    pub id_position: usize,
    pub column_count: usize,
    pub status: String,
    pub statuses: Statuses,
    pub retry_count: String,
    pub most_retries: u32,
    pub last_error: String,
    pub last_error_length: usize,
    pub zone_mark: String,
    pub lease: Duration,
    pub next_retry_at: TimeColumn,
    pub created_at: TimeColumn,
    pub updated_at: TimeColumn,
    pub deliver_at: Option<TimeColumn>,
    pub expires_at: Option<TimeColumn>,
    pub destination: Option<Destination>,
    pub ordering: Option<Ordering>,
    /// On (status, next_retry_at), with the destination between them if there is one.
    pub due_index: SortedIndex,
    /// On (status, created_at) or (created_at).
    pub purge_index: Option<SortedIndex>,
    pub purge_index_has_status: bool,
    pub on_sent: Option<OnSent>,
    /// An adopted table's own ON UPDATE columns, which a lease or a retry must leave as they are.
    pub stamped_columns: Vec<String>,
    /// The application's.
    pub zone: Tz,
}

pub(in crate::store) struct Destination {
    pub column: String,
    pub nullable: bool,
}

pub(in crate::store) struct Ordering {
    pub key: String,
    /// Has the key of an ended row too.
    pub stored_key: String,
    pub index: SortedIndex,
    /// An indexed column that is true while a row with a key is claimed and unsettled.
    pub leased: Option<String>,
    /// Whether the relay keeps that column up to date, and not the server.
    pub writes_leased: bool,
    /// An indexed column that orders a key's rows before the id does.
    pub sequence: Option<String>,
    /// Whether the key is NULL once its row has ended, so that the index alone answers a lookup.
    pub implies_pending: bool,
}

impl Table {
    pub fn fit(schema: &Schema, config: &Outbox, zone: Tz, lease: Duration) -> Result<Self> {
        let fit = SchemaCheck { schema, zone };
        let names = config.columns();
        requirements::check(schema, &names)?;

        let id = schema.column(&names.id)?;
        if schema.primary_key().is_none_or(|key| key.name != id.name) {
            return Err(fit.unusable("id", id, "must be the table's whole primary key"));
        }
        let id_type = IdType::of(id)
            .ok_or_else(|| fit.unusable("id", id, "must be an integer, CHAR, VARCHAR, BINARY or UUID"))?;

        let status = fit.writable("status", &names.status)?;
        fit.check_status_words(status, &config.statuses)?;
        let retry_count = fit.writable("retry_count", &names.retry_count)?;
        let count_bits =
            retry_count.integer_bits().ok_or_else(|| fit.unusable("retry_count", retry_count, "must be an integer"))?;
        let last_error = fit.writable("last_error", &names.last_error)?;
        let last_error_length = last_error
            .text_length()
            .filter(|length| last_error.nullable && *length >= SHORTEST_LAST_ERROR)
            .ok_or_else(|| fit.unusable("last_error", last_error, "must allow NULL and hold at least 50 characters"))?;

        let destination = names.destination.as_ref().map(|name| schema.column(name)).transpose()?;
        if let Some(column) = destination.filter(|column| !matches!(column.type_name(), "char" | "varchar")) {
            return Err(fit.unusable("destination", column, "must be CHAR or VARCHAR"));
        }
        fit.writable("next_retry_at", &names.next_retry_at)?;
        let by_status_and_age = schema.index_on(&[&names.status, &names.created_at], &names.id);
        let optional_time = |key, name: &Option<String>| name.as_ref().map(|name| fit.time(key, name)).transpose();

        Ok(Self {
            name: identifier(&schema.name),
            id: id.quoted(),
            id_type,
            id_position: id.position,
            column_count: schema.columns.len(),
            status: status.quoted(),
            statuses: config.statuses.clone(),
            retry_count: retry_count.quoted(),
            most_retries: (1 << (count_bits.min(32) - 1)) - 1,
            last_error: last_error.quoted(),
            last_error_length,
            zone_mark: zone_mark(zone),
            lease,
            next_retry_at: fit.time("next_retry_at", &names.next_retry_at)?,
            created_at: fit.time("created_at", &names.created_at)?,
            updated_at: fit.time("updated_at", &fit.writable("updated_at", &names.updated_at)?.name)?,
            deliver_at: optional_time("deliver_at", &names.deliver_at)?,
            expires_at: optional_time("expires_at", &names.expires_at)?,
            destination: destination.map(|column| Destination { column: column.quoted(), nullable: column.nullable }),
            ordering: names.ordering_key.as_ref().map(|key| fit.ordering(key, &names, config)).transpose()?,
            due_index: requirements::due_index(schema, &names)?,
            purge_index_has_status: by_status_and_age.is_some(),
            purge_index: by_status_and_age.or_else(|| schema.index_on(&[&names.created_at], &names.id)),
            stamped_columns: (schema.columns.iter())
                .filter(|column| status.is_invisible() && !column.is_invisible() && column.changes_on_update())
                .map(Column::quoted)
                .collect(),
            on_sent: config.on_sent.clone(),
            zone,
        })
    }

    /// The condition that a row has this status.
    pub fn is(&self, status: Status) -> String {
        format!("{} = {}", self.status, literal(self.statuses.word(status)))
    }

    /// The table for a statement that goes by id. On a small table MySQL would otherwise scan, and lock, every row.
    pub fn by_id(&self) -> String {
        format!("{} FORCE INDEX (PRIMARY)", self.name)
    }

    pub fn by_due_time(&self) -> String {
        format!("{} FORCE INDEX ({})", self.name, self.due_index)
    }
}

struct SchemaCheck<'a> {
    schema: &'a Schema,
    zone: Tz,
}

impl SchemaCheck<'_> {
    fn unusable(&self, key: &str, column: &Column, need: &str) -> Error {
        Error::from(
            problem!("column `{}` of `{}` ({}) cannot serve as outbox.columns.{key}: it {need}", column.name, self.schema.name, column.definition; "alter it, or name another"),
        )
    }

    fn writable(&self, key: &str, name: &str) -> Result<&Column> {
        let column = self.schema.column(name)?;
        if column.is_generated() {
            Err(self.unusable(key, column, "must not be a generated column"))
        } else {
            Ok(column)
        }
    }

    fn check_status_words(&self, column: &Column, statuses: &Statuses) -> Result<()> {
        for status in Status::ALL {
            let word = statuses.word(status);
            let fits = match (column.type_name(), column.integer_bits()) {
                ("enum", _) => {
                    column.definition.to_lowercase().contains(&format!("'{}'", word.to_lowercase().replace('\'', "''")))
                }
                (_, Some(bits)) => word.parse::<i64>().is_ok_and(|number| {
                    let lowest = if column.is_unsigned() { 0 } else { i64::MIN >> (64 - bits) };
                    number >= lowest && i128::from(number) < i128::from(lowest) + (1 << bits)
                }),
                _ => column.text_length().is_some_and(|length| word.chars().count() <= length),
            };
            if !fits {
                return Err(Error::from(
                    problem!("column `{}` of `{}` ({}) cannot hold the status {word:?}", column.name, self.schema.name, column.definition; "set outbox.statuses.{} to a value that it can", status.label()),
                ));
            }
        }
        Ok(())
    }

    fn time(&self, key: &str, name: &str) -> Result<TimeColumn> {
        let column = self.schema.column(name)?;
        let (zone, end) = match column.type_name() {
            "datetime" => (self.zone, LAST_DATETIME),
            "timestamp" => (Tz::UTC, LAST_TIMESTAMP),
            _ => return Err(self.unusable(key, column, "must be a DATETIME or a TIMESTAMP")),
        };
        if key != "updated_at" && column.changes_on_update() {
            return Err(self.unusable(key, column, "must not have ON UPDATE CURRENT_TIMESTAMP"));
        }
        let digits = column.size().unwrap_or(0).min(6) as u32;
        let tick = TimeDelta::microseconds(10_i64.pow(6 - digits));
        Ok(TimeColumn {
            name: column.quoted(),
            zone,
            is_datetime: column.type_name() == "datetime",
            tick,
            end,
            nullable: column.nullable,
        })
    }

    fn ordering(&self, key: &str, names: &Columns, config: &Outbox) -> Result<Ordering> {
        let optional = |name: &Option<String>| name.as_ref().map(|name| self.schema.column(name)).transpose();
        let (leased, sequence) = (optional(&names.key_leased)?, optional(&names.sequence)?);
        if let Some(column) = sequence.filter(|column| column.integer_bits().is_none()) {
            return Err(self.unusable("sequence", column, "must be an integer"));
        }
        Ok(Ordering {
            key: self.schema.column(key)?.quoted(),
            stored_key: self.schema.column(if config.is_own_table() { "ordering_key" } else { key })?.quoted(),
            index: requirements::ordering_index(self.schema, key, names)?,
            leased: leased.map(Column::quoted),
            writes_leased: leased.is_some_and(|column| !column.is_generated()),
            sequence: sequence.map(Column::quoted),
            implies_pending: config.is_own_table(),
        })
    }
}
