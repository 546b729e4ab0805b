//! Forwards to the real NVRTC, but stops at PTX and hands that back as the "cubin".

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::LazyLock;

use libloading::Library;

type Program = *mut c_void;
type Strings = *const *const c_char;

static REAL: LazyLock<Library> = LazyLock::new(|| {
    std::mem::forget(open("libnvrtc-builtins.so."));
    open("libnvrtc.so.").unwrap_or_else(|| {
        eprintln!("gpusim: set OCTAVO_CUDA_LIBS to the folder that holds libnvrtc, or run scripts/test");
        std::process::exit(2)
    })
});

fn open(prefix: &str) -> Option<Library> {
    let folders = std::env::var_os("GPUSIM_NVRTC").or_else(|| std::env::var_os("OCTAVO_CUDA_LIBS"))?;
    let files = std::env::split_paths(&folders).flat_map(std::fs::read_dir).flatten().flatten();
    let path =
        files.filter(|file| file.file_name().to_string_lossy().starts_with(prefix)).map(|file| file.path()).min()?;
    // SAFETY: these are NVIDIA's libraries, whose initialisers have no preconditions.
    unsafe { Library::new(path) }.ok()
}

/// # Safety
/// `F` must be the type of the function of that name.
unsafe fn real<F: Copy>(name: &str) -> F {
    // SAFETY: the caller vouches for the type.
    *unsafe { REAL.get::<F>(name) }.expect("every NVRTC has this function")
}

macro_rules! forward {
    ($($name:ident => $real:ident($($argument:ident: $T:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name($($argument: $T),*) -> u32 {
            // SAFETY: the two functions have one signature and one contract.
            unsafe { real::<unsafe extern "C" fn($($T),*) -> u32>(stringify!($real))($($argument),*) }
        }
    )*};
}

forward! {
    nvrtcVersion => nvrtcVersion(major: *mut i32, minor: *mut i32);
    nvrtcCreateProgram => nvrtcCreateProgram(
        program: *mut Program, source: *const c_char, name: *const c_char, count: i32, headers: Strings, names: Strings
    );
    nvrtcDestroyProgram => nvrtcDestroyProgram(program: *mut Program);
    nvrtcGetProgramLogSize => nvrtcGetProgramLogSize(program: Program, size: *mut usize);
    nvrtcGetProgramLog => nvrtcGetProgramLog(program: Program, log: *mut c_char);
    nvrtcGetCUBINSize => nvrtcGetPTXSize(program: Program, size: *mut usize);
    nvrtcGetCUBIN => nvrtcGetPTX(program: Program, image: *mut c_char);
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn nvrtcCompileProgram(program: Program, count: i32, options: Strings) -> u32 {
    // SAFETY: the caller passes that many strings.
    let given = (0..count as usize).map(|index| unsafe { CStr::from_ptr(*options.add(index)) }.to_string_lossy());
    // Line numbers make faults easy to place. NVRTC's cache would call parts of the driver that are not simulated.
    let options =
        given.map(|option| option.replace("=sm_", "=compute_")).chain(["-lineinfo".into(), "--no-cache".into()]);
    let options: Vec<_> = options.filter_map(|option| CString::new(option).ok()).collect();
    let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    // SAFETY: the signature is this function's own, and the strings outlive the call.
    unsafe {
        let compile = real::<unsafe extern "C" fn(Program, i32, Strings) -> u32>("nvrtcCompileProgram");
        compile(program, pointers.len() as i32, pointers.as_ptr())
    }
}
