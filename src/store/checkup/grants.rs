//! Finds missing privileges by having the server prepare statements, which also counts those that come from roles.

use std::sync::Arc;

use crate::{
    config::Outbox,
    store::{
        Error, Pool, Result, Store,
        sql::{identifier, literal},
    },
};

/// The relay's user in its database. Both names are quoted.
pub struct Account {
    pub name: String,
    database: String,
}

impl Account {
    pub(super) fn new(user_at_host: &str, database: &str) -> Self {
        let (user, host) = user_at_host.rsplit_once('@').unwrap_or((user_at_host, "%"));
        Self { name: format!("{}@{}", literal(user), literal(host)), database: identifier(database) }
    }

    pub fn grant(&self, privileges: &str, table: &str) -> String {
        self.grant_on(privileges, &format!("{}.{}", self.database, identifier(table)))
    }

    pub fn grant_replication(&self) -> String {
        self.grant_on("REPLICATION SLAVE, REPLICATION CLIENT", "*.*")
    }

    pub fn grant_on(&self, privileges: &str, object: &str) -> String {
        format!("GRANT {privileges} ON {object} TO {};", self.name)
    }

    /// The GRANT that answers the server's refusal of `statement`, if `error` is one.
    pub fn grant_for(&self, error: &Error, statement: &str) -> Option<String> {
        let (before, after) = error.refusal()?.1.split_once(" command denied to user ")?;
        let privilege = match before {
            "SELECT with locking clause" | "UPDATE" => "UPDATE",
            "SELECT" | "ANY" => "SELECT",
            _ => return None,
        };
        let quoted_after = |word: &str| after.split_once(word)?.1.split(['\'', '`']).nth(1);
        let column =
            quoted_after(" column ").or_else(|| only_assigned_column(statement).filter(|_| privilege == "UPDATE"));
        let privileges = column.map_or(privilege.to_owned(), |column| format!("{privilege} ({})", identifier(column)));
        // MariaDB names the database too.
        let object = after.split_once(" table ")?.1;
        Some(match object.starts_with('`') {
            true => self.grant_on(&privileges, object),
            false => self.grant(&privileges, quoted_after(" table ")?),
        })
    }
}

/// Keeps the GRANT narrow where an UPDATE plainly sets one column.
fn only_assigned_column(statement: &str) -> Option<&str> {
    let mut words = statement.split_whitespace().skip_while(|word| !word.eq_ignore_ascii_case("SET")).skip(1);
    let column = words.next()?.split('=').next()?.rsplit('.').next()?.trim_matches('`');
    words.all(|word| !word.contains(',')).then_some(column)
}

/// Whether a privilege is missing: on the database, a table, a column or the server.
pub fn is_denial(error: &Error) -> bool {
    matches!(error.refusal(), Some((1044 | 1045 | 1142 | 1143 | 1227, _)))
}

impl Pool {
    /// Which of SELECT, UPDATE and DELETE the user lacks on the outbox.
    pub async fn missing_privileges(self: &Arc<Self>, outbox: &Outbox) -> Result<Vec<&'static str>> {
        let (table, names) = (identifier(&outbox.table), outbox.columns());
        // A replay also writes the columns that the TTL runs by.
        let ttl_columns = match names.expires_at {
            Some(expires_at) => [Some(expires_at), names.deliver_at],
            None => [Some(names.created_at), None],
        };
        let written = [names.status, names.retry_count, names.next_retry_at, names.last_error, names.updated_at];
        let written = written.into_iter().chain(ttl_columns.into_iter().flatten());
        let assignments = written.map(|name| format!("{} = NULL", identifier(&name))).collect::<Vec<_>>().join(", ");

        let mut missing = Vec::new();
        for (privilege, sql) in [
            ("SELECT", format!("SELECT {} FROM {table} WHERE FALSE", identifier(&names.id))),
            ("UPDATE", format!("UPDATE {table} SET {assignments} WHERE FALSE")),
            ("DELETE", format!("DELETE FROM {table} WHERE FALSE")),
        ] {
            missing.extend(self.denies(&sql).await?.then_some(privilege));
        }
        Ok(missing)
    }

    async fn denies(self: &Arc<Self>, sql: &str) -> Result<bool> {
        match self.session().await?.prepare(sql).await {
            Ok(_) => Ok(false),
            Err(error) if is_denial(&error) => Ok(true),
            Err(error) => Err(error),
        }
    }
}

impl Store {
    /// A GRANT for each foreign key's parent that a purge could not lock.
    pub async fn missing_parent_grants(&self, account: &Account) -> Result<Vec<String>> {
        let (table, mut grants) = (self.table(), Vec::new());
        for parent in self.parents().await? {
            let session = self.pool.session().await?;
            let sql = format!("SELECT {} FROM {} WHERE FALSE", parent.is_locked(&table, &session), table.name);
            let columns = parent.columns.iter().map(|(_, theirs)| theirs.as_str()).collect::<Vec<_>>().join(", ");
            let mut grant = account.grant_on(&format!("SELECT ({columns})"), &parent.table);
            // Before this release, MySQL let only a user who could write take a shared lock.
            if session.is_mysql_since((8, 0, 0)) && !session.is_mysql_since((8, 0, 22)) {
                grant += &format!(" {}", account.grant_on("LOCK TABLES", &format!("{}.*", account.database)));
            }
            drop(session);
            grants.extend(self.pool.denies(&sql).await?.then_some(grant));
        }
        Ok(grants)
    }
}
