//! Finds NVIDIA's libraries. cudarc panics on a missing one, so each is probed here first.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cudarc::{driver, nvrtc};

use crate::error::{Error, Result};

/// Folders to search ahead of the loader's path, separated as in `PATH`.
const FOLDERS_VARIABLE: &str = "OCTAVO_CUDA_LIBS";

pub(super) fn has_driver() -> bool {
    // SAFETY: this only opens libcuda, whose initialisers have no preconditions.
    unsafe { driver::sys::is_culib_present() }
}

pub(super) fn require_nvrtc() -> Result<()> {
    static FOUND: OnceLock<bool> = OnceLock::new();
    // SAFETY: this only opens libnvrtc, whose initialisers have no preconditions.
    let present = || unsafe { nvrtc::sys::is_culib_present() };
    let found = *FOUND.get_or_init(|| {
        let named = std::env::var_os(FOLDERS_VARIABLE).unwrap_or_default();
        std::env::split_paths(&named).chain(wheel_folders()).any(|folder| open_nvrtc_in(&folder));
        present() || (open_nvrtc_in(Path::new("/usr/local/cuda/lib64")) && present())
    });
    found.then_some(()).ok_or_else(|| {
        Error::Setup(format!(
            "NVRTC (libnvrtc) was not found; start with scripts/serve, or `pip install nvidia-cuda-nvrtc` and set \
             {FOLDERS_VARIABLE} to its lib folder"
        ))
    })
}

pub(super) fn open_nccl() -> Result<libloading::Library, String> {
    const NAME: &str = "libnccl.so.2";
    let named = std::env::var_os(FOLDERS_VARIABLE).unwrap_or_default();
    let folders = std::env::split_paths(&named).chain(wheel_folders());
    let mut paths = folders.map(|folder| folder.join(NAME)).chain([NAME.into()]);
    // SAFETY: this is NVIDIA's library, in a folder that the user named or installed.
    paths.find_map(|path| unsafe { libloading::Library::new(&path) }.ok()).ok_or_else(|| {
        format!("{NAME} was not found; `pip install nvidia-nccl-cu13` and add its lib folder to {FOLDERS_VARIABLE}")
    })
}

/// Where pip puts NVIDIA's libraries, if it put this program in the same environment.
fn wheel_folders() -> impl Iterator<Item = PathBuf> {
    let lib = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.parent()?.join("lib")));
    let pythons = lib.and_then(|lib| std::fs::read_dir(lib).ok()).into_iter().flatten().flatten();
    let wheels = ["cu13", "cuda_nvrtc", "nccl"];
    pythons.flat_map(move |python| wheels.map(|wheel| python.path().join(format!("site-packages/nvidia/{wheel}/lib"))))
}

/// cudarc opens libraries by name alone, and the loader answers with one that is already open.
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
