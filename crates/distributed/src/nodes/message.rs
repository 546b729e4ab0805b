//! What nodes say to each other: a little-endian length of eight bytes, then one value in postcard's format.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;

use octavo_protocol::{RowMasks, RowOutput, Step, Transfer, TransferEnd};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Parts;

/// Above a CPU step's activations. Memory is taken only as the bytes arrive.
const MAX_BYTES: u64 = 1 << 30;
const LENGTH_BYTES: usize = size_of::<u64>();
pub(super) const GREETING: [u8; 8] = *b"octavo\0\0";

/// The rendezvous. Its encoding never changes, so that nodes of different builds can tell each other why they part.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub(super) enum Handshake {
    Hello { greeting: [u8; 8], build: String, node_rank: usize, nnodes: usize },
    Refused(String),
    AllJoined,
}

/// Everything after the rendezvous. Only nodes of one build exchange these, so their encoding may change.
#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Message {
    Heartbeat,
    Parts(#[serde(with = "as_byte_strings")] Parts),
    Submit(Arc<Step>),
    SupplyMasks(Arc<[RowMasks]>),
    Collect {
        /// A digest of the tokens that node 0 drew in the step before.
        last_digest: u64,
    },
    /// With data parallelism, the answer to `Collect`.
    Outputs(Vec<RowOutput>),
    Transfer(Arc<[Transfer]>),
    /// The answer to `Transfer`, if any have ended. Node 0 does not wait for it.
    TransferEnds(Vec<TransferEnd>),
    /// Asks node 0 to stop as it would for a signal.
    StopRequest,
    Stopped,
    Failed(String),
}

pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; LENGTH_BYTES]).expect("every sequence has a known length");
    let length = (bytes.len() - LENGTH_BYTES) as u64;
    bytes[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    bytes
}

/// A message that is too long, malformed or followed by spare bytes is [`ErrorKind::InvalidData`].
pub(super) fn read<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let mut length = [0; LENGTH_BYTES];
    from.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_BYTES {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut bytes = Vec::new();
    if from.take(length).read_to_end(&mut bytes)? < length as usize {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    match postcard::take_from_bytes(&bytes) {
        Ok((message, [])) => Ok(message),
        _ => Err(ErrorKind::InvalidData.into()),
    }
}

/// Copies each part whole, where serde would otherwise visit megabytes one byte at a time.
mod as_byte_strings {
    use std::sync::Arc;

    use serde::{Deserialize, Deserializer, Serializer};
    use serde_bytes::{ByteBuf, Bytes};

    use crate::Parts;

    pub(super) fn serialize<S: Serializer>(parts: &Parts, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(parts.iter().map(|part| Bytes::new(part)))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Parts, D::Error> {
        Ok(Vec::<ByteBuf>::deserialize(from)?.into_iter().map(|part| Arc::new(part.into_vec())).collect())
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use octavo_protocol::{Admission, Guess, LayeredChunk, PageDuplicate, Row, Sampling, Work};

    use super::*;

    fn some<T>(rng: &mut Rng, make: impl Fn(&mut Rng) -> T) -> Vec<T> {
        (0..rng.usize(..4)).map(|_| make(rng)).collect()
    }

    /// Of any magnitude, so that every length of varint occurs.
    fn number(rng: &mut Rng) -> usize {
        rng.usize(..) >> rng.u32(..usize::BITS)
    }

    fn tokens(rng: &mut Rng) -> Vec<u32> {
        some(rng, |rng| number(rng) as u32)
    }

    fn admission(rng: &mut Rng) -> Admission {
        let sampling = Sampling {
            logit_bias: some(rng, |rng| (rng.u32(..), if rng.bool() { f32::NEG_INFINITY } else { rng.f32() })),
            held_back: tokens(rng),
            temperature: rng.f32(),
            seed: rng.u64(..),
            logprobs: rng.bool().then(|| number(rng)),
            ..Sampling::default()
        };
        let duplicate = rng.bool().then(|| PageDuplicate { from: number(rng) as u32, to: number(rng) as u32 });
        Admission {
            slot: number(rng),
            tokens: tokens(rng).into(),
            prompt_len: number(rng),
            sampling: sampling.into(),
            duplicate,
        }
    }

    fn row(rng: &mut Rng) -> Row {
        let work = if rng.bool() {
            let next = rng.bool().then(|| rng.u32(..));
            Work::Prefill { start: number(rng), tokens: tokens(rng), next, score: rng.bool().then(|| number(rng)) }
        } else {
            Work::Decode { max_position: number(rng) }
        };
        Row {
            slot: number(rng),
            new_pages: tokens(rng),
            new_window_pages: tokens(rng),
            work,
            mask: rng.bool().then(|| tokens(rng).into()),
        }
    }

    fn message(rng: &mut Rng) -> Message {
        match rng.u8(..10) {
            0 => Message::Heartbeat,
            1 => Message::Parts(some(rng, |rng| Arc::new(some(rng, |rng| rng.u8(..))))),
            2 => Message::Collect { last_digest: rng.u64(..) },
            3 => Message::StopRequest,
            4 => Message::Stopped,
            5 => Message::Failed(some(rng, |rng| rng.char(..)).into_iter().collect()),
            6 => Message::SupplyMasks(some(rng, |rng| some(rng, |rng| rng.bool().then(|| tokens(rng).into()))).into()),
            _ => Message::Submit(Arc::new(Step {
                admitted: some(rng, admission),
                rows: some(rng, row),
                drafts: number(rng),
                guesses: some(rng, |rng| Guess { slot: number(rng), start: number(rng), tokens: tokens(rng) }),
                awaited: some(rng, number),
                layered: rng.bool().then(|| LayeredChunk { slot: number(rng), layers: number(rng)..number(rng) }),
            })),
        }
    }

    fn refusal(mut bytes: &[u8]) -> Option<ErrorKind> {
        read::<Message>(&mut bytes).err().map(|error| error.kind())
    }

    fn framed(body: &[u8]) -> Vec<u8> {
        [&(body.len() as u64).to_le_bytes(), body].concat()
    }

    #[test]
    fn messages_arrive_in_order_as_they_were_sent() {
        let mut rng = Rng::with_seed(1);
        let sent = Vec::from_iter((0..500).map(|_| message(&mut rng)));
        let stream = Vec::from_iter(sent.iter().flat_map(encode));
        let mut rest = stream.as_slice();
        for message in sent {
            assert_eq!(format!("{:?}", read::<Message>(&mut rest).unwrap()), format!("{message:?}"));
        }
        assert!(rest.is_empty());
    }

    #[test]
    fn a_truncated_padded_or_oversized_message_is_refused() {
        let mut rng = Rng::with_seed(2);
        for whole in (0..100).map(|_| encode(&message(&mut rng))) {
            let body = &whole[LENGTH_BYTES..];
            assert!((0..whole.len()).all(|length| refusal(&whole[..length]) == Some(ErrorKind::UnexpectedEof)));
            assert!((0..body.len()).all(|length| refusal(&framed(&body[..length])) == Some(ErrorKind::InvalidData)));
            assert_eq!(refusal(&framed(&[body, &[0]].concat())), Some(ErrorKind::InvalidData));
        }
        assert_eq!(refusal(&(MAX_BYTES + 1).to_le_bytes()), Some(ErrorKind::InvalidData));
    }

    #[test]
    fn a_list_that_claims_more_than_its_message_holds_is_refused() {
        let mut body = encode(&Message::Submit(Arc::default()))[LENGTH_BYTES..][..1].to_vec();
        body.extend(&encode(&(usize::MAX / 2))[LENGTH_BYTES..]);
        assert_eq!(refusal(&framed(&body)), Some(ErrorKind::InvalidData));
    }

    #[test]
    fn garbage_and_damage_never_panic() {
        const TRIALS: usize = 5000;
        let mut rng = Rng::with_seed(3);
        let mut garbage_refused = 0;
        let mut damage_refused = 0;
        for _ in 0..TRIALS {
            let mut garbage = vec![0; rng.usize(..64)];
            rng.fill(&mut garbage);
            garbage_refused += usize::from(refusal(&framed(&garbage)).is_some());

            let mut damaged = encode(&message(&mut rng));
            let index = rng.usize(..damaged.len());
            damaged[index] ^= rng.u8(1..);
            damage_refused += usize::from(refusal(&damaged).is_some());
        }
        assert!(garbage_refused > TRIALS * 9 / 10, "{garbage_refused}");
        // Damage inside a number only makes another number.
        assert!(damage_refused > TRIALS / 4, "{damage_refused}");
    }

    #[test]
    fn the_handshake_s_bytes_never_change() {
        let hello = Handshake::Hello { greeting: GREETING, build: "v".into(), node_rank: 1, nnodes: 2 };
        assert_eq!(encode(&hello), framed(b"\x00octavo\0\0\x01v\x01\x02"));
        assert_eq!(encode(&Handshake::Refused("no".into())), framed(b"\x01\x02no"));
        assert_eq!(encode(&Handshake::AllJoined), framed(b"\x02"));
    }
}
