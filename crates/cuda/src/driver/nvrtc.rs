//! NVIDIA's run-time compiler. It needs no GPU.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};

use cudarc::nvrtc::sys;

use super::libraries;
use crate::error::Result;

/// Proof that the library is present.
pub(crate) struct Nvrtc {
    /// (major, minor).
    pub(crate) version: (i32, i32),
}

/// All the text that a kernel is compiled from.
#[derive(Debug)]
pub(crate) struct TranslationUnit {
    pub(crate) file: &'static str,
    pub(crate) source: String,
    pub(crate) headers: BTreeMap<&'static str, &'static str>,
}

pub(crate) struct Compiled {
    pub(crate) cubin: Vec<u8>,
    /// Warnings, and the assembler's report of registers and spills.
    pub(crate) log: String,
}

impl Compiled {
    /// The number before `label` in the assembler's report.
    pub(crate) fn reported(&self, label: &str) -> Option<usize> {
        self.log.split_once(label)?.0.split_whitespace().last()?.parse().ok()
    }
}

impl Nvrtc {
    pub(crate) fn open() -> Result<Self> {
        libraries::require_nvrtc()?;
        let mut version = (0, 0);
        // SAFETY: the library is present, and writes only the two numbers.
        unsafe { sys::nvrtcVersion(&mut version.0, &mut version.1) };
        Ok(Self { version })
    }

    /// The error is the compiler's log.
    pub(crate) fn compile(&self, unit: &TranslationUnit, options: &[&str]) -> Result<Compiled, String> {
        let source = c_string(&unit.source);
        let file = c_string(unit.file);
        let header_names = Vec::from_iter(unit.headers.keys().copied().map(c_string));
        let headers = Vec::from_iter(unit.headers.values().copied().map(c_string));
        let options = Vec::from_iter(options.iter().copied().map(c_string));
        let mut program = std::ptr::null_mut();
        let mut size = 0;
        // SAFETY: every string outlives the calls, and each buffer has the size that NVRTC has just reported.
        let (status, log, cubin) = unsafe {
            sys::nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                file.as_ptr(),
                headers.len() as i32,
                pointers(&headers).as_ptr(),
                pointers(&header_names).as_ptr(),
            );
            let status = sys::nvrtcCompileProgram(program, options.len() as i32, pointers(&options).as_ptr());
            sys::nvrtcGetProgramLogSize(program, &mut size);
            let mut log = vec![0u8; size.max(1)];
            sys::nvrtcGetProgramLog(program, log.as_mut_ptr().cast());
            let mut cubin = Vec::new();
            if status == sys::nvrtcResult::NVRTC_SUCCESS {
                sys::nvrtcGetCUBINSize(program, &mut size);
                cubin.resize(size, 0u8);
                sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast());
            }
            sys::nvrtcDestroyProgram(&mut program);
            (status, String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned(), cubin)
        };
        if cubin.is_empty() { Err(format!("{status:?}\n{log}")) } else { Ok(Compiled { cubin, log }) }
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("kernel sources hold no NUL")
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).collect()
}
