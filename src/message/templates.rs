//! The templates file: for each kind of message, its fields.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use anyhow::{Context, bail, ensure};
use minijinja::Value;
use serde::Deserialize;
use serde_json::Value as Json;

use super::{
    Content, Fields, bad_message,
    jinja::{Jinja, Text, Variables, from_json},
    not_json,
};
use crate::{
    config::{self, read_toml},
    problem::{Problem, problem},
    row::{Cause, Failure, Fault, Source},
};

#[derive(Deserialize)]
struct KindInFile {
    #[serde(default)]
    values: Vec<String>,
    #[serde(default)]
    notification: BTreeMap<NotificationField, String>,
    #[serde(flatten)]
    others: BTreeMap<String, toml::Value>,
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
    jinja: Jinja,
    kinds: HashMap<String, Kind>,
    json_columns: Vec<String>,
}

struct Kind {
    /// The names of the comma-separated parts of the `values` column.
    values: Vec<String>,
    data: Vec<Field>,
    notification: Vec<Field>,
    platforms: Vec<(String, Node)>,
    /// The variables that its texts use.
    variables: Vec<String>,
}

struct Field {
    name: String,
    text: Text,
    single_line: bool,
}

/// A value in a platform's table.
enum Node {
    Text(Field),
    Literal(Json),
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

impl Templates {
    pub fn read(path: &Path, config: &config::Message) -> anyhow::Result<Self> {
        let written: BTreeMap<String, KindInFile> = read_toml(path).context("message.templates")?;
        let file = path.display().to_string();
        ensure!(!written.is_empty(), problem!("{file} has no templates"; "add a [KIND] table with its texts"));
        let (mut jinja, mut kinds) = (Jinja::new(), HashMap::new());
        for (name, kind) in written {
            let compiler = Compiler { jinja: &mut jinja, single_line: &config.single_line, variables: Vec::new() };
            let kind = compiler.kind(&name, kind).with_context(|| file.clone())?;
            kinds.insert(name, kind);
        }
        Ok(Self { file, jinja, kinds, json_columns: config.json_columns.clone() })
    }

    pub fn check_columns(&self, columns: &[String]) -> anyhow::Result<()> {
        let selected = |name: &str| columns.iter().any(|column| column == name);
        ensure!(
            selected("kind"),
            problem!("message.load selects no `kind`, which chooses the template"; "add that column")
        );
        if let Some(name) = self.json_columns.iter().find(|name| !selected(name)) {
            bail!(
                problem!("message.json_columns names `{name}`, which message.load does not select"; "add that column")
            );
        }
        for (name, kind) in &self.kinds {
            ensure!(
                kind.values.is_empty() || selected("values"),
                problem!("{}: {name} has `values`, but message.load selects no column of that name", self.file; "add it")
            );
            if let Some(unknown) = kind.variables.iter().find(|variable| !selected(variable)) {
                let known = [&kind.values, columns].concat().join(", ");
                bail!(
                    problem!("{}: {name} uses `{unknown}`, which is neither among its values nor a column of message.load", self.file; "use one of: {known}")
                );
            }
        }
        Ok(())
    }

    /// `check` gets each kind without the texts that depend on a row. Its error starts with the field's name.
    pub fn check_each(&self, check: impl Fn(Content<'_>) -> Result<(), Problem>) -> anyhow::Result<()> {
        let fixed_text = |field: &Field| match &field.text {
            Text::Fixed(text) => Ok(Some(text.clone())),
            Text::Template(_) => Ok(None),
        };
        for (name, kind) in &self.kinds {
            let checked = check(kind.content(&fixed_text)?);
            checked.map_err(|problem| problem.prefixed(format_args!("{}: {name}.", self.file)))?;
        }
        Ok(())
    }

    pub fn render(&self, source: &Source) -> Result<Content<'_>, Failure> {
        let name = source.kind().ok_or_else(|| bad_message("`kind` is NULL, so no template fits"))?;
        let kind = self.kinds.get(name).ok_or_else(|| {
            Cause::NoTemplate
                .because(Fault::Configuration, format!("add a template for {name:?} to message.templates, and reload"))
        })?;
        let variables = Value::from_object(self.variables(kind, source)?);
        kind.content(&|field| {
            let text = self.jinja.render(&field.text, &variables)?;
            let has_breaks = field.single_line && text.contains(['\r', '\n']);
            Ok(Some(if has_breaks { text.replace("\r\n", " ").replace(['\r', '\n'], " ") } else { text }))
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
}

/// Gives a field's text, or `None` if that is not known yet.
type TextOf<'a> = dyn Fn(&Field) -> Result<Option<String>, Failure> + 'a;

impl Kind {
    fn content<'a>(&'a self, text_of: &TextOf<'_>) -> Result<Content<'a>, Failure> {
        let fields = |fields: &'a [Field]| -> Result<Fields<'a>, Failure> {
            fields.iter().map(|field| Ok((field.name.as_str().into(), text_of(field)?.unwrap_or_default()))).collect()
        };
        Ok(Content {
            data: fields(&self.data)?,
            notification: fields(&self.notification)?,
            platforms: json_object(&self.platforms, text_of)?,
        })
    }
}

impl Node {
    fn json(&self, text_of: &TextOf<'_>) -> Result<Json, Failure> {
        Ok(match self {
            Self::Text(field) => text_of(field)?.into(),
            Self::Literal(value) => value.clone(),
            Self::List(items) => items.iter().map(|item| item.json(text_of)).collect::<Result<_, _>>()?,
            Self::Table(members) => json_object(members, text_of)?.into(),
        })
    }
}

fn json_object(members: &[(String, Node)], text_of: &TextOf<'_>) -> Result<serde_json::Map<String, Json>, Failure> {
    members.iter().map(|(name, node)| Ok((name.clone(), node.json(text_of)?))).collect()
}

/// Compiles one kind.
struct Compiler<'a> {
    jinja: &'a mut Jinja,
    single_line: &'a [String],
    variables: Vec<String>,
}

impl Compiler<'_> {
    fn kind(mut self, kind: &str, written: KindInFile) -> anyhow::Result<Kind> {
        let (mut data, mut notification, mut platforms) = (Vec::new(), Vec::new(), Vec::new());
        for (name, value) in written.others {
            let key = format!("{kind}.{name}");
            match value {
                toml::Value::String(source) => data.push(self.field(key, &name, &source)?),
                toml::Value::Table(_) => platforms.push((name.clone(), self.node(key, &name, value)?)),
                _ => bail!(problem!("{key} must be a text"; "put it in quotes")),
            }
        }
        for (name, source) in written.notification {
            let name = match name {
                NotificationField::Title => "title",
                NotificationField::Body => "body",
                NotificationField::Image => "image",
            };
            notification.push(self.field(format!("{kind}.notification.{name}"), name, &source)?);
        }
        let mut variables = self.variables;
        variables.retain(|name| !written.values.contains(name));
        variables.sort();
        variables.dedup();
        Ok(Kind { values: written.values, data, notification, platforms, variables })
    }

    fn field(&mut self, key: String, name: &str, source: &str) -> anyhow::Result<Field> {
        let single_line = self.single_line.iter().any(|listed| listed == name);
        Ok(Field { name: name.to_owned(), text: self.jinja.compile(key, source, &mut self.variables)?, single_line })
    }

    fn node(&mut self, key: String, name: &str, value: toml::Value) -> anyhow::Result<Node> {
        Ok(match value {
            toml::Value::String(source) => Node::Text(self.field(key, name, &source)?),
            toml::Value::Datetime(time) => Node::Literal(time.to_string().into()),
            toml::Value::Array(items) => {
                let item = |(place, item)| self.node(format!("{key}[{place}]"), name, item);
                Node::List(items.into_iter().enumerate().map(item).collect::<Result<_, _>>()?)
            }
            toml::Value::Table(members) => {
                let member = |(name, value): (String, _)| {
                    self.node(format!("{key}.{name}"), &name, value).map(|node| (name, node))
                };
                Node::Table(members.into_iter().map(member).collect::<Result<_, _>>()?)
            }
            number_or_flag => Node::Literal(serde_json::to_value(number_or_flag)?),
        })
    }
}
