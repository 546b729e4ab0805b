//! Runs kernel checks without the server: `probe check|small|time [NAME...]`.

use octavo_cuda::{CheckOptions, check_kernels, time_kernels};

fn main() -> Result<(), octavo_cuda::Error> {
    let mut arguments = std::env::args().skip(1);
    let mode = arguments.next().unwrap_or_default();
    if mode == "step" || mode == "tune" {
        let folder = arguments.next().unwrap();
        let layout = octavo_model::Layout { ranks: 1, expert_parallel: false, draft: false };
        let program = octavo_model::Model::open(folder.as_ref()).unwrap().program(layout, 0).unwrap();
        if mode == "tune" {
            let mut tuner = octavo_cuda::Tuner::new(0)?;
            let mut config = octavo_resolver::TunedConfig::new("x", tuner.card().clone());
            println!("{:?}", tuner.tune_in_step(&program, &mut config)?);
            std::fs::write(arguments.next().unwrap(), config.to_json()).unwrap();
            return Ok(());
        }
        let mut profiler = octavo_cuda::Profiler::open(0)?;
        let tuned = std::env::var("TUNED")
            .ok()
            .map(|f| octavo_resolver::TunedConfig::parse("x", &std::fs::read_to_string(f).unwrap()).unwrap());
        let preferences = &octavo_resolver::Preferences { tuned, ..Default::default() };
        for n in arguments.map(|n| n.parse::<usize>().unwrap()) {
            let shape = if n < 500 {
                octavo_cuda::StepShape { sequences: n, tokens: 1, context: 1152 }
            } else {
                octavo_cuda::StepShape { sequences: 1, tokens: n, context: 0 }
            };
            let plan = octavo_resolver::resolve(octavo_resolver::Facts {
                card: profiler.card(),
                program: &program,
                step_tokens: 8192,
                preferences,
            })
            .unwrap();
            let profile = profiler.profile(&program, &plan, shape)?;
            println!("{folder} {n}: {:.3?}", profile.total);
            profile.layer.iter().for_each(|(name, micros)| println!("  {micros:8.1} {name}"));
        }
        return Ok(());
    }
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
