//! Loads compiled kernels on a GPU, and launches them directly or as a graph.

use std::collections::{HashMap, HashSet};
use std::ffi::{CString, c_void};
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{self, CUfunction_attribute as FunctionAttribute, CUlaunchAttributeID as AttributeId};
use rayon::prelude::*;

use super::cublaslt::CublasLt;
use super::{Argument, Kernel, Launch, TensorMap};
use super::{Gpu, NcclComm, Status};
use crate::error::{Error, Result};
use crate::jit::Compiler;

/// The kernels that have been loaded, which stay for the life of the process.
pub(crate) struct Kernels {
    pub(crate) compiler: Compiler,
    /// For launches that a collective follows.
    pub(crate) nccl: Option<NcclComm>,
    /// Started by the first launch that needs it.
    cublaslt: Option<CublasLt>,
    gpu: Arc<Gpu>,
    functions: HashMap<Kernel, Function>,
}

struct Function(sys::CUfunction);

// SAFETY: the driver lets any thread use a function's handle.
unsafe impl Send for Function {}

impl Kernels {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let compiler = Compiler::new(gpu.card.hardware())?;
        Ok(Self { compiler, nccl: None, cublaslt: None, gpu: gpu.clone(), functions: HashMap::new() })
    }

    pub(crate) fn count(&self) -> usize {
        self.functions.len()
    }

    /// Compiles, in parallel, and loads whichever of these launches' kernels are new.
    pub(crate) fn prepare<'a>(&mut self, launches: impl IntoIterator<Item = &'a Launch>) -> Result<()> {
        let mut seen = HashSet::new();
        let new = |launch: &&'a Launch| !self.functions.contains_key(&launch.kernel) && seen.insert(&launch.kernel);
        let launches: Vec<_> = launches.into_iter().filter(new).collect();
        if launches.is_empty() {
            return Ok(());
        }
        if self.cublaslt.is_none() && launches.iter().any(|launch| launch.first.is_some()) {
            self.cublaslt = Some(CublasLt::new()?);
        }
        // Ranks need the same kernels, so one compiles and the others then find them in the cache.
        static COMPILING: Mutex<()> = Mutex::new(());
        let (compiler, turn) = (&self.compiler, COMPILING.lock().unwrap_or_else(PoisonError::into_inner));
        let cubins: Vec<_> = launches.par_iter().with_max_len(1).map(|launch| compiler.cubin(&launch.kernel)).collect();
        drop(turn);
        for (launch, cubin) in launches.into_iter().zip(cubins) {
            let function = self.load(&launch.kernel, &cubin?)?;
            check_arguments(&function, launch)?;
            self.functions.insert(launch.kernel.clone(), function);
        }
        Ok(())
    }

    fn load(&self, kernel: &Kernel, cubin: &[u8]) -> Result<Function> {
        let entry = CString::new(kernel.entry()).expect("file names hold no NUL");
        let action = format!("loading {kernel}");
        let (mut module, mut function, mut static_bytes) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
        // SAFETY: the cubin is whole and is NVRTC's, and each call writes only its first argument.
        unsafe {
            sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()).while_doing(&action)?;
            sys::cuModuleGetFunction(&mut function, module, entry.as_ptr()).while_doing(&action)?;
            let used = FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            sys::cuFuncGetAttribute(&mut static_bytes, used, function).while_doing(&action)?;
            let allowed = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let dynamic_bytes = self.gpu.card.shared_bytes as i32 - static_bytes;
            sys::cuFuncSetAttribute(function, allowed, dynamic_bytes).while_doing(&action)?;
            // Kernels can share an SM only if they agree on how its L1 is divided.
            let share = FunctionAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            sys::cuFuncSetAttribute(function, share, 100).while_doing(&action)?;
        }
        Ok(Function(function))
    }

    /// Queues prepared launches on the GPU's stream.
    pub(crate) fn run(&self, launches: &[Launch]) -> Result<()> {
        // Nothing is known of how the library's work ends, so no kernel overlaps it.
        let mut follows_library = false;
        for launch in launches {
            if let Some(gemm) = &launch.first {
                let library = self.cublaslt.as_ref().ok_or_else(|| mistake(launch, "it was not prepared"))?;
                library.queue(gemm, self.gpu.stream())?;
                follows_library = true;
            }
            if launch.first.is_none() || !launch.grid.contains(&0) {
                self.launch(launch, launch.pdl && !follows_library)?;
                follows_library = false;
            }
        }
        Ok(())
    }

    pub(crate) fn capture(&self, launches: &[Launch]) -> Result<Graph> {
        let (stream, action) = (self.gpu.stream().0, "capturing a graph");
        let (mut graph, mut runnable) = (std::ptr::null_mut(), std::ptr::null_mut());
        let mode = match self.cublaslt {
            // The library may set itself up for a size that it has not met.
            Some(_) => sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            None => sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        };
        // SAFETY: the stream is live, the capture always ends, and the graph is not used after it is destroyed.
        unsafe {
            sys::cuStreamBeginCapture_v2(stream, mode).while_doing(action)?;
            let launched = self.run(launches);
            let ended = sys::cuStreamEndCapture(stream, &mut graph).while_doing(action);
            launched.and(ended)?;
            let status = sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0);
            sys::cuGraphDestroy(graph);
            status.while_doing(action)?;
        }
        Ok(Graph { runnable, gpu: self.gpu.clone() })
    }

    fn launch(&self, launch: &Launch, pdl: bool) -> Result<()> {
        let function = self.functions.get(&launch.kernel).ok_or_else(|| mistake(launch, "it was not prepared"))?;
        let maps = launch.arguments.iter().filter_map(|argument| match argument {
            Argument::TensorMap(map) => Some(encode(map)),
            _ => None,
        });
        let maps = maps.collect::<Result<Vec<_>>>()?;
        let mut next_map = maps.iter();
        let address = |argument: &Argument| match argument {
            Argument::Scalar { word, .. } => std::ptr::from_ref(word) as *mut c_void,
            Argument::Struct(bytes) => bytes.as_ptr() as *mut c_void,
            Argument::TensorMap(_) => next_map.next().map_or(std::ptr::null(), std::ptr::from_ref) as *mut c_void,
        };
        let mut arguments: Vec<_> = launch.arguments.iter().map(address).collect();
        let mut attributes = self.attributes(launch, pdl);
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.gpu.stream().0,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: the arguments' sizes were checked against the kernel's, and the driver copies them before it returns.
        unsafe { sys::cuLaunchKernelEx(&config, function.0, arguments.as_mut_ptr(), std::ptr::null_mut()) }
            .while_doing(format_args!("launching {}", launch.kernel))?;
        let Some(collective) = launch.then else { return Ok(()) };
        self.nccl.ok_or_else(|| mistake(launch, "NCCL has not been joined"))?.queue(collective, self.gpu.stream())
    }

    fn attributes(&self, launch: &Launch, pdl: bool) -> Vec<sys::CUlaunchAttribute> {
        let attribute =
            |id| sys::CUlaunchAttribute { id, pad: [0; 4], value: sys::CUlaunchAttributeValue { pad: [0; 64] } };
        let mut attributes = Vec::new();
        if pdl && self.gpu.card.capability >= 90 {
            let mut early = attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
            early.value.programmaticStreamSerializationAllowed = 1;
            attributes.push(early);
        }
        if launch.cluster > 1 {
            let mut cluster = attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
            cluster.value.clusterDim.x = launch.cluster as u32;
            cluster.value.clusterDim.y = 1;
            cluster.value.clusterDim.z = 1;
            attributes.push(cluster);
        }
        attributes
    }
}

fn mistake(launch: &Launch, cause: impl Into<String>) -> Error {
    Error::Driver { action: format!("launching {}", launch.kernel), cause: cause.into() }
}

/// Rust and CUDA each spell a kernel's arguments; this holds the two to the same sizes.
fn check_arguments(function: &Function, launch: &Launch) -> Result<()> {
    let declared_size = |index| {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the function is live; past its last parameter the call fails and writes nothing.
        unsafe { sys::cuFuncGetParamInfo(function.0, index, &mut offset, &mut size) }.result().ok().map(|()| size)
    };
    let passed_size = |argument: &Argument| match argument {
        Argument::Scalar { bytes, .. } => *bytes,
        Argument::Struct(bytes) => bytes.len(),
        Argument::TensorMap(_) => size_of::<sys::CUtensorMap>(),
    };
    let passed: Vec<_> = launch.arguments.iter().map(passed_size).collect();
    let declared: Vec<_> = (0..passed.len()).map_while(declared_size).collect();
    if declared != passed {
        return Err(mistake(launch, format!("it takes arguments of {declared:?} bytes and was given {passed:?}")));
    }
    Ok(())
}

fn encode(map: &TensorMap) -> Result<sys::CUtensorMap> {
    use sys::{CUtensorMapDataType as Type, CUtensorMapSwizzle as Swizzle};
    let value = match map.value_bytes {
        1 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => Type::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        _ => Type::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
    };
    let swizzle = match map.swizzle_bytes {
        0 => Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
        32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
        64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
        _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    };
    let promotion = match map.fetches_ahead {
        true => sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        false => sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    };
    let padded = |values: &[usize]| -> [u64; 5] { std::array::from_fn(|i| values.get(i).map_or(0, |&v| v as u64)) };
    let (shape, strides, tile) = (padded(&map.shape), padded(&map.strides), padded(&map.tile).map(|v| v as u32));
    let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: each array has the five entries of the highest rank, and the call writes only `encoded`.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut encoded,
            value,
            map.shape.len() as u32,
            map.start.0 as *mut c_void,
            shape.as_ptr(),
            strides.as_ptr(),
            tile.as_ptr(),
            [1; 5].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            promotion,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    status.while_doing(format_args!("encoding {map:?}"))?;
    Ok(encoded)
}

pub(crate) struct Graph {
    runnable: sys::CUgraphExec,
    gpu: Arc<Gpu>,
}

impl Graph {
    /// Does now what the first replay would otherwise do, which may wait for other work on the card.
    pub(crate) fn uploaded(self) -> Result<Self> {
        // SAFETY: both handles are live.
        unsafe { sys::cuGraphUpload(self.runnable, self.gpu.stream().0) }.while_doing("uploading a graph")?;
        self.gpu.stream().finish().map(|()| self)
    }

    pub(crate) fn replay(&self) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { sys::cuGraphLaunch(self.runnable, self.gpu.stream().0) }.while_doing("replaying a graph")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner; a replay that is still running goes on to its end.
        unsafe { sys::cuGraphExecDestroy(self.runnable) };
    }
}
