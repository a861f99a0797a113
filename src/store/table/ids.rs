//! The kinds of primary key, read from a result row, a command line or the binlog.

use mysql_async::Value;

use crate::{row::RowId, store::table::schema::Column};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IdType {
    Integer {
        bits: u32,
        unsigned: bool,
    },
    Text,
    /// With the length that BINARY pads to, or 0.
    Binary(usize),
    /// MariaDB's own type: text in SQL, reordered bytes in the binlog.
    Uuid,
}

impl IdType {
    pub(in crate::store) fn of(column: &Column) -> Option<Self> {
        Some(match column.type_name() {
            "char" | "varchar" => Self::Text,
            "binary" => Self::Binary(column.size()?),
            "varbinary" => Self::Binary(0),
            "uuid" => Self::Uuid,
            _ => Self::Integer { bits: column.integer_bits()?, unsigned: column.is_unsigned() },
        })
    }

    pub(in crate::store) fn read(self, bytes: Vec<u8>) -> Option<RowId> {
        match self {
            Self::Binary(_) => Some(RowId::Binary(bytes.into())),
            _ => self.parse(std::str::from_utf8(&bytes).ok()?),
        }
    }

    /// The reverse of [`RowId`]'s `Display`. A binary id may also be written as a UUID.
    pub fn parse(self, text: &str) -> Option<RowId> {
        match self {
            Self::Integer { .. } => text.parse().ok().map(RowId::Integer),
            Self::Text | Self::Uuid => Some(RowId::Text(text.into())),
            Self::Binary(_) => {
                hex::decode(text.trim_start_matches("0x").replace('-', "")).ok().map(|id| RowId::Binary(id.into()))
            }
        }
    }

    pub fn read_binlog(self, value: &Value) -> Option<RowId> {
        match (self, value) {
            // The binlog need not say that a column is unsigned, and the decoder drops a MEDIUMINT's sign.
            (Self::Integer { bits, unsigned }, Value::Int(id)) => {
                let lowest = if unsigned { 0 } else { -(1 << (bits - 1)) };
                Some(RowId::Integer((i128::from(*id) - lowest).rem_euclid(1 << bits) + lowest))
            }
            (Self::Integer { .. }, Value::UInt(id)) => Some(RowId::Integer((*id).into())),
            (Self::Text, Value::Bytes(id)) => self.read(id.clone()),
            // It leaves out the trailing zeros of a BINARY.
            (Self::Binary(length), Value::Bytes(id)) => {
                let mut id = id.clone();
                id.resize(length.max(id.len()), 0);
                self.read(id)
            }
            _ => None,
        }
    }
}
