//! Deletes ended rows without ever making the application the victim of a deadlock.
//!
//! A statement that goes along an index locks a row's entry there and then the row; a DELETE by id goes the other
//! way. So a purge first takes every lock that its DELETE will need, and passes over the rows where it cannot.
//! It share-locks their foreign keys' parents too, so that no cascade is under way.

use std::time::Duration;

use crate::{
    row::{RowId, Status},
    store::{
        Filter, Result, RowScan, Store,
        connection::pool::Session,
        sql::{id_list, identifier, literal},
        table::{
            Table,
            schema::{Index, Schema},
        },
    },
};

/// What a purge locks before it deletes a row.
pub struct PurgeLocks {
    parents: Vec<Parent>,
    indexes: Vec<Index>,
}

/// The condition that an outbox row's entry in `index` could be locked. `None` if no lookup can find that entry.
fn entry_is_locked(index: &Index, outbox: &Table) -> Option<String> {
    let Table { name, id, .. } = outbox;
    let columns: Vec<_> = index.parts.iter().map(|part| part.as_deref().map(identifier)).collect::<Option<_>>()?;
    let same: String = columns.iter().map(|column| format!("entry.{column} <=> {name}.{column} AND ")).collect();
    let lock = format!(
        "(SELECT 1 FROM {name} entry FORCE INDEX ({}) WHERE {same}entry.{id} = {name}.{id} \
         LIMIT 1 FOR UPDATE SKIP LOCKED) IS NOT NULL",
        identifier(&index.name)
    );
    // A lookup in a unique index cannot use the id, so it would read all the entries that have a NULL.
    let nulls = columns.iter().filter(|_| index.is_unique).map(|column| format!("{name}.{column} IS NULL OR "));
    Some(format!("({}{lock})", nulls.collect::<String>()))
}

/// A table that one of the outbox's foreign keys refers to. Names are quoted.
pub(in crate::store) struct Parent {
    pub(in crate::store) table: String,
    /// The outbox's column, and the parent's.
    pub(in crate::store) columns: Vec<(String, String)>,
}

impl Parent {
    /// The condition that an outbox row has no such parent, or that the parent could be locked.
    pub(in crate::store) fn is_locked(&self, outbox: &Table, session: &Session) -> String {
        let pairs = self.columns.iter().map(|(own, theirs)| format!("parent.{theirs} = {}.{own}", outbox.name));
        let read =
            format!("SELECT 1 FROM {} parent WHERE {} LIMIT 1", self.table, pairs.collect::<Vec<_>>().join(" AND "));
        let share = if session.is_mysql_since((8, 0, 0)) { "FOR SHARE" } else { "LOCK IN SHARE MODE" };
        format!("(({read} {share} SKIP LOCKED) IS NOT NULL OR ({read}) IS NULL)")
    }
}

impl Store {
    pub async fn purge_locks(&self) -> Result<PurgeLocks> {
        let mut indexes = Schema::read(&mut self.pool.session().await?, &self.outbox.table).await?.indexes;
        indexes.retain(|index| index.name != "PRIMARY");
        Ok(PurgeLocks { parents: self.parents().await?, indexes })
    }

    pub(in crate::store) async fn parents(&self) -> Result<Vec<Parent>> {
        let sql = format!(
            "SELECT ordinal_position, referenced_table_schema, referenced_table_name, column_name, referenced_column_name \
             FROM information_schema.key_column_usage \
             WHERE table_schema = DATABASE() AND table_name = {} AND referenced_table_name IS NOT NULL \
             ORDER BY constraint_name, ordinal_position",
            literal(&self.outbox.table)
        );
        let mut parents: Vec<Parent> = Vec::new();
        for mut cells in self.pool.session().await?.rows(&sql).await? {
            let starts_a_key = cells.number() == Some(1);
            let [schema, table, own, theirs] = std::array::from_fn(|_| identifier(&cells.text().unwrap_or_default()));
            match parents.last_mut().filter(|_| !starts_a_key) {
                Some(parent) => parent.columns.push((own, theirs)),
                None => parents.push(Parent { table: format!("{schema}.{table}"), columns: vec![(own, theirs)] }),
            }
        }
        Ok(parents)
    }

    /// The rows of an ended status that are older than `kept_for`.
    pub fn past_retention(&self, status: Status, kept_for: Duration) -> RowScan {
        let (table, before) = (self.table(), self.now() - kept_for);
        let (old, updated_at) = (Filter { before: Some(before), ..Filter::default() }, &table.updated_at);
        // A row is kept from its end, which may come long after its creation, so that there is time to look at it.
        let has_ended = format!("({updated_at} IS NULL OR {updated_at} < {})", updated_at.literal(before));
        let condition = format!("{} AND {has_ended}", table.matches(status, &old));
        RowScan::new(status, condition, table.purge_index.clone())
    }

    /// Exactly, however long that takes.
    pub async fn count_all(&self, scan: &RowScan) -> Result<u64> {
        let sql = format!("SELECT COUNT(*) FROM {}", scan.rows(&self.table()));
        Ok(self.pool.session().await?.with_long_timeout().row(&sql).await?.number().unwrap_or(0))
    }

    /// Deletes, in one transaction, those of a scan's rows that still belong to it and that nobody holds.
    pub async fn delete(&self, scan: &RowScan, ids: &[RowId], purge_locks: &PurgeLocks) -> Result<usize> {
        let table = self.table();
        let Table { name, id, .. } = &*table;
        let mut session = self.pool.transaction().await?;
        let mut locks = vec!["TRUE".to_owned()];
        locks.extend(purge_locks.parents.iter().map(|parent| parent.is_locked(&table, &session)));
        locks.extend(purge_locks.indexes.iter().filter_map(|index| entry_is_locked(index, &table)));
        let lock =
            format!("SELECT {id} FROM {} WHERE {id} IN ({}) AND {}", table.by_id(), id_list(ids), locks.join(" AND "));
        let guarded = session.rows(&lock).await.map_err(|error| {
            error.explain("cannot lock the rows or their parents", "`outbox-relay doctor` prints the GRANT")
        })?;
        let guarded = guarded.into_iter().map(|mut cells| table.read_id(&mut cells)).collect::<Result<Vec<_>>>()?;

        let sql = table.delete(&format!("{id} IN ({}) AND {}", id_list(&guarded), scan.condition), ids.len());
        let count = session
            .execute(&sql)
            .await
            .map_err(|error| error.explain("cannot delete rows", format!("the relay's user needs DELETE on {name}")))?;
        session.commit("").await?;
        Ok(count as usize)
    }
}
