//! The fields of FCM's message and their types: from FCM's discovery document (revision 20261023), Apple's payload key
//! reference and the web's Notification API.

use serde_json::{Map, Number, Value};

use self::Type::*;
use crate::problem::{Problem, problem};

type Field = (&'static str, Type);

enum Type {
    Text,
    Flag,
    Integer,
    Decimal,
    /// Seconds, as in "3.5s".
    Duration,
    OneOf(&'static [&'static str]),
    List(&'static Type),
    /// Has these groups of fields, and no others.
    Object(&'static [&'static [Field]]),
    /// Has these fields, and any others of that type.
    Open(&'static [Field], &'static Type),
    /// The first type, unless the value is an object.
    OrObject(&'static Type, &'static Type),
    Any,
}

const TEXTS: Type = Open(&[], &Text);
const LABEL: &[Field] = &[("analytics_label", Text)];

const PLATFORMS: &[Field] = &[
    ("android", Object(&[ANDROID, ANDROID_V1])),
    ("android_v2", Object(&[ANDROID, ANDROID_V2])),
    ("apns", Object(&[APNS])),
    ("webpush", Object(&[WEBPUSH])),
    ("fcm_options", Object(&[LABEL])),
];

const MESSAGE: &[Field] = &[
    ("token", Text),
    ("fid", Text),
    ("topic", Text),
    ("condition", Text),
    ("data", TEXTS),
    ("notification", Open(&[("title", Text), ("body", Text), ("image", Text)], &Text)),
];

const ANDROID: &[Field] = &[
    ("ttl", Duration),
    ("collapse_key", Text),
    ("data", TEXTS),
    ("restricted_package_name", Text),
    ("direct_boot_ok", Flag),
    ("bandwidth_constrained_ok", Flag),
    ("restricted_satellite_ok", Flag),
    ("fcm_options", Object(&[LABEL])),
];

#[rustfmt::skip]
const ANDROID_V1: &[Field] = &[
    ("priority", OneOf(&["NORMAL", "HIGH"])),
    ("notification", Object(&[ANDROID_NOTIFICATION, &[
        ("proxy", OneOf(&["PROXY_UNSPECIFIED", "ALLOW", "DENY", "IF_PRIORITY_LOWERED"])),
        ("bypass_proxy_notification", Flag),
    ]])),
];

#[rustfmt::skip]
const ANDROID_V2: &[Field] = &[
    ("background_sync", Object(&[])),
    ("remote_notification", Object(&[&[
        ("notification", Object(&[ANDROID_NOTIFICATION, &[("id", Integer)]])),
        ("mutable_content", Flag), ("use_as_v1_data_message", Flag),
    ]])),
];

#[rustfmt::skip]
const ANDROID_NOTIFICATION: &[Field] = &[
    ("title", Text), ("title_loc_key", Text), ("title_loc_args", List(&Text)),
    ("body", Text), ("body_loc_key", Text), ("body_loc_args", List(&Text)),
    ("icon", Text), ("image", Text), ("color", Text), ("ticker", Text), ("tag", Text),
    ("channel_id", Text), ("click_action", Text), ("event_time", Text), ("notification_count", Integer),
    ("sticky", Flag), ("local_only", Flag),
    ("sound", Text), ("default_sound", Flag),
    ("vibrate_timings", List(&Duration)), ("default_vibrate_timings", Flag),
    ("default_light_settings", Flag),
    ("light_settings", Object(&[&[
        ("color", Object(&[&[("red", Decimal), ("green", Decimal), ("blue", Decimal), ("alpha", Decimal)]])),
        ("light_on_duration", Duration), ("light_off_duration", Duration),
    ]])),
    ("visibility", OneOf(&["VISIBILITY_UNSPECIFIED", "PRIVATE", "PUBLIC", "SECRET"])),
    ("notification_priority", OneOf(&[
        "PRIORITY_UNSPECIFIED", "PRIORITY_MIN", "PRIORITY_LOW", "PRIORITY_DEFAULT", "PRIORITY_HIGH", "PRIORITY_MAX",
    ])),
];

#[rustfmt::skip]
const APNS: &[Field] = &[
    ("headers", Object(&[&[
        ("apns-push-type", Text), ("apns-priority", Text), ("apns-expiration", Text),
        ("apns-collapse-id", Text), ("apns-topic", Text), ("apns-id", Text),
    ]])),
    ("payload", Open(&[("aps", Object(&[APS]))], &Any)),
    ("fcm_options", Object(&[LABEL, &[("image", Text)]])),
    ("live_activity_token", Text),
];

const SOUND: Type = OrObject(&Text, &Object(&[&[("name", Text), ("critical", Integer), ("volume", Decimal)]]));

#[rustfmt::skip]
const APS: &[Field] = &[
    ("alert", OrObject(&Text, &Object(&[&[
        // A Live Activity's texts may be objects.
        ("title", OrObject(&Text, &Any)), ("title-loc-key", Text), ("title-loc-args", List(&Text)),
        ("subtitle", Text), ("subtitle-loc-key", Text), ("subtitle-loc-args", List(&Text)),
        ("body", OrObject(&Text, &Any)), ("loc-key", Text), ("loc-args", List(&Text)),
        ("action", Text), ("action-loc-key", Text), ("launch-image", Text), ("sound", SOUND),
        ("summary-arg", Text), ("summary-arg-count", Integer),
    ]]))),
    ("badge", Integer), ("sound", SOUND), ("thread-id", Text), ("category", Text),
    ("content-available", Integer), ("mutable-content", Integer), ("target-content-id", Text),
    ("interruption-level", OneOf(&["passive", "active", "time-sensitive", "critical"])),
    ("relevance-score", Decimal), ("filter-criteria", Text), ("url-args", List(&Text)), ("content-changed", Flag),
    ("event", Text), ("timestamp", Integer), ("stale-date", Integer), ("dismissal-date", Integer),
    ("content-state", Any), ("attributes-type", Text), ("attributes", Any),
    ("input-push-token", Integer), ("input-push-channel", Text),
];

#[rustfmt::skip]
const WEBPUSH: &[Field] = &[
    ("headers", Open(&[("TTL", Text), ("Urgency", OneOf(&["very-low", "low", "normal", "high"]))], &Text)),
    ("data", TEXTS),
    ("fcm_options", Object(&[LABEL, &[("link", Text)]])),
    ("notification", Object(&[&[
        ("title", Text), ("body", Text), ("icon", Text), ("image", Text), ("badge", Text), ("tag", Text),
        ("lang", Text), ("dir", OneOf(&["auto", "ltr", "rtl"])), ("timestamp", Integer), ("data", Any),
        ("renotify", Flag), ("requireInteraction", Flag), ("silent", Flag), ("vibrate", List(&Integer)),
        ("navigate", Text), ("click_action", Text),
        ("actions", List(&Object(&[&[("action", Text), ("title", Text), ("icon", Text), ("navigate", Text)]]))),
    ]])),
];

/// Gives a template's platform tables FCM's spelling and types. An unknown field is an error.
pub fn fit_platforms(platforms: Map<String, Value>) -> Result<Map<String, Value>, Problem> {
    SchemaCheck { unknown: None }.object(platforms, &[PLATFORMS], None)
}

/// Does so for a writer's whole message. An unknown field is left for FCM to judge: it may be a new one.
pub fn fit_message(message: Map<String, Value>) -> Result<Map<String, Value>, Problem> {
    let fitter = SchemaCheck { unknown: Some(&Any) };
    fitter.object(message, &[MESSAGE, PLATFORMS], fitter.unknown)
}

/// Its errors start with the field's path, and quote no value.
struct SchemaCheck {
    /// What a field is that an [`Object`] does not have.
    unknown: Option<&'static Type>,
}

impl SchemaCheck {
    fn object(
        &self,
        members: Map<String, Value>,
        fields: &[&[Field]],
        others: Option<&Type>,
    ) -> Result<Map<String, Value>, Problem> {
        let fields = || fields.iter().copied().flatten();
        let mut fitted = Map::new();
        for (name, value) in members {
            let (name, field_type) = match (fields().find(|(known, _)| is_spelling_of(&name, known)), others) {
                (Some((known, field_type)), _) => ((*known).to_owned(), field_type),
                (None, Some(others)) => (name, others),
                (None, None) => {
                    let known: Vec<_> = fields().map(|(known, _)| *known).collect();
                    return Err(problem!("{name} is no field of FCM's message"; "use one of: {}", known.join(", ")));
                }
            };
            let value =
                self.value(value, field_type).map_err(|problem| problem.prefixed(format_args!("{name:.100}")))?;
            if (!value.is_null() || matches!(field_type, Any)) && fitted.insert(name.clone(), value).is_some() {
                return Err(problem!("{name} is given twice, in two spellings"; "remove one"));
            }
        }
        Ok(fitted)
    }

    /// Null is no value. So is an empty text where no text belongs, which lets a template leave a field out.
    fn value(&self, value: Value, wanted: &Type) -> Result<Value, Problem> {
        let inside = |fitted: Result<_, Problem>| fitted.map(Value::Object).map_err(|problem| problem.prefixed("."));
        match (wanted, value) {
            (_, value @ Value::Null) | (Any, value) | (Text, value @ Value::String(_)) => Ok(value),
            (Text, other) => Ok(other.to_string().into()),
            (OrObject(plain, object), value) => {
                let wanted = if value.is_object() { object } else { plain };
                self.value(value, wanted)
            }
            (Object(fields), Value::Object(members)) => inside(self.object(members, fields, self.unknown)),
            (Open(fields, others), Value::Object(members)) => inside(self.object(members, &[fields], Some(others))),
            (Object(_) | Open(..), _) => Err(must_be("a table of fields")),
            (List(item_type), Value::Array(items)) => {
                let items = items.into_iter().map(|item| self.value(item, item_type));
                items.filter(|item| !matches!(item, Ok(Value::Null))).collect()
            }
            (List(_), _) => Err(must_be("a list")),
            (_, Value::String(text)) if text.trim().is_empty() => Ok(Value::Null),
            (_, Value::String(text)) => scalar(text.trim(), wanted),
            (_, other) => scalar(&other.to_string(), wanted),
        }
    }
}

fn scalar(text: &str, wanted: &Type) -> Result<Value, Problem> {
    let flag = text.to_ascii_lowercase().parse::<bool>().ok();
    let integer = text.parse::<i64>().ok().or(flag.map(i64::from));
    let (value, expected) = match wanted {
        Flag => (integer.filter(|n| matches!(n, 0 | 1)).map(|n| Value::from(n == 1)), "true or false".into()),
        Integer => (integer.map(Value::from), "a whole number".into()),
        Duration => {
            let seconds = text.strip_suffix('s').unwrap_or(text);
            let is_number = seconds.parse::<Number>().is_ok() && !seconds.contains(['-', 'e', 'E']);
            (is_number.then(|| format!("{seconds}s").into()), r#"seconds, such as "3600s""#.into())
        }
        OneOf(words) => (
            words.iter().find(|word| word.eq_ignore_ascii_case(text)).map(|word| Value::from(*word)),
            format!("one of: {}", words.join(", ")),
        ),
        _ => (text.parse::<Number>().ok().map(Value::from), "a number".into()),
    };
    value.ok_or_else(|| must_be(&expected))
}

fn must_be(expected: &str) -> Problem {
    problem!(" has a value that FCM does not take"; "make it {expected}")
}

/// FCM takes `channel_id` and `channelId`, and header names have no case. One spelling is needed to merge them.
fn is_spelling_of(name: &str, known: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| !b"_-".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    letters(name).eq(letters(known))
}
