//! The JSON of a send request.

use std::time::Duration;

use serde::{Serialize, Serializer};

use crate::{
    config::Priority,
    destination::Request,
    message::{Content, Fields, Message, bad_message},
    row::{Cause, Failure, Fault, between},
};

const ID_KEY: &str = "outbox_id";
const RECEIPT_KEY: &str = "receipt";
const MOST_BYTES: usize = 4096;
const LONGEST_TTL: Duration = Duration::from_secs(28 * 86_400);

#[derive(Clone, Copy)]
pub struct Options {
    pub priority: Priority,
    pub min_ttl: Duration,
}

#[derive(Serialize)]
struct Envelope<'a> {
    message: Body<'a>,
}

#[derive(Serialize)]
struct Body<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    topic: Option<&'a str>,
    #[serde(serialize_with = "as_object")]
    data: Fields<'a>,
    #[serde(serialize_with = "as_object", skip_serializing_if = "Vec::is_empty")]
    notification: Fields<'a>,
    android: Android,
    webpush: Headers<WebPush>,
    apns: Apns,
}

#[derive(Serialize)]
struct Android {
    priority: &'static str,
    ttl: String,
}

#[derive(Serialize)]
struct Headers<T> {
    headers: T,
}

#[derive(Serialize)]
struct WebPush {
    #[serde(rename = "TTL")]
    ttl: String,
    #[serde(rename = "Urgency")]
    urgency: &'static str,
}

type Apns = Headers<ApnsHeaders>;

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct ApnsHeaders {
    apns_priority: &'static str,
    apns_expiration: String,
}

fn as_object<S: Serializer>(fields: &Fields<'_>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(fields.iter().map(|(name, text)| (name, text)))
}

/// Whether FCM or the relay keeps this data key for itself.
pub fn is_reserved(key: &str, has_receipt: bool) -> bool {
    ["from", "message_type", ID_KEY].contains(&key)
        || ["google", "gcm"].iter().any(|prefix| key.starts_with(prefix))
        || (has_receipt && key == RECEIPT_KEY)
}

pub fn request(message: Message<'_>, options: Options) -> Result<Request, Failure> {
    let target = |column| Ok::<_, Failure>(message.source.text(column)?.filter(|target| !target.trim().is_empty()));
    let token = target("token")?;
    let topic = target("topic")?.filter(|_| token.is_none());
    let recipient =
        token.or(topic).ok_or_else(|| Cause::NoToken.because(Fault::Permanent, "the token is NULL or empty"))?;

    let Content { mut data, notification } = message.content()?;
    if let Some((name, _)) = data.iter().find(|(name, _)| is_reserved(name, message.receipt.is_some())) {
        return Err(bad_message(format!("the data key {name:?} is reserved; give the message's field another name")));
    }
    let id = message.id_for_app();
    data.push((ID_KEY.into(), id.clone()));
    data.extend(message.receipt.map(|receipt| (RECEIPT_KEY.into(), receipt)));
    let size: usize = data.iter().chain(&notification).map(|(name, text)| name.len() + text.len()).sum();
    if size > MOST_BYTES {
        return Err(bad_message(format!("the message has {size} bytes, and FCM takes {MOST_BYTES}")));
    }

    let ttl =
        message.expires_at.map_or(LONGEST_TTL, |end| between(message.now, end).max(options.min_ttl).min(LONGEST_TTL));
    let (priority, urgency) = match options.priority {
        Priority::High => ("HIGH", "high"),
        Priority::Normal => ("NORMAL", "normal"),
    };
    // APNs takes priority 10 only with something to show.
    let apns_priority = if matches!(options.priority, Priority::High) && !notification.is_empty() { "10" } else { "5" };
    let body = Body {
        token,
        topic,
        data,
        notification,
        android: Android { priority, ttl: format!("{}s", ttl.as_secs()) },
        webpush: Headers { headers: WebPush { ttl: ttl.as_secs().to_string(), urgency } },
        apns: Headers {
            headers: ApnsHeaders { apns_priority, apns_expiration: (message.now + ttl).timestamp().to_string() },
        },
    };
    let mut json = Vec::with_capacity(size + recipient.len() + 320);
    serde_json::to_writer(&mut json, &Envelope { message: body }).map_err(|error| bad_message(error.to_string()))?;
    Ok(Request { id, body: json, token: token.map(String::from) })
}
