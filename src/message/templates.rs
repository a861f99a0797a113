//! The templates file: for each kind of message, the texts of its fields.
//!
//! Only the file's texts are templates. A value from the database is never parsed as one.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use anyhow::{Context, bail, ensure};
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value, value::Object};
use serde::Deserialize;

use super::{Content, Fields, bad_message, not_json};
use crate::{
    config::{self, read_toml},
    row::{Cause, Failure, Fault, Source},
};

#[derive(Deserialize)]
struct KindInFile {
    #[serde(default)]
    values: Vec<String>,
    #[serde(default)]
    notification: BTreeMap<NotificationField, String>,
    #[serde(flatten)]
    data: BTreeMap<String, toml::Value>,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
enum NotificationField {
    Title,
    Body,
    Image,
}

pub(super) struct Templates {
    file: String,
    environment: Environment<'static>,
    kinds: HashMap<String, Kind>,
    json_columns: Vec<String>,
}

struct Kind {
    /// The names of the comma-separated parts of the `values` column.
    values: Vec<String>,
    data: Vec<Field>,
    notification: Vec<Field>,
    /// The variables that its texts use.
    variables: Vec<String>,
}

struct Field {
    name: String,
    text: Text,
    single_line: bool,
}

enum Text {
    Fixed(String),
    /// The template's name in the environment.
    Template(String),
}

impl Templates {
    pub fn read(path: &Path, config: &config::Message) -> anyhow::Result<Self> {
        let kinds: BTreeMap<String, KindInFile> = read_toml(path).context("message.templates")?;
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        // Debug mode puts the variables' values into errors.
        environment.set_debug(false);
        let file = path.display().to_string();
        let mut templates =
            Self { file, environment, kinds: HashMap::new(), json_columns: config.json_columns.clone() };
        for (name, kind) in kinds {
            let kind = templates.compile(&name, kind, &config.single_line).with_context(|| templates.file.clone())?;
            templates.kinds.insert(name, kind);
        }
        ensure!(!templates.kinds.is_empty(), "{} has no templates; add a [KIND] table with its texts", templates.file);
        Ok(templates)
    }

    fn compile(&mut self, kind: &str, written: KindInFile, single_line: &[String]) -> anyhow::Result<Kind> {
        let mut variables = Vec::new();
        let mut field = |section: &str, name: &str, source: String| {
            let key = format!("{kind}.{section}{name}");
            let source = source.replace("\r\n", "\n");
            let text = if source.contains('{') {
                self.environment
                    .add_template_owned(key.clone(), source)
                    .with_context(|| format!("{key} is not a valid template"))?;
                let template = self.environment.get_template(&key)?;
                let used = template.undeclared_variables(false);
                // Filters and tests are looked up only as a template runs.
                let trial =
                    template.render(Value::from_pairs(used.iter().map(|name| (name.as_str(), Value::from("1")))));
                if let Some(error) = trial.err().filter(names_something_unknown) {
                    bail!("{key} is not a valid template: {error}");
                }
                variables.extend(used);
                Text::Template(key)
            } else {
                Text::Fixed(source)
            };
            anyhow::Ok(Field {
                name: name.to_owned(),
                text,
                single_line: single_line.iter().any(|listed| listed == name),
            })
        };

        let mut data = Vec::new();
        for (name, value) in written.data {
            let toml::Value::String(source) = value else { bail!("{kind}.{name} must be a text; put it in quotes") };
            data.push(field("", &name, source)?);
        }
        let mut notification = Vec::new();
        for (name, source) in written.notification {
            let name = match name {
                NotificationField::Title => "title",
                NotificationField::Body => "body",
                NotificationField::Image => "image",
            };
            notification.push(field("notification.", name, source)?);
        }
        variables.retain(|name| {
            !written.values.contains(name) && self.environment.globals().all(|(global, _)| global != name)
        });
        variables.sort();
        variables.dedup();
        Ok(Kind { values: written.values, data, notification, variables })
    }

    pub fn check_columns(&self, columns: &[String]) -> anyhow::Result<()> {
        let selected = |name: &str| columns.iter().any(|column| column == name);
        ensure!(selected("kind"), "message.load selects no `kind`, which chooses the template; add that column");
        if let Some(name) = self.json_columns.iter().find(|name| !selected(name)) {
            bail!("message.json_columns names `{name}`, which message.load does not select; add that column");
        }
        for (name, kind) in &self.kinds {
            ensure!(
                kind.values.is_empty() || selected("values"),
                "{}: {name} has `values`, but message.load selects no column of that name; add it",
                self.file
            );
            if let Some(unknown) = kind.variables.iter().find(|variable| !selected(variable)) {
                let known = [&kind.values, columns].concat().join(", ");
                bail!(
                    "{}: {name} uses `{unknown}`, which is neither among its values nor a column of message.load; use one of: {known}",
                    self.file
                );
            }
        }
        Ok(())
    }

    pub fn check_fields(&self, destination: &str, is_reserved: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        for (kind, Kind { data, .. }) in &self.kinds {
            if let Some(Field { name, .. }) = data.iter().find(|field| is_reserved(&field.name)) {
                bail!("{}: {kind}.{name}: that name is reserved for {destination}; choose another", self.file);
            }
        }
        Ok(())
    }

    pub fn render(&self, source: &Source) -> Result<Content<'_>, Failure> {
        let name = source.kind().ok_or_else(|| bad_message("`kind` is NULL, so no template fits"))?;
        let kind = self.kinds.get(name).ok_or_else(|| {
            Cause::NoTemplate
                .because(Fault::Configuration, format!("add a template for {name:?} to message.templates, and restart"))
        })?;
        let variables = Value::from_object(self.variables(kind, source)?);
        Ok(Content {
            data: self.fields(&kind.data, &variables)?,
            notification: self.fields(&kind.notification, &variables)?,
        })
    }

    fn variables(&self, kind: &Kind, source: &Source) -> Result<Variables, Failure> {
        let mut variables = Vec::new();
        if !kind.values.is_empty() {
            // The last value takes the rest, commas included.
            let joined = source.text("values")?.filter(|joined| !joined.is_empty());
            let parts = joined.into_iter().flat_map(|joined| joined.splitn(kind.values.len(), ','));
            variables.extend(kind.values.iter().cloned().zip(parts.map(Value::from)));
            if variables.len() < kind.values.len() {
                return Err(bad_message(format!(
                    "`values` has {} of the {} that the template needs",
                    variables.len(),
                    kind.values.len()
                )));
            }
        }
        for name in &kind.variables {
            // A NULL stays undefined: printing it fails, where None would print as a word.
            let Some(text) = source.text(name)? else { continue };
            let value = match self.json_columns.contains(name) {
                true => from_json(serde_json::from_str(text).map_err(|error| not_json(name, "JSON", &error))?),
                false => Value::from(text),
            };
            variables.push((name.clone(), value));
        }
        Ok(Variables(variables))
    }

    fn fields<'a>(&self, fields: &'a [Field], variables: &Value) -> Result<Fields<'a>, Failure> {
        let render = |field: &'a Field| {
            let text = match &field.text {
                Text::Fixed(text) => text.clone(),
                Text::Template(key) => {
                    let rendered = self.environment.get_template(key).and_then(|template| template.render(variables));
                    rendered.map_err(|error| {
                        let failure = bad_message(format!("template {key} failed: {}", error.kind()));
                        if names_something_unknown(&error) { failure.blame(Fault::Configuration) } else { failure }
                    })?
                }
            };
            let has_breaks = field.single_line && text.contains(['\r', '\n']);
            let text = if has_breaks { text.replace("\r\n", " ").replace(['\r', '\n'], " ") } else { text };
            Ok((field.name.as_str().into(), text))
        };
        fields.iter().map(render).collect()
    }
}

/// Such an error is the template's, whatever the row holds.
fn names_something_unknown(error: &minijinja::Error) -> bool {
    matches!(error.kind(), ErrorKind::UnknownFilter | ErrorKind::UnknownTest | ErrorKind::UnknownMethod)
}

/// A JSON null is undefined, as a NULL column is.
fn from_json(json: serde_json::Value) -> Value {
    match json {
        serde_json::Value::Null => Value::UNDEFINED,
        serde_json::Value::Array(items) => items.into_iter().map(from_json).collect(),
        serde_json::Value::Object(members) => {
            Value::from_pairs(members.into_iter().map(|(name, value)| (name, from_json(value))))
        }
        serde_json::Value::String(text) => text.into(),
        serde_json::Value::Bool(flag) => flag.into(),
        // A number that would print otherwise than it was written, such as 15.50, stays text.
        serde_json::Value::Number(number) => {
            let value = number.as_i64().map(Value::from).or_else(|| number.as_f64().map(Value::from));
            value.filter(|value| value.to_string() == number.as_str()).unwrap_or_else(|| number.as_str().into())
        }
    }
}

#[derive(Debug)]
struct Variables(Vec<(String, Value)>);

impl Object for Variables {
    fn get_value(self: &std::sync::Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &std::sync::Arc<Self>, key: &str) -> Option<Value> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value.clone())
    }
}
