//! NVIDIA's run-time compiler. It needs no GPU.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{self, nvrtcProgram as Program, nvrtcResult as Status};

use super::libraries::{self, FOLDERS_VARIABLE, functions};
use crate::error::{Error, Result};

type Strings = *const *const c_char;

functions! {
    nvrtcVersion(*mut c_int, *mut c_int) -> Status;
    nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> Status;
    nvrtcCompileProgram(Program, c_int, Strings) -> Status;
    nvrtcGetProgramLogSize(Program, *mut usize) -> Status;
    nvrtcGetProgramLog(Program, *mut c_char) -> Status;
    nvrtcGetCUBINSize(Program, *mut usize) -> Status;
    nvrtcGetCUBIN(Program, *mut c_char) -> Status;
    nvrtcDestroyProgram(*mut Program) -> Status;
}

pub(crate) struct Nvrtc {
    functions: Functions,
    /// Only a name, if the loader found it.
    pub(crate) path: PathBuf,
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
    pub(crate) fn open() -> Result<&'static Self> {
        static OPENED: OnceLock<Result<Nvrtc, String>> = OnceLock::new();
        let fix = format!(
            "start with scripts/serve, or `pip install nvidia-cuda-nvrtc` and set {FOLDERS_VARIABLE} to its lib folder"
        );
        OPENED.get_or_init(Self::find).as_ref().map_err(|problem| Error::Setup(format!("{problem}; {fix}")))
    }

    fn find() -> Result<Self, String> {
        let (library, path) = libraries::open("nvrtc").ok_or("NVRTC (libnvrtc) was not found")?;
        libraries::open_beside(&path, "nvrtc-builtins");
        let functions = Functions::find(library).map_err(|error| format!("{} is too old: {error}", path.display()))?;
        let mut version = (0, 0);
        // SAFETY: the call writes only the two numbers.
        unsafe { (functions.nvrtcVersion)(&mut version.0, &mut version.1) };
        Ok(Self { functions, path, version })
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
        let nvrtc = &self.functions;
        // SAFETY: every string outlives the calls, and each buffer has the size that NVRTC has just reported.
        let (status, log, cubin) = unsafe {
            (nvrtc.nvrtcCreateProgram)(
                &mut program,
                source.as_ptr(),
                file.as_ptr(),
                headers.len() as i32,
                pointers(&headers).as_ptr(),
                pointers(&header_names).as_ptr(),
            );
            let status = (nvrtc.nvrtcCompileProgram)(program, options.len() as i32, pointers(&options).as_ptr());
            (nvrtc.nvrtcGetProgramLogSize)(program, &mut size);
            let mut log = vec![0u8; size.max(1)];
            (nvrtc.nvrtcGetProgramLog)(program, log.as_mut_ptr().cast());
            let mut cubin = Vec::new();
            if status == Status::NVRTC_SUCCESS {
                (nvrtc.nvrtcGetCUBINSize)(program, &mut size);
                cubin.resize(size, 0u8);
                (nvrtc.nvrtcGetCUBIN)(program, cubin.as_mut_ptr().cast());
            }
            (nvrtc.nvrtcDestroyProgram)(&mut program);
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
