//! Finds NIXL's library, and declares the part of its C API (`wrapper.h`) that octavo calls.

use std::error::Error;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::PathBuf;

use libloading::Library;

use crate::{Result, TransferError};

const LIBRARY: &str = "libnixl_capi.so";
/// Folders to search ahead of the loader's path, separated as in `PATH`.
const FOLDERS_VARIABLE: &str = "OCTAVO_NIXL_LIBS";
/// Where the library lies in such a folder: directly, or as pip has put it.
const SUBFOLDERS: [&str; 3] = ["", ".nixl_cu13.mesonpy.libs", ".nixl_cu12.mesonpy.libs"];

/// Any of NIXL's opaque objects.
pub(super) type Object = *mut c_void;

/// Below zero is an error.
pub(super) type Status = c_int;
pub(super) const IN_PROGRESS: Status = 1;
pub(super) const DRAM: c_int = 0;
pub(super) const READ: c_int = 0;

#[derive(Default)]
#[repr(C)]
pub(super) struct AgentConfig {
    pub(super) enable_prog_thread: bool,
    pub(super) enable_listen_thread: bool,
    pub(super) listen_port: c_int,
    pub(super) thread_sync: c_int,
    pub(super) num_workers: c_uint,
    pub(super) pthr_delay_us: u64,
    pub(super) lthr_delay_us: u64,
    pub(super) capture_telemetry: bool,
}

macro_rules! api {
    ($($name:ident($($Argument:ty),*);)*) => {
        pub(super) struct Api {
            $(pub(super) $name: unsafe extern "C" fn($($Argument),*) -> Status,)*
        }

        impl Api {
            fn find(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of the header, and the library stays open for good.
                unsafe { Ok(Self { $($name: *library.get(concat!("nixl_capi_", stringify!($name)))?,)* }) }
            }
        }
    };
}

api! {
    create_configured_agent(*const c_char, *const AgentConfig, *mut Object);
    get_plugin_params(Object, *const c_char, *mut Object, *mut Object);
    destroy_mem_list(Object);
    destroy_params(Object);
    create_backend(Object, *const c_char, Object, *mut Object);
    create_reg_dlist(c_int, *mut Object);
    reg_dlist_add_desc(Object, usize, usize, u64, *const c_void, usize);
    destroy_reg_dlist(Object);
    register_mem(Object, Object, Object);
    get_local_md(Object, *mut *mut c_void, *mut usize);
    load_remote_md(Object, *const c_void, usize, *mut *mut c_char);
    invalidate_remote_md(Object, *const c_char);
    create_xfer_dlist(c_int, *mut Object);
    xfer_dlist_add_desc(Object, usize, usize, u64);
    destroy_xfer_dlist(Object);
    create_xfer_req(Object, c_int, Object, Object, *const c_char, *mut Object, Object);
    post_xfer_req(Object, Object, Object);
    get_xfer_status(Object, Object);
    release_xfer_req(Object, Object);
    destroy_xfer_req(Object);
}

impl Api {
    /// From the user's folders, then the Python environment that holds this program, then the loader's path.
    pub(super) fn load() -> Result<&'static Self> {
        let named = std::env::var_os(FOLDERS_VARIABLE).filter(|folders| !folders.is_empty());
        let folders = named.iter().flat_map(std::env::split_paths).chain(site_packages());
        let mut paths = folders.flat_map(|folder| SUBFOLDERS.map(|subfolder| folder.join(subfolder).join(LIBRARY)));
        let found = paths.find(|path| path.exists());
        let path = found.clone().unwrap_or_else(|| LIBRARY.into());
        // SAFETY: this is NIXL, in a folder that the user named or installed.
        let api = unsafe { Library::new(&path) }.and_then(|library| Self::find(Box::leak(Box::new(library))));
        let api = api.map_err(|error| {
            let cause = error.source().map_or(error.to_string(), ToString::to_string);
            let problem = if found.is_some() { "cannot be loaded" } else { "was not found" };
            TransferError(format!(
                "--kv-transfer-config needs NIXL, which {problem} ({cause}); run \
                 `pip install --no-deps --target FOLDER nixl-cu13==1.5.2`, and set {FOLDERS_VARIABLE}=FOLDER"
            ))
        })?;
        tracing::info!("using NIXL from {}", path.display());
        Ok(Box::leak(Box::new(api)))
    }
}

fn site_packages() -> impl Iterator<Item = PathBuf> {
    let lib = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.parent()?.join("lib")));
    let pythons = lib.and_then(|lib| std::fs::read_dir(lib).ok()).into_iter().flatten().flatten();
    pythons.map(|python| python.path().join("site-packages"))
}
