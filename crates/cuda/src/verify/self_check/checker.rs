//! Both ends of the worker process in which the self-check runs its kernels, and a first start times them.

use std::time::{Duration, Instant};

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
    Time(Check),
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Done,
    Took(Duration),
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

pub(crate) struct Checker {
    worker: Worker<Request, Reply>,
    ordinal: usize,
}

impl Checker {
    /// The worker compiles the kernels of `uncompiled` together, before any check.
    pub(super) fn start(gpu: &Gpu, constants: Constants, uncompiled: &[Listed]) -> Result<Self> {
        // A card in an exclusive compute mode takes no second process.
        Self::in_own_process(gpu, constants, uncompiled).or_else(|cause| {
            tracing::warn!(
                "the self-check has no process of its own, so a kernel that traps will end start-up: {cause}"
            );
            let opened = Self::open(Worker::thread(answerer()), gpu, constants, uncompiled);
            opened.map_err(|cause| cannot_run(gpu.ordinal, &cause))
        })
    }

    pub(crate) fn in_own_process(gpu: &Gpu, constants: Constants, uncompiled: &[Listed]) -> Result<Self, String> {
        Self::open(Worker::process(CHECKER_ROLE).map_err(|error| error.to_string())?, gpu, constants, uncompiled)
    }

    fn open(
        worker: Worker<Request, Reply>,
        gpu: &Gpu,
        constants: Constants,
        uncompiled: &[Listed],
    ) -> Result<Self, String> {
        let uncompiled = uncompiled.iter().map(|listed| listed.check.clone()).collect();
        let request = Request::Open { device: gpu.ordinal, sms: gpu.card.sms, constants, uncompiled };
        let checker = Self { worker, ordinal: gpu.ordinal };
        checker.ask_by(request, Instant::now() + START_DEADLINE).map(|_| checker)
    }

    pub(crate) fn micros_by(&self, check: &Check, deadline: Instant) -> Result<f64, String> {
        let time = self.ask_by(Request::Time(check.clone()), deadline)?.ok_or("it was not timed")?;
        Ok(1e6 * time.as_secs_f64())
    }

    pub(crate) fn pass_by(&self, check: &Check, deadline: Instant) -> Result<(), String> {
        self.ask_by(Request::Check(check.clone()), deadline).map(drop)
    }

    fn ask_by(&self, request: Request, deadline: Instant) -> Result<Option<Duration>, String> {
        match self.worker.ask(request, deadline.saturating_duration_since(Instant::now()))? {
            Reply::Done => Ok(None),
            Reply::Took(time) => Ok(Some(time)),
            Reply::Failed(cause) | Reply::OutOfMemory(cause) => Err(cause),
        }
    }

    pub(super) fn run(&self, check: &Check) -> Result<Verdict> {
        match self.worker.ask(Request::Check(check.clone()), CHECK_DEADLINE) {
            Ok(Reply::Done | Reply::Took(_)) => Ok(Verdict::Passed),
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
        Ok(reply) => reply,
        Err(error) if error.contains("OUT_OF_MEMORY") => Reply::OutOfMemory(error),
        Err(error) => Reply::Failed(Vec::from_iter(error.split_whitespace()).join(" ")),
    }
}

fn carry_out(request: Request, opened: &mut Option<(Harness, Constants)>) -> Result<Reply> {
    let none_open = || Error::Setup("no GPU is open".into());
    match request {
        Request::Open { device, sms, constants, uncompiled } => {
            let (harness, _) = opened.insert((Harness::on_share_of(device, sms)?, constants));
            let launches_of = |check: &Check| Ok(dry_run(&harness.gpu.card, &check.case(constants).build)?.launches);
            let launches = uncompiled.iter().map(launches_of).collect::<Result<Vec<_>>>()?;
            // A kernel that does not compile fails its own checks later.
            let _ = harness.load(&launches.concat());
            Ok(Reply::Done)
        }
        Request::Check(check) => {
            let (harness, constants) = opened.as_mut().ok_or_else(none_open)?;
            harness.check(&check.case(*constants)).map(|_| Reply::Done)
        }
        Request::Time(check) => {
            let (harness, constants) = opened.as_mut().ok_or_else(none_open)?;
            harness.time_briefly(&check.case(*constants)).map(Reply::Took)
        }
    }
}
