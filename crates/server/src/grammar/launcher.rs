//! Starts workers. The first request for one starts this program again as the fork server, which indexes the vocabulary
//! once and forks a worker for each socket that it is sent.
//!
//! The server cannot fork by itself, since it has many threads and perhaps a GPU.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use octavo_text::{GrammarError, GrammarSetup, Grammars, TextModel};
use rlimit::Resource;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};

use super::{message, meter, worker};

/// The one argument of the fork server.
pub const GRAMMAR_COMMAND: &str = "grammar-workers";

/// llguidance recurses along a chain of rules, `$ref`s or properties.
const THREAD_STACK_BYTES: usize = 256 << 20;

pub(crate) enum Launcher {
    Processes(Mutex<Option<ForkServer>>),
    Threads(OnceLock<Arc<Result<Grammars, GrammarError>>>),
}

impl Launcher {
    pub(crate) fn new(processes: bool) -> Self {
        if processes { Self::Processes(Mutex::default()) } else { Self::Threads(OnceLock::new()) }
    }

    /// The socket of a new worker. It blocks.
    pub(super) fn launch(&self, text: &TextModel, vocabulary: usize) -> io::Result<UnixStream> {
        let setup = || GrammarSetup::new(text, vocabulary);
        let (ours, theirs) = UnixStream::pair()?;
        match self {
            Self::Processes(server) => {
                let mut server = server.lock().unwrap_or_else(PoisonError::into_inner);
                // One that has died is replaced.
                let forked = match server.as_mut().map(|server| server.fork(&theirs)) {
                    Some(Ok(forked)) => forked,
                    _ => server.insert(ForkServer::start(&setup())?).fork(&theirs)?,
                };
                forked.map_err(io::Error::other)?;
            }
            Self::Threads(grammars) => {
                let grammars = grammars.get_or_init(|| Arc::new(Grammars::new(setup()))).clone();
                let thread = std::thread::Builder::new().stack_size(THREAD_STACK_BYTES);
                thread.spawn(move || worker::serve(&grammars, &theirs))?;
            }
        }
        Ok(ours)
    }
}

/// Whether a worker was forked, or why not.
type Forked = Result<(), String>;

pub(crate) struct ForkServer {
    process: Child,
    socket: UnixStream,
}

impl ForkServer {
    /// It inherits the blocked SIGTERM and SIGINT, so a signal to the whole group leaves a drain its workers.
    fn start(setup: &GrammarSetup) -> io::Result<Self> {
        // This path leads to the running program even after an upgrade has replaced its file.
        let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let (socket, theirs) = UnixStream::pair()?;
        let process = Command::new(program)
            .arg0("octavo")
            .arg(GRAMMAR_COMMAND)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let mut server = Self { process, socket };
        server.socket.write_all(&message::frame(setup))?;
        Ok(server)
    }

    fn fork(&mut self, socket: &UnixStream) -> io::Result<Forked> {
        let sockets = [socket.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut enclosed = SendAncillaryBuffer::new(&mut space);
        enclosed.push(SendAncillaryMessage::ScmRights(&sockets));
        rustix::net::sendmsg(&self.socket, &[IoSlice::new(&[0])], &mut enclosed, SendFlags::empty())?;
        message::read(&mut self.socket)
    }
}

impl Drop for ForkServer {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

/// The fork server's life, which ends when the server closes its standard input.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn fork_grammar_workers() -> io::Result<()> {
    let mut server = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Anything but a socket fails here, and does not wait for input.
    server.local_addr()?;
    let grammars = Grammars::new(message::read(&mut server)?);
    // llguidance recurses along a chain of rules. The stack counts as memory, and so has that limit.
    let (_, most_stack) = Resource::STACK.get()?;
    Resource::STACK.set(most_stack, most_stack)?;
    Resource::CORE.set(0, 0)?;
    // SAFETY: ignoring a signal runs no code. It has the kernel reap the workers.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    while let Some(socket) = receive_socket(&server)? {
        // SAFETY: with one thread, no lock is held by a thread that the child lacks.
        let forked: Forked = match unsafe { libc::fork() } {
            0 => {
                // With both copies of this socket closed, the server sees it if the fork server dies.
                drop(server);
                // SAFETY: nothing here reads the standard input again.
                unsafe { libc::close(libc::STDIN_FILENO) };
                meter::start(&socket);
                drop(worker::serve(&grammars, &socket));
                // SAFETY: `_exit` has no preconditions. Destructors would only copy pages that are shared.
                unsafe { libc::_exit(0) }
            }
            -1 => Err(io::Error::last_os_error().to_string()),
            _ => Ok(()),
        };
        server.write_all(&message::frame(&forked))?;
    }
    Ok(())
}

fn receive_socket(server: &UnixStream) -> io::Result<Option<UnixStream>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut enclosed = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(server, &mut [IoSliceMut::new(&mut [0])], &mut enclosed, RecvFlags::empty())?;
    Ok(enclosed.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next().map(UnixStream::from),
        _ => None,
    }))
}
