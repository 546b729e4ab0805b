//! What the resolver and the kernels know about a GPU.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A GPU, or the share of one that a rank may use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub name: String,
    /// Compute capability: 90 for 9.0.
    pub capability: u32,
    pub sms: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    pub memory_bytes: usize,
    /// The capability of the GPU that really runs the kernels, where one stands in for this card.
    #[serde(skip)]
    pub stand_in: Option<u32>,
    /// Whether its machine has cuBLASLt.
    #[serde(skip)]
    pub has_cublaslt: bool,
}

/// For planning with no GPU: a short name, the driver's name, capability, SMs, KiB of shared memory and MiB of memory.
const KNOWN: [(&str, &str, u32, usize, usize, usize); 10] = [
    ("a100", "NVIDIA A100-SXM4-80GB", 80, 108, 163, 81_100),
    ("l40s", "NVIDIA L40S", 89, 142, 99, 45_400),
    ("h20", "NVIDIA H20", 90, 78, 227, 97_300),
    ("h100", "NVIDIA H100 80GB HBM3", 90, 132, 227, 81_000),
    ("h200", "NVIDIA H200", 90, 132, 227, 143_100),
    ("b200", "NVIDIA B200", 100, 148, 227, 182_600),
    ("gb200", "NVIDIA GB200", 100, 152, 227, 188_400),
    ("b300", "NVIDIA B300 SXM6 AC", 103, 148, 227, 274_100),
    ("gb300", "NVIDIA GB300", 103, 152, 227, 283_100),
    ("rtx-pro-6000", "NVIDIA RTX PRO 6000 Blackwell", 120, 188, 99, 97_200),
];

impl Card {
    /// Whether it has TMA, at least for a block's own shared memory.
    pub fn has_tma(&self) -> bool {
        self.capability >= 90
    }

    /// WGMMA came and went with Hopper.
    pub fn has_wgmma(&self) -> bool {
        self.capability == 90
    }

    /// Whether it has thread block clusters and TMA loads into them. Consumer Blackwell cards only emulate those loads.
    pub fn has_clusters(&self) -> bool {
        (90..120).contains(&self.capability)
    }

    /// Whether it converts to and from FP8 (E4M3) in hardware. Such a card's tensor cores multiply FP8 too.
    pub fn converts_fp8(&self) -> bool {
        self.capability >= 89
    }

    /// Whether it has tensor memory and tcgen05: true of the sm_100 family, unless a GPU without them stands in.
    pub fn has_tensor_memory(&self) -> bool {
        [self.capability, self.hardware()].iter().all(|capability| matches!(capability, 100 | 103))
    }

    /// The capability that kernels are compiled for.
    pub fn hardware(&self) -> u32 {
        self.stand_in.unwrap_or(self.capability)
    }

    /// The card to plan for when this GPU stands in for `other`: `other`'s instructions and shared memory, on at most
    /// this GPU's SMs.
    pub fn standing_in_for(&self, other: &Self) -> Result<Self, String> {
        let has_instructions = match other.capability {
            ..90 => self.capability >= other.capability,
            90 => self.has_wgmma(),
            _ => self.has_clusters() || (self.has_tma() && !other.has_clusters()),
        };
        if !has_instructions {
            return Err(format!("{self} lacks instructions that the plan of {} needs", other.name));
        }
        if self.shared_bytes < other.shared_bytes {
            return Err(format!("{self} has less shared memory than {}", other.name));
        }
        Ok(Self {
            name: format!("{} played by {}", other.name, self.name),
            capability: other.capability,
            sms: other.sms.min(self.sms),
            shared_bytes: other.shared_bytes,
            memory_bytes: self.memory_bytes,
            stand_in: Some(self.hardware()),
            has_cublaslt: self.has_cublaslt,
        })
    }

    /// The names that [`Self::named`] knows.
    pub fn names() -> impl Iterator<Item = &'static str> {
        KNOWN.into_iter().map(|card| card.0)
    }

    pub fn named(name: &str) -> Option<Self> {
        let (_, name, capability, sms, shared_kib, memory_mib) =
            KNOWN.into_iter().find(|card| card.0.eq_ignore_ascii_case(name))?;
        Some(Self {
            name: name.into(),
            capability,
            sms,
            shared_bytes: shared_kib << 10,
            memory_bytes: memory_mib << 20,
            stand_in: None,
            has_cublaslt: false,
        })
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gibibytes = self.memory_bytes as f64 / f64::from(1 << 30);
        write!(f, "{} (sm_{}, {} SMs, {gibibytes:.1} GiB)", self.name, self.capability, self.sms)
    }
}
