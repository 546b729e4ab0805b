//! From a model's folder to each rank's [`Program`] and weights.
//!
//! `families` holds the models, each written once in the words of `builder`. `catalog` finds and checks the tensors
//! that they name, with `four_bit` for packed ones. `weights` gives a rank's share of them, a `piece` at a time, and
//! `reads` lets a node's ranks share each read.
//! `kv_scales` reads the scales of an FP8 KV cache.

mod builder;
mod catalog;
mod families;
mod four_bit;
mod kv_scales;
mod piece;
mod quantization;
mod reads;
mod rope;
mod ue8m0;
mod weights;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use octavo_checkpoint::{CheckpointError, Config, Tensors};
use octavo_ops::{Matrix, Mesh, Op, Program};
use rayon::prelude::*;

use crate::builder::{Builder, BuiltRank};
use crate::catalog::Catalog;
use crate::families::ModelFamily;
use crate::quantization::DeclaredFormats;
use crate::ue8m0::InexactScales;
pub use crate::weights::Weights;

/// The largest size of a group that an error suggests.
const MAX_SUGGESTED_RANKS: usize = 64;
/// Far above any real layer's experts together, and low enough that the bytes of a whole model cannot overflow.
const MAX_MATRIX_VALUES: usize = 1 << 40;

/// How a model is spread over a group of devices, and whether it drafts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub mesh: Mesh,
    /// Include the MTP (multi-token prediction) layer.
    pub draft: bool,
}

impl Default for Layout {
    fn default() -> Self {
        Self::tensor_parallel(1)
    }
}

impl Layout {
    /// With no MTP layer.
    pub fn tensor_parallel(tp: usize) -> Self {
        Self { mesh: Mesh::tensor_parallel(tp), draft: false }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// The model cannot be spread over that many ranks.
    #[error("{0}")]
    Indivisible(String),
}

type Result<T> = std::result::Result<T, ModelError>;

/// A model whose `config.json` has been read and is served.
#[derive(Debug)]
pub struct Model {
    folder: PathBuf,
    config: Config,
    family: &'static ModelFamily,
    formats: DeclaredFormats,
    context_tokens: usize,
}

impl Model {
    pub fn open(folder: &Path) -> Result<Self> {
        Self::with_config(folder, Config::read(&folder.join("config.json"))?)
    }

    /// As [`Self::open`], with `config` in place of the folder's own.
    pub fn with_config(folder: &Path, config: Config) -> Result<Self> {
        let family = ModelFamily::of(&config)?;
        let config = family.text_config(config)?;
        Ok(Self {
            folder: folder.into(),
            family,
            formats: DeclaredFormats::declared(folder, &config)?,
            context_tokens: config.size("max_position_embeddings")?,
            config,
        })
    }

    /// The architecture's name in `config.json`, such as `DeepseekV3ForCausalLM`.
    pub fn architecture(&self) -> &'static str {
        self.family.architecture
    }

    /// The longest sequence that the model was made for.
    pub fn context_tokens(&self) -> usize {
        self.context_tokens
    }

    /// One rank's program from `config.json` alone, which is taken at its word for the weights' formats.
    pub fn program(&self, layout: Layout, rank: usize) -> Result<Program> {
        let catalog = Catalog::new(&self.formats, None);
        Ok(self.build(catalog, layout, rank).map_err(|error| self.with_advice(error, catalog, layout))?.program)
    }

    /// Whether [`Self::load_for_block_scaling`] can find more than [`Self::load`] does.
    pub fn declares_ue8m0(&self) -> bool {
        self.formats.has_ue8m0_activations
    }

    /// Every rank's program and weights. Only the files' headers are read, and each tensor in them is checked. So no
    /// matrix whose scales are stored as floats counts as microscaled.
    pub fn load(&self, layout: Layout) -> Result<Vec<(Program, Weights)>> {
        self.load_with(layout, |tensors| Ok(InexactScales::all_in_floats(tensors)))
    }

    /// As [`Self::load`], but those scales are read too, since they may all be powers of two.
    pub fn load_for_block_scaling(&self, layout: Layout) -> Result<Vec<(Program, Weights)>> {
        self.load_with(layout, InexactScales::find)
    }

    fn load_with(
        &self,
        layout: Layout,
        inexact_in: fn(&Tensors) -> Result<InexactScales>,
    ) -> Result<Vec<(Program, Weights)>> {
        let tensors = Tensors::open(&self.folder)?;
        let inexact_scales = if self.declares_ue8m0() { inexact_in(&tensors)? } else { InexactScales::default() };
        let catalog = Catalog::new(&self.formats, Some((&tensors, &inexact_scales)));
        let first = self.build(catalog, layout, 0).map_err(|error| self.with_advice(error, catalog, layout))?;
        let others: Vec<_> =
            (1..layout.mesh.ranks()).into_par_iter().map(|rank| self.build(catalog, layout, rank)).collect();
        let ranks: Vec<BuiltRank> = std::iter::once(Ok(first)).chain(others).collect::<Result<_>>()?;

        let used: HashSet<&str> = ranks.iter().flat_map(|rank| rank.weights.tensor_names()).collect();
        catalog::refuse_unexplained(&tensors, &used, &ranks[0].skipped, self.architecture())?;
        Ok(ranks.into_iter().map(|rank| (rank.program, rank.weights)).collect())
    }

    fn build(&self, catalog: Catalog<'_>, layout: Layout, rank: usize) -> Result<BuiltRank> {
        let ranks = layout.mesh.ranks();
        if rank >= ranks {
            return Err(ModelError::Indivisible(format!("a group of {ranks} has no rank {rank}")));
        }
        let built = (self.family.build)(&self.config, Builder::new(&self.config, catalog, layout, rank)?)?;
        if layout.draft && built.program.draft.is_none() {
            let problem = "is absent or zero: the model has no draft layer, so serve it without --speculative-config";
            return Err(self.config.error("num_nextn_predict_layers", problem).into());
        }
        let no_dcp = built.program.ops.iter().find_map(|op| match op {
            Op::Gqa(_) | Op::CompressedMqa(_) => Some("which has no latent attention (MLA)"),
            Op::Mla(op) if op.sparse.is_some() => Some("whose indexer needs a whole context on each rank"),
            _ => None,
        });
        if let Some(reason) = no_dcp.filter(|_| layout.mesh.dcp > 1) {
            let problem =
                format!("names {}, {reason}; serve it without --decode-context-parallel-size", self.architecture());
            return Err(self.config.error("architectures", problem).into());
        }
        for &Matrix { experts, rows, cols, .. } in &built.program.matrices {
            if (experts * rows).saturating_mul(cols) > MAX_MATRIX_VALUES {
                let problem = format!(
                    "and the other sizes imply weights of the shape {:?}, which no device holds; restore the model's own",
                    [experts, rows, cols]
                );
                return Err(self.config.error("hidden_size", problem).into());
            }
        }
        Ok(built)
    }

    /// Adds the layouts that would work to an error about one that does not.
    fn with_advice(&self, error: ModelError, catalog: Catalog<'_>, layout: Layout) -> ModelError {
        let ModelError::Indivisible(problem) = error else { return error };
        let mesh = layout.mesh;
        let divides =
            |mesh| !matches!(self.build(catalog, Layout { mesh, ..layout }, 0), Err(ModelError::Indivisible(_)));
        let sizes = |with: &(dyn Fn(usize) -> Mesh + Sync)| {
            let sizes = (1..=MAX_SUGGESTED_RANKS).into_par_iter().filter(|&size| divides(with(size)));
            sizes.map(|size| size.to_string()).collect::<Vec<_>>().join(", ")
        };
        let mut advice = if mesh.dp > 1 && divides(Mesh { dp: 1, ..mesh }) {
            format!("{problem}; the data-parallel sizes that work are {}", sizes(&|dp| Mesh { dp, ..mesh }))
        } else {
            let with_no_dp = if mesh.dp > 1 { " with no data parallelism" } else { "" };
            let sizes = sizes(&|tp| Mesh { tp, dp: 1, ..mesh });
            format!("{problem}; the tensor-parallel sizes that work{with_no_dp} are {sizes}")
        };
        if mesh.ranks() > 0 && divides(Mesh { expert_parallel: true, ..mesh }) {
            let size = if mesh.dp > 1 { mesh.dp } else { mesh.tp };
            advice += &format!(", or {size} with --enable-expert-parallel");
        }
        ModelError::Indivisible(advice)
    }
}
