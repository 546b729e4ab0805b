//! The side channel: one TCP connection for each lease, which ends with it.
//!
//! | The decode server sends | The prefill server answers |
//! | --- | --- |
//! | [`Opening`] | Unless that releases the lease, its fingerprint and then a [`Grant`], or none if the lease has gone |
//! | [`Confirm`], after each read | Whether the pages are still valid |
//!
//! A frame is a length, a value in postcard's format, and an HMAC that also covers the frame before. So a client, which
//! may see a ticket, cannot get NIXL's keys with it, and whoever takes over a dead server's address cannot answer.

use std::collections::HashMap;
use std::io::{self, ErrorKind};

use octavo_engine::PageHash;
use ring::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::Secret;

const TAG_BYTES: usize = 32;
/// Enough for any message but a grant.
pub(crate) const SHORT: u32 = 4 << 10;
/// A grant of a million pages on eight ranks. Memory is taken only as the bytes arrive.
pub(crate) const LONG: u32 = 128 << 20;

/// Its encoding never changes, so that servers of different versions get as far as their fingerprints.
#[derive(Deserialize, Serialize)]
pub(crate) struct Opening {
    pub(crate) lease: String,
    /// False only releases the lease.
    pub(crate) claims: bool,
    /// Makes each connection's tags its own.
    pub(crate) nonce: String,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Grant {
    /// NIXL's description of the agent and its memory.
    #[serde(with = "serde_bytes")]
    pub(crate) metadata: Vec<u8>,
    /// The address of each part of each page.
    pub(crate) pages: HashMap<PageHash, Vec<usize>>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Confirm;

pub(crate) struct Channel<S> {
    stream: S,
    secret: Secret,
    last_tag: [u8; TAG_BYTES],
}

impl<S: AsyncRead + AsyncWrite + Unpin> Channel<S> {
    pub(crate) fn new(stream: S, secret: &Secret) -> Self {
        Self { stream, secret: secret.clone(), last_tag: [0; TAG_BYTES] }
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let body = postcard::to_extend(message, Vec::new()).map_err(io::Error::other)?;
        let length = u32::try_from(body.len()).map_err(io::Error::other)?;
        let tag = hmac::sign(&self.secret.0, &self.signed_bytes(&body));
        self.last_tag.copy_from_slice(tag.as_ref());
        self.stream.write_all(&[&length.to_be_bytes(), &body[..], &self.last_tag].concat()).await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&mut self, most_bytes: u32) -> io::Result<T> {
        let foreign = || io::Error::new(ErrorKind::InvalidData, "its message is not signed with the shared secret");
        let length = self.stream.read_u32().await?;
        if length > most_bytes {
            return Err(foreign());
        }
        let (mut body, mut tag) = (Vec::new(), [0; TAG_BYTES]);
        (&mut self.stream).take(length.into()).read_to_end(&mut body).await?;
        self.stream.read_exact(&mut tag).await?;
        hmac::verify(&self.secret.0, &self.signed_bytes(&body), &tag).map_err(|_| foreign())?;
        self.last_tag = tag;
        postcard::from_bytes(&body).map_err(io::Error::other)
    }

    fn signed_bytes(&self, body: &[u8]) -> Vec<u8> {
        [b"frame", &self.last_tag[..], body].concat()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;

    async fn frames(secret: &[u8], texts: &[&str]) -> Vec<u8> {
        let mut channel = Channel::new(Cursor::new(Vec::new()), &Secret::new(secret));
        for text in texts {
            channel.send(text).await.unwrap();
        }
        channel.stream.into_inner()
    }

    /// The texts before the first error.
    async fn received(bytes: &[u8]) -> Vec<String> {
        let mut channel = Channel::new(Cursor::new(bytes.to_vec()), &Secret::new(b"ours"));
        let mut texts = Vec::new();
        while let Ok(text) = channel.receive(SHORT).await {
            texts.push(text);
        }
        texts
    }

    #[tokio::test]
    async fn only_whole_frames_of_this_connection_and_this_secret_arrive() {
        let sent = frames(b"ours", &["one", "two"]).await;
        let (first, second) = sent.split_at(sent.len() / 2);
        assert_eq!(received(&sent).await, ["one", "two"]);
        assert_eq!(received(&[&frames(b"ours", &["other"]).await, second].concat()).await, ["other"]);
        assert!(received(&frames(b"theirs", &["one"]).await).await.is_empty());
        assert!(received(&frames(b"ours", &[&"x".repeat(SHORT as usize)]).await).await.is_empty());
        for index in 0..first.len() {
            let mut damaged = sent.clone();
            damaged[index] ^= 1;
            assert!(received(&damaged).await.is_empty() && received(&first[..index]).await.is_empty());
        }
    }
}
