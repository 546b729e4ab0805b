//! Shortens a step of one token by one GEMM's tile at a time.

use std::time::Instant;

use octavo_resolver::{Plan, TunedConfig};
use rayon::prelude::*;

use super::bench::{WorkerBench, launches_of};
use super::contests::{Choice, Entrant};
use super::judge::{Bench, Judge, Stopped, Winner};
use super::one_token::{OneTokenStep, RivalTiles, TOKENS, checks_within, with_entrant};
use super::step_timer::StepTimer;
use crate::driver::Launch;
use crate::error::Result;
use crate::tune::small_step;

/// A GEMM's best tile changes with its neighbours', and a later round compiles nothing.
const ROUNDS: usize = 3;
/// A disturbed timing is too long, which would let a slower rival win. So the tile to beat keeps its best of a few.
const TIMINGS_TO_BEAT: usize = 3;

#[derive(Debug)]
pub(super) struct Descent {
    pub(super) step: OneTokenStep,
    pub(super) rivals: Vec<RivalTiles>,
}

impl Descent {
    /// What it will launch from the step's own `plan` on, in the order of first use.
    pub(super) fn launches(&self, plan: &Plan) -> Result<Vec<Launch>> {
        let planned = self.step.launches(plan)?;
        let of_gemm = |rivals| {
            let entrants = self.step.contest(plan, rivals).entrants;
            let checks = checks_within(&planned, plan, &entrants[0]);
            let checked = checks.iter().flat_map(|check| launches_of(&plan.card, plan.constants, check));
            // A step that cannot be queued fails in the worker.
            let steps = entrants.iter().flat_map(|it| self.step.launches(&with_entrant(plan, it.choice))).flatten();
            Vec::from_iter(steps.chain(checked).filter(|new| planned.iter().all(|known| known.kernel != new.kernel)))
        };
        let others: Vec<_> = self.rivals.par_iter().flat_map(of_gemm).collect();
        Ok([planned, others].concat())
    }

    /// Times until `deadline`, and records each winner that `checks` finds right.
    pub(super) fn run(&self, plan: Plan, checks: &mut WorkerBench, deadline: Instant, config: &mut TunedConfig) {
        let started = Instant::now();
        let mut judge = Judge::new(StepBench { step: &self.step, plan, checks, deadline, timer: None });
        let (mut decided, mut decided_since_change) = (0, 0);
        let mut first_and_last_micros = None;
        for rivals in self.rivals.iter().cycle().take(ROUNDS * self.rivals.len()) {
            let contest = self.step.contest(&judge.bench.plan, rivals);
            let Ok(winner) = judge.winner(&contest) else { break };
            if let Some(Winner { choice, micros, planned_micros }) = winner {
                let before = planned_micros.unwrap_or(micros);
                choice.record(TOKENS, micros, config);
                first_and_last_micros.get_or_insert((before, micros)).1 = micros;
                if choice != contest.entrants[0].choice {
                    tracing::info!("  {choice:#} makes a step of one token {micros:.1} us, in place of {before:.1}");
                    judge.bench.plan = with_entrant(&judge.bench.plan, choice);
                    decided_since_change = 0;
                }
            }
            decided += 1;
            decided_since_change += 1;
            if decided_since_change == self.rivals.len() {
                break;
            }
        }
        let (all, time) = (self.rivals.len(), started.elapsed());
        let gain = first_and_last_micros.map_or(String::new(), |(first, last)| {
            format!(", and its first layers take {last:.1} us, in place of {first:.1}")
        });
        tracing::info!("timed {} of {all} GEMMs in a step of one token in {time:.1?}{gain}", decided.min(all));
    }
}

struct StepBench<'a, 'pool> {
    step: &'a OneTokenStep,
    /// With the winners so far.
    plan: Plan,
    checks: &'a mut WorkerBench<'pool>,
    deadline: Instant,
    timer: Option<StepTimer>,
}

impl StepBench<'_, '_> {
    /// A failure may have taken the worker's CUDA context with it, so the worker is then not kept.
    fn least_micros(&mut self, plan: &Plan, timings: usize) -> Result<f64, String> {
        let timer =
            self.timer.take().map_or_else(|| StepTimer::start(self.checks.gpu, self.step, self.deadline), Ok)?;
        self.checks.pool.wait_for(&self.step.launches(plan).map_err(|error| error.to_string())?);
        let least = (0..timings)
            .try_fold(f64::INFINITY, |least, _| timer.micros_by(plan, self.deadline).map(|it| least.min(it)))?;
        self.timer = Some(timer);
        Ok(least)
    }

    fn ensure_time_is_left(&self) -> Result<(), Stopped> {
        if Instant::now() < self.deadline { Ok(()) } else { Err(Stopped) }
    }
}

impl Bench for StepBench<'_, '_> {
    const NOISE: f64 = small_step::NOISE;

    fn micros(&mut self, &Entrant { choice, .. }: &Entrant) -> Result<Option<f64>, Stopped> {
        self.ensure_time_is_left()?;
        let is_to_beat = matches!(choice, Choice::Gemm(problem, it) if it == self.plan.choice(&problem, TOKENS));
        let timings = if is_to_beat { TIMINGS_TO_BEAT } else { 1 };
        let cause = match self.least_micros(&with_entrant(&self.plan, choice), timings) {
            Ok(micros) => return Ok(Some(micros)),
            Err(cause) => cause,
        };
        self.ensure_time_is_left()?;
        // Any of the step's kernels may then be at fault, which the self-check will find out.
        if is_to_beat {
            tracing::warn!("a step of one token cannot be timed, so its GEMMs keep their tiles: {cause}");
            return Err(Stopped);
        }
        tracing::warn!("passing over {choice:#} in a step of one token: {cause}");
        Ok(None)
    }

    fn is_right(&mut self, entrant: &Entrant) -> Result<bool, Stopped> {
        let Ok(launches) = self.step.launches(&with_entrant(&self.plan, entrant.choice)) else { return Ok(false) };
        let checks = checks_within(&launches, &self.plan, entrant);
        Ok(!checks.is_empty() && self.checks.passes(&checks)?)
    }
}
