//! Finds the rows that pass a filter, and reads no more than a set number of rows to do so.

use std::cmp::Reverse;

use crate::{
    row::{Row, RowId, Status, Time},
    store::{COUNT_LIMIT, Filter, Result, RowScan, Store, admin::find::ScannedRow, table::keyset::Direction},
};

/// Of each status.
pub const MOST_ROWS_READ: usize = 1_000_000;
const SMALLEST_PAGE: usize = 100;
const LARGEST_PAGE: usize = 50_000;
const IDS_AT_ONCE: usize = 2000;

pub struct Found<T> {
    pub rows: Vec<T>,
    /// Set if the limit on rows read ended the search, so that more rows may match.
    pub cutoff: Option<Cutoff>,
}

pub struct Cutoff {
    pub status: Status,
    pub rows_read: usize,
    /// When the last row that was read was created.
    pub reached: Option<Time>,
}

struct Search<'a> {
    status: Status,
    filter: &'a Filter,
    direction: Direction,
    wanted: usize,
    /// Older rows are of no use, because enough newer ones have been found.
    floor: Option<Time>,
}

impl Store {
    /// The ids of up to `limit` rows, oldest first.
    pub async fn oldest(&self, status: Status, filter: &Filter, limit: usize) -> Result<Found<RowId>> {
        let search = Search { status, filter, direction: Direction::Ascending, wanted: limit, floor: None };
        let Found { rows, cutoff } = self.search(search).await?;
        Ok(Found { rows: rows.into_iter().map(|row| row.id).collect(), cutoff })
    }

    /// Newest first.
    pub async fn newest(&self, statuses: &[Status], filter: &Filter, limit: usize) -> Result<Found<Row>> {
        let (mut newest, mut cutoffs) = (Vec::<ScannedRow>::new(), Vec::new());
        // The sent rows last: they are the most, and the others' floor may spare reading them.
        for status in [Status::Pending, Status::Failed, Status::Expired, Status::Sent] {
            if statuses.contains(&status) {
                let floor = newest.last().filter(|_| newest.len() == limit).map(|row| row.created_at);
                let found = self
                    .search(Search { status, filter, direction: Direction::Descending, wanted: limit, floor })
                    .await?;
                cutoffs.extend(found.cutoff);
                newest.extend(found.rows);
                newest.sort_by_cached_key(|row| Reverse((row.created_at, row.id.clone())));
                // A row may have moved from one status to the next between two reads.
                newest.dedup_by(|later, earlier| later.id == earlier.id);
                newest.truncate(limit);
            }
        }
        let (table, mut rows) = (self.table(), Vec::new());
        for part in newest.chunks(IDS_AT_ONCE) {
            let ids = part.iter().map(|row| &row.id);
            rows.extend(self.read_rows(&format!("{} WHERE {}", table.by_id(), table.has_id(ids))).await?);
        }
        rows.retain(|row| row.status.is_some_and(|status| statuses.contains(&status)));
        rows.sort_by_cached_key(|row| Reverse((row.created_at, row.id.clone())));
        Ok(Found { rows, cutoff: cutoffs.into_iter().max_by_key(|cutoff| cutoff.reached) })
    }

    async fn search(
        &self,
        Search { status, filter, direction, wanted, floor }: Search<'_>,
    ) -> Result<Found<ScannedRow>> {
        let mut found = Found { rows: Vec::new(), cutoff: None };
        if wanted == 0 || (status == Status::Pending && filter.ended_since.is_some()) {
            return Ok(found);
        }
        let (table, most_read) = (self.table(), filter.most_rows_read.unwrap_or(MOST_ROWS_READ));
        let (matches, in_range) = (table.matches(status, filter), table.created_within(status, filter));
        let (mut scan, mut page_size) = if !table.purge_index_has_status && self.is_few(status, most_read).await? {
            // The server reads them all for each page, so one page must do.
            let page_size = if filter.loaded.is_empty() { wanted } else { most_read };
            (RowScan::along_due_index(status, matches.clone(), &table), page_size)
        } else {
            let condition = match &table.purge_index {
                _ if table.purge_index_has_status => format!("{} AND {in_range}", table.is(status)),
                Some(_) => in_range,
                None => "TRUE".to_owned(),
            };
            (RowScan::new(status, condition, table.purge_index.clone()), wanted.clamp(SMALLEST_PAGE, LARGEST_PAGE))
        };
        scan.direction = direction;

        let mut rows_read = 0;
        loop {
            let mut page = self.next_page(&mut scan, &matches, page_size.min(most_read - rows_read)).await?;
            let reached = page.last().filter(|_| scan.goes_by_age()).map(|row| row.created_at);
            (rows_read, page_size) = (rows_read + page.len(), (page_size * 2).min(LARGEST_PAGE));
            page.retain(|row| row.is_wanted);
            let mut candidates = page.into_iter();
            while candidates.len() > 0 && found.rows.len() < wanted {
                let mut part: Vec<_> = candidates.by_ref().take(IDS_AT_ONCE).collect();
                self.retain_by_loaded_columns(&mut part, filter).await?;
                found.rows.extend(part);
            }
            found.rows.truncate(wanted);
            if scan.is_finished || found.rows.len() == wanted || reached.is_some_and(|time| Some(time) < floor) {
                return Ok(found);
            }
            if rows_read == most_read {
                return Ok(Found { cutoff: Some(Cutoff { status, rows_read, reached }), ..found });
            }
        }
    }

    /// Whether it is best to read all rows of this status. Going by age alone soon finds sent rows, but not rare ones.
    async fn is_few(&self, status: Status, most_read: usize) -> Result<bool> {
        let limit = if status == Status::Sent { COUNT_LIMIT.min(most_read as u64) } else { most_read as u64 };
        Ok(self.count_up_to(&self.table().is(status), limit).await? < limit)
    }

    async fn retain_by_loaded_columns(&self, rows: &mut Vec<ScannedRow>, filter: &Filter) -> Result<()> {
        if !filter.loaded.is_empty() {
            let matching = self.load_columns(rows.iter().map(|row| &row.id), &[], &filter.loaded).await?;
            rows.retain(|row| matching.contains_key(&row.id));
        }
        Ok(())
    }
}
