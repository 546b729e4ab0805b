//! Both ends of the process that runs the checks. It reads an [`Order`], and writes a line of [`News`] as each check
//! ends. It stops at the first failure, which changes the plan anyway.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Failure;
use super::subjects::Subject;
use crate::checks::Bench;
use crate::driver::Gpu;
use crate::error::{Error, Result};

/// The argument with which the program is started again, and must then call [`run_self_check`].
pub const SELF_CHECK_COMMAND: &str = "self-check";

/// With no kernel cache, the child first compiles everything.
const START_DEADLINE: Duration = Duration::from_secs(600);
/// Kernels bound their own waits to a few seconds, so only an endless loop or a dead card takes this long.
const CHECK_DEADLINE: Duration = Duration::from_secs(60);
const EXIT_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Serialize, Deserialize)]
struct Order {
    device: usize,
    /// A rank may have only a share of its card's.
    sms: usize,
    subjects: Vec<Subject>,
}

#[derive(Serialize, Deserialize)]
enum News {
    Ready,
    Passed,
    Failed(String),
    /// The check could not run, which is no fault of its kernels.
    Unable(String),
}

/// The child's work, on its standard input and output.
pub fn run_self_check() -> std::io::Result<()> {
    let order: Order = serde_json::from_reader(std::io::stdin().lock())?;
    order.carry_out(|news| serde_json::to_string(&news).is_ok_and(|it| writeln!(std::io::stdout(), "{it}").is_ok()));
    Ok(())
}

impl Order {
    /// Whether all passed. It goes on only for as long as `tell` finds someone listening.
    fn carry_out(&self, tell: impl Fn(News) -> bool) -> bool {
        let cases: Vec<_> = self.subjects.iter().map(Subject::case).collect();
        let bench = Gpu::open(self.device).and_then(|mut gpu| {
            Arc::get_mut(&mut gpu).expect("the GPU has just been opened").card.sms = self.sms;
            let bench = Bench::new(gpu)?;
            bench.compile_ahead(&cases).map(|()| bench)
        });
        let goes_on = |news: News| matches!(news, News::Ready | News::Passed) & tell(news);
        match bench {
            Ok(mut bench) => {
                goes_on(News::Ready)
                    && cases.iter().all(|case| goes_on(bench.check(case).map_or_else(blame, |_| News::Passed)))
            }
            Err(error) => goes_on(News::Unable(error.to_string())),
        }
    }
}

fn blame(error: Error) -> News {
    match &error {
        Error::Driver { cause, .. } if cause.contains("OUT_OF_MEMORY") => News::Unable(error.to_string()),
        _ => News::Failed(error.to_string().split_whitespace().collect::<Vec<_>>().join(" ")),
    }
}

/// Runs the checks in order, up to the first that fails, and calls `passed` with the index of each other.
pub(super) fn examine(gpu: &Gpu, subjects: Vec<Subject>, passed: impl Fn(usize)) -> Result<Option<Failure>> {
    if subjects.is_empty() {
        return Ok(None);
    }
    let order = Order { device: gpu.ordinal, sms: gpu.card.sms, subjects };
    let unable = |cause: String| Error::Setup(format!("the self-check cannot run on GPU {}: {cause}", gpu.ordinal));
    let apart = Examiner::process(&order).map_err(|error| error.to_string()).and_then(Examiner::ready);
    // A card in an exclusive compute mode takes no second process.
    let examiner = apart.or_else(|cause| {
        tracing::warn!("the self-check has no process of its own, so a kernel that traps will end start-up: {cause}");
        Examiner::thread(order.clone()).ready().map_err(unable)
    })?;
    for (index, subject) in order.subjects.into_iter().enumerate() {
        match examiner.next(CHECK_DEADLINE) {
            News::Ready | News::Passed => passed(index),
            News::Failed(cause) => return Ok(Some(Failure { subject, cause })),
            News::Unable(cause) => return Err(unable(format!("{cause}; free some of the GPU's memory"))),
        }
    }
    Ok(None)
}

struct Examiner {
    child: Option<Child>,
    news: Receiver<News>,
}

impl Examiner {
    fn process(order: &Order) -> std::io::Result<Self> {
        // This path leads to the running program even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        let mut child = command.arg(SELF_CHECK_COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are pipes");
        let (order, (sender, news)) = (serde_json::to_vec(order)?, mpsc::channel());
        std::thread::spawn(move || {
            // A child that cannot be written to has ended, and its silence says so.
            let _ = input.write_all(&order);
            drop(input);
            // Tools that wrap a process, such as profilers, write lines of their own.
            let lines = BufReader::new(output).lines().map_while(Result::ok);
            lines.filter_map(|line| serde_json::from_str(&line).ok()).try_for_each(|news| sender.send(news))
        });
        Ok(Self { child: Some(child), news })
    }

    fn thread(order: Order) -> Self {
        let (sender, news) = mpsc::channel();
        std::thread::spawn(move || order.carry_out(|news| sender.send(news).is_ok()));
        Self { child: None, news }
    }

    fn ready(self) -> Result<Self, String> {
        match self.next(START_DEADLINE) {
            News::Ready | News::Passed => Ok(self),
            News::Failed(cause) | News::Unable(cause) => Err(cause),
        }
    }

    fn next(&self, deadline: Duration) -> News {
        self.news.recv_timeout(deadline).unwrap_or_else(|error| match error {
            RecvTimeoutError::Timeout => News::Failed(format!("there was no answer in {deadline:?}")),
            RecvTimeoutError::Disconnected => News::Failed("its process ended with no answer".into()),
        })
    }
}

/// The child's GPU memory is free once it has been waited for. One that is stuck in the driver is left behind.
impl Drop for Examiner {
    fn drop(&mut self) {
        let Some(child) = &mut self.child else { return };
        let (_, started) = (child.kill(), Instant::now());
        while matches!(child.try_wait(), Ok(None)) && started.elapsed() < EXIT_DEADLINE {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
