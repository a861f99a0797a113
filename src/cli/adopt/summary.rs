//! What `adopt` tells its user.

use super::files::Files;
use crate::{
    cli::output::{shell_word, table},
    config::OnSent,
    store::adopt::{Adoption, Counts, Flags, Mapping, NONE, Order},
    words::rows,
};

pub const STOP_THE_OLD_SENDER: &str = "Stop the table's old sender first. The relay sends every new row, so a row that both of them see goes twice. \
     Only Debezium should run on for now: docs/kafka.md has the steps.";

pub fn findings(adoption: &Adoption, name: &str, flags: &Flags) -> String {
    let Adoption { mapping, counts, .. } = adoption;
    let Counts { unsent, without_payload, kinds, keys, .. } = counts;
    let line = |flag: &str, given: &Option<String>, value: Option<String>, count: String, if_none: &str| {
        let source = if given.is_some() { "given" } else { "guessed" };
        let remark = if value.is_some() { count } else { if_none.to_owned() };
        [flag.to_owned(), value.unwrap_or(NONE.into()), source.to_owned(), remark]
    };
    let on_sent = mapping.on_sent.as_ref().map(OnSent::to_string);
    let deletes = (mapping.on_sent == Some(OnSent::Delete)).then(|| "each row is deleted once it is sent".to_owned());
    let unsent = format!("{unsent} unsent, and {} never to be sent again", counts.rows.saturating_sub(*unsent));
    let lines = [
        line("--pending", &flags.pending, Some(mapping.pending.clone()), unsent, ""),
        line(
            "--on-sent",
            &flags.on_sent,
            on_sent,
            deletes.unwrap_or_default(),
            "your application's columns stay as they are",
        ),
        line(
            "--payload",
            &flags.payload,
            mapping.payload.clone(),
            format!("NULL in {without_payload} of the unsent"),
            "the whole row goes as JSON",
        ),
        line("--kind", &flags.kind, mapping.kind.clone(), format!("{kinds} different among the unsent"), ""),
        line(
            "--key",
            &flags.key,
            mapping.key.clone(),
            format!("{keys} different among the unsent"),
            "rows go in no order",
        ),
    ];

    let mut heading = format!("`{name}` has {}.", rows(counts.rows));
    if let Some((column, values)) = counts.statuses.as_ref().filter(|(_, values)| !values.is_empty()) {
        let values: Vec<_> = values.iter().map(|(value, count)| format!("{value:.40} ({count})")).collect();
        heading += &format!(" Its `{column}` is: {}.", values.join(", "));
    }
    [heading, table(lines)].into_iter().chain(notes(adoption)).collect::<Vec<_>>().join("\n\n")
}

fn notes(adoption: &Adoption) -> Vec<String> {
    let Mapping { key, order, deliver_at, .. } = &adoption.mapping;
    let mut notes = Vec::new();
    match (key, order) {
        (None, _) => {}
        (Some(key), Order::Unordered) => notes.push(format!(
            "Rows go in no order, because the table has no AUTO_INCREMENT column. For order by `{key}`, give --key {}.\n\
             That adds such a column, and writes are blocked while the table is copied.",
            shell_word(key)
        )),
        (Some(key), _) => notes.push(format!(
            "Rows with the same `{key}` go one at a time, in the order of their INSERTs. A row that fails holds up its key.\n\
             That costs a second index, and MySQL about twice the CPU. --key none turns it off."
        )),
    }
    if adoption.blocks_writes() {
        notes.push(format!(
            "The table is copied, with all its {}. Writes are blocked meanwhile.",
            rows(adoption.counts.rows)
        ));
    }
    if *order == Order::ByOwnSequence {
        let backlog = adoption.backlog_order().map_or("id".to_owned(), |name| format!("`{name}`, and then by id"));
        notes.push(format!(
            "The order comes from an invisible AUTO_INCREMENT column, so after the writer's INSERT, LAST_INSERT_ID() is that column's.\n\
             Today's unsent rows are ordered by {backlog}."
        ));
    }
    if let Some((name, false)) = deliver_at {
        notes.push(format!(
            "No row goes before its `{name}`. To turn that off, remove deliver_at from the configuration."
        ));
    } else if let Some((name, true)) = deliver_at {
        notes.push(format!("Rows do not wait for `{name}`, because its time zone is not known. The configuration shows how to turn that on."));
    }
    notes.extend(adoption.warnings.iter().cloned());
    notes
}

pub fn next_steps(adoption: &Adoption, table: &str, files: &Files, is_applied: bool) -> String {
    let (config, sql) = (shell_word(&files.config_path.to_string_lossy()), files.sql_path.display());
    let mut steps = Vec::new();
    if !is_applied {
        let (table, pending) = (shell_word(table), shell_word(&adoption.mapping.pending));
        steps.push(STOP_THE_OLD_SENDER.to_owned());
        steps.push(format!(
            "Check the counts above. Then run {sql} with your migration tool, or:\n     \
             outbox-relay adopt {table} --config {config} --apply --pending {pending}"
        ));
    }
    steps.push(format!("Add a destination to {config}. Its last lines show how."));
    steps.push(format!("outbox-relay doctor --config {config}"));
    steps.push(format!("outbox-relay run --config {config}"));
    let steps: String = (1..).zip(steps).map(|(number, step)| format!("  {number}. {step}\n")).collect();
    let undo: String = adoption.undo().lines().map(|line| format!("\n  {line}")).collect();
    format!("\nNext:\n{steps}\nTo undo it, stop the relay and run:{undo}")
}
