//! Several ranks behind one [`Executor`], each a [`GpuExecutor`] on a thread of its own. All run every step and, having
//! the same logits, reach the same tokens.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use octavo_ops::{Program, WeightSource};
use octavo_protocol::{Capacity, DeviceError, Executor, RowOutput, Step};
use octavo_resolver::{GemmProblem, Plan, PlanOptions};

use super::communicator::{Placement, RankContext};
use super::start::choose_plan;
use super::{GpuExecutor, GpuSettings};
use crate::error::{Error, Result};
use crate::ops::comm::CommShape;

pub struct GpuRanks {
    plan: Plan,
    capacity: Capacity,
    orders: Vec<Sender<Order>>,
    /// One from each rank for each order.
    answers: Receiver<Result<Vec<RowOutput>, DeviceError>>,
}

#[derive(Clone)]
enum Order {
    Submit(Arc<Step>),
    Collect(Duration),
}

impl GpuRanks {
    /// Starts this process's ranks, one on each of the placement's devices.
    pub fn start(
        ranks: Vec<(Program, impl WeightSource + Send + 'static)>,
        placement: &Placement,
        settings: &GpuSettings,
        options: &PlanOptions,
    ) -> Result<Self> {
        let gpus = placement.open()?;
        // Ranks differ where one has a shared expert to itself, or a shorter part of the vocabulary.
        let layers: Vec<_> = ranks.iter().map(|(program, _)| GemmProblem::all(program)).collect();
        let mut plans: Vec<Plan> = Vec::new();
        for (index, (program, _)) in ranks.iter().enumerate() {
            let alike = || (0..ranks.len()).filter(|&other| layers[other] == layers[index]);
            plans.push(match alike().find_map(|other| plans.get(other)) {
                Some(plan) => plan.clone(),
                None => {
                    tracing::info!("planning for ranks {:?}", Vec::from_iter(alike().map(|it| ranks[it].0.rank.index)));
                    choose_plan(&Vec::from_iter(alike().map(|it| gpus[it].clone())), program, settings, options)?
                }
            });
        }
        let first_plan = plans[0].clone();
        let members = RankContext::all(placement, &gpus, ranks.iter().map(|(program, _)| CommShape::of(program)));

        let ((started, capacities), (answer, answers), mut orders) = (channel(), channel(), Vec::new());
        for ((member, (program, source)), plan) in members.into_iter().zip(ranks).zip(plans) {
            let ((order, received), started, answer) = (channel(), started.clone(), answer.clone());
            let (rank, settings) = (program.rank.index, settings.clone());
            orders.push(order);
            // A rank that fails says so before its member goes, so that its error comes ahead of the others'.
            let run = move || match GpuExecutor::start_rank(&member, &program, &source, &settings, plan) {
                Ok(executor) => {
                    let _ = started.send(Ok(executor.capacity));
                    drop(started);
                    obey(rank, executor, &received, &answer);
                }
                Err(error) => drop(started.send(Err(Error::Setup(format!("rank {rank}: {error}"))))),
            };
            let thread = std::thread::Builder::new().name(format!("gpu-rank-{rank}")).spawn(run);
            thread.map_err(|error| Error::Setup(format!("cannot start a thread for rank {rank}: {error}")))?;
        }
        drop(started);
        let capacity = |_| capacities.recv().map_err(|_| Error::Setup("a rank has stopped while starting".into()))?;
        let capacities = orders.iter().map(capacity).collect::<Result<Vec<_>>>()?;
        let capacity = capacities.into_iter().min_by_key(|it: &Capacity| it.pages).expect("there is a rank");
        Ok(Self { plan: first_plan, capacity, orders, answers })
    }

    /// The plan that the first rank runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Waits for all ranks, so none queues a step before all have queued the last. On a shared card, one rank's copy
    /// could otherwise wait in a hardware queue ahead of the very work that it waits for.
    fn order(&self, order: &Order) -> Result<Vec<Vec<RowOutput>>, DeviceError> {
        let stopped = || DeviceError("a rank has stopped".into());
        self.orders.iter().try_for_each(|rank| rank.send(order.clone()).map_err(|_| stopped()))?;
        self.orders.iter().map(|_| self.answers.recv().map_err(|_| stopped())?).collect()
    }
}

fn obey(
    rank: usize,
    mut executor: GpuExecutor,
    orders: &Receiver<Order>,
    answers: &Sender<Result<Vec<RowOutput>, DeviceError>>,
) {
    for order in orders {
        let work = std::panic::AssertUnwindSafe(|| match order {
            Order::Submit(step) => executor.submit(&step).map(|()| Vec::new()),
            Order::Collect(deadline) => executor.collect(deadline),
        });
        let panicked = |_| Err(DeviceError(format!("rank {rank} has panicked")));
        let _ = answers.send(std::panic::catch_unwind(work).unwrap_or_else(panicked));
    }
    // Peers may still be writing to its memory.
    std::mem::forget(executor);
}

impl Executor for GpuRanks {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.order(&Order::Submit(Arc::new(step.clone()))).map(drop)
    }

    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        let mut answers = self.order(&Order::Collect(deadline))?;
        let tokens = |rows: &[RowOutput]| Vec::from_iter(rows.iter().flat_map(|row| &row.sampled).map(|it| it.id));
        if answers.windows(2).any(|pair| tokens(&pair[0]) != tokens(&pair[1])) {
            return Err(DeviceError("the ranks drew different tokens; check them with `octavo doctor -tp N`".into()));
        }
        Ok(answers.swap_remove(0))
    }
}
