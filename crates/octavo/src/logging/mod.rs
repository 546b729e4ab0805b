//! The log, on stderr: text for people, or one JSON object a line.

mod writer;

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use tracing_subscriber::EnvFilter;

use self::writer::LogWriter;
pub(crate) use self::writer::{drain, dropped_lines, stop_blocking};

static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Level {
    #[value(alias = "critical")]
    Error,
    #[value(alias = "warn")]
    Warning,
    #[default]
    Info,
    #[value(alias = "trace")]
    Debug,
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Log")]
pub(crate) struct LogArgs {
    /// Text, or one JSON object a line
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t)]
    log_format: Format,
    /// The least severe lines to show. RUST_LOG outranks it
    #[arg(long, value_name = "LEVEL", value_enum, default_value_t, ignore_case = true, env = "VLLM_LOGGING_LEVEL")]
    log_level: Level,
}

impl LogArgs {
    pub(crate) fn only_warnings() -> Self {
        Self { log_level: Level::Warning, ..Self::default() }
    }
}

pub(crate) fn start(args: &LogArgs) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| match args.log_level {
        Level::Error => EnvFilter::new("error"),
        Level::Warning => EnvFilter::new("warn"),
        // A target matches by its prefix, so these cover all of our crates and none of the libraries.
        Level::Info => EnvFilter::new("warn,octavo=info"),
        Level::Debug => EnvFilter::new("warn,octavo=debug"),
    });
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| LogWriter);
    IS_JSON.store(args.log_format == Format::Json, Ordering::Relaxed);
    match args.log_format {
        Format::Json => log.json().flatten_event(true).init(),
        Format::Text => {
            let coloured = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
            log.with_target(false).with_ansi(coloured).init();
        }
    }
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|panic| {
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            tracing::error!("internal error at {place}: {}", panic.payload_as_str().unwrap_or("no message"));
            // The panic may end the process.
            drain();
        }));
    }
}

/// Says why the process is about to end, in the log's last line.
pub(crate) fn fatal(message: &str) {
    writer::silence_other_threads();
    if IS_JSON.load(Ordering::Relaxed) {
        tracing::error!("{message}");
    } else {
        let _ = LogWriter.write_all(format!("error: {message}\n").as_bytes());
    }
}
