//! One loaded kernel, and the call that launches it.

use std::ffi::{CString, c_void};

use cudarc::driver::sys::{self, CUfunction_attribute as FunctionAttribute, CUlaunchAttributeID as AttributeId};

use super::{Argument, Gpu, Kernel, Launch, Status, TensorMap};
use crate::error::{Error, Result};

/// Stays loaded for the life of the process.
pub(super) struct Function {
    handle: sys::CUfunction,
    /// The size of each parameter that the kernel declares.
    parameter_bytes: Vec<usize>,
}

// SAFETY: the driver lets any thread use a function's handle.
unsafe impl Send for Function {}

impl Function {
    pub(super) fn load(gpu: &Gpu, kernel: &Kernel, cubin: &[u8]) -> Result<Self> {
        let entry = CString::new(kernel.entry()).expect("file names hold no NUL");
        let action = format!("loading {kernel}");
        let mut module = std::ptr::null_mut();
        let mut handle = std::ptr::null_mut();
        let mut static_bytes = 0;
        // SAFETY: the cubin is whole and is NVRTC's, and each call writes only its first argument.
        unsafe {
            sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()).while_doing(&action)?;
            sys::cuModuleGetFunction(&mut handle, module, entry.as_ptr()).while_doing(&action)?;
            let used = FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            sys::cuFuncGetAttribute(&mut static_bytes, used, handle).while_doing(&action)?;
            let allowed = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let dynamic_bytes = gpu.card.shared_bytes as i32 - static_bytes;
            sys::cuFuncSetAttribute(handle, allowed, dynamic_bytes).while_doing(&action)?;
            // Kernels can share an SM only if they agree on how its L1 is divided.
            let carveout = FunctionAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            sys::cuFuncSetAttribute(handle, carveout, 100).while_doing(&action)?;
        }
        let size_of_parameter = |index| {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: the function is live; past its last parameter the call fails and writes nothing.
            unsafe { sys::cuFuncGetParamInfo(handle, index, &mut offset, &mut size) }.result().ok().map(|()| size)
        };
        // The driver tells the number of parameters only by refusing to describe one more.
        Ok(Self { handle, parameter_bytes: (0..).map_while(size_of_parameter).collect() })
    }

    /// Rust and CUDA each spell a kernel's arguments; this holds the two to the same number and sizes.
    pub(super) fn check_arguments(&self, launch: &Launch) -> Result<()> {
        let passed = launch.arguments.iter().map(|argument| match argument {
            Argument::Scalar { bytes, .. } => *bytes,
            Argument::Struct(bytes) => bytes.len(),
            Argument::TensorMap(_) => size_of::<sys::CUtensorMap>(),
        });
        if passed.clone().eq(self.parameter_bytes.iter().copied()) {
            return Ok(());
        }
        let passed = Vec::from_iter(passed);
        let cause = format!("it takes arguments of {:?} bytes and was given {passed:?}", self.parameter_bytes);
        Err(launch.failure(cause))
    }

    /// Queues the launch on the GPU's stream. `pdl` outranks the launch's own.
    pub(super) fn launch(&self, gpu: &Gpu, launch: &Launch, pdl: bool) -> Result<()> {
        self.check_arguments(launch)?;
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
        let mut attributes = attributes(launch.cluster, pdl && gpu.card.capability >= 90);
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: gpu.stream().0,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: there is an argument of the right size for each parameter, and the driver copies them before it returns.
        unsafe { sys::cuLaunchKernelEx(&config, self.handle, arguments.as_mut_ptr(), std::ptr::null_mut()) }
            .while_doing(format_args!("launching {}", launch.kernel))
    }
}

impl Launch {
    pub(super) fn failure(&self, cause: impl Into<String>) -> Error {
        Error::Driver { action: format!("launching {}", self.kernel), cause: cause.into() }
    }
}

fn attributes(cluster: usize, pdl: bool) -> Vec<sys::CUlaunchAttribute> {
    let attribute =
        |id| sys::CUlaunchAttribute { id, pad: [0; 4], value: sys::CUlaunchAttributeValue { pad: [0; 64] } };
    let mut attributes = Vec::new();
    if pdl {
        let mut overlap = attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
        overlap.value.programmaticStreamSerializationAllowed = 1;
        attributes.push(overlap);
    }
    if cluster > 1 {
        let mut dimension = attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
        dimension.value.clusterDim.x = cluster as u32;
        dimension.value.clusterDim.y = 1;
        dimension.value.clusterDim.z = 1;
        attributes.push(dimension);
    }
    attributes
}

fn encode(map: &TensorMap) -> Result<sys::CUtensorMap> {
    use sys::{CUtensorMapDataType as Type, CUtensorMapSwizzle as Swizzle};
    let value = match map.value_bytes {
        TensorMap::UNPACKED_FP4 => Type::CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B,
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
    let promotion = match map.l2_promotion {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::Ptr;

    #[test]
    fn a_launch_must_pass_every_parameter_at_its_size() {
        let function = Function { handle: std::ptr::null_mut(), parameter_bytes: vec![8, 4] };
        let start = || Kernel::new("a.cu").launch([1; 3], 32).ptr(Ptr::NULL);
        function.check_arguments(&start().int(1)).unwrap();
        for (launch, given) in
            [(start(), "[8]"), (start().ptr(Ptr::NULL), "[8, 8]"), (start().int(1).int(2), "[8, 4, 4]")]
        {
            let error = function.check_arguments(&launch).unwrap_err().to_string();
            assert!(error.ends_with(&format!("it takes arguments of [8, 4] bytes and was given {given}")), "{error}");
        }
    }
}
