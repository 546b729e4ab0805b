//! Which drivers, compilers and cards work together.

use std::path::Path;

use crate::error::{Error, Result};

type Version = (i32, i32);

/// The first with the timer that the driver's bindings call.
const OLDEST_DRIVER_WITH_TIMERS: Version = (12, 8);
const OLDEST_NVRTC_FOR_BLACKWELL: Version = (12, 8);

/// Fails unless the NVRTC at `path` makes code for the card that the driver can load.
pub(crate) fn check_nvrtc(nvrtc: Version, path: &Path, driver: Version, capability: u32) -> Result<()> {
    let compiler = format!("{} is NVRTC {}.{}", path.display(), nvrtc.0, nvrtc.1);
    if nvrtc.0 > driver.0 {
        return Err(Error::Setup(format!(
            "{compiler}, but the driver supports only CUDA {}.{}; update the driver, or use CUDA 12's libraries: \
             scripts/serve, the wheel's `cuda12` extra, or an image built with --build-arg CUDA=12",
            driver.0, driver.1
        )));
    }
    if capability >= 100 && nvrtc < OLDEST_NVRTC_FOR_BLACKWELL {
        let fix = "start with scripts/serve, or point OCTAVO_CUDA_LIBS at a newer one";
        return Err(Error::Setup(format!("{compiler}, but sm_{capability} needs 12.8 or later; {fix}")));
    }
    Ok(())
}

pub(crate) fn check_timers(driver: Version) -> Result<()> {
    if driver >= OLDEST_DRIVER_WITH_TIMERS {
        return Ok(());
    }
    Err(Error::Setup(format!(
        "the driver supports CUDA {}.{}, but several ranks, and timing kernels, need 12.8; update it to 570 or later",
        driver.0, driver.1
    )))
}
