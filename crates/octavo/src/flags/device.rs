//! The choice of device and cards, and each device's defaults.

use anyhow::Result;

#[derive(clap::Args)]
#[command(next_help_heading = "Devices")]
pub(crate) struct DeviceArgs {
    /// `auto` takes the GPU if there is one
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    #[command(flatten)]
    pub(crate) cards: CardArgs,
    /// The precision of activations; float32 runs on the CPU
    #[arg(long, default_value = "auto")]
    pub(crate) dtype: Dtype,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Devices")]
pub(crate) struct CardArgs {
    /// The card of each of this node's ranks, such as 0,1; a card may repeat [default: the first ones]
    #[arg(long, visible_alias = "device-ids", value_name = "CARDS", value_delimiter = ',')]
    pub(crate) devices: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DeviceChoice {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Dtype {
    Auto,
    Bfloat16,
    #[value(alias = "half", hide = true)]
    Float16,
    #[value(alias = "float")]
    Float32,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Device {
    Cpu,
    Gpu,
}

/// The values of the flags that the user leaves out.
pub(super) struct DeviceDefaults {
    pub(super) max_num_seqs: usize,
    pub(super) step_tokens: usize,
    pub(super) step_timeout_s: u32,
}

impl DeviceArgs {
    /// The device, where the flags alone decide it.
    pub(crate) fn named(&self) -> Option<Device> {
        match self.device {
            DeviceChoice::Cpu => Some(Device::Cpu),
            DeviceChoice::Cuda => Some(Device::Gpu),
            DeviceChoice::Auto => (!self.cards.devices.is_empty()).then_some(Device::Gpu),
        }
    }

    pub(crate) fn choose(&self) -> Result<Device> {
        match self.named() {
            Some(device) => Ok(device),
            None if octavo_cuda::gpu_count()? > 0 => Ok(Device::Gpu),
            None => Ok(Device::Cpu),
        }
    }
}

impl CardArgs {
    pub(crate) fn first(&self) -> usize {
        self.devices.first().copied().unwrap_or(0)
    }

    /// The cards that were named, or else one for each of `ranks`.
    pub(crate) fn for_ranks(&self, ranks: usize) -> Vec<usize> {
        if self.devices.is_empty() { (0..ranks).collect() } else { self.devices.clone() }
    }
}

impl Device {
    pub(super) fn defaults(self) -> DeviceDefaults {
        match self {
            Self::Cpu => DeviceDefaults { max_num_seqs: 16, step_tokens: 512, step_timeout_s: 600 },
            Self::Gpu => DeviceDefaults { max_num_seqs: 256, step_tokens: 8192, step_timeout_s: 60 },
        }
    }
}
