//! Reads a cubin's machine code, with NVIDIA's disassembler.

use std::io::Write;
use std::ops::RangeInclusive;
use std::process::Command;

pub(super) struct Assembly(pub(super) String);

impl Assembly {
    /// `scripts/test` installs `nvdisasm` beside NVRTC; it may also be on the path.
    pub(super) fn of(cubin: &[u8]) -> Self {
        let folders = std::env::var_os("OCTAVO_CUDA_LIBS").unwrap_or_default();
        let mut beside = std::env::split_paths(&folders).map(|folder| folder.join("../../cu13/bin/nvdisasm"));
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(cubin).unwrap();
        let mut command = Command::new(beside.find(|path| path.exists()).unwrap_or("nvdisasm".into()));
        let output = command.arg("--print-code").arg(file.path()).output().expect("scripts/test installs nvdisasm");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Self(String::from_utf8(output.stdout).unwrap())
    }

    /// A main loop is the innermost loop around a use of the tensor cores.
    pub(super) fn spills_in_a_main_loop(&self) -> bool {
        let lines: Vec<_> = self.0.lines().map(str::trim).collect();
        let holds = |at: usize, names: &[&str]| names.iter().any(|name| lines[at].contains(name));
        let loop_ending_at = |end: usize| {
            let label = lines[end].split_once(" BRA")?.1.split(['(', ')']).nth(1)?;
            Some(lines[..end].iter().rposition(|line| line.strip_suffix(':') == Some(label))?..=end)
        };
        let loops: Vec<RangeInclusive<usize>> = (0..lines.len()).filter_map(loop_ending_at).collect();
        let innermost = |at| loops.iter().filter(|it| it.contains(&at)).min_by_key(|it| it.end() - it.start());
        let mut main_loops: Vec<_> =
            (0..lines.len()).filter(|&at| holds(at, &["MMA", " LDTM"])).filter_map(innermost).collect();
        main_loops.dedup();
        main_loops.into_iter().cloned().flatten().any(|at| holds(at, &[" LDL", " STL"]))
    }
}

#[test]
fn only_a_spill_in_the_innermost_loop_around_an_mma_counts() {
    let code = [".L_0:", "", ".L_1:", "", " HMMA R0 ;", "@P0 BRA `(.L_1) ;", "", "@P1 BRA `(.L_0) ;"];
    for (at, counts) in [(1, false), (3, true), (6, false)] {
        let mut code = code;
        code[at] = "/*0010*/ LDL R4, [R1] ;";
        assert_eq!(Assembly(code.join("\n")).spills_in_a_main_loop(), counts, "at line {at}");
    }
}
