//! Replication between two dedicated servers.

use mysql_async::Row;
use mysql_async::prelude::Queryable;

use super::Mysql;
use crate::eventually;

impl Mysql {
    /// Follows `source` from the present end of its binlog, and stays writable. GTIDs must be off.
    pub async fn replicate_from(&self, source: &Mysql) {
        let has_old_name = source.is_mariadb() || source.version().starts_with("8.0");
        let end = source.first_row(if has_old_name { "SHOW MASTER STATUS" } else { "SHOW BINARY LOG STATUS" }).await;
        let (file, position): (String, u64) = (end.get(0).unwrap(), end.get(1).unwrap());
        let (host, port) = (source.address().ip(), source.address().port());
        let (change, key, running) = match self.is_mariadb() {
            true => ("CHANGE MASTER TO", "MASTER", "Slave_IO_Running"),
            false => ("CHANGE REPLICATION SOURCE TO", "SOURCE", "Replica_IO_Running"),
        };
        self.execute(&format!(
            "{change} {key}_HOST = '{host}', {key}_PORT = {port}, {key}_USER = 'root', \
             {key}_LOG_FILE = '{file}', {key}_LOG_POS = {position}; START REPLICA"
        ))
        .await;
        let is_connected = async || self.first_row("SHOW REPLICA STATUS").await.get(running) == Some("Yes".to_owned());
        eventually("the replica has connected", is_connected).await;
    }

    async fn first_row(&self, sql: &str) -> Row {
        self.conn().await.query_first(sql).await.expect(sql).expect("a row")
    }
}
