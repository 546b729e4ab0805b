//! How ranks exchange tensors.

use candle_core::{Device, Error, Result, Tensor};
use octavo_distributed::HostGroup;

/// The ranks of a tensor-parallel model. A lone rank has no [`HostGroup`].
#[derive(Default)]
pub(crate) struct Group(pub(crate) Option<HostGroup>);

impl Group {
    /// An all-gather: every rank's matrix, in the order of the ranks. All must have the same number of rows.
    pub(crate) fn gather(&self, own: &Tensor) -> Result<Vec<Tensor>> {
        let Some(host_group) = &self.0 else { return Ok(vec![own.clone()]) };
        let rows = own.dim(0)?;
        let values = own.flatten_all()?.to_vec1::<f32>()?;
        let parts = host_group.gather(bytemuck::cast_slice(&values).to_vec()).map_err(|error| Error::Msg(error.0))?;
        let matrix = |bytes: &[u8]| {
            let values: Vec<f32> = bytemuck::pod_collect_to_vec(bytes);
            let width = values.len() / rows.max(1);
            Tensor::from_vec(values, (rows, width), &Device::Cpu)
        };
        parts.iter().map(|part| matrix(part)).collect()
    }
}
