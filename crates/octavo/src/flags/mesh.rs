//! The ways of spreading a model that give each rank a KV cache of its own: data and context parallelism.

use anyhow::{Result, ensure};
use octavo_ops::Mesh;

use super::values::count_up_to;

#[derive(clap::Args)]
#[command(next_help_heading = "Devices")]
pub(crate) struct MeshArgs {
    /// Run this many batches side by side, each on --tensor-parallel-size ranks, with the experts spread over all
    /// [short: -dp]
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = count_up_to(256))]
    data_parallel_size: usize,
    /// Divide each request's latent KV among this many of its tensor-parallel ranks; on GPUs, all of them [short: -dcp]
    #[arg(long, value_name = "RANKS", default_value_t = 1, value_parser = count_up_to(256))]
    decode_context_parallel_size: usize,
}

impl MeshArgs {
    pub(super) fn extend(&self, mesh: Mesh) -> Mesh {
        Mesh { dp: self.data_parallel_size, dcp: self.decode_context_parallel_size, ..mesh }
    }
}

pub(crate) fn check_mesh_on_gpus(Mesh { tp, dcp, .. }: Mesh) -> Result<()> {
    ensure!(
        dcp == 1 || dcp == tp,
        "on GPUs --decode-context-parallel-size must be 1 or all of --tensor-parallel-size {tp}, not {dcp}"
    );
    Ok(())
}

/// Checks that a mesh's groups divide each other and the nodes.
pub(crate) fn check_mesh(Mesh { dp, tp, dcp, .. }: Mesh, nnodes: usize) -> Result<()> {
    const MOST_RANKS: usize = 256;
    let up_to = |most: usize, works: &dyn Fn(usize) -> bool| {
        Vec::from_iter((1..=most).filter(|&it| works(it)).map(|it| it.to_string())).join(", ")
    };
    ensure!(
        dp * tp <= MOST_RANKS,
        "--data-parallel-size times --tensor-parallel-size is {}, but there can be at most {MOST_RANKS} ranks",
        dp * tp
    );
    ensure!(
        tp.is_multiple_of(dcp),
        "--decode-context-parallel-size {dcp} must divide --tensor-parallel-size {tp}; the sizes that work are {}",
        up_to(tp, &|dcp| tp.is_multiple_of(dcp))
    );
    ensure!(
        dp > 1 || tp.is_multiple_of(nnodes),
        "--tensor-parallel-size counts all nodes' ranks, so it must be a multiple of --nnodes {nnodes}"
    );
    let suits =
        |nnodes: usize| dp.is_multiple_of(nnodes) || nnodes.is_multiple_of(dp) && tp.is_multiple_of(nnodes / dp);
    ensure!(
        suits(nnodes),
        "with --nnodes {nnodes}, a node would hold neither whole data-parallel ranks nor an equal part of one; the \
         numbers of nodes that work are {}",
        up_to(dp * tp, &suits)
    );
    Ok(())
}

/// The flag that decides how many GPUs a mesh takes.
pub(crate) fn ranks_flag(mesh: Mesh) -> &'static str {
    match mesh {
        Mesh { dp: 1, .. } => "--tensor-parallel-size",
        Mesh { tp: 1, .. } => "--data-parallel-size",
        _ => "--data-parallel-size times --tensor-parallel-size",
    }
}
