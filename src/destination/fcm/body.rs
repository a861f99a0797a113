//! The JSON of a send request: the relay's own fields, and over them the template's or the writer's.

use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use super::{platforms::Defaults, schema};
use crate::{
    config::Priority,
    destination::Request,
    message::{Content, Fields, Message, bad_message},
    problem::{Problem, problem},
    row::{Cause, Failure, Fault, Source, between},
};

pub const WRITERS_MESSAGE: &str = "fcm_message";
const ID_KEY: &str = "outbox_id";
const RECEIPT_KEY: &str = "receipt";
const MOST_BYTES: usize = 4096;
const MOST_BYTES_TO_A_TOPIC: usize = 2048;
const LONGEST_TTL: Duration = Duration::from_secs(28 * 86_400);
/// Each of these replaces the message's `data` on its platform.
const PLATFORMS_WITH_DATA: [&str; 3] = ["android", "android_v2", "webpush"];

#[derive(Clone, Copy)]
pub struct Options {
    pub priority: Priority,
    pub min_ttl: Duration,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Target {
    Token(String),
    Fid(String),
    Topic(String),
    Condition(String),
}

#[derive(Serialize)]
struct Envelope<T> {
    message: T,
}

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    target: &'a Target,
    #[serde(serialize_with = "as_object")]
    data: Fields<'a>,
    #[serde(serialize_with = "as_object", skip_serializing_if = "Vec::is_empty")]
    notification: Fields<'a>,
    #[serde(flatten)]
    defaults: Defaults,
}

fn as_object<S: Serializer>(fields: &Fields<'_>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(fields.iter().map(|(name, text)| (name, text)))
}

pub fn token(source: &Source) -> Option<&str> {
    source.text("token").ok().flatten().filter(|token| !token.trim().is_empty())
}

pub fn check_template(content: Content<'_>, has_receipt: bool) -> Result<(), Problem> {
    let platforms = schema::fit_platforms(content.platforms.clone())?;
    if platforms.contains_key("android") && platforms.contains_key("android_v2") {
        return Err(problem!("android_v2 cannot go with `android`"; "keep one of them"));
    }
    // `payload` takes any key of the app's own, so its one name that matters is checked apart.
    let is_visible = |value: &Value| ["alert", "badge", "sound"].iter().any(|name| value.get(name).is_some());
    if let Some(payload @ Value::Object(members)) = platforms.get("apns").and_then(|apns| apns.get("payload"))
        && !members.contains_key("aps")
        && members.values().chain([payload]).any(is_visible)
    {
        return Err(problem!("apns.payload has no `aps`"; "put alert, badge and sound under apns.payload.aps"));
    }
    match data_keys(&content).find(|key| *key == ID_KEY || is_reserved(key, has_receipt)) {
        Some(key) => Err(problem!("{key}: that name is reserved for fcm"; "choose another")),
        None => Ok(()),
    }
}

pub fn request(message: Message<'_>, options: Options) -> Result<Request, Failure> {
    let mut written = writers_message(message.source)?;
    let target = target(message.source, written.as_mut())?;
    let is_writers = written.is_some();
    let mut content = match written {
        Some(written) => content_of(written),
        None => {
            let content = message.content()?;
            let platforms = schema::fit_platforms(content.platforms);
            Content {
                platforms: platforms.map_err(|problem| bad_message(format!("the template's {problem}")))?,
                ..content
            }
        }
    };
    let is_taken = |key: &&str| (*key == ID_KEY && !is_writers) || is_reserved(key, message.receipt.is_some());
    if let Some(key) = data_keys(&content).find(is_taken) {
        return Err(bad_message(format!("the data key {key:?} is reserved; give the message's field another name")));
    }
    let id = add_to_data(&mut content, ID_KEY, message.id_for_app()?);
    if let Some(receipt) = message.receipt {
        add_to_data(&mut content, RECEIPT_KEY, receipt);
    }
    let size = checked_size(&content, &target)?;

    let ttl =
        message.expires_at.map_or(LONGEST_TTL, |end| between(message.now, end).max(options.min_ttl).min(LONGEST_TTL));
    let defaults = Defaults::new(&content, options.priority, ttl, message.now);
    let Content { data, notification, platforms } = content;
    let body = Body { target: &target, data, notification, defaults };
    let mut json = Vec::with_capacity(size + 640);
    // Most messages have nothing to merge, and are spared the tree.
    let serialized = if platforms.is_empty() {
        serde_json::to_writer(&mut json, &Envelope { message: body })
    } else {
        serde_json::to_value(body).and_then(|mut message| {
            merge(&mut message, platforms.into());
            serde_json::to_writer(&mut json, &Envelope { message })
        })
    };
    serialized.map_err(|error| bad_message(error.to_string()))?;
    let token = match target {
        Target::Token(token) | Target::Fid(token) => Some(token),
        Target::Topic(_) | Target::Condition(_) => None,
    };
    Ok(Request { id, body: json, token, ..Request::default() })
}

fn writers_message(source: &Source) -> Result<Option<Map<String, Value>>, Failure> {
    let Some(mut message) = crate::message::json_object(source, WRITERS_MESSAGE)? else { return Ok(None) };
    // Google's examples show the whole request.
    if message.len() == 1
        && let Some(Value::Object(inner)) = message.get_mut("message")
    {
        message = std::mem::take(inner);
    }
    schema::fit_message(message).map(Some).map_err(|problem| bad_message(format!("{WRITERS_MESSAGE}.{problem}")))
}

/// The load query's recipient wins, since it is today's. Takes the targets out of the writer's message.
fn target(source: &Source, written: Option<&mut Map<String, Value>>) -> Result<Target, Failure> {
    let topic = |name: String| Target::Topic(name.strip_prefix("/topics/").map_or_else(|| name.clone(), String::from));
    let mut writers = Vec::new();
    if let Some(written) = written {
        let mut take = |name| written.remove(name).and_then(into_text).filter(|text| !text.trim().is_empty());
        writers.extend(take("token").map(Target::Token));
        writers.extend(take("fid").map(Target::Fid));
        writers.extend(take("topic").map(topic));
        writers.extend(take("condition").map(Target::Condition));
    }
    let column = |name| Ok::<_, Failure>(source.text(name)?.filter(|text| !text.trim().is_empty()).map(String::from));
    if let Some(token) = column("token")? {
        Ok(Target::Token(token))
    } else if let Some(name) = column("topic")? {
        Ok(topic(name))
    } else if writers.len() > 1 {
        Err(bad_message(format!("{WRITERS_MESSAGE} must have only one of token, fid, topic and condition")))
    } else {
        writers.pop().ok_or_else(|| Cause::NoToken.because(Fault::Permanent, "the token is NULL or empty"))
    }
}

fn content_of(mut message: Map<String, Value>) -> Content<'static> {
    let mut fields = |name| match message.remove(name) {
        Some(Value::Object(members)) => {
            members.into_iter().filter_map(|(name, value)| Some((name.into(), into_text(value)?))).collect()
        }
        _ => Fields::new(),
    };
    Content { data: fields("data"), notification: fields("notification"), platforms: message }
}

fn into_text(value: Value) -> Option<String> {
    serde_json::from_value(value).ok()
}

fn platform_data<'a>(content: &'a Content<'_>) -> impl Iterator<Item = &'a Map<String, Value>> {
    PLATFORMS_WITH_DATA.iter().filter_map(|name| content.platforms.get(*name)?.get("data")?.as_object())
}

fn data_keys<'a>(content: &'a Content<'_>) -> impl Iterator<Item = &'a str> {
    let on_platforms = platform_data(content).flat_map(Map::keys).map(String::as_str);
    content.data.iter().map(|(name, _)| &**name).chain(on_platforms)
}

/// Whether FCM or the relay keeps this data key for itself.
fn is_reserved(key: &str, has_receipt: bool) -> bool {
    ["from", "message_type"].contains(&key)
        || ["google", "gcm"].iter().any(|prefix| key.starts_with(prefix))
        || (has_receipt && key == RECEIPT_KEY)
}

/// For every platform, unless the writer has set the key. Returns the text that goes.
fn add_to_data(content: &mut Content<'_>, key: &'static str, text: String) -> String {
    let text = match content.data.iter().find(|(name, _)| name == key) {
        Some((_, writers)) => writers.clone(),
        None => content.data.push_mut((key.into(), text)).1.clone(),
    };
    for name in PLATFORMS_WITH_DATA {
        if let Some(Value::Object(data)) = content.platforms.get_mut(name).and_then(|fields| fields.get_mut("data")) {
            data.entry(key).or_insert_with(|| text.as_str().into());
        }
    }
    text
}

/// FCM counts more of the platforms' own fields, and refuses what is then too large.
fn checked_size(content: &Content<'_>, target: &Target) -> Result<usize, Failure> {
    let size_of = |fields: &Fields<'_>| fields.iter().map(|(name, text)| name.len() + text.len()).sum::<usize>();
    let on_platforms = platform_data(content)
        .map(|data| data.iter().map(|(name, text)| name.len() + text.as_str().map_or(0, str::len)).sum());
    let size = on_platforms.fold(size_of(&content.data), usize::max) + size_of(&content.notification);
    let (most, whom) = match target {
        Target::Token(_) | Target::Fid(_) => (MOST_BYTES, ""),
        Target::Topic(_) | Target::Condition(_) => (MOST_BYTES_TO_A_TOPIC, " for a topic"),
    };
    if size > most {
        return Err(bad_message(format!("the message has {size} bytes, and FCM takes {most}{whom}")));
    }
    Ok(size)
}

fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (name, value) in over {
                merge(base.entry(name).or_insert(Value::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}
