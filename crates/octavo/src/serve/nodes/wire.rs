//! What nodes say to each other: a length, then one typed message. Numbers are little-endian.
//!
//! Nodes of different versions get no further than [`Message::Hello`] and [`Message::Failed`], whose forms are fixed.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;

use octavo_distributed::Parts;
use octavo_protocol::{Admission, Row, Sampling, Step, Work};

/// Above a CPU step's activations. Memory is taken only as the bytes arrive.
const MAX_BYTES: usize = 1 << 30;
const GREETING: u64 = u64::from_le_bytes(*b"octavo\0\0");

#[derive(Debug)]
pub(super) enum Message {
    Hello {
        version: String,
        node: usize,
        nodes: usize,
    },
    Failed(String),
    /// Also tells a node that all have joined.
    Alive,
    Parts(Parts),
    Submit(Step),
    /// With the digest of the tokens of the step before.
    Collect(u64),
    /// Asks the first node to stop as it would for a signal.
    Leaving,
    Stopped,
}

impl Message {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = vec![0; size_of::<u64>()];
        match self {
            Self::Hello { version, node, nodes } => put!(out, 0u8, GREETING, version, node, nodes),
            Self::Failed(error) => put!(out, 1u8, error),
            Self::Alive => put!(out, 2u8),
            Self::Parts(parts) => put!(out, 3u8, parts),
            Self::Submit(step) => put!(out, 4u8, step),
            Self::Collect(digest) => put!(out, 5u8, digest),
            Self::Leaving => put!(out, 6u8),
            Self::Stopped => put!(out, 7u8),
        }
        let length = (out.len() - size_of::<u64>()) as u64;
        out[..size_of::<u64>()].copy_from_slice(&length.to_le_bytes());
        out
    }

    pub(super) fn read(from: &mut impl Read) -> io::Result<Self> {
        let (mut length, mut bytes) = ([0; size_of::<u64>()], Vec::new());
        from.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        if length > MAX_BYTES as u64 {
            return Err(ErrorKind::InvalidData.into());
        }
        if from.take(length).read_to_end(&mut bytes)? < length as usize {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let mut rest = bytes.as_slice();
        Self::decode(&mut rest).filter(|_| rest.is_empty()).ok_or(ErrorKind::InvalidData.into())
    }

    fn decode(from: &mut &[u8]) -> Option<Self> {
        Some(match u8::take(from)? {
            0 if u64::take(from)? == GREETING => {
                Self::Hello { version: Wire::take(from)?, node: Wire::take(from)?, nodes: Wire::take(from)? }
            }
            1 => Self::Failed(Wire::take(from)?),
            2 => Self::Alive,
            3 => Self::Parts(Wire::take(from)?),
            4 => Self::Submit(Wire::take(from)?),
            5 => Self::Collect(Wire::take(from)?),
            6 => Self::Leaving,
            7 => Self::Stopped,
            _ => return None,
        })
    }
}

trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn take(from: &mut &[u8]) -> Option<Self>;

    fn put_each(values: &[Self], out: &mut Vec<u8>) {
        values.iter().for_each(|value| value.put(out));
    }

    fn take_each(count: usize, from: &mut &[u8]) -> Option<Vec<Self>> {
        (0..count).map(|_| Self::take(from)).collect()
    }
}

impl Wire for u8 {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self);
    }

    fn take(from: &mut &[u8]) -> Option<Self> {
        from.split_off_first().copied()
    }

    fn put_each(values: &[Self], out: &mut Vec<u8>) {
        out.extend_from_slice(values);
    }

    fn take_each(count: usize, from: &mut &[u8]) -> Option<Vec<Self>> {
        from.split_off(..count).map(Vec::from)
    }
}

macro_rules! put {
    ($out:ident, $($value:expr),*) => {{ $($value.put(&mut $out);)* }};
}
use put;

macro_rules! numbers {
    ($($T:ty),*) => {$(
        impl Wire for $T {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }

            fn take(from: &mut &[u8]) -> Option<Self> {
                Some(Self::from_le_bytes(from.split_off(..size_of::<Self>())?.try_into().ok()?))
            }
        }
    )*};
}
numbers!(u32, u64, usize, f32);

macro_rules! structs {
    ($($T:ident { $($field:ident),* })*) => {$(
        impl Wire for $T {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn take(from: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Wire::take(from)?),* })
            }
        }
    )*};
}
structs! {
    Step { admitted, rows }
    Admission { slot, tokens, prompt_len, sampling }
    Row { slot, new_pages, work, mask }
    Sampling {
        logit_bias, min_tokens, held_back, repetition_penalty, frequency_penalty, presence_penalty, temperature, min_p,
        top_k, top_p, seed, logprobs
    }
}

impl Wire for Work {
    fn put(&self, mut out: &mut Vec<u8>) {
        match self {
            Self::Prefill { start, tokens, next, score } => put!(out, 0u8, start, tokens, next, score),
            Self::Decode { max_position } => put!(out, 1u8, max_position),
        }
    }

    fn take(from: &mut &[u8]) -> Option<Self> {
        match u8::take(from)? {
            0 => {
                let ((start, tokens), (next, score)) = Wire::take(from)?;
                Some(Self::Prefill { start, tokens, next, score })
            }
            1 => Some(Self::Decode { max_position: Wire::take(from)? }),
            _ => None,
        }
    }
}

fn put_all<T: Wire>(values: &[T], out: &mut Vec<u8>) {
    values.len().put(out);
    T::put_each(values, out);
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        put_all(self, out);
    }

    fn take(from: &mut &[u8]) -> Option<Self> {
        T::take_each(usize::take(from)?, from)
    }
}

impl<T: Wire> Wire for Arc<[T]> {
    fn put(&self, out: &mut Vec<u8>) {
        put_all(self, out);
    }

    fn take(from: &mut &[u8]) -> Option<Self> {
        Vec::take(from).map(Self::from)
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        put_all(self.as_slice(), out);
    }

    fn take(from: &mut &[u8]) -> Option<Self> {
        Vec::take(from).filter(|values| values.len() <= 1).map(|mut values| values.pop())
    }
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_all(self.as_bytes(), out);
    }

    fn take(from: &mut &[u8]) -> Option<Self> {
        Self::from_utf8(Vec::take(from)?).ok()
    }
}

impl<T: Wire> Wire for Arc<T> {
    fn put(&self, out: &mut Vec<u8>) {
        T::put(self, out);
    }

    fn take(from: &mut &[u8]) -> Option<Self> {
        T::take(from).map(Self::new)
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, mut out: &mut Vec<u8>) {
        put!(out, self.0, self.1);
    }

    fn take(from: &mut &[u8]) -> Option<Self> {
        Some((A::take(from)?, B::take(from)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn a_step() -> Message {
        let sampling = Sampling { logit_bias: vec![(7, f32::NEG_INFINITY)], logprobs: Some(3), ..Sampling::default() };
        let admitted = vec![Admission { slot: 1, tokens: [5, 6].into(), prompt_len: 2, sampling: sampling.into() }];
        let works =
            [Work::Prefill { start: 4, tokens: vec![5], next: Some(6), score: None }, Work::Decode { max_position: 9 }];
        let rows = works.map(|work| Row { slot: 1, new_pages: vec![3], work, mask: Some([0xf0].into()) });
        Message::Submit(Step { admitted, rows: rows.into() })
    }

    #[test]
    fn a_step_arrives_as_it_was_sent() {
        let read = Message::read(&mut a_step().encode().as_slice()).unwrap();
        assert_eq!(format!("{read:?}"), format!("{:?}", a_step()));
    }

    #[test]
    fn a_cut_message_is_an_error_and_a_damaged_one_never_panics() {
        let whole = a_step().encode();
        assert!((0..whole.len()).all(|length| Message::read(&mut &whole[..length]).is_err()));
        let is_refused = |index: &usize| {
            let mut damaged = whole.clone();
            damaged[*index] = 0xff;
            Message::read(&mut damaged.as_slice()).is_err()
        };
        assert!((0..whole.len()).filter(is_refused).count() > whole.len() / 4);
    }
}
