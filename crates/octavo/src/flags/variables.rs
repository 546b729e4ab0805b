//! vLLM's environment variables. Those that nothing has read are listed in the log.

use std::collections::BTreeMap;

use super::findings::Findings;

/// Clap reads these, for the flags that they stand for.
const READ_AS_FLAGS: [&str; 2] = ["VLLM_API_KEY", "VLLM_LOGGING_LEVEL"];

/// The `VLLM_` variables that have not been read yet.
pub(crate) struct Variables(BTreeMap<String, String>);

impl Variables {
    pub(crate) fn of_process() -> Self {
        Self::of(std::env::vars_os().map(|(name, value)| (name.display().to_string(), value.display().to_string())))
    }

    pub(crate) fn of(all: impl Iterator<Item = (String, String)>) -> Self {
        let is_ours = |(name, value): &(String, String)| name.starts_with("VLLM_") && !value.is_empty();
        Self(all.filter(is_ours).collect())
    }

    pub(crate) fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    pub(crate) fn is_on(&mut self, name: &str) -> bool {
        self.take(name).is_some_and(|value| says_on(&value))
    }

    pub(crate) fn is_off(&mut self, name: &str) -> bool {
        self.take(name).is_some_and(|value| !says_on(&value))
    }

    pub(crate) fn judge_the_rest(mut self, findings: &mut Findings) {
        if self.is_on("VLLM_USE_MODELSCOPE") {
            findings
                .problems
                .push("VLLM_USE_MODELSCOPE is not supported; download the model and serve its folder".into());
        }
        let unread: Vec<_> = self.0.into_keys().filter(|name| !READ_AS_FLAGS.contains(&name.as_str())).collect();
        if !unread.is_empty() {
            findings.notes.push(format!("these variables are not needed: {}", unread.join(", ")));
        }
    }
}

fn says_on(value: &str) -> bool {
    !matches!(value.trim().to_lowercase().as_str(), "0" | "false" | "no" | "off")
}
