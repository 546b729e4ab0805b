//! Measures a model that no config has tuned for this card, within a time limit, and stores the result for later starts.
//!
//! `contests` lists what to measure, a `judge` decides each, and the `bench` runs their kernels. Before those, a
//! `descent` decides the contests of `one_token`, whose whole step a `step_timer` runs.

mod bench;
pub(crate) mod contests;
mod descent;
mod judge;
pub(crate) mod one_token;
mod step_timer;

use std::path::Path;
use std::time::{Duration, Instant};

use octavo_ops::Program;
use octavo_resolver::{Constants, Plan, TunedConfig};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use self::bench::{WorkerBench, launches_of};
use self::contests::Contest;
use self::descent::Descent;
use self::judge::{Judge, Winner};
use self::one_token::OneTokenStep;
pub(crate) use self::step_timer::{STEP_TIMER_ROLE, run_step_timer};
use crate::driver::{Gpu, cublaslt_version, driver_version};
use crate::error::Result;
use crate::jit::{CompilePool, Compiler};

/// Beside the compiled kernels.
const FOLDER: &str = "tuned";

/// What this start or an earlier one has measured for these plans. None if they need nothing, or it cannot be stored.
pub(crate) fn measured_config(gpu: &Gpu, kinds: &[(&Program, &Plan)], limit: Duration) -> Result<Option<TunedConfig>> {
    let contests = contests::list(kinds);
    let (program, plan) = kinds[0];
    let descent = OneTokenStep::of(program, plan).map(|step| Descent { rivals: step.rivals(plan), step });
    let descent = descent.filter(|descent| !descent.rivals.is_empty());
    if contests.is_empty() && descent.is_none() {
        return Ok(None);
    }
    let compiler = Compiler::new(gpu.card.hardware())?;
    let software = (env!("CARGO_PKG_VERSION"), compiler.nvrtc.version, driver_version(), cublaslt_version());
    let digest = Sha256::digest(format!("{:?}", (&gpu.card, software, limit, &descent, &contests)));
    let path = compiler.cache.map(|kernels| kernels.with_file_name(FOLDER).join(format!("{digest:.16x}.json")));
    if let Some(config) = path.as_deref().and_then(read) {
        return Ok(Some(config));
    }
    let folder = path.as_deref().and_then(Path::parent).filter(|folder| std::fs::create_dir_all(folder).is_ok());
    let (Some(path), Some(Ok(file))) = (&path, folder.map(tempfile::NamedTempFile::new_in)) else {
        tracing::warn!(
            "no kernels are measured, since the result cannot be kept; set OCTAVO_CACHE_DIR to a writable folder"
        );
        return Ok(None);
    };
    tracing::info!(
        "this model is not tuned for this card, so its kernels are measured for up to {limit:?} (--tune-seconds)"
    );
    let mut config = TunedConfig::new(&path.display().to_string(), gpu.card.clone());
    measure(gpu, plan.constants, descent.as_ref(), &contests, limit, &mut config)?;
    // By a rename, so that servers that start together cannot tear it.
    if let Err(error) = std::fs::write(&file, config.to_json()).and_then(|()| Ok(file.persist(path).map(drop)?)) {
        tracing::warn!("the next start will measure again, since {} cannot be written: {error}", path.display());
    }
    Ok(Some(config))
}

fn read(path: &Path) -> Option<TunedConfig> {
    let config = TunedConfig::parse(&path.display().to_string(), &std::fs::read_to_string(path).ok()?);
    config.inspect_err(|_| tracing::warn!("{} is damaged, and will be written again", path.display())).ok()
}

fn measure(
    gpu: &Gpu,
    constants: Constants,
    descent: Option<&Descent>,
    contests: &[Contest],
    limit: Duration,
    config: &mut TunedConfig,
) -> Result<()> {
    let started = Instant::now();
    let step_plan = descent.map(|descent| descent.step.plan(&gpu.card)).transpose()?;
    let descent = descent.zip(step_plan);
    let in_step = descent.as_ref().map_or(Ok(Vec::new()), |(descent, plan)| descent.launches(plan))?;
    let entrants = contests.par_iter().flat_map(|contest| &contest.entrants);
    let launches: Vec<_> = entrants
        .flat_map(|entrant| &entrant.timed)
        .flat_map(|check| launches_of(&gpu.card, constants, check))
        .collect();
    let mut decided = 0;
    let mut faster = 0;
    CompilePool::during(&gpu.card, in_step.iter().chain(&launches), |pool| {
        let mut bench = WorkerBench { gpu, constants, pool, deadline: started + limit, worker: None };
        if let Some((descent, plan)) = descent {
            // Where compiling is slow, half of the time is still left for a busy server's steps.
            descent.run(plan, &mut bench, started + limit / 2, config);
        }
        let mut judge = Judge::new(bench);
        for contest @ Contest { tokens, entrants } in contests {
            let Ok(winner) = judge.winner(contest) else { break };
            decided += 1;
            let Some(Winner { choice, micros, planned_micros }) = winner else { continue };
            choice.record(*tokens, micros, config);
            if let Some(before) = planned_micros.filter(|&before| choice != entrants[0].choice && micros < before) {
                tracing::info!("  {choice} takes {micros:.1} us at {tokens} tokens, in place of {before:.1}");
                faster += 1;
            }
        }
        Ok(())
    })?;
    let time = started.elapsed();
    tracing::info!("measured {decided} of {} choices in {time:.1?}, and {faster} became faster", contests.len());
    Ok(())
}
