//! The Responses API's kinds of tools. The model sees each as a plain function, and its calls are turned back.

use std::collections::{HashMap, HashSet};

use octavo_text::{Tool, lark_to_regex};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::error::{ApiError, Result};
use crate::request::{JsonObject, parse, pass_over, refuse, type_of};

/// How the types of the tools that OpenAI's own servers run begin, and those of the items that they leave.
const HOSTED: [&str; 7] =
    ["web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock", "programmatic_tool_calling"];
pub(super) const TOOL_SEARCH: &str = "tool_search";
const MAX_NAMESPACE_BYTES: usize = 128;
/// Of all the regular expressions that a request's Lark grammars come to.
const MAX_FLATTENED_BYTES: usize = 1 << 20;

pub(super) fn is_hosted(kind: &str) -> bool {
    HOSTED.iter().any(|start| kind.starts_with(start))
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum ResponseTool {
    Function {
        name: String,
        description: Option<String>,
        #[schema(value_type = Option<Object>)]
        parameters: Option<JsonObject>,
        strict: Option<bool>,
        defer_loading: Option<bool>,
    },
    /// Takes one text.
    Custom { name: String, description: Option<String>, format: Option<InputFormat>, defer_loading: Option<bool> },
    Namespace {
        name: String,
        description: Option<String>,
        #[schema(value_type = Vec<Object>)]
        tools: Vec<Value>,
    },
    /// Offered if its `execution` is `client`.
    ToolSearch {
        execution: Option<String>,
        description: Option<String>,
        #[schema(value_type = Option<Object>)]
        parameters: Option<JsonObject>,
    },
    #[serde(other, skip_serializing)]
    Other,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum InputFormat {
    Text,
    /// The model is shown it and held to it. No rule of a Lark grammar may refer to itself.
    Grammar {
        syntax: GrammarSyntax,
        definition: String,
    },
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum GrammarSyntax {
    Lark,
    Regex,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ToolKind {
    Function,
    Custom,
    Search,
}

/// A tool as the client knows it.
#[derive(Clone, PartialEq)]
pub(super) struct Origin {
    pub kind: ToolKind,
    pub namespace: Option<String>,
    pub name: String,
}

/// Tools by the names that the model knows.
#[derive(Default)]
pub(super) struct Origins(HashMap<String, Origin>);

impl Origins {
    /// A name that the model made up is reported as a function's, for the client to refuse.
    pub(super) fn of(&self, name: String) -> Origin {
        self.0.get(&name).cloned().unwrap_or(Origin { kind: ToolKind::Function, namespace: None, name })
    }
}

pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

pub(super) fn custom_arguments(input: &str) -> String {
    format!(r#"{{"input": {}}}"#, json!(input))
}

/// Arguments that are not one text reach the client as they were written.
pub(super) fn custom_input(arguments: &str) -> String {
    let object: JsonObject = serde_json::from_str(arguments).unwrap_or_default();
    let input = object.get("input").or(object.values().next().filter(|_| object.len() == 1));
    input.and_then(Value::as_str).unwrap_or(arguments).into()
}

#[derive(Default)]
pub(super) struct Toolbox {
    pub tools: Vec<Tool>,
    pub origins: Origins,
    /// The tools that the head of the prompt leaves out.
    pub deferred: HashSet<String>,
    flattened_bytes: usize,
}

impl Toolbox {
    pub(super) fn new(tools: Vec<Value>) -> Result<Self> {
        let mut toolbox = Self::default();
        for (tool, is_deferred) in toolbox.read(tools, None, "tools")? {
            toolbox.deferred.extend(is_deferred.then(|| tool.name.clone()));
            toolbox.tools.push(tool);
        }
        // With no search, the model could never find a deferred tool.
        if !toolbox.origins.0.values().any(|origin| origin.kind == ToolKind::Search) {
            toolbox.deferred.clear();
        }
        Ok(toolbox)
    }

    /// Adds tools in the midst of a conversation, and describes them for that place, so that what precedes it stays cached.
    pub(super) fn load(&mut self, tools: Vec<Value>, path: &str, known: &mut HashSet<String>) -> Result<String> {
        let mut text = String::from("These tools are available to you.\n");
        for (tool, _) in self.read(tools, None, path)? {
            text.extend(["\n", &tool.describe()]);
            if known.insert(tool.name.clone()) {
                self.deferred.insert(tool.name.clone());
                self.tools.push(tool);
            }
        }
        Ok(text)
    }

    /// Each tool, and whether it asks to be deferred.
    fn read(&mut self, values: Vec<Value>, namespace: Option<&str>, path: &str) -> Result<Vec<(Tool, bool)>> {
        let mut read = Vec::new();
        for (index, value) in values.into_iter().enumerate() {
            let path = format!("{path}[{index}]");
            let type_name = type_of(&value).unwrap_or_default().to_owned();
            let (kind, mut tool, defer_loading) = match parse(&path, value)? {
                ResponseTool::Function { name, description, parameters, strict, defer_loading } => {
                    let tool = Tool { name, description, parameters, strict: strict == Some(true), ..Tool::default() };
                    (ToolKind::Function, tool, defer_loading)
                }
                ResponseTool::Custom { name, description, format, defer_loading } => {
                    (ToolKind::Custom, self.custom_tool(name, description, format, &path)?, defer_loading)
                }
                ResponseTool::ToolSearch { execution, description, parameters }
                    if execution.as_deref() == Some("client") =>
                {
                    (
                        ToolKind::Search,
                        Tool { name: TOOL_SEARCH.into(), description, parameters, ..Tool::default() },
                        None,
                    )
                }
                ResponseTool::Namespace { name, description, tools } => {
                    if namespace.is_some() || name.len() > MAX_NAMESPACE_BYTES {
                        let problem = format!(
                            "a namespace lies in no other, and has a name of at most {MAX_NAMESPACE_BYTES} bytes"
                        );
                        return Err(ApiError::invalid(path, problem));
                    }
                    let mut members = self.read(tools, Some(&name), &format!("{path}.tools"))?;
                    if let (Some((first, _)), Some(about)) = (members.first_mut(), description) {
                        let own = first.description.take().unwrap_or_default();
                        first.description = Some(format!("{own}\n\nOn all the tools of {name}: {about}"));
                    }
                    read.extend(members);
                    continue;
                }
                _ if is_hosted(&type_name) || type_name == TOOL_SEARCH => {
                    pass_over("hosted tool", &type_name);
                    continue;
                }
                _ => {
                    let advice = "only OpenAI's models know it, so describe it as a `function` or a `custom` tool";
                    return Err(refuse(format!("{path}.type"), "tool type", &type_name, advice));
                }
            };
            let origin = Origin { kind, namespace: namespace.map(Into::into), name: tool.name };
            tool.name = flat_name(namespace, &origin.name);
            if *self.origins.0.entry(tool.name.clone()).or_insert_with(|| origin.clone()) != origin {
                let problem = format!("the model would know this tool and another as `{}`; rename one", tool.name);
                return Err(ApiError::invalid(path, problem));
            }
            read.push((tool, defer_loading == Some(true)));
        }
        Ok(read)
    }

    fn custom_tool(
        &mut self,
        name: String,
        description: Option<String>,
        format: Option<InputFormat>,
        path: &str,
    ) -> Result<Tool> {
        const ABOUT: &str = "The tool's whole input, as plain text.";
        let Some(InputFormat::Grammar { syntax, definition }) = format else {
            return Ok(Tool { name, description, parameters: one_input("description", ABOUT), ..Tool::default() });
        };
        let (syntax, regex) = match syntax {
            GrammarSyntax::Regex => ("regex", definition.clone()),
            GrammarSyntax::Lark => {
                let regex = lark_to_regex(&definition, MAX_FLATTENED_BYTES - self.flattened_bytes)
                    .map_err(|error| ApiError::invalid(format!("{path}.format.definition"), error))?;
                self.flattened_bytes += regex.len();
                ("lark", regex)
            }
        };
        let parameters =
            one_input("description", &format!("{ABOUT} It must follow this {syntax} grammar:\n{definition}"));
        let enforced_parameters = one_input("pattern", &format!("^(?:{regex})$"));
        Ok(Tool { name, description, parameters, strict: true, enforced_parameters })
    }
}

/// The parameters of a custom tool, whose string has this one keyword.
fn one_input(keyword: &str, value: &str) -> Option<JsonObject> {
    let input = json!({"type": "string", keyword: value});
    json!({"type": "object", "properties": {"input": input}, "required": ["input"]}).as_object().cloned()
}
