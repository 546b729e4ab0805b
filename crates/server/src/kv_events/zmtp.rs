//! One connection of ZMTP 3.0, ZeroMQ's wire protocol, with no security mechanism.
//!
//! The `zeromq` crate will not do: it queues without bound for a subscriber that has stopped reading, allocates
//! whatever length a peer's frame claims, and never calls a lost subscriber again.

use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub(super) const MAX_TOPIC_BYTES: usize = 1024;
/// Peers send only subscriptions and numbers.
const MAX_INCOMING_BYTES: usize = 4 * MAX_TOPIC_BYTES;
const MAX_INCOMING_FRAMES: usize = 8;
/// For a peer to introduce itself, or to take any of what it is sent.
const PATIENCE: Duration = Duration::from_secs(60);

const GREETING_BYTES: usize = 64;
/// The signature, the version and the mechanism. Zeros fill the rest.
const GREETING: &[u8] = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x00NULL";

/// The flags of a frame.
const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

pub(super) struct Connection<S> {
    stream: S,
    unread: Vec<u8>,
    unsent: Vec<u8>,
    /// The frames so far of the message that is coming in.
    message: Vec<Vec<u8>>,
}

impl<S: Stream> Connection<S> {
    /// Meets the peer as a socket of `own_type`.
    pub(super) async fn open(stream: S, own_type: &str, peer_types: &[&str]) -> io::Result<Self> {
        let mut connection = Self { stream, unread: Vec::new(), unsent: GREETING.into(), message: Vec::new() };
        connection.unsent.resize(GREETING_BYTES, 0);
        in_time(connection.shake_hands(own_type, peer_types)).await?;
        Ok(connection)
    }

    async fn shake_hands(&mut self, own_type: &str, peer_types: &[&str]) -> io::Result<()> {
        self.flush().await?;
        let mut greeting = [0; GREETING_BYTES];
        let (signature_and_major, rest) = greeting.split_at_mut(11);
        self.stream.read_exact(signature_and_major).await?;
        if !matches!(signature_and_major, [0xff, .., 0x7f, 3..=u8::MAX]) {
            return Err(broken_rule("it does not speak ZeroMQ's protocol, ZMTP 3"));
        }
        self.stream.read_exact(rest).await?;
        if !rest[1..].starts_with(b"NULL\0") {
            return Err(broken_rule("it asks for a security mechanism, and there is none"));
        }
        self.queue_frame(COMMAND, &[b"\x05READY", socket_type(own_type).as_slice()].concat());
        let (flags, command) = self.frame().await?;
        let properties = command.strip_prefix(b"\x05READY").filter(|_| flags & COMMAND != 0).unwrap_or_default();
        let has = |property: Vec<u8>| properties.windows(property.len()).any(|it| it.eq_ignore_ascii_case(&property));
        if !peer_types.iter().copied().map(socket_type).any(has) {
            return Err(broken_rule(&format!("its socket is not a {}", peer_types.join(" or "))));
        }
        Ok(())
    }

    pub(super) async fn send(&mut self, frames: &[&[u8]]) -> io::Result<()> {
        for (index, frame) in frames.iter().enumerate() {
            self.queue_frame(if index + 1 < frames.len() { MORE } else { 0 }, frame);
        }
        self.flush().await
    }

    /// The next message's frames. Answers heartbeats meanwhile. Cancel safe.
    pub(super) async fn receive(&mut self) -> io::Result<Vec<Vec<u8>>> {
        loop {
            let (flags, body) = self.frame().await?;
            if flags & COMMAND != 0 {
                if let Some([_, _, context @ ..]) = body.strip_prefix(b"\x04PING") {
                    self.queue_frame(COMMAND, &[b"\x04PONG", context].concat());
                }
                continue;
            }
            self.message.push(body);
            if flags & MORE == 0 {
                return Ok(std::mem::take(&mut self.message));
            }
            if self.message.len() == MAX_INCOMING_FRAMES {
                return Err(broken_rule(&format!("it sent a message of more than {MAX_INCOMING_FRAMES} frames")));
            }
        }
    }

    async fn frame(&mut self) -> io::Result<(u8, Vec<u8>)> {
        self.flush().await?;
        loop {
            if let Some(frame) = self.take_frame()? {
                return Ok(frame);
            }
            if self.stream.read_buf(&mut self.unread).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
    }

    /// A frame's flags and body, once all of it has come.
    fn take_frame(&mut self) -> io::Result<Option<(u8, Vec<u8>)>> {
        let Some(&flags) = self.unread.first() else { return Ok(None) };
        let start = if flags & LONG == 0 { 2 } else { 9 };
        let Some(length) = self.unread.get(1..start) else { return Ok(None) };
        let length = length.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
        if length > MAX_INCOMING_BYTES {
            return Err(broken_rule(&format!("it sent a frame of more than {MAX_INCOMING_BYTES} bytes")));
        }
        let is_whole = self.unread.len() >= start + length;
        Ok(is_whole.then(|| (flags, self.unread.drain(..start + length).skip(start).collect())))
    }

    fn queue_frame(&mut self, flags: u8, body: &[u8]) {
        match u8::try_from(body.len()) {
            Ok(length) => self.unsent.extend([flags, length]),
            Err(_) => self.unsent.extend([flags | LONG].into_iter().chain((body.len() as u64).to_be_bytes())),
        }
        self.unsent.extend_from_slice(body);
    }

    async fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            match in_time(self.stream.write(&self.unsent)).await? {
                0 => return Err(ErrorKind::WriteZero.into()),
                written => drop(self.unsent.drain(..written)),
            }
        }
        Ok(())
    }
}

/// The one property of a handshake that matters here.
fn socket_type(name: &str) -> Vec<u8> {
    [b"\x0bSocket-Type", &(name.len() as u32).to_be_bytes()[..], name.as_bytes()].concat()
}

pub(super) async fn in_time<T>(wait: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| io::Error::new(ErrorKind::TimedOut, format!("it did nothing for {PATIENCE:?}"));
    tokio::time::timeout(PATIENCE, wait).await.map_err(late)?
}

pub(super) fn broken_rule(problem: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem)
}
