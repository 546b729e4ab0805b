//! Runs exchanges on all ranks at once, out of step, and judges them.

use std::hash::{DefaultHasher, Hasher};
use std::time::Duration;

use super::exchange::{self, Exchange, ExchangeOutput};
use crate::driver::Event;
use crate::error::{Error, Result};
use crate::runtime::{Communicator, RankContext};
use crate::verify::terms::Terms;
use crate::verify::{Fixture, Harness, Readback, within_limit};

const DEADLINE: Duration = Duration::from_secs(120);
/// Longer than most exchanges take.
const LONGEST_PAUSE_MICROS: u64 = 300;

pub(crate) struct Stress<'a> {
    pub(super) exchanges: &'a [Exchange],
    /// How many times each exchange is queued in a row.
    pub(super) repeats: usize,
    /// The first round launches the exchanges one by one, and the others also replay them as a CUDA graph.
    pub(super) rounds: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Passed {
    pub(super) worst_error: f32,
    /// The fastest replay of all the exchanges.
    time: Duration,
}

impl<'a> Stress<'a> {
    pub(crate) fn at_start_up(exchanges: &'a [Exchange], with_graphs: bool) -> Self {
        Self { exchanges, repeats: 1, rounds: 1 + usize::from(with_graphs) }
    }

    /// The time of one all-reduce with its add and norm, which is also checked. The inner error is as for [`Self::run`].
    pub(crate) fn time_all_reduce(
        context: &RankContext,
        communicator: &Communicator,
        tokens: usize,
    ) -> Result<Result<Duration, String>> {
        const REPEATS: usize = 8;
        let stress =
            Stress { exchanges: &[Exchange::AllReduce { tokens, terms: Terms::bf16(2) }], repeats: REPEATS, rounds: 5 };
        Ok(stress.run(context, communicator)?.map(|passed| passed.time / (2 * REPEATS as u32)))
    }

    /// The inner error is what went wrong in the exchanges, and all ranks get the same.
    pub(crate) fn run(&self, context: &RankContext, communicator: &Communicator) -> Result<Result<Passed, String>> {
        let stream = context.gpu.stream();
        let mut harness = Harness::new(context.gpu.clone())?;
        harness.launcher.nccl = communicator.nccl;
        let queue = |fixture: &mut Fixture| exchange::queue(fixture, communicator.group, self.exchanges, self.repeats);
        let staged = harness.stage(&queue, 0)?;
        let (start, end) = (Event::timed()?, Event::timed()?);
        let mut passed = Passed { worst_error: 0.0, time: Duration::MAX };
        let mut judged_digest = None;
        let mut graph = None;
        // Data-parallel ranks of a dense model exchange nothing.
        for round in (0..self.rounds).filter(|_| !self.exchanges.is_empty()) {
            // NCCL connects when it is first used, which is best not left to a capture.
            if round == 1 {
                graph = Some(harness.launcher.capture(&staged.launches)?.uploaded()?);
            }
            context.barrier()?;
            for launches in staged.launches.chunks(fastrand::usize(1..=staged.launches.len())) {
                std::thread::sleep(Duration::from_micros(fastrand::u64(..LONGEST_PAUSE_MICROS)));
                harness.launcher.run(launches)?;
            }
            stream.record(&start)?;
            graph.iter().try_for_each(|graph| graph.replay())?;
            stream.record(&end)?;
            end.wait_with(communicator.nccl, DEADLINE)?;
            if graph.is_some() {
                passed.time = passed.time.min(end.since(&start)?);
            }

            let common_digest = digest(staged.result.iter().filter(|output| output.is_common), &harness.reader())?;
            let digest = digest(staged.result.iter(), &harness.reader())?;
            let verdict = match (
                context.groups_agree(communicator.group.shape.tp, common_digest.to_le_bytes())?,
                judged_digest.replace(digest),
            ) {
                (false, _) => Err(Error::Wrong("the ranks' results differ".into())),
                (true, Some(earlier)) if earlier == digest => Ok(0.0),
                (true, Some(_)) if communicator.nccl.is_none() => {
                    Err(Error::Wrong("its results vary from run to run".into()))
                }
                (true, _) => ExchangeOutput::worst_error(&staged.result, &harness.reader()).and_then(within_limit),
            };
            let verdict = communicator.ensure_peers_answered().and(verdict);
            if let Some(fault) = context.first_fault(verdict.as_ref().err().map(Error::to_string))? {
                return Ok(Err(fault));
            }
            passed.worst_error = passed.worst_error.max(verdict?);
        }
        Ok(Ok(passed))
    }
}

fn digest<'a>(mut outputs: impl Iterator<Item = &'a ExchangeOutput>, read: &Readback) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    outputs.try_for_each(|output| output.bytes(read).map(|bytes| hasher.write(&bytes)))?;
    Ok(hasher.finish())
}
