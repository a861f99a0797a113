//! Reads ids out of the binlog's row events.

use std::{
    collections::HashSet,
    panic::{AssertUnwindSafe, catch_unwind},
};

use mysql_async::{
    Value,
    binlog::{
        events::{RowsEventData, TableMapEvent},
        row::BinlogRow,
        value::BinlogValue,
    },
};

use crate::store::IdType;

/// The way out for a writer that deletes each row in the transaction that inserts it.
pub const KEEP_THE_ROWS: &str = "make the writer keep its rows (in Debezium's Quarkus extension: \
                                 quarkus.debezium-outbox.remove-after-insert=false), and set outbox.on_sent = \"delete\"";
const MOST_REMEMBERED: usize = 1000;

/// Where a row event has the id.
#[derive(Debug, Clone, Copy)]
pub struct IdLayout {
    pub id_type: IdType,
    pub position: usize,
    pub column_count: usize,
}

impl IdLayout {
    /// The id of each row that the event inserts or deletes, as it was logged. `None` if one cannot be read.
    pub fn values(self, rows: &RowsEventData<'_>, table: &TableMapEvent<'_>) -> Option<Vec<Value>> {
        // With more columns the id is still in place: MariaDB logs hidden ones at the end.
        let present = rows.columns_after_image().or(rows.columns_before_image());
        let present = present.filter(|_| table.columns_count() >= self.column_count as u64)?;
        // A minimal row image leaves columns out and shifts the rest.
        let position = present.get(self.position)?.then(|| present[..self.position].count_ones())?;
        let id_of = |(before, after): (Option<BinlogRow>, Option<BinlogRow>)| match after.or(before)?.take(position)? {
            BinlogValue::Value(value) => Some(value),
            _ => None,
        };
        // The decoder can panic on a column type that it does not know.
        catch_unwind(AssertUnwindSafe(|| rows.rows(table).map(|images| id_of(images.ok()?)).collect())).ok()?
    }
}

/// The first rows that a transaction has inserted. One that it deletes again is never there to be sent.
#[derive(Default)]
pub struct InsertedIds(Vec<Value>);

impl InsertedIds {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, ids: Vec<Value>) {
        self.0.extend(ids.into_iter().take(MOST_REMEMBERED - self.0.len()));
    }

    /// Returns how many of the `deleted` rows were among them.
    pub fn remove(&mut self, deleted: &[Value]) -> usize {
        let (deleted, before): (HashSet<_>, _) = (deleted.iter().map(|id| id.as_sql(false)).collect(), self.0.len());
        self.0.retain(|id| !deleted.contains(&id.as_sql(false)));
        before - self.0.len()
    }
}
