//! What a node reads from another: any bytes are refused, or are a message that survives being sent on.

#![no_main]

#[path = "../../crates/distributed/src/nodes/message.rs"]
#[allow(dead_code)]
mod message;

use std::io::ErrorKind;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use message::{Handshake, Message, encode, read};

type Parts = Vec<Arc<Vec<u8>>>;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Few mutations keep a length right, so the bytes are also tried as the body of one message.
    let framed = [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
    for stream in [bytes, &framed] {
        read_all::<Handshake>(stream);
        read_all::<Message>(stream);
    }
});

fn read_all<T: DeserializeOwned + Serialize>(mut stream: &[u8]) {
    loop {
        let sent = match read::<T>(&mut stream) {
            Ok(message) => encode(&message),
            Err(error) => return assert!(matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof)),
        };
        assert_eq!(encode(&read::<T>(&mut sent.as_slice()).unwrap()), sent);
    }
}
