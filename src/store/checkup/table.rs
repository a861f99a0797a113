//! Samples of the outbox table.

use crate::{
    row::{Row, Status, Time},
    store::{Filter, IdType, Result, Store, sql::literal},
};

impl Store {
    /// Newest first, as far as the table's indexes can tell without a scan.
    pub async fn recent_rows(&self, limit: usize) -> Result<Vec<Row>> {
        let table = self.table();
        if table.purge_index.is_some() && !matches!(table.id_type, IdType::Integer { .. }) {
            return Ok(self.newest(&Status::ALL, &Filter::default(), limit).await?.rows);
        }
        self.read_rows(&format!("{} ORDER BY {} DESC LIMIT {limit}", table.by_id(), table.id)).await
    }

    /// The first along the due index, where rows that are stuck gather.
    pub async fn waiting_rows(&self, limit: usize) -> Result<Vec<Row>> {
        let table = self.table();
        self.read_rows(&format!("{} WHERE {} LIMIT {limit}", table.by_due_time(), table.is(Status::Pending))).await
    }

    /// When the table was last written, by the server's own clock. A restart makes it forget.
    pub async fn last_write(&self) -> Result<Option<Time>> {
        let mut session = self.pool.session().await?;
        // MySQL otherwise answers from a cache that is up to a day old.
        let uncached = if session.is_mysql_since((8, 0, 3)) { "SET information_schema_stats_expiry = 0;" } else { "" };
        let sql = format!(
            "{uncached} SELECT update_time FROM information_schema.tables \
             WHERE table_schema = DATABASE() AND table_name = {}",
            literal(&self.outbox.table)
        );
        Ok(session.rows(&sql).await?.pop().and_then(|mut cells| cells.wall()).map(|wall| wall.and_utc()))
    }

    /// The statement that adds an index for the purge, if the table has none.
    pub fn missing_purge_index(&self) -> Option<String> {
        let table = self.table();
        let add = || format!("ALTER TABLE {} ADD INDEX ({}, {});", table.name, table.status, table.created_at);
        table.purge_index.is_none().then(add)
    }
}
