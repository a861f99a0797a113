//! Which rows an operator means, as SQL.

use crate::{
    row::{Cause, Status, Time},
    store::{
        sql::literal,
        table::{Table, time_column::TimeColumn},
    },
};

/// A row's age runs from its creation, or from its `deliver_at` if that is later.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    pub cause: Option<Cause>,
    pub before: Option<Time>,
    pub since: Option<Time>,
    pub ended_since: Option<Time>,
    pub destination: Option<DestinationFilter>,
    /// Columns of the load query, and the texts that they must have.
    pub loaded: Vec<(String, String)>,
    /// For each status, in place of [`MOST_ROWS_READ`](crate::store::MOST_ROWS_READ).
    pub most_rows_read: Option<usize>,
}

#[derive(Debug, Clone)]
pub struct DestinationFilter {
    pub name: String,
    /// Whether it also gets the rows that name no destination.
    pub is_default: bool,
}

impl Table {
    pub fn failed_and_expired_share_a_word(&self) -> bool {
        self.statuses.failed.eq_ignore_ascii_case(&self.statuses.expired)
    }

    /// All of the filter but the load query's columns.
    pub fn matches(&self, status: Status, filter: &Filter) -> String {
        let Self { created_at, updated_at, .. } = self;
        let mut parts = vec![self.is(status), self.created_within(status, filter)];
        if self.failed_and_expired_share_a_word() && matches!(status, Status::Failed | Status::Expired) {
            parts.push(format!("{} = {}", self.has_cause(Cause::Expired), status == Status::Expired));
        }
        parts.extend(filter.cause.map(|cause| self.has_cause(cause)));
        if let Some((time, at)) = filter.before.zip(self.deliver_at.as_ref()) {
            parts.push(format!("({at} IS NULL OR {at} < {})", at.literal(time)));
        }
        if let Some((time, at)) = filter.since.zip(self.age_by_deliver_at(status)) {
            parts.push(format!("({created_at} >= {} OR {at} >= {})", created_at.literal(time), at.literal(time)));
        }
        parts.extend(filter.ended_since.map(|time| match status {
            Status::Pending => "FALSE".to_owned(),
            _ => format!("{updated_at} >= {}", updated_at.literal(time)),
        }));
        parts.extend(filter.destination.as_ref().map(|destination| self.goes_to(destination)));
        parts.join(" AND ")
    }

    /// The part of the filter that is a range of an index on `created_at`.
    pub fn created_within(&self, status: Status, filter: &Filter) -> String {
        let since = filter.since.filter(|_| self.age_by_deliver_at(status).is_none());
        let bound = |operator, time: Option<Time>| {
            time.map_or("TRUE".to_owned(), |time| {
                format!("{} {operator} {}", self.created_at, self.created_at.literal(time))
            })
        };
        format!("{} AND {}", bound(">=", since), bound("<", filter.before))
    }

    /// No index has `deliver_at`, and there are too many sent rows to read them all.
    fn age_by_deliver_at(&self, status: Status) -> Option<&TimeColumn> {
        self.deliver_at.as_ref().filter(|_| status != Status::Sent)
    }

    /// As [`Cause::of`].
    fn has_cause(&self, cause: Cause) -> String {
        format!("(SUBSTRING_INDEX(SUBSTRING_INDEX({}, ':', 1), ' ', 1) <=> '{cause}')", self.last_error)
    }

    /// As the routing reads the column.
    pub fn goes_to(&self, DestinationFilter { name, is_default }: &DestinationFilter) -> String {
        let column = self.destination.as_ref().map_or("NULL", |destination| &destination.column);
        let named = format!("LOWER(RTRIM(IFNULL({column}, '')))");
        format!("({named} = {} OR ({is_default} AND {named} = ''))", literal(name.to_ascii_lowercase()))
    }
}
