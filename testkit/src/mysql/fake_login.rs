//! A server that speaks only the login, for authentication plugins that the test servers do not have.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use mysql_async::consts::CapabilityFlags;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::TestCertificate;
use crate::background::{Listener, listen};
use crate::port::ANY_LOOPBACK_PORT;

/// Asks each client to switch to one plugin, records its answer, and denies it access.
pub struct FakeLogin {
    listener: Listener,
    answers: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl FakeLogin {
    /// With a certificate it offers TLS too.
    pub fn asking_for(plugin: &'static str, certificate: Option<&TestCertificate>) -> Self {
        let answers = Arc::<Mutex<Vec<_>>>::default();
        let tls = certificate.map(|certificate| certificate.acceptor(None).expect("a usable certificate"));
        let login = Login { plugin, tls, answers: answers.clone() };
        let listener = listen(ANY_LOOPBACK_PORT, move |client, _| {
            let login = login.clone();
            async move { drop(login.greet(client).await) }
        });
        Self { listener, answers }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address
    }

    /// What each client sent as its password, or as the proof of it.
    pub fn answers(&self) -> Vec<Vec<u8>> {
        self.answers.lock().clone()
    }
}

#[derive(Clone)]
struct Login {
    plugin: &'static str,
    tls: Option<TlsAcceptor>,
    answers: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Login {
    async fn greet(&self, mut client: TcpStream) -> io::Result<()> {
        let mut offered = CapabilityFlags::CLIENT_PROTOCOL_41
            | CapabilityFlags::CLIENT_SECURE_CONNECTION
            | CapabilityFlags::CLIENT_PLUGIN_AUTH;
        offered.set(CapabilityFlags::CLIENT_SSL, self.tls.is_some());
        let flags = offered.bits().to_le_bytes();
        let (connection_id, charset_and_status, nonce_length) = ([1, 0, 0, 0], [45, 0, 0], [21]);
        let greeting: [&[u8]; 9] = [
            b"\x0a8.4.0\0",
            &connection_id,
            b"12345678\0",
            &flags[..2],
            &charset_and_status,
            &flags[2..],
            &nonce_length,
            &[0; 10],
            b"123456789012\0mysql_native_password\0",
        ];
        write(&mut client, 0, &greeting.concat()).await?;

        // A request for TLS is a response that ends before the user's name.
        let (number, response) = read(&mut client).await?;
        let Some(tls) = self.tls.as_ref().filter(|_| response.len() == 32) else {
            return self.switch_plugin(client, number).await;
        };
        let mut client = tls.accept(client).await?;
        let (number, _) = read(&mut client).await?;
        self.switch_plugin(client, number).await
    }

    async fn switch_plugin(&self, mut client: impl AsyncRead + AsyncWrite + Unpin, number: u8) -> io::Result<()> {
        write(&mut client, number + 1, &[b"\xfe", self.plugin.as_bytes(), b"\0", &[7; 32]].concat()).await?;
        let (mut number, mut answer) = read(&mut client).await?;
        if self.plugin == "parsec" {
            // The first answer only asks for the salt.
            write(&mut client, number + 1, &[&b"\x01P\0"[..], &[9; 18]].concat()).await?;
            (number, answer) = read(&mut client).await?;
        }
        self.answers.lock().push(answer);
        write(&mut client, number + 1, &[&b"\xff"[..], &1045_u16.to_le_bytes(), b"#28000Access denied"].concat()).await
    }
}

/// Returns the packet's sequence number too.
async fn read(client: &mut (impl AsyncRead + Unpin)) -> io::Result<(u8, Vec<u8>)> {
    let header = client.read_u32_le().await?;
    let mut payload = vec![0; header as usize & 0xff_ffff];
    client.read_exact(&mut payload).await?;
    Ok(((header >> 24) as u8, payload))
}

async fn write(client: &mut (impl AsyncWrite + Unpin), number: u8, payload: &[u8]) -> io::Result<()> {
    let header = payload.len() as u32 | u32::from(number) << 24;
    client.write_all(&[&header.to_le_bytes(), payload].concat()).await?;
    client.flush().await
}
