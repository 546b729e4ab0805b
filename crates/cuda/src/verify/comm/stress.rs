//! Runs exchanges on all ranks at once, out of step, and judges them.

use std::hash::{DefaultHasher, Hasher};
use std::time::Duration;

use crate::driver::Event;
use crate::error::{Error, Result};
use crate::runtime::communicator::{Communicator, RankContext};
use crate::verify::cases::comm::{self, Exchange, Results};
use crate::verify::{Harness, ROW_ERROR_LIMIT, Readback};

const DEADLINE: Duration = Duration::from_secs(120);
/// Longer than most exchanges take.
const LONGEST_PAUSE_MICROS: u64 = 300;

pub(crate) struct Stress<'a> {
    pub(crate) exchanges: &'a [Exchange],
    /// Of each exchange, in a row.
    pub(crate) repeats: usize,
    /// The first launches them one by one, and the others also replay them as a graph.
    pub(crate) rounds: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Passed {
    pub(crate) worst_error: f32,
    /// The fastest replay of all the exchanges.
    pub(crate) time: Duration,
}

impl Stress<'_> {
    /// The inner error is what went wrong in the exchanges, and all ranks get the same.
    pub(crate) fn run(&self, member: &RankContext, communicator: &Communicator) -> Result<Result<Passed, String>> {
        let (stream, mut bench) = (member.gpu.stream(), Harness::new(member.gpu.clone())?);
        bench.kernels.nccl = communicator.nccl;
        let staged =
            bench.stage(&|fixture| comm::queue(fixture, communicator.group, self.exchanges, self.repeats), 0)?;
        let (start, end) = (Event::timed()?, Event::timed()?);
        let (mut passed, mut judged, mut graph) = (Passed { worst_error: 0.0, time: Duration::MAX }, None, None);
        for round in 0..self.rounds {
            // NCCL connects when it is first used, which is best not left to a capture.
            if round == 1 {
                graph = Some(bench.kernels.capture(&staged.launches)?.uploaded()?);
            }
            member.host_group.meet()?;
            for launches in staged.launches.chunks(fastrand::usize(1..=staged.launches.len())) {
                std::thread::sleep(Duration::from_micros(fastrand::u64(..LONGEST_PAUSE_MICROS)));
                bench.kernels.run(launches)?;
            }
            stream.record(&start)?;
            graph.iter().try_for_each(|graph| graph.replay())?;
            stream.record(&end)?;
            end.wait(DEADLINE)?;
            if graph.is_some() {
                passed.time = passed.time.min(end.since(&start)?);
            }

            let digest = digest(&staged.result, &bench.reader())?;
            let verdict = match (member.all_agree(digest.to_le_bytes())?, judged.replace(digest)) {
                (false, _) => Err(Error::Wrong("the ranks' results differ".into())),
                (true, Some(earlier)) if earlier == digest => Ok(0.0),
                (true, Some(_)) if communicator.nccl.is_none() => {
                    Err(Error::Wrong("its results vary from run to run".into()))
                }
                (true, _) => judge(&staged.result, &bench.reader()),
            };
            let verdict = communicator.verify().and(verdict);
            if let Some(fault) = member.first_fault(verdict.as_ref().err().map(Error::to_string))? {
                return Ok(Err(fault));
            }
            passed.worst_error = passed.worst_error.max(verdict?);
        }
        Ok(Ok(passed))
    }
}

fn digest(results: &[Results], read: &Readback) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    results.iter().try_for_each(|results| results.bytes(read).map(|bytes| hasher.write(&bytes)))?;
    Ok(hasher.finish())
}

fn judge(results: &[Results], read: &Readback) -> Result<f32> {
    match Results::worst_error(results, read)? {
        error if error <= ROW_ERROR_LIMIT => Ok(error),
        error => Err(Error::Wrong(format!("a row is {:.2}% from the reference", 100.0 * error))),
    }
}
