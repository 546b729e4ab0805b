//! Chat templates for the models that publish a program in place of one.
//!
//! Each gives its program's bytes, and refuses the orders of turns that the format has no words for, so that
//! [`Order`](super::order::Order) rearranges those.

struct BuiltIn {
    /// vLLM's value of `--tokenizer-mode`.
    name: &'static str,
    architecture: &'static str,
    source: &'static str,
}

const TEMPLATES: [BuiltIn; 2] = [
    BuiltIn {
        name: "deepseek_v32",
        architecture: "DeepseekV32ForCausalLM",
        source: concat!(include_str!("dsml.jinja"), include_str!("deepseek_v32.jinja")),
    },
    BuiltIn {
        name: "deepseek_v4",
        architecture: "DeepseekV4ForCausalLM",
        source: concat!(include_str!("dsml.jinja"), include_str!("deepseek_v4.jinja")),
    },
];

/// The name and the Jinja source of each template that octavo brings.
pub fn built_in_templates() -> impl Iterator<Item = (&'static str, &'static str)> {
    TEMPLATES.iter().map(|template| (template.name, template.source))
}

pub(crate) fn template_for(architecture: &str) -> Option<&'static str> {
    TEMPLATES.iter().find(|template| template.architecture == architecture).map(|template| template.source)
}
