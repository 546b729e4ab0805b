//! The page at `/`. It holds no data: it is a client of the other routes.

use axum::http::header;
use axum::response::{Html, IntoResponse};

/// The browser itself keeps the page from reaching any other server, and from being framed.
const POLICY: &str = "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; \
                      style-src 'unsafe-inline'; frame-ancestors 'none'";

/// One module, which ends in `status.js`'s endless loop.
const SCRIPT: &str = concat!(
    include_str!("dom.js"),
    include_str!("markdown.js"),
    include_str!("client.js"),
    include_str!("chat.js"),
    include_str!("status.js"),
);

pub(crate) async fn page() -> impl IntoResponse {
    let page = format!(include_str!("page.html"), style = include_str!("page.css"), script = SCRIPT);
    ([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(page))
}
