//! Patterns for the string formats that llguidance lacks or reads too loosely, and for patterns with look-ahead.

use llguidance::derivre::RegexBuilder;

/// Formats that say how a string is used, and that any string fits.
const ANY_STRING: [&str; 6] = ["binary", "directory-path", "file-path", "new-path", "password", "path"];
/// The formats that llguidance holds a string to.
const BUILT_IN: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];

/// No year 0, and 29 February only in leap years.
const DATE: &str = concat!(
    r"(?:(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-",
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)",
);
/// No leap second, which few parsers take.
const TIME: &str = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-](?:[01]\d|2[0-3]):[0-5]\d)";
/// The digits are few enough for Python's `timedelta`.
const DAYS: &str = r"(?:\d{1,5}Y(?:\d{1,6}M(?:\d{1,7}D)?)?|\d{1,6}M(?:\d{1,7}D)?|\d{1,7}D)";
const HOURS: &str = r"T(?:\d{1,5}H(?:\d{1,6}M(?:\d{1,8}S)?)?|\d{1,6}M(?:\d{1,8}S)?|\d{1,8}S)";
const OCTET: &str = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const PORT: &str = r"(?:[1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])";
const BASE64: &str = r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?";
const URI_CHARACTER: &str = r"(?:[\w.~!$&'()*+,;=:@-]|%[0-9A-Fa-f]{2})";

pub(super) enum Format {
    /// llguidance holds the string to it, or refuses it by name.
    Kept,
    Dropped,
    Pattern(String),
}

/// `is_spelled_out`: the schema also has a pattern or constants, as zod's have beside their own names for formats.
pub(super) fn format(name: &str, is_spelled_out: bool) -> Format {
    match pattern_of(name) {
        _ if is_spelled_out && BUILT_IN.contains(&name) => Format::Kept,
        _ if is_spelled_out || ANY_STRING.contains(&name) => Format::Dropped,
        Some(pattern) => Format::Pattern(pattern),
        None => Format::Kept,
    }
}

/// A pattern whose every match has the format, also by the stricter rules of Python's and JavaScript's parsers.
pub(super) fn pattern_of(format: &str) -> Option<String> {
    let hex = |count: usize| format!("[0-9a-fA-F]{{{count}}}");
    let ipv4 = ipv4();
    let path = format!("(?:/{URI_CHARACTER}*)*");
    let tail = format!(r"(?:\?(?:{URI_CHARACTER}|[/?])*)?(?:#(?:{URI_CHARACTER}|[/?])*)?");
    let uri = || {
        // Browsers read a host whose last label is a number as an address.
        let host = format!(r"(?:(?:[\w-]+\.)*[A-Za-z][\w-]*\.?|{ipv4}|\[{}\])", ipv6());
        let authority = format!(r"(?:[\w.~:%-]+@)?{host}(?::{PORT})?");
        format!(
            "(?:[A-Za-z][A-Za-z0-9+.-]*:(?://{authority}{path}|{URI_CHARACTER}+{path})|file://(?:/{URI_CHARACTER}*)+){tail}"
        )
    };
    let pattern = match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}[tT]{TIME}"),
        "duration" => format!(r"P(?:{DAYS}(?:{HOURS})?|{HOURS}|\d{{1,6}}W)"),
        "uri" | "iri" | "url" => uri(),
        "uri-reference" | "iri-reference" => format!(r"{}|(?:/?[\w.~-]+{path}|/)?{tail}", uri()),
        "json-pointer" => "(?:/(?:[^~/]|~[01])*)*".into(),
        "base64" | "byte" => BASE64.into(),
        "base64url" => BASE64.replace("+/", "_-"),
        "ipvanyaddress" => format!("{ipv4}|{}", ipv6()),
        "ipv4interface" => format!(r"{ipv4}/(?:[12]?\d|3[0-2])"),
        "uuid" => [8, 4, 4, 4, 12].map(hex).join("-"),
        _ => {
            let version = format.strip_prefix("uuid").filter(|version| matches!(version.as_bytes(), [b'1'..=b'8']))?;
            format!("{}-{}-{version}{}-[89abAB]{}-{}", hex(8), hex(4), hex(3), hex(3), hex(12))
        }
    };
    Some(format!("^(?:{pattern})$"))
}

/// As [`pattern_of`], also for the formats that llguidance knows only inside a JSON string.
pub(super) fn pattern_of_built_in(format: &str) -> Option<String> {
    const LABEL: &str = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,38}[A-Za-z0-9])?";
    match format {
        "ipv4" => Some(ipv4()),
        "ipv6" => Some(ipv6()),
        "hostname" => Some(format!(r"{LABEL}(?:\.{LABEL}){{0,5}}")),
        "email" => Some(format!(r"[\w+-]+(?:\.[\w+-]+)*@(?:{LABEL}\.){{1,4}}[A-Za-z]{{2,24}}")),
        _ => pattern_of(format),
    }
}

fn ipv4() -> String {
    format!(r"{OCTET}(?:\.{OCTET}){{3}}")
}

/// Eight groups, or at most seven around a `::`.
fn ipv6() -> String {
    const GROUP: &str = "[0-9a-fA-F]{1,4}";
    let groups = |least: usize, most: usize| match most {
        0 => String::new(),
        _ => {
            format!("(?:{GROUP}(?::{GROUP}){{{},{}}}){}", least.max(1) - 1, most - 1, if least == 0 { "?" } else { "" })
        }
    };
    let shortened: Vec<_> =
        (0..=7).map(|before| format!("{}::{}", groups(before, before), groups(0, 7 - before))).collect();
    format!("(?:{}|{})", groups(8, 8), shortened.join("|"))
}

/// Patterns with look-ahead that libraries write, each with one that lacks it and allows no more.
const EQUIVALENTS: [(&str, &str); 4] = [
    // zod's emoji. Unicode 17 took the symbols that are no emoji, such as dice, out of `Extended_Pictographic`.
    (
        r"^(?=[\s\S]*[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3])[\p{Extended_Pictographic}\p{Emoji_Component}]+$",
        r"^\p{Emoji_Component}*[\p{Emoji}\u20E3--[#*0-9]--\p{Emoji_Modifier}][\p{Emoji}\p{Emoji_Component}]*$",
    ),
    // zod 4.1's e-mail address.
    (
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        r"^([\w'+-]+\.)*[\w'+-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$",
    ),
    // zod's duration.
    (
        r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
        r"^P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)|(\d+Y)?(\d+M)?(\d+D)?T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S))$",
    ),
    // pydantic 2.12's `Decimal`.
    (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", r"^[+-]?(\d+\.?\d*|\.\d+)$"),
];

/// Patterns that a string matches all of only if it matches `pattern`, with such look-aheads as can be taken out.
pub(super) fn without_look_ahead(pattern: &str) -> Vec<String> {
    if let Some((_, equivalent)) = EQUIVALENTS.iter().find(|(known, _)| *known == pattern) {
        return vec![equivalent.to_string()];
    }
    let Some(mut rest) = pattern.strip_prefix('^') else { return vec![pattern.into()] };
    let mut patterns = Vec::new();
    while let Some(inside) = rest.strip_prefix("(?=")
        && let Some(end) = end_of_group(inside)
    {
        patterns.push(format!("^(?:{})", &inside[..end]));
        rest = &inside[end + 1..];
    }
    if rest.starts_with(['?', '*', '+', '{']) {
        return vec![pattern.into()];
    }
    patterns.push(format!("^{rest}"));
    patterns
}

/// The index of the `)` that closes the group in which `regex` begins.
fn end_of_group(regex: &str) -> Option<usize> {
    let (mut depth, mut in_class) = (0, false);
    let mut bytes = regex.bytes().enumerate();
    while let Some((index, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'[' | b']' => in_class = byte == b'[',
            _ if in_class => {}
            b'(' => depth += 1,
            b')' if depth == 0 => return Some(index),
            b')' => depth -= 1,
            _ => {}
        }
    }
    None
}

pub(super) fn compiles(pattern: &str) -> bool {
    RegexBuilder::new().mk_regex_for_serach(&llguidance::regex_to_lark(pattern, "dw")).is_ok()
}

/// A pattern that matches just this text.
pub(super) fn escape(text: &str) -> String {
    text.chars().map(|character| format!(r"\x{{{:x}}}", u32::from(character))).collect()
}
