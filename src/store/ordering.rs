//! Order per key: a row goes only if it is its key's first pending row and none of that key is in flight.
//!
//! A late commit can make two claims see different first rows. So a claim also holds a named lock for the key,
//! taken without waiting, from before it looks until its lease is committed.

use std::{
    collections::{HashMap, HashSet},
    fmt::Write,
};

use super::{
    Result, Store,
    pool::Session,
    sql::{Cells, literal},
    table::{Ordering, Table},
};
use crate::row::{OrderingKey, Row, RowId, RowState, Status, Time};

pub(super) const RELEASE_KEYS: &str = "DO RELEASE_ALL_LOCKS()";

#[derive(Clone, Copy)]
pub(super) enum Turn {
    Go,
    Wait,
    /// Another claim holds the key's lock.
    Contended,
}

struct KeyState {
    first: RowId,
    busy: bool,
}

impl Table {
    /// The turn of each of these locked rows, in order.
    pub(super) async fn turns(&self, session: &mut Session, rows: &[Row], now: Time) -> Result<Vec<Turn>> {
        // One row stands for each key.
        let mut keys = HashMap::new();
        for row in rows {
            keys.extend(row.ordering_key.as_ref().map(|key| (key, &row.id)));
        }
        let Some(ordering) = self.ordering.as_ref().filter(|_| !keys.is_empty()) else {
            return Ok(vec![Turn::Go; rows.len()]);
        };

        let (key, rows_of_keys) =
            (&ordering.key, format!("{} WHERE {}", self.by_id(), self.has_id(keys.values().copied())));
        // The name comes from the column's weight, so that keys which its collation finds equal share a lock.
        let sql = format!(
            "SELECT {key}, GET_LOCK(CONCAT('outbox-relay:', CRC32(CONCAT(DATABASE(), {})), ':', CRC32(WEIGHT_STRING(RTRIM({key})))), 0) \
             FROM {rows_of_keys}; {}",
            literal(&self.name),
            self.look_up_keys(ordering, &format!("SELECT {key} AS relay_key FROM {rows_of_keys}")),
        );
        let mut answers = session.rows(&sql).await?.into_iter();
        let locks = answers.by_ref().take(keys.len());
        let locked: HashSet<_> =
            locks.filter_map(|mut cells| cells.bytes().filter(|_| cells.flag()).map(OrderingKey)).collect();
        let states = self.read_key_states(answers, now);

        let turn = |row: &Row| match row.ordering_key.as_ref().map(|key| (key, states.get(key))) {
            None => Turn::Go,
            Some((_, Some(state))) if state.busy || state.first != row.id => Turn::Wait,
            Some((key, Some(_))) if locked.contains(key) => Turn::Go,
            Some(_) => Turn::Contended,
        };
        Ok(rows.iter().map(turn).collect())
    }

    /// The query for the keys that `wanted` selects as `relay_key`. It makes one index lookup a key for its first row
    /// that is not claimed, and one for those that are.
    fn look_up_keys(&self, ordering: &Ordering, wanted: &str) -> String {
        let Self { id, name, next_retry_at, updated_at, .. } = self;
        let Ordering { key, index, .. } = ordering;
        let leased = match &ordering.leased {
            Some(column) => column.clone(),
            None => self.is_in(RowState::Leased),
        };
        let in_order = ordering.leased.iter().fold(key.clone(), |columns, leased| format!("{columns}, {leased}"));
        // Whatever the LIMIT, InnoDB reads up to 100 of the key's rows ahead, unless a BLOB is among the columns.
        let one_row = ordering.blob.as_ref().map_or_else(String::new, |blob| format!("AND ISNULL({blob}) < 2"));
        let of_key = format!("{} AND {key} = relay_keys.relay_key", self.is(Status::Pending));
        format!(
            "SELECT relay_keys.relay_key, IFNULL(( \
                 SELECT IF(relay_claimed.{id} < {id}, relay_claimed.{id}, {id}) FROM {name} FORCE INDEX ({index}) \
                 WHERE {of_key} AND {leased} = 0 {one_row} ORDER BY {in_order}, {id} LIMIT 1 \
             ), {id}), {next_retry_at}, {updated_at} \
             FROM ({wanted}) relay_keys LEFT JOIN {name} relay_claimed FORCE INDEX ({index}) ON {of_key} AND {leased} = 1 \
             ORDER BY 2"
        )
    }

    /// A key with no pending row has no entry.
    fn read_key_states(&self, rows: impl IntoIterator<Item = Cells>, now: Time) -> HashMap<OrderingKey, KeyState> {
        let mut states = HashMap::new();
        for mut cells in rows {
            let Some((key, first)) = cells.bytes().zip(self.read_id(&mut cells).ok()) else { continue };
            let state = states.entry(OrderingKey(key)).or_insert(KeyState { first, busy: false });
            if let Some(lease_end) = cells.wall() {
                let claimed_at = cells.wall().map_or(now, |stamp| self.updated_at.past(stamp, now));
                state.busy |= self.next_retry_at.planned(lease_end, claimed_at) > now;
            }
        }
        states
    }
}

impl Store {
    pub fn is_ordered(&self) -> bool {
        self.table().ordering.is_some()
    }

    /// The row whose turn it is, for each of these keys that has one.
    pub async fn next_of_keys(&self, keys: &[&OrderingKey]) -> Result<Vec<RowId>> {
        let table = self.table();
        let Some(ordering) = &table.ordering else { return Ok(Vec::new()) };
        // The first SELECT gives the keys their column's type and collation.
        let mut wanted = format!("SELECT {} AS relay_key FROM {} WHERE FALSE", ordering.key, table.name);
        for key in keys {
            let _ = write!(wanted, " UNION ALL SELECT {}", literal(&key.0));
        }
        let rows = self.pool.session().await?.rows(&table.look_up_keys(ordering, &wanted)).await?;
        let states = table.read_key_states(rows, self.now());
        Ok(states.into_values().filter(|state| !state.busy).map(|state| state.first).collect())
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
