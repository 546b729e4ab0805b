//! Runs kernel checks without the server: `probe check|small|time [NAME...]`.

use octavo_cuda::{CheckOptions, check_kernels, time_kernels};

fn main() -> Result<(), octavo_cuda::Error> {
    let mut arguments = std::env::args().skip(1);
    let mode = arguments.next().unwrap_or_default();
    let skip = std::env::var("SKIP").ok().and_then(|skip| skip.parse().ok()).unwrap_or(0);
    let options = CheckOptions { only: arguments.collect(), small: mode == "small", skip, device: 0 };
    if mode == "time" {
        return time_kernels(&options, |timing| match timing.time {
            Ok(time) => {
                let (micros, flops) = (time.as_secs_f64() * 1e6, (timing.fp8_flops + timing.bf16_flops) as f64);
                let (bandwidth, rate) = (timing.bytes as f64 / micros / 1e3, flops / micros / 1e6);
                println!("{micros:9.1} us {bandwidth:5.0} GB/s {rate:5.0} TFLOPS  {}", timing.name);
            }
            Err(error) => println!("FAIL {}: {error}", timing.name),
        });
    }
    check_kernels(&options, |outcome| match outcome.result {
        Ok(error) => println!("ok   {error:.4} {}", outcome.name),
        Err(error) => println!("FAIL {}: {error}", outcome.name),
    })
}
