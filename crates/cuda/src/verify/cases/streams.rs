//! A hyper-connection of the residual's streams.

use candle_core::{Device, Tensor};
use octavo_ops::{BufferId, Columns, HyperConnection, StreamUpdate, VectorId, reference};

use crate::driver::Ptr;
use crate::error::Result;
use crate::ops::step::gather_rows;
use crate::ops::streams::{MIXING_WEIGHTS, StreamOperands, hyper_connection};
use crate::ops::tensor::Rows;
use crate::verify::{Case, Cost, Expectation, Fixture, Size, row_error, sampled_rows, worst_row_error};

const STREAMS: usize = HyperConnection::STREAMS;

pub(crate) fn cases() -> Vec<Case> {
    let shapes = [
        (Size::Small, 320, 11, StreamUpdate::Start, false),
        (Size::Small, 320, 3, StreamUpdate::Add, false),
        (Size::Small, 320, 11, StreamUpdate::Mix, false),
        (Size::Small, 256, 3, StreamUpdate::Mix, true),
        (Size::Full, 7168, 1001, StreamUpdate::Mix, false),
        (Size::Timed, 4096, 1, StreamUpdate::Mix, false),
        (Size::Timed, 4096, 8192, StreamUpdate::Mix, false),
    ];
    let case = |(size, hidden, tokens, update, is_last)| {
        let name =
            format!("streams {hidden} wide, {update:?}{}, {tokens} tokens", if is_last { " and end" } else { "" });
        Case::new(name, size, move |fixture| connection(fixture, tokens, hidden, update, is_last))
    };
    shapes.map(case).into()
}

pub(crate) fn connection(
    fixture: &mut Fixture,
    tokens: usize,
    hidden: usize,
    update: StreamUpdate,
    is_last: bool,
) -> Result<Expectation> {
    let (unused, vector) = (Columns { buffer: BufferId(0), first: 0, width: 0 }, VectorId(0));
    let op = HyperConnection {
        partial: unused,
        update,
        streams: unused,
        mixer: vector,
        base: vector,
        scale: vector,
        is_last,
        norm_epsilon: 1e-6,
        epsilon: 1e-6,
        sinkhorn_iterations: 20,
        output: unused,
    };
    let (rows, width) = (HyperConnection::mixer_rows(is_last), STREAMS * hidden);
    let (old_streams, old_mixing) =
        (fixture.random_rows(tokens, width, 1.0)?, fixture.random_floats(tokens * MIXING_WEIGHTS, 0.5)?);
    let mixer = fixture.random_floats(rows * width, (width as f32).sqrt().recip())?;
    let operands = StreamOperands {
        branch: fixture.random_rows(tokens, hidden, 1.0)?,
        streams: fixture.poisoned_rows(tokens, hidden + width)?.columns(hidden, width),
        mixing: fixture.poisoned::<f32>(tokens * MIXING_WEIGHTS)?,
        weights: [mixer, fixture.random_floats(rows, 1.0)?, fixture.upload(&[0.7f32, 1.3, 1.9])?],
        output: fixture.poisoned_rows(tokens, hidden)?,
    };
    // Both change in place, so they are copied from what the judge reads.
    gather_rows(&mut fixture.queue, old_streams, None, operands.streams, tokens);
    let as_rows = |floats| Rows::packed(floats, 2 * MIXING_WEIGHTS);
    gather_rows(&mut fixture.queue, as_rows(old_mixing), None, as_rows(operands.mixing), tokens);
    fixture.end_setup();
    hyper_connection(&mut fixture.queue, tokens, &op, operands);

    let cost = Cost { bytes: 4 * rows * width + 2 * tokens * (3 * width + 2 * hidden), ..Cost::default() };
    Ok(Expectation::new(cost, move |read| {
        let sampled = sampled_rows(tokens, 8);
        let by_stream =
            |rows| -> Result<Tensor> { Ok(read.tensor(rows, &sampled)?.reshape((sampled.len(), (), hidden))?) };
        let mixing = |all: Ptr| -> Result<Tensor> {
            let rows =
                sampled.iter().map(|token| read.values::<f32>(all.add::<f32>(token * MIXING_WEIGHTS), MIXING_WEIGHTS));
            Ok(Tensor::new(rows.collect::<Result<Vec<_>>>()?, &Device::Cpu)?.reshape((sampled.len(), (), STREAMS))?)
        };
        let (old, branch, streams) =
            (by_stream(old_streams)?, by_stream(operands.branch)?, by_stream(operands.streams)?);
        let expected = match update {
            StreamUpdate::Start => branch.repeat((1, STREAMS, 1))?,
            StreamUpdate::Add => old.broadcast_add(&branch)?,
            StreamUpdate::Mix => reference::mix_streams(&old, &branch.squeeze(1)?, &mixing(old_mixing)?)?,
        };
        let [mixer, base, scale] = operands.weights;
        let weights = [&read.vector(mixer, rows * width)?, &read.vector(base, rows)?, &read.vector(scale, 3)?];
        let (sum, next) = reference::collapse_streams(&op, &streams, weights)?;
        let of_mixing = next.map_or(Ok(0.0), |next| worst_row_error(&mixing(operands.mixing)?, &next, row_error))?;
        let of_sum = worst_row_error(&read.tensor(operands.output, &sampled)?, &sum, row_error)?;
        Ok(worst_row_error(&streams, &expected, row_error)?.max(of_sum).max(of_mixing))
    }))
}
