//! A stand-in for NCCL. Its members meet in a folder, so they may be threads or processes; all wait for each other as
//! they join and in each collective, as real ones do.

use std::ffi::{CStr, c_char};
use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::error::{Result, require};
use crate::heap::Heap;
use crate::queue::{Stream, Work};

const PATIENCE: Duration = Duration::from_secs(60);
const FLOAT32: i32 = 7;
const BFLOAT16: i32 = 9;
const SUM: i32 = 0;

const REMOTE_ERROR: i32 = 6;

/// A call was queued once the network had failed, and will never end.
pub(super) static IS_STUCK: AtomicBool = AtomicBool::new(false);

/// The path of a folder, terminated.
#[repr(C)]
pub(crate) struct UniqueId([u8; 128]);

pub(crate) struct Communicator {
    /// Two for each rank, which take turns: the number of a call, then the rank's part in it.
    files: Vec<[File; 2]>,
    rank: usize,
    calls: AtomicU64,
}

impl Communicator {
    fn gather(&self, own: &[u8]) -> Result<Vec<u8>> {
        let call = self.calls.fetch_add(1, Relaxed) + 1;
        let started = Instant::now();
        let file = |rank: usize| &self.files[rank][call as usize % 2];
        let stamp = call.to_le_bytes();
        let mut all = Vec::new();
        let written = file(self.rank).write_all_at(own, 8).and_then(|()| file(self.rank).write_all_at(&stamp, 0));
        require!(written.is_ok(), NOT_SUPPORTED, "NCCL's folder cannot be written");
        for rank in 0..self.files.len() {
            let mut seen = [0; 8];
            let mut part = vec![0; own.len()];
            while file(rank).read_exact_at(&mut seen, 0).is_err() || seen != stamp {
                require!(started.elapsed() < PATIENCE, LAUNCH_TIMEOUT, "rank {rank} never made NCCL's call {call}");
                Stream::start_idle_streams();
                std::thread::sleep(Duration::from_micros(200));
            }
            require!(file(rank).read_exact_at(&mut part, 8).is_ok(), INVALID_VALUE, "rank {rank} sent fewer bytes");
            all.extend(part);
        }
        Ok(all)
    }

    /// Queues `to = combine(every rank's bytes at from)`.
    fn queue(
        &'static self,
        [(from, from_size), (to, to_size)]: [(u64, usize); 2],
        stream: &Stream,
        combine: impl Fn(Vec<u8>) -> Vec<u8> + Send + Sync + 'static,
    ) -> Result {
        Heap::check(from, from_size).and(Heap::check(to, to_size))?;
        if std::env::var_os("GPUSIM_NCCL_FAILS").is_some_and(|file| PathBuf::from(file).exists()) {
            IS_STUCK.store(true, Relaxed);
        }
        let call = move || {
            // SAFETY: both ranges were checked, and freeing them waits for the stream.
            unsafe {
                let result = combine(self.gather(std::slice::from_raw_parts(from as *const u8, from_size))?);
                std::slice::from_raw_parts_mut(to as *mut u8, to_size).copy_from_slice(&result);
            }
            Ok(())
        };
        // SAFETY: as above.
        unsafe { stream.submit(Work::Call(Arc::new(call))) };
        Ok(())
    }
}

/// The sum of `count` values from each rank, rounded once.
fn sum_bf16(all: &[u8], count: usize) -> Vec<u8> {
    let value = |bytes: &[u8; 2]| f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
    let sum = |index: usize| all.as_chunks().0.iter().skip(index).step_by(count).map(value).sum::<f32>().to_bits();
    let rounded = |bits: u32| (bits.saturating_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16;
    (0..count).flat_map(|index| rounded(sum(index)).to_le_bytes()).collect()
}

driver_calls! {
    fn ncclGetVersion(version: &mut i32) {
        *version = 0;
    }

    fn ncclGetUniqueId(id: &mut UniqueId) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let folder = std::env::temp_dir().join(format!("gpusim-nccl-{now}"));
        let path = folder.as_os_str().as_encoded_bytes();
        require!(path.len() < id.0.len(), NOT_SUPPORTED, "TMPDIR is too long");
        id.0.fill(0);
        id.0[..path.len()].copy_from_slice(path);
    }

    fn ncclCommInitRank(communicator: &mut &'static Communicator, ranks: i32, id: UniqueId, rank: i32) {
        super::device::require_context()?;
        let folder = PathBuf::from(&*CStr::from_bytes_until_nul(&id.0).unwrap_or_default().to_string_lossy());
        let _ = std::fs::create_dir(&folder);
        let open = |name| OpenOptions::new().read(true).write(true).create(true).truncate(false).open(folder.join(name));
        let pair = |rank| Some([open(format!("{rank}-even")).ok()?, open(format!("{rank}-odd")).ok()?]);
        let files: Vec<_> = (0..ranks).map_while(pair).collect();
        require!(files.len() == ranks as usize, NOT_SUPPORTED, "{} cannot be written", folder.display());
        *communicator = Box::leak(Box::new(Communicator { files, rank: rank as usize, calls: AtomicU64::new(0) }));
        communicator.gather(&[])?;
        let _ = std::fs::remove_dir_all(folder);
    }

    fn ncclCommGetAsyncError(_communicator: &'static Communicator, status: &mut i32) {
        *status = if IS_STUCK.load(Relaxed) { REMOTE_ERROR } else { 0 };
    }

    fn ncclAllReduce(
        from: u64, to: u64, count: usize, kind: i32, op: i32, communicator: &'static Communicator, stream: &Arc<Stream>,
    ) {
        require!((kind, op) == (BFLOAT16, SUM), NOT_SUPPORTED, "only sums of bf16 are simulated");
        communicator.queue([(from, 2 * count), (to, 2 * count)], stream, move |all| sum_bf16(&all, count))?;
    }

    fn ncclReduceScatter(
        from: u64, to: u64, count: usize, kind: i32, op: i32, communicator: &'static Communicator, stream: &Arc<Stream>,
    ) {
        require!((kind, op) == (BFLOAT16, SUM), NOT_SUPPORTED, "only sums of bf16 are simulated");
        let (all, first) = (count * communicator.files.len(), count * communicator.rank);
        let own_sums = move |parts: Vec<u8>| sum_bf16(&parts, all)[2 * first..][..2 * count].into();
        communicator.queue([(from, 2 * all), (to, 2 * count)], stream, own_sums)?;
    }

    fn ncclAllGather(from: u64, to: u64, count: usize, kind: i32, communicator: &'static Communicator, stream: &Arc<Stream>) {
        require!(kind == FLOAT32, NOT_SUPPORTED, "only f32 is simulated");
        communicator.queue([(from, 4 * count), (to, 4 * count * communicator.files.len())], stream, |all| all)?;
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_status: i32) -> *const c_char {
    c"the simulator has refused".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_communicator: usize) -> *const c_char {
    if IS_STUCK.load(Relaxed) { c"the network has failed" } else { c"see its message above" }.as_ptr()
}
