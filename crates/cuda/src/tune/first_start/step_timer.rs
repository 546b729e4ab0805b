//! Both ends of the worker process that times a step of one token, so that a kernel that traps costs only that process.

use std::time::Instant;

use octavo_resolver::{GemmConfig, GemmProblem, Plan};
use serde::{Deserialize, Serialize};

use super::one_token::{OneTokenStep, TOKENS, with_choices};
use crate::driver::Gpu;
use crate::error::{Error, Result};
use crate::jit::worker::{self, Worker};
use crate::tune::small_step::SmallStep;
use crate::verify::Harness;

pub(crate) const STEP_TIMER_ROLE: &str = "time-step";

#[derive(Serialize, Deserialize)]
enum Request {
    /// Comes first, and needs no kernel.
    Open {
        device: usize,
        sms: usize,
        step: Box<OneTokenStep>,
    },
    Time(Vec<(GemmProblem, GemmConfig)>),
}

/// The step's microseconds, if they were asked for.
type Reply = Result<Option<f64>, String>;

pub(super) struct StepTimer(Worker<Request, Reply>);

impl StepTimer {
    pub(super) fn start(gpu: &Gpu, step: &OneTokenStep, deadline: Instant) -> Result<Self, String> {
        let timer = Self(Worker::process(STEP_TIMER_ROLE).map_err(|error| error.to_string())?);
        let request = Request::Open { device: gpu.ordinal, sms: gpu.card.sms, step: Box::new(step.clone()) };
        timer.ask_by(request, deadline).map(|_| timer)
    }

    /// Under the GEMM choices of `plan`.
    pub(super) fn micros_by(&self, plan: &Plan, deadline: Instant) -> Result<f64, String> {
        let choices = plan.gemms.iter().map(|it| (it.problem, plan.choice(&it.problem, TOKENS))).collect();
        Ok(self.ask_by(Request::Time(choices), deadline)?.ok_or("it was not timed")?)
    }

    fn ask_by(&self, request: Request, deadline: Instant) -> Reply {
        self.0.ask(request, deadline.saturating_duration_since(Instant::now()))?
    }
}

/// The life of the worker process.
pub(crate) fn run_step_timer() -> std::io::Result<()> {
    let mut opened = None;
    worker::serve(|request| -> Reply { carry_out(request, &mut opened).map_err(|error| error.to_string()) })
}

struct Opened {
    /// Absent until the first timing.
    staged: Option<SmallStep>,
    harness: Harness,
    step: OneTokenStep,
    plan: Plan,
}

fn carry_out(request: Request, opened: &mut Option<Opened>) -> Result<Option<f64>> {
    match request {
        Request::Open { device, sms, step } => {
            let harness = Harness::on_share_of(device, sms)?;
            *opened = Some(Opened { staged: None, plan: step.plan(&harness.gpu.card)?, harness, step: *step });
            Ok(None)
        }
        Request::Time(choices) => {
            let Opened { staged, harness, step, plan } =
                opened.as_mut().ok_or_else(|| Error::Setup("no GPU is open".into()))?;
            let plan = with_choices(plan.clone(), &choices);
            let staged = match staged {
                Some(staged) => staged,
                None => staged.insert(SmallStep::stage(harness, step.program(), &plan, TOKENS)?),
            };
            staged.micros_under(harness, plan).map(Some)
        }
    }
}
