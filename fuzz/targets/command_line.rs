//! The words of `octavo serve`, and the settings that they make: every fault is a problem that says something.
//!
//! An input is the words, one on each line, then a NUL and the text of any file that a flag names.

#![no_main]

#[path = "../../crates/octavo/src/flags/mod.rs"]
#[allow(dead_code, unused_imports)]
mod flags;
#[path = "../../crates/octavo/src/logging/mod.rs"]
#[allow(dead_code, unused_imports)]
mod logging;

use std::cell::RefCell;
use std::path::Path;

use flags::{Findings, ServeArgs, Variables};

thread_local! {
    static FILE: RefCell<String> = const { RefCell::new(String::new()) };
}

// `flags` calls these two, which the real `main.rs` defines.
fn read_text(_: &Path) -> anyhow::Result<String> {
    Ok(FILE.with_borrow(String::clone))
}

fn exit(status: i32) -> ! {
    panic!("reading the flags ended the process with {status}")
}

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    octavo_fuzz::mutate(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(
    init: std::env::set_current_dir(tempfile::tempdir().unwrap().keep()).unwrap(),
    |input: &[u8]| {
        let [words, file] = octavo_fuzz::parts(input).map(String::from_utf8_lossy);
        // The parser asks whether some values are folders, so none may lead out of the empty one that this runs in.
        if !words.contains("..") && !words.split(['\n', '=']).any(|value| value.starts_with('/')) {
            FILE.set(file.into());
            read(&Vec::from_iter(words.split_terminator('\n').map(String::from)));
        }
    }
);

fn read(words: &[String]) {
    let mut findings = Findings::default();
    let parsed = flags::parse::<ServeArgs>(words, &mut findings);
    if let Some(args) = findings.keep(parsed) {
        let mut variables = Variables::of(std::iter::empty());
        findings.keep(args.api.settings(args.model(), &args.text, &mut variables).check().map_err(Into::into));
        findings.keep(args.nodes.check(args.comm.nnodes));
        findings.keep(args.text.generation_config());
        args.kernels.plan_options(&args.comm, &mut variables, &mut findings);
        args.kv_transfer.settings(&mut variables, &mut findings);
        let drafts = args.shape.speculation.drafts(&mut findings);
        assert!(drafts.tokens <= octavo_protocol::MAX_DRAFTS);
        findings.keep(flags::check_mesh(args.layout(drafts).mesh, args.comm.nnodes));
    }
    for problem in findings.problems {
        assert!(problem.contains(char::is_alphabetic), "{words:?}: {problem:?}");
    }
    for word in words {
        let respelled = flags::respell(word.clone());
        assert_eq!(flags::respell(respelled.clone()), respelled);
    }
}
