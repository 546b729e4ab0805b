//! This process's NIXL agent, on the UCX back end. It lasts as long as the process, and so does the memory that it registers.

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};

use octavo_protocol::HostRegion;

use super::api::{AgentConfig, Api, DRAM, IN_PROGRESS, Object, READ, Status};
use crate::{Result, TransferError, random_name};

const BACKEND: &CStr = c"UCX";
/// Traffic wakes NIXL's progress thread sooner. With the default of zero it would spin.
const PROGRESS_SLEEP_MICROSECONDS: u64 = 100_000;

/// Bytes to read from another agent's memory into this one's.
pub(crate) struct Piece {
    pub(crate) local: usize,
    pub(crate) remote: usize,
    pub(crate) bytes: usize,
}

/// Destroys one of NIXL's objects when it is dropped.
struct Owned(Object, unsafe extern "C" fn(Object) -> Status);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the object's only owner, and the function is its type's destructor.
        unsafe { (self.1)(self.0) };
    }
}

/// A read that has been posted.
pub(super) struct Posted {
    request: Owned,
    status: Status,
}

pub(crate) struct Agent {
    api: &'static Api,
    agent: Object,
}

// SAFETY: an agent is tied to no thread, and this type is not `Sync`, so its calls never overlap.
unsafe impl Send for Agent {}

/// NIXL has written its own reason to stderr.
fn check(status: Status, action: &str) -> Result<()> {
    if status < 0 { Err(TransferError(format!("NIXL cannot {action}"))) } else { Ok(()) }
}

fn create(action: &str, call: impl FnOnce(*mut Object) -> Status) -> Result<Object> {
    let mut object = null_mut();
    check(call(&mut object), action).map(|()| object)
}

impl Agent {
    pub(crate) fn start() -> Result<Self> {
        let api = Api::load()?;
        let name = CString::new(format!("octavo-{}", random_name())).expect("the name has no NUL");
        let config = AgentConfig {
            enable_prog_thread: true,
            num_workers: 1,
            pthr_delay_us: PROGRESS_SLEEP_MICROSECONDS,
            ..AgentConfig::default()
        };
        // SAFETY: all three pointers are to live values.
        let agent = create("start", |out| unsafe { (api.create_configured_agent)(name.as_ptr(), &config, out) })?;
        let (mut kinds, mut params) = (null_mut(), null_mut());
        // SAFETY: the agent is live, and the call writes only the last two arguments.
        let status = unsafe { (api.get_plugin_params)(agent, BACKEND.as_ptr(), &mut kinds, &mut params) };
        check(status, "find its UCX plug-in; install NIXL's whole package")?;
        let (_kinds, params) = (Owned(kinds, api.destroy_mem_list), Owned(params, api.destroy_params));
        // SAFETY: the agent and the parameters are live.
        let backend = |out| unsafe { (api.create_backend)(agent, BACKEND.as_ptr(), params.0, out) };
        create("start UCX; check UCX_TLS and UCX_NET_DEVICES", backend)?;
        Ok(Self { api, agent })
    }

    /// Lets agents that have this one's metadata read a host pool of `pages`, and lets this one read into it.
    pub(crate) fn register(&mut self, regions: &[HostRegion], pages: usize) -> Result<()> {
        const ACTION: &str = "register the host pool; for RDMA, raise the limit on locked memory";
        let Self { api, agent } = *self;
        // SAFETY: the call writes only `out`.
        let list = Owned(create(ACTION, |out| unsafe { (api.create_reg_dlist)(DRAM, out) })?, api.destroy_reg_dlist);
        for HostRegion { address, page_bytes, owner, .. } in regions {
            std::mem::forget(owner.clone());
            // SAFETY: the list is live, and the descriptor has no metadata to read.
            check(unsafe { (api.reg_dlist_add_desc)(list.0, *address, pages * page_bytes, 0, null(), 0) }, ACTION)?;
        }
        // SAFETY: the regions' owners have been leaked, so the memory stays mapped.
        check(unsafe { (api.register_mem)(agent, list.0, null_mut()) }, ACTION)
    }

    /// What another agent needs to reach this one and its registered memory.
    pub(crate) fn metadata(&mut self) -> Result<Vec<u8>> {
        let (mut start, mut length) = (null_mut(), 0);
        // SAFETY: the agent is live, and the call writes only the last two arguments.
        check(unsafe { (self.api.get_local_md)(self.agent, &mut start, &mut length) }, "describe itself")?;
        // SAFETY: NIXL has filled `length` bytes from `malloc`, and left them to its caller.
        unsafe {
            let metadata = std::slice::from_raw_parts(start.cast(), length).to_vec();
            libc::free(start);
            Ok(metadata)
        }
    }

    /// Gives the name of the agent that `metadata` describes.
    pub(super) fn add_peer(&mut self, metadata: &[u8]) -> Result<CString> {
        let mut name = null_mut();
        // SAFETY: the agent is live, and the call reads the slice and writes only `name`.
        let status =
            unsafe { (self.api.load_remote_md)(self.agent, metadata.as_ptr().cast(), metadata.len(), &mut name) };
        check(status, "connect to it; check UCX_TLS and UCX_NET_DEVICES")?;
        // SAFETY: NIXL has made the string with `strdup`, and left it to its caller.
        unsafe {
            let owned = CStr::from_ptr(name).to_owned();
            libc::free(name.cast());
            Ok(owned)
        }
    }

    pub(super) fn remove_peer(&mut self, peer: &CStr) {
        // SAFETY: the agent is live. The call fails harmlessly if NIXL has dropped the peer by itself.
        unsafe { (self.api.invalidate_remote_md)(self.agent, peer.as_ptr()) };
    }

    /// # Safety
    /// Nothing else may use the pieces' local bytes until [`Self::poll`] has given the read's end.
    pub(super) unsafe fn post_read(&mut self, peer: &CStr, pieces: &[Piece]) -> Result<Posted> {
        let Self { api, agent } = *self;
        let local = self.list(pieces.iter().map(|piece| (piece.local, piece.bytes)))?;
        let remote = self.list(pieces.iter().map(|piece| (piece.remote, piece.bytes)))?;
        // SAFETY: the objects are live, and NIXL refuses pieces that lie outside registered memory.
        let request =
            |out| unsafe { (api.create_xfer_req)(agent, READ, local.0, remote.0, peer.as_ptr(), out, null_mut()) };
        let request = Owned(create("begin the read", request)?, api.destroy_xfer_req);
        // SAFETY: the request is live, and the caller vouches for the bytes that it writes.
        let status = unsafe { (api.post_xfer_req)(agent, request.0, null_mut()) };
        Ok(Posted { request, status })
    }

    /// Gives a read's end, once. There is no way to stop one sooner: a request that is released goes on writing.
    pub(super) fn poll(&mut self, Posted { request, status }: &mut Posted) -> Option<Result<()>> {
        if *status == IN_PROGRESS {
            // SAFETY: the request has not been released, since that follows any other status.
            *status = unsafe { (self.api.get_xfer_status)(self.agent, request.0) };
        }
        (*status != IN_PROGRESS).then(|| {
            // SAFETY: the request's handle is live until it is dropped, and NIXL refuses to release one twice.
            unsafe { (self.api.release_xfer_req)(self.agent, request.0) };
            check(*status, "complete the read")
        })
    }

    fn list(&self, spans: impl Iterator<Item = (usize, usize)>) -> Result<Owned> {
        const ACTION: &str = "list the pages";
        let api = self.api;
        // SAFETY: the call writes only `out`.
        let list = Owned(create(ACTION, |out| unsafe { (api.create_xfer_dlist)(DRAM, out) })?, api.destroy_xfer_dlist);
        for (address, bytes) in spans {
            // SAFETY: the list is live, and the call only records the numbers.
            check(unsafe { (api.xfer_dlist_add_desc)(list.0, address, bytes, 0) }, ACTION)?;
        }
        Ok(list)
    }
}
