//! The one checked request that every generating route comes to.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures_util::stream::{self, BoxStream, StreamExt};
use octavo_engine::{Allowed, HashedPrompt, PinnedPages, Request};
use octavo_protocol::{TokenId, TokenMask};
use octavo_text::{Answer, Chat, Grammar, ReaderOptions, ReplyLayout, ToolChoice, ToolSchemas};

use crate::choice::{Choice, Output};
use crate::error::{ApiError, Result};
use crate::grammar::{GrammarSource, Matcher};
use crate::kv_transfer::KvTransferParams;
use crate::masks::MaskSource;
use crate::request::{Context, Int, SamplingFields, check_size};
use crate::state::Served;

/// Behind this many in the queue, a request gives up its grammar's process, and compiles again when it starts.
const SHORT_QUEUE: usize = 64;

/// What a route asks for. Names are those of the request's fields, for errors.
#[derive(Default)]
pub(crate) struct JobSpec {
    pub prompts: Vec<Vec<TokenId>>,
    pub prompt_field: &'static str,
    /// Samples for each prompt; one unless given.
    pub n: Option<Int>,
    /// The limit and its field's name. With none, the model's default applies, or else the rest of the context.
    pub max_tokens: Option<(&'static str, Int)>,
    /// The reply repeats the prompt, so `max_tokens` may be zero.
    pub echo: bool,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub layout: ReplyLayout,
    pub tools: ToolSchemas,
    pub grammar: Option<(&'static str, Grammar)>,
}

impl JobSpec {
    pub(crate) fn for_chat(
        context: &Context,
        field: &'static str,
        mut chat: Chat,
        answer: Option<(&'static str, Answer)>,
        add_special_tokens: bool,
    ) -> Result<Self> {
        let tools = context.served.text.tool_schemas(&chat);
        let (prompt, layout) = context.encode_chat(field, &mut chat, add_special_tokens)?;
        chat.keep_allowed_tools();
        let is_forced = matches!(chat.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let (source, answer) = answer.filter(|_| !is_forced).unzip();
        let source = source.unwrap_or("tools");
        let grammar = Grammar::for_chat(&chat, layout, answer.as_ref(), &context.served.text);
        let grammar = grammar.map_err(|error| ApiError::invalid(source, error))?.map(|grammar| (source, grammar));
        Ok(Self { prompts: vec![prompt], prompt_field: field, layout, tools, grammar, ..Self::default() })
    }
}

/// Choice `i` is sample `i % n` of prompt `i / n`.
pub(crate) struct Job {
    pub served: Arc<Served>,
    pub id: String,
    pub arrived: Instant,
    pub prompts: Vec<Vec<TokenId>>,
    pub n: usize,
    pub stream: bool,
    /// Each choice runs a copy of this request, with its own prompt, seed and masks.
    pub request: Request,
    pub reader: ReaderOptions,
    pub grammar: Option<Arc<GrammarSource>>,
    /// Set once any choice has left the queue. A drain then lets them all finish.
    pub has_started: AtomicBool,
    /// For the reply of a prefill server.
    pub kv_transfer_params: OnceLock<KvTransferParams>,
    masks: MaskSource,
}

impl Job {
    pub(crate) fn new(context: &Context, fields: SamplingFields, spec: JobSpec) -> Result<Self> {
        let JobSpec { mut prompts, prompt_field, .. } = spec;
        let served = &context.served;
        let limit = context.limits().choices;
        let n = context.samples(spec.n)?;
        check_size(prompt_field, prompts.len().saturating_mul(n), "choices in all", limit, "--max-choices")?;

        let context_tokens = served.capacity.context_tokens;
        let asked = spec.max_tokens.map(|(field, count)| count.within(field, usize::from(!spec.echo)..=context_tokens));
        let asked = asked.transpose()?;
        let default = served.text.sampling_defaults.max_new_tokens.map(|count| (count as usize).max(1));
        let max_tokens = asked.or(default).unwrap_or(context_tokens);
        let max_tokens = max_tokens.min(served.settings.max_output_tokens.unwrap_or(usize::MAX));
        for prompt in &mut prompts {
            fields.truncate(prompt, context_tokens.saturating_sub(asked.unwrap_or(1)).max(1))?;
            check_prompt(context, prompt_field, prompt, max_tokens)?;
        }

        let mut request = fields.request(context, max_tokens)?;
        request.sampling.logprobs = spec.logprobs;
        request.prompt_logprobs = spec.prompt_logprobs;
        let masks = fields.masks(context, spec.layout, &request)?;
        let grammar = spec.grammar.map(|(field, grammar)| {
            check_rivals(field, &masks, &request)?;
            GrammarSource::new(served.clone(), field, &grammar).map(Arc::new)
        });
        let grammar = grammar.transpose()?;
        let stream = fields.stream;
        let reader =
            ReaderOptions { tools: spec.tools, ..fields.reader(context, spec.layout, request.sampling.min_tokens)? };

        let id = context.id.text.clone();
        for prompt in prompts.iter().filter(|_| served.settings.log_prompts) {
            let prompt = served.text.tokenizer.decode(prompt, false).unwrap_or_default();
            tracing::info!(id, ?prompt, max_tokens, "request");
        }
        Ok(Self {
            served: served.clone(),
            id,
            arrived: context.arrived,
            prompts,
            n,
            stream,
            request,
            reader,
            grammar,
            has_started: AtomicBool::new(false),
            kv_transfer_params: OnceLock::new(),
            masks,
        })
    }

    pub(crate) fn choices(&self) -> usize {
        self.prompts.len() * self.n
    }

    pub(crate) fn prompt_of(&self, choice: usize) -> &[TokenId] {
        &self.prompts[choice / self.n]
    }

    pub(crate) fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(Vec::len).sum()
    }

    pub(crate) fn hashed_prompts(&self) -> Vec<HashedPrompt> {
        let request = |prompt: &Vec<_>| Request { prompt: prompt.clone(), ..self.request.clone() };
        self.prompts.iter().map(|prompt| self.served.engine.hash_prompt(request(prompt))).collect()
    }

    /// Queues every choice or none. Dropping the stream cancels them. A job with a grammar needs it `compiled`.
    /// The first prompts may have pages that were `pulled` from a prefill server.
    pub(crate) fn submit(
        self: &Arc<Self>,
        compiled: Option<(Matcher, TokenMask)>,
        pulled: Vec<PinnedPages>,
    ) -> Result<BoxStream<'static, Result<Output>>> {
        let (compiled, first_mask) = compiled.unzip();
        let mut compiled = compiled.filter(|_| self.served.engine.stats().waiting < SHORT_QUEUE);
        let (mask, tokens) = self.masks.next(first_mask.as_ref())?;
        let _admission = self.served.admission.lock().map_err(ApiError::internal)?;
        self.served.check_queue(self.choices(), self.prompt_tokens() * self.n)?;
        let mut last_rank = None;
        let mut pulled = pulled.into_iter();
        let start = |index| {
            let first = Allowed::Run { mask: mask.clone(), tokens };
            let masks = (tokens < usize::MAX).then(|| self.masks.clone());
            let matcher = compiled.take().or_else(|| self.grammar.clone().map(Matcher::new));
            // The samples of one prompt stay together, and so share its pages.
            let (pages, dp_rank) =
                if index % self.n == 0 { (pulled.next(), self.request.dp_rank) } else { (None, last_rank) };
            let dp_rank = pages.as_ref().map(PinnedPages::dp_rank).or(dp_rank);
            let mut choice = Choice::submit(self.clone(), index, dp_rank, first, masks, matcher);
            choice.pulled = pages;
            last_rank = Some(choice.dp_rank());
            if index == 0 {
                self.served.metrics.requests[choice.dp_rank()].n.observe(self.n as f64);
            }
            choice.outputs()
        };
        let mut choices: Vec<_> = (0..self.choices()).map(start).collect();
        // Merging costs an allocation a token, which the usual single choice is spared.
        Ok(if choices.len() == 1 { choices.remove(0) } else { stream::select_all(choices).boxed() })
    }
}

fn check_prompt(context: &Context, field: &str, prompt: &[TokenId], max_tokens: usize) -> Result<()> {
    let length = prompt.len();
    let limit = context.served.capacity.context_tokens;
    if length == 0 {
        return Err(ApiError::invalid(field, "comes to no tokens"));
    }
    if length + max_tokens.min(1) > limit {
        return Err(context.too_long(field, length));
    }
    // A tokenizer can have more tokens than its model.
    context.check_tokens(field, prompt)
}

fn check_rivals(field: &str, masks: &MaskSource, request: &Request) -> Result<()> {
    // Together with a grammar, either of these fields could leave a step with no token to choose.
    let rivals =
        [("allowed_token_ids", masks.allowed_tokens.is_some()), ("min_tokens", request.sampling.min_tokens > 0)];
    if let Some((rival, _)) = rivals.into_iter().find(|&(_, is_set)| is_set) {
        return Err(ApiError::invalid(rival, format!("cannot be combined with the grammar of {field}")));
    }
    Ok(())
}
