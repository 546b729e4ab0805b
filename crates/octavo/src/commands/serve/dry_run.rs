//! `--dry-run`: the checks of a real start, as far as they go with no GPU and no download of weights.

use std::path::Path;

use anyhow::Result;
use octavo_checkpoint::{Files, ResolveError, Snapshot};

use super::setup::Setup;
use super::{files, validation};
use crate::flags::{Device, Findings};

/// Adds to `findings`, and gives the line to print if they hold no problem.
pub(super) fn check(setup: &Setup, findings: &mut Findings) -> String {
    let args = &setup.args;
    if args.device.named().is_none() {
        for problem in validation::device_problems(setup, Device::Gpu) {
            findings.notes.push(format!("where there is a GPU, this will stop start-up: {problem}"));
        }
    }
    let mut unchecked = Vec::new();
    let mut reach = |part, snapshot: Result<Snapshot>, findings: &mut Findings| match snapshot {
        Err(error) if matches!(error.downcast_ref(), Some(ResolveError::Unreachable(_))) => {
            findings.notes.push(format!("{part} was not checked: {error}"));
            unchecked.push(part);
            None
        }
        snapshot => findings.keep(snapshot),
    };
    let model = reach("the model", args.hub.resolve(args.model(), Files::Text), findings);
    let other_tokenizer = args
        .other_tokenizer()
        .map(|(name, revision)| reach("the tokenizer", args.hub.resolve_at(name, revision, Files::Text), findings));

    if let Some(snapshot) = &model {
        check_model(setup, snapshot, findings);
    }
    if let Some(snapshot) = other_tokenizer.unwrap_or(model) {
        let load = || files::load_text(setup, snapshot.fetch(Files::Text)?);
        findings.keep(load());
    }
    match unchecked.first() {
        Some(part) => format!("no problem found in the flags, but {part} was not checked"),
        None => "no problem found".into(),
    }
}

fn check_model(setup: &Setup, snapshot: &Snapshot, findings: &mut Findings) {
    findings.keep(snapshot.ensure_weights_listed().map_err(Into::into));
    let Some(folder) = findings.keep(snapshot.fetch(Files::Config).map_err(Into::into)) else { return };
    match validation::open_model(setup, folder) {
        Err(problems) => findings.problems.extend(problems),
        Ok(_) if snapshot.can_download() => {}
        // Loading reads only the headers.
        Ok(model) => match model.load(setup.layout()) {
            Ok(_) => {}
            Err(error) if Path::new(setup.args.model()).is_dir() => findings.problems.push(error.to_string()),
            Err(error) => findings.notes.push(format!("until the hub is reached, this will stop start-up: {error}")),
        },
    }
}
