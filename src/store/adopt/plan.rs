//! The statements that adopt a table, and those that undo it.
//!
//! Old rows keep the default that a column was added with. So the status starts as SENT, and then becomes PENDING for
//! new rows. The unsent ones are marked after that, when no writer can add another. The indexes come last: without
//! them the relay does not start, so it never runs on a table that is half done.

use super::{Adoption, Order};
use crate::{
    config::Columns,
    store::{
        sql::identifier,
        table::schema::{Column, Schema},
    },
};

pub(super) const STATUS: &str = "relay_status";
pub(super) const SEQUENCE: &str = "relay_sequence";
pub(super) const MARKING: &str = "Mark the unsent rows";
const DUE_INDEX: &str = "relay_due";
const ORDERING_INDEX: &str = "relay_ordering";
/// For an INSERT with no column list, MySQL leaves an invisible column's CURRENT_TIMESTAMP out. NOT NULL would make
/// that a zero date, which fails the application's next ALTER.
const TIME: &str = "TIMESTAMP(6) NULL DEFAULT CURRENT_TIMESTAMP(6)";
const COLUMNS: [(&str, &str); 7] = [
    (STATUS, "ENUM('PENDING', 'SENT', 'FAILED', 'EXPIRED') NOT NULL DEFAULT 'SENT'"),
    ("relay_retry_count", "INT NOT NULL DEFAULT 0"),
    ("relay_next_retry_at", TIME),
    ("relay_last_error", "TEXT CHARACTER SET utf8mb4 NULL"),
    ("relay_created_at", TIME),
    ("relay_updated_at", TIME),
    ("relay_key_leased", "BOOLEAN NOT NULL DEFAULT FALSE"),
];

pub(super) struct Step {
    pub purpose: &'static str,
    /// One statement.
    pub sql: String,
    /// Whether it is an UPDATE, to which more conditions can be added.
    pub is_backfill: bool,
}

pub(super) fn own_columns(schema: &Schema) -> impl Iterator<Item = &Column> {
    COLUMNS.iter().map(|(name, _)| *name).chain([SEQUENCE]).filter_map(|name| schema.find(name))
}

/// The line break ends a comment in the user's text.
pub(super) fn condition(text: &str) -> String {
    format!("({text}{})", if text.contains("--") || text.contains('#') { "\n" } else { "" })
}

impl Adoption {
    /// For `[outbox.columns]`.
    pub fn columns(&self) -> Columns {
        let [status, retry_count, next_retry_at, last_error, created_at, updated_at, key_leased] =
            COLUMNS.map(|(name, _)| name.to_owned());
        let is_ordered = self.mapping.order != Order::Unordered;
        Columns {
            id: self.mapping.id.clone(),
            status,
            retry_count,
            next_retry_at,
            last_error,
            created_at,
            updated_at,
            deliver_at: self.mapping.deliver_at.clone().filter(|(_, is_datetime)| !is_datetime).map(|(name, _)| name),
            ordering_key: self.mapping.key.clone().filter(|_| is_ordered),
            key_leased: is_ordered.then_some(key_leased),
            sequence: match &self.mapping.order {
                Order::Unordered | Order::ById => None,
                Order::ByColumn(name) => Some(name.clone()),
                Order::ByOwnSequence => Some(SEQUENCE.into()),
            },
            ..Columns::default()
        }
    }

    /// Whether an earlier run has marked the unsent rows.
    pub fn was_finished(&self) -> bool {
        self.schema.indexes.iter().any(|index| index.name == DUE_INDEX)
    }

    /// Whether a step that is still to come copies the table, and so makes its writers wait.
    pub fn blocks_writes(&self) -> bool {
        (self.mapping.order == Order::ByOwnSequence && self.schema.find(SEQUENCE).is_none())
            || (self.has_special_index() && self.schema.find(STATUS).is_none())
    }

    fn has_special_index(&self) -> bool {
        self.schema.indexes.iter().any(|index| !index.is_btree)
    }

    /// The whole migration, for any copy of the table that has not been adopted.
    pub fn migration(&self) -> String {
        let mut sql = "-- A change waits for the table's open transactions, and meanwhile its writers wait too. This keeps that short.\n\
                       SET @relay_lock_wait = @@lock_wait_timeout, lock_wait_timeout = 3;\n\
                       -- A strict mode refuses to change a table that has a zero date.\n\
                       SET @relay_sql_mode = @@sql_mode, sql_mode = 'NO_ENGINE_SUBSTITUTION';\n"
            .to_owned();
        for Step { purpose, sql: statement, is_backfill } in self.steps(None, true) {
            sql += &match is_backfill {
                // Under REPEATABLE READ it would lock every row, and the gap in which new ones go.
                true => format!("\n-- {purpose}.\nSET TRANSACTION ISOLATION LEVEL READ COMMITTED;\n{statement};\n"),
                false => format!("\n-- {purpose}.\n{statement};\n"),
            };
        }
        sql + "\nSET lock_wait_timeout = @relay_lock_wait, sql_mode = @relay_sql_mode;\n"
    }

    /// One statement a line.
    pub fn undo(&self) -> String {
        let table = identifier(&self.schema.name);
        let has_ordering = self.mapping.order != Order::Unordered
            || self.schema.indexes.iter().any(|index| index.name == ORDERING_INDEX);
        let has_sequence = self.mapping.order == Order::ByOwnSequence || self.schema.find(SEQUENCE).is_some();
        let indexes = [DUE_INDEX].into_iter().chain(has_ordering.then_some(ORDERING_INDEX));
        let columns = COLUMNS.iter().map(|(name, _)| *name).chain(has_sequence.then_some(SEQUENCE));
        format!(
            "ALTER TABLE {table} {};\nALTER TABLE {table} {};",
            indexes.map(|name| format!("DROP INDEX {name}")).collect::<Vec<_>>().join(", "),
            columns.map(|name| format!("DROP COLUMN {name}")).collect::<Vec<_>>().join(", "),
        )
    }

    /// The steps that `current` still needs, or all of them.
    pub(super) fn steps(&self, current: Option<&Schema>, marks_unsent: bool) -> Vec<Step> {
        let column = |name| current.and_then(|schema| schema.find(name));
        // LOCK = NONE makes the server refuse a change rather than block writes.
        let alter = |purpose, mut changes: Vec<String>, may_block: bool| {
            (!changes.is_empty()).then(|| {
                changes.extend((!may_block).then(|| "LOCK = NONE".to_owned()));
                let sql = format!("ALTER TABLE {}\n  {}", identifier(&self.schema.name), changes.join(",\n  "));
                Step { purpose, sql, is_backfill: false }
            })
        };

        let missing = COLUMNS.iter().filter(|(name, _)| column(name).is_none());
        let columns = missing.map(|(name, definition)| format!("ADD COLUMN {name} {definition} INVISIBLE")).collect();

        // In one statement, so that each row has a true place in the sequence or else gets one from the backfill.
        let mut switch = Vec::new();
        if column(STATUS).is_none_or(|status| status.default.as_deref() != Some("PENDING")) {
            switch.push(format!("ALTER COLUMN {STATUS} SET DEFAULT 'PENDING'"));
        }
        let adds_sequence = self.mapping.order == Order::ByOwnSequence && column(SEQUENCE).is_none();
        if adds_sequence {
            switch.push(format!("ADD COLUMN {SEQUENCE} BIGINT NOT NULL AUTO_INCREMENT INVISIBLE"));
            switch.push(format!("ADD INDEX {SEQUENCE} ({SEQUENCE})"));
        }
        // So it can run again at any time.
        let never_written = format!(
            "{STATUS} = 'SENT' AND relay_updated_at <=> relay_created_at AND {}",
            condition(&self.mapping.pending)
        );
        // An earlier run let new rows in before there was a sequence.
        let has_unnumbered_rows = current.is_some()
            && self.backlog_order().is_some()
            && self.schema.find(STATUS).is_some()
            && !self.index_changes(Some(&self.schema)).is_empty();
        let steps = [
            alter("Add the relay's columns. Every row that is there counts as sent", columns, self.has_special_index()),
            alter("From here on, every new row is to be sent", switch, adds_sequence),
            marks_unsent.then(|| self.backfill(MARKING, &never_written)),
            has_unnumbered_rows
                .then(|| self.backfill("Put the unsent rows in order", &format!("{STATUS} = 'PENDING'"))),
            alter("Add the relay's indexes", self.index_changes(current), false),
        ];
        steps.into_iter().flatten().collect()
    }

    /// Makes these rows PENDING, each with its place in the backlog.
    fn backfill(&self, purpose: &'static str, rows: &str) -> Step {
        let mut assignments = format!("{STATUS} = 'PENDING'");
        if let Some(place) = self.place_in_backlog() {
            assignments += &format!(", {SEQUENCE} = IFNULL({place}, {SEQUENCE})");
        }
        let stamped = self.schema.columns.iter().filter(|column| column.changes_on_update());
        assignments.extend(stamped.map(|column| format!(", {0} = {0}", column.quoted())));
        let sql = format!("UPDATE {} SET {assignments}\nWHERE {rows}", identifier(&self.schema.name));
        Step { purpose, sql, is_backfill: true }
    }

    /// The column that orders today's unsent rows. A new sequence numbers them by their ids, which for UUIDs is no order.
    pub fn backlog_order(&self) -> Option<&str> {
        let has_random_ids = self.schema.find(&self.mapping.id)?.integer_bits().is_none();
        self.mapping.written_at.as_deref().filter(|_| self.mapping.order == Order::ByOwnSequence && has_random_ids)
    }

    /// A number below 0, and so before every new row's.
    fn place_in_backlog(&self) -> Option<String> {
        let written_at = self.schema.find(self.backlog_order()?)?;
        Some(match written_at.is_time() {
            true => format!("TIMESTAMPDIFF(MICROSECOND, '9999-01-01', {})", written_at.quoted()),
            false => format!("CAST({} AS SIGNED) - {}", written_at.quoted(), i64::MAX),
        })
    }

    fn index_changes(&self, current: Option<&Schema>) -> Vec<String> {
        let Columns { status, next_retry_at, ordering_key, key_leased, sequence, .. } = self.columns();
        let due = (DUE_INDEX, vec![status.clone(), next_retry_at]);
        let ordering = ordering_key
            .map(|key| (ORDERING_INDEX, [status, key].into_iter().chain(key_leased).chain(sequence).collect()));
        let mut changes = Vec::new();
        for (name, columns) in [due].into_iter().chain(ordering) {
            let existing = current.and_then(|schema| schema.indexes.iter().find(|index| index.name == name));
            if existing.is_none_or(|index| !index.parts.iter().flatten().eq(&columns)) {
                changes.extend(existing.map(|_| format!("DROP INDEX {name}")));
                let columns: Vec<_> = columns.iter().map(|name| identifier(name)).collect();
                changes.push(format!("ADD INDEX {name} ({})", columns.join(", ")));
            }
        }
        changes
    }
}
