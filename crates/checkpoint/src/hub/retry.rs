//! Which failed requests are made again, and after how long.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use backon::{BackoffBuilder, BlockingRetryable, ExponentialBuilder};
use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};

pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
pub(super) const FEW_RETRIES: usize = 3;
pub(super) const MANY_RETRIES: usize = 10;

/// Why one request failed.
pub(super) struct Failure {
    pub(super) cause: String,
    pub(super) status: Option<StatusCode>,
    pub(super) outlook: Outlook,
}

/// Whether the same request may yet succeed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outlook {
    Hopeless,
    /// A refusal or wrong bytes: now and then a slip, but mostly the same the next time.
    Doubtful,
    Passing,
    /// The server said when to come back.
    After(Duration),
}

impl Failure {
    pub(super) fn new(outlook: Outlook, cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), status: None, outlook }
    }

    pub(super) fn of_reply(status: StatusCode, headers: &HeaderMap) -> Self {
        let outlook = match status.as_u16() {
            401 | 403 => Outlook::Doubtful,
            408 | 429 | 500.. => asked_wait(status, headers).map_or(Outlook::Passing, Outlook::After),
            _ => Outlook::Hopeless,
        };
        Self { cause: format!("HTTP {status}"), status: Some(status), outlook }
    }
}

/// `Retry-After` is seconds or a date. Hugging Face's own limiter gives the seconds as `t` in `RateLimit`.
fn asked_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |date| httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).ok();
    if let Some(value) = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()) {
        return seconds(value).or_else(|| until(value));
    }
    let limit = headers.get("ratelimit").filter(|_| status == StatusCode::TOO_MANY_REQUESTS)?.to_str().ok()?;
    limit.split(';').find_map(|part| seconds(part.trim().strip_prefix("t=")?))
}

#[derive(Clone, Copy)]
pub(super) struct Patience {
    first_pause: Duration,
    retries: usize,
    longest_asked_wait: Duration,
}

impl Patience {
    /// For what start-up cannot do without. The hub counts requests in windows of five minutes.
    pub(super) fn full(first_pause: Duration) -> Self {
        Self { first_pause, retries: MANY_RETRIES, longest_asked_wait: Duration::from_secs(300) }
    }

    /// For when the cache holds something to go on with.
    pub(super) fn brief(self) -> Self {
        Self { retries: FEW_RETRIES, longest_asked_wait: Duration::from_secs(5), ..self }
    }

    pub(super) fn retry<T>(self, what: &str, request: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        let pauses = ExponentialBuilder::new().with_min_delay(self.first_pause).with_max_delay(LONGEST_PAUSE);
        let asked = Mutex::new(Duration::ZERO);
        let asked = || asked.lock().expect("nothing panics with this lock");
        let mut doubts = 0;
        request
            .retry(pauses.with_max_times(self.retries).with_jitter().build().map(|pause| pause + *asked()))
            .when(|failure| {
                *asked() = if let Outlook::After(wait) = failure.outlook { wait } else { Duration::ZERO };
                doubts += usize::from(failure.outlook == Outlook::Doubtful);
                failure.outlook != Outlook::Hopeless && doubts <= FEW_RETRIES && *asked() <= self.longest_asked_wait
            })
            .notify(|failure, pause| tracing::info!("{what}: {}; trying again in {pause:.1?}", failure.cause))
            .call()
            .map_err(|failure| match failure.outlook {
                Outlook::After(wait) => Failure {
                    cause: format!("{}, and a wait of {} s is asked", failure.cause, wait.as_secs()),
                    ..failure
                },
                _ => failure,
            })
    }
}
