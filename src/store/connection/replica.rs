//! Tells whether the server gets the outbox table from another one. Such a replica may well be writable, but a relay
//! there sends the primary's rows again, and writes transactions that the primary never had.

use mysql_async::Row;

use crate::store::{Result, connection::pool::Session};

#[derive(Debug, PartialEq)]
pub enum Role {
    Primary,
    Replica {
        primary: String,
    },
    /// The server does not let the user look.
    Unknown,
}

impl Session {
    pub(in crate::store) async fn role(&mut self, database: &str, table: &str) -> Result<Role> {
        let (show_channels, show_replicas) = if self.is_mariadb() {
            ("SHOW ALL SLAVES STATUS", "SHOW SLAVE HOSTS")
        } else if self.is_mysql_since((8, 0, 22)) {
            ("SHOW REPLICA STATUS", "SHOW REPLICAS")
        } else {
            ("SHOW SLAVE STATUS", "SHOW SLAVE HOSTS")
        };
        let Some(channels) = self.show(show_channels).await? else { return Ok(Role::Unknown) };
        let mut channels: Vec<_> = channels.into_iter().map(Channel).collect();
        channels.retain(|channel| channel.is_running() && channel.carries(database, table));
        if !channels.is_empty() {
            // A source that also replicates from this server is the other half of a pair.
            let replicas = self.show(show_replicas).await?.unwrap_or_default();
            let replica_ids: Vec<String> = replicas.iter().filter_map(|row| row.get_opt(0)?.ok()).collect();
            channels.retain(|channel| !replica_ids.contains(&channel.get("Source_Server_Id")));
        }
        Ok(channels.first().map_or(Role::Primary, |channel| Role::Replica {
            primary: format!("{}:{}", channel.get("Source_Host"), channel.get("Source_Port")),
        }))
    }
}

/// A row of SHOW REPLICA STATUS.
struct Channel(Row);

impl Channel {
    /// By a column's present name, or by the one that it has on MariaDB and had on MySQL.
    fn get(&self, column: &str) -> String {
        let old_name = column.replace("Source_", "Master_").replace("Replica_", "Slave_");
        [column, &old_name].into_iter().find_map(|name| self.0.get_opt(name)?.ok()).unwrap_or_default()
    }

    /// A server that was promoted in haste may still be trying to reach its dead source. That does not count.
    fn is_running(&self) -> bool {
        self.get("Replica_IO_Running") == "Yes" && self.get("Replica_SQL_Running") == "Yes"
    }

    fn carries(&self, database: &str, table: &str) -> bool {
        passes_filters(|filter| self.get(&format!("Replicate_{filter}")), database, table)
    }
}

/// The server's own order of rules. `filter` gives a filter's comma-separated list.
fn passes_filters(filter: impl Fn(&str) -> String, database: &str, table: &str) -> bool {
    let table = format!("{database}.{table}");
    let is_set = |name| !filter(name).is_empty();
    let lists = |name, wanted: &str| filter(name).split(',').any(|entry| entry.eq_ignore_ascii_case(wanted));
    let matches = |name| filter(name).split(',').any(|pattern| is_like(table.as_bytes(), pattern.as_bytes()));

    let database_passes = if is_set("Do_DB") { lists("Do_DB", database) } else { !lists("Ignore_DB", database) };
    let table_rules = [
        (lists("Do_Table", &table), true),
        (lists("Ignore_Table", &table), false),
        (matches("Wild_Do_Table"), true),
        (matches("Wild_Ignore_Table"), false),
    ];
    let by_rule = table_rules.into_iter().find_map(|(applies, passes)| applies.then_some(passes));
    database_passes && by_rule.unwrap_or(!is_set("Do_Table") && !is_set("Wild_Do_Table"))
}

/// SQL's LIKE.
fn is_like(text: &[u8], pattern: &[u8]) -> bool {
    match pattern {
        [] => text.is_empty(),
        [b'%', rest @ ..] => (0..=text.len()).any(|skipped| is_like(&text[skipped..], rest)),
        [b'_', rest @ ..] => !text.is_empty() && is_like(&text[1..], rest),
        [b'\\', wanted, rest @ ..] | [wanted, rest @ ..] => {
            text.first().is_some_and(|first| first.eq_ignore_ascii_case(wanted)) && is_like(&text[1..], rest)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_decide_whether_a_channel_carries_the_table() {
        let cases: [(&[(&str, &str)], bool); 11] = [
            (&[], true),
            (&[("Do_DB", "crm,my_shop")], true),
            (&[("Do_DB", "crm")], false),
            (&[("Ignore_DB", "my_shop")], false),
            (&[("Do_Table", "my_shop.orders")], false),
            (&[("Ignore_Table", "my_shop.outbox")], false),
            (&[("Ignore_Table", "my_shop.orders")], true),
            (&[("Wild_Do_Table", r"crm.%,my\_shop.%")], true),
            (&[("Wild_Do_Table", "crm.%")], false),
            (&[("Wild_Ignore_Table", "%.out_ox")], false),
            (&[("Do_Table", "my_shop.outbox"), ("Wild_Ignore_Table", "%.%")], true),
        ];
        for (filters, passes) in cases {
            let filter = |name: &str| filters.iter().filter(|it| it.0 == name).map(|it| it.1).collect();
            assert_eq!(passes_filters(filter, "my_shop", "outbox"), passes, "{filters:?}");
        }
    }
}
