//! The GPU behind the engine's [`Executor`] seam.
//!
//! `lists` flattens a step, `pipeline` turns it into launches over the state in `slots`, and this file keeps two steps
//! in flight. `rehearsal` finds, with no GPU, all that steps will need, and `start` provides it. `ranks` runs
//! several of these as one.

pub(crate) mod checks;
mod lists;
mod pipeline;
mod ranks;
mod rehearsal;
pub(crate) mod slots;
mod start;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use octavo_engine::{Capacity, DeviceError, Executor, RowOutput, Step, Work};
use octavo_resolver::Plan;
pub use ranks::GpuRanks;
pub use rehearsal::Footprint;
#[cfg(test)]
pub(crate) use rehearsal::{planned_launches, step_launches};
pub use start::Settings;

use self::lists::{Lists, Seat};
use self::pipeline::{Addresses, Pipeline};
use crate::driver::{Event, Gpu, Graph, Kernels, Pinned};
use crate::error::{Error, Result};
use crate::group::Link;
use crate::launch::Launch;
use crate::memory::Memory;
use crate::queue::{Queue, Workspace};

pub struct GpuExecutor {
    gpu: Arc<Gpu>,
    rank: usize,
    plan: Plan,
    capacity: Capacity,
    kernels: Kernels,
    pipeline: Pipeline,
    workspace: Workspace,
    seats: Vec<Seat>,
    idle: Vec<Lane>,
    in_flight: VecDeque<(Lane, Lists)>,
    /// To the other ranks, if there are any.
    link: Option<Link>,
    _memory: Memory,
}

/// All that one step in flight has to itself. Kernels read and write its pinned memory directly, so no copy engine
/// stands between one graph and the next.
struct Lane {
    inbox: Pinned,
    sampled: Pinned,
    reports: Pinned,
    done: Event,
    /// By the number of sequences that they decode, in rising order.
    graphs: Vec<(usize, Graph)>,
}

impl Lane {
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
        let (stream, slots) = (self.gpu.stream(), &self.pipeline.slots);
        for admission in &step.admitted {
            self.seats[admission.slot] = Seat::of(admission, self.capacity.vocabulary);
            if self.seats[admission.slot].draw.needs_adjustments() {
                slots.write_adjustments(stream, admission)?;
            }
        }
        for row in &step.rows {
            let seat = &mut self.seats[row.slot];
            slots.write_pages(stream, row.slot, seat.pages, &row.new_pages)?;
            seat.pages += row.new_pages.len();
            if let Some(mask) = &row.mask {
                slots.write_mask(stream, row.slot, mask)?;
            }
        }
        Ok(())
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        self.update_slots(step)?;
        let mut lane = self.idle.pop().expect("at most two steps are in flight");
        let only_decodes = step.rows.iter().all(|row| matches!(row.work, Work::Decode { .. }));
        let graph = lane.graphs.iter().find(|(size, _)| only_decodes && step.rows.len() <= *size);
        let padding = graph.map_or(0, |(size, _)| size - step.rows.len());
        let lists = Lists::new(&step.rows, padding, &self.seats, &self.capacity);

        let mut queue = Queue::new(&self.gpu.card, self.workspace);
        match graph {
            Some(_) => drop(lists.place(&mut queue, self.capacity.draft_tokens)),
            None => self.pipeline.step(&mut queue, &lists, self.capacity.draft_tokens, lane.addresses()),
        }
        if !self.workspace.size.covers(queue.needs()) {
            let cause = format!("it needs {:?}, and start-up provided {:?}", queue.needs(), self.workspace.size);
            return Err(Error::Driver { action: "launching a step".into(), cause });
        }
        lane.inbox.as_mut_slice()[..queue.tables.len()].copy_from_slice(&queue.tables);
        match graph {
            Some((_, graph)) => graph.replay()?,
            None => run_directly(&mut self.kernels, &queue.launches)?,
        }
        self.gpu.stream().record(&lane.done)?;
        self.in_flight.push_back((lane, lists));
        Ok(())
    }

    fn finish(&mut self, deadline: Duration) -> Result<Vec<RowOutput>> {
        let (lane, _) = self.in_flight.front().expect("a step is in flight");
        lane.done.wait(deadline)?;
        self.link.iter().try_for_each(Link::verify)?;
        let (lane, lists) = self.in_flight.pop_front().expect("a step is in flight");
        let outputs = lists.outputs(lane.sampled.as_slice(), lane.reports.as_slice());
        self.idle.push(lane);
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
