//! One connection to the broker, opened again when it breaks, and a pool of channels on it.
//!
//! A channel has one message in flight. A broker closes the whole channel for one bad message, and lapin pairs a
//! returned message with whichever confirm comes next, which among several could mark the wrong row as sent.

use std::{ops::Deref, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use lapin::{
    Channel, Connection, ConnectionProperties, ErrorKind,
    options::ConfirmSelectOptions,
    protocol::{AMQPErrorKind, AMQPHardError, AMQPSoftError},
    runtime::default_runtime,
    tcp::{AsyncTcpStream, RustlsConnector},
    uri::AMQPUri,
};
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    destination::tls::certificate_fix,
    row::{Cause, Failure, Fault},
};

/// Hosted brokers allow as few as 200.
const MOST_CHANNELS: u16 = 128;
/// A silent connection is given up after two of these.
const HEARTBEAT_SECONDS: u16 = 10;
const LONGEST_CONNECT: Duration = Duration::from_secs(5);
const LONGEST_CLOSE: Duration = Duration::from_secs(1);

/// All the sends that wait for a connection share one attempt.
type Connecting = Shared<BoxFuture<'static, Result<Arc<Link>, Failure>>>;

pub struct Broker {
    uri: AMQPUri,
    tls: Option<Arc<ClientConfig>>,
    link: Mutex<Option<Connecting>>,
}

struct Link {
    connection: Connection,
    idle: Mutex<Vec<Channel>>,
    slots: Arc<Semaphore>,
}

/// Dropping it closes the channel, so that a late confirm is never taken for the next message's.
pub struct PooledChannel {
    channel: Channel,
    link: Arc<Link>,
    _slot: Option<OwnedSemaphorePermit>,
}

impl Deref for PooledChannel {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.channel
    }
}

impl PooledChannel {
    pub fn give_back(self) {
        self.link.idle.lock().push(self.channel);
    }
}

impl Broker {
    pub fn new(mut uri: AMQPUri, tls: Option<ClientConfig>) -> Self {
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        // A URL that ends with a slash names a vhost with no name, which cannot exist.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        Self { uri, tls: tls.map(Arc::new), link: Mutex::default() }
    }

    pub async fn channel(&self) -> Result<PooledChannel, Failure> {
        let link = self.link().await?;
        let slot = link.slots.clone().acquire_owned().await.ok();
        if let Some(blocked) = link.blocked() {
            return Err(blocked);
        }
        let idle = std::iter::from_fn(|| link.idle.lock().pop()).find(|channel| channel.status().connected());
        let channel = match idle {
            Some(channel) => channel,
            None => link.open_channel().await.map_err(failure)?,
        };
        Ok(PooledChannel { channel, link, _slot: slot })
    }

    pub fn stall(&self) -> Option<Failure> {
        self.current()?.blocked()
    }

    pub async fn close(&self) {
        if let Some(link) = self.current() {
            let _ = tokio::time::timeout(LONGEST_CLOSE, link.connection.close(200, "stopping".into())).await;
        }
    }

    fn current(&self) -> Option<Arc<Link>> {
        self.link.lock().as_ref()?.peek()?.as_ref().ok().cloned()
    }

    fn link(&self) -> Connecting {
        let mut link = self.link.lock();
        let is_usable = |connecting: &&Connecting| {
            connecting.peek().is_none_or(|link| link.as_ref().is_ok_and(|link| link.connection.status().connected()))
        };
        match link.as_ref().filter(is_usable) {
            Some(connecting) => connecting.clone(),
            None => link.insert(connect(self.uri.clone(), self.tls.clone()).boxed().shared()).clone(),
        }
    }
}

impl Link {
    async fn open_channel(&self) -> lapin::Result<Channel> {
        let channel = self.connection.create_channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        Ok(channel)
    }

    /// A broker that has blocked a connection reads nothing from it, so a message would wait in the socket.
    fn blocked(&self) -> Option<Failure> {
        let why = "the broker blocks publishers, because it is short of memory or disk";
        self.connection.status().blocked().then(|| Cause::Unavailable.because(Fault::Destination, why))
    }
}

async fn connect(uri: AMQPUri, tls: Option<Arc<ClientConfig>>) -> Result<Arc<Link>, Failure> {
    let properties = ConnectionProperties::default().with_connection_name(env!("CARGO_PKG_NAME").into());
    let connecting = async {
        let runtime = default_runtime()?;
        let own_runtime = runtime.clone();
        // lapin's own would trust the system's authorities beside ca_file.
        let open_socket = async move |uri: AMQPUri, _| {
            let (host, port) = (uri.authority.host, uri.authority.port);
            let socket =
                AsyncTcpStream::connect(&own_runtime, own_runtime.to_socket_addrs((host.clone(), port))).await?;
            Ok(match tls.clone() {
                Some(tls) => socket.into_rustls(&RustlsConnector::from(tls), &host).await?,
                None => socket,
            })
        };
        Connection::connector(uri, runtime, open_socket, properties).await
    };
    let too_slow = |_| Cause::Transport.because(Fault::Destination, "no connection within 5s");
    let connected = tokio::time::timeout(LONGEST_CONNECT, connecting).await.map_err(too_slow)?;
    let connection = connected.map_err(|error| failure(error).blame(Fault::Destination))?;
    // Half of the broker's limit, since a channel that is being closed still counts.
    let slots = (connection.configuration().channel_max() / 2).clamp(1, MOST_CHANNELS);
    Ok(Arc::new(Link { connection, idle: Mutex::default(), slots: Semaphore::new(slots.into()).into() }))
}

pub fn failure(error: lapin::Error) -> Failure {
    let ErrorKind::ProtocolError(refusal) = error.kind() else {
        let problem = error.to_string();
        let fix = certificate_fix(&problem).map(|fix| format!("; {fix}")).unwrap_or_default();
        return Cause::Transport.because(Fault::Destination, problem + &fix);
    };
    let (cause, fault) = match refusal.kind() {
        AMQPErrorKind::Soft(AMQPSoftError::NOTFOUND) => (Cause::NoTopic, Fault::Destination),
        // After the login, a permission may be missing for just some routing keys.
        AMQPErrorKind::Soft(AMQPSoftError::ACCESSREFUSED) => (Cause::Credentials, Fault::Configuration),
        AMQPErrorKind::Hard(AMQPHardError::NOTALLOWED) => (Cause::Credentials, Fault::Destination),
        AMQPErrorKind::Soft(AMQPSoftError::PRECONDITIONFAILED | AMQPSoftError::CONTENTTOOLARGE) => {
            (Cause::Rejected, Fault::Permanent)
        }
        _ => (Cause::Unavailable, Fault::Destination),
    };
    cause.because(fault, refusal.get_message().as_str())
}
