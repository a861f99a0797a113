//! The columns and indexes that an outbox table must have. All that it lacks is named at once.

use crate::{
    config::Columns,
    problem::{Problem, problem},
    store::{
        Error, Result,
        sql::identifier,
        table::{keyset::SortedIndex, schema::Schema},
    },
};

pub(in crate::store) fn check(schema: &Schema, names: &Columns) -> Result<()> {
    let problems = [
        engine_problem(schema),
        missing_columns(schema, names),
        due_index(schema, names).err(),
        names.ordering_key.as_ref().and_then(|key| ordering_index(schema, key, names).err()),
    ];
    let problems: Vec<_> = problems.into_iter().flatten().collect();
    if problems.is_empty() { Ok(()) } else { Err(Error::Misconfigured(problems)) }
}

pub(in crate::store) fn engine_problem(schema: &Schema) -> Option<Problem> {
    let name = identifier(&schema.name);
    match schema.engine.to_lowercase().as_str() {
        "innodb" => None,
        "" => Some(problem!("{name} is a view, so its rows cannot be locked"; "name the table under it")),
        _ => Some(
            problem!("{name} is not an InnoDB table, so its rows cannot be locked"; "run: ALTER TABLE {name} ENGINE = InnoDB"),
        ),
    }
}

fn missing_columns(schema: &Schema, names: &Columns) -> Option<Problem> {
    let missing = names.by_key().filter(|(_, name)| schema.find(name).is_none());
    let missing: Vec<_> = missing.map(|(key, name)| format!("`{name}` (outbox.columns.{key})")).collect();
    (!missing.is_empty()).then(|| {
        problem!("table `{}` has no column {}", schema.name, missing.join(", ");
            "`outbox-relay adopt {}` adds what a table lacks, or set those keys to your own columns: {}", schema.name, schema.column_names())
    })
}

pub(in crate::store) fn due_index(schema: &Schema, names: &Columns) -> std::result::Result<SortedIndex, Problem> {
    let columns = [Some(&names.status), names.destination.as_ref(), Some(&names.next_retry_at)];
    index(schema, &columns, &names.id, "a poll would lock every row")
}

pub(in crate::store) fn ordering_index(
    schema: &Schema,
    key: &str,
    names: &Columns,
) -> std::result::Result<SortedIndex, Problem> {
    let key = key.to_owned();
    let columns = [Some(&names.status), Some(&key), names.key_leased.as_ref(), names.sequence.as_ref()];
    let harm = "finding a key's first row would read every row";
    // A generated key that is NULL once the row has ended needs no status in its index.
    let is_generated = schema.find(&key).is_some_and(|key| key.is_generated());
    let without_status = index(schema, &columns[1..], &names.id, harm).ok().filter(|_| is_generated);
    without_status.map_or_else(|| index(schema, &columns, &names.id, harm), Ok)
}

fn index(
    schema: &Schema,
    columns: &[Option<&String>],
    id: &str,
    harm: &str,
) -> std::result::Result<SortedIndex, Problem> {
    let columns: Vec<_> = columns.iter().flatten().map(|name| name.as_str()).collect();
    schema.index_on(&columns, id).ok_or_else(|| {
        let list = columns.iter().map(|name| identifier(name)).collect::<Vec<_>>().join(", ");
        let table = identifier(&schema.name);
        problem!("{table} has no usable index that starts with ({list}), so {harm}"; "run: ALTER TABLE {table} ADD INDEX ({list})")
    })
}
