//! Small kernels with known results, compiled by the real NVRTC.

mod block_scaled;
mod faults;
mod results;
mod tensor_memory;

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};

use crate::api::kernels::{Module, load};
use crate::api::nvrtc::{nvrtcCompileProgram, nvrtcCreateProgram, nvrtcGetCUBIN, nvrtcGetProgramLog};
use crate::heap::Heap;
use crate::machine::KernelCall;
use crate::tensor_map::TensorMap;

fn compile(source: &str) -> &'static Module {
    compile_for("sm_90a", source)
}

/// The source may include octavo's kernel headers.
fn compile_for(target: &str, source: &str) -> &'static Module {
    let source = CString::new([include_str!("common.cuh"), "#line 1\n", source].concat()).unwrap();
    let kernels = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../../kernels");
    let options =
        [&format!("--gpu-architecture={target}"), "--device-as-default-execution-space", "--std=c++20", kernels];
    let options = options.map(|option| CString::new(option).unwrap());
    let options = options.each_ref().map(|option| option.as_ptr());
    let mut program = null_mut();
    let mut text = vec![0; 1 << 22];
    // SAFETY: the strings outlive the calls, and the buffer is far longer than these kernels' PTX or their log.
    unsafe {
        nvrtcCreateProgram(&mut program, source.as_ptr(), c"test.cu".as_ptr(), 0, null(), null());
        let status = nvrtcCompileProgram(program, options.len() as i32, options.as_ptr());
        nvrtcGetProgramLog(program, text.as_mut_ptr());
        assert_eq!(status, 0, "{}", CStr::from_ptr(text.as_ptr()).to_string_lossy());
        nvrtcGetCUBIN(program, text.as_mut_ptr());
        load(&CStr::from_ptr(text.as_ptr()).to_string_lossy()).unwrap_or_else(|error| panic!("{}", error.message))
    }
}

/// A launch whose parameters are the addresses of these buffers.
fn call(module: &'static Module, name: &str, blocks: u32, threads: u32, buffers: &[u64]) -> KernelCall {
    KernelCall {
        kernel: module.iter().find(|kernel| kernel.program.name == name).expect(name),
        grid: [blocks, 1, 1],
        block: [threads, 1, 1],
        cluster: [1; 3],
        dynamic_shared: 0,
        params: buffers.iter().flat_map(|address| address.to_le_bytes()).collect(),
        is_dependent: false,
    }
}

fn upload<T: Copy>(values: &[T]) -> u64 {
    let start = Heap::allocate(size_of_val(values), false).unwrap();
    // SAFETY: the allocation has just that size.
    unsafe { (start as *mut T).copy_from(values.as_ptr(), values.len()) };
    start
}

fn download<T: Copy>(start: u64, count: usize) -> Vec<T> {
    Heap::check(start, count * size_of::<T>()).unwrap();
    // SAFETY: the range has just been checked.
    unsafe { std::slice::from_raw_parts(start as *const T, count) }.to_vec()
}

/// A tensor map, in global memory, of a row-major matrix of 16-bit values.
fn tensor_map(start: u64, [columns, rows]: [u64; 2], boxed: [u32; 2], swizzle: u32) -> u64 {
    upload(&[TensorMap::new(9, start, &[columns, rows], &[2 * columns], &boxed, swizzle).unwrap()])
}
