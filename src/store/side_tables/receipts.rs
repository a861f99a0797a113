//! The side table that records receipts.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    config::{Acks, Config},
    row::{RowId, Time},
    store::{
        Error, Pool, Result, Store,
        sql::{Cells, identifier, literal, time_literal},
        table::keyset::{Direction, Position, SortedIndex},
    },
};

const COLUMNS: &str = "outbox_id, sent_at, confirmed_at";
/// Keeps a statement small, and MySQL's plan a lookup by key.
const IDS_AT_ONCE: usize = 500;

#[derive(Debug, Clone)]
pub struct Receipt {
    /// The outbox row's id, as it is displayed.
    pub id: String,
    pub sent_at: Time,
    pub confirmed_at: Time,
}

/// One outbox's part of the side table.
pub struct Receipts {
    pool: Arc<Pool>,
    /// Quoted.
    name: String,
    /// The outbox's name, as a literal.
    outbox: String,
}

impl Store {
    pub fn receipts(&self, acks: &Acks) -> Receipts {
        Receipts { pool: self.pool.clone(), name: identifier(&acks.table), outbox: literal(&self.outbox.table) }
    }

    /// With `[acks]`, checks that the side table exists, and that the user may do there what a relay does.
    pub async fn check_receipts(&self, config: &Config) -> Result<()> {
        let Some(table) = config.acks.as_ref().map(|acks| self.receipts(acks)) else { return Ok(()) };
        let sample = Receipt { id: String::new(), sent_at: self.now(), confirmed_at: self.now() };
        let mut statements = vec![table.select("sent", "FALSE"), table.insert([&sample])];
        statements.extend(config.purges_on_schedule().then(|| table.deletion(&[sample])));
        let mut session = self.pool.session().await?;
        for statement in statements {
            session.prepare(&statement).await.map_err(|error| table.explain(error))?;
        }
        Ok(())
    }
}

impl Receipts {
    /// The receipts of those of these rows that have one, by id.
    pub async fn find(&self, ids: &[&str]) -> Result<BTreeMap<String, Receipt>> {
        let mut found = BTreeMap::new();
        for ids in ids.chunks(IDS_AT_ONCE) {
            let receipts = self.read(&self.select("PRIMARY", &has_id(ids.iter().copied()))).await?;
            found.extend(receipts.into_iter().map(|receipt| (receipt.id.clone(), receipt)));
        }
        Ok(found)
    }

    /// Stores the first receipt of each row, and returns those that were new.
    pub async fn record<'a>(&self, receipts: &[&'a Receipt]) -> Result<Vec<&'a Receipt>> {
        // Inserting a repeat would wait for whoever has its row locked. Reading it does not.
        let known = self.find(&receipts.iter().map(|receipt| &*receipt.id).collect::<Vec<_>>()).await?;
        let mut new: Vec<_> = receipts.iter().copied().filter(|receipt| !known.contains_key(&receipt.id)).collect();
        // In key order, so that two relays with the same receipts cannot deadlock.
        new.sort_by_key(|receipt| &receipt.id);
        new.dedup_by_key(|receipt| &receipt.id);
        if !new.is_empty() {
            // Fewer, if another relay has stored some since the read.
            new.truncate(self.write(&self.insert(new.iter().copied())).await?);
        }
        Ok(new)
    }

    /// The next receipts past `last` for messages sent before `time`, oldest first.
    pub async fn sent_before(&self, time: Time, last: Option<&Receipt>, limit: usize) -> Result<Vec<Receipt>> {
        let (index, direction) = (SortedIndex { name: "sent".into(), tail: Vec::new() }, Direction::Ascending);
        let place = last.map_or("TRUE".to_owned(), |last| {
            let id = RowId::Text(last.id.as_str().into());
            index.after(
                "sent_at",
                "outbox_id",
                &Position { first: Some(instant(last.sent_at)), tail: Vec::new(), id },
                direction,
            )
        });
        let select = self.select(&index.name, &format!("sent_at < {} AND {place}", instant(time)));
        self.read(&format!("{select} ORDER BY {} LIMIT {limit}", index.order("sent_at", "outbox_id", direction))).await
    }

    /// Deletes those that nobody holds, and counts them.
    pub async fn delete(&self, receipts: &[Receipt]) -> Result<usize> {
        self.write(&self.deletion(receipts)).await
    }

    fn select(&self, index: &str, condition: &str) -> String {
        let Self { name, outbox, .. } = self;
        format!("SELECT {COLUMNS} FROM {name} FORCE INDEX ({index}) WHERE outbox_table = {outbox} AND {condition}")
    }

    fn insert<'a>(&self, receipts: impl IntoIterator<Item = &'a Receipt>) -> String {
        let Self { name, outbox, .. } = self;
        let rows = receipts.into_iter().map(|Receipt { id, sent_at, confirmed_at }| {
            format!("({outbox}, {}, {}, {})", literal(id), instant(*sent_at), instant(*confirmed_at))
        });
        format!("INSERT IGNORE INTO {name} (outbox_table, {COLUMNS}) VALUES {}", rows.collect::<Vec<_>>().join(", "))
    }

    fn deletion(&self, receipts: &[Receipt]) -> String {
        let Self { name, outbox, .. } = self;
        format!(
            "DELETE doomed FROM ({} LIMIT {} FOR UPDATE SKIP LOCKED) unlocked STRAIGHT_JOIN {name} doomed \
             FORCE INDEX (PRIMARY) ON doomed.outbox_table = {outbox} AND doomed.outbox_id = unlocked.outbox_id",
            self.select("PRIMARY", &has_id(receipts.iter().map(|receipt| &*receipt.id))),
            receipts.len()
        )
    }

    async fn read(&self, sql: &str) -> Result<Vec<Receipt>> {
        let rows = self.pool.session().await?.rows(sql).await.map_err(|error| self.explain(error))?;
        // A zero date, which only another writer can have put there, is long past.
        let time = |cells: &mut Cells| cells.wall().unwrap_or_default().and_utc();
        let receipt = |mut cells: Cells| Receipt {
            id: cells.text().unwrap_or_default(),
            sent_at: time(&mut cells),
            confirmed_at: time(&mut cells),
        };
        Ok(rows.into_iter().map(receipt).collect())
    }

    async fn write(&self, sql: &str) -> Result<usize> {
        let count = self.pool.session().await?.execute(sql).await.map_err(|error| self.explain(error))?;
        Ok(count as usize)
    }

    fn explain(&self, error: Error) -> Error {
        let name = &self.name;
        error.explain(
            format!("cannot use the receipts table {name}"),
            "create it with `outbox-relay migrate`, check acks.table, and grant SELECT, INSERT and DELETE on it",
        )
    }
}

fn has_id<'a>(ids: impl Iterator<Item = &'a str>) -> String {
    format!("outbox_id IN ({})", ids.map(literal).collect::<Vec<_>>().join(","))
}

/// Every session is in UTC.
fn instant(time: Time) -> String {
    time_literal(time.naive_utc())
}
