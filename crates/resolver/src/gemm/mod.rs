//! What each back end can run, and with which tiles.

pub(crate) mod config;
mod cublaslt;
mod cutlass;
mod deepgemm;
pub(crate) mod deepgemm_layout;
pub(crate) mod input;
mod invariant;
mod latency;
pub(crate) mod persistent;
pub(crate) mod plan;
pub(crate) mod problem;
pub(crate) mod tail;
mod tiled;

use crate::{Backend, Card, GemmConfig, GemmProblem};

impl Backend {
    /// Why this back end cannot run that problem on that card.
    pub fn refusal(self, card: &Card, problem: &GemmProblem) -> Option<String> {
        match self {
            Self::Latency => latency::refusal(card, problem),
            Self::DeepGemm => deepgemm::refusal(card, problem),
            Self::Cutlass => cutlass::refusal(card, problem),
            Self::CublasLt => cublaslt::refusal(card, problem),
        }
    }

    /// Whether its kernels can run that choice. A stored config is held to this, and not to today's candidates.
    pub fn accepts(self, card: &Card, problem: &GemmProblem, choice: GemmConfig) -> bool {
        match self {
            _ if self.refusal(card, problem).is_some() => false,
            Self::Latency => latency::accepts(card, problem, choice),
            Self::DeepGemm => deepgemm::accepts(card, problem, choice),
            Self::Cutlass => cutlass::accepts(card, problem, choice),
            Self::CublasLt => choice == cublaslt::ONLY_CHOICE,
        }
    }

    /// The choices worth timing at that many tokens, best guess first; none if it refuses the problem. Each is
    /// correct at any number of tokens.
    pub fn candidates(self, card: &Card, problem: &GemmProblem, tokens: usize) -> Vec<GemmConfig> {
        match self {
            _ if self.refusal(card, problem).is_some() => Vec::new(),
            Self::Latency => latency::candidates(card, problem, tokens),
            Self::DeepGemm => deepgemm::candidates(card, problem, tokens),
            Self::Cutlass => cutlass::candidates(card, problem, tokens),
            Self::CublasLt => vec![cublaslt::ONLY_CHOICE],
        }
    }
}
