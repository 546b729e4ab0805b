//! A stand-in for cuBLASLt: `D = Aᵀ · B` on the host, under the manual's rules for layouts and scales.

use std::sync::Arc;

use crate::error::{Result, require};
use crate::heap::Heap;
use crate::isa::formats::{Bf16, E4m3, Format};
use crate::queue::{Stream, Work};

const FLOAT32: u32 = 0;
const BFLOAT16: u32 = 14;
const FP8_E4M3: u32 = 28;
const TRANSPOSE_A: usize = 3;
const SCALE_POINTERS: [usize; 2] = [17, 18];
const SCALE_MODES: [usize; 2] = [31, 32];
/// 128 by 128 for A, and runs of 128 for B.
const BLOCK_SCALES: [u64; 2] = [5, 4];

/// Each attribute's value, by its number.
type Attributes = [u64; 64];

/// By columns.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    kind: u32,
    rows: usize,
    cols: usize,
    stride: usize,
}

impl Layout {
    fn value_bytes(&self) -> usize {
        match self.kind {
            FLOAT32 => 4,
            BFLOAT16 => 2,
            _ => 1,
        }
    }

    fn check(&self, start: u64) -> Result {
        let is_aligned = start.is_multiple_of(16) && (self.stride * self.value_bytes()).is_multiple_of(16);
        require!(is_aligned && self.stride >= self.rows, INVALID_VALUE, "a matrix's columns are misplaced");
        Heap::check(start, ((self.cols - 1) * self.stride + self.rows) * self.value_bytes())
    }

    /// # Safety
    /// The matrix at `start` has passed [`Self::check`], and is still allocated.
    unsafe fn column(&self, start: u64, col: usize) -> Vec<f32> {
        // SAFETY: the caller's.
        let value = |at| unsafe {
            match self.kind {
                FLOAT32 => *(start as *const f32).add(at),
                BFLOAT16 => Bf16::widen((*(start as *const u16).add(at)).into()),
                _ => E4m3::widen((*(start as *const u8).add(at)).into()),
            }
        };
        (col * self.stride..).take(self.rows).map(value).collect()
    }
}

/// # Safety
/// As for [`Layout::column`], of the three matrices and the scales.
unsafe fn multiply([a, b, d]: [(u64, Layout); 3], scales: Option<[(u64, Layout); 2]>) {
    // SAFETY: the caller's.
    let read = |(start, it): (u64, Layout)| Vec::from_iter((0..it.cols).map(|col| unsafe { it.column(start, col) }));
    let (weight, input, scales) = (read(a), read(b), scales.map(|both| both.map(read)));
    for (token, row) in (0..input.len()).flat_map(|token| (0..weight.len()).map(move |row| (token, row))) {
        let runs = weight[row].chunks(128).zip(input[token].chunks(128));
        let sums = runs.map(|(left, right)| left.iter().zip(right).map(|(x, y)| x * y).sum::<f32>());
        let scale = |run: usize| scales.as_ref().map_or(1.0, |[of_a, of_b]| of_a[row / 128][run] * of_b[run][token]);
        let sum = sums.enumerate().map(|(run, sum)| sum * scale(run)).sum();
        let at = token * d.1.stride + row;
        // SAFETY: the caller's.
        unsafe {
            match d.1.kind {
                FLOAT32 => *(d.0 as *mut f32).add(at) = sum,
                _ => *(d.0 as *mut u16).add(at) = Bf16::narrow(sum) as u16,
            }
        }
    }
}

driver_calls! {
    fn cublasLtCreate(handle: &mut usize) {
        *handle = 1;
    }

    fn cublasLtMatrixLayoutCreate(layout: &mut *mut Layout, kind: u32, rows: usize, cols: usize, stride: usize) {
        *layout = Box::into_raw(Box::new(Layout { kind, rows, cols, stride }));
    }

    fn cublasLtMatrixLayoutDestroy(_layout: Box<Layout>) {}

    fn cublasLtMatmulDescCreate(operation: &mut *mut Attributes, _compute: u32, _scale: u32) {
        *operation = Box::into_raw(Box::new([0; 64]));
    }

    fn cublasLtMatmulDescSetAttribute(operation: &mut Attributes, attribute: u32, value: *const u8, bytes: usize) {
        let expected = if SCALE_POINTERS.contains(&(attribute as usize)) { 8 } else { 4 };
        require!(bytes == expected, INVALID_VALUE, "attribute {attribute} takes {expected} bytes");
        std::ptr::from_mut(&mut operation[attribute as usize]).cast::<u8>().copy_from(value, bytes);
    }

    fn cublasLtMatmulDescDestroy(_operation: Box<Attributes>) {}

    fn cublasLtMatmulPreferenceCreate(preferences: &mut usize) {
        *preferences = 1;
    }

    fn cublasLtMatmulPreferenceSetAttribute() {}

    fn cublasLtMatmulPreferenceDestroy() {}

    fn cublasLtMatmulAlgoGetHeuristic(
        _handle: usize, _operation: usize, _a: usize, _b: usize, _c: usize, _d: usize, _preferences: usize, _wanted: i32,
        result: *mut [u64; 12], count: &mut i32,
    ) {
        result.write([0; 12]);
        *count = 1;
    }

    fn cublasLtMatmul(
        _handle: usize, operation: &Attributes, alpha: &f32, a: u64, of_a: &Layout, b: u64, of_b: &Layout, beta: &f32,
        _c: u64, _of_c: &Layout, d: u64, of_d: &Layout, _algorithm: usize, workspace: u64, workspace_bytes: usize,
        stream: &Arc<Stream>,
    ) {
        let (rows, tokens, runs) = (of_a.cols, of_b.cols, of_a.rows.div_ceil(128));
        require!((operation[TRANSPOSE_A], *alpha, *beta) == (1, 1.0, 0.0), NOT_SUPPORTED, "only Aᵀ · B is simulated");
        let agree = (of_a.kind, of_a.rows, of_d.rows, of_d.cols) == (of_b.kind, of_b.rows, rows, tokens);
        require!(agree && workspace.is_multiple_of(256), INVALID_VALUE, "the operands disagree");
        let floats = |rows, cols| Layout { kind: FLOAT32, rows, cols, stride: rows };
        let [a_scales, b_scales] = SCALE_POINTERS.map(|attribute| operation[attribute]);
        let scales = [(a_scales, floats(runs.next_multiple_of(4), rows.div_ceil(128))), (b_scales, floats(tokens, runs))];
        let scales = (a_scales != 0).then_some(scales);
        let in_blocks = of_a.kind == FP8_E4M3 && SCALE_MODES.map(|attribute| operation[attribute]) == BLOCK_SCALES;
        require!(scales.is_none() || in_blocks, NOT_SUPPORTED, "only block scales are simulated");
        let matrices = [(a, *of_a), (b, *of_b), (d, *of_d)];
        matrices.iter().chain(scales.iter().flatten()).try_for_each(|(start, layout)| layout.check(*start))?;
        Heap::check(workspace, workspace_bytes)?;
        stream.submit(Work::Call(Arc::new(move || {
            multiply(matrices, scales);
            Ok(())
        })));
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    130_000
}
