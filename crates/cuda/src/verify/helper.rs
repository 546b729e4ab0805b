//! Both ends of a helper process, which is this program started again. It reads a line of [`Request`] at a time, and
//! writes a line of [`Reply`] to each.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::harness::{Harness, rehearse};
use super::self_check::checks::Check;
use crate::driver::Gpu;
use crate::driver::Kernel;
use crate::error::{Error, Result};
use crate::jit::Compiler;

/// The argument with which the program is started again, and must then call [`run_self_check`].
pub const SELF_CHECK_COMMAND: &str = "self-check";

const EXIT_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Into the cache. It needs no GPU.
    Compile {
        capability: u32,
        file: String,
        constants: Vec<(String, i64)>,
    },
    /// Comes before the checks. A rank may have only a share of its card's SMs.
    Open {
        device: usize,
        sms: usize,
        uncompiled: Vec<Check>,
    },
    Check(Check),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Done,
    Failed(String),
    /// The GPU lacked the memory, which is no fault of the kernels.
    Unable(String),
}

impl Request {
    pub(super) fn compile(capability: u32, kernel: &Kernel) -> Self {
        let constants = kernel.constants.iter().map(|&(name, value)| (name.into(), value)).collect();
        Self::Compile { capability, file: kernel.file.into(), constants }
    }

    fn answer(self, bench: &mut Option<Harness>) -> Reply {
        match self.carry_out(bench) {
            Ok(()) => Reply::Done,
            Err(error) if error.to_string().contains("OUT_OF_MEMORY") => Reply::Unable(error.to_string()),
            Err(error) => Reply::Failed(error.to_string().split_whitespace().collect::<Vec<_>>().join(" ")),
        }
    }

    fn carry_out(self, bench: &mut Option<Harness>) -> Result<()> {
        match self {
            Self::Compile { capability, file, constants } => {
                let constants = constants.into_iter().map(|(name, value)| (&*name.leak(), value)).collect();
                Compiler::new(capability)?.cubin(&Kernel { file: file.leak(), constants }).map(drop)
            }
            Self::Open { device, sms, uncompiled } => {
                let mut gpu = Gpu::open(device)?;
                Arc::get_mut(&mut gpu).expect("the GPU has just been opened").card.sms = sms;
                let Harness { gpu, kernels, .. } = bench.insert(Harness::new(gpu)?);
                let launches =
                    uncompiled.iter().map(|subject| Ok(rehearse(&gpu.card, &subject.case().build)?.launches));
                // A kernel that does not compile fails its own checks later.
                let _ = kernels.prepare(&launches.collect::<Result<Vec<_>>>()?.concat());
                Ok(())
            }
            Self::Check(subject) => {
                let bench = bench.as_mut().ok_or_else(|| Error::Setup("no GPU is open".into()))?;
                bench.check(&subject.case()).map(drop)
            }
        }
    }
}

/// A helper's work, until its standard input ends.
pub fn run_self_check() -> std::io::Result<()> {
    let mut bench = None;
    std::io::stdin().lines().try_for_each(|line| {
        let request: Request = serde_json::from_str(&line?)?;
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&request.answer(&mut bench))?)
    })
}

pub(super) struct Helper {
    child: Option<Child>,
    requests: Sender<Request>,
    replies: Receiver<Reply>,
}

impl Helper {
    pub(super) fn process() -> std::io::Result<Self> {
        // This path leads to the running program even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        let mut child = command.arg(SELF_CHECK_COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are pipes");
        // Tools that wrap a process, such as profilers, write lines of their own.
        let lines = BufReader::new(output).lines().map_while(Result::ok);
        let mut replies = lines.filter_map(|line| serde_json::from_str(&line).ok());
        Ok(Self::with(Some(child), move |request| {
            writeln!(input, "{}", serde_json::to_string(&request).ok()?).ok()?;
            replies.next()
        }))
    }

    /// The same work in this process.
    pub(super) fn thread() -> Self {
        let mut bench = None;
        Self::with(None, move |request| Some(request.answer(&mut bench)))
    }

    /// A thread does the asking, so that the wait for a reply can have a deadline.
    fn with(child: Option<Child>, ask: impl FnMut(Request) -> Option<Reply> + Send + 'static) -> Self {
        let ((requests, inbox), (outbox, replies)) = (mpsc::channel(), mpsc::channel());
        std::thread::spawn(move || inbox.into_iter().map_while(ask).try_for_each(|reply| outbox.send(reply)));
        Self { child, requests, replies }
    }

    pub(super) fn ask(&self, request: Request, deadline: Duration) -> Reply {
        // A helper that has ended takes no request, and its silence says so.
        let _ = self.requests.send(request);
        self.replies.recv_timeout(deadline).unwrap_or_else(|error| match error {
            RecvTimeoutError::Timeout => Reply::Failed(format!("there was no answer in {deadline:?}")),
            RecvTimeoutError::Disconnected => Reply::Failed("its process ended with no answer".into()),
        })
    }
}

/// The child's GPU memory is free once it has been waited for. One that is stuck in the driver is left behind.
impl Drop for Helper {
    fn drop(&mut self) {
        let Some(child) = &mut self.child else { return };
        let (_, started) = (child.kill(), Instant::now());
        while matches!(child.try_wait(), Ok(None)) && started.elapsed() < EXIT_DEADLINE {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
