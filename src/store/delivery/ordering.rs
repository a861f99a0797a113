//! Looks ordering keys up: their first pending rows, and whether one of their rows is in flight.

use std::collections::{HashMap, HashSet};

use crate::{
    row::{OrderingKey, Row, RowId, RowState, Status, Time},
    store::{
        Result, Store,
        connection::pool::Session,
        sql::{Cells, id_literal, literal},
        table::{Ordering, Table},
    },
};

/// The rows a key may have, on average, for all of a claim's keys to be read in one pass.
const SHORT_QUEUE: usize = 40;
const MOST_ENTRIES: usize = 10_000;

/// One key's pending rows.
#[derive(Default)]
pub(in crate::store) struct KeyQueue {
    /// The first of those that are not in flight, in order.
    pub front: Vec<RowId>,
    /// Whether one is in flight under a lease.
    pub is_leased: bool,
    /// Whether this session has the key's named lock.
    pub is_locked: bool,
    /// The rows for whose sake the key was looked up.
    pub asked_for: Vec<RowId>,
}

/// A pending row in the key's index, and the row that stands for its key.
struct Entry {
    sample: RowId,
    id: RowId,
    is_leased: bool,
    sequence: Option<i128>,
}

impl Table {
    /// Takes the named locks of these rows' keys, without waiting, and then reads at least `depth` rows of each key.
    pub async fn lock_keys(
        &self,
        session: &mut Session,
        rows: &[Row],
        depth: usize,
        now: Time,
    ) -> Result<Vec<KeyQueue>> {
        let Some(ordering @ Ordering { key, .. }) = &self.ordering else { return Ok(Vec::new()) };
        let (mut samples, mut queues) = (HashMap::new(), HashMap::<_, KeyQueue>::with_capacity(rows.len()));
        for (key, row) in rows.iter().filter_map(|row| row.ordering_key.as_ref().zip(Some(row))) {
            let sample: &RowId = samples.entry(key).or_insert(&row.id);
            queues.entry(sample.clone()).or_default().asked_for.push(row.id.clone());
        }
        let (id, sample_rows) = (&self.id, format!("{} WHERE {}", self.by_id(), self.has_id(queues.keys())));
        // Relays of every version must agree on the lock's name. Keys that the collation finds equal share it.
        let name = format!(
            "CONCAT('outbox-relay:', CRC32(CONCAT(DATABASE(), {})), ':', CRC32(WEIGHT_STRING(RTRIM({key}))))",
            literal(&self.name)
        );
        // Whole queues in one pass, key by key, cost least where they are short. A list of keys might be scanned for.
        // That pass takes the index's order for the key's, which further columns in the index would spoil.
        let limit = if ordering.index.tail.is_empty() { (queues.len() * SHORT_QUEUE).min(MOST_ENTRIES) } else { 0 };
        let sql = format!(
            "SELECT {id}, GET_LOCK({name}, 0) FROM {sample_rows}; \
             SELECT relay_sample, {} FROM (SELECT {id} AS relay_sample, {key} AS relay_key FROM {sample_rows}) relay_keys \
             STRAIGHT_JOIN {} AND {key} = relay_key LIMIT {limit}",
            self.entry_columns(ordering),
            self.pending_by_key(ordering),
        );
        let mut answers = session.rows(&sql).await?.into_iter();
        for mut cells in answers.by_ref().take(queues.len()) {
            let sample = self.read_id(&mut cells)?;
            queues.entry(sample).or_default().is_locked = cells.flag();
        }

        let mut entries = self.read_entries(answers)?;
        if entries.len() == limit {
            let cut_short = entries.last().map(|entry| entry.sample.clone());
            entries.retain(|entry| Some(&entry.sample) != cut_short.as_ref());
            let whole: HashSet<_> = entries.iter().map(|entry| &entry.sample).collect();
            let others = samples.iter().filter(|(_, sample)| !whole.contains(**sample));
            let sql: String = others.map(|(key, sample)| self.front_of(ordering, key, sample, depth)).collect();
            entries.extend(self.read_entries(session.rows(&sql).await?)?);
        }
        let in_flight = self.in_flight_among(session, &entries, now).await?;
        // The leased ones last, so that each finds its place.
        entries.sort_by_key(|entry| entry.is_leased);
        let sequences = entries.iter().filter_map(|entry| Some((entry.id.clone(), entry.sequence?)));
        let has_leased = entries.last().is_some_and(|entry| entry.is_leased);
        let sequences: HashMap<_, _> = if has_leased { sequences.collect() } else { HashMap::new() };
        for Entry { sample, id, is_leased, .. } in entries {
            let queue = queues.entry(sample).or_default();
            match is_leased {
                false => queue.front.push(id),
                true if in_flight.contains(&id) => queue.is_leased = true,
                // Its lease has lapsed.
                true => {
                    let is_earlier = |other: &RowId| (sequences.get(other), other) < (sequences.get(&id), &id);
                    queue.front.insert(queue.front.partition_point(is_earlier), id);
                }
            }
        }
        Ok(queues.into_values().collect())
    }

    /// Statements that read a key's leased rows, and then its first `depth` others. The other way round, a row that is
    /// settled between the two would be in neither.
    fn front_of(&self, ordering: &Ordering, key: &OrderingKey, sample: &RowId, depth: usize) -> String {
        let (order, is_leased) = (self.order_in_a_key(ordering), self.is_leased(ordering));
        let rows = format!("{} AND {} = {}", self.pending_by_key(ordering), ordering.key, literal(&key.0));
        let select =
            format!("SELECT {}, {} FROM {rows} AND {is_leased} =", id_literal(sample), self.entry_columns(ordering));
        format!("{select} 1; {select} 0 ORDER BY {order} LIMIT {depth};")
    }

    /// The part of a SELECT after FROM, along the key's index. More conditions can follow.
    fn pending_by_key(&self, ordering: &Ordering) -> String {
        let is_pending = if ordering.implies_pending { "TRUE".to_owned() } else { self.is(Status::Pending) };
        format!("{} FORCE INDEX ({}) WHERE {is_pending}", self.name, ordering.index)
    }

    fn is_leased(&self, ordering: &Ordering) -> String {
        ordering.leased.clone().unwrap_or_else(|| self.is_in(RowState::Leased))
    }

    fn order_in_a_key(&self, ordering: &Ordering) -> String {
        ordering.sequence.iter().fold(self.id.clone(), |id, sequence| format!("{sequence}, {id}"))
    }

    /// What follows the sample in an [`Entry`].
    fn entry_columns(&self, ordering: &Ordering) -> String {
        let always = format!("{}, {}", self.id, self.is_leased(ordering));
        ordering.sequence.iter().fold(always, |list, sequence| format!("{list}, {sequence}"))
    }

    fn read_entries(&self, rows: impl IntoIterator<Item = Cells>) -> Result<Vec<Entry>> {
        let read = |mut cells: Cells| {
            let (sample, id) = (self.read_id(&mut cells)?, self.read_id(&mut cells)?);
            Ok(Entry { sample, id, is_leased: cells.flag(), sequence: cells.number() })
        };
        rows.into_iter().map(read).collect()
    }

    /// A row that has been settled or deleted since it was read counts too: its holder looks for the key's next row.
    async fn in_flight_among(&self, session: &mut Session, entries: &[Entry], now: Time) -> Result<HashSet<RowId>> {
        let leased: Vec<_> = entries.iter().filter(|entry| entry.is_leased).map(|entry| &entry.id).collect();
        let mut in_flight: HashSet<_> = leased.iter().copied().cloned().collect();
        if !leased.is_empty() {
            let sql = format!("SELECT {} FROM {} WHERE {}", self.row_columns(), self.by_id(), self.has_id(leased));
            for mut cells in session.rows(&sql).await? {
                let row = self.read_row(&mut cells, now)?;
                if row.state == RowState::Leased && !row.is_in_flight(now) {
                    in_flight.remove(&row.id);
                }
            }
        }
        Ok(in_flight)
    }
}

impl Store {
    pub fn is_ordered(&self) -> bool {
        self.table().ordering.is_some()
    }

    /// Each of these keys' first pending row that is not leased. A claim finds out whether its turn has come.
    pub async fn next_of_keys(&self, keys: &[&OrderingKey]) -> Result<Vec<RowId>> {
        let table = self.table();
        let Some(ordering) = &table.ordering else { return Ok(Vec::new()) };
        let Table { id, name, .. } = &*table;
        let Ordering { key, .. } = ordering;
        // The first SELECT gives the keys their column's type and collation.
        let mut wanted = format!("SELECT {key} AS relay_key FROM {name} WHERE FALSE");
        wanted.extend(keys.iter().map(|key| format!(" UNION ALL SELECT {}", literal(&key.0))));
        let in_order = ordering.leased.iter().fold(key.clone(), |columns, leased| format!("{columns}, {leased}"));
        let sql = format!(
            "SELECT (SELECT {id} FROM {} \
                     AND {key} = relay_keys.relay_key AND {} = 0 ORDER BY {in_order}, {} LIMIT 1) \
             FROM ({wanted}) relay_keys",
            table.pending_by_key(ordering),
            table.is_leased(ordering),
            table.order_in_a_key(ordering)
        );
        let firsts = self.pool.session().await?.rows(&sql).await?;
        Ok(firsts.into_iter().filter_map(|mut cells| table.read_id(&mut cells).ok()).collect())
    }

    /// Looks at `limit` pending rows in key order. Returns the keys whose first row there is blocked, and the
    /// key to go on after if there may be more.
    pub async fn blocked_keys(
        &self,
        after: Option<&OrderingKey>,
        limit: usize,
    ) -> Result<(Vec<OrderingKey>, Option<OrderingKey>)> {
        let table = self.table();
        let Some(Ordering { key, index, .. }) = &table.ordering else { return Ok((Vec::new(), None)) };
        let beyond = after.map_or_else(|| "IS NOT NULL".to_owned(), |after| format!("> {}", literal(&after.0)));
        let sql = format!(
            "SELECT {key}, {} FROM {} FORCE INDEX ({index}) WHERE {} AND {key} {beyond} ORDER BY {key} LIMIT {limit}",
            table.is_in(RowState::Blocked),
            table.name,
            table.is(Status::Pending)
        );
        let page = self.pool.session().await?.rows(&sql).await?;
        let is_full = page.len() == limit;
        let mut firsts: Vec<_> =
            page.into_iter().filter_map(|mut cells| Some((OrderingKey(cells.bytes()?), cells.flag()))).collect();
        firsts.dedup_by(|later, earlier| later.0 == earlier.0);
        let last = firsts.last().filter(|_| is_full).map(|(key, _)| key.clone());
        Ok((firsts.into_iter().filter(|(_, blocked)| *blocked).map(|(key, _)| key).collect(), last))
    }
}
