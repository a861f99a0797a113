//! What the checker counted, and the promises that it found broken.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};

use crate::chaos::history::{History, RowId};

pub struct Report {
    heading: String,
    counts: BTreeMap<String, usize>,
    violations: BTreeMap<&'static str, Vec<(Option<RowId>, String)>>,
}

impl Report {
    pub fn new(history: &History) -> Self {
        let heading = format!("server {}, {} s", history.server, history.duration.as_secs());
        Self { heading, counts: BTreeMap::new(), violations: BTreeMap::new() }
    }

    pub fn tally(&mut self, what: impl Into<String>) {
        *self.counts.entry(what.into()).or_default() += 1;
    }

    pub fn violation(&mut self, what: &'static str, row: Option<RowId>, detail: impl Display) {
        self.violations.entry(what).or_default().push((row, detail.to_string()));
    }

    pub fn require(&mut self, holds: bool, otherwise: &'static str, row: RowId) {
        if !holds {
            self.violation(otherwise, Some(row), "");
        }
    }

    pub fn count(&self, what: &str) -> usize {
        self.counts.get(what).copied().unwrap_or_default()
    }

    pub fn is_clean(&self) -> bool {
        self.violations.is_empty()
    }

    /// The whole story of the first case of each violation.
    pub fn evidence(&self, history: &History) -> String {
        let mut text = String::new();
        for (what, cases) in &self.violations {
            let (row, detail) = &cases[0];
            let story = row.map(|row| story(history, row)).unwrap_or_default();
            writeln!(text, "\n{what} {detail}\n{story}").expect("write to a string");
        }
        text
    }
}

fn story(history: &History, row: RowId) -> String {
    let write = history.writes.get(&row);
    let mut events: Vec<_> = write.iter().map(|write| (write.inserted_at, format!("{write:?}"))).collect();
    events.extend(history.changes.get(&row).into_iter().flatten().map(|change| (change.at, format!("{change:?}"))));
    events.extend(history.requests.get(&row).into_iter().flatten().map(|request| (request.at, format!("{request:?}"))));
    let times = || events.iter().map(|(time, _)| *time);
    if let Some((first, last)) = times().min().zip(times().max()) {
        let faults = history.faults.iter().filter(|fault| fault.overlaps(first, last));
        events.extend(faults.map(|fault| (fault.from, format!("{fault:?}"))));
    }
    events.sort();

    let mut lines: Vec<_> = events.into_iter().map(|(_, event)| event).collect();
    let mention = format!("row={row} ");
    for (slot, log) in &history.logs {
        lines.extend(log.lines().filter(|line| line.contains(&mention)).map(|line| format!("relay {slot}: {line}")));
    }
    format!("  row {row}\n  {}", lines.join("\n  "))
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.heading)?;
        for (what, count) in &self.counts {
            writeln!(f, "{count:>8}  {what}")?;
        }
        for (what, cases) in &self.violations {
            writeln!(f, "{:>8}  VIOLATION: {what}", cases.len())?;
        }
        Ok(())
    }
}
