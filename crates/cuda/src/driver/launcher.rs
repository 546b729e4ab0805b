//! Runs launches on one GPU, directly or as a CUDA graph. It cannot compile, so it runs only what it has been given.

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::sys;

use super::cublaslt::CublasLt;
use super::function::Function;
use super::{Gpu, Kernel, Launch, NcclComm, Status};
use crate::error::Result;

const NOT_LOADED: &str = "start-up did not compile it, and nothing compiles while serving; please report this";

pub(crate) struct Launcher {
    /// For launches that a collective follows.
    pub(crate) nccl: Option<NcclComm>,
    /// Started by the first launch that needs it.
    cublaslt: Option<CublasLt>,
    gpu: Arc<Gpu>,
    functions: HashMap<Kernel, Function>,
}

impl Launcher {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Self {
        Self { nccl: None, cublaslt: None, gpu: gpu.clone(), functions: HashMap::new() }
    }

    pub(crate) fn has(&self, kernel: &Kernel) -> bool {
        self.functions.contains_key(kernel)
    }

    /// Loads the launch's kernel from its cubin, and fails unless the launch's arguments suit it.
    pub(crate) fn load(&mut self, launch: &Launch, cubin: &[u8]) -> Result<()> {
        if launch.gemm_before.is_some() && self.cublaslt.is_none() {
            self.cublaslt = Some(CublasLt::new()?);
        }
        let function = Function::load(&self.gpu, &launch.kernel, cubin)?;
        function.check_arguments(launch)?;
        self.functions.insert(launch.kernel.clone(), function);
        Ok(())
    }

    /// Queues the launches on the GPU's stream.
    pub(crate) fn run(&self, launches: &[Launch]) -> Result<()> {
        let stream = self.gpu.stream();
        // Nothing is known of how cuBLASLt's work ends, so no kernel overlaps it.
        let mut follows_cublaslt = false;
        for launch in launches {
            if let Some(gemm) = &launch.gemm_before {
                self.cublaslt.as_ref().ok_or_else(|| launch.failure(NOT_LOADED))?.queue(gemm, stream)?;
                follows_cublaslt = true;
            }
            if launch.grid.contains(&0) {
                continue;
            }
            let function = self.functions.get(&launch.kernel).ok_or_else(|| launch.failure(NOT_LOADED))?;
            function.launch(&self.gpu, launch, launch.pdl && !follows_cublaslt)?;
            follows_cublaslt = false;
            if let Some(collective) = launch.collective_after {
                self.nccl.ok_or_else(|| launch.failure("NCCL has not been joined"))?.queue(collective, stream)?;
            }
        }
        Ok(())
    }

    pub(crate) fn capture(&self, launches: &[Launch]) -> Result<Graph> {
        let stream = self.gpu.stream().0;
        let action = "capturing a CUDA graph";
        let mut graph = std::ptr::null_mut();
        let mut runnable = std::ptr::null_mut();
        let mode = match self.cublaslt {
            // The library may set itself up for a size that it has not met.
            Some(_) => sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            None => sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        };
        // SAFETY: the stream is live, the capture always ends, and the graph is not used after it is destroyed.
        unsafe {
            sys::cuStreamBeginCapture_v2(stream, mode).while_doing(action)?;
            let launched = self.run(launches);
            let ended = sys::cuStreamEndCapture(stream, &mut graph).while_doing(action);
            launched.and(ended)?;
            let status = sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0);
            sys::cuGraphDestroy(graph);
            status.while_doing(action)?;
        }
        Ok(Graph { runnable, gpu: self.gpu.clone() })
    }
}

/// A CUDA graph, ready to replay on its GPU's stream.
pub(crate) struct Graph {
    runnable: sys::CUgraphExec,
    gpu: Arc<Gpu>,
}

impl Graph {
    /// Does now what the first replay would otherwise do, which may wait for other work on the card.
    pub(crate) fn uploaded(self) -> Result<Self> {
        // SAFETY: both handles are live.
        unsafe { sys::cuGraphUpload(self.runnable, self.gpu.stream().0) }.while_doing("uploading a graph")?;
        self.gpu.stream().finish().map(|()| self)
    }

    pub(crate) fn replay(&self) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { sys::cuGraphLaunch(self.runnable, self.gpu.stream().0) }.while_doing("replaying a graph")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner; a replay that is still running goes on to its end.
        unsafe { sys::cuGraphExecDestroy(self.runnable) };
    }
}
