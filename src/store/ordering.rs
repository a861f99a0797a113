//! Looks ordering keys up: their first pending rows, and whether one of their rows is in flight.

use std::collections::{HashMap, HashSet};

use super::{
    Result, Store,
    pool::Session,
    sql::{Cells, literal},
    table::{Ordering, Table},
};
use crate::row::{OrderingKey, Row, RowId, RowState, Status, Time};

/// Keys that the column's collation finds equal have one weight.
type Weight = Vec<u8>;

/// One key's pending rows.
#[derive(Default)]
pub(super) struct KeyQueue {
    /// The first of those that are not in flight, in order.
    pub front: Vec<RowId>,
    /// Whether one is in flight under a lease.
    pub is_leased: bool,
    /// Whether this session has the key's named lock.
    pub is_locked: bool,
    /// The rows for whose sake the key was looked up.
    pub asked_for: Vec<RowId>,
}

impl Ordering {
    fn weight(&self) -> String {
        format!("WEIGHT_STRING(RTRIM({}))", self.key)
    }
}

impl Table {
    /// Takes the named locks of these rows' keys, without waiting, and then reads up to `depth` rows of each key.
    pub async fn lock_keys(
        &self,
        session: &mut Session,
        rows: &[Row],
        depth: usize,
        now: Time,
    ) -> Result<Vec<KeyQueue>> {
        let Some(ordering) = &self.ordering else { return Ok(Vec::new()) };
        let mut ids_by_key: HashMap<&OrderingKey, Vec<RowId>> = HashMap::with_capacity(rows.len());
        for (key, row) in rows.iter().filter_map(|row| row.ordering_key.as_ref().zip(Some(row))) {
            ids_by_key.entry(key).or_default().push(row.id.clone());
        }
        let (keys, weight): (Vec<_>, _) = (ids_by_key.keys().copied().collect(), ordering.weight());
        // One row stands for each key. Relays of every version must agree on the lock's name.
        let sql = format!(
            "SELECT {}, {weight}, GET_LOCK(CONCAT('outbox-relay:', CRC32(CONCAT(DATABASE(), {})), ':', CRC32({weight})), 0) \
             FROM {} WHERE {}; {}",
            ordering.key,
            literal(&self.name),
            self.by_id(),
            self.has_id(ids_by_key.values().map(|ids| &ids[0])),
            self.short_queues(ordering, &keys),
        );
        let mut answers = session.rows(&sql).await?.into_iter();
        let (mut queues, mut spellings) = (HashMap::<Weight, KeyQueue>::with_capacity(keys.len()), HashMap::new());
        for mut cells in answers.by_ref().take(keys.len()) {
            let (key, weight) = (OrderingKey(cells.bytes().unwrap_or_default()), cells.bytes().unwrap_or_default());
            let queue = queues.entry(weight.clone()).or_default();
            queue.is_locked = cells.flag();
            queue.asked_for.extend(ids_by_key.remove(&key).unwrap_or_default());
            spellings.insert(weight, key);
        }

        let mut entries = self.read_entries(answers)?;
        if entries.len() >= short_queues_limit(keys.len()) {
            let last = entries.last().map(|entry| entry.weight.clone());
            entries.retain(|entry| Some(&entry.weight) != last.as_ref());
            let whole: HashSet<_> = entries.iter().map(|entry| &entry.weight).collect();
            let others: Vec<_> =
                spellings.iter().filter(|(weight, _)| !whole.contains(weight)).map(|(_, key)| key).collect();
            entries.extend(self.read_entries(session.rows(&self.long_queues(ordering, &others, depth)).await?)?);
        }
        self.fill(session, &mut queues, entries, now).await?;
        Ok(queues.into_values().filter(|queue| !queue.asked_for.is_empty()).collect())
    }

    /// Reads whole queues in one pass, key by key, up to a limit for them all. That costs least where they are short.
    fn short_queues(&self, ordering: &Ordering, keys: &[&OrderingKey]) -> String {
        let list = keys.iter().map(|key| literal(&key.0)).collect::<Vec<_>>().join(",");
        let order = [Some(&ordering.key), ordering.leased.as_ref(), Some(&self.id)];
        let order = order.into_iter().flatten().map(String::as_str).collect::<Vec<_>>().join(", ");
        let (entries, limit) = (self.entries(ordering), short_queues_limit(keys.len()));
        format!("{entries} AND {} IN ({list}) ORDER BY {order} LIMIT {limit}", ordering.key)
    }

    /// Reads each key's leased rows, and its first `depth` others.
    fn long_queues(&self, ordering: &Ordering, keys: &[&OrderingKey], depth: usize) -> String {
        let (Self { id, .. }, Ordering { key, .. }) = (self, ordering);
        let (entries, is_leased) = (self.entries(ordering), self.is_leased(ordering));
        let literals: Vec<_> = keys.iter().map(|key| literal(&key.0)).collect();
        let first_rows =
            |value| format!("{entries} AND {key} = {value} AND {is_leased} = 0 ORDER BY {id} LIMIT {depth}");
        let first_rows = literals.iter().map(first_rows).collect::<Vec<_>>().join(";");
        // Each statement has its own snapshot. In the other order, a row that is settled between them is in neither.
        format!("{entries} AND {key} IN ({}) AND {is_leased} = 1;{first_rows}", literals.join(","))
    }

    /// A SELECT of pending rows along the key's index, for [`Table::read_entries`]. More conditions can follow.
    fn entries(&self, ordering: &Ordering) -> String {
        let is_pending = if ordering.implies_pending { "TRUE".to_owned() } else { self.is(Status::Pending) };
        let (weight, is_leased) = (ordering.weight(), self.is_leased(ordering));
        format!(
            "SELECT {weight}, {}, {is_leased} FROM {} FORCE INDEX ({}) WHERE {is_pending}",
            self.id, self.name, ordering.index
        )
    }

    fn is_leased(&self, ordering: &Ordering) -> String {
        ordering.leased.clone().unwrap_or_else(|| self.is_in(RowState::Leased))
    }

    fn read_entries(&self, rows: impl IntoIterator<Item = Cells>) -> Result<Vec<Entry>> {
        let read = |mut cells: Cells| {
            Ok(Entry {
                weight: cells.bytes().unwrap_or_default(),
                id: self.read_id(&mut cells)?,
                is_leased: cells.flag(),
            })
        };
        rows.into_iter().map(read).collect()
    }

    /// Puts the entries into their keys' queues. A row whose lease has lapsed takes its place among the others.
    async fn fill(
        &self,
        session: &mut Session,
        queues: &mut HashMap<Weight, KeyQueue>,
        mut entries: Vec<Entry>,
        now: Time,
    ) -> Result<()> {
        let (leased, mut in_flight): (Vec<_>, _) =
            (entries.iter().filter(|entry| entry.is_leased).collect(), HashSet::new());
        if !leased.is_empty() {
            let ids = self.has_id(leased.iter().map(|entry| &entry.id));
            for mut cells in
                session.rows(&format!("SELECT {} FROM {} WHERE {ids}", self.row_columns(), self.by_id())).await?
            {
                let (row, _) = self.read_row(&mut cells, now)?;
                // One that has been settled since then counts too: its holder looks for the next row.
                if row.state != RowState::Leased || row.is_in_flight(now) {
                    in_flight.insert(row.id);
                }
            }
        }
        // The leased ones last, so that each finds its place.
        entries.sort_by_key(|entry| entry.is_leased);
        for Entry { weight, id, is_leased } in entries {
            let queue = queues.entry(weight).or_default();
            match is_leased {
                false => queue.front.push(id),
                true if in_flight.contains(&id) => queue.is_leased = true,
                true => queue.front.insert(queue.front.partition_point(|earlier| *earlier < id), id),
            }
        }
        Ok(())
    }
}

/// A pending row in the key's index.
struct Entry {
    weight: Weight,
    id: RowId,
    is_leased: bool,
}

fn short_queues_limit(keys: usize) -> usize {
    keys * 2 + 8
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
        let Ordering { key, index, .. } = ordering;
        // The first SELECT gives the keys their column's type and collation.
        let mut wanted = format!("SELECT {key} AS relay_key FROM {name} WHERE FALSE");
        wanted.extend(keys.iter().map(|key| format!(" UNION ALL SELECT {}", literal(&key.0))));
        let is_pending = if ordering.implies_pending { "TRUE".to_owned() } else { table.is(Status::Pending) };
        let in_order = ordering.leased.iter().fold(key.clone(), |columns, leased| format!("{columns}, {leased}"));
        let sql = format!(
            "SELECT (SELECT {id} FROM {name} FORCE INDEX ({index}) \
                     WHERE {is_pending} AND {key} = relay_keys.relay_key AND {} = 0 ORDER BY {in_order}, {id} LIMIT 1) \
             FROM ({wanted}) relay_keys",
            table.is_leased(ordering)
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
