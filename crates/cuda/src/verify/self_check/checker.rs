//! Both ends of the worker process in which the self-check runs its kernels.

use std::sync::Arc;
use std::time::Duration;

use octavo_resolver::Constants;
use serde::{Deserialize, Serialize};

use super::checks::{Check, Listed};
use crate::driver::Gpu;
use crate::error::{Error, Result};
use crate::jit::worker::{self, Worker};
use crate::verify::{Harness, dry_run};

pub(crate) const CHECKER_ROLE: &str = "check";
/// With no kernel cache, the worker first compiles everything.
const START_DEADLINE: Duration = Duration::from_secs(600);
/// Kernels bound their own waits to a few seconds, so only an endless loop or a dead card takes this long.
const CHECK_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
enum Request {
    /// Comes before the checks. A rank may have only a share of its card's SMs.
    Open {
        device: usize,
        sms: usize,
        constants: Constants,
        uncompiled: Vec<Check>,
    },
    Check(Check),
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Done,
    Failed(String),
    /// No fault of the kernels.
    OutOfMemory(String),
}

pub(super) enum Verdict {
    Passed,
    Failed(String),
    /// The worker died or hung, which need not be the kernels' fault.
    NoAnswer(String),
}

pub(super) struct Checker {
    worker: Worker<Request, Reply>,
    ordinal: usize,
}

impl Checker {
    /// The worker compiles the kernels of `uncompiled` together, before any check.
    pub(super) fn start(gpu: &Gpu, constants: Constants, uncompiled: &[Listed]) -> Result<Self> {
        let open = |worker: Worker<Request, Reply>| {
            let uncompiled = uncompiled.iter().map(|listed| listed.check.clone()).collect();
            let request = Request::Open { device: gpu.ordinal, sms: gpu.card.sms, constants, uncompiled };
            match worker.ask(request, START_DEADLINE)? {
                Reply::Done => Ok(Self { worker, ordinal: gpu.ordinal }),
                Reply::Failed(cause) | Reply::OutOfMemory(cause) => Err(cause),
            }
        };
        // A card in an exclusive compute mode takes no second process.
        Worker::process(CHECKER_ROLE).map_err(|error| error.to_string()).and_then(open).or_else(|cause| {
            tracing::warn!(
                "the self-check has no process of its own, so a kernel that traps will end start-up: {cause}"
            );
            open(Worker::thread(answerer())).map_err(|cause| cannot_run(gpu.ordinal, &cause))
        })
    }

    pub(super) fn run(&self, check: &Check) -> Result<Verdict> {
        match self.worker.ask(Request::Check(check.clone()), CHECK_DEADLINE) {
            Ok(Reply::Done) => Ok(Verdict::Passed),
            Ok(Reply::Failed(cause)) => Ok(Verdict::Failed(cause)),
            Err(cause) => Ok(Verdict::NoAnswer(cause)),
            Ok(Reply::OutOfMemory(cause)) => {
                Err(cannot_run(self.ordinal, &format!("{cause}; free some of the GPU's memory")))
            }
        }
    }
}

fn cannot_run(ordinal: usize, cause: &str) -> Error {
    Error::Setup(format!("the self-check cannot run on GPU {ordinal}: {cause}"))
}

/// The life of the worker process.
pub(crate) fn run_checker() -> std::io::Result<()> {
    worker::serve(answerer())
}

fn answerer() -> impl FnMut(Request) -> Reply + Send {
    let mut opened = None;
    move |request| match carry_out(request, &mut opened).map_err(|error| error.to_string()) {
        Ok(()) => Reply::Done,
        Err(error) if error.contains("OUT_OF_MEMORY") => Reply::OutOfMemory(error),
        Err(error) => Reply::Failed(Vec::from_iter(error.split_whitespace()).join(" ")),
    }
}

fn carry_out(request: Request, opened: &mut Option<(Harness, Constants)>) -> Result<()> {
    match request {
        Request::Open { device, sms, constants, uncompiled } => {
            let mut gpu = Gpu::open(device)?;
            Arc::get_mut(&mut gpu).expect("the GPU has just been opened").card.sms = sms;
            let (harness, _) = opened.insert((Harness::new(gpu)?, constants));
            let launches_of = |check: &Check| Ok(dry_run(&harness.gpu.card, &check.case(constants).build)?.launches);
            let launches = uncompiled.iter().map(launches_of).collect::<Result<Vec<_>>>()?;
            // A kernel that does not compile fails its own checks later.
            let _ = harness.load(&launches.concat());
            Ok(())
        }
        Request::Check(check) => {
            let (harness, constants) = opened.as_mut().ok_or_else(|| Error::Setup("no GPU is open".into()))?;
            harness.check(&check.case(*constants)).map(drop)
        }
    }
}
