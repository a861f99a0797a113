//! RabbitMQ: persistent, mandatory messages, each confirmed by the broker.

mod connection;

use std::time::Instant;

use anyhow::{Context, anyhow};
use futures_util::future::BoxFuture;
use lapin::{
    BasicProperties, Confirmation, ExchangeKind,
    options::{BasicPublishOptions, ExchangeDeclareOptions},
    types::{AMQPValue, FieldTable, ShortString},
    uri::{AMQPScheme, AMQPUri},
};
use secrecy::ExposeSecret;

use self::connection::{Broker, failure};
use super::{Destination, KIND_HEADER, Request, content_type_of, in_time, tls::Tls};
use crate::{
    config,
    message::{Message, bad_message},
    problem::problem,
    row::{Cause, Failure, Fault, Outcome},
};

const PERSISTENT: u8 = 2;
/// In a request's headers, this stands for the property.
const CONTENT_TYPE: &str = "content-type";

pub struct Amqp {
    broker: Broker,
    exchange: ShortString,
    routing_key: Option<String>,
}

impl Amqp {
    pub fn new(name: &str, config: &config::Amqp) -> anyhow::Result<Self> {
        let section = format!("amqp.{name}");
        let form = "amqp://user:password@host:5672/vhost, or amqps://";
        let url = config.url.as_ref().ok_or_else(|| problem!("{section}.url is not set"; "set it to {form}"))?;
        // The parser's error may quote the password.
        let uri: AMQPUri =
            url.expose_secret().trim().parse().map_err(|_| anyhow!("{section}.url is not of the form {form}"))?;
        let tls = Tls::trusting(&section, config.ca_file.as_deref())?;
        let tls = tls.with_identity(&section, config.client_cert_file.as_deref(), config.client_key_file.as_deref())?;
        let tls = (uri.scheme == AMQPScheme::AMQPS).then(|| tls.client_config(true)).transpose()?;
        let short = |key: &str, text: &str| ShortString::try_new(text).with_context(|| format!("{section}.{key}"));
        short("routing_key", config.routing_key.as_deref().unwrap_or_default())?;
        Ok(Self {
            broker: Broker::new(uri, tls),
            exchange: short("exchange", &config.exchange)?,
            routing_key: config.routing_key.clone(),
        })
    }
}

fn short(what: &str, text: &str) -> Result<ShortString, Failure> {
    if text.contains('\0') {
        return Err(bad_message(format!("{what} has a NUL character")));
    }
    ShortString::try_new(text).map_err(|_| bad_message(format!("{what} has {} bytes, and AMQP takes 255", text.len())))
}

/// The routing key, and all else that goes beside the body.
fn envelope(request: &Request) -> Result<(ShortString, BasicProperties), Failure> {
    let mut properties =
        BasicProperties::default().with_delivery_mode(PERSISTENT).with_message_id(short("the id", &request.id)?);
    let mut headers = FieldTable::default();
    for (name, value) in &request.headers {
        if name == CONTENT_TYPE {
            properties = properties.with_content_type(short("the content type", value)?);
            continue;
        }
        if name == KIND_HEADER {
            properties = properties.with_type(short("the kind", value)?);
        }
        headers.insert(short("a header's name", name)?, AMQPValue::LongString(value.as_str().into()));
    }
    Ok((short("the routing key", request.topic.as_deref().unwrap_or_default())?, properties.with_headers(headers)))
}

impl Destination for Amqp {
    fn request(&self, message: Message<'_>) -> Result<Request, Failure> {
        let (kind, body, mut headers) = (message.source.kind(), message.body()?, message.headers()?);
        headers.retain(|(name, _)| name != KIND_HEADER && name != CONTENT_TYPE);
        headers.extend(kind.map(|kind| (KIND_HEADER.to_owned(), kind.to_owned())));
        headers.push((CONTENT_TYPE.to_owned(), message.content_type()?.unwrap_or(content_type_of(&body)).to_owned()));
        let routing_key = message.topic()?.or(self.routing_key.as_deref()).or(kind).unwrap_or_default();
        let request =
            Request { id: message.id()?, topic: Some(routing_key.to_owned()), headers, body, ..Request::default() };
        envelope(&request).map(|_| request)
    }

    fn send(&self, request: Request, start_by: Instant) -> BoxFuture<'_, Outcome> {
        Box::pin(async move {
            let (routing_key, properties) = envelope(&request)?;
            let channel = self.broker.channel().await?;
            in_time(start_by)?;
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            let published =
                channel.basic_publish(self.exchange.clone(), routing_key.clone(), options, &request.body, properties);
            let confirmation = async { published.await?.await }.await.map_err(failure)?;
            channel.give_back();
            match confirmation {
                Confirmation::Ack(None) => Ok(()),
                Confirmation::Ack(Some(_)) => Err(Cause::Unroutable.because(
                    Fault::Configuration,
                    format!(
                        "no queue is bound to {:?} on the exchange {:?}; bind one",
                        routing_key.as_str(),
                        self.exchange.as_str()
                    ),
                )),
                Confirmation::Nack(_) | Confirmation::NotRequested => {
                    Err(Cause::Unavailable.because(Fault::Unknown, "a queue did not take the message: it may be full"))
                }
            }
        })
    }

    fn stall(&self) -> Option<Failure> {
        self.broker.stall()
    }

    fn advice(&self, cause: Cause) -> Option<&'static str> {
        match cause {
            Cause::Credentials => {
                Some("check the user, the password and the vhost in `url`, and the user's permissions")
            }
            Cause::Transport | Cause::Timeout => Some("check the host and the port in `url`, and the firewall"),
            Cause::NoTopic => Some("declare the exchange; the relay declares nothing"),
            _ => None,
        }
    }

    fn check(&self) -> Option<BoxFuture<'_, Outcome>> {
        Some(Box::pin(async {
            let channel = self.broker.channel().await?;
            // The default exchange has no name, and always exists.
            if !self.exchange.as_str().is_empty() {
                let only_look = ExchangeDeclareOptions { passive: true, ..Default::default() };
                let found = channel.exchange_declare(
                    self.exchange.clone(),
                    ExchangeKind::Direct,
                    only_look,
                    FieldTable::default(),
                );
                // Newer brokers let a user who may only write not even look.
                match found.await.map_err(failure) {
                    Err(failure) if failure.fault != Fault::Configuration => return Err(failure),
                    _ => {}
                }
            }
            channel.give_back();
            Ok(())
        }))
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.broker.close())
    }
}
