//! Compares the ways of spreading a model over one number of GPUs.

use std::fmt;

use octavo_ops::Mesh;
use octavo_resolver::Card;
use serde_json::{Value, json};

use super::Planner;

const FOR_LATENCY: &str = "latency";
const FOR_THROUGHPUT: &str = "throughput";
const FOR_LONG_CONTEXTS: &str = "long contexts";

/// Empty for one GPU.
#[derive(Default)]
pub(super) struct Layouts {
    user_context: usize,
    /// Those that divide the model.
    candidates: Vec<Candidate>,
}

struct Candidate {
    flags: String,
    /// Of the whole server.
    kv_tokens: usize,
    users: usize,
    chosen_for: Vec<&'static str>,
}

impl Planner<'_> {
    /// Tensor parallelism puts every GPU on each token, so the first that fits has the least latency. The one that holds
    /// the most users runs the largest batches. Context parallelism exchanges twice more in each layer, so it is only for
    /// contexts of which it holds more still.
    pub(super) fn compare_layouts(&self, card: &Card, gpus: usize, user_context: usize) -> Layouts {
        let candidate = |(dp, dcp, expert_parallel): (usize, usize, bool)| {
            let report = self.report(card, Mesh { dp, tp: gpus / dp, dcp, expert_parallel }).ok()?;
            if expert_parallel && report.plan.experts().is_none() {
                return None;
            }
            let flags =
                format!("{} {gpus}{}", if dp > 1 { "-dp" } else { "-tp" }, if expert_parallel { " -ep" } else { "" });
            let flags = if dcp > 1 { format!("{flags} -dcp {dcp}") } else { flags };
            let users = dp * (report.kv_tokens / (user_context + report.window_tokens)).min(self.sizes.max_num_seqs);
            Some(Candidate { flags, kv_tokens: dp * report.kv_tokens, users, chosen_for: Vec::new() })
        };
        if gpus == 1 {
            return Layouts::default();
        }
        // With sharded experts every token goes to every rank, so that is only for a model that has no whole ones to deal.
        let data_parallel = candidate((gpus, 1, true)).or_else(|| candidate((gpus, 1, false)));
        let mut candidates =
            Vec::from_iter([(1, 1, false), (1, 1, true)].into_iter().filter_map(candidate).chain(data_parallel));
        let most_users = candidates.iter().map(|it| it.users).max().unwrap_or(0);
        for (aim, users) in [(FOR_LATENCY, 1), (FOR_THROUGHPUT, most_users.max(1))] {
            candidates.iter_mut().find(|it| it.users >= users).into_iter().for_each(|it| it.chosen_for.push(aim));
        }
        let context_parallel = candidate((1, gpus, false)).or_else(|| candidate((1, gpus, true)));
        let chosen_for = |it: &Candidate| Vec::from_iter((it.users > most_users).then_some(FOR_LONG_CONTEXTS));
        candidates.extend(context_parallel.map(|it| Candidate { chosen_for: chosen_for(&it), ..it }));
        Layouts { user_context, candidates }
    }
}

impl Layouts {
    pub(super) fn json(&self) -> Value {
        let json = |Candidate { flags, kv_tokens, users, chosen_for }: &Candidate| {
            json!({
                "flags": flags,
                "kv_tokens": kv_tokens,
                "user_context": self.user_context,
                "users": users,
                "chosen_for": chosen_for,
            })
        };
        self.candidates.iter().map(json).collect()
    }
}

impl fmt::Display for Layouts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.candidates.is_empty() {
            writeln!(f, "layouts of these GPUs, with users of {} tokens each", self.user_context)?;
        }
        for Candidate { flags, kv_tokens, users, chosen_for } in &self.candidates {
            let aims =
                if chosen_for.is_empty() { String::new() } else { format!("  for {}", chosen_for.join(" and ")) };
            writeln!(f, "  {flags:<17}{kv_tokens:>10} KV tokens{users:>6} users{aims}")?;
        }
        Ok(())
    }
}
