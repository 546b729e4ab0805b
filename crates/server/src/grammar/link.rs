//! The server's end of one worker. It lets the worker run a slice at a time, within the limits and the budget.

use std::io;
use std::sync::Arc;

use axum::http::StatusCode;
use futures_util::FutureExt;
use octavo_protocol::TokenMask;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::coop::unconstrained;

use super::GrammarSource;
use super::message::{PAUSED, Reply};
use super::meter::SLICE;
use crate::error::{ApiError, Result};
use crate::request::{GrammarCost, GrammarLane, Share};
use crate::state::compute;

/// Dropping it ends the worker, within a slice.
pub(super) struct Link {
    source: Arc<GrammarSource>,
    socket: BufReader<UnixStream>,
    /// Once it has any time, the worker is paused.
    cost: GrammarCost,
}

pub(super) enum Progress {
    Done(Result<Vec<TokenMask>, String>),
    /// The worker is paused, since it now belongs in this lane and that is full.
    Outgrew(GrammarLane),
}

impl Link {
    pub(super) async fn open(source: Arc<GrammarSource>) -> Result<Self> {
        let served = source.served.clone();
        let launch = move || {
            let socket = served.launcher.launch(&served.text, served.capacity.vocabulary)?;
            socket.set_nonblocking(true)?;
            UnixStream::from_std(socket)
        };
        let socket = compute(move || Ok(launch())).await?.map_err(|error| {
            tracing::warn!("cannot start a grammar's process (is `ulimit -u` or `-n` too low?): {error}");
            let message = format!("cannot start a process for the grammar ({error}); try again soon");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
        })?;
        source.served.metrics.grammar_workers.inc();
        Ok(Self { source, socket: BufReader::new(socket), cost: GrammarCost::default() })
    }

    pub(super) async fn ask(&mut self, question: &[u8]) -> Result<()> {
        self.cost = GrammarCost::default();
        self.socket.write_all(question).await.map_err(|_| self.crashed())
    }

    /// Lets the worker run on the question, with a share of `lane` or of any further lane that has room at once.
    pub(super) async fn run(&mut self, mut lane: GrammarLane, mut _share: Share) -> Result<Progress> {
        let mut slices = self.source.served.budget.grammar_slices();
        loop {
            let _core = match self.cost.lane() {
                GrammarLane::Small => None,
                _ => Some(slices.take_core(SLICE).await?),
            };
            if let Some(reply) = self.run_slice().await.map_err(|_| self.crashed())? {
                let to_mask = |bytes| bytemuck::pod_collect_to_vec::<u8, u32>(bytes).into();
                let masks = reply.as_ref().map(|masks| masks.iter().map(|mask| to_mask(mask)).collect());
                return Ok(Progress::Done(masks.map_err(String::clone)));
            }
            self.check_limits()?;
            if self.cost.lane() > lane {
                lane = self.cost.lane();
                match unconstrained(self.source.share_of(lane)).now_or_never() {
                    Some(share) => _share = share?,
                    None => return Ok(Progress::Outgrew(lane)),
                }
            }
        }
    }

    /// The reply, if it came within the slice.
    async fn run_slice(&mut self) -> io::Result<Option<Reply>> {
        if !self.cost.time.is_zero() {
            self.socket.write_u8(0).await?;
        }
        let length = self.socket.read_u32().await?;
        if length == PAUSED {
            self.cost.time += SLICE;
            self.cost.bytes = self.socket.read_u32().await? as usize * 1024;
            return Ok(None);
        }
        let mut bytes = vec![0; length as usize];
        self.socket.read_exact(&mut bytes).await?;
        postcard::from_bytes(&bytes).map(Some).map_err(io::Error::other)
    }

    fn check_limits(&self) -> Result<()> {
        let limits = &self.source.served.settings.limits;
        let (cause, amount, flag) = if self.cost.bytes > limits.grammar_bytes {
            ("memory", format!("{} bytes of memory", limits.grammar_bytes), "--max-grammar-bytes")
        } else if self.cost.time > limits.grammar_time {
            ("time", format!("{} s of CPU time", limits.grammar_time.as_secs_f64()), "--max-grammar-seconds")
        } else {
            return Ok(());
        };
        Err(self.stopped(cause, &format!("its grammar takes more than {amount}; simplify it, or raise {flag}")))
    }

    fn crashed(&self) -> ApiError {
        self.stopped("crash", "its grammar's process died, as when it runs out of stack or memory; simplify it")
    }

    fn stopped(&self, cause: &'static str, problem: &str) -> ApiError {
        self.source.served.metrics.count_stopped_grammar(cause);
        ApiError::invalid(self.source.field, problem)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.source.served.metrics.grammar_workers.dec();
    }
}
