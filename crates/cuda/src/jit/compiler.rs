//! Compiles the embedded kernels with NVRTC, through a cache on disk. It needs no GPU.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::io::Write;
use std::path::{Path, PathBuf};

use cudarc::nvrtc::sys;
use include_dir::{Dir, include_dir};
use sha2::{Digest, Sha256};

use crate::driver::Kernel;
use crate::driver::libraries;
use crate::error::{Error, Result};

static SOURCES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../kernels");

const DIGEST_BYTES: usize = 32;

pub(crate) struct Compiler {
    /// NVRTC's, as (major, minor).
    pub(crate) version: (i32, i32),
    pub(crate) cache: Option<PathBuf>,
    capability: u32,
    options: Vec<String>,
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

impl Compiler {
    pub(crate) fn new(capability: u32) -> Result<Self> {
        libraries::require_nvrtc()?;
        let mut version = (0, 0);
        // SAFETY: the library is present, and writes only the two numbers.
        unsafe { sys::nvrtcVersion(&mut version.0, &mut version.1) };
        let architecture = format!("--gpu-architecture={}", Self::target(capability, version));
        let options = [&architecture, "--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v"];
        Ok(Self { version, cache: cache_folder(), capability, options: options.map(String::from).to_vec() })
    }

    /// WGMMA exists only under an `a` target, and tcgen05 under that or a family's `f`, which came with NVRTC 12.9.
    pub(crate) fn target(capability: u32, version: (i32, i32)) -> String {
        match capability {
            100 | 103 if version >= (12, 9) => "sm_100f".into(),
            90 | 100 | 103 => format!("sm_{capability}a"),
            _ => format!("sm_{capability}"),
        }
    }

    #[cfg(test)]
    pub(crate) fn kernel_files() -> impl Iterator<Item = &'static str> {
        let folders = std::iter::successors(Some(vec![&SOURCES]), |level| {
            Some(level.iter().flat_map(|folder| folder.dirs()).collect::<Vec<_>>()).filter(|next| !next.is_empty())
        });
        let paths = folders.flatten().flat_map(Dir::files).filter_map(|file| file.path().to_str());
        paths.filter(|path| path.ends_with(".cu"))
    }

    pub(crate) fn cached(&self, kernel: &Kernel) -> Option<Vec<u8>> {
        read_entry(&self.entry_path(self.cache.as_ref()?, kernel).ok()?)
    }

    fn entry_path(&self, folder: &Path, kernel: &Kernel) -> Result<PathBuf> {
        let key = Sha256::digest(format!("{:?}", (self.version, &self.options, Unit::of(kernel)?)));
        Ok(folder.join(format!("{}-{key:.32x}.cubin", kernel.entry())))
    }

    /// The cached cubin if it is whole, or else a new one.
    pub(crate) fn cubin(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        let Some(folder) = &self.cache else { return Ok(self.compile(kernel)?.cubin) };
        let path = self.entry_path(folder, kernel)?;
        if let Some(cubin) = read_entry(&path) {
            return Ok(cubin);
        }
        let Compiled { cubin, log } = self.compile(kernel)?;
        tracing::trace!("compiled {kernel}: {log}");
        if let Err(error) = write_entry(folder, &path, &cubin) {
            static WARNED: std::sync::Once = std::sync::Once::new();
            let fix = "set OCTAVO_CACHE_DIR to a writable folder";
            WARNED.call_once(|| tracing::warn!("kernels cannot be cached in {}: {error}; {fix}", folder.display()));
        }
        Ok(cubin)
    }

    /// The assembler may spill so that an SM holds one more block. A second try forbids that trade.
    pub(crate) fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        // The experts' first products were tuned with it, and spill only outside their main loops.
        let is_gated = kernel.file.starts_with("gemm/latency/")
            && kernel.entry() != "dense"
            && kernel.constants.contains(&("GATED", 1));
        let may_trade = self.capability == 90 && is_gated;
        match self.compile_with(kernel, None)? {
            compiled if may_trade || compiled.reported(" bytes spill stores").unwrap_or(0) == 0 => Ok(compiled),
            _ => self.compile_with(kernel, Some("--ptxas-options=--minnctapersm=1")),
        }
    }

    fn compile_with(&self, kernel: &Kernel, option: Option<&str>) -> Result<Compiled> {
        let unit = Unit::of(kernel)?;
        let (source, file) = (c_string(&unit.source), c_string(kernel.file));
        let names: Vec<_> = unit.headers.keys().map(|name| c_string(name)).collect();
        let headers: Vec<_> = unit.headers.values().map(|text| c_string(text)).collect();
        let options: Vec<_> = self.options.iter().map(String::as_str).chain(option).map(c_string).collect();
        let (mut program, mut size) = (std::ptr::null_mut(), 0);
        // SAFETY: every string outlives the calls, and each buffer has the size that NVRTC has just reported.
        let (status, log, cubin) = unsafe {
            let (count, texts, names) = (headers.len() as i32, pointers(&headers), pointers(&names));
            sys::nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                file.as_ptr(),
                count,
                texts.as_ptr(),
                names.as_ptr(),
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
        if cubin.is_empty() {
            return Err(Error::Compile { kernel: kernel.to_string(), log: format!("{status:?}\n{log}") });
        }
        Ok(Compiled { cubin, log })
    }
}

/// All the text that a kernel is compiled from.
#[derive(Debug)]
struct Unit {
    source: String,
    headers: BTreeMap<&'static str, &'static str>,
}

impl Unit {
    fn of(kernel: &Kernel) -> Result<Self> {
        let mut headers = BTreeMap::new();
        let mut pending = vec![kernel.file];
        while let Some(file) = pending.pop() {
            let text = SOURCES.get_file(file).and_then(|file| file.contents_utf8()).ok_or_else(|| Error::Compile {
                kernel: kernel.to_string(),
                log: format!("there is no file kernels/{file}"),
            })?;
            #[cfg(debug_assertions)]
            let text = crate::jit::planted_faults::apply(kernel, text);
            if headers.insert(file, text).is_none() {
                pending.extend(text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next()));
            }
        }
        let body = headers.remove(kernel.file).unwrap_or_default();
        let constants: String =
            kernel.constants.iter().map(|(name, value)| format!("constexpr int {name} = {value};\n")).collect();
        Ok(Self { source: format!("{constants}#line 1\n{body}"), headers })
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("kernel sources hold no NUL")
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).collect()
}

fn cache_folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let root = variable("OCTAVO_CACHE_DIR")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("octavo")))
        .or_else(|| Some(variable("HOME")?.join(".cache/octavo")))?;
    Some(root.join("kernels"))
}

/// An entry is a cubin and then its digest, so that a damaged one is never loaded.
fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let mut cubin = std::fs::read(path).ok()?;
    let digest = cubin.split_off(cubin.len().checked_sub(DIGEST_BYTES)?);
    (Sha256::digest(&cubin)[..] == digest).then_some(cubin)
}

/// The entry appears by a rename, so servers that start together cannot tear it.
fn write_entry(folder: &Path, path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(cubin)?;
    file.write_all(&Sha256::digest(cubin))?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
impl Compiler {
    /// A digest of all that the kernel's cubin follows from.
    pub(crate) fn key(&self, kernel: &Kernel) -> String {
        self.entry_path(Path::new(""), kernel).unwrap().display().to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_entry_is_never_loaded() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("entry");
        write_entry(folder.path(), &path, &[7; 100]).unwrap();
        assert_eq!(read_entry(&path), Some(vec![7; 100]));
        let whole = std::fs::read(&path).unwrap();
        for kept in [0, 20, 100, whole.len() - 1] {
            std::fs::write(&path, &whole[..kept]).unwrap();
            assert_eq!(read_entry(&path), None);
        }
    }
}
