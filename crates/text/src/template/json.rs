//! Python's `json.dumps`, which is what `tojson` means in a chat template.

use minijinja::Error;
use minijinja::value::Kwargs;
use serde_json::Value;

use super::invalid;

pub(super) fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut writer = Writer::new(options.get("indent")?);
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        [writer.comma, writer.colon] = separators.try_into().map_err(|_| invalid("separators must be a pair"))?;
    }
    writer.ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut value = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    options.assert_all_used()?;
    writer.value(&value, 0);
    Ok(writer.text)
}

/// `tojson` with no options.
pub(crate) fn dumps(value: &Value) -> String {
    let mut writer = Writer::new(None);
    writer.value(value, 0);
    writer.text
}

struct Writer {
    text: String,
    indent: Option<u8>,
    comma: String,
    colon: String,
    ascii: bool,
}

impl Writer {
    fn new(indent: Option<u8>) -> Self {
        let comma = if indent.is_some() { "," } else { ", " };
        Self { text: String::new(), indent, comma: comma.into(), colon: ": ".into(), ascii: false }
    }

    fn value(&mut self, value: &Value, depth: usize) {
        match value {
            Value::Array(items) => self.container("[", items.iter().map(|item| (None, item)), "]", depth),
            Value::Object(map) => self.container("{", map.iter().map(|(key, item)| (Some(key), item)), "}", depth),
            Value::String(text) => self.string(text),
            other => match other.as_f64().filter(|_| other.is_f64()) {
                Some(number) => self.text += &float(number),
                None => self.text += &other.to_string(),
            },
        }
    }

    fn container<'a>(
        &mut self,
        open: &str,
        items: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Value)>,
        close: &str,
        depth: usize,
    ) {
        self.text += open;
        let count = items.len();
        for (index, (key, item)) in items.enumerate() {
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(key);
                self.text += &self.colon;
            }
            self.value(item, depth + 1);
            if index + 1 < count { self.text += &self.comma } else { self.new_line(depth) }
        }
        self.text += close;
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(' ', usize::from(indent) * depth));
        }
    }

    fn string(&mut self, text: &str) {
        for character in Value::from(text).to_string().chars() {
            if self.ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    self.text += &format!("\\u{unit:04x}");
                }
            } else {
                self.text.push(character);
            }
        }
    }
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
