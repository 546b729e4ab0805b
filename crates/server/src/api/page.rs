//! The page at `/`. It holds no data: it is a client of the other routes.

use axum::http::header;
use axum::response::{Html, IntoResponse};

/// The browser itself keeps the page from reaching any other server, and from being framed.
const POLICY: &str = "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; \
                      style-src 'unsafe-inline'; frame-ancestors 'none'";

pub(crate) async fn page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(include_str!("page.html")))
}
