//! The command line: `flags` reads it, and `commands` acts on it.

mod client;
mod commands;
mod flags;
mod logging;

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

use self::commands::{bench, chat, doctor, health, plan, serve, tune};

/// HTTP and tokenising gain nothing from more threads than this.
const MAX_WORKER_THREADS: usize = 16;

#[derive(Parser)]
#[command(
    version,
    about,
    after_help = "Examples:
  octavo serve                    a small model that runs on a laptop
  octavo serve ./my-checkpoint    a folder, or a Hugging Face id
  octavo chat                     talk to it"
)]
enum Command {
    /// Serve a model behind OpenAI's API
    Serve(Box<flags::ServeArgs>),
    /// Talk to a running server
    #[command(
        after_help = "Examples:\n  octavo chat\n  octavo chat --url http://127.0.0.1:8001 -q 'Name three rivers.'"
    )]
    Chat(Box<chat::ChatArgs>),
    /// Show the kernels and the memory that a model would use; needs no GPU and no weights
    Plan(Box<plan::PlanArgs>),
    /// Check the driver, the libraries and the GPU, and every kernel against the reference
    #[command(
        after_help = "Examples:\n  octavo doctor\n  octavo doctor --only deepgemm routing\n  octavo doctor --report b200.json"
    )]
    Doctor(doctor::DoctorArgs),
    /// Time a model's kernels on this GPU, and write the fastest to a config
    Tune(Box<tune::TuneArgs>),
    /// Measure speed
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Succeed if this container's server is ready
    Health(health::HealthArgs),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(octavo completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn main() {
    // The usual soft limit of 1,024 is fewer connections than a server or a benchmark needs. On failure it stays.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    state_thread_count();
    match run() {
        Ok(()) => exit(0),
        Err(error) => {
            logging::fatal(&format!("{error:#}"));
            exit(1)
        }
    }
}

fn run() -> Result<()> {
    let words =
        std::env::args_os().map(|word| word.into_string().map_err(|word| anyhow::anyhow!("{word:?} is not UTF-8")));
    let words: Vec<String> = words.collect::<Result<_>>()?;
    if let [_, command, role] = words.as_slice()
        && command == octavo_cuda::WORKER_COMMAND
    {
        return octavo_cuda::run_worker(role).context("only octavo itself starts this command; try `octavo doctor`");
    }
    if let [_, command] = words.as_slice()
        && command == octavo_server::GRAMMAR_COMMAND
    {
        // SAFETY: the process has one thread.
        return unsafe { octavo_server::fork_grammar_workers() }.context("only `octavo serve` starts this command");
    }
    // `serve` and `plan` also take vLLM's flags and spellings, so clap alone reads them only to show their help.
    if let [_, command, rest @ ..] = words.as_slice()
        && !rest.iter().any(|word| word == "-h" || word.starts_with("--help"))
    {
        match command.as_str() {
            "serve" => return serve::run(rest),
            "plan" => return plan::run(rest),
            _ => {}
        }
    }
    let command = Command::parse_from(words.into_iter().map(flags::respell));
    // The plans of the servers that `doctor` starts would bury its results.
    let is_doctor = matches!(command, Command::Doctor(_));
    logging::start(&if is_doctor { logging::LogArgs::only_warnings() } else { logging::LogArgs::default() });
    match command {
        Command::Serve(_) | Command::Plan(_) => Ok(Command::command().print_help()?),
        Command::Chat(args) => block_on(chat::run(*args)),
        Command::Health(args) => block_on(health::run(args)),
        Command::Tune(args) => tune::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Bench(bench) => bench::run(bench),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "octavo", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
    }
}

/// Ends the process with no destructors and no exit handlers, since CUDA's can wait for ever on a stuck card.
fn exit(status: i32) -> ! {
    logging::drain();
    let _ = std::io::stdout().flush();
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Runs a command on tokio, and does not wait for any blocking work that it leaves behind.
fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKER_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let result = runtime.block_on(command);
    runtime.shutdown_background();
    result
}

/// Reads a file, and drops the byte-order mark that some editors add.
fn read_text(path: &Path) -> Result<String> {
    let mut text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// Unless this variable is set, candle reads `/proc/cpuinfo` for every matrix multiplication, and starts a thread for
/// each of the host's cores however few a container may use. The value is the one that rayon would choose anyway.
fn state_thread_count() {
    const NAME: &str = "RAYON_NUM_THREADS";
    if std::env::var_os(NAME).is_none() {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        // SAFETY: `main` calls this before it starts any other thread.
        unsafe { std::env::set_var(NAME, threads.to_string()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commands_are_consistent() {
        Command::command().debug_assert();
    }
}
