//! Several ranks behind one [`Executor`]: this node's, each on a thread of its own, and those of any other nodes. All
//! run every step. Those that run the same rows have the same logits, and must reach the same tokens.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use octavo_protocol::{
    Capacity, DeviceError, Executor, HostRegion, RowMasks, RowOutput, Step, TokenId, Transfer, TransferEnd,
};

use crate::host_group::PEER_STOPPED;
use crate::nodes::Followers;
use crate::tally::Tally;

type Answer<T> = Result<T, DeviceError>;

/// What one rank, or all of this node's, gave for an order.
#[derive(Default)]
struct Reply {
    outputs: Vec<RowOutput>,
    ends: Vec<TransferEnd>,
}

/// A rank's index, and its reply.
type RankReply = (usize, Reply);

/// Repeats each call on every rank. After one error, every later call returns that error.
pub struct FanOut {
    capacity: Capacity,
    host_regions: Vec<HostRegion>,
    orders: Vec<Sender<Order>>,
    /// One from each rank for each order.
    answers: Receiver<Answer<RankReply>>,
    /// This many consecutive ranks run the same rows.
    group_size: usize,
    followers: Option<Followers>,
    tally: Tally,
    failure: Option<DeviceError>,
}

#[derive(Clone)]
pub(crate) enum Order {
    Submit(Arc<Step>),
    SupplyMasks(Arc<[RowMasks]>),
    Collect(Duration),
    Transfer(Arc<[Transfer]>),
}

impl FanOut {
    /// Runs each rank's closure on a thread named after its index, and waits until all have started or one has failed.
    /// The capacity is that of the rank with the fewest pages. Among several ranks, an error at the start names its rank.
    ///
    /// Each thread keeps its executor, even after an error or a panic, until the `FanOut` is dropped or `spawn` fails.
    /// It then drops the executor without waiting for the other ranks, and nothing joins the thread. So an executor
    /// whose memory its peers write to must leak that memory.
    pub fn spawn<E: Executor, F: FnOnce() -> Result<E, DeviceError> + Send + 'static>(
        ranks: Vec<(usize, F)>,
    ) -> Result<FanOut, DeviceError> {
        let is_alone = ranks.len() == 1;
        let (started, starts) = channel();
        let (answer, answers) = channel();
        let mut orders = Vec::new();
        for (rank, start) in ranks {
            let (order, received) = channel();
            orders.push(order);
            let started = started.clone();
            let answer = answer.clone();
            let name_rank = move |error| if is_alone { error } else { DeviceError(format!("rank {rank}: {error}")) };
            let start = move || {
                let executor = start().map_err(name_rank)?;
                Ok((executor.capacity(), executor.host_regions(), executor))
            };
            let run = move || match catch_panic(rank, start) {
                Ok((capacity, host_regions, executor)) => {
                    let _ = started.send(Ok((rank, capacity, host_regions)));
                    drop(started);
                    obey(rank, executor, &received, &answer);
                }
                Err(error) => drop(started.send(Err(error))),
            };
            let thread = std::thread::Builder::new().name(format!("rank-{rank}")).spawn(run);
            thread.map_err(|error| DeviceError(format!("cannot start a thread for rank {rank}: {error}")))?;
        }
        drop(started);
        let mut starts = await_answers(&starts, orders.len())?;
        starts.sort_unstable_by_key(|&(rank, ..)| rank);
        let least = starts.iter().map(|&(_, capacity, _)| capacity).min_by_key(|capacity| capacity.pages);
        let capacity = least.ok_or_else(|| DeviceError("there is no rank to start".into()))?;
        let host_regions = starts.into_iter().flat_map(|(.., regions)| regions).collect();
        let (group_size, tally) = (orders.len(), Tally::default());
        Ok(Self { capacity, host_regions, group_size, orders, answers, followers: None, tally, failure: None })
    }

    /// For data parallelism: each `group_size` consecutive ranks give the outputs of rows of their own.
    pub fn in_groups_of(self, group_size: usize) -> Self {
        Self { group_size, ..self }
    }

    pub(crate) fn with_followers(self, followers: Followers, capacity: Capacity) -> Self {
        Self { followers: Some(followers), capacity, ..self }
    }

    /// Waits for all of this node's ranks, so none queues a step before all have queued the last. On a shared card,
    /// one rank's copy could otherwise wait in a hardware queue ahead of the very work that it waits for.
    fn order(&mut self, order: &Order) -> Answer<Reply> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        if let Some(followers) = &self.followers {
            followers.send(order);
        }
        let sent = self.orders.iter().try_for_each(|rank| rank.send(order.clone())).map_err(|_| stopped());
        let by_rank = sent.and_then(|()| await_answers(&self.answers, self.orders.len()));
        let reply = by_rank.and_then(|by_rank| join_replies(by_rank, self.group_size));
        reply.inspect_err(|error| self.failure = Some(error.clone()))
    }
}

impl Executor for FanOut {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.order(&Order::Submit(Arc::new(step.clone()))).map(drop)
    }

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        self.order(&Order::SupplyMasks(masks.into())).map(drop)
    }

    /// Each rank keeps the deadline itself.
    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        let outputs = self.order(&Order::Collect(deadline))?.outputs;
        let Some(followers) = &mut self.followers else { return Ok(outputs) };
        followers.complete(outputs).inspect_err(|error| self.failure = Some(error.clone()))
    }

    fn transfer(&mut self, transfers: &[Transfer]) -> Result<Vec<TransferEnd>, DeviceError> {
        let mut ends = self.order(&Order::Transfer(transfers.into()))?.ends;
        ends.extend(self.followers.iter().flat_map(Followers::transfer_ends));
        let members = self.orders.len() + self.followers.as_ref().map_or(0, Followers::count);
        Ok(ends.into_iter().filter_map(|end| self.tally.note(end, members)).collect())
    }

    fn host_regions(&self) -> Vec<HostRegion> {
        self.host_regions.clone()
    }
}

fn obey(rank: usize, mut executor: impl Executor, orders: &Receiver<Order>, answers: &Sender<Answer<RankReply>>) {
    for order in orders {
        let answer = catch_panic(rank, || match order {
            Order::Submit(step) => executor.submit(&step).map(|()| Reply::default()),
            Order::SupplyMasks(masks) => executor.supply_masks(&masks).map(|()| Reply::default()),
            Order::Collect(deadline) => executor.collect(deadline).map(|outputs| Reply { outputs, ends: Vec::new() }),
            Order::Transfer(new) => executor.transfer(&new).map(|ends| Reply { outputs: Vec::new(), ends }),
        });
        let _ = answers.send(answer.map(|reply| (rank, reply)));
    }
}

/// Runs some of a rank's work, and turns a panic in it into an error.
pub fn catch_panic<T>(rank: usize, work: impl FnOnce() -> Result<T, DeviceError>) -> Result<T, DeviceError> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(DeviceError(format!("rank {rank} has panicked: {}", message.unwrap_or("no message"))))
    })
}

/// Returns at the first error, since other ranks may wait for ever for the one that failed. An error that only says
/// that a peer has stopped can overtake that peer's own, so it is held back until the cause has come.
fn await_answers<T>(answers: &Receiver<Answer<T>>, count: usize) -> Answer<Vec<T>> {
    let mut values = Vec::with_capacity(count);
    let mut consequence = None;
    for _ in 0..count {
        match answers.recv().map_err(|_| stopped())? {
            Ok(value) => values.push(value),
            Err(error) if error.0.contains(PEER_STOPPED) => consequence = Some(error),
            Err(cause) => return Err(cause),
        }
    }
    consequence.map_or(Ok(values), Err)
}

/// The outputs of each group, end to end, and the ends of transfers that each rank has seen.
fn join_replies(mut by_rank: Vec<RankReply>, group_size: usize) -> Answer<Reply> {
    by_rank.sort_unstable_by_key(|&(rank, _)| rank);
    let ends = by_rank.iter().flat_map(|(_, reply)| &reply.ends).copied().collect();
    let outputs = join_outputs(by_rank.into_iter().map(|(_, reply)| reply.outputs).collect(), group_size)?;
    Ok(Reply { outputs, ends })
}

/// Takes the outputs of each rank or node, of which `group_size` in a row have run the same rows.
pub(crate) fn join_outputs(by_member: Vec<Vec<RowOutput>>, group_size: usize) -> Answer<Vec<RowOutput>> {
    let mut neighbours = by_member.chunks(group_size).flat_map(|group| group.windows(2));
    if neighbours.any(|pair| sampled_ids(&pair[0]).ne(sampled_ids(&pair[1]))) {
        return Err(DeviceError("the ranks drew different tokens; check them with `octavo doctor -tp N`".into()));
    }
    Ok(by_member.into_iter().step_by(group_size).flatten().collect())
}

pub(crate) fn sampled_ids(outputs: &[RowOutput]) -> impl Iterator<Item = TokenId> {
    outputs.iter().flat_map(|row| &row.sampled).map(|token| token.id)
}

fn stopped() -> DeviceError {
    DeviceError("a rank has stopped".into())
}
