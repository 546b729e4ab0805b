//! What one peer is sent: the batches of its subscription, or the replays that it asks for.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use tokio::sync::mpsc::Receiver;

use super::feed::Feed;
use super::wire::Batch;
use super::zmtp::{Connection, Stream, broken_rule};

const SUBSCRIBE: u8 = 1;
const UNSUBSCRIBE: u8 = 0;
const END_OF_REPLAY: i64 = -1;

#[derive(Clone, Copy)]
pub(super) enum Role {
    Publish,
    Replay,
}

/// Ends only in an error, which may be that the peer has left.
pub(super) async fn serve(stream: impl Stream, role: Role, feed: &Feed) -> io::Result<()> {
    match role {
        Role::Publish => publish(Connection::open(stream, "PUB", &["SUB", "XSUB"]).await?, feed).await,
        Role::Replay => replay(Connection::open(stream, "ROUTER", &["DEALER", "REQ"]).await?, feed).await,
    }
}

async fn publish(mut peer: Connection<impl Stream>, feed: &Feed) -> io::Result<()> {
    // A subscription names a prefix of the topic.
    let mut prefix_lengths = HashSet::new();
    let mut batches = None;
    loop {
        tokio::select! {
            message = peer.receive() => {
                match message?.concat().split_first().filter(|(_, prefix)| feed.topic.starts_with(prefix)) {
                    Some((&SUBSCRIBE, prefix)) => prefix_lengths.insert(prefix.len()),
                    Some((&UNSUBSCRIBE, prefix)) => prefix_lengths.remove(&prefix.len()),
                    _ => continue,
                };
                batches = (!prefix_lengths.is_empty()).then(|| batches.unwrap_or_else(|| feed.subscribe()));
            }
            Some(batch) = next(&mut batches) => {
                peer.send(&[&feed.topic, &batch.number.to_be_bytes(), &batch.payload]).await?;
            }
        }
    }
}

async fn next(batches: &mut Option<Receiver<Arc<Batch>>>) -> Option<Arc<Batch>> {
    batches.as_mut()?.recv().await
}

async fn replay(mut peer: Connection<impl Stream>, feed: &Feed) -> io::Result<()> {
    loop {
        let first = match peer.receive().await?.as_slice() {
            [delimiter, number] if delimiter.is_empty() => number.as_slice().try_into().ok().map(u64::from_be_bytes),
            _ => None,
        };
        let first =
            first.ok_or_else(|| broken_rule("a request must be an empty frame and then a number of 8 bytes"))?;
        for batch in feed.since(first) {
            peer.send(&[b"", &feed.topic, &batch.number.to_be_bytes(), &batch.payload]).await?;
        }
        peer.send(&[b"", b"", &END_OF_REPLAY.to_be_bytes(), b""]).await?;
    }
}
