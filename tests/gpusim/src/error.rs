//! The driver's error codes, and the explanation that a real driver never gives.

use std::ffi::CStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Code(pub u32);

macro_rules! codes {
    ($($name:ident = $number:literal: $meaning:literal,)*) => {
        impl Code {
            $(pub(crate) const $name: Code = Code($number);)*

            /// The code's name and its meaning.
            pub(crate) fn texts(self) -> Option<(&'static CStr, &'static CStr)> {
                let (name, meaning) = match self.0 {
                    0 => ("CUDA_SUCCESS\0", c"no error"),
                    $($number => (concat!("CUDA_ERROR_", stringify!($name), "\0"), $meaning),)*
                    _ => return None,
                };
                Some((CStr::from_bytes_with_nul(name.as_bytes()).ok()?, meaning))
            }
        }
    };
}

codes! {
    INVALID_VALUE = 1: c"invalid argument",
    NOT_READY = 600: c"device not ready",
    OUT_OF_MEMORY = 2: c"out of memory",
    NO_DEVICE = 100: c"no CUDA-capable device is detected",
    INVALID_DEVICE = 101: c"invalid device ordinal",
    INVALID_CONTEXT = 201: c"invalid device context",
    INVALID_PTX = 218: c"a PTX JIT compilation failed",
    NOT_FOUND = 500: c"named symbol not found",
    ILLEGAL_ADDRESS = 700: c"an illegal memory access was encountered",
    LAUNCH_TIMEOUT = 702: c"the launch timed out and was terminated",
    MISALIGNED_ADDRESS = 716: c"misaligned address",
    LAUNCH_FAILED = 719: c"unspecified launch failure",
    NOT_SUPPORTED = 801: c"operation not supported",
    STREAM_CAPTURE_UNSUPPORTED = 900: c"operation not permitted when stream is capturing",
}

/// Boxed, since every simulated instruction returns a `Result`.
pub(crate) type Result<T = ()> = std::result::Result<T, Box<Error>>;

#[derive(Debug)]
pub(crate) struct Error {
    pub code: Code,
    pub message: String,
}

/// Returns an error with the given code and formatted message.
macro_rules! fail {
    ($code:ident, $($message:tt)*) => {
        return Err(Box::new($crate::error::Error { code: $crate::error::Code::$code, message: format!($($message)*) }))
    };
}

/// Fails unless the condition holds.
macro_rules! require {
    ($condition:expr, $($failure:tt)*) => {
        if !$condition {
            $crate::error::fail!($($failure)*);
        }
    };
}

pub(crate) use {fail, require};
