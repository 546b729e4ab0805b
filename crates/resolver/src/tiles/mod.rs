//! What each back end can run, and with which tiles.

mod cublaslt;
mod cutlass;
mod deepgemm;
mod latency;
mod tiled;

use octavo_ops::Format;

use crate::{Backend, Card, Choice, Layer};

impl Backend {
    /// Why this back end cannot run that layer on that card.
    pub fn refusal(self, card: &Card, layer: &Layer) -> Option<String> {
        match self {
            Self::Latency => latency::refusal(card, layer),
            Self::DeepGemm => deepgemm::refusal(card, layer),
            Self::Cutlass => cutlass::refusal(card, layer),
            Self::CublasLt => cublaslt::refusal(card, layer),
        }
    }

    /// Whether its kernels can run that choice. A stored config is held to this, and not to today's candidates.
    pub fn accepts(self, card: &Card, layer: &Layer, choice: Choice) -> bool {
        match self {
            _ if self.refusal(card, layer).is_some() => false,
            Self::Latency => latency::accepts(card, layer, choice),
            Self::DeepGemm => deepgemm::accepts(card, layer, choice),
            Self::Cutlass => cutlass::accepts(card, layer, choice),
            Self::CublasLt => choice == cublaslt::ONLY_CHOICE,
        }
    }

    /// The choices worth timing at that many tokens, best guess first; none if it refuses the layer. Each is correct
    /// at any number of tokens.
    pub fn candidates(self, card: &Card, layer: &Layer, tokens: usize) -> Vec<Choice> {
        match self {
            _ if self.refusal(card, layer).is_some() => Vec::new(),
            Self::Latency => latency::candidates(card, layer, tokens),
            Self::DeepGemm => deepgemm::candidates(card, layer, tokens),
            Self::Cutlass => cutlass::candidates(card, layer, tokens),
            Self::CublasLt => vec![cublaslt::ONLY_CHOICE],
        }
    }

    /// Whether it rounds activations to FP8 for such a weight, with a scale for every 128 of them.
    pub fn rounds_to_fp8(self, card: &Card, format: Format) -> bool {
        match self {
            Self::Latency => false,
            Self::DeepGemm => format.is_fp8(),
            Self::Cutlass => format.is_fp8() && cutlass::multiplies_in_fp8(card),
            Self::CublasLt => format == Format::Fp8Block,
        }
    }
}
