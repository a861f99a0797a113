//! An error that knows its fix.

use std::fmt::Display;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{what}; {fix}")]
pub struct Problem {
    pub what: String,
    pub fix: String,
}

impl Problem {
    /// Puts more of a field's path before it.
    pub fn prefixed(self, prefix: impl Display) -> Self {
        Self { what: format!("{prefix}{}", self.what), ..self }
    }
}

/// Two format strings with their arguments, as in `problem!("{} is empty", key; "set it")`.
macro_rules! problem {
    ($($what:expr),+; $($fix:expr),+ $(,)?) => {
        $crate::problem::Problem { what: format!($($what),+), fix: format!($($fix),+) }
    };
}
pub(crate) use problem;
