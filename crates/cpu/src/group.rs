//! How ranks exchange tensors.

use std::sync::Arc;

use candle_core::{Device, Error, Result, Tensor};
use octavo_distributed::{HostGroup, NodeGroup};
use octavo_ops::{Mesh, Program, Rank};

/// A rank's place in the mesh, and its connections. Each all-gather gives the matrices in the order of the ranks.
pub(crate) struct Group {
    pub(crate) mesh: Mesh,
    /// Among all ranks.
    pub(crate) rank: usize,
    /// None for a group of one.
    tp_group: Option<HostGroup>,
    /// Only with data parallelism.
    all_ranks: Option<HostGroup>,
}

impl Group {
    /// One for each of this node's ranks. With data parallelism, no tensor-parallel group may span `nodes`.
    pub(crate) fn connect(programs: &[&Program], nodes: Option<Arc<dyn NodeGroup>>) -> Vec<Self> {
        let mesh = programs[0].mesh;
        let everyone = HostGroup::connect(programs.len(), nodes);
        let (tp_groups, all_ranks) = match mesh.dp {
            1 => (everyone, Vec::new()),
            _ => (programs.chunks(mesh.tp).flat_map(|group| HostGroup::connect(group.len(), None)).collect(), everyone),
        };
        let mut all_ranks = all_ranks.into_iter();
        let group = |(program, tp_group): (&&Program, _)| Self {
            mesh,
            rank: program.rank.index,
            tp_group: (mesh.tp > 1).then_some(tp_group),
            all_ranks: all_ranks.next(),
        };
        programs.iter().zip(tp_groups).map(group).collect()
    }

    pub(crate) fn dcp_rank(&self) -> Rank {
        self.mesh.dcp_rank(self.rank)
    }

    pub(crate) fn gather_tp(&self, own: &Tensor) -> Result<Vec<Tensor>> {
        gather(self.tp_group.as_ref(), own)
    }

    /// The whole tensor-parallel group must call it.
    pub(crate) fn gather_dcp(&self, own: &Tensor) -> Result<Vec<Tensor>> {
        let first = self.mesh.tp_rank(self.rank).index - self.dcp_rank().index;
        Ok(self.gather_tp(own)?[first..][..self.mesh.dcp].into())
    }

    pub(crate) fn gather_all(&self, own: &Tensor) -> Result<Vec<Tensor>> {
        gather(self.all_ranks.as_ref().or(self.tp_group.as_ref()), own)
    }
}

/// Each matrix travels with its shape, since ranks may differ in rows or in columns.
fn gather(group: Option<&HostGroup>, own: &Tensor) -> Result<Vec<Tensor>> {
    let Some(group) = group else { return Ok(vec![own.clone()]) };
    let shape: [usize; 2] = own.dims2()?.into();
    let values = own.flatten_all()?.to_vec1::<f32>()?;
    let parts = group.gather([bytemuck::bytes_of(&shape), bytemuck::cast_slice(&values)].concat());
    let matrix = |bytes: &[u8]| {
        let (shape, values) = bytes.split_at(size_of_val(&shape));
        let shape: [usize; 2] = bytemuck::pod_read_unaligned(shape);
        Tensor::from_vec(bytemuck::pod_collect_to_vec::<_, f32>(values), &shape, &Device::Cpu)
    };
    parts.map_err(|error| Error::Msg(error.0))?.iter().map(|part| matrix(part)).collect()
}
