//! The card that the simulator poses as: a small H100, unless `GPUSIM_*` variables say otherwise.

use std::sync::LazyLock;

pub(crate) struct Card {
    pub count: usize,
    pub name: String,
    /// Major × 10 + minor.
    pub capability: usize,
    pub sms: usize,
    pub memory_bytes: usize,
    pub max_pinned_bytes: usize,
    pub max_pitch: usize,
    pub stream_launches: usize,
    pub shared_bytes_per_block: usize,
    /// Major × 1,000 + minor × 10.
    pub driver_version: usize,
    pub has_nvlink: bool,
    pub finds_races: bool,
    pub logs_launches: bool,
}

pub(crate) static CARD: LazyLock<Card> = LazyLock::new(|| Card {
    count: setting("GPUSIM_CARDS", 1),
    name: std::env::var("GPUSIM_NAME").unwrap_or_else(|_| "NVIDIA H100 (simulated)".into()),
    capability: setting("GPUSIM_CAPABILITY", 90),
    sms: setting("GPUSIM_SMS", 8),
    memory_bytes: setting("GPUSIM_MEMORY_MB", 2048) << 20,
    max_pinned_bytes: setting("GPUSIM_PINNED_MB", 4096) << 20,
    max_pitch: setting("GPUSIM_MAX_PITCH", i32::MAX as usize),
    stream_launches: setting("GPUSIM_STREAM_LAUNCHES", usize::MAX),
    shared_bytes_per_block: setting("GPUSIM_SHARED_BYTES", 232_448),
    driver_version: setting("GPUSIM_DRIVER", 13_000),
    has_nvlink: setting("GPUSIM_NVLINK", 1) != 0,
    finds_races: setting("GPUSIM_RACES", 1) != 0,
    logs_launches: setting("GPUSIM_LOG", 0) != 0,
});

fn setting(name: &str, default: usize) -> usize {
    let Ok(text) = std::env::var(name) else { return default };
    text.parse().unwrap_or_else(|_| {
        eprintln!("gpusim: {name} must be a whole number, not `{text}`");
        std::process::exit(2)
    })
}
