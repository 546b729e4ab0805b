//! Keeps steps in flight on one GPU: a step of decodes replays a CUDA graph, and any other is launched directly.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use octavo_protocol::{Capacity, DeviceError, Executor, RowOutput, Step, Work};

use super::Communicator;
use super::input_batch::{InputBatch, SlotState};
use super::model_runner::{HostAddresses, ModelRunner};
use crate::driver::{Event, Gpu, Graph, Launcher, Memory, Pinned};
use crate::error::{Error, Result};
use crate::ops::queue::Workspace;

/// It has a launcher and no compiler, so nothing can compile while it serves.
pub(crate) struct GpuExecutor {
    pub(super) gpu: Arc<Gpu>,
    pub(super) rank: usize,
    pub(super) capacity: Capacity,
    pub(super) launcher: Launcher,
    pub(super) runner: ModelRunner,
    pub(super) workspace: Workspace,
    pub(super) slot_states: Vec<SlotState>,
    pub(super) idle: Vec<StepBuffers>,
    pub(super) in_flight: VecDeque<(StepBuffers, InputBatch)>,
    /// Absent for a single rank.
    pub(super) communicator: Option<Communicator>,
    pub(super) _memory: Memory,
}

/// All that one step in flight has to itself. Kernels read and write its pinned memory directly, so that no DMA
/// transfer stands between one CUDA graph and the next.
pub(super) struct StepBuffers {
    pub(super) tables: Pinned,
    pub(super) sampled: Pinned,
    pub(super) reports: Pinned,
    pub(super) done: Event,
    /// By the number of sequences that they decode, in rising order.
    pub(super) graphs: Vec<(usize, Graph)>,
}

impl StepBuffers {
    pub(super) fn addresses(&self) -> HostAddresses {
        let [tables, sampled, reports] = [&self.tables, &self.sampled, &self.reports].map(Pinned::device_ptr);
        HostAddresses { tables, sampled, reports }
    }
}

impl GpuExecutor {
    pub(super) fn launch(&mut self, step: &Step) -> Result<()> {
        self.update_slots(step)?;
        let mut buffers = self.idle.pop().expect("at most two steps are in flight");
        let only_decodes = step.rows.iter().all(|row| matches!(row.work, Work::Decode { .. }));
        let graph = buffers.graphs.iter().find(|(size, _)| only_decodes && step.rows.len() <= *size);
        let padding = graph.map_or(0, |(size, _)| size - step.rows.len());
        let short_prefills = self.runner.short_prefills();
        let inputs = InputBatch::new(&step.rows, padding, &self.slot_states, &self.capacity, short_prefills);

        let mut queue = self.runner.new_queue(self.workspace);
        match graph {
            Some(_) => drop(inputs.place(&mut queue, self.capacity.draft_tokens)),
            None => self.runner.step(&mut queue, &inputs, self.capacity.draft_tokens, buffers.addresses()),
        }
        if !self.workspace.size.covers(queue.needs()) {
            let cause = format!("it needs {:?}, and start-up provided {:?}", queue.needs(), self.workspace.size);
            return Err(Error::Driver { action: "launching a step".into(), cause });
        }
        buffers.tables.as_mut_slice()[..queue.tables.len()].copy_from_slice(&queue.tables);
        match graph {
            Some((_, graph)) => graph.replay()?,
            None => self.launcher.run(&queue.launches)?,
        }
        self.gpu.stream().record(&buffers.done)?;
        self.in_flight.push_back((buffers, inputs));
        Ok(())
    }

    pub(super) fn finish(&mut self, deadline: Duration) -> Result<Vec<RowOutput>> {
        let (buffers, _) = self.in_flight.front().expect("a step is in flight");
        buffers.done.wait(deadline)?;
        self.communicator.iter().try_for_each(Communicator::ensure_peers_answered)?;
        let (buffers, inputs) = self.in_flight.pop_front().expect("a step is in flight");
        let outputs = inputs.outputs(buffers.sampled.as_slice(), buffers.reports.as_slice());
        self.idle.push(buffers);
        Ok(outputs)
    }

    /// Sends what a step changes in its slots. The stream orders this after the step before.
    fn update_slots(&mut self, step: &Step) -> Result<()> {
        let stream = self.gpu.stream();
        let slots = &self.runner.slots;
        for admission in &step.admitted {
            self.slot_states[admission.slot] = SlotState::of(admission, self.capacity.vocabulary);
            if self.slot_states[admission.slot].params.needs_adjustments() {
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

    fn blame(&self, error: &Error) -> DeviceError {
        DeviceError(format!("rank {} on GPU {} ({}): {error}", self.rank, self.gpu.ordinal, self.gpu.card.name))
    }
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
