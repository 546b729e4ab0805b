//! How much memory there is, and large arrays that take it only once they are written.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::path::Path;

use bytemuck::Pod;
use candle_core::{Error, Result};
use memmap2::MmapMut;

/// Zeros, aligned for any vector load.
pub(crate) struct Mapped<T>(MmapMut, PhantomData<T>);

impl<T: Pod> Mapped<T> {
    pub(crate) fn zeroed(length: usize) -> Result<Self> {
        let bytes = length * size_of::<T>();
        let map =
            MmapMut::map_anon(bytes).map_err(|error| Error::Msg(format!("cannot reserve {bytes} bytes: {error}")))?;
        Ok(Self(map, PhantomData))
    }

    /// Huge pages speed up an array that is streamed whole. This is only advice, which Linux may decline.
    pub(crate) fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        let _ = self.0.advise(memmap2::Advice::HugePage);
    }
}

impl<T: Pod> Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }
}

impl<T: Pod> DerefMut for Mapped<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// glibc gives back what is free at the end of a thread's heap, so each layer of a prefill would fault its buffers in
/// afresh. This leaves the thread room for them below a block that is never touched or freed.
pub(crate) fn keep_freed_buffers() {
    let block = |bytes| std::hint::black_box(Vec::<u8>::with_capacity(bytes));
    // Once one so large has been freed, the next comes from the heap: see "dynamic mmap threshold" in mallopt(3).
    drop(block(31 << 20));
    let room = [block(30 << 20), block(24 << 20)];
    std::mem::forget(block(4 << 20));
    drop(room);
}

/// The bytes that this process may still take, within every control group above it; none where Linux's `/proc` and
/// `/sys` are not under `root`.
pub(crate) fn available(root: &Path) -> Option<usize> {
    let machine = number_after(&root.join("proc/meminfo"), "MemAvailable:")? * 1024;
    let groups = std::fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut available = machine;
    for line in groups.lines() {
        let (mount, group, limit, in_use) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", group, "memory.max", "anon "),
            [_, "memory", group] => ("sys/fs/cgroup/memory", group, "memory.limit_in_bytes", "total_rss "),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join(mount).join(group);
            // Cached files count against the limit too, but give way.
            let in_use = number_after(&folder.join("memory.stat"), in_use).unwrap_or(0);
            let limit = number_after(&folder.join(limit), "").unwrap_or(usize::MAX);
            available = available.min(limit.saturating_sub(in_use));
        }
    }
    Some(available)
}

fn number_after(file: &Path, label: &str) -> Option<usize> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_machine_and_the_control_groups_counts() {
        let root = tempfile::tempdir().unwrap();
        let available_with = |files: &[(&str, &str)]| {
            for (path, text) in files {
                let path = root.path().join(path);
                std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
            }
            available(root.path())
        };
        assert_eq!(available_with(&[]), None);
        assert_eq!(available_with(&[("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   10 kB\n")]), Some(10240));
        let version_2 = [
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon_thp 7\nanon 1000\nfile 3000\n"),
        ];
        assert_eq!(available_with(&version_2), Some(4000));
        let version_1 =
            [("proc/self/cgroup", "4:memory:/host/view\n"), ("sys/fs/cgroup/memory/memory.limit_in_bytes", "700")];
        assert_eq!(available_with(&version_1), Some(700));
    }
}
