//! Makes an application's outbox table fit the relay, with invisible columns that its writer never sees.

mod apply;
mod guess;
mod message;
mod plan;
mod survey;
mod writer;

use std::sync::Arc;

use chrono::{Offset, Utc};
use chrono_tz::{TZ_VARIANTS, Tz};
use serde::{Deserialize, Serialize};

pub use self::apply::Progress;
use self::guess::Guesser;
use super::{
    Error, IdType, KEEP_THE_ROWS, Pool, Result,
    connection::pool::Session,
    sql::identifier,
    table::{
        requirements::engine_problem,
        schema::{Column, Schema},
    },
};
use crate::{config::OnSent, problem::problem};

/// As a flag's value: the table has no such thing.
pub const NONE: &str = "none";
/// With the relay's own columns beside it, a key must fit in an index's 3,072 bytes.
const LONGEST_KEY: usize = 750;

/// What the user has said. The rest is guessed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Flags {
    pub payload: Option<String>,
    pub kind: Option<String>,
    pub key: Option<String>,
    pub pending: Option<String>,
    pub on_sent: Option<String>,
}

/// What the table's columns mean. Names are not quoted.
pub struct Mapping {
    pub id: String,
    /// `None` sends the whole row as a JSON object.
    pub payload: Option<String>,
    pub kind: Option<String>,
    pub key: Option<String>,
    pub order: Order,
    /// The condition that a row of today's is unsent.
    pub pending: String,
    pub on_sent: Option<OnSent>,
    /// A time before which a row must not go, and whether it is a DATETIME, whose zone is not known.
    pub deliver_at: Option<(String, bool)>,
    pub headers: Option<String>,
    /// When the application wrote the row.
    pub written_at: Option<String>,
}

/// What puts one key's rows in order.
#[derive(Debug, Clone, PartialEq)]
pub enum Order {
    Unordered,
    ById,
    /// An AUTO_INCREMENT column of the application's.
    ByColumn(String),
    /// One of the relay's. Adding it copies the table.
    ByOwnSequence,
}

#[derive(Default)]
pub struct Counts {
    pub rows: u64,
    pub unsent: u64,
    /// These three are of the unsent rows.
    pub without_payload: u64,
    pub kinds: u64,
    pub keys: u64,
    /// The application's status column, and its commonest values.
    pub statuses: Option<(String, Vec<(String, u64)>)>,
}

pub struct Adoption {
    pool: Arc<Pool>,
    schema: Schema,
    pub mapping: Mapping,
    pub counts: Counts,
    /// The zone of NOW() in a session that sets none.
    pub server_zone: Tz,
    pub warnings: Vec<String>,
}

impl Adoption {
    /// Reads the whole table, locks nothing and changes nothing.
    pub async fn inspect(pool: Arc<Pool>, table: &str, flags: &Flags) -> Result<Self> {
        let mut session = administration(&pool).await?;
        let schema = Schema::read(&mut session, table).await.map_err(|error| {
            error.explain(format!("cannot read table `{table}`"), "check its name, and grant SELECT on it")
        })?;
        let id = check_table(&schema, &session)?;
        let server_zone = server_zone(&mut session).await?;

        let mut guesser = Guesser::new(&schema);
        let mut counts = Counts::default();
        if let Some(status) = guesser.status_column() {
            guesser.statuses = survey::commonest_values(&mut session, table, status, "TRUE").await?;
            counts.statuses = Some((status.name.clone(), guesser.statuses.clone()));
        }
        let pending = flags.pending.as_deref().map_or_else(|| guesser.pending(), |text| text.trim().to_owned());
        survey::check_pending(&mut session, table, id, &pending).await?;
        if let Some(status) = guesser.status_column().filter(|_| flags.on_sent.is_none()) {
            guesser.unsent_statuses = survey::commonest_values(&mut session, table, status, &pending).await?;
        }
        let mapping = mapping(&guesser, &schema, id, flags, pending)?;
        survey::check_on_sent(&mut session, table, &mapping).await?;
        survey::count(&mut session, table, &mapping, &mut counts).await?;
        let mut warnings = Vec::from_iter(survey::marked_too_many(&mut session, &schema, &mapping.pending).await?);
        drop(session);

        match writer::deletes_its_rows(&pool, &schema.name, id).await {
            Ok(writer::Evidence::None) => {}
            Ok(writer::Evidence::Earlier) => warnings.push(format!(
                "The writer has deleted rows in the transaction that inserted them. If it still does, {KEEP_THE_ROWS}."
            )),
            Ok(writer::Evidence::Latest) => {
                return Err(Error::from(
                    problem!("the writer deletes its rows in the transaction that inserts them, so there is none to send"; "{KEEP_THE_ROWS}, and run adopt again once it has written a row"),
                ));
            }
            Err(error) => warnings.push(format!("Cannot check in the binlog that the writer keeps its rows: {error}.")),
        }
        Ok(Self { pool, schema, mapping, counts, server_zone, warnings })
    }
}

/// Its zone is the one that a migration tool's session would have.
async fn administration(pool: &Arc<Pool>) -> Result<Session> {
    let session = pool.new_session().await;
    let session = session.map_err(|error| error.explain("cannot log in", "check database.url"));
    let mut session = session?.for_administration().surviving_refusals();
    session.execute("SET time_zone = @@GLOBAL.time_zone").await?;
    Ok(session)
}

/// Returns the id column.
fn check_table<'a>(schema: &'a Schema, session: &Session) -> Result<&'a Column> {
    let table = identifier(&schema.name);
    let refuse = |problem| Err(Error::Misconfigured(vec![problem]));
    if !session.is_mariadb() && !session.is_mysql_since((8, 0, 23)) {
        return refuse(
            problem!("this server has no invisible columns"; "upgrade it to MySQL 8.0.23 or later, or add the relay's columns as visible ones, as docs/other-tables.md shows"),
        );
    }
    if let Some(problem) = engine_problem(schema) {
        return refuse(problem);
    }
    if schema.find("pending_key").is_some() && schema.find("key_leased").is_some() {
        return refuse(
            problem!("{table} is the relay's own table, and fits as it is"; "start with `outbox-relay init`"),
        );
    }
    if let Some(column) = plan::own_columns(schema).find(|column| !column.is_invisible()) {
        return refuse(problem!("{table} has a column {}, whose name the relay needs", column.quoted(); "rename it"));
    }
    if let Some(id) = schema.primary_key().filter(|id| IdType::of(id).is_some()) {
        return Ok(id);
    }
    let old_key = schema.indexes.iter().find(|index| index.name == "PRIMARY").map(|index| {
        let columns: Vec<_> = index.parts.iter().flatten().map(|name| identifier(name)).collect();
        format!("DROP PRIMARY KEY, ADD UNIQUE ({}), ", columns.join(", "))
    });
    let new_key = match schema.columns.iter().find(|column| column.is_auto_increment()) {
        Some(counter) => format!("ADD PRIMARY KEY ({})", counter.quoted()),
        None => "ADD COLUMN relay_id BIGINT NOT NULL AUTO_INCREMENT INVISIBLE PRIMARY KEY".to_owned(),
    };
    refuse(
        problem!("{table} has no primary key of one integer, text or binary column, by which the relay locks a row"; "remove any partitioning, and run this, which may block writes while the table is copied: ALTER TABLE {table} {}{new_key}", old_key.unwrap_or_default()),
    )
}

fn mapping(guesser: &Guesser<'_>, schema: &Schema, id: &Column, flags: &Flags, pending: String) -> Result<Mapping> {
    let choose = |flag: &Option<String>, guess: Option<&Column>| match flag.as_deref() {
        None => Ok(guess.cloned()),
        Some(name) if name.eq_ignore_ascii_case(NONE) && schema.find(name).is_none() => Ok(None),
        Some(name) => schema.column(name).cloned().map(Some),
    };
    let name = |column: Option<&Column>| column.map(|column| column.name.clone());
    let can_be_indexed = |key: &Column| {
        key.integer_bits().is_some()
            || key.type_name() == "uuid"
            || matches!(key.type_name(), "char" | "varchar" | "binary" | "varbinary") && key.size() <= Some(LONGEST_KEY)
    };
    let key = choose(&flags.key, guesser.key().filter(|key| can_be_indexed(key)))?;
    let order = match (&key, schema.columns.iter().find(|column| column.is_auto_increment())) {
        (None, _) => Order::Unordered,
        (Some(key), _) if !can_be_indexed(key) || key.name == id.name => {
            return Err(Error::from(
                problem!("--key: {} ({}) cannot order rows", key.quoted(), key.definition; "name an integer column other than the id, or a text of at most {LONGEST_KEY} characters"),
            ));
        }
        (_, Some(counter)) if counter.name == id.name => Order::ById,
        (_, Some(counter)) if counter.name == plan::SEQUENCE => Order::ByOwnSequence,
        (_, Some(counter)) => Order::ByColumn(counter.name.clone()),
        // Writers wait while the table is copied, so a guess is not enough.
        (_, None) if flags.key.is_some() => Order::ByOwnSequence,
        (_, None) => Order::Unordered,
    };
    let on_sent = match flags.on_sent.clone() {
        Some(text) => (!text.trim().eq_ignore_ascii_case(NONE)).then(|| text.into()),
        None => guesser.on_sent(&pending),
    };
    Ok(Mapping {
        id: id.name.clone(),
        payload: name(choose(&flags.payload, guesser.payload())?.as_ref()),
        kind: name(choose(&flags.kind, guesser.kind())?.as_ref()),
        key: name(key.as_ref()),
        order,
        pending,
        on_sent,
        deliver_at: guesser.deliver_at().map(|column| (column.name.clone(), column.type_name() == "datetime")),
        headers: name(guesser.headers()),
        written_at: name(guesser.written_at()),
    })
}

/// A server seldom knows its zone by name. Then it is one with the same offset today.
async fn server_zone(session: &mut Session) -> Result<Tz> {
    let mut cells = session.row("SELECT @@time_zone, TIMESTAMPDIFF(SECOND, UTC_TIMESTAMP(), NOW())").await?;
    let (name, seconds) = (cells.text().unwrap_or_default(), cells.number().unwrap_or(0));
    let has_the_offset = |zone: &Tz| Utc::now().with_timezone(zone).offset().fix().local_minus_utc() == seconds;
    let fixed_ones = TZ_VARIANTS.into_iter().filter(|zone| zone.name().starts_with("Etc/"));
    let by_offset = || [Tz::UTC].into_iter().chain(fixed_ones).chain(TZ_VARIANTS).find(has_the_offset);
    Ok(name.parse().ok().or_else(by_offset).unwrap_or(Tz::UTC))
}
