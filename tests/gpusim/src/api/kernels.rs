//! Modules, functions, launches and tensor maps.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::slice::from_raw_parts;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::device::require_context;
use crate::card::CARD;
use crate::error::{Result, fail, require};
use crate::heap::Heap;
use crate::machine::{Kernel, KernelCall};
use crate::ptx;
use crate::queue::{Stream, Work};
use crate::tensor_map::TensorMap;

/// The kernels of a module, which stay loaded for the life of the process.
pub(crate) type Module = Vec<Kernel>;

pub(crate) fn load(text: &str) -> Result<&'static Module> {
    let module = ptx::parse(text).or_else(|problem| fail!(INVALID_PTX, "{problem}"))?;
    let mut globals = HashMap::new();
    for variable in module.variables.iter().filter(|variable| variable.space == ptx::Space::Global) {
        let start = Heap::allocate(variable.size, false)?;
        // SAFETY: the bytes were just allocated.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start as *mut u8, variable.size) };
        bytes.fill(0);
        bytes[..variable.initial.len()].copy_from_slice(&variable.initial);
        globals.insert(variable.name.clone(), start);
    }
    let mut kernels = Vec::new();
    for function in module.functions.iter().filter(|function| function.is_kernel) {
        let name = &function.name;
        let program = ptx::link(&module, function, &globals).or_else(|why| fail!(INVALID_PTX, "{name}: {why}"))?;
        kernels.push(Kernel::new(program).or_else(|error| fail!(NOT_SUPPORTED, "{name}: {}", error.message))?);
    }
    Ok(Box::leak(Box::new(kernels)))
}

#[repr(C)]
pub(crate) struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    dynamic_shared: u32,
    stream: *const Arc<Stream>,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

#[repr(C)]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

const SHARED_SIZE_BYTES: u32 = 1;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;

const CLUSTER_DIMENSION: u32 = 4;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

driver_calls! {
    fn cuModuleLoadData(module: &mut *const Module, image: *const c_char) {
        require_context()?;
        let text = CStr::from_ptr(image).to_string_lossy();
        require!(!text.starts_with("\x7fELF"), INVALID_PTX, "this is a real cubin; run under tests/gpusim/run");
        *module = load(&text)?;
    }

    fn cuModuleGetFunction(function: &mut *const Kernel, module: &Module, name: *const c_char) {
        let name = CStr::from_ptr(name).to_string_lossy();
        let Some(kernel) = module.iter().find(|kernel| kernel.program.name == name) else {
            fail!(NOT_FOUND, "the module has no kernel named {name}")
        };
        *function = kernel;
    }

    fn cuFuncGetAttribute(value: &mut i32, attribute: u32, kernel: &Kernel) {
        require!(attribute == SHARED_SIZE_BYTES, NOT_SUPPORTED, "function attribute {attribute} is not simulated");
        *value = kernel.program.shared_bytes as i32;
    }

    fn cuFuncSetAttribute(kernel: &Kernel, attribute: u32, value: i32) {
        match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                let most = CARD.shared_bytes_per_block.saturating_sub(kernel.program.shared_bytes);
                require!(value as usize <= most, INVALID_VALUE, "{value} bytes of shared memory, where {most} are left");
                kernel.dynamic_shared_limit.store(value as usize, Relaxed);
            }
            PREFERRED_SHARED_MEMORY_CARVEOUT => {}
            _ => fail!(NOT_SUPPORTED, "function attribute {attribute} is not simulated"),
        }
    }

    fn cuFuncGetParamInfo(kernel: &Kernel, index: usize, offset: &mut usize, size: &mut usize) {
        // Callers count parameters by asking for one too many, so this failure is quiet.
        let Some(param) = kernel.program.params.get(index) else { fail!(INVALID_VALUE, "") };
        (*offset, *size) = (param.start, param.len());
    }

    fn cuLaunchKernelEx(config: &LaunchConfig, kernel: &'static Kernel, arguments: *const *const u8, _extra: usize) {
        let mut call = KernelCall {
            kernel,
            grid: config.grid,
            block: config.block,
            cluster: kernel.program.cluster.unwrap_or([1; 3]),
            dynamic_shared: config.dynamic_shared as usize,
            params: Vec::new(),
            is_dependent: false,
        };
        for (index, param) in kernel.program.params.iter().enumerate() {
            call.params.resize(param.start, 0);
            call.params.extend(from_raw_parts(*arguments.add(index), param.len()));
        }
        for index in 0..config.attribute_count as usize {
            match *config.attributes.add(index) {
                LaunchAttribute { id: CLUSTER_DIMENSION, value: [x, y, z, ..], .. } => call.cluster = [x, y, z],
                LaunchAttribute { id: PROGRAMMATIC_STREAM_SERIALIZATION, value, .. } => call.is_dependent = value[0] != 0,
                LaunchAttribute { id, .. } => fail!(NOT_SUPPORTED, "launch attribute {id} is not simulated"),
            }
        }
        call.check()?;
        let Some(stream) = config.stream.as_ref() else { fail!(NOT_SUPPORTED, "the default stream is not simulated") };
        require!(stream.queued() < CARD.stream_launches, NOT_SUPPORTED, "a launch into a full stream would block");
        stream.submit(Work::Kernel(call));
    }

    fn cuTensorMapEncodeTiled(
        map: *mut TensorMap,
        data_type: u32,
        rank: u32,
        base: u64,
        extents: *const u64,
        strides: *const u64,
        box_extents: *const u32,
        element_strides: *const u32,
        interleave: u32,
        swizzle: u32,
        _l2_promotion: u32,
        fills_with_nan: u32,
    ) {
        let rank = rank as usize;
        require!((1..=5).contains(&rank), INVALID_VALUE, "a tensor map of {rank} dimensions");
        require!(map.addr().is_multiple_of(64), INVALID_VALUE, "a tensor map must be aligned to 64 bytes");
        let is_plain = interleave == 0 && fills_with_nan == 0 && from_raw_parts(element_strides, rank) == &[1; 5][..rank];
        require!(is_plain, NOT_SUPPORTED, "interleaving, element strides and NaN fill are not simulated");
        let (extents, strides) = (from_raw_parts(extents, rank), from_raw_parts(strides, rank - 1));
        map.write(TensorMap::new(data_type, base, extents, strides, from_raw_parts(box_extents, rank), swizzle)?);
    }
}
