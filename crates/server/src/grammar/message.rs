//! What the server and its workers say to each other: a length of four bytes, then one value in postcard's format.

use std::io::{self, Read};
use std::time::Duration;

use octavo_protocol::TokenId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// In place of a length, a worker has used a slice of time. Four bytes follow: its memory, in KiB. It goes on when it
/// reads a byte.
pub(super) const PAUSED: u32 = 0;

#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    /// A schema's values need a format that describes itself, so the grammar comes as JSON.
    Compile {
        json: String,
        search_time: Duration,
    },
    Masks {
        tokens: Vec<TokenId>,
        drafts: Vec<TokenId>,
    },
}

/// One mask or more, or what is wrong with the grammar.
pub(super) type Reply = Result<Vec<ByteBuf>, String>;

pub(super) fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).expect("every sequence has a known length");
    let length = bytes.len() as u32 - 4;
    bytes[..4].copy_from_slice(&length.to_be_bytes());
    bytes
}

pub(super) fn read<T: DeserializeOwned>(socket: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
    socket.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
