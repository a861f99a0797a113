//! Values on their way into SQL text and out of result rows.

use std::{fmt::Write, str::FromStr};

use chrono::{NaiveDate, NaiveDateTime};
use mysql_async::Value;

use super::{Error, Result};
use crate::row::{RowId, Time};

pub(super) fn identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// A literal for any text or bytes. Every session is utf8mb4 with backslash escapes on.
pub(super) fn literal(value: impl AsRef<[u8]>) -> String {
    Value::Bytes(value.as_ref().to_vec()).as_sql(false)
}

pub(super) fn time_literal(wall: NaiveDateTime) -> String {
    format!("TIMESTAMP'{}'", wall.format("%Y-%m-%d %H:%M:%S%.6f"))
}

pub(super) fn id_literal(id: &RowId) -> String {
    id_list([id])
}

/// The inside of `IN (…)`. With no ids it matches nothing.
pub(super) fn id_list<'a>(ids: impl IntoIterator<Item = &'a RowId>) -> String {
    let mut list = String::new();
    for id in ids {
        let _ = match id {
            RowId::Integer(id) => write!(list, "{id},"),
            RowId::Text(id) => write!(list, "{},", literal(id.as_bytes())),
            RowId::Binary(id) => write!(list, "x'{}',", hex::encode(id)),
        };
    }
    if list.pop().is_none() { "NULL".to_owned() } else { list }
}

/// A result row, read from left to right. A NULL, or a value that is not of the type asked for, is `None`.
pub(super) struct Cells(std::vec::IntoIter<Option<Value>>);

impl From<mysql_async::Row> for Cells {
    fn from(row: mysql_async::Row) -> Self {
        Self(row.unwrap_raw().into_iter())
    }
}

impl Cells {
    pub fn bytes(&mut self) -> Option<Vec<u8>> {
        match self.0.next()?? {
            Value::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn text(&mut self) -> Option<String> {
        Some(
            String::from_utf8(self.bytes()?)
                .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
        )
    }

    pub fn number<T: FromStr>(&mut self) -> Option<T> {
        self.text()?.parse().ok()
    }

    pub fn flag(&mut self) -> bool {
        self.bytes().is_some_and(|value| value == b"1")
    }

    /// A server variable that is a number on some servers and a word on others, as `read_only` is from MariaDB 12 on.
    pub fn is_on(&mut self) -> bool {
        self.bytes().is_some_and(|value| value != b"0" && value != b"OFF")
    }

    /// A DATETIME as it stands. A zero date is `None`.
    pub fn wall(&mut self) -> Option<NaiveDateTime> {
        parse_wall(&self.bytes()?)
    }

    /// A due time. A zero date sorts first in the index, so it is long past rather than absent.
    pub fn due_wall(&mut self) -> Option<NaiveDateTime> {
        Some(parse_wall(&self.bytes()?).unwrap_or_default())
    }

    /// The value of `UTC_TIMESTAMP(6)`.
    pub fn utc(&mut self) -> Result<Time> {
        self.wall()
            .map(|wall| wall.and_utc())
            .ok_or_else(|| Error::Unavailable("the server's clock is unreadable".into()))
    }
}

/// Reads `2027-01-31 23:59:59.123` by position. The driver's regular expression and chrono's parser show in a profile.
fn parse_wall(text: &[u8]) -> Option<NaiveDateTime> {
    let number = |from: usize, to: usize| {
        (from..to).try_fold(0, |sum, at| {
            Some(sum * 10 + text.get(at).map_or(Some(0), |digit| char::from(*digit).to_digit(10))?)
        })
    };
    let date = NaiveDate::from_ymd_opt(number(0, 4)? as i32, number(5, 7)?, number(8, 10)?)?;
    date.and_hms_micro_opt(number(11, 13)?, number(14, 16)?, number(17, 19)?, number(20, 26)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_switch_is_read_as_a_number_or_a_word() {
        let is_on = |text: &str| Cells(vec![Some(Value::from(text))].into_iter()).is_on();
        assert_eq!(["0", "OFF"].map(is_on), [false; 2]);
        assert_eq!(["1", "ON", "NO_LOCK", "NO_LOCK_NO_ADMIN"].map(is_on), [true; 4]);
    }

    #[test]
    fn a_datetime_of_any_precision_is_read_and_a_zero_date_is_not() {
        let read = |text: &str| parse_wall(text.as_bytes()).map(|wall| wall.to_string());
        for text in ["2027-01-31 23:59:58", "2027-01-31 23:59:58.120", "0001-12-01 00:00:00.000001"] {
            assert_eq!(read(text).as_deref(), Some(text));
        }
        assert_eq!(read("2027-01-31 23:59:58.5").as_deref(), Some("2027-01-31 23:59:58.500"));
        assert_eq!(["0000-00-00 00:00:00", "2027-02-31 00:00:00", "soon", ""].map(read), [const { None }; 4]);
    }
}
