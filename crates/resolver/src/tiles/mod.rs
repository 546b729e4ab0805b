//! What each back end can run, and with which tiles.

mod latency;

use crate::{Backend, Card, Choice, Layer};

impl Backend {
    /// Why this back end cannot run that layer on that card.
    pub fn refusal(self, card: &Card, layer: &Layer) -> Option<String> {
        match self {
            Self::Latency => latency::refusal(card, layer),
            Self::DeepGemm | Self::Cutlass => Some("it is not built".into()),
        }
    }

    /// The choices worth timing at that many tokens, best guess first; none if it refuses the layer. Each is correct
    /// at any number of tokens.
    pub fn candidates(self, card: &Card, layer: &Layer, tokens: usize) -> Vec<Choice> {
        match self {
            _ if self.refusal(card, layer).is_some() => Vec::new(),
            Self::Latency => latency::candidates(card, layer, tokens),
            Self::DeepGemm | Self::Cutlass => Vec::new(),
        }
    }
}
