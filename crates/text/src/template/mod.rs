//! Jinja as transformers sets it up, so that a chat template renders to the same bytes.

mod json;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Value, ValueKind, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State};

pub(crate) use json::dumps;

const NAME: &str = "chat template";

pub(crate) struct Template(Environment<'static>);

impl Template {
    pub(crate) fn new(source: &str, max_work: u64) -> Result<Self, Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_auto_escape_callback(|_| AutoEscape::None);
        jinja.set_fuel(Some(max_work));
        // Debug information would copy a conversation into every error.
        jinja.set_debug(false);
        jinja.set_unknown_method_callback(python_method);
        jinja.add_filter("tojson", json::tojson);
        jinja.add_filter("string", |state: &State, value: &Value| match f64::try_from(value.clone()) {
            Ok(number) if value.is_number() && !value.is_integer() => Ok(json::float(number).into()),
            _ => minijinja::filters::string(state, value),
        });
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        jinja.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
        });
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
        });
        jinja.add_template_owned(NAME, clean(source))?;
        Ok(Self(jinja))
    }

    pub(crate) fn render(&self, variables: impl Into<Value>) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(variables)
    }
}

/// Jinja2 reads every line end as LF. A `generation` block marks text for training and renders as its body.
fn clean(source: &str) -> String {
    let mut source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for (tag, replacement) in [("generation", "if true"), ("endgeneration", "endif")] {
        for open in ["{% ", "{%- ", "{%", "{%-"] {
            for close in [" %}", " -%}", "%}", "-%}"] {
                source = source.replace(&format!("{open}{tag}{close}"), &format!("{open}{replacement}{close}"));
            }
        }
    }
    source
}

fn python_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), method) {
        (Some(text), "removeprefix") => Ok(text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()),
        (Some(text), "removesuffix") => Ok(text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()),
        (Some(text), "rsplit") => {
            let (separator, splits): (&str, Option<usize>) = from_args(args)?;
            let pieces = splits.map_or(usize::MAX, |splits| splits.saturating_add(1));
            let mut pieces: Vec<Value> = text.rsplitn(pieces, separator).map(Value::from).collect();
            pieces.reverse();
            Ok(pieces.into())
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
    }
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
