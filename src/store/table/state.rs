//! How the columns spell each [`RowState`]: once for reading a row, and once for asking the server.

use crate::{
    row::{ACCEPTED_MARK, Cause, RowState, SLOW_LANE_MARK, Status},
    store::{RowScan, Store, sql::literal, table::Table},
};

impl RowState {
    /// `last_error` is `None` if it is NULL, blank, or only lists devices. `zone_mark` starts it in a row held under today's zone.
    pub fn decode(status: Option<Status>, retry_count: u32, last_error: Option<&str>, zone_mark: &str) -> Self {
        let code = last_error.and_then(|text| text.split(':').next());
        match code {
            _ if status != Some(Status::Pending) => Self::Ended,
            None if retry_count == 0 => Self::New,
            None => Self::Leased,
            _ if last_error.is_some_and(|text| text.starts_with(zone_mark)) => Self::Held,
            // It was held under another zone.
            Some(code) if code == Cause::ZoneMismatch.code() && retry_count == 0 => Self::New,
            Some(code) if code == Cause::Blocked.code() => Self::Blocked,
            Some(code) if code.ends_with(SLOW_LANE_MARK) => Self::SlowLane,
            Some(_) => Self::Waiting,
        }
    }
}

impl Store {
    /// The pending rows that are in this state.
    pub fn rows_in(&self, state: RowState) -> RowScan {
        let table = self.table();
        let condition = format!("{} AND {}", table.is(Status::Pending), table.is_in(state));
        RowScan::along_due_index(Status::Pending, condition, &table)
    }
}

impl Table {
    /// The condition that a pending row is in this state. It is never NULL.
    pub fn is_in(&self, state: RowState) -> String {
        let Self { retry_count, last_error, zone_mark, .. } = self;
        let (mark, length) = (literal(ACCEPTED_MARK), ACCEPTED_MARK.len());
        let no_error =
            format!("(IFNULL(CHAR_LENGTH(TRIM({last_error})), 0) = 0 OR LEFT({last_error}, {length}) = {mark})");
        let retries = format!("IFNULL({retry_count}, 0)");
        let code = format!("SUBSTRING_INDEX({last_error}, ':', 1)");
        let has_code = |cause: Cause| format!("{code} <=> '{cause}'");
        let is_held = format!("(LEFT({last_error}, {}) <=> {})", zone_mark.chars().count(), literal(zone_mark));
        let condition = match state {
            RowState::Ended => "FALSE".to_owned(),
            RowState::New => {
                format!("{retries} <= 0 AND ({no_error} OR ({} AND NOT {is_held}))", has_code(Cause::ZoneMismatch))
            }
            RowState::Leased => format!("{retries} > 0 AND {no_error}"),
            RowState::Held => is_held,
            RowState::Blocked => has_code(Cause::Blocked),
            RowState::SlowLane => format!("RIGHT({code}, {}) <=> {}", SLOW_LANE_MARK.len(), literal(SLOW_LANE_MARK)),
            RowState::Waiting => {
                let others = [RowState::New, RowState::Leased, RowState::Held, RowState::Blocked, RowState::SlowLane];
                format!("NOT ({})", others.map(|state| self.is_in(state)).join(" OR "))
            }
        };
        format!("({condition})")
    }
}
