//! Devices and contexts. All cards share one heap.

use std::cell::Cell;

use crate::card::CARD;
use crate::error::{Result, fail, require};

thread_local! {
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn require_context() -> Result {
    require!(CONTEXT.get() != 0, INVALID_CONTEXT, "no context is current on this thread");
    Ok(())
}

driver_calls! {
    fn cuInit(_flags: u32) {
        #[cfg(target_arch = "x86_64")]
        require!(is_x86_feature_detected!("avx2"), NOT_SUPPORTED, "the simulator needs a CPU with AVX2");
        require!(CARD.count > 0, NO_DEVICE, "");
    }

    fn cuDriverGetVersion(version: &mut i32) {
        *version = CARD.driver_version as i32;
    }

    fn cuDeviceGetCount(count: &mut i32) {
        *count = CARD.count as i32;
    }

    fn cuDeviceGet(device: &mut i32, ordinal: i32) {
        require!((0..CARD.count as i32).contains(&ordinal), INVALID_DEVICE, "there is no card {ordinal}");
        *device = ordinal;
    }

    fn cuDeviceGetName(name: *mut u8, length: i32, _device: i32) {
        let kept = CARD.name.len().min(length as usize - 1);
        name.copy_from(CARD.name.as_ptr(), kept);
        name.add(kept).write(0);
    }

    fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: i32) {
        *uuid = *b"simulated card 0";
        uuid[15] += device as u8;
    }

    fn cuDeviceTotalMem_v2(bytes: &mut usize, _device: i32) {
        *bytes = CARD.memory_bytes;
    }

    fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, _device: i32) {
        const MAX_PITCH: u32 = 11;
        const MULTIPROCESSOR_COUNT: u32 = 16;
        const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
        const COMPUTE_CAPABILITY_MINOR: u32 = 76;
        const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: u32 = 97;
        *value = match attribute {
            MAX_PITCH => CARD.max_pitch,
            MULTIPROCESSOR_COUNT => CARD.sms,
            COMPUTE_CAPABILITY_MAJOR => CARD.capability / 10,
            COMPUTE_CAPABILITY_MINOR => CARD.capability % 10,
            MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => CARD.shared_bytes_per_block,
            _ => fail!(NOT_SUPPORTED, "device attribute {attribute} is not simulated"),
        } as i32;
    }

    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) {
        *context = device as usize + 1;
    }

    fn cuDeviceCanAccessPeer(can: &mut i32, device: i32, peer: i32) {
        *can = (device != peer && std::env::var_os("GPUSIM_PEER_ACCESS").is_none_or(|it| it != "0")).into();
    }

    fn cuDeviceGetP2PAttribute(value: &mut i32, attribute: u32, device: i32, peer: i32) {
        const NATIVE_ATOMIC_SUPPORTED: u32 = 3;
        require!(attribute == NATIVE_ATOMIC_SUPPORTED, NOT_SUPPORTED, "link attribute {attribute} is not simulated");
        require!(device != peer, INVALID_DEVICE, "a card is not its own peer");
        *value = CARD.has_nvlink.into();
    }

    fn cuCtxEnablePeerAccess(peer: usize, _flags: u32) {
        require_context()?;
        require!(peer != CONTEXT.get(), INVALID_DEVICE, "a card is not its own peer");
    }

    fn cuCtxSetCurrent(context: usize) {
        CONTEXT.set(context);
    }
}
