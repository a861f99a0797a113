//! What commands print: tables for people, JSON for scripts. No text from the database can steer the terminal.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::Duration,
};

use comfy_table::{Table, presets::NOTHING};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

/// A command's result.
pub trait Report: Serialize {
    fn text(&self) -> String;
}

impl Format {
    pub fn print(self, report: &impl Report) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string_pretty(report)? } else { report.text() };
        print_escaped(&text)
    }
}

/// A reader that has gone, as `head` does, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// For a text that has parts from the database.
pub fn print_escaped(text: &str) -> anyhow::Result<()> {
    print(&escape_lines(text))
}

/// Says something on standard error, apart from the result.
pub fn remark(text: &str) {
    let _ = writeln!(io::stderr(), "{}", escape_lines(text));
}

fn escape_lines(text: &str) -> String {
    text.lines().map(escape).collect::<Vec<_>>().join("\n")
}

/// Writes control characters, and those that turn the text's direction, as JSON would.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let turns = matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        let _ = match character {
            '\n' => escaped.write_str("\\n"),
            _ if character.is_control() || turns => write!(escaped, "\\u{:04x}", u32::from(character)),
            _ => escaped.write_char(character),
        };
    }
    escaped
}

/// Aligned columns, one line a row.
pub fn table<Line: IntoIterator<Item: AsRef<str>>>(lines: impl IntoIterator<Item = Line>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING);
    for line in lines {
        table.add_row(line.into_iter().map(|cell| escape(cell.as_ref())));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// The text as it can be pasted into a shell.
pub fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
        text.to_owned()
    } else if text.contains('\'') && !text.contains(['"', '$', '`', '\\', '!']) {
        format!("\"{text}\"")
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// Cuts a text that would make a table too wide.
pub fn shorten(text: &str, most_characters: usize) -> String {
    match text.char_indices().nth(most_characters) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Drawn on standard error, and only if that is a terminal.
pub fn progress(verb: &'static str, total: Option<usize>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total as u64), "{msg} {wide_bar} {human_pos}/{human_len} rows, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {msg} {human_pos} rows"),
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = bar.with_style(style).with_message(verb).with_finish(indicatif::ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}
