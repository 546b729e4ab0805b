//! Finds NVIDIA's libraries. cudarc would ask the loader by name, and so prefer any toolkit on the system to the
//! library that the user has chosen. It is therefore left only the driver, and types.

use std::path::{Path, PathBuf};

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

/// Folders to search ahead of the loader's path, separated as in `PATH`.
pub(super) const FOLDERS_VARIABLE: &str = "OCTAVO_CUDA_LIBS";
const TOOLKIT_FOLDER: &str = "/usr/local/cuda/lib64";

/// Declares a struct of some of a library's functions. The compiler holds each signature to that of cudarc's `sys`.
macro_rules! functions {
    ($($symbol:ident($($Argument:ty),*) -> $Output:ty;)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($symbol: unsafe extern "C" fn($($Argument),*) -> $Output,)*
        }

        impl Functions {
            fn find(library: &'static libloading::Library) -> std::result::Result<Self, libloading::Error> {
                $(let _: unsafe fn($($Argument),*) -> $Output = sys::$symbol;)*
                // SAFETY: the signatures have just been checked, and the library stays open for good.
                unsafe { Ok(Self { $($symbol: *library.get(stringify!($symbol))?,)* }) }
            }
        }
    };
}
pub(super) use functions;

/// cudarc panics on a missing driver, so this comes before any call to it.
pub(super) fn has_driver() -> bool {
    // SAFETY: this only opens libcuda, whose initialisers have no preconditions.
    unsafe { sys::is_culib_present() }
}

/// The newest CUDA that the driver supports, as (major, minor); none with no driver.
pub(crate) fn driver_version() -> Option<(i32, i32)> {
    let mut version = 0;
    // SAFETY: the library is present, and the call, which needs no `cuInit`, writes only its argument.
    let is_known = has_driver() && unsafe { sys::cuDriverGetVersion(&mut version) } == CUresult::CUDA_SUCCESS;
    is_known.then_some((version / 1000, version % 1000 / 10))
}

/// Opens `lib{name}` for good: from the user's folders, then pip's, the loader's path, and the usual toolkit.
pub(super) fn open(name: &str) -> Option<(&'static Library, PathBuf)> {
    let named = std::env::var_os(FOLDERS_VARIABLE).unwrap_or_default();
    let chosen = std::env::split_paths(&named).chain(wheel_folders()).flat_map(|folder| versions_in(&folder, name));
    let by_name = ["", ".13", ".12", ".2"].map(|version| PathBuf::from(format!("lib{name}.so{version}")));
    chosen.chain(by_name).chain(versions_in(Path::new(TOOLKIT_FOLDER), name)).find_map(open_file)
}

/// Opens another library from the folder of the one at `path`, which would otherwise look for it in vain.
pub(super) fn open_beside(path: &Path, name: &str) {
    path.parent().into_iter().flat_map(|folder| versions_in(folder, name)).find_map(open_file);
}

fn open_file(path: PathBuf) -> Option<(&'static Library, PathBuf)> {
    // SAFETY: these are NVIDIA's libraries, in a folder that the user named or installed.
    let library = unsafe { Library::new(&path) }.ok()?;
    Some((Box::leak(Box::new(library)), path))
}

fn versions_in(folder: &Path, name: &str) -> Vec<PathBuf> {
    let prefix = format!("lib{name}.so.");
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let versions = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    let mut paths = Vec::from_iter(versions.map(|entry| entry.path()));
    paths.sort();
    paths
}

/// Where pip puts NVIDIA's libraries, if it put this program in the same environment.
fn wheel_folders() -> impl Iterator<Item = PathBuf> {
    let lib = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.parent()?.join("lib")));
    let pythons = lib.and_then(|lib| std::fs::read_dir(lib).ok()).into_iter().flatten().flatten();
    let wheels = ["cu13", "cuda_nvrtc", "cublas", "nccl"];
    pythons.flat_map(move |python| wheels.map(|wheel| python.path().join(format!("site-packages/nvidia/{wheel}/lib"))))
}
