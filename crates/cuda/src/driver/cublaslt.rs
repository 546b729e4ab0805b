//! cuBLASLt, NVIDIA's library of GEMMs, loaded at run time.

use std::ffi::c_void;

use cudarc::cublaslt::result::{self as library, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Attribute, cublasLtMatmulMatrixScale_t as Scaling,
    cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType as Type,
};

use super::{CublasLtDtype, CublasLtGemm, CublasLtMatrix, Stream, libraries};
use crate::error::{Error, Result};

/// `CUBLAS_OP_T`, which cudarc has only among cuBLAS's names.
const TRANSPOSED: i32 = 1;
/// The alignment that every operand has. Left alone, the library would count on 256.
const ALIGNMENT_BYTES: u32 = 16;

/// A handle to the library, which lasts as long as the process.
pub(super) struct CublasLt(sys::cublasLtHandle_t);

// SAFETY: the library lets any thread use a handle.
unsafe impl Send for CublasLt {}

impl CublasLt {
    /// Creates a handle on the GPU that is bound to this thread.
    pub(super) fn new() -> Result<Self> {
        if libraries::cublaslt_version().is_none() {
            return Err(Error::Setup("the plan uses cuBLASLt, which was not found; pass --disable-cublaslt".into()));
        }
        library::create_handle().map(Self).map_err(|error| failure("starting cuBLASLt".into(), error))
    }

    pub(super) fn queue(&self, gemm: &CublasLtGemm, stream: &Stream) -> Result<()> {
        let [rows, tokens, cols] = gemm.shape;
        let action = || format!("asking cuBLASLt for {rows}x{cols} times {tokens} tokens");
        self.multiply(gemm, stream).map_err(|error| failure(action(), error))
    }

    /// The library's matrices go by columns, so it sees `weightᵀ · input` with a token in each column.
    fn multiply(&self, gemm: &CublasLtGemm, stream: &Stream) -> Result<(), CublasError> {
        let CublasLtGemm { shape: [rows, tokens, cols], weight, input, output, workspace, .. } = *gemm;
        let (a, b, d) = (layout(weight, cols, rows)?, layout(input, cols, tokens)?, layout(output, rows, tokens)?);
        let operation = operation(gemm)?;
        let preferences = preferences()?;
        let [one, zero] = [&1f32, &0f32].map(|factor| std::ptr::from_ref(factor).cast());
        let [weight, input, output, workspace] =
            [weight.start, input.start, output.start, workspace].map(|ptr| ptr.0 as *mut c_void);
        // SAFETY: every handle is live, the factors are read before the call returns, and all else is device memory.
        unsafe {
            let best = library::get_matmul_algo_heuristic(self.0, operation.0, a.0, b.0, d.0, d.0, preferences.0)?;
            library::matmul(
                self.0,
                operation.0,
                one,
                zero,
                weight,
                a.0,
                input,
                b.0,
                output,
                d.0,
                output,
                d.0,
                &best.algo,
                workspace,
                CublasLtGemm::WORKSPACE_BYTES,
                stream.0.cast(),
            )
        }
    }
}

fn failure(action: String, CublasError(status): CublasError) -> Error {
    Error::Driver { action, cause: format!("{status:?}") }
}

/// One of the library's descriptions, with the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Result<(), CublasError>);

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner, and a queued GEMM no longer needs it.
        let _ = unsafe { self.1(self.0) };
    }
}

fn layout(
    operand: CublasLtMatrix,
    rows: usize,
    cols: usize,
) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>, CublasError> {
    let dtype = match operand.dtype {
        CublasLtDtype::E4m3 => Type::CUDA_R_8F_E4M3,
        CublasLtDtype::Bf16 => Type::CUDA_R_16BF,
        CublasLtDtype::F32 => Type::CUDA_R_32F,
    };
    let layout = library::create_matrix_layout(dtype, rows as u64, cols as u64, operand.stride as i64)?;
    Ok(Owned(layout, library::destroy_matrix_layout))
}

fn operation(gemm: &CublasLtGemm) -> Result<Owned<sys::cublasLtMatmulDescOpaque_t>, CublasError> {
    let operation = library::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, Type::CUDA_R_32F)?;
    let operation = Owned(operation, library::destroy_matmul_desc);
    // SAFETY: the handle is live, and the call copies the bytes after checking their number.
    let set = |attribute, value: &[u8]| unsafe {
        library::set_matmul_desc_attribute(operation.0, attribute, value.as_ptr().cast(), value.len())
    };
    set(Attribute::CUBLASLT_MATMUL_DESC_TRANSA, &TRANSPOSED.to_ne_bytes())?;
    if let Some([of_weight, of_input]) = gemm.block_scales {
        let blocks = Scaling::CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F as i32;
        let runs = Scaling::CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F as i32;
        set(Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_MODE, &blocks.to_ne_bytes())?;
        set(Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_MODE, &runs.to_ne_bytes())?;
        set(Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &of_weight.0.to_ne_bytes())?;
        set(Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &of_input.0.to_ne_bytes())?;
    }
    Ok(operation)
}

fn preferences() -> Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>, CublasError> {
    let preferences = Owned(library::create_matmul_pref()?, library::destroy_matmul_pref);
    // SAFETY: the handle is live, and the call copies the bytes after checking their number.
    let set = |preference, value: &[u8]| unsafe {
        library::set_matmul_pref_attribute(preferences.0, preference, value.as_ptr().cast(), value.len())
    };
    set(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &CublasLtGemm::WORKSPACE_BYTES.to_ne_bytes())?;
    // Split-K's partial sums are added in f32, not in the result's bf16.
    let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    set(Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &in_f32.to_ne_bytes())?;
    for operand in [
        Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
        Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
        Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
    ] {
        set(operand, &ALIGNMENT_BYTES.to_ne_bytes())?;
    }
    Ok(preferences)
}
