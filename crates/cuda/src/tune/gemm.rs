//! Times a layer's candidates on this card, and keeps the fastest that are right.

use std::collections::HashMap;

use octavo_resolver::{Backend, Card, GemmConfig, GemmProblem, TunedConfig};

use super::Tuner;
use crate::error::{Error, Result};
use crate::verify::cases::gemm::case;
use crate::verify::{Case, Size};

/// Up to here `latency` has no rival: it is more accurate, and it takes over work from the kernels around it, which the
/// timing of one layer cannot see.
pub(super) const LATENCY_ALONE: usize = 8;
/// With more tokens than this for each matrix, `latency` cannot win.
const LATENCY_AT_MOST: usize = 128;
/// A back end whose best guess is this many times slower than another's is not searched further.
const HOPELESS: f64 = 1.6;
/// Another candidate must beat the best guess by more than timings vary.
const NOISE: f64 = 1.015;

/// One layer at one batch size, as the tuned choice and the back end's best guess ran it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Tuned {
    pub tokens: usize,
    pub backend: Backend,
    pub micros: f64,
    /// The fastest of the back ends' best guesses.
    pub guessed_micros: f64,
}

#[derive(Clone, Copy)]
pub(super) struct Entrant {
    pub(super) tokens: usize,
    pub(super) choice: GemmConfig,
}

#[derive(Clone, Copy)]
struct Timed {
    entrant: Entrant,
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
        let entrants = |backend: Backend, tokens| {
            backend.candidates(&card, problem, tokens).into_iter().map(move |choice| Entrant { tokens, choice })
        };
        let rivals = sizes.iter().flat_map(|&tokens| rivals(&card, problem, tokens).map(move |it| (it, tokens)));
        let guesses = self.time(problem, rivals.flat_map(|(backend, tokens)| entrants(backend, tokens).take(1)))?;
        let best_guess = |tokens| at(&guesses, tokens).map(|timed| timed.micros).fold(f64::INFINITY, f64::min);
        let hopeful = guesses.iter().filter(|guess| guess.micros < HOPELESS * best_guess(guess.entrant.tokens));
        let hopeful: Vec<_> = hopeful.copied().collect();
        let others = hopeful.iter().flat_map(|it| entrants(it.entrant.choice.backend, it.entrant.tokens).skip(1));
        let others = self.time(problem, others)?;

        let (mut verdicts, mut results) = (HashMap::new(), Vec::new());
        for &tokens in sizes {
            let handicapped = at(&others, tokens).map(|timed| (timed.micros * NOISE, timed));
            let mut ranking: Vec<_> =
                at(&guesses, tokens).map(|timed| (timed.micros, timed)).chain(handicapped).collect();
            ranking.sort_by(|a, b| a.0.total_cmp(&b.0));
            let mut kept: Vec<(GemmConfig, f64)> = Vec::new();
            for (_, Timed { entrant, micros }) in ranking {
                // Experts can be forced on to a back end that lost, and another machine may lack cuBLASLt.
                let worth_keeping = |&(choice, best): &(GemmConfig, f64)| {
                    let may_be_off = problem.is_experts() || choice.backend == Backend::CublasLt;
                    may_be_off && choice.backend != entrant.choice.backend && micros < HOPELESS * best
                };
                if kept.iter().all(worth_keeping) && self.passes(problem, entrant, &mut verdicts)? {
                    kept.push((entrant.choice, micros));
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

    fn time(&mut self, problem: &GemmProblem, entrants: impl Iterator<Item = Entrant>) -> Result<Vec<Timed>> {
        let (entrants, cases): (Vec<_>, Vec<_>) = entrants.map(|entrant| (entrant, entrant.case(problem))).unzip();
        self.harness.compile_ahead(&cases)?;
        let mut timed = Vec::new();
        for (entrant, case) in entrants.into_iter().zip(&cases) {
            let time = self.harness.time(case);
            let micros = self.keep_or_drop(problem, entrant, time)?.map(|time| time.as_secs_f64() * 1e6);
            timed.extend(micros.map(|micros| Timed { entrant, micros }));
        }
        Ok(timed)
    }

    /// The reference is slow, so only winners are checked, and each at the first size that it wins.
    pub(super) fn passes(
        &mut self,
        problem: &GemmProblem,
        entrant: Entrant,
        verdicts: &mut HashMap<GemmConfig, bool>,
    ) -> Result<bool> {
        if let Some(&verdict) = verdicts.get(&entrant.choice) {
            return Ok(verdict);
        }
        let checked = self.harness.check(&entrant.case(problem));
        let verdict = self.keep_or_drop(problem, entrant, checked)?.is_some();
        verdicts.insert(entrant.choice, verdict);
        Ok(verdict)
    }

    /// A candidate's failure costs only that candidate, unless it took the GPU with it.
    fn keep_or_drop<T>(&self, problem: &GemmProblem, entrant: Entrant, result: Result<T>) -> Result<Option<T>> {
        if let Err(error) = &result {
            tracing::warn!("dropped {}: {error}", entrant.name(problem));
            self.harness.gpu.stream().finish()?;
        }
        Ok(result.ok())
    }
}

impl Entrant {
    fn name(&self, problem: &GemmProblem) -> String {
        format!("{:?} for {problem} at {} tokens", self.choice, self.tokens)
    }

    pub(super) fn case(&self, problem: &GemmProblem) -> Case {
        case(self.name(problem), Size::Timed, *problem, self.tokens, self.choice)
    }
}

fn at(timings: &[Timed], tokens: usize) -> impl Iterator<Item = Timed> {
    timings.iter().copied().filter(move |timed| timed.entrant.tokens == tokens)
}

/// The back ends worth timing at that size.
fn rivals(card: &Card, problem: &GemmProblem, tokens: usize) -> impl Iterator<Item = Backend> + use<> {
    let tokens_a_matrix = match *problem {
        GemmProblem::Experts { routed, top_k, .. } => tokens * top_k / routed,
        GemmProblem::Linear(_) | GemmProblem::Logits(_) | GemmProblem::Mlp { .. } => tokens,
    };
    let able: Vec<_> = Backend::ALL.into_iter().filter(|backend| backend.refusal(card, problem).is_none()).collect();
    let promising = |backend: &Backend| match backend {
        Backend::Latency => tokens_a_matrix <= LATENCY_AT_MOST,
        Backend::DeepGemm | Backend::Cutlass | Backend::CublasLt => tokens > LATENCY_ALONE,
    };
    let promising: Vec<_> = able.iter().copied().filter(promising).collect();
    if promising.is_empty() { able } else { promising }.into_iter()
}
