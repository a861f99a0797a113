//! An error that knows its fix.

#[derive(Debug, Clone, thiserror::Error)]
#[error("{what}; {fix}")]
pub struct Problem {
    pub what: String,
    pub fix: String,
}

/// Two format strings with their arguments, as in `problem!("{} is empty", key; "set it")`.
macro_rules! problem {
    ($($what:expr),+; $($fix:expr),+ $(,)?) => {
        $crate::problem::Problem { what: format!($($what),+), fix: format!($($fix),+) }
    };
}
pub(crate) use problem;
