//! Reads Harmony's messages. The models double channels, put markers inside names and leave markers out, so a header is
//! searched for what it says and nothing is refused.

use super::scan::{ObjectEnd, partial_suffix};
use super::{Delta, ToolSchemas};
use crate::dialect::harmony::{
    ANALYSIS, CALL, CHANNEL, COMMENTARY, CONSTRAIN, END, FINAL, MESSAGE, RETURN, ROLE, START,
};
use crate::dialect::{FUNCTIONS, MAX_NAME_BYTES, ReplyLayout, is_name};

/// Text with no `<|message|>` in so many bytes has left that out.
const MAX_HEADER_BYTES: usize = MAX_NAME_BYTES + 128;
const CLOSERS: [&str; 3] = [END, CALL, RETURN];
/// Where one message gives way to the next. A marker with nothing of a header after it is only being mentioned.
const BOUNDARIES: [&str; 9] = [
    "<|end|><|start|>",
    "<|call|><|start|>",
    "<|return|><|start|>",
    "<|end|><|channel|>",
    "<|end|>assistant",
    "<|start|>assistant",
    "<|channel|>analysis",
    "<|channel|>commentary",
    "<|channel|>final",
];

#[derive(Clone, Copy, PartialEq)]
enum Text {
    Reasoning,
    Preamble,
    Answer,
    /// A call's arguments that are no object.
    Arguments,
    /// What follows a call's object, or a call too many.
    Dropped,
}

#[derive(Clone, Copy)]
enum Place {
    Header,
    Body(Text),
    BeforeArguments,
    Object(ObjectEnd),
}

#[derive(Clone)]
pub(crate) struct HarmonyParser {
    layout: ReplyLayout,
    tools: ToolSchemas,
    place: Place,
    held: String,
    has_call: bool,
    /// Whether the last text reported was reasoning, and whether its message has ended.
    last_text: Option<(bool, bool)>,
}

impl HarmonyParser {
    pub(crate) fn new(layout: ReplyLayout, tools: ToolSchemas) -> Self {
        Self { layout, tools, place: Place::Header, held: String::new(), has_call: false, last_text: None }
    }

    /// Headers count as reasoning, as `<think>` tags do.
    pub(crate) fn is_reasoning(&self) -> bool {
        matches!(self.place, Place::Header | Place::Body(Text::Reasoning))
    }

    pub(crate) fn is_in_analysis(&self) -> bool {
        matches!(self.place, Place::Body(Text::Reasoning)) && !self.held.ends_with(END)
    }

    /// Whether the reply has come to its answer or its call.
    pub(crate) fn is_in_last_message(&self) -> bool {
        self.has_call || matches!(self.place, Place::Body(Text::Answer))
    }

    pub(crate) fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        self.held += text;
        while let Some(next) = self.advance(false, deltas) {
            self.place = next;
        }
    }

    pub(crate) fn finish(&mut self, ended_turn: bool, deltas: &mut Vec<Delta>) {
        let is_in_header = matches!(self.place, Place::Header)
            && (Header::read(&self.held, false).length > 0 || " to=".starts_with(&self.held));
        if is_in_header && !ended_turn {
            return;
        }
        while let Some(next) = self.advance(true, deltas) {
            self.place = next;
        }
        if matches!(self.place, Place::BeforeArguments) && ended_turn {
            Delta::Arguments("{}".into()).append_to(deltas);
        }
    }

    /// The next place, or none when more text is needed.
    fn advance(&mut self, is_last: bool, deltas: &mut Vec<Delta>) -> Option<Place> {
        match &mut self.place {
            Place::Header => self.header(is_last, deltas),
            &mut Place::Body(text) => self.body(text, is_last, deltas),
            Place::BeforeArguments => {
                self.held.drain(..self.held.len() - self.held.trim_start().len());
                Some(match self.held.chars().next()? {
                    '{' => Place::Object(ObjectEnd::default()),
                    '<' => {
                        Delta::Arguments("{}".into()).append_to(deltas);
                        Place::Body(Text::Dropped)
                    }
                    _ => Place::Body(Text::Arguments),
                })
            }
            Place::Object(end) => {
                let length = end.find(&self.held);
                Delta::Arguments(self.held.drain(..length.unwrap_or(self.held.len())).collect()).append_to(deltas);
                length.map(|_| Place::Body(Text::Dropped))
            }
        }
    }

    fn header(&mut self, is_last: bool, deltas: &mut Vec<Delta>) -> Option<Place> {
        let window = &self.held[..self.held.floor_char_boundary(MAX_HEADER_BYTES)];
        let end = CLOSERS.iter().chain([&MESSAGE]).filter_map(|marker| Some((window.find(marker)?, *marker))).min();
        let (header, length) = match end {
            Some((end, MESSAGE)) => (Header::read(&window[..end], true), Some(end + MESSAGE.len())),
            Some((end, _)) => (Header::read(&window[..end], false), None),
            None if is_last || self.held.len() >= MAX_HEADER_BYTES => (Header::read(window, false), None),
            None => return None,
        };
        // Other recipients are the built-in tools that the model was trained with, which are not here.
        let listed = |name: &&str| self.tools.0.contains_key(*name);
        let name = header.recipient.and_then(|name| name.strip_prefix(FUNCTIONS).or(Some(name).filter(listed)));
        let place = match (name.filter(|name| self.layout.tools.is_some() && is_name(name)), header.channel) {
            (Some(_), _) if self.has_call && self.layout.one_call => Place::Body(Text::Dropped),
            (Some(name), _) => {
                Delta::Call(name.into()).append_to(deltas);
                (self.has_call, self.last_text) = (true, None);
                Place::BeforeArguments
            }
            (None, Some(ANALYSIS)) => Place::Body(Text::Reasoning),
            (None, Some(COMMENTARY)) => Place::Body(Text::Preamble),
            (None, _) => Place::Body(Text::Answer),
        };
        self.held.drain(..length.unwrap_or(header.length));
        Some(place)
    }

    fn body(&mut self, text: Text, is_last: bool, deltas: &mut Vec<Delta>) -> Option<Place> {
        let without_closer = |text: &str| CLOSERS.iter().find_map(|it| text.strip_prefix(it)).unwrap_or(text).len();
        let boundary = BOUNDARIES.iter().filter_map(|boundary| self.held.find(boundary)).min();
        let undecided = BOUNDARIES.iter().map(|boundary| partial_suffix(&self.held, boundary)).max().unwrap_or(0);
        let (certain, rest) = self.held.split_at(boundary.unwrap_or(self.held.len() - undecided));
        let is_kept = is_last && boundary.is_none() && without_closer(rest) == rest.len();
        let certain = if is_kept { self.held.len() } else { certain.len() };
        let mut piece: String = self.held.drain(..certain).collect();

        if !piece.is_empty() && matches!(text, Text::Reasoning | Text::Preamble | Text::Answer) {
            let is_reasoning = text == Text::Reasoning;
            // Two messages of one kind reach the client as one text.
            if self.last_text.replace((is_reasoning, false)) == Some((is_reasoning, true)) {
                piece.insert(0, '\n');
            }
        }
        match text {
            Text::Reasoning => Delta::Reasoning(piece).append_to(deltas),
            Text::Preamble | Text::Answer => Delta::Content(piece).append_to(deltas),
            Text::Arguments => Delta::Arguments(piece).append_to(deltas),
            Text::Dropped => {}
        }
        boundary?;
        self.held.drain(..self.held.len() - without_closer(&self.held));
        self.last_text = self.last_text.map(|(is_reasoning, _)| (is_reasoning, true));
        Some(Place::Header)
    }
}

#[derive(Default)]
struct Header<'a> {
    channel: Option<&'static str>,
    recipient: Option<&'a str>,
    /// The bytes up to the end of its last known word.
    length: usize,
}

impl<'a> Header<'a> {
    /// If `text` is known to be all header, unknown words are skipped. Otherwise the first one begins the body.
    fn read(text: &'a str, is_all_header: bool) -> Self {
        let (mut header, mut rest, mut marker) = (Self::default(), text.trim_start(), None);
        while let Some(first) = rest.chars().next() {
            let last_marker = marker.take();
            marker = [START, CHANNEL, CONSTRAIN].into_iter().find(|marker| rest.starts_with(marker));
            let ends_word = |character: char| character.is_whitespace() || "<{".contains(character);
            let mut word = marker.unwrap_or(&rest[..rest.find(ends_word).unwrap_or(rest.len()).max(first.len_utf8())]);
            let channel = [ANALYSIS, COMMENTARY, FINAL].into_iter().find(|channel| word.starts_with(channel));
            if let (Some(CHANNEL), Some(channel)) = (last_marker, channel) {
                (header.channel, word) = (Some(channel), channel);
            } else if let Some(recipient) = word.strip_prefix("to=") {
                header.recipient = header.recipient.or(Some(recipient));
            } else {
                let is_word = last_marker.is_some() && first != '{';
                let is_known = is_word || marker.is_some() || word == "json" && header.recipient.is_some();
                if !(is_known || is_all_header || word == ROLE && header.length == 0) {
                    break;
                }
            }
            rest = rest[word.len()..].trim_start();
            header.length = text.len() - rest.len();
        }
        header
    }
}
