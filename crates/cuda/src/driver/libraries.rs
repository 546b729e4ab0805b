//! Finds NVIDIA's libraries. cudarc panics on a missing one, so each is probed here first.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cudarc::{cublaslt, driver, nvrtc};

use crate::error::{Error, Result};

/// Folders to search ahead of the loader's path, separated as in `PATH`.
const FOLDERS_VARIABLE: &str = "OCTAVO_CUDA_LIBS";
const TOOLKIT_FOLDER: &str = "/usr/local/cuda/lib64";
/// The first version with f32 block scales.
const OLDEST_CUBLASLT: usize = 120_900;

pub(super) fn has_driver() -> bool {
    // SAFETY: this only opens libcuda, whose initialisers have no preconditions.
    unsafe { driver::sys::is_culib_present() }
}

pub(super) fn require_nvrtc() -> Result<()> {
    static FOUND: OnceLock<bool> = OnceLock::new();
    // SAFETY: this only opens libnvrtc, whose initialisers have no preconditions.
    let present = || unsafe { nvrtc::sys::is_culib_present() };
    let found = *FOUND.get_or_init(|| {
        folders().any(|folder| open_nvrtc_in(&folder));
        present() || (open_nvrtc_in(Path::new(TOOLKIT_FOLDER)) && present())
    });
    found.then_some(()).ok_or_else(|| {
        Error::Setup(format!(
            "NVRTC (libnvrtc) was not found; start with scripts/serve, or `pip install nvidia-cuda-nvrtc` and set \
             {FOLDERS_VARIABLE} to its lib folder"
        ))
    })
}

/// cuBLASLt's version, such as 130100 for 13.1.0; none if this machine has no cuBLASLt that is new enough.
pub fn cublaslt_version() -> Option<usize> {
    static VERSION: OnceLock<Option<usize>> = OnceLock::new();
    let open_in = |folder: &Path| open_first(folder, "libcublasLt.so.");
    // SAFETY: this only opens libcublasLt, whose initialisers have no preconditions.
    let present = || unsafe { cublaslt::sys::is_culib_present() };
    *VERSION.get_or_init(|| {
        folders().any(|folder| open_in(&folder));
        let found = present() || (open_in(Path::new(TOOLKIT_FOLDER)) && present());
        // SAFETY: the library is present, and every release has this function.
        found.then(|| unsafe { cublaslt::sys::cublasLtGetVersion() }).filter(|&version| version >= OLDEST_CUBLASLT)
    })
}

pub(super) fn open_nccl() -> Result<libloading::Library, String> {
    const NAME: &str = "libnccl.so.2";
    let mut paths = folders().map(|folder| folder.join(NAME)).chain([NAME.into()]);
    // SAFETY: this is NVIDIA's library, in a folder that the user named or installed.
    paths.find_map(|path| unsafe { libloading::Library::new(&path) }.ok()).ok_or_else(|| {
        format!("{NAME} was not found; `pip install nvidia-nccl-cu13` and add its lib folder to {FOLDERS_VARIABLE}")
    })
}

fn folders() -> impl Iterator<Item = PathBuf> {
    let named = std::env::var_os(FOLDERS_VARIABLE).unwrap_or_default();
    Vec::from_iter(std::env::split_paths(&named)).into_iter().chain(wheel_folders())
}

/// Where pip puts NVIDIA's libraries, if it put this program in the same environment.
fn wheel_folders() -> impl Iterator<Item = PathBuf> {
    let lib = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.parent()?.join("lib")));
    let pythons = lib.and_then(|lib| std::fs::read_dir(lib).ok()).into_iter().flatten().flatten();
    let wheels = ["cu13", "cuda_nvrtc", "cublas", "nccl"];
    pythons.flat_map(move |python| wheels.map(|wheel| python.path().join(format!("site-packages/nvidia/{wheel}/lib"))))
}

/// Opens NVRTC ahead of cudarc, which asks by name alone and so gets the library that is already open.
fn open_nvrtc_in(folder: &Path) -> bool {
    open_first(folder, "libnvrtc-builtins.so.");
    open_first(folder, "libnvrtc.so.")
}

fn open_first(folder: &Path, prefix: &str) -> bool {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> =
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|e| e.path()).collect();
    paths.sort();
    // SAFETY: these are NVIDIA's libraries, in a folder that the user named or installed. They stay open for good.
    paths.iter().any(|path| unsafe { libloading::Library::new(path) }.map(std::mem::forget).is_ok())
}
