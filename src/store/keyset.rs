//! Pages along an index by the values of the last row read, so that a page costs the same wherever it lies.

use std::fmt;

use super::sql::{Cells, id_literal, literal};
use crate::row::RowId;

/// An index that starts with the columns that a query needs. Names are quoted.
#[derive(Debug, Clone)]
pub(super) struct SortedIndex {
    pub name: String,
    /// Its further columns, which order the rows before the id does.
    pub tail: Vec<String>,
}

/// A row's place in a [`SortedIndex`]. The values are SQL literals, or `None` for NULL.
#[derive(Debug, Clone)]
pub(super) struct Position {
    pub first: Option<String>,
    pub tail: Vec<Option<String>>,
    pub id: RowId,
}

impl fmt::Display for SortedIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl SortedIndex {
    /// What follows ORDER BY. `first` is the first column whose value the query leaves open.
    pub fn order(&self, first: &str, id: &str, direction: &str) -> String {
        let columns = [first].into_iter().chain(self.tail.iter().map(String::as_str)).chain([id]);
        columns.map(|column| format!("{column} {direction}")).collect::<Vec<_>>().join(", ")
    }

    /// The end of a select list, for [`SortedIndex::read_tail`].
    pub fn tail_columns(&self) -> String {
        self.tail.iter().map(|column| format!(", {column}")).collect()
    }

    pub fn read_tail(&self, cells: &mut Cells) -> Vec<Option<String>> {
        self.tail.iter().map(|_| cells.bytes().map(literal)).collect()
    }

    /// The condition that a row comes after `position`. NULL sorts first.
    pub fn after(&self, first: &str, id: &str, position: &Position) -> String {
        let tail = self.tail.iter().map(String::as_str).zip(&position.tail);
        let later_id = format!("{id} > {}", id_literal(&position.id));
        [(first, &position.first)].into_iter().chain(tail).rfold(later_id, |rest, (column, value)| match value {
            Some(value) => format!("({column} > {value} OR ({column} = {value} AND {rest}))"),
            None => format!("({column} IS NOT NULL OR ({column} IS NULL AND {rest}))"),
        })
    }
}
