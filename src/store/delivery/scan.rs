//! Reads along the due index without locking. Each read costs a bounded number of rows, and the held ones before them.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use chrono::NaiveDateTime;

use crate::{
    row::{ClaimAction, OrderingKey, RowId, RowState, Status, Time},
    store::{
        Result, Store,
        sql::{id_list, literal, time_literal},
        table::{
            Table,
            keyset::{Direction, Position},
        },
    },
};

/// Bounds a poll's cost when writers put arbitrary text in the destination column.
const MOST_ROUTES: usize = 64;
/// How far a writer's clock may be ahead and its rows still be swept at once, where the sweep has an end.
const SWEEP_SKEW: Duration = Duration::from_secs(60);
const CLOCK_SLACK: Duration = Duration::from_secs(1);
const SEARCHED_FOR_UNTRIED: usize = 3000;
const MOST_UNTRIED: usize = 1000;

/// The pending rows that have one value in the destination column: a range of the due index.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Route(pub Option<String>);

/// A place in the due index.
#[derive(Debug, Clone, Default)]
pub struct Cursor(Place);

#[derive(Debug, Clone, Default)]
enum Place {
    #[default]
    Start,
    From(Time),
    After(Position),
}

impl Cursor {
    pub fn at(time: Time) -> Self {
        Self(Place::From(time))
    }

    fn after(next_retry_at: Option<NaiveDateTime>, tail: Vec<Option<String>>, id: RowId) -> Self {
        Self(Place::After(Position { first: next_retry_at.map(time_literal), tail, id }))
    }
}

/// The two ends of a route that a poll cares about.
pub struct DueBounds {
    /// The first and the last due time that have come, if any row is due.
    pub due: Option<(Time, Time)>,
    /// The first due time that is still to come.
    pub upcoming: Option<Time>,
}

#[derive(Default)]
pub struct SweepPage {
    pub found: Vec<RowId>,
    pub first_lease_end: Option<Time>,
    /// Where to go on, if there may be more.
    pub cursor: Option<Cursor>,
}

/// The values of the destination column that pending rows had at the last search.
#[derive(Default)]
pub(in crate::store) struct KnownRoutes {
    searched_at: Option<Instant>,
    names: Vec<String>,
}

impl Table {
    /// The part of a SELECT after FROM, for the next `limit` rows of a route that meet `condition`.
    fn page(&self, route: &Route, after: &Cursor, condition: &str, limit: usize) -> String {
        let Self { id, next_retry_at: next, .. } = self;
        let place = match &after.0 {
            Place::Start => "TRUE".to_owned(),
            Place::From(time) => format!("{next} >= {}", next.literal(*time)),
            Place::After(position) => self.due_index.after(&next.name, id, position, Direction::Ascending),
        };
        let order = self.due_index.order(&next.name, id, Direction::Ascending);
        format!("{} AND {place} AND {condition} ORDER BY {order} LIMIT {limit}", self.pending_on(route))
    }

    fn key_column(&self) -> &str {
        self.ordering.as_ref().map_or("NULL", |ordering| &ordering.stored_key)
    }

    fn pending_on(&self, route: &Route) -> String {
        let on_route = match (&self.destination, &route.0) {
            (None, _) => "TRUE".to_owned(),
            (Some(destination), None) => format!("{} IS NULL", destination.column),
            (Some(destination), Some(value)) => format!("{} = {}", destination.column, literal(value)),
        };
        format!("{} WHERE {} AND {on_route}", self.by_due_time(), self.is(Status::Pending))
    }
}

impl Store {
    /// The routes that may have pending rows. Those in `known` are always among them. The search for others is shared
    /// by all destinations, and is no older than `fresh_since`.
    pub async fn routes(&self, known: &[&str], fresh_since: Instant) -> Result<Vec<Route>> {
        let table = self.table();
        let Some(destination) = &table.destination else { return Ok(vec![Route(None)]) };
        let mut found = self.known_routes.lock().await;
        if found.searched_at.is_none_or(|at| at < fresh_since) {
            *found = KnownRoutes {
                searched_at: Some(Instant::now()),
                names: self.search_routes(&destination.column).await?,
            };
        }
        let names: BTreeSet<_> = found.names.iter().map(String::as_str).chain(known.iter().copied()).collect();
        let routes = names.into_iter().map(|name| Route(Some(name.to_owned())));
        Ok(destination.nullable.then_some(Route(None)).into_iter().chain(routes).collect())
    }

    async fn search_routes(&self, column: &str) -> Result<Vec<String>> {
        let (table, mut session) = (self.table(), self.pool.session().await?);
        let pending = format!("{} WHERE {}", table.by_due_time(), table.is(Status::Pending));
        let mut names: Vec<String> = Vec::new();
        while names.len() < MOST_ROUTES {
            let beyond = names.last().map_or("TRUE".to_owned(), |last| format!("{column} > {}", literal(last)));
            match session.row(&format!("SELECT MIN({column}) FROM {pending} AND {beyond}")).await?.text() {
                Some(name) => names.push(name),
                None => break,
            }
        }
        Ok(names)
    }

    pub async fn due_bounds(&self, route: &Route, now: Time) -> Result<DueBounds> {
        let table = self.table();
        let (next, not_held) = (&table.next_retry_at, format!("NOT {}", table.is_in(RowState::Held)));
        let first = |value: &str, condition: &str| {
            format!("(SELECT {value} FROM {})", table.page(route, &Cursor::default(), condition, 1))
        };
        let undated = match next.nullable {
            true => first(
                &format!("IFNULL({}, UTC_TIMESTAMP())", table.created_at),
                &format!("{next} IS NULL AND {not_held}"),
            ),
            false => "NULL".to_owned(),
        };
        let has_come = format!("{next} <= {}", time_literal(next.latest_wall(now)));
        let sql = format!(
            "SELECT {undated}, {}, (SELECT MAX({next}) FROM {} AND {has_come}), {}",
            first(&next.name, &format!("{has_come} AND {not_held}")),
            table.pending_on(route),
            first(&next.name, &format!("{next} > {}", next.literal(now))),
        );
        let mut cells = self.pool.session().await?.row(&sql).await?;
        let undated = cells.wall().map(|created| table.created_at.past(created, now));
        let [earliest, latest] = [cells.due_wall(), cells.due_wall()].map(|wall| Some(next.past(wall?, now)));
        let earliest = undated.into_iter().chain(earliest).min();
        Ok(DueBounds {
            // Nothing is known of the undated rows after the first.
            due: earliest.map(|earliest| (earliest, latest.filter(|_| undated.is_none()).unwrap_or(now))),
            upcoming: cells.wall().map(|wall| next.planned(wall, now)),
        })
    }

    /// The ids of up to `limit` due rows, and where to go on if there may be more.
    pub async fn due_page(&self, route: &Route, after: &Cursor, limit: usize) -> Result<(Vec<RowId>, Option<Cursor>)> {
        let (table, now) = (self.table(), self.now());
        let Table { id, next_retry_at: next, created_at, due_index, .. } = &*table;
        let due = format!("{next} <= {}", time_literal(next.latest_wall(now)));
        let due = if next.nullable { format!("({next} IS NULL OR {due})") } else { due };
        let page = table.page(route, after, &format!("{due} AND NOT {}", table.is_in(RowState::Held)), limit);
        let (key, tail) = (table.key_column(), due_index.tail_columns());
        let sql = format!("SELECT {id}, {key}, {created_at}, {next}{tail} FROM {page}");

        let (mut ids, mut cursor) = (Vec::new(), None);
        for (number, mut cells) in (1..).zip(self.pool.session().await?.rows(&sql).await?) {
            let (id, key) = (table.read_id(&mut cells)?, cells.bytes().map(OrderingKey));
            let created = cells.wall().map_or(now, |wall| created_at.past(wall, now));
            if number == limit {
                cursor = Some(Cursor::after(cells.due_wall(), due_index.read_tail(&mut cells), id.clone()));
            }
            if self.is_worth_a_claim(&id, key, created, now) {
                ids.push(id);
            }
        }
        Ok((ids, cursor))
    }

    /// Looks at `limit` rows that are not due by their `next_retry_at`, for those that have a head start and those
    /// whose lease has lapsed.
    pub async fn sweep_page(&self, route: &Route, after: &Cursor, limit: usize) -> Result<SweepPage> {
        let (table, now) = (self.table(), self.now());
        let Table { id, next_retry_at: next, created_at, updated_at, .. } = &*table;
        let (mut is_new, is_leased) = (table.is_in(RowState::New), table.is_in(RowState::Leased));
        // With no end, the sweep also finds the rows that a wrong zone puts hours ahead. Scheduled rows need one.
        let mut end = "TRUE".to_owned();
        if let Some(deliver_at) = &table.deliver_at {
            is_new += &format!(
                " AND ({deliver_at} IS NULL OR {deliver_at} <= {})",
                time_literal(deliver_at.latest_wall(now))
            );
            end = format!("{next} <= {}", time_literal(next.latest_wall(now + self.rules.head_start + SWEEP_SKEW)));
        }
        let sql = format!(
            "SELECT {id}, {next}, {created_at}, {is_new}, {is_leased}, {updated_at}, {}{} FROM {}",
            table.key_column(),
            table.due_index.tail_columns(),
            table.page(route, after, &end, limit)
        );
        let page = self.pool.session().await?.rows(&sql).await?;

        let mut swept = SweepPage::default();
        for (number, mut cells) in (1..).zip(page) {
            let (id, next_wall, created_wall) = (table.read_id(&mut cells)?, cells.wall(), cells.wall());
            let (is_new, is_leased, updated) =
                (cells.flag(), cells.flag(), cells.wall().map(|wall| updated_at.past(wall, now)));
            let created = created_wall.map_or(now, |wall| created_at.past(wall, now));
            let due_at = next_wall.map(|wall| next.planned(wall, updated.unwrap_or(created)));
            let lease_end = due_at.filter(|_| is_leased).map(|due_at| table.lease_end(due_at, created, updated));
            let delays = [
                next_wall.zip(created_wall).map(|(next, created)| table.first_delay(created, next, now)),
                due_at.zip(updated).map(|(due_at, updated)| due_at - updated),
            ];
            let has_head_start = delays.into_iter().flatten().any(|delay| self.rules.is_head_start(delay));
            let key = cells.bytes().map(OrderingKey);
            if (is_new && has_head_start) || lease_end.is_some_and(|end| end <= now) {
                swept.found.extend(self.is_worth_a_claim(&id, key, created, now).then(|| id.clone()));
            } else {
                swept.first_lease_end = swept.first_lease_end.into_iter().chain(lease_end).min();
            }
            if number == limit {
                swept.cursor = Some(Cursor::after(next_wall, table.due_index.read_tail(&mut cells), id));
            }
        }
        Ok(swept)
    }

    /// The newest rows that may go and have not been tried, by their `created_at`. It looks where a new row would be in the
    /// due index: with a head start, without one, and with no due time.
    pub async fn newest_untried(&self, route: &Route) -> Result<Vec<(Time, RowId)>> {
        let (table, now) = (self.table(), self.now());
        let Table { id, name, next_retry_at: next, .. } = &*table;
        let due_by = |time: Time| format!("{next} <= {}", time_literal(next.latest_wall(time + CLOCK_SLACK)));
        let mut places = vec![due_by(now), due_by(now + self.rules.head_start)];
        places.dedup();
        places.extend(next.nullable.then(|| format!("{next} IS NULL")));
        let (columns, rows) = (table.row_columns(), table.pending_on(route));
        let (is_new, newest_first) = (
            table.is_in(RowState::New),
            format!("ORDER BY {}", table.due_index.order(&next.name, id, Direction::Descending)),
        );
        let select = |place| {
            format!(
                "SELECT {columns} FROM ( \
                     SELECT {id} AS relay_id, {is_new} AS relay_new FROM {rows} AND {place} {newest_first} LIMIT {SEARCHED_FOR_UNTRIED} \
                 ) relay_page STRAIGHT_JOIN {name} ON {id} = relay_id WHERE relay_new {newest_first} LIMIT {MOST_UNTRIED};"
            )
        };

        let mut untried = BTreeSet::new();
        for mut cells in self.pool.session().await?.rows(&places.iter().map(select).collect::<String>()).await? {
            let row = table.read_row(&mut cells, now)?;
            if row.state == RowState::New && self.rules.judge(&row, now, None) == ClaimAction::Send {
                untried.insert((row.created_at, row.id));
            }
        }
        Ok(untried.into_iter().collect())
    }

    /// Each row's route. It reads uncommitted rows, because the binlog announces a row before it is visible.
    pub async fn routes_of(&self, ids: &[RowId]) -> Result<HashMap<RowId, Route>> {
        let table = self.table();
        let column = table.destination.as_ref().map_or("NULL", |destination| &destination.column);
        let sql = format!(
            "SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED; BEGIN; SELECT {0}, {column} FROM {1} WHERE {0} IN ({2}); COMMIT",
            table.id,
            table.by_id(),
            id_list(ids)
        );
        let rows = self.pool.session().await?.rows(&sql).await?;
        rows.into_iter().map(|mut cells| Ok((table.read_id(&mut cells)?, Route(cells.text())))).collect()
    }
}
