//! Pages along an index by the values of the last row read, so that a page costs the same wherever it lies.

use std::fmt;

use crate::{
    row::RowId,
    store::sql::{Cells, id_literal, literal},
};

/// An index that starts with the columns that a query needs. Names are quoted.
#[derive(Debug, Clone)]
pub(in crate::store) struct SortedIndex {
    pub name: String,
    /// Its further columns, which order the rows before the id does.
    pub tail: Vec<String>,
}

/// A row's place in a [`SortedIndex`]. The values are SQL literals, or `None` for NULL.
#[derive(Debug, Clone)]
pub(in crate::store) struct Position {
    pub first: Option<String>,
    pub tail: Vec<Option<String>>,
    pub id: RowId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum Direction {
    Ascending,
    Descending,
}

impl Direction {
    pub fn keyword(self) -> &'static str {
        if self == Self::Ascending { "ASC" } else { "DESC" }
    }

    /// The condition that a row's id comes after `last`.
    pub fn id_after(self, id: &str, last: &RowId) -> String {
        format!("{id} {} {}", if self == Self::Ascending { ">" } else { "<" }, id_literal(last))
    }
}

impl fmt::Display for SortedIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl SortedIndex {
    /// What follows ORDER BY. `first` is the first column whose value the query leaves open.
    pub fn order(&self, first: &str, id: &str, direction: Direction) -> String {
        let columns = [first].into_iter().chain(self.tail.iter().map(String::as_str)).chain([id]);
        columns.map(|column| format!("{column} {}", direction.keyword())).collect::<Vec<_>>().join(", ")
    }

    /// The end of a select list, for [`SortedIndex::read_tail`].
    pub fn tail_columns(&self) -> String {
        self.tail.iter().map(|column| format!(", {column}")).collect()
    }

    pub fn read_tail(&self, cells: &mut Cells) -> Vec<Option<String>> {
        self.tail.iter().map(|_| cells.bytes().map(literal)).collect()
    }

    /// The condition that a row comes after `position`. NULL sorts first.
    pub fn after(&self, first: &str, id: &str, position: &Position, direction: Direction) -> String {
        let tail = self.tail.iter().map(String::as_str).zip(&position.tail);
        let columns = [(first, &position.first)].into_iter().chain(tail);
        columns.rfold(direction.id_after(id, &position.id), |rest, (column, value)| match (value, direction) {
            (Some(value), Direction::Ascending) => format!("({column} > {value} OR ({column} = {value} AND {rest}))"),
            (None, Direction::Ascending) => format!("({column} IS NOT NULL OR ({column} IS NULL AND {rest}))"),
            (Some(value), Direction::Descending) => {
                format!("({column} IS NULL OR {column} < {value} OR ({column} = {value} AND {rest}))")
            }
            (None, Direction::Descending) => format!("({column} IS NULL AND {rest})"),
        })
    }
}
