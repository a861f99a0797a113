//! The two statements that the configuration supplies: the load query, and the one that clears a dead token.

use std::{collections::HashMap, sync::Arc};

use mysql_async::{Params, Value};
use mysql_common::named_params::ParsedNamedParams;

use crate::{
    config::Config,
    problem::problem,
    row::{AcceptedDevices, Cause, Failure, Fault, MOST_DEVICES, RowId, Source},
    store::{
        Error, Result, Store,
        connection::pool::Session,
        sql::{Cells, id_list, identifier, literal},
        table::Table,
    },
};

const IDS: &str = ":ids";

/// For each id, what the query returned for it: one row or more.
pub type Loaded<T = Vec<Source>> = HashMap<RowId, std::result::Result<T, Failure>>;

pub(in crate::store) struct Statements {
    load: String,
    columns: Arc<[String]>,
    max_bytes: usize,
    clear_token: Option<ClearToken>,
}

struct ClearToken {
    sql: String,
    /// The load query's columns that fill its placeholders, in order.
    parameters: Vec<String>,
}

impl Statements {
    /// Has the server check both, and runs neither.
    pub async fn prepare(session: &mut Session, table: &Table, config: &Config) -> Result<Self> {
        let load = match &config.message.load {
            Some(load) => load.trim().trim_end_matches(';').to_owned(),
            // The join gives NULL headers to a table of version 1, and the table's own from the moment it is migrated.
            None if config.outbox.is_own_table() => format!(
                "SELECT id, payload, kind, recipient, recipient AS token, headers \
                 FROM {} NATURAL LEFT JOIN (SELECT NULL AS headers) relay_version_1 WHERE id IN ({IDS})",
                table.by_id()
            ),
            None => format!("SELECT {0} AS id, payload FROM {1} WHERE {0} IN ({IDS})", table.id, table.by_id()),
        };
        if !load.contains(IDS) {
            return Err(Error::from(
                problem!("message.load has no `{IDS}`"; "end it with: WHERE {} IN ({IDS})", table.id),
            ));
        }
        let statement = session
            .prepare(&load.replace(IDS, "NULL"))
            .await
            .map_err(|error| error.explain("message.load does not run", "fix the query, or grant what it reads"))?;
        let columns = column_names(&statement.columns());
        if !columns.iter().any(|name| name == "id") || statement.num_params() > 0 {
            return Err(Error::from(problem!(
                "message.load must select {} AS id, and take no parameter but {IDS}", table.id; "correct the query"
            )));
        }
        if let Some(twice) =
            columns.iter().enumerate().find_map(|(index, name)| columns[..index].contains(name).then_some(name))
        {
            return Err(Error::from(
                problem!("message.load selects two columns named `{twice}`"; "rename one with AS"),
            ));
        }

        let mut clear_token = None;
        if let Some(sql) = config.fcm.as_ref().and_then(|fcm| fcm.clear_token.as_deref()) {
            let clear = clear_token.insert(ClearToken::parse(sql, &columns)?);
            session.prepare(&clear.sql).await.map_err(|error| {
                error.explain("fcm.clear_token does not run", "fix the statement, or grant what it changes")
            })?;
        }
        Ok(Self { load, columns, max_bytes: config.message.max_bytes, clear_token })
    }
}

fn column_names(columns: &[mysql_async::Column]) -> Arc<[String]> {
    columns.iter().map(|column| column.name_str().into_owned()).collect()
}

fn too_many_rows(most: usize) -> Failure {
    let fix = if most < MOST_DEVICES { "widen last_error to 500 characters" } else { "select only the newest tokens" };
    Cause::LoadFailed
        .because(Fault::Configuration, format!("message.load returned over {most} rows for this id; {fix}"))
}

impl ClearToken {
    fn parse(sql: &str, columns: &[String]) -> Result<Self> {
        let parsed = ParsedNamedParams::parse(sql.as_bytes())
            .map_err(|_| problem!("fcm.clear_token may not use `?`"; "write :column instead"))?;
        let parameters: Vec<_> =
            parsed.params().iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect();
        if let Some(unknown) = parameters.iter().find(|name| !columns.contains(name)) {
            return Err(
                problem!("fcm.clear_token uses :{unknown}, which message.load does not select"; "add that column")
                    .into(),
            );
        }
        if !parameters.iter().any(|name| name == "token") {
            return Err(Error::from(problem!(
                "fcm.clear_token must compare with :token, or it would clear a token that was registered meanwhile";
                "add that condition"
            )));
        }
        Ok(Self { sql: String::from_utf8_lossy(parsed.query()).into_owned(), parameters })
    }
}

impl Store {
    /// The names of the load query's columns.
    pub fn source_columns(&self) -> &Arc<[String]> {
        &self.statements.columns
    }

    /// A row for which the query returns nothing has no entry.
    pub async fn load(&self, ids: &[RowId]) -> Result<Loaded> {
        self.load_with(ids, |earlier: Option<Vec<_>>, source| {
            let mut sources = earlier.unwrap_or_default();
            sources.push(source);
            Ok(sources)
        })
        .await
    }

    /// `admit` gets each row as it arrives, so one that it turns away is never in memory with the others. It also gets
    /// what it made of the earlier rows with that id.
    pub async fn load_with<T: AsRef<[Source]> + Send>(
        &self,
        ids: &[RowId],
        mut admit: impl FnMut(Option<T>, Source) -> std::result::Result<T, Failure> + Send,
    ) -> Result<Loaded<T>> {
        let (table, max_bytes) = (self.table(), self.statements.max_bytes);
        let most_rows = AcceptedDevices::capacity(table.last_error_length);
        let mut loaded = Loaded::<T>::with_capacity(ids.len());
        // With `SELECT *`, an altered table has other columns than it had at the start.
        let mut names = None;
        let add = |row: mysql_async::Row| {
            let columns = names.get_or_insert_with(|| column_names(row.columns_ref())).clone();
            let mut cells = Cells::from(row);
            let source = Source { values: columns.iter().map(|_| cells.bytes()).collect(), columns };
            let Some(id) = source.bytes("id").and_then(|id| table.id_type.read(id.to_vec())) else { return };
            let entry = loaded.remove(&id).transpose().and_then(|earlier| {
                let size = source.size();
                if earlier.as_ref().is_some_and(|earlier| earlier.as_ref().len() >= most_rows) {
                    Err(too_many_rows(most_rows))
                } else if size > max_bytes {
                    let detail = format!("the row's values have {size} bytes, and message.max_bytes is {max_bytes}");
                    Err(Cause::BadMessage.because(Fault::Permanent, detail))
                } else {
                    admit(earlier, source)
                }
            });
            loaded.insert(id, entry);
        };
        self.pool
            .session()
            .await?
            .surviving_refusals()
            .each_row(&self.statements.load.replace(IDS, &id_list(ids)), add)
            .await?;
        Ok(loaded)
    }

    /// Only some of the load query's columns, for its rows that have exactly these `texts` in others.
    pub async fn load_columns<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a RowId>,
        columns: &[&str],
        texts: &[(String, String)],
    ) -> Result<HashMap<RowId, Vec<Source>>> {
        let (table, load) = (self.table(), self.statements.load.replace(IDS, &id_list(ids)));
        let selected: String = columns.iter().map(|name| format!(", {}", identifier(name))).collect();
        let has_text = |(name, text): &(String, String)| {
            format!(" AND CAST(CAST({} AS CHAR) AS BINARY) = {}", identifier(name), literal(text))
        };
        let conditions: String = texts.iter().map(has_text).collect();
        // The line break ends a comment in the user's text.
        let sql = format!("SELECT id{selected} FROM ({load}\n) relay_loaded WHERE TRUE{conditions}");

        let columns: Arc<[String]> = columns.iter().map(|name| (*name).to_owned()).collect();
        let mut loaded = HashMap::<_, Vec<_>>::new();
        for mut cells in self.pool.session().await?.rows(&sql).await? {
            let id = table.read_id(&mut cells)?;
            let values = columns.iter().map(|_| cells.bytes()).collect();
            loaded.entry(id).or_default().push(Source { values, columns: columns.clone() });
        }
        Ok(loaded)
    }

    pub fn clears_tokens(&self) -> bool {
        self.statements.clear_token.is_some()
    }

    /// Says for each whether it was cleared. If not, the token has changed, is gone, or its row is locked.
    pub async fn clear_tokens(&self, sources: &[Source]) -> Result<Vec<bool>> {
        let Some(clear) = &self.statements.clear_token else { return Ok(vec![false; sources.len()]) };
        let (mut session, mut cleared) = (self.pool.transaction().await?, Vec::new());
        for source in sources {
            let values = clear.parameters.iter().map(|name| source.bytes(name).map_or(Value::NULL, Value::from));
            cleared.push(session.execute_with(&clear.sql, Params::Positional(values.collect())).await? > 0);
        }
        session.commit("").await?;
        Ok(cleared)
    }

    /// A statement that waits for locks could deadlock with the application, if it held others meanwhile.
    pub fn may_clear_tokens_together(&self) -> bool {
        self.statements.clear_token.as_ref().is_some_and(|clear| clear.sql.to_uppercase().contains("SKIP LOCKED"))
    }
}
