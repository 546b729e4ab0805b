//! cuBLASLt, NVIDIA's library of GEMMs, loaded at run time.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use cudarc::cublaslt::result::CublasError;
use cudarc::cublaslt::sys::{
    self, cublasLtHandle_t as Handle, cublasLtMatmulDesc_t as Operation, cublasLtMatmulDescAttributes_t as Attribute,
    cublasLtMatmulMatrixScale_t as Scaling, cublasLtMatmulPreference_t as Preferences,
    cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtMatrixLayout_t as Layout, cublasStatus_t as Status,
    cudaDataType as Type,
};

use super::libraries::{self, functions};
use super::{CublasLtDtype, CublasLtGemm, CublasLtMatrix, Stream};
use crate::error::{Error, Result};

type Data = *const c_void;

functions! {
    cublasLtGetVersion() -> usize;
    cublasLtCreate(*mut Handle) -> Status;
    cublasLtMatrixLayoutCreate(*mut Layout, Type, u64, u64, i64) -> Status;
    cublasLtMatrixLayoutDestroy(Layout) -> Status;
    cublasLtMatmulDescCreate(*mut Operation, sys::cublasComputeType_t, Type) -> Status;
    cublasLtMatmulDescSetAttribute(Operation, Attribute, Data, usize) -> Status;
    cublasLtMatmulDescDestroy(Operation) -> Status;
    cublasLtMatmulPreferenceCreate(*mut Preferences) -> Status;
    cublasLtMatmulPreferenceSetAttribute(Preferences, Preference, Data, usize) -> Status;
    cublasLtMatmulPreferenceDestroy(Preferences) -> Status;
    cublasLtMatmulAlgoGetHeuristic(
        Handle, Operation, Layout, Layout, Layout, Layout, Preferences, c_int,
        *mut sys::cublasLtMatmulHeuristicResult_t, *mut c_int
    ) -> Status;
    cublasLtMatmul(
        Handle, Operation, Data, Data, Layout, Data, Layout, Data, Data, Layout, *mut c_void, Layout,
        *const sys::cublasLtMatmulAlgo_t, *mut c_void, usize, sys::cudaStream_t
    ) -> Status;
}

/// The first version with f32 block scales.
const OLDEST_VERSION: usize = 120_900;
/// `CUBLAS_OP_T`, which cudarc has only among cuBLAS's names.
const TRANSPOSED: i32 = 1;
/// The alignment that every operand has. Left alone, the library would count on 256.
const ALIGNMENT_BYTES: u32 = 16;

/// cuBLASLt's version, such as 130100 for 13.1.0; none if this machine has no cuBLASLt that is new enough.
pub fn cublaslt_version() -> Option<usize> {
    library().map(|&(_, version)| version)
}

fn library() -> Option<&'static (Functions, usize)> {
    static OPENED: OnceLock<Option<(Functions, usize)>> = OnceLock::new();
    let open = || {
        let functions = Functions::find(libraries::open("cublasLt")?.0).ok()?;
        // SAFETY: the call has no preconditions.
        let version = unsafe { (functions.cublasLtGetVersion)() };
        (version >= OLDEST_VERSION).then_some((functions, version))
    };
    OPENED.get_or_init(open).as_ref()
}

/// A handle to the library, which lasts as long as the process.
pub(super) struct CublasLt(Handle, &'static Functions);

// SAFETY: the library lets any thread use a handle.
unsafe impl Send for CublasLt {}

impl CublasLt {
    /// Creates a handle on the GPU that is bound to this thread.
    pub(super) fn new() -> Result<Self> {
        let missing = || Error::Setup("the plan uses cuBLASLt, which was not found; pass --disable-cublaslt".into());
        let (functions, _) = library().ok_or_else(missing)?;
        let mut handle = Handle::default();
        // SAFETY: the call writes only the handle.
        let status = unsafe { (functions.cublasLtCreate)(&mut handle) };
        status.result().map(|()| Self(handle, functions)).map_err(|error| failure("starting cuBLASLt".into(), error))
    }

    pub(super) fn queue(&self, gemm: &CublasLtGemm, stream: &Stream) -> Result<()> {
        let [rows, tokens, cols] = gemm.shape;
        let action = || format!("asking cuBLASLt for {rows}x{cols} times {tokens} tokens");
        self.multiply(gemm, stream).map_err(|error| failure(action(), error))
    }

    /// The library's matrices go by columns, so it sees `weightᵀ · input` with a token in each column.
    fn multiply(&self, gemm: &CublasLtGemm, stream: &Stream) -> Result<(), CublasError> {
        let CublasLtGemm { shape: [rows, tokens, cols], weight, input, output, workspace, .. } = *gemm;
        let Self(handle, library) = *self;
        let a = layout(library, weight, cols, rows)?;
        let b = layout(library, input, cols, tokens)?;
        let d = layout(library, output, rows, tokens)?;
        let operation = operation(library, gemm)?;
        let preferences = preferences(library)?;
        let [one, zero] = [&1f32, &0f32].map(|factor| std::ptr::from_ref(factor).cast());
        let [weight, input, output, workspace] =
            [weight.start, input.start, output.start, workspace].map(|ptr| ptr.0 as *mut c_void);
        // SAFETY: every handle is live, zeros are a valid heuristic, the factors are read before the call returns, and
        // all else is device memory.
        unsafe {
            let (mut best, mut found) = (MaybeUninit::zeroed(), 0);
            let find = library.cublasLtMatmulAlgoGetHeuristic;
            find(handle, operation.0, a.0, b.0, d.0, d.0, preferences.0, 1, best.as_mut_ptr(), &mut found).result()?;
            let best = best.assume_init();
            if found > 0 { best.state } else { Status::CUBLAS_STATUS_NOT_SUPPORTED }.result()?;
            (library.cublasLtMatmul)(
                handle,
                operation.0,
                one,
                weight,
                a.0,
                input,
                b.0,
                zero,
                output,
                d.0,
                output,
                d.0,
                &best.algo,
                workspace,
                CublasLtGemm::WORKSPACE_BYTES,
                stream.0.cast(),
            )
            .result()
        }
    }
}

fn failure(action: String, CublasError(status): CublasError) -> Error {
    Error::Driver { action, cause: format!("{status:?}") }
}

/// One of the library's descriptions, with the function that destroys it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T) -> Status);

impl<T> Owned<T> {
    fn new(
        create: impl FnOnce(*mut *mut T) -> Status,
        destroy: unsafe extern "C" fn(*mut T) -> Status,
    ) -> Result<Self, CublasError> {
        let mut handle = std::ptr::null_mut();
        create(&mut handle).result().map(|()| Self(handle, destroy))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner, and a queued GEMM no longer needs it.
        let _ = unsafe { self.1(self.0) };
    }
}

fn layout(
    library: &Functions,
    operand: CublasLtMatrix,
    rows: usize,
    cols: usize,
) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>, CublasError> {
    let dtype = match operand.dtype {
        CublasLtDtype::E4m3 => Type::CUDA_R_8F_E4M3,
        CublasLtDtype::Bf16 => Type::CUDA_R_16BF,
        CublasLtDtype::F32 => Type::CUDA_R_32F,
    };
    // SAFETY: the call writes only the handle.
    let create = |to| unsafe {
        (library.cublasLtMatrixLayoutCreate)(to, dtype, rows as u64, cols as u64, operand.stride as i64)
    };
    Owned::new(create, library.cublasLtMatrixLayoutDestroy)
}

fn operation(library: &Functions, gemm: &CublasLtGemm) -> Result<Owned<sys::cublasLtMatmulDescOpaque_t>, CublasError> {
    let in_f32 = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
    // SAFETY: the call writes only the handle.
    let create = |to| unsafe { (library.cublasLtMatmulDescCreate)(to, in_f32, Type::CUDA_R_32F) };
    let operation = Owned::new(create, library.cublasLtMatmulDescDestroy)?;
    // SAFETY: the handle is live, and the call copies the bytes after checking their number.
    let set = |attribute, value: &[u8]| unsafe {
        (library.cublasLtMatmulDescSetAttribute)(operation.0, attribute, value.as_ptr().cast(), value.len()).result()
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

fn preferences(library: &Functions) -> Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>, CublasError> {
    // SAFETY: the call writes only the handle.
    let create = |to| unsafe { (library.cublasLtMatmulPreferenceCreate)(to) };
    let preferences = Owned::new(create, library.cublasLtMatmulPreferenceDestroy)?;
    // SAFETY: the handle is live, and the call copies the bytes after checking their number.
    let set = |preference, value: &[u8]| unsafe {
        (library.cublasLtMatmulPreferenceSetAttribute)(preferences.0, preference, value.as_ptr().cast(), value.len())
            .result()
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
