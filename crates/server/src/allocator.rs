//! Has glibc's malloc give back what requests have freed. Left alone, it keeps up to 64 MiB for each thread.

/// From now on, each heap gives back what is free at its end. Large blocks still come from the heaps, where those that
/// are freed among others are used again.
pub(crate) fn trim_heaps_promptly() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` has no preconditions.
    unsafe {
        // More than the host frees in a step on a GPU, which would otherwise fault it in again.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
    }
}

/// Also gives back what is free inside the heaps.
pub(crate) fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
