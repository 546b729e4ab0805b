//! Turns SGLang's launch flags into octavo's. Those that have no effect or are refused are in `vllm`'s table.

use super::command_line::GivenFlag;

/// SGLang's name for a flag, and ours.
const FLAGS: [(&str, &str); 23] = [
    ("model-path", "model"),
    ("tokenizer-path", "tokenizer"),
    ("json-model-override-args", "hf-overrides"),
    ("tp", "tensor-parallel-size"),
    ("tp-size", "tensor-parallel-size"),
    ("dp", "data-parallel-size"),
    ("dp-size", "data-parallel-size"),
    ("pp", "pipeline-parallel-size"),
    ("pp-size", "pipeline-parallel-size"),
    ("context-length", "max-model-len"),
    ("max-running-requests", "max-num-seqs"),
    ("max-queued-requests", "max-num-queued-reqs"),
    ("chunked-prefill-size", "max-num-batched-tokens"),
    ("mem-fraction-static", "gpu-memory-utilization"),
    ("disable-radix-cache", "no-enable-prefix-caching"),
    ("enable-deterministic-inference", "batch-invariant"),
    ("moe-runner-backend", "moe-backend"),
    ("speculative-algorithm", "spec-method"),
    ("speculative-num-steps", "spec-tokens"),
    ("speculative-draft-model-path", "spec-model"),
    ("random-seed", "seed"),
    ("dist-timeout", "distributed-timeout-seconds"),
    ("watchdog-timeout", "step-timeout"),
];

/// One of our flags, SGLang's value for it, and ours.
const VALUES: [(&str, &str, &str); 19] = [
    ("tool-call-parser", "deepseekv3", "deepseek_v3"),
    ("tool-call-parser", "deepseekv31", "deepseek_v31"),
    ("tool-call-parser", "deepseekv32", "deepseek_v32"),
    ("tool-call-parser", "deepseekv4", "deepseek_v4"),
    ("tool-call-parser", "llama3", "llama3_json"),
    ("tool-call-parser", "qwen", "hermes"),
    ("tool-call-parser", "qwen25", "hermes"),
    ("tool-call-parser", "glm", "glm45"),
    ("tool-call-parser", "gpt-oss", "openai"),
    ("tool-call-parser", "minimax-m2", "minimax_m2"),
    ("reasoning-parser", "gpt-oss", "openai_gptoss"),
    ("reasoning-parser", "minimax", "minimax_m2"),
    ("reasoning-parser", "deepseek-r1", "deepseek_r1"),
    ("reasoning-parser", "deepseek-v3", "deepseek_v3"),
    ("reasoning-parser", "deepseek-v4", "deepseek_v4"),
    ("reasoning-parser", "qwen3-thinking", "deepseek_r1"),
    // With DeepSeek's models, SGLang runs the MTP layer under either name.
    ("spec-method", "EAGLE", "mtp"),
    ("spec-method", "NEXTN", "mtp"),
    ("spec-method", "NGRAM", "ngram"),
];

/// Our name for a flag, which is the given one unless that is SGLang's.
pub(super) fn our_name(name: &str) -> &str {
    FLAGS.iter().find(|(theirs, _)| *theirs == name).map_or(name, |(_, ours)| ours)
}

/// The flags that say in our words what `flag` says.
pub(super) fn our_flags(flag: GivenFlag) -> Result<Vec<GivenFlag>, String> {
    let [value] = flag.values.as_slice() else { return Ok(vec![flag]) };
    let with = |name, value: &str| GivenFlag::new(name, flag.on, vec![value.into()]);
    match flag.name.as_str() {
        "dist-init-addr" | "nccl-init-addr" => {
            let (host, port) = value.rsplit_once(':').ok_or_else(|| format!("--{} takes HOST:PORT", flag.name))?;
            Ok(vec![with("master-addr", host.trim_matches(['[', ']'])), with("master-port", port)])
        }
        "ep" | "ep-size" | "expert-parallel-size" => {
            let ranks: usize = value.parse().map_err(|_| format!("--{} takes a number of ranks", flag.name))?;
            Ok(vec![GivenFlag::new("enable-expert-parallel", ranks > 1, Vec::new())])
        }
        name => {
            let ours = VALUES.iter().find(|(flag, theirs, _)| *flag == name && theirs == value);
            Ok(vec![with(name, ours.map_or(value, |(.., ours)| ours))])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flags::{Findings, ServeArgs, parse};

    #[test]
    fn every_name_and_value_becomes_one_that_is_known() {
        let problems = |words: &[&str]| {
            let mut findings = Findings::default();
            parse::<ServeArgs>(&Vec::from_iter(words.iter().map(|&word| word.to_owned())), &mut findings).unwrap();
            findings.problems.join("; ")
        };
        for (theirs, ours) in FLAGS {
            let problem = problems(&[&format!("--{theirs}")]);
            assert!(problem.is_empty() || problem == format!("--{ours} needs a value"), "{problem}");
        }
        for (flag, theirs, _) in VALUES {
            assert_eq!(problems(&[&format!("--{flag}"), theirs]), "");
        }
    }
}
