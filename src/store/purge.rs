//! Deletes ended rows without ever making a cascade from their parents the victim of a deadlock.
//!
//! A cascade locks a row's entry in the foreign key's index and then the row; a DELETE goes the other way. While
//! the parent is share-locked, no cascade can be between the two.

use std::time::Duration;

use super::{
    Filter, Result, Store, Walk,
    pool::Session,
    sql::{id_list, identifier, literal},
    table::Table,
};
use crate::row::{RowId, Status};

/// A table that one of the outbox's foreign keys refers to. Names are quoted.
pub struct Parent {
    pub(super) table: String,
    /// The outbox's column, and the parent's.
    pub(super) columns: Vec<(String, String)>,
}

impl Parent {
    /// The condition that an outbox row has no such parent, or that the parent could be locked.
    pub(super) fn is_locked(&self, outbox: &Table, session: &Session) -> String {
        let pairs = self.columns.iter().map(|(own, theirs)| format!("parent.{theirs} = {}.{own}", outbox.name));
        let read =
            format!("SELECT 1 FROM {} parent WHERE {} LIMIT 1", self.table, pairs.collect::<Vec<_>>().join(" AND "));
        let share = if session.is_mysql_since((8, 0, 0)) { "FOR SHARE" } else { "LOCK IN SHARE MODE" };
        format!("(({read} {share} SKIP LOCKED) IS NOT NULL OR ({read}) IS NULL)")
    }
}

impl Store {
    pub async fn parents(&self) -> Result<Vec<Parent>> {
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
    pub fn past_retention(&self, status: Status, kept_for: Duration) -> Walk {
        let (table, before) = (self.table(), self.now() - kept_for);
        let mut condition = table.matches(status, &Filter { before: Some(before), ..Filter::default() });
        // On such a table a replay moves neither `created_at` nor a `deliver_at`.
        if table.expires_at.is_some() && table.deliver_at.is_none() {
            let updated_at = &table.updated_at;
            condition += &format!(" AND ({updated_at} IS NULL OR {updated_at} < {})", updated_at.literal(before));
        }
        Walk::new(status, condition, table.purge_index.clone())
    }

    /// Exactly, however long that takes.
    pub async fn count_all(&self, walk: &Walk) -> Result<u64> {
        let sql = format!("SELECT COUNT(*) FROM {}", walk.rows(&self.table()));
        Ok(self.pool.session().await?.patient().row(&sql).await?.number().unwrap_or(0))
    }

    /// Deletes, in one transaction, those of a walk's rows that still belong to it and that nobody holds.
    pub async fn delete(&self, walk: &Walk, ids: &[RowId], parents: &[Parent]) -> Result<usize> {
        let table = self.table();
        let Table { name, id, .. } = &*table;
        let select = |ids: &[RowId], condition: &str| {
            format!("SELECT {id} FROM {} WHERE {id} IN ({}) AND {condition}", table.by_id(), id_list(ids))
        };
        let mut session = self.pool.transaction().await?;
        let mut lock_parents = vec!["TRUE".to_owned()];
        lock_parents.extend(parents.iter().map(|parent| parent.is_locked(&table, &session)));
        let guarded = session.rows(&select(ids, &lock_parents.join(" AND "))).await.map_err(|error| {
            error.explain(|error| {
                format!("cannot lock the rows' parents: {error}; `outbox-relay doctor` prints the GRANT")
            })
        })?;
        let guarded = guarded.into_iter().map(|mut cells| table.read_id(&mut cells)).collect::<Result<Vec<_>>>()?;

        // A plain DELETE may scan a small table, index hint or not, and then waits for other rows' locks.
        let sql = format!(
            "DELETE doomed FROM ({} LIMIT {} FOR UPDATE SKIP LOCKED) unlocked \
             STRAIGHT_JOIN {name} doomed FORCE INDEX (PRIMARY) ON doomed.{id} = unlocked.{id}",
            select(&guarded, &walk.condition),
            ids.len()
        );
        let count = session.execute(&sql).await.map_err(|error| {
            error.explain(|error| format!("cannot delete rows: {error}; the relay's user needs DELETE on {name}"))
        })?;
        session.commit("").await?;
        Ok(count as usize)
    }
}
