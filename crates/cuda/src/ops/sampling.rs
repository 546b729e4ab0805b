//! From rows of logits to tokens and log-probabilities. The structs here are those of `kernels/sampling/`.

use bytemuck::{Pod, Zeroable};
use octavo_protocol::{Admission, Logprobs, MAX_TOP_LOGPROBS, TokenId};

use crate::driver::{Kernel, Launch, Ptr};
use crate::ops::masks::MaskTable;
use crate::ops::queue::Queue;
use crate::ops::tensor::Logits;

const FIND_THRESHOLDS: &str = "sampling/find_thresholds.cu";
const SAMPLE_TOKENS: &str = "sampling/sample_tokens.cu";

/// The sampling parameters of one row of logits.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SampleParams {
    pub(crate) slot: i32,
    /// How many of the slot's drafts come before this token.
    depth: i32,
    /// Its place in the step's [`MaskTable`], or -1.
    mask: i32,
    adjusted: i32,
    seed: [u32; 2],
    held_back_until: i32,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    temperature: f32,
    log_min_p: f32,
    top_k: i32,
    top_p: f32,
}

impl SampleParams {
    pub(crate) fn padding() -> Self {
        Self { slot: -1, mask: -1, ..Self::default() }
    }

    /// The sequence's parameters with no drafts before the token and no mask.
    pub(crate) fn of(admission: &Admission, vocabulary: usize) -> Self {
        let sampling = &admission.sampling;
        let penalties = [sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty];
        let holds_back = sampling.min_tokens > 0 && !sampling.held_back.is_empty();
        Self {
            slot: admission.slot as i32,
            depth: 0,
            mask: -1,
            adjusted: i32::from(penalties != [1.0, 0.0, 0.0] || holds_back || !sampling.logit_bias.is_empty()),
            seed: [sampling.seed as u32, (sampling.seed >> 32) as u32],
            held_back_until: admission.prompt_len.saturating_add(sampling.min_tokens).try_into().unwrap_or(i32::MAX),
            repetition_penalty: sampling.repetition_penalty,
            frequency_penalty: sampling.frequency_penalty,
            presence_penalty: sampling.presence_penalty,
            temperature: sampling.temperature,
            log_min_p: sampling.min_p.ln(),
            top_k: if sampling.top_k < vocabulary { sampling.top_k as i32 } else { 0 },
            top_p: sampling.top_p,
        }
    }

    /// The parameters of the token that follows this many drafts.
    pub(crate) fn after(self, drafts: usize, mask_place: Option<usize>) -> Self {
        Self { depth: drafts as i32, mask: mask_place.map_or(-1, |place| place as i32), ..self }
    }

    pub(crate) fn needs_adjustments(&self) -> bool {
        self.adjusted != 0
    }
}

/// One sequence's logit bias for one token, and the marks that its penalties need.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Adjustment {
    bias: f32,
    /// Two flags, above the times that the token is in the output.
    marks: u32,
}

impl Adjustment {
    const HELD_BACK: u32 = 1 << 31;
    const IN_PROMPT: u32 = 1 << 30;

    /// A sequence's adjustments, one for each token of the vocabulary.
    pub(crate) fn table(admission: &Admission, vocabulary: usize) -> Vec<Self> {
        let mut table = vec![Self::default(); vocabulary];
        let (prompt, output) = admission.tokens.split_at(admission.prompt_len);
        admission.sampling.logit_bias.iter().for_each(|&(token, bias)| table[token as usize].bias = bias);
        admission.sampling.held_back.iter().for_each(|&token| table[token as usize].marks |= Self::HELD_BACK);
        prompt.iter().for_each(|&token| table[token as usize].marks |= Self::IN_PROMPT);
        output.iter().for_each(|&token| table[token as usize].marks += 1);
        table
    }
}

/// The tables that sampling reads.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SlotTables {
    /// `Slot [slots]`.
    pub(crate) slots: Ptr,
    /// `Adjustment [slots, adjustment_stride]`.
    pub(crate) adjustments: Ptr,
    pub(crate) adjustment_stride: u64,
    pub(crate) masks: MaskTable,
}

/// Asks for a row's log-probabilities.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct LogprobsQuery {
    token: i32,
    alternatives: i32,
}

impl LogprobsQuery {
    /// A query about the token that the row samples; with no `alternatives`, it asks for nothing.
    pub(crate) fn drawn(alternatives: Option<usize>, vocabulary: usize) -> Self {
        Self { token: -1, alternatives: alternatives.map_or(-1, |count| count.min(vocabulary) as i32) }
    }

    pub(crate) fn known(token: TokenId, alternatives: usize, vocabulary: usize) -> Self {
        Self { token: token as i32, ..Self::drawn(Some(alternatives), vocabulary) }
    }

    /// The report as logprobs: none if nothing was asked, or if a logit was not finite.
    pub(crate) fn answer(&self, report: &LogprobsReport) -> Option<Logprobs> {
        let alternatives = usize::try_from(self.alternatives).ok()?;
        let top = report.top_tokens.into_iter().zip(report.top_logprobs).take(alternatives).collect();
        (report.rank > 0).then_some(Logprobs { logprob: report.logprob, rank: report.rank, top })
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct LogprobsReport {
    logprob: f32,
    rank: u32,
    top_tokens: [u32; MAX_TOP_LOGPROBS],
    top_logprobs: [f32; MAX_TOP_LOGPROBS],
}

/// Some rows of the LM head's output, which the kernels scale as they read.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct LogitRows {
    values: Ptr,
    stride: i32,
    vocabulary: i32,
    scale: f32,
    rows: i32,
}

/// Queues the sampling kernels on some rows of logits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sampler {
    logits: LogitRows,
}

impl Sampler {
    pub(crate) fn new(logits: Logits, rows: usize, vocabulary: usize, scale: f32) -> Self {
        let logits = LogitRows {
            values: logits.start,
            stride: logits.stride as i32,
            vocabulary: vocabulary as i32,
            scale,
            rows: rows as i32,
        };
        Self { logits }
    }

    /// Samples each row by its [`SampleParams`], and leaves its token's key in `winners`, `u64 [rows]`.
    pub(crate) fn draw(self, queue: &mut Queue, samples: Ptr, tables: SlotTables, winners: Ptr) {
        const THREADS: usize = 256;
        const BLOCKS_AN_SM: usize = 4;
        let rows = self.logits.rows as usize;
        let thresholds = queue.scratch::<f32>(rows);
        let row_blocks =
            (BLOCKS_AN_SM * queue.card.sms / rows).clamp(1, (self.logits.vocabulary as usize).div_ceil(4 * THREADS));
        for launch in [
            Kernel::new(FIND_THRESHOLDS).launch([rows, 1, 1], 1024),
            Kernel::new(SAMPLE_TOKENS).launch([row_blocks, rows, 1], THREADS),
        ] {
            queue.push(launch.value(self.logits).ptr(samples).value(tables).ptr(thresholds).ptr(winners));
        }
    }

    pub(crate) fn reads_masks(launch: &Launch) -> bool {
        [FIND_THRESHOLDS, SAMPLE_TOKENS].contains(&launch.kernel.file)
    }

    /// Answers each row's [`LogprobsQuery`] with a [`LogprobsReport`].
    pub(crate) fn report(self, queue: &mut Queue, queries: Ptr, winners: Ptr, reports: Ptr) {
        let kernel = Kernel::new("sampling/report_logprobs.cu").with("MAX_ALTERNATIVES", MAX_TOP_LOGPROBS);
        queue.push(
            kernel
                .launch([self.logits.rows as usize, 1, 1], 1024)
                .value(self.logits)
                .ptr(queries)
                .ptr(winners)
                .ptr(reports),
        );
    }
}
