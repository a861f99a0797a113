//! Marks a sent row as its application would, in the statement that records the send.

use crate::{
    config::OnSent,
    problem::problem,
    row::{Status, Time, format_offset, offset_of},
    store::{Result, connection::pool::Session, table::Table},
};

impl Table {
    /// The statement for at most `count` locked `rows`. `own` are the assignments to the relay's columns.
    pub fn record_send(&self, on_sent: &OnSent, own: &str, rows: &str, count: usize, now: Time) -> String {
        let assignments = match on_sent {
            OnSent::Delete => return self.delete(rows, count),
            OnSent::Assign(assignments) => assignments,
        };
        // NOW() is to be the application's. A value that a column cannot hold is to fail, and not to be cut.
        let offset = offset_of(self.zone, now);
        let (zone, mode) = (format!("time_zone = '{}'", format_offset(offset)), "sql_mode = 'STRICT_ALL_TABLES'");
        // Each server takes the other's form for a comment. The line break ends a comment in the user's text.
        format!(
            "/*M! SET STATEMENT {zone}, {mode} FOR */ UPDATE /*+ SET_VAR({zone}) SET_VAR({mode}) */ {} \
             SET {assignments}\n, {own} WHERE {rows}",
            self.by_id()
        )
    }

    /// Deletes up to `count` of the rows that meet `condition` and that no other transaction holds.
    /// A plain DELETE may scan a small table, index hint or not, and then waits for other rows' locks.
    pub fn delete(&self, condition: &str, count: usize) -> String {
        let Self { name, id, .. } = self;
        format!(
            "DELETE doomed FROM (SELECT {id} FROM {} WHERE {condition} LIMIT {count} FOR UPDATE SKIP LOCKED) unlocked \
             STRAIGHT_JOIN {name} doomed FORCE INDEX (PRIMARY) ON doomed.{id} = unlocked.{id}",
            self.by_id()
        )
    }

    /// Has the server check the statement, and changes nothing.
    pub async fn check_on_sent(&self, session: &mut Session, now: Time) -> Result<()> {
        let Some(on_sent) = &self.on_sent else { return Ok(()) };
        let fix = match on_sent {
            OnSent::Delete => format!("grant DELETE on {} to the relay's user", self.name),
            OnSent::Assign(_) => {
                r#"write it as "delete" or as "published = 1", and grant UPDATE on those columns"#.into()
            }
        };
        let what = "outbox.on_sent does not run";
        let sql = self.record_send(on_sent, &self.is(Status::Sent), "FALSE", 1, now);
        match session.prepare(&sql).await.map_err(|error| error.explain(what, &fix))?.num_params() {
            0 => Ok(()),
            _ => Err(problem!("{what}: it takes no parameter"; "{fix}").into()),
        }
    }
}
