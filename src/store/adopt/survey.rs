//! Counts a table's rows, and tries the user's SQL on it. Nothing here changes the table.

use super::{Counts, Mapping, plan};
use crate::{
    config::OnSent,
    problem::problem,
    store::{
        Error, Result,
        checkup::is_denial,
        connection::pool::Session,
        sql::{Cells, identifier},
        table::schema::{Column, Schema},
    },
};

const MOST_STATUSES: usize = 20;
/// The server's code for a text that it had to cut down to compare it with a number.
const TRUNCATED_VALUE: u16 = 1292;
/// Its codes for a value that a column cannot hold.
const UNFIT_VALUE: [u16; 5] = [1048, 1264, 1265, 1366, 1406];

pub(super) async fn commonest_values(
    session: &mut Session,
    table: &str,
    column: &Column,
    condition: &str,
) -> Result<Vec<(String, u64)>> {
    let (table, column, condition) = (identifier(table), column.quoted(), plan::condition(condition));
    let sql = format!(
        "SELECT {column}, COUNT(*) FROM {table} WHERE {condition} GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {MOST_STATUSES}"
    );
    let read = |mut cells: Cells| (cells.text().unwrap_or("NULL".into()), cells.number().unwrap_or(0));
    Ok(session.rows(&sql).await?.into_iter().map(read).collect())
}

const BAD_CONDITION: &str = "--pending does not run";
const WRITE_A_CONDITION: &str = r#"write a condition on the row, such as "published = 0""#;

/// A prepared statement is a single one, so the text can hold no other.
pub(super) async fn check_pending(session: &mut Session, table: &str, id: &Column, pending: &str) -> Result<()> {
    let (table, id, pending) = (identifier(table), id.quoted(), plan::condition(pending));
    let explain = |error: Error| error.explain(BAD_CONDITION, WRITE_A_CONDITION);
    session.prepare(&format!("SELECT 1 FROM {table} WHERE {pending}")).await.map_err(explain)?;
    check_update(session, &format!("UPDATE {table} SET {id} = {id} WHERE {pending}")).await.map_err(explain)
}

/// A user who may only read can still have the files written.
async fn check_update(session: &mut Session, update: &str) -> Result<()> {
    session.prepare(update).await.map(drop).or_else(|error| if is_denial(&error) { Ok(()) } else { Err(error) })
}

pub(super) async fn check_on_sent(session: &mut Session, table: &str, mapping: &Mapping) -> Result<()> {
    let Some(OnSent::Assign(assignments)) = &mapping.on_sent else { return Ok(()) };
    let explain =
        |error: Error| error.explain("--on-sent does not run", r#"write it as "published = 1", delete or none"#);
    let table = identifier(table);
    check_update(session, &format!("UPDATE {table} SET {assignments}\n WHERE FALSE")).await.map_err(explain)?;

    // Only a real write shows a value that its column cannot hold, so it is tried on a copy of one row.
    let copy = format!("CREATE TEMPORARY TABLE relay_trial SELECT * FROM {table} LIMIT 1");
    let update = format!("SET sql_mode = 'STRICT_ALL_TABLES'; UPDATE relay_trial {table} SET {assignments}");
    let trial = session.execute(&format!("{copy}; {update}")).await;
    session.execute("SET sql_mode = 'NO_ENGINE_SUBSTITUTION'").await?;
    match trial {
        Err(error @ Error::Refused { code, .. }) if UNFIT_VALUE.contains(&code) => Err(explain(error)),
        _ => Ok(()),
    }
}

pub(super) async fn count(session: &mut Session, table: &str, mapping: &Mapping, counts: &mut Counts) -> Result<()> {
    let (table, is_unsent) = (identifier(table), plan::condition(&mapping.pending));
    let column = |name: &Option<String>, otherwise: &str| name.as_deref().map_or(otherwise.to_owned(), identifier);
    let sql = format!(
        "SELECT (SELECT COUNT(*) FROM {table}), COUNT(*), SUM({} IS NULL), COUNT(DISTINCT {}), COUNT(DISTINCT {}) \
         FROM {table} WHERE {is_unsent}",
        column(&mapping.payload, "TRUE"),
        column(&mapping.kind, "NULL"),
        column(&mapping.key, "NULL"),
    );
    let mut cells = session.row(&sql).await.map_err(|error| error.explain(BAD_CONDITION, WRITE_A_CONDITION))?;
    [counts.rows, counts.unsent, counts.without_payload, counts.kinds, counts.keys] =
        std::array::from_fn(|_| cells.number().unwrap_or(0));

    // `status = 0` holds for every word.
    let mut warnings = session.rows("SHOW WARNINGS").await?.into_iter();
    let is_truncation = |mut cells: Cells| {
        let (_level, code) = (cells.text(), cells.number());
        code == Some(TRUNCATED_VALUE)
    };
    match warnings.any(is_truncation) {
        true => {
            Err(problem!("{BAD_CONDITION}: it compares a column with a value of another type"; "{WRITE_A_CONDITION}")
                .into())
        }
        false => Ok(()),
    }
}

/// A warning if an earlier run has marked rows as unsent that today's condition leaves out.
pub(super) async fn marked_too_many(session: &mut Session, schema: &Schema, pending: &str) -> Result<Option<String>> {
    if schema.find(plan::STATUS).is_none() {
        return Ok(None);
    }
    let (table, status) = (identifier(&schema.name), plan::STATUS);
    let rows = format!("{status} = 'PENDING' AND {} IS NOT TRUE", plan::condition(pending));
    let count: u64 = session.row(&format!("SELECT COUNT(*) FROM {table} WHERE {rows}")).await?.number().unwrap_or(0);
    Ok((count > 0).then(|| {
        format!(
            "WARNING: the relay will also send {count} that --pending leaves out. They are new, or an earlier run marked them.\n\
             If they must not go, run: UPDATE {table} SET {status} = 'SENT' WHERE {rows};"
        )
    }))
}
