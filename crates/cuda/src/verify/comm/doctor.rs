//! `octavo doctor -tp N`: our own all-reduce and NCCL under the same stress, and the time that each takes.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use octavo_ops::Rank;

use super::stress::Stress;
use crate::error::{Error, Result};
use crate::ops::comm::CommShape;
use crate::runtime::communicator::{Communicator, Placement, RankContext};
use crate::verify::cases::comm::{Exchange, FULL, SMALL};

/// For each connection. NCCL's own waits have no end.
const DEADLINE: Duration = Duration::from_secs(300);
/// Tokens and terms. The sizes lie on both sides of each change of method, and the last takes two pieces.
const STRESSED: [(usize, usize); 8] = [(1, 9), (17, 2), (2, 2), (16, 9), (3, 2), (150, 2), (1, 2), (1100, 2)];
const TIMED_TOKENS: [usize; 4] = [1, 16, 128, 1024];
const TIMED_REPEATS: usize = 8;

#[derive(Debug)]
pub enum GroupReport {
    /// With the time of one sum, add and norm for some numbers of tokens.
    Passed {
        name: String,
        worst_error: f32,
        times: Vec<(usize, Duration)>,
    },
    Failed {
        name: String,
        fault: String,
    },
    Unavailable {
        name: String,
        reason: String,
    },
}

/// Runs a rank on each of `devices`, and reports on each way to connect them. `small` takes a mini model's shapes.
pub fn check_group(devices: &[usize], small: bool, mut report: impl FnMut(GroupReport)) -> Result<()> {
    let placement = Placement { devices: devices.into(), nodes: None, custom_all_reduce: true, peer_wait: DEADLINE };
    let ((hidden, vocabulary), count) = (if small { SMALL } else { FULL }, devices.len());
    let shapes = (0..count).map(|index| CommShape { rank: Rank { index, count }, hidden, vocabulary });
    let (sender, reports) = channel();
    for member in RankContext::all(&placement, &placement.open()?, shapes) {
        let sender = sender.clone();
        std::thread::spawn(move || {
            let report = |report| _ = member.is_first().then(|| sender.send(Ok(report)));
            check_rank(&member, small, report).map_err(|error| sender.send(Err(error)))
        });
    }
    drop(sender);
    for _ in ["our own", "NCCL"] {
        report(reports.recv_timeout(DEADLINE).map_err(|error| match error {
            RecvTimeoutError::Timeout => Error::Setup(format!("the ranks gave no answer in {DEADLINE:?}")),
            RecvTimeoutError::Disconnected => Error::Setup("the ranks have stopped".into()),
        })??);
    }
    Ok(())
}

fn check_rank(member: &RankContext, small: bool, report: impl Fn(GroupReport)) -> Result<()> {
    member.gpu.bind()?;
    let unavailable = |name: &str, reason| GroupReport::Unavailable { name: name.into(), reason };
    report(match member.over_peer_memory()? {
        Ok(communicator) => stress(member, &communicator, small)?,
        Err(reason) => unavailable("octavo's own all-reduce", reason),
    });
    report(match member.over_nccl() {
        Err(Error::Setup(reason)) => unavailable("NCCL", reason),
        communicator => stress(member, &communicator?, small)?,
    });
    Ok(())
}

fn stress(member: &RankContext, communicator: &Communicator, small: bool) -> Result<GroupReport> {
    let (sums, logits) = if small { (&STRESSED[..3], [1, 3]) } else { (&STRESSED[..], [1, 70]) };
    let sums = sums.iter().map(|&(tokens, terms)| Exchange::Sums { tokens, terms });
    let exchanges = Vec::from_iter(sums.chain(logits.map(|rows| Exchange::Logits { rows })));
    let failed = |fault| Ok(GroupReport::Failed { name: communicator.describe(), fault });
    let trial = Stress { exchanges: &exchanges, repeats: 1, rounds: if small { 2 } else { 40 } };
    let worst_error = match trial.run(member, communicator)? {
        Ok(passed) => passed.worst_error,
        Err(fault) => return failed(fault),
    };
    let mut times = Vec::new();
    for tokens in TIMED_TOKENS.into_iter().filter(|_| !small) {
        let trial = Stress { exchanges: &[Exchange::Sums { tokens, terms: 2 }], repeats: TIMED_REPEATS, rounds: 5 };
        match trial.run(member, communicator)? {
            Ok(passed) => times.push((tokens, passed.time / (2 * TIMED_REPEATS as u32))),
            Err(fault) => return failed(fault),
        }
    }
    Ok(GroupReport::Passed { name: communicator.describe(), worst_error, times })
}
