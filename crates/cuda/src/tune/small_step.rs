//! A step of a few decode rows, whose weights stay on the GPU while it is timed under one plan after another.

use octavo_ops::Program;
use octavo_resolver::{GemmConfig, GemmProblem, Plan};

use super::random_step::{RandomStep, StepShape};
use crate::driver::{Launch, Memory};
use crate::error::{Error, Result};
use crate::ops::queue::{Queue, Workspace, WorkspaceSize};
use crate::verify::{Harness, Staged, dry_run};

/// The factor by which a change must shorten the step. A step is timed more steadily than one GEMM, which is a small
/// part of it.
pub(super) const NOISE: f64 = 1.002;
const CONTEXT_TOKENS: usize = 1024;
/// More workspace than a step of a few decode rows takes under any plan.
const ROOM: WorkspaceSize = WorkspaceSize { scratch_bytes: 256 << 20, table_bytes: 0 };

pub(super) struct SmallStep {
    staged: Staged<RandomStep>,
    workspace: Workspace,
    _memory: Memory,
}

impl SmallStep {
    pub(super) fn stage(harness: &mut Harness, program: &Program, plan: &Plan, tokens: usize) -> Result<Self> {
        let staged = harness.stage(&|fixture| RandomStep::new(fixture, program, plan, shape(tokens)), 0)?;
        let mut memory = Memory::on(&harness.gpu);
        Ok(Self { staged, workspace: Workspace::new(&mut memory, ROOM)?, _memory: memory })
    }

    /// All that staging and running the step would launch, found with no GPU.
    pub(super) fn dry_launches(program: &Program, plan: &Plan, tokens: usize) -> Result<Vec<Launch>> {
        Ok(dry_run(&plan.card, &|fixture| RandomStep::new(fixture, program, plan, shape(tokens)))?.launches)
    }

    pub(super) fn launches_under(&mut self, plan: Plan) -> Result<Vec<Launch>> {
        let card = plan.card.clone();
        let mut queue = Queue::new(&card, plan.constants, self.workspace);
        self.staged.result.requeue(&mut queue, plan);
        let fits = ROOM.covers(queue.needs());
        fits.then_some(queue.launches).ok_or_else(|| Error::Setup("the model is too wide to tune in a step".into()))
    }

    pub(super) fn micros_under(&mut self, harness: &mut Harness, plan: Plan) -> Result<f64> {
        const STEPS: usize = 2;
        let launches = self.launches_under(plan)?;
        harness.load(&launches)?;
        Ok(harness.time_launches(&[launches.as_slice(); STEPS].concat())?.as_secs_f64() * 1e6 / STEPS as f64)
    }
}

fn shape(tokens: usize) -> StepShape {
    StepShape { sequences: tokens, tokens: 1, context: CONTEXT_TOKENS }
}

pub(super) fn with_choice(plan: &Plan, problem: &GemmProblem, tokens: usize, choice: GemmConfig) -> Plan {
    let mut plan = plan.clone();
    let ranges =
        plan.gemms.iter_mut().filter(|planned| planned.problem == *problem).flat_map(|planned| &mut planned.ranges);
    ranges.filter(|range| range.max_tokens == tokens).for_each(|range| range.choice = choice);
    plan
}
