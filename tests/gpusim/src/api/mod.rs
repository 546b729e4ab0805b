//! The C functions of the driver, NVRTC, cuBLASLt and NCCL, with the contracts that their headers state.
#![allow(non_snake_case)]

/// Exports driver functions. Each body returns a `Result`, and relies on the caller for valid handles and pointers.
macro_rules! driver_calls {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $T:ty),* $(,)?) $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub(crate) unsafe extern "C" fn $name($($argument: $T),*) -> u32 {
            // SAFETY: the caller keeps the contract of the real function.
            super::status(stringify!($name), || unsafe {
                $body;
                Ok(())
            })
        }
    )*};
}

mod cublaslt;
mod device;
pub(crate) mod kernels;
mod memory;
mod nccl;
pub(crate) mod nvrtc;
mod stream;

use std::ffi::c_char;

use crate::error::{Code, Result};
use crate::queue::FAULT;

fn status(name: &str, call: impl FnOnce() -> Result) -> u32 {
    let result = if FAULT.get().is_none() { call() } else { Ok(()) };
    match (FAULT.get(), result) {
        (Some(fault), _) => fault.0,
        (None, Ok(())) => 0,
        (None, Err(error)) => {
            if !error.message.is_empty() {
                eprintln!("gpusim: {name}: {}", error.message);
            }
            error.code.0
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: u32, name: &mut *const c_char) -> u32 {
    *name = Code(code).texts().map_or(std::ptr::null(), |(name, _)| name.as_ptr());
    name.is_null().into()
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, meaning: &mut *const c_char) -> u32 {
    *meaning = Code(code).texts().map_or(std::ptr::null(), |(_, meaning)| meaning.as_ptr());
    meaning.is_null().into()
}
