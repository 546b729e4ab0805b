//! Reads a `prompt` of token ids in the same pass that finds a body's fields.
//!
//! Passing over a list of numbers takes as long as reading it, and an agent's history is tens of thousands of them.

use std::collections::BTreeMap;
use std::fmt;

use octavo_protocol::TokenId;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

pub(super) const PROMPT: &str = "prompt";

/// A body whose prompt, if it has one, is a list of plain token ids.
#[derive(Default)]
pub(super) struct WithPromptIds<'a> {
    /// Here the prompt is an empty list.
    pub(super) fields: BTreeMap<String, &'a RawValue>,
    pub(super) ids: Option<Vec<TokenId>>,
}

impl<'a> WithPromptIds<'a> {
    /// None for any other text, which the general parser then reads or explains.
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let mut json = serde_json::Deserializer::from_str(text);
        let body = json.deserialize_map(Self::default()).ok()?;
        json.end().ok().map(|()| body)
    }
}

impl<'a> Visitor<'a> for WithPromptIds<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(name) = entries.next_key::<String>()? {
            let value = if name == PROMPT {
                self.ids = Some(entries.next_value::<Ids>()?.0);
                serde_json::from_str("[]").map_err(A::Error::custom)?
            } else {
                entries.next_value()?
            };
            self.fields.insert(name, value);
        }
        Ok(self)
    }
}

struct Ids(Vec<TokenId>);

impl<'a> Deserialize<'a> for Ids {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(IdsVisitor)
    }
}

struct IdsVisitor;

impl<'a> Visitor<'a> for IdsVisitor {
    type Value = Ids;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("token ids")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, ids: A) -> Result<Ids, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(ids)).map(Ids)
    }

    /// The usual error would quote the whole text.
    fn visit_str<E: Error>(self, _: &str) -> Result<Ids, E> {
        Err(E::custom("a text"))
    }
}
