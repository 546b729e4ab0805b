//! Times a GEMM problem's candidates on this card, and keeps the fastest that are right.

use std::collections::HashMap;

use octavo_resolver::{Backend, Card, GemmConfig, GemmProblem, TunedConfig};

use super::Tuner;
use crate::error::{Error, Result};
use crate::verify::cases::gemm::case;
use crate::verify::{Case, Size};

/// Up to this many tokens `latency` has no rival: it is more accurate, and it takes over work from the kernels around
/// it, which the timing of one GEMM cannot see.
pub(super) const LATENCY_ONLY_TOKENS: usize = 8;
/// With more tokens than this for each matrix, `latency` cannot win.
const LATENCY_MAX_TOKENS: usize = 128;
/// A back end whose best guess is this many times slower than another's is not searched further.
const HOPELESS: f64 = 1.6;
/// Another candidate must beat the best guess by this factor, which is more than timings vary.
const NOISE: f64 = 1.015;

/// The times of the tuned choice and of the best guess, for one GEMM problem at one batch size.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Tuned {
    pub tokens: usize,
    pub backend: Backend,
    pub micros: f64,
    /// The fastest of the back ends' best guesses.
    pub guessed_micros: f64,
}

/// One way to run a GEMM problem, at the batch size that it is timed at.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) tokens: usize,
    pub(super) choice: GemmConfig,
}

#[derive(Clone, Copy)]
struct Timed {
    candidate: Candidate,
    micros: f64,
}

impl Tuner {
    /// Records each back end's fastest choice at each of the sizes.
    pub fn tune_gemm(
        &mut self,
        problem: &GemmProblem,
        sizes: &[usize],
        config: &mut TunedConfig,
    ) -> Result<Vec<Tuned>> {
        let card = self.card().clone();
        let candidates = |backend: Backend, tokens| {
            backend.candidates(&card, problem, tokens).into_iter().map(move |choice| Candidate { tokens, choice })
        };
        let rivals = sizes.iter().flat_map(|&tokens| rivals(&card, problem, tokens).map(move |it| (it, tokens)));
        let guesses = self.time(problem, rivals.flat_map(|(backend, tokens)| candidates(backend, tokens).take(1)))?;
        let best_guess = |tokens| at(&guesses, tokens).map(|timed| timed.micros).fold(f64::INFINITY, f64::min);
        let hopeful = guesses.iter().filter(|guess| guess.micros < HOPELESS * best_guess(guess.candidate.tokens));
        let hopeful: Vec<_> = hopeful.copied().collect();
        let others = hopeful.iter().flat_map(|it| candidates(it.candidate.choice.backend, it.candidate.tokens).skip(1));
        let others = self.time(problem, others)?;

        let mut verdicts = HashMap::new();
        let mut results = Vec::new();
        for &tokens in sizes {
            let handicapped = at(&others, tokens).map(|timed| (timed.micros * NOISE, timed));
            let mut ranking: Vec<_> =
                at(&guesses, tokens).map(|timed| (timed.micros, timed)).chain(handicapped).collect();
            ranking.sort_by(|a, b| a.0.total_cmp(&b.0));
            let mut kept: Vec<(GemmConfig, f64)> = Vec::new();
            for (_, Timed { candidate, micros }) in ranking {
                // Experts can be forced on to a back end that lost, and another machine may lack cuBLASLt.
                let worth_keeping = |&(choice, best): &(GemmConfig, f64)| {
                    let may_be_off = problem.is_experts() || choice.backend == Backend::CublasLt;
                    may_be_off && choice.backend != candidate.choice.backend && micros < HOPELESS * best
                };
                if kept.iter().all(worth_keeping) && self.passes(problem, candidate, &mut verdicts)? {
                    kept.push((candidate.choice, micros));
                }
            }
            let &(GemmConfig { backend, .. }, micros) = kept
                .first()
                .ok_or_else(|| Error::Wrong(format!("nothing runs {problem} correctly at {tokens} tokens")))?;
            config.record_gemm(problem, tokens, &kept);
            results.push(Tuned { tokens, backend, micros, guessed_micros: best_guess(tokens) });
        }
        Ok(results)
    }

    fn time(&mut self, problem: &GemmProblem, candidates: impl Iterator<Item = Candidate>) -> Result<Vec<Timed>> {
        let (candidates, cases): (Vec<_>, Vec<_>) =
            candidates.map(|candidate| (candidate, candidate.case(problem))).unzip();
        self.harness.compile_ahead(&cases)?;
        let mut timed = Vec::new();
        for (candidate, case) in candidates.into_iter().zip(&cases) {
            let time = self.harness.time(case);
            let micros = self.keep_or_drop(case, time)?.map(|time| time.as_secs_f64() * 1e6);
            timed.extend(micros.map(|micros| Timed { candidate, micros }));
        }
        Ok(timed)
    }

    /// Whether the candidate matches the reference. That is slow, so only winners are checked, each at the first size
    /// that it wins.
    pub(super) fn passes(
        &mut self,
        problem: &GemmProblem,
        candidate: Candidate,
        verdicts: &mut HashMap<GemmConfig, bool>,
    ) -> Result<bool> {
        if let Some(&verdict) = verdicts.get(&candidate.choice) {
            return Ok(verdict);
        }
        let verdict = self.matches_reference(&candidate.case(problem))?;
        verdicts.insert(candidate.choice, verdict);
        Ok(verdict)
    }
}

impl Candidate {
    pub(super) fn case(&self, problem: &GemmProblem) -> Case {
        let name = format!("{:?} for {problem} at {} tokens", self.choice, self.tokens);
        case(name, Size::Timed, *problem, self.tokens, self.choice)
    }
}

fn at(timings: &[Timed], tokens: usize) -> impl Iterator<Item = Timed> {
    timings.iter().copied().filter(move |timed| timed.candidate.tokens == tokens)
}

/// The back ends worth timing at that size.
pub(super) fn rivals(card: &Card, problem: &GemmProblem, tokens: usize) -> impl Iterator<Item = Backend> + use<> {
    let tokens_per_matrix = match *problem {
        GemmProblem::Experts { routed, top_k, .. } => tokens * top_k / routed,
        GemmProblem::Linear(_) | GemmProblem::Logits(_) | GemmProblem::Mlp { .. } => tokens,
    };
    let able: Vec<_> = Backend::ALL.into_iter().filter(|backend| backend.refusal(card, problem).is_none()).collect();
    let promising = |backend: &Backend| match backend {
        Backend::Latency => tokens_per_matrix <= LATENCY_MAX_TOKENS,
        Backend::DeepGemm | Backend::Cutlass | Backend::CublasLt => tokens > LATENCY_ONLY_TOKENS,
    };
    let promising: Vec<_> = able.iter().copied().filter(promising).collect();
    if promising.is_empty() { able } else { promising }.into_iter()
}
