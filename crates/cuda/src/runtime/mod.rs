//! The GPU behind the engine's [`Executor`] seam.
//!
//! `inputs` flattens a step, `runner` turns it into launches over the state in `slots`, and this file keeps two steps
//! in flight. `dry_run` finds, with no GPU, all that steps will need, and `start` provides it. `ranks` runs
//! several of these as one.

pub(crate) mod communicator;
mod dry_run;
pub(crate) mod input_batch;
mod model_runner;
mod ranks;
mod start;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub use communicator::{Placement, export_group_variables};
pub use dry_run::Footprint;
#[cfg(test)]
pub(crate) use dry_run::{planned_launches, step_launches};
use octavo_protocol::{Capacity, DeviceError, Executor, RowOutput, Step, Work};
use octavo_resolver::Plan;
pub use ranks::GpuRanks;
pub use start::GpuSettings;

use self::communicator::Communicator;
use self::input_batch::{InputBatch, SlotState};
use self::model_runner::{Addresses, ModelRunner};
use crate::driver::Launch;
use crate::driver::Memory;
use crate::driver::{Event, Gpu, Graph, Kernels, Pinned};
use crate::error::{Error, Result};
use crate::ops::queue::{Queue, Workspace};

pub struct GpuExecutor {
    gpu: Arc<Gpu>,
    rank: usize,
    plan: Plan,
    capacity: Capacity,
    kernels: Kernels,
    runner: ModelRunner,
    workspace: Workspace,
    slot_states: Vec<SlotState>,
    idle: Vec<StepBuffers>,
    in_flight: VecDeque<(StepBuffers, InputBatch)>,
    /// To the other ranks, if there are any.
    communicator: Option<Communicator>,
    _memory: Memory,
}

/// All that one step in flight has to itself. Kernels read and write its pinned memory directly, so no copy engine
/// stands between one graph and the next.
struct StepBuffers {
    inbox: Pinned,
    sampled: Pinned,
    reports: Pinned,
    done: Event,
    /// By the number of sequences that they decode, in rising order.
    graphs: Vec<(usize, Graph)>,
}

impl StepBuffers {
    fn addresses(&self) -> Addresses {
        let [inbox, sampled, reports] = [&self.inbox, &self.sampled, &self.reports].map(Pinned::device_ptr);
        Addresses { inbox, sampled, reports }
    }
}

impl GpuExecutor {
    /// The plan that it runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    fn blame(&self, error: &Error) -> DeviceError {
        DeviceError(format!("rank {} on GPU {} ({}): {error}", self.rank, self.gpu.ordinal, self.gpu.card.name))
    }

    /// Sends what a step changes in its slots. The stream orders this after the step before.
    fn update_slots(&mut self, step: &Step) -> Result<()> {
        let (stream, slots) = (self.gpu.stream(), &self.runner.slots);
        for admission in &step.admitted {
            self.slot_states[admission.slot] = SlotState::of(admission, self.capacity.vocabulary);
            if self.slot_states[admission.slot].draw.needs_adjustments() {
                slots.write_adjustments(stream, admission)?;
            }
        }
        for row in &step.rows {
            let slot_state = &mut self.slot_states[row.slot];
            slots.write_pages(stream, row.slot, slot_state.pages, &row.new_pages)?;
            slot_state.pages += row.new_pages.len();
            if let Some(mask) = &row.mask {
                slots.write_mask(stream, row.slot, mask)?;
            }
        }
        Ok(())
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        self.update_slots(step)?;
        let mut buffers = self.idle.pop().expect("at most two steps are in flight");
        let only_decodes = step.rows.iter().all(|row| matches!(row.work, Work::Decode { .. }));
        let graph = buffers.graphs.iter().find(|(size, _)| only_decodes && step.rows.len() <= *size);
        let padding = graph.map_or(0, |(size, _)| size - step.rows.len());
        let inputs = InputBatch::new(&step.rows, padding, &self.slot_states, &self.capacity);

        let mut queue = Queue::new(&self.gpu.card, self.plan.constants, self.workspace);
        match graph {
            Some(_) => drop(inputs.place(&mut queue, self.capacity.draft_tokens)),
            None => self.runner.step(&mut queue, &inputs, self.capacity.draft_tokens, buffers.addresses()),
        }
        if !self.workspace.size.covers(queue.needs()) {
            let cause = format!("it needs {:?}, and start-up provided {:?}", queue.needs(), self.workspace.size);
            return Err(Error::Driver { action: "launching a step".into(), cause });
        }
        buffers.inbox.as_mut_slice()[..queue.tables.len()].copy_from_slice(&queue.tables);
        match graph {
            Some((_, graph)) => graph.replay()?,
            None => run_directly(&mut self.kernels, &queue.launches)?,
        }
        self.gpu.stream().record(&buffers.done)?;
        self.in_flight.push_back((buffers, inputs));
        Ok(())
    }

    fn finish(&mut self, deadline: Duration) -> Result<Vec<RowOutput>> {
        let (buffers, _) = self.in_flight.front().expect("a step is in flight");
        buffers.done.wait(deadline)?;
        self.communicator.iter().try_for_each(Communicator::verify)?;
        let (buffers, inputs) = self.in_flight.pop_front().expect("a step is in flight");
        let outputs = inputs.outputs(buffers.sampled.as_slice(), buffers.reports.as_slice());
        self.idle.push(buffers);
        Ok(outputs)
    }
}

/// Should the rehearsal ever miss a kernel, one slow step is better than a dead server.
fn run_directly(kernels: &mut Kernels, launches: &[Launch]) -> Result<()> {
    let known = kernels.count();
    kernels.prepare(launches)?;
    if kernels.count() > known {
        tracing::warn!("a step waited for kernels that start-up should have compiled; please report this");
    }
    kernels.run(launches)
}

impl Executor for GpuExecutor {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.launch(step).map_err(|error| self.blame(&error))
    }

    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        self.finish(deadline).map_err(|error| self.blame(&error))
    }
}
