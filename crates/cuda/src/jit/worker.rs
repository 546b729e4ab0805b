//! Both ends of a worker process, which is this program started again. It reads a JSON request from each line of its
//! input, and writes a line of JSON in reply.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The first argument of a worker process. The second is its role.
pub const WORKER_COMMAND: &str = "self-check";

const MOST_THREADS: usize = 16;
const EXIT_DEADLINE: Duration = Duration::from_secs(30);

/// A worker's end: answers requests until its standard input ends.
pub(crate) fn serve<Request: DeserializeOwned, Reply: Serialize>(
    mut answer: impl FnMut(Request) -> Reply,
) -> std::io::Result<()> {
    std::io::stdin().lines().try_for_each(|line| {
        let reply = answer(serde_json::from_str(&line?)?);
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&reply)?)
    })
}

/// The parent's end.
pub(crate) struct Worker<Request, Reply> {
    child: Option<Child>,
    requests: Sender<Request>,
    replies: Receiver<Reply>,
}

impl<Request: Serialize + Send + 'static, Reply: DeserializeOwned + Send + 'static> Worker<Request, Reply> {
    pub(crate) fn process(role: &str) -> std::io::Result<Self> {
        // This path leads to the running program even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        // A node has a worker for each GPU, and a thread on every core in each would pass a container's limit on tasks.
        command.env("RAYON_NUM_THREADS", rayon::current_num_threads().min(MOST_THREADS).to_string());
        let mut child = command.args([WORKER_COMMAND, role]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are pipes");
        // Tools that wrap a process, such as profilers, write lines of their own.
        let lines = BufReader::new(output).lines().map_while(Result::ok);
        let mut replies = lines.filter_map(|line| serde_json::from_str(&line).ok());
        Ok(Self::with(Some(child), move |request| {
            writeln!(input, "{}", serde_json::to_string(&request).ok()?).ok()?;
            replies.next()
        }))
    }

    /// A worker that is only a thread of this process.
    pub(crate) fn thread(mut answer: impl FnMut(Request) -> Reply + Send + 'static) -> Self {
        Self::with(None, move |request| Some(answer(request)))
    }

    /// A thread does the asking, so that the wait for a reply can have a deadline.
    fn with(child: Option<Child>, ask: impl FnMut(Request) -> Option<Reply> + Send + 'static) -> Self {
        let (requests, inbox) = mpsc::channel();
        let (outbox, replies) = mpsc::channel();
        std::thread::spawn(move || inbox.into_iter().map_while(ask).try_for_each(|reply| outbox.send(reply)));
        Self { child, requests, replies }
    }

    /// The error says why there was no reply.
    pub(crate) fn ask(&self, request: Request, deadline: Duration) -> Result<Reply, String> {
        // A worker that has ended takes no request, and its silence says so.
        let _ = self.requests.send(request);
        self.replies.recv_timeout(deadline).map_err(|error| match error {
            RecvTimeoutError::Timeout => format!("there was no answer in {deadline:?}"),
            RecvTimeoutError::Disconnected => "its process ended with no answer".into(),
        })
    }
}

/// The child's GPU memory is free once it has been waited for. One that is stuck in the driver is left behind.
impl<Request, Reply> Drop for Worker<Request, Reply> {
    fn drop(&mut self) {
        let Some(child) = &mut self.child else { return };
        let _ = child.kill();
        let killed = Instant::now();
        while matches!(child.try_wait(), Ok(None)) && killed.elapsed() < EXIT_DEADLINE {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
