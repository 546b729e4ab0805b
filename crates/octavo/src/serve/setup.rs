//! Checks the settings against each other and against the model, and loads it. Cheap checks come first, so that
//! nobody waits for weights that are then refused.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, ensure};
use octavo_checkpoint::{Config, Files, locate};
use octavo_engine::Engine;
use octavo_model::{Layout, Model, Weights};
use octavo_ops::{Program, VectorId, WeightSource};
use octavo_protocol::Capacity;
use octavo_text::{SamplingDefaults, TextModel, TextOptions};
use tokio::task::spawn_blocking;

use super::args::{ContextLength, Dtype, ServeArgs};
use super::command_line::Findings;
use super::device::{Device, Sizes};
use super::nodes::Cluster;
use super::progress::{Progress, Watched};
use super::variables::Variables;

pub(super) struct Setup {
    pub(super) args: ServeArgs,
    pub(super) server: octavo_server::ServerSettings,
    pub(super) moe: octavo_resolver::PlanOptions,
    /// The GPU's plan, once it has started.
    pub(super) kernels: OnceLock<(Vec<octavo_server::KernelChoice>, Vec<octavo_server::Fallback>)>,
    pub(super) cluster: Arc<Cluster>,
    progress: Arc<Progress>,
    draft_tokens: usize,
    chat_template: Option<String>,
    generation_config: Option<SamplingDefaults>,
}

impl Setup {
    pub(super) fn new(args: ServeArgs, mut variables: Variables, findings: &mut Findings) -> Self {
        let progress = Arc::<Progress>::default();
        let setup = Self {
            cluster: Cluster::new(args.nodes.clone(), progress.clone()),
            progress,
            server: args.api.settings(args.model(), &args.text, &mut variables),
            moe: octavo_resolver::PlanOptions {
                batch_invariant: variables.is_on("VLLM_BATCH_INVARIANT") || args.device.batch_invariant,
                strict_kernels: args.device.strict_kernels,
                ..args.moe.options(&mut variables, findings)
            },
            kernels: OnceLock::new(),
            draft_tokens: args.speculation.draft_tokens(findings),
            chat_template: findings.keep(args.text.chat_template()).flatten(),
            generation_config: findings.keep(args.text.generation_config()).flatten(),
            args,
        };
        variables.judge_the_rest(findings);
        findings.keep(setup.server.check().map_err(Into::into));
        let (cards, ranks) = (setup.args.device.devices.len(), setup.layout().ranks);
        findings.problems.extend(setup.args.nodes.problems(ranks));
        let wanted = cards * setup.args.nodes.nnodes;
        if cards != 0 && wanted != ranks {
            findings.problems.push(format!(
                "--devices names {cards} cards, so --tensor-parallel-size must be {wanted}, not {ranks}"
            ));
        }
        if setup.args.engine.max_num_batched_tokens.is_some_and(|tokens| tokens <= setup.draft_tokens) {
            let least = setup.draft_tokens + 1;
            findings
                .problems
                .push(format!("--max-num-batched-tokens must be at least {least}, for a token and its drafts"));
        }
        if let Some(device) = Device::named(&setup.args.device) {
            findings.problems.extend(device.problems(&setup));
        }
        setup
    }

    pub(super) fn layout(&self) -> Layout {
        let device = &self.args.device;
        let ranks = device.tensor_parallel_size;
        Layout { ranks, expert_parallel: device.enable_expert_parallel, draft: self.draft_tokens > 0 }
    }

    /// `--dry-run` looks for no GPU and downloads nothing, so it checks a model only if that is a folder.
    pub(super) fn check_without_loading(&self, findings: &mut Findings) {
        if Device::named(&self.args.device).is_none() {
            let on_gpu = Device::Gpu.problems(self).into_iter();
            findings
                .notes
                .extend(on_gpu.map(|problem| format!("where there is a GPU, this will stop start-up: {problem}")));
        }
        let name = self.args.model();
        if !Path::new(name).is_dir() && !name.starts_with(['/', '.', '~']) {
            findings.notes.push(format!("{name} is not a folder, so only the flags were checked"));
        } else if let Some(folder) = findings.keep(self.locate(Files::Config)) {
            findings.problems.extend(self.open_model(&folder).err().into_iter().flatten());
        }
    }

    pub(super) async fn load(self: &Arc<Self>) -> Result<octavo_server::LoadedModel> {
        let setup = self.clone();
        let (device, model, text_folder) = spawn_blocking(move || setup.prepare()).await??;
        let (for_text, for_engine) = (self.clone(), self.clone());
        let text = async { spawn_blocking(move || for_text.load_text(&text_folder)).await? };
        let engine = async { spawn_blocking(move || for_engine.start_engine(device, &model)).await? };
        let (text, engine) = tokio::try_join!(text, engine)?;
        let (kernels, fallbacks) = self.kernels.get().cloned().unwrap_or_default();
        Ok(octavo_server::LoadedModel { kernels, fallbacks, ..octavo_server::LoadedModel::new(text, engine) })
    }

    fn locate(&self, files: Files) -> Result<PathBuf> {
        Ok(locate(self.args.model(), self.args.files.revision.as_deref(), files)?)
    }

    /// Everything that comes before the weights.
    fn prepare(&self) -> Result<(Device, Model, PathBuf)> {
        self.cluster.join()?;
        let device = Device::choose(&self.args.device)?;
        let problems = device.problems(self);
        ensure!(problems.is_empty(), problems.join("; "));
        let model = self.open_model(&self.locate(Files::Config)?).map_err(|it| anyhow::Error::msg(it.join("; ")))?;
        let files = &self.args.files;
        let text_folder = match (&files.tokenizer, files.tokenizer_revision.as_deref()) {
            (Some(tokenizer), revision) => locate(tokenizer, revision, Files::Text)?,
            (None, revision) => locate(self.args.model(), revision.or(files.revision.as_deref()), Files::Text)?,
        };
        Ok((device, model, text_folder))
    }

    /// The model, or every way in which its `config.json` contradicts the flags.
    fn open_model(&self, folder: &Path) -> Result<Model, Vec<String>> {
        let model = Model::open(folder).map_err(|error| vec![error.to_string()])?;
        let mut problems = Vec::new();
        match (model.program(self.layout(), 0), &self.args.files.quantization) {
            (Err(error), _) => problems.push(error.to_string()),
            (Ok(program), Some(method)) if !program.matrices.iter().any(|matrix| matrix.format.is_fp8()) => {
                problems.push(format!(
                    "--quantization {method}: this checkpoint is not FP8; drop the flag, or serve one that is"
                ));
            }
            _ => {}
        }
        if let ContextLength::Tokens(asked) = self.args.engine.max_model_len
            && asked > model.context_tokens()
        {
            problems
                .push(format!("--max-model-len is {asked}, but the model takes at most {}", model.context_tokens()));
        }
        if self.args.device.dtype == Dtype::Float16 && !is_float16(folder) {
            problems.push("--dtype float16 does not match this checkpoint; use auto".into());
        }
        if problems.is_empty() { Ok(model) } else { Err(problems) }
    }

    fn load_text(&self, folder: &Path) -> Result<TextModel> {
        let args = &self.args.text;
        let options = TextOptions {
            chat_template: self.chat_template.clone(),
            tool_format: args.tool_call_parser,
            reasoning: args.reasoning_parser,
            max_template_work: args.max_template_work,
        };
        let mut text = TextModel::load(folder, options)?;
        text.sampling_defaults = args.overridden(self.generation_config.as_ref().unwrap_or(&text.sampling_defaults));
        Ok(text)
    }

    fn sizes(&self, device: Device, model: &Model) -> Sizes {
        let (args, defaults) = (&self.args.engine, device.defaults());
        Sizes {
            max_num_seqs: args.max_num_seqs.unwrap_or(defaults.max_num_seqs),
            step_tokens: args.max_num_batched_tokens.unwrap_or(defaults.step_tokens),
            context_tokens: match args.max_model_len {
                ContextLength::Auto => model.context_tokens(),
                ContextLength::Tokens(tokens) => tokens,
            },
            draft_tokens: self.draft_tokens,
            step_deadline: Duration::from_secs(args.step_timeout.unwrap_or(defaults.step_timeout_s).into()),
        }
    }

    /// This node's ranks, once all nodes are known to serve the same model in the same way.
    fn open_ranks(&self, device: Device, model: &Model) -> Result<Vec<(Program, Watched<Weights>)>> {
        tracing::info!("loading {} ({})", self.args.model(), model.architecture());
        let (layout, spans_nodes) = (self.layout(), self.args.nodes.nnodes > 1);
        if spans_nodes {
            let (sizes, program) = (self.sizes(device, model), format!("{:?}", model.program(layout, 0)?));
            self.cluster.agree(&[
                ("--device", if device == Device::Cpu { "cpu" } else { "cuda" }.into()),
                ("--dtype float32", (self.args.device.dtype == Dtype::Float32).to_string()),
                ("--tensor-parallel-size", layout.ranks.to_string()),
                ("--enable-expert-parallel", layout.expert_parallel.to_string()),
                ("num_speculative_tokens", sizes.draft_tokens.to_string()),
                ("model", format!("{} {}", model.architecture(), digest(program.bytes()))),
                ("--max-model-len", sizes.context_tokens.to_string()),
                ("--max-num-seqs", sizes.max_num_seqs.to_string()),
                ("--max-num-batched-tokens", sizes.step_tokens.to_string()),
            ])?;
        }
        self.locate(Files::All)?;
        if layout.ranks > 1 {
            self.progress.start_watching();
        }
        let mut ranks = model.load(layout)?;
        if spans_nodes {
            // Any two trainings differ in their norms, which are quick to read.
            let (program, weights) = &ranks[0];
            let vectors = (0..program.vectors.len()).map(|id| weights.vector(VectorId(id)));
            let values = vectors.collect::<Result<Vec<_>, _>>()?.into_iter().flatten();
            self.cluster.agree(&[("weights", digest(values.flat_map(f32::to_le_bytes)))])?;
        }
        let mut own = Vec::from_iter(ranks.drain(self.cluster.own_ranks(layout.ranks)));
        Weights::share_reads(own.iter_mut().map(|(_, weights)| weights).collect());
        Ok(own.into_iter().map(|(program, weights)| (program, Watched(weights, self.progress.clone()))).collect())
    }

    fn start_engine(self: Arc<Self>, device: Device, model: &Model) -> Result<Engine> {
        let (ranks, sizes, setup) = (self.open_ranks(device, model)?, self.sizes(device, model), self.clone());
        let prefix_caching = !self.args.engine.no_enable_prefix_caching;
        let settings = octavo_engine::EngineSettings { prefix_caching, step_deadline: sizes.step_deadline };
        let engine = Engine::start(settings, move || setup.cluster.lead(device.start(ranks, sizes, &setup)?))?;
        self.progress.stop_watching();
        self.report_capacity(engine.capacity(), sizes.context_tokens)?;
        Ok(engine)
    }

    /// All that a node other than the first does.
    pub(super) fn follow(&self) -> Result<()> {
        let (device, model, _) = self.prepare()?;
        let sizes = self.sizes(device, &model);
        let executor = device.start(self.open_ranks(device, &model)?, sizes, self)?;
        // Freeing a stuck GPU's memory never returns, and the process is about to end.
        self.cluster.follow(Box::leak(executor), sizes.step_deadline)
    }

    /// When ranks that are loading have made no progress for too long.
    pub(super) async fn stalled(&self) -> anyhow::Error {
        self.progress.stalled(self.args.nodes.timeout()).await
    }

    fn report_capacity(&self, capacity: Capacity, context_wanted: usize) -> Result<()> {
        let Capacity { pages, page_tokens, max_num_seqs, step_tokens, context_tokens, .. } = capacity;
        if context_tokens < context_wanted {
            let fix = "give it more with --kv-cache-memory-bytes, --gpu-memory-utilization or --tensor-parallel-size";
            ensure!(
                matches!(self.args.engine.max_model_len, ContextLength::Auto),
                "--max-model-len is {context_wanted}, but the KV cache holds {context_tokens} tokens; lower the flag, or {fix}"
            );
            tracing::warn!(
                "the context is {context_tokens} tokens, not the model's {context_wanted}, since the KV cache holds no more; {fix}"
            );
        }
        let kv_tokens = pages * page_tokens;
        tracing::info!(
            "KV cache of {kv_tokens} tokens; context {context_tokens}, {max_num_seqs} requests at once, {step_tokens} tokens a step"
        );
        Ok(())
    }
}

fn digest(bytes: impl Iterator<Item = u8>) -> String {
    let mut hasher = DefaultHasher::new();
    bytes.for_each(|byte| hasher.write_u8(byte));
    format!("{:016x}", hasher.finish())
}

fn is_float16(folder: &Path) -> bool {
    let says_so = |config: &Config, key| config.required::<String>(key).is_ok_and(|dtype| dtype == "float16");
    Config::read(&folder.join("config.json"))
        .is_ok_and(|config| says_so(&config, "dtype") || says_so(&config, "torch_dtype"))
}
