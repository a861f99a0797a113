//! Compiles and renders a template's texts, with MiniJinja.
//!
//! Only the file's texts are templates. A value from the database is never parsed as one.

use anyhow::bail;
use minijinja::{
    AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value,
    machinery::{Token, tokenize},
    value::Object,
};

use super::bad_message;
use crate::{
    problem::problem,
    row::{Failure, Fault},
};

/// Turns an undefined value into the one that MiniJinja gives an `if` with no `else`, which is never an error.
const OR_EMPTY: &str = "|default(0 if false)";
/// That value is not equal to an empty text.
const OR_EMPTY_TEXT: &str = "|default('')";
const KEYWORDS: [&str; 7] = ["if", "elif", "and", "or", "not", "in", "is"];

pub(super) struct Jinja(Environment<'static>);

pub(super) enum Text {
    Fixed(String),
    /// The template's name in the environment.
    Template(String),
}

impl Jinja {
    pub fn new() -> Self {
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        // Only then does an error name what was undefined.
        environment.set_debug(true);
        Self(environment)
    }

    /// Adds the variables that the text uses to `variables`.
    pub fn compile(&mut self, key: String, source: &str, variables: &mut Vec<String>) -> anyhow::Result<Text> {
        let source = source.replace("\r\n", "\n");
        if !source.contains('{') {
            return Ok(Text::Fixed(source));
        }
        let invalid = |error| problem!("{key} is not a valid template: {error}"; "correct its Jinja syntax");
        let added = self.0.add_template_owned(key.clone(), with_lenient_conditions(&source));
        added.map_err(invalid)?;
        let template = self.0.get_template(&key)?;
        let used = template.undeclared_variables(false);
        // Filters and tests are looked up only as a template runs.
        let trial = template.render(Value::from_pairs(used.iter().map(|name| (name.as_str(), Value::from("1")))));
        if let Some(error) = trial.err().filter(names_something_unknown) {
            bail!(invalid(error));
        }
        variables.extend(used.into_iter().filter(|name| self.0.globals().all(|(global, _)| global != name)));
        Ok(Text::Template(key))
    }

    pub fn render(&self, text: &Text, variables: &Value) -> Result<String, Failure> {
        match text {
            Text::Fixed(text) => Ok(text.clone()),
            Text::Template(key) => {
                let rendered = self.0.get_template(key).and_then(|template| template.render(variables));
                rendered.map_err(|error| self.failure(key, &error))
            }
        }
    }

    /// Other errors' details may quote a value.
    fn failure(&self, key: &str, error: &minijinja::Error) -> Failure {
        let problem = match error.detail().filter(|_| error.kind() == ErrorKind::UndefinedError) {
            Some(detail) => format!(r#"{detail}, as NULL is; write {{{{ name | default("") }}}} to allow that"#),
            None => {
                let template = self.0.get_template(key);
                let mut used: Vec<_> = template.iter().flat_map(|it| it.undeclared_variables(true)).collect();
                used.sort();
                format!("{}; check the values of `{}`", error.kind(), used.join("`, `"))
            }
        };
        let failure = bad_message(format!("template {key} failed: {problem}"));
        if names_something_unknown(error) { failure.blame(Fault::Configuration) } else { failure }
    }
}

/// Such an error is the template's, whatever the row holds.
fn names_something_unknown(error: &minijinja::Error) -> bool {
    matches!(error.kind(), ErrorKind::UnknownFilter | ErrorKind::UnknownTest | ErrorKind::UnknownMethod)
}

/// Printing a NULL must fail, and comparing one must not. MiniJinja has no such mode, so each variable in a condition
/// gets [`OR_EMPTY`].
fn with_lenient_conditions(source: &str) -> String {
    let tokens: Vec<_> = tokenize(source, false, Default::default()).map_while(Result::ok).collect();
    let (mut rewritten, mut copied) = (String::new(), 0);
    let (mut in_condition, mut in_test_name) = (false, false);
    for (place, (token, span)) in tokens.iter().enumerate() {
        let previous = place.checked_sub(1).map(|previous| &tokens[previous].0);
        let next = tokens.get(place + 1).map(|(next, _)| next);
        let is_name = matches!(token, Token::Ident(name) if !KEYWORDS.contains(name));
        let follows_dot = matches!(previous, Some(Token::Dot));
        match token {
            Token::Ident("if" | "elif") if !follows_dot => in_condition = true,
            Token::Ident("else") | Token::BlockEnd | Token::VariableEnd => in_condition = false,
            Token::Ident("is") if !follows_dot => in_test_name = true,
            _ if in_test_name => in_test_name = matches!(token, Token::Ident("not")),
            _ if in_condition && (is_name || matches!(token, Token::BracketClose)) => {
                let is_filter = matches!(previous, Some(Token::Pipe));
                let goes_on = matches!(next, Some(Token::Dot | Token::BracketOpen | Token::ParenOpen | Token::Assign));
                if !is_filter && !goes_on {
                    let end = span.end_offset as usize;
                    let is_compared = [previous, next].iter().any(|it| matches!(it, Some(Token::Eq | Token::Ne)));
                    rewritten.extend([&source[copied..end], if is_compared { OR_EMPTY_TEXT } else { OR_EMPTY }]);
                    copied = end;
                }
            }
            _ => {}
        }
    }
    rewritten + &source[copied..]
}

/// A JSON null is undefined, as a NULL column is.
pub(super) fn from_json(json: serde_json::Value) -> Value {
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
pub(super) struct Variables(pub Vec<(String, Value)>);

impl Object for Variables {
    fn get_value(self: &std::sync::Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &std::sync::Arc<Self>, key: &str) -> Option<Value> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value.clone())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `locale` is NULL.
    fn render(source: &str) -> Result<String, String> {
        let mut jinja = Jinja::new();
        let text = jinja.compile("KIND.body".into(), source, &mut Vec::new()).unwrap();
        let values = json!({"name": "private", "n": 4, "payload": {"tags": ["a", "b"], "empty": null}});
        jinja.render(&text, &from_json(values)).map_err(|failure| failure.detail)
    }

    #[test]
    fn a_null_in_a_condition_is_empty_and_other_values_are_themselves() {
        let holds = |condition: &str| {
            let block = render(&format!("가 {{% if false %}}{{% elif {condition} %}}yes{{% else %}}no{{% endif %}}"));
            assert_eq!(block, render(&format!("가 {{{{ 'yes' if {condition} else 'no' }}}}")));
            block.unwrap_or_else(|error| panic!("{condition}: {error}")) == "가 yes"
        };
        #[rustfmt::skip]
        let (false_ones, true_ones) = (
            ["locale", "locale == 'en'", "'en' == locale", "locale in ['en', 'de']", "'e' in locale", "locale|lower == 'en'",
             "locale|int > 0", "locale is defined", "payload.absent == 1", "payload.empty == 1", "payload['absent'] == 1",
             "n is not even", "-n > 0", "locale != ''", "payload.empty != ''"],
            ["locale == ''", "locale != 'en'", "not locale", "locale not in ['en']", "locale is undefined", "locale is not defined",
             "locale|default('en') == 'en'", "name == 'private' and n + 1 == 5", "payload.tags[1] == 'b'", "n is divisibleby(2)",
             "payload.tags|length == 2", "payload.tags|sort(reverse=true)|first == 'b'", "range(n)|length == 4", "n is eq n"],
        );
        false_ones.iter().for_each(|condition| assert!(!holds(condition), "{condition}"));
        true_ones.iter().for_each(|condition| assert!(holds(condition), "{condition}"));
        assert_eq!(render("{% for tag in payload.tags if tag != locale %}{{ tag }}{% endfor %}").unwrap(), "ab");
    }

    #[test]
    fn printing_a_null_fails_and_an_error_names_the_variable_but_no_value() {
        for (source, variable) in [
            ("{{ name }} {{ locale }}", "`locale`"),
            ("{{ locale | upper }}", "`locale`"),
            ("{{ name ~ locale }}", "`locale`"),
            ("{{ 'a' if locale == 'en' else locale }}", "`locale`"),
            ("{{ ('a' if n else 'b') ~ locale }}", "`locale`"),
            ("{% if locale != 'en' %}{{ locale }}{% endif %}", "`locale`"),
            ("{{ payload.empty }}", "`payload.empty`"),
            ("{{ name | int }}", "`name`"),
        ] {
            let error = render(source).unwrap_err();
            assert!(error.contains(variable) && !error.contains("private"), "{source}: {error}");
        }
    }
}
