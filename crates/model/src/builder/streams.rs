//! A residual of several streams.

use octavo_checkpoint::Config;
use octavo_ops::{Columns, HyperConnection, Linear, Norm, Op, StreamUpdate};

use super::{Builder, ResidualBranch, Slice, part};
use crate::Result;

const STREAMS: usize = HyperConnection::STREAMS;
const MAX_SINKHORN_ITERATIONS: usize = 1000;

/// The streams follow the head's input in one buffer, since the MTP layer goes on from them.
pub(crate) struct Streams {
    pub(crate) head_input: Columns,
    streams: Columns,
    next_update: StreamUpdate,
    epsilon: f32,
    sinkhorn_iterations: usize,
}

impl Streams {
    pub(crate) fn new(config: &Config, net: &mut Builder<'_>) -> Result<Self> {
        config.only("hc_mult", STREAMS)?;
        let state = net.buffer("hidden state", (1 + STREAMS) * net.hidden);
        Ok(Self {
            head_input: part(state, 0, net.hidden),
            streams: part(state, net.hidden, STREAMS * net.hidden),
            next_update: StreamUpdate::Start,
            epsilon: config.positive("hc_eps", None)? as f32,
            sinkhorn_iterations: config.count("hc_sinkhorn_iters", 1..=MAX_SINKHORN_ITERATIONS, None)?,
        })
    }

    /// Takes a branch in, and gives the next branch's input: the streams' sum by `mixer`, after `norm`.
    pub(crate) fn connect(
        &mut self,
        net: &mut Builder<'_>,
        branch: ResidualBranch,
        mixer: &str,
        norm: &str,
    ) -> Result<Columns> {
        let sum = self.collapse(net, branch, mixer, false)?;
        net.norm("normed", sum, norm)
    }

    /// As [`Self::connect`], into the head's input.
    pub(crate) fn end(&mut self, net: &mut Builder<'_>, branch: ResidualBranch, mixer: &str, norm: &str) -> Result<()> {
        let sum = self.collapse(net, branch, mixer, true)?;
        net.norm_into(sum, norm, self.head_input)
    }

    /// Replaces each stream with a projection of its norm. The next branch is then added to each.
    pub(crate) fn restart(&mut self, net: &mut Builder<'_>, norm: &str, projection: Slice) -> Result<()> {
        let (hidden, epsilon) = (net.hidden, net.epsilon);
        let each = |all: Columns| (0..STREAMS).map(move |stream| part(all, stream * hidden, hidden));
        let normed = net.buffer("normed streams", self.streams.width);
        let weight = net.vector(&format!("{norm}.weight"), hidden)?;
        for (input, output) in each(self.streams).zip(each(normed)) {
            net.push(Op::Norm(Norm { input, weight, epsilon, output }));
        }
        let weight = net.matrix(1, &[projection])?;
        for (input, output) in each(normed).zip(each(self.streams)) {
            net.push(Op::Linear(Linear { input, weight, is_replicated: true, output }));
        }
        self.next_update = StreamUpdate::Add;
        Ok(())
    }

    fn collapse(
        &mut self,
        net: &mut Builder<'_>,
        branch: ResidualBranch,
        mixer: &str,
        is_last: bool,
    ) -> Result<Columns> {
        let rows = HyperConnection::mixer_rows(is_last);
        let output = net.buffer("collapsed", net.hidden);
        let op = HyperConnection {
            partial: branch.columns,
            update: std::mem::replace(&mut self.next_update, StreamUpdate::Mix),
            streams: self.streams,
            mixer: net.vector_of_rows(&format!("{mixer}_fn"), rows, self.streams.width)?,
            base: net.vector(&format!("{mixer}_base"), rows)?,
            scale: net.vector(&format!("{mixer}_scale"), if is_last { 1 } else { 3 })?,
            is_last,
            norm_epsilon: net.epsilon,
            epsilon: self.epsilon,
            sinkhorn_iterations: self.sinkhorn_iterations,
            output,
        };
        net.push(Op::HyperConnection(op));
        Ok(output)
    }
}
