//! What the load query returned for one row.

use std::sync::Arc;

use super::{Cause, Failure, Fault};

#[derive(Debug, Clone)]
pub struct Source {
    pub columns: Arc<[String]>,
    pub values: Vec<Option<Vec<u8>>>,
}

impl Source {
    pub fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|name| name == column)
    }

    /// `None` if the column is absent or NULL.
    pub fn bytes(&self, column: &str) -> Option<&[u8]> {
        self.values.get(self.columns.iter().position(|name| name == column)?)?.as_deref()
    }

    pub fn text(&self, column: &str) -> Result<Option<&str>, Failure> {
        self.bytes(column)
            .map(std::str::from_utf8)
            .transpose()
            .map_err(|_| Cause::BadMessage.because(Fault::Permanent, format!("`{column}` is not UTF-8 text")))
    }

    pub fn size(&self) -> usize {
        self.values.iter().flatten().map(Vec::len).sum()
    }

    pub fn kind(&self) -> Option<&str> {
        self.text("kind").ok().flatten()
    }
}
