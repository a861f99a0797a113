//! What `doctor` found, and how it is printed.

use std::fmt::Display;

use serde::Serialize;

use crate::{
    cli::{
        Exit,
        output::{Report, table},
    },
    problem::Problem,
    store,
};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// It could not be checked.
    Skipped,
    /// Rows are delivered, but not as well as they could be.
    Warning,
    Error,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    level: Level,
    detail: String,
    fix: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Findings {
    errors: usize,
    warnings: usize,
    checks: Vec<Finding>,
}

impl Findings {
    pub fn ok(&mut self, check: &str, detail: impl Display) {
        self.add(Level::Ok, check, detail, None);
    }

    pub fn skip(&mut self, check: &str, why: impl Display) {
        self.add(Level::Skipped, check, why, None);
    }

    pub fn warn(&mut self, check: &str, detail: impl Display, fix: impl Display) {
        self.problem(Level::Warning, check, detail, fix);
    }

    pub fn fail(&mut self, check: &str, detail: impl Display, fix: impl Display) {
        self.problem(Level::Error, check, detail, fix);
    }

    pub fn problem(&mut self, level: Level, check: &str, detail: impl Display, fix: impl Display) {
        self.add(level, check, detail, Some(fix.to_string()));
    }

    /// Records each problem of an error.
    pub fn explained<T>(&mut self, check: &str, result: Result<T, impl Into<anyhow::Error>>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error.into(),
        };
        let mut context = String::new();
        for cause in error.chain() {
            let problems = match cause.downcast_ref::<store::Error>() {
                Some(error) => error.problems(),
                None => cause.downcast_ref::<Problem>().into_iter().cloned().collect(),
            };
            if !problems.is_empty() {
                problems
                    .into_iter()
                    .for_each(|Problem { what, fix }| self.fail(check, format!("{context}{what}"), fix));
                return None;
            }
            context += &format!("{cause}: ");
        }
        self.fail(check, format!("{error:#}"), "correct that, and run doctor again");
        None
    }

    fn add(&mut self, level: Level, check: &str, detail: impl Display, fix: Option<String>) {
        self.errors += usize::from(level == Level::Error);
        self.warnings += usize::from(level == Level::Warning);
        self.checks.push(Finding { check: check.to_owned(), level, detail: detail.to_string(), fix });
    }

    pub fn exit(&self) -> Exit {
        match (self.errors, self.warnings) {
            (0, 0) => Exit::Done,
            (0, _) => Exit::Incomplete,
            _ => Exit::Failed,
        }
    }
}

impl Report for Findings {
    fn text(&self) -> String {
        let mut lines = Vec::new();
        for Finding { check, level, detail, fix } in &self.checks {
            let level = match level {
                Level::Ok => "ok",
                Level::Skipped => "skipped",
                Level::Warning => "WARNING",
                Level::Error => "ERROR",
            };
            lines.push([level, check.as_str(), detail.as_str()]);
            lines.extend(fix.as_deref().map(|fix| ["", "  fix:", fix]));
        }
        format!("{}\n\nerrors: {}, warnings: {}", table(lines), self.errors, self.warnings)
    }
}
