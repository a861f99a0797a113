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
    sql::{id_list, literal},
    table::{Ordering, Table},
};
use crate::row::{Cause, OrderingKey, Row, RowId, Status, Time};

pub(super) const RELEASE_KEYS: &str = "DO RELEASE_ALL_LOCKS()";

#[derive(Clone, Copy)]
pub(super) enum Turn {
    Go,
    Wait,
    /// Another claim holds the key's lock.
    Contended,
}

#[derive(Default)]
struct KeyState {
    first: Option<RowId>,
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

        // The name comes from the column's weight, so that keys which its collation finds equal share a lock.
        let sql = format!(
            "SELECT {key}, GET_LOCK(CONCAT('outbox-relay:', CRC32(CONCAT(DATABASE(), {table})), ':', CRC32(WEIGHT_STRING(RTRIM({key})))), 0) \
             FROM {} WHERE {} IN ({})",
            self.by_id(),
            self.id,
            id_list(keys.values().copied()),
            key = ordering.key,
            table = literal(&self.name),
        );
        let locks = session.rows(&sql).await?;
        let locked: HashSet<_> =
            locks.into_iter().filter_map(|mut cells| cells.bytes().filter(|_| cells.flag()).map(OrderingKey)).collect();

        let keys: Vec<_> = keys.into_keys().collect();
        let states: HashMap<_, _> =
            keys.iter().copied().zip(self.key_states(ordering, session, &keys, now).await?).collect();
        let turn = |row: &Row| match row.ordering_key.as_ref().and_then(|key| Some((key, states.get(key)?))) {
            None => Turn::Go,
            Some((_, state)) if state.busy || state.first.as_ref() != Some(&row.id) => Turn::Wait,
            Some((key, _)) if locked.contains(key) => Turn::Go,
            Some(_) => Turn::Contended,
        };
        Ok(rows.iter().map(turn).collect())
    }

    /// One index lookup a key for its first row that is not claimed, and one for those that are.
    async fn key_states(
        &self,
        ordering: &Ordering,
        session: &mut Session,
        keys: &[&OrderingKey],
        now: Time,
    ) -> Result<Vec<KeyState>> {
        let Self { id, name, next_retry_at, updated_at, .. } = self;
        let Ordering { key, index, .. } = ordering;
        let leased = match &ordering.leased {
            Some(column) => column.clone(),
            None => format!("(IFNULL({}, 0) > 0 AND {} IS NULL)", self.retry_count, self.last_error),
        };
        let in_order = ordering.leased.iter().fold(key.clone(), |columns, leased| format!("{columns}, {leased}"));
        let rows = format!("{name} FORCE INDEX ({index}) WHERE {} AND {key} = relay_key", self.is(Status::Pending));
        // The first SELECT gives the keys their column's type and collation.
        let mut wanted = format!("SELECT 0, {key} FROM {name} WHERE FALSE");
        for (position, value) in keys.iter().enumerate() {
            let _ = write!(wanted, " UNION ALL SELECT {position}, {}", literal(&value.0));
        }
        let sql = format!(
            "WITH relay_keys (relay_position, relay_key) AS ({wanted}) \
             SELECT relay_position, (SELECT {id} FROM {rows} AND {leased} = 0 ORDER BY {in_order}, {id} LIMIT 1), NULL, NULL \
             FROM relay_keys UNION ALL \
             SELECT relay_position, {id}, {next_retry_at}, {updated_at} FROM relay_keys STRAIGHT_JOIN {rows} AND {leased} = 1 \
             ORDER BY 1, 2"
        );

        let mut states: Vec<_> = keys.iter().map(|_| KeyState::default()).collect();
        for mut cells in session.rows(&sql).await? {
            let Some(state) = cells.number::<usize>().and_then(|position| states.get_mut(position)) else { continue };
            let Some(id) = cells.bytes().and_then(|id| self.id_type.read(id)) else { continue };
            state.first.get_or_insert(id);
            if let Some(lease_end) = cells.wall() {
                let claimed_at = cells.wall().map_or(now, |stamp| updated_at.past(stamp, now));
                state.busy |= next_retry_at.planned(lease_end, claimed_at) > now;
            }
        }
        Ok(states)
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
        let states = table.key_states(ordering, &mut self.pool.session().await?, keys, self.now()).await?;
        Ok(states.into_iter().filter(|state| !state.busy).filter_map(|state| state.first).collect())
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
            table.error_starts_with(Cause::Blocked.code()),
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
