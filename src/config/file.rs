//! Reads TOML so that every error names the key, and the line or the environment variable.
//!
//! No error quotes a line of the file: it may hold a password. Overrides go into `toml`'s own parse tree, which keeps
//! each key's line.

use std::{ffi::OsString, ops::Range, path::Path};

use anyhow::{Context, anyhow, bail};
use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use crate::problem::problem;

const PREFIX: &str = "OUTBOX_RELAY_";
/// Of a key file, a PEM block, a URL and a webhook secret.
const SIGNS_OF_A_SECRET: [&str; 4] = ["{", "-----", ":/", "whsec_"];

/// A UTF-8 file's text, without the byte order mark that some editors add.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let bytes = std::fs::read(path).with_context(|| match path.display().to_string() {
        name if SIGNS_OF_A_SECRET.iter().any(|sign| name.contains(sign)) => {
            "this must be a file's path, but looks like what the file should hold; put it in a file".to_owned()
        }
        name => format!("cannot read {name}"),
    })?;
    let text =
        String::from_utf8(bytes).map_err(|_| problem!("{} is not UTF-8 text", path.display(); "save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    parse_toml(path, &read_text(path)?, [])
}

pub fn parse_toml<T: DeserializeOwned>(
    path: &Path,
    text: &str,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
) -> anyhow::Result<T> {
    let overrides = overrides(environment)?;
    // An override's span lies past the file's end, by its position in `overrides`.
    let first_override = text.len() + 1;
    let place = |span: Option<Range<usize>>| match span.map(|span| span.start) {
        Some(start) if start >= first_override => overrides[start - first_override].variable.clone(),
        Some(start) => format!("{}, line {}", path.display(), line_of(text, start)),
        None => path.display().to_string(),
    };

    let mut document = DeTable::parse(text).map_err(|error| {
        let line = error.span().and_then(|span| text.lines().nth(line_of(text, span.start) - 1)).unwrap_or_default();
        let key = key_on(line).map(|key| format!("{key}: ")).unwrap_or_default();
        anyhow!(
            "{}: {key}not valid TOML: {}{}",
            place(error.span()),
            error.message(),
            lookalike_in(line).unwrap_or_default()
        )
    })?;
    for (index, entry) in overrides.iter().enumerate() {
        entry.apply(document.get_mut(), first_override + index..first_override + index)?;
    }
    serde_path_to_error::deserialize(Deserializer::from(document)).map_err(|error| {
        let key = if error.path().iter().len() == 0 { String::new() } else { format!("{}: ", error.path()) };
        anyhow!("{}: {key}{}", place(error.inner().span()), without_text(error.inner().message()))
    })
}

/// Serde quotes a value of the wrong type, and that may be a secret under the wrong key or without its quotes.
fn without_text(message: &str) -> String {
    if message.starts_with("invalid type: ") && message.ends_with("`, expected a string") {
        return "expected a text; put the value in quotes".to_owned();
    }
    match message.strip_prefix("invalid type: string ").and_then(|rest| rest.rsplit_once(", expected ")) {
        Some((_, expected)) if expected.starts_with("struct ") => "found a text, expected a [section]".to_owned(),
        Some((_, expected)) => format!("found a text, expected {expected}"),
        None => message.to_owned(),
    }
}

fn line_of(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
}

/// Text that was pasted from a document has these.
fn lookalike_in(line: &str) -> Option<String> {
    let found = line.chars().find(|c| (c.is_whitespace() && !c.is_ascii()) || "“”‘’".contains(*c))?;
    Some(format!("; U+{:04X} on this line is no plain space or quote, so retype it", u32::from(found)))
}

fn key_on(line: &str) -> Option<&str> {
    let (key, value) = line.trim().split_once('=')?;
    // A secret in base64 that lost its quotes also ends with `=`.
    let is_assignment = key.ends_with(' ') || !value.trim_matches(['=', ',', ']', '"', '\'', ' ']).is_empty();
    Some(key.trim()).filter(|key| is_assignment && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)))
}

struct Override {
    variable: String,
    value: String,
}

/// Only names with a section count: Kubernetes sets OUTBOX_RELAY_PORT and the like for a Service.
fn overrides(environment: impl IntoIterator<Item = (OsString, OsString)>) -> anyhow::Result<Vec<Override>> {
    let mut found = Vec::new();
    for (name, value) in environment {
        let Some(variable) = name.to_str().filter(|name| name.starts_with(PREFIX) && name.contains("__")) else {
            continue;
        };
        let mut value = value.into_string().map_err(|_| anyhow!("{variable} is not UTF-8 text"))?;
        if variable.ends_with("_FILE") || variable.ends_with("__TEMPLATES") {
            // Unlike a path in the file, this one is relative to the working directory.
            value = std::path::absolute(&value).with_context(|| variable.to_owned())?.display().to_string();
        }
        found.push(Override { variable: variable.to_owned(), value });
    }
    Ok(found)
}

impl Override {
    fn apply<'a>(&'a self, mut table: &mut DeTable<'a>, span: Range<usize>) -> anyhow::Result<()> {
        let mut parts = self.variable[PREFIX.len()..].split("__").peekable();
        let mut section = String::new();
        while let Some(part) = parts.next() {
            let is_header = section == "headers" && parts.peek().is_none();
            let name = match section.as_str() {
                "kinds" => part.to_owned(),
                // Nor can it have a dot.
                "properties" => [part]
                    .into_iter()
                    .chain(parts.by_ref())
                    .collect::<Vec<_>>()
                    .join(".")
                    .to_lowercase()
                    .replace('_', "."),
                // A variable's name can have no dash.
                _ if is_header => part.to_lowercase().replace('_', "-"),
                _ => part.to_lowercase(),
            };
            let is_meant = |key: &str| key.eq_ignore_ascii_case(part) || key.eq_ignore_ascii_case(&name);
            let existing = table.keys().find(|key| is_meant(key.get_ref())).cloned();
            let key = existing.unwrap_or_else(|| Spanned::new(span.clone(), name.clone().into()));
            if parts.peek().is_none() {
                table.insert(
                    key,
                    respan(self.parsed(is_header || section == "properties" || name == "bearer_token"), &span),
                );
                break;
            }
            section = name;
            let entry = table.entry(key).or_insert_with(|| Spanned::new(span.clone(), DeValue::Table(DeTable::new())));
            let DeValue::Table(inner) = entry.get_mut() else {
                bail!("{}: {} is a key, not a section", self.variable, part.to_lowercase());
            };
            table = inner;
        }
        Ok(())
    }

    /// A TOML value if it reads as one, else the text as it is. A token may look like a number by chance.
    fn parsed(&self, is_text: bool) -> DeValue<'_> {
        let value = DeValue::parse(self.value.trim()).ok().map(Spanned::into_inner);
        value.filter(|value| !is_text || value.is_str()).unwrap_or_else(|| DeValue::String(self.value.as_str().into()))
    }
}

fn respan<'a>(value: DeValue<'a>, span: &Range<usize>) -> Spanned<DeValue<'a>> {
    let value = match value {
        DeValue::Array(items) => {
            DeValue::Array(items.into_iter().map(|item| respan(item.into_inner(), span)).collect())
        }
        DeValue::Table(entries) => DeValue::Table(
            entries
                .into_iter()
                .map(|(key, item)| (Spanned::new(span.clone(), key.into_inner()), respan(item.into_inner(), span)))
                .collect(),
        ),
        scalar => scalar,
    };
    Spanned::new(span.clone(), value)
}
