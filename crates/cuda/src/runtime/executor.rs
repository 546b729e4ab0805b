//! Keeps steps in flight on one GPU: a step of decodes replays CUDA graphs, and any other is launched directly.
//!
//! A step has two parts, and the second begins with sampling. So it can be queued when its masks have come, while the
//! first runs, and no kernel ever waits for the host.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use octavo_protocol::{Capacity, DeviceError, Executor, RowMasks, RowOutput, Step, Work};

use super::Communicator;
use super::input_batch::{InputBatch, SlotState};
use super::model_runner::{HostAddresses, ModelRunner};
use super::step_sizes::StepSizes;
use super::throttle::Throttle;
use crate::driver::{Event, Gpu, Graph, Launch, Launcher, Memory, Pinned};
use crate::error::{Error, Result};
use crate::ops::queue::Workspace;

/// It has a launcher and no compiler, so nothing can compile while it serves.
pub(crate) struct GpuExecutor {
    pub(super) gpu: Arc<Gpu>,
    pub(super) rank: usize,
    pub(super) capacity: Capacity,
    /// Those of its data-parallel rank.
    pub(super) slots: Range<usize>,
    /// Which of the newest step's masks are for those slots.
    pub(super) own_masks: Range<usize>,
    pub(super) launcher: Launcher,
    pub(super) runner: ModelRunner,
    pub(super) workspace: Workspace,
    pub(super) slot_states: Vec<SlotState>,
    pub(super) idle: Vec<StepBuffers>,
    pub(super) in_flight: VecDeque<(StepBuffers, InputBatch)>,
    /// The second part of the newest step, while that awaits its masks.
    pub(super) held_back: Option<SecondPart>,
    /// Absent for a single rank.
    pub(super) communicator: Option<Communicator>,
    pub(super) throttle: Throttle,
    pub(super) _memory: Memory,
}

/// All that one step in flight has to itself. Kernels read and write its pinned memory directly, so that no DMA
/// transfer stands between one CUDA graph and the next.
pub(super) struct StepBuffers {
    pub(super) tables: Pinned,
    pub(super) sampled: Pinned,
    pub(super) reports: Pinned,
    pub(super) drafts: Pinned,
    pub(super) masks: Pinned,
    pub(super) done: Event,
    /// For each number of drafts, in rising order of size.
    pub(super) graphs: Vec<DecodeGraphs>,
}

pub(super) struct DecodeGraphs {
    pub(super) sequences: usize,
    pub(super) drafts: usize,
    pub(super) parts: [Graph; 2],
    /// Both parts in one, for steps so short that the gap between two graphs would show.
    pub(super) whole: Option<Graph>,
}

pub(super) enum SecondPart {
    /// An index into [`StepBuffers::graphs`].
    Graph(usize),
    Launches(Vec<Launch>),
}

/// The second part is queued on its own, perhaps after a copy, so its first launch overlaps nothing.
pub(super) fn split_off_second_part(launches: &mut Vec<Launch>, first_part: usize) -> Vec<Launch> {
    let mut second_part = launches.split_off(first_part);
    if let Some(first) = second_part.first_mut() {
        first.pdl = false;
    }
    second_part
}

impl StepBuffers {
    pub(super) fn addresses(&self) -> HostAddresses {
        let [tables, sampled, reports, drafts] =
            [&self.tables, &self.sampled, &self.reports, &self.drafts].map(Pinned::device_ptr);
        HostAddresses { tables, sampled, reports, drafts }
    }
}

impl GpuExecutor {
    pub(super) fn launch(&mut self, whole_step: &Step) -> Result<()> {
        let step;
        (step, self.own_masks) = whole_step.part(self.slots.clone());
        let step = &*step;
        self.update_slots(step)?;
        let mut buffers = self.idle.pop().expect("at most two steps are in flight");
        let sizes = StepSizes::of(whole_step, &self.capacity);
        let sequences = sizes.sequences.iter().copied().max().unwrap_or(0);
        let only_decodes = whole_step.rows.iter().all(|row| matches!(row.work, Work::Decode { .. }));
        let suits = |it: &DecodeGraphs| only_decodes && it.drafts == step.drafts && sequences <= it.sequences;
        let graphs = buffers.graphs.iter().position(suits);
        let padding = graphs.map_or(0, |index| buffers.graphs[index].sequences - step.rows.len());
        let short_prefills = self.runner.short_prefills();
        let inputs = InputBatch::new(step, padding, &self.slot_states, &self.capacity, short_prefills);

        let mut queue = self.runner.new_queue(self.workspace);
        let second_part = match graphs {
            Some(index) => {
                inputs.place(&mut queue, self.runner.has_draft_layer);
                SecondPart::Graph(index)
            }
            None => {
                let first_part = self.runner.step(&mut queue, &inputs, &sizes, buffers.addresses());
                SecondPart::Launches(split_off_second_part(&mut queue.launches, first_part))
            }
        };
        if !self.workspace.size.covers(queue.needs()) {
            let cause = format!("it needs {:?}, and start-up provided {:?}", queue.needs(), self.workspace.size);
            return Err(Error::Driver { action: "launching a step".into(), cause });
        }
        buffers.tables.as_mut_slice()[..queue.tables.len()].copy_from_slice(&queue.tables);
        let awaits_masks = !whole_step.awaited.is_empty();
        // Ahead of every kernel, so that on a shared card no rank's copy waits behind one that needs that rank.
        if !awaits_masks {
            self.upload_masks(&mut buffers, &inputs)?;
        }
        let graphs = graphs.map(|index| &buffers.graphs[index]);
        if let Some(whole) = graphs.and_then(|graphs| graphs.whole.as_ref()).filter(|_| !awaits_masks) {
            whole.replay()?;
            self.gpu.stream().record(&buffers.done)?;
        } else {
            let first_part = queue.launches;
            graphs.map_or_else(|| self.launch_directly(&first_part), |graphs| graphs.parts[0].replay())?;
            match awaits_masks {
                true => self.held_back = Some(second_part),
                false => self.launch_second_part(&buffers, &second_part)?,
            }
        }
        self.in_flight.push_back((buffers, inputs));
        Ok(())
    }

    fn resume(&mut self, masks: &[RowMasks]) -> Result<()> {
        let second_part = self.held_back.take().expect("a step awaits its masks");
        let (mut buffers, mut inputs) = self.in_flight.pop_back().expect("a step is in flight");
        inputs.fill_awaited_masks(&masks[self.own_masks.clone()]);
        let launched =
            self.upload_masks(&mut buffers, &inputs).and_then(|()| self.launch_second_part(&buffers, &second_part));
        self.in_flight.push_back((buffers, inputs));
        launched
    }

    fn upload_masks(&self, buffers: &mut StepBuffers, inputs: &InputBatch) -> Result<()> {
        let table = self.runner.slots.sequences.masks;
        let bytes = table.encode(&inputs.masks, buffers.masks.as_mut_slice());
        self.gpu.stream().upload(table.start, &buffers.masks, bytes)
    }

    fn launch_second_part(&mut self, buffers: &StepBuffers, part: &SecondPart) -> Result<()> {
        match part {
            SecondPart::Graph(index) => buffers.graphs[*index].parts[1].replay()?,
            SecondPart::Launches(launches) => self.launch_directly(launches)?,
        }
        self.gpu.stream().record(&buffers.done)
    }

    fn launch_directly(&mut self, launches: &[Launch]) -> Result<()> {
        let Some(communicator) = &self.communicator else { return self.launcher.run(launches) };
        // Our own collectives give up on a peer before this does.
        self.throttle.run(&self.launcher, self.gpu.stream(), launches, 2 * communicator.peer_wait)
    }

    pub(super) fn finish(&mut self, deadline: Duration) -> Result<Vec<RowOutput>> {
        let (buffers, _) = self.in_flight.front().expect("a step is in flight");
        buffers.done.wait_with(self.launcher.nccl, deadline)?;
        self.communicator.iter().try_for_each(Communicator::ensure_peers_answered)?;
        let (buffers, inputs) = self.in_flight.pop_front().expect("a step is in flight");
        let drafts = if self.runner.has_draft_layer { inputs.drafts * inputs.sequences.len() } else { 0 };
        let drafts = &buffers.drafts.as_slice()[..drafts];
        let outputs = inputs.outputs(buffers.sampled.as_slice(), buffers.reports.as_slice(), drafts);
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
            let lengths = &mut self.slot_states[row.slot].table_lengths;
            slots.append_pages(stream, row.slot, lengths, [&row.new_pages, &row.new_window_pages])?;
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

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        self.resume(masks).map_err(|error| self.blame(&error))
    }

    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        self.finish(deadline).map_err(|error| self.blame(&error))
    }
}
