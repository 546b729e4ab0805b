//! Times and checks entrants in a worker process, so that a kernel that traps or hangs costs only itself.

use std::time::Instant;

use octavo_resolver::{Card, Constants};

use super::contests::Entrant;
use super::judge::{Bench, Stopped};
use crate::driver::{Gpu, Launch};
use crate::jit::CompilePool;
use crate::verify::dry_run;
use crate::verify::self_check::{Check, Checker};

pub(super) struct WorkerBench<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) constants: Constants,
    pub(super) pool: &'a CompilePool<'a>,
    pub(super) deadline: Instant,
    pub(super) worker: Option<Checker>,
}

/// None of a check that cannot be queued, which then fails in the worker.
pub(super) fn launches_of(card: &Card, constants: Constants, check: &Check) -> Vec<Launch> {
    dry_run(card, &check.case(constants).build).map_or(Vec::new(), |dry| dry.launches)
}

impl WorkerBench<'_> {
    pub(super) fn passes(&mut self, checks: &[Check]) -> Result<bool, Stopped> {
        Ok(self.ask(checks, Checker::pass_by)?.is_some())
    }

    /// The answers for all of `checks`, or none if one fails.
    fn ask<T>(
        &mut self,
        checks: &[Check],
        question: impl Fn(&Checker, &Check, Instant) -> Result<T, String>,
    ) -> Result<Option<Vec<T>>, Stopped> {
        let mut answers = Vec::new();
        for check in checks {
            self.ensure_time_is_left()?;
            self.pool.wait_for(&launches_of(&self.gpu.card, self.constants, check));
            let worker = self.worker.take().map_or_else(|| self.start_worker(), Ok)?;
            match question(&worker, check, self.deadline) {
                Ok(answer) => answers.push(answer),
                // The failure may have taken the worker's CUDA context with it, so the worker is not kept.
                Err(cause) => {
                    self.ensure_time_is_left()?;
                    tracing::warn!("passing over {check}: {cause}");
                    return Ok(None);
                }
            }
            self.worker = Some(worker);
        }
        Ok(Some(answers))
    }

    fn start_worker(&self) -> Result<Checker, Stopped> {
        Checker::in_own_process(self.gpu, self.constants, &[]).map_err(|cause| {
            tracing::warn!("measuring kernels takes a second process on GPU {}, but {cause}", self.gpu.ordinal);
            Stopped
        })
    }

    fn ensure_time_is_left(&self) -> Result<(), Stopped> {
        if Instant::now() < self.deadline { Ok(()) } else { Err(Stopped) }
    }
}

impl Bench for WorkerBench<'_> {
    const NOISE: f64 = 1.03;

    fn micros(&mut self, entrant: &Entrant) -> Result<Option<f64>, Stopped> {
        let geometric_mean = |all: Vec<f64>| all.iter().product::<f64>().powf(1.0 / all.len() as f64);
        Ok(self.ask(&entrant.timed, Checker::micros_by)?.map(geometric_mean))
    }

    fn is_right(&mut self, entrant: &Entrant) -> Result<bool, Stopped> {
        self.passes(&entrant.checked)
    }
}
