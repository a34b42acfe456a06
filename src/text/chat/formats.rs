//! How a model writes tool calls and reasoning. One description drives the parser, the grammar, and
//! the calls that Kiln writes into a prompt.
//!
//! The description is derived from what the model's template renders. The tables here hold only
//! what no rendering shows, in the notation of [`super::pattern`].

use super::pattern::from_notation;

/// The alternative spellings of one marker, with the usual one first.
pub type Spellings = Vec<String>;

/// The markers around tool calls. A sequence of calls reads: `first` NAME `after_name` ARGUMENTS
/// `after_arguments`, then for each further call `next` NAME `after_name` ARGUMENTS
/// `after_arguments`, and then `close`.
#[derive(Clone, Debug, Default)]
pub struct ToolCallFormat {
    pub first: Spellings,
    /// This is like `first`, but is recognised only at the start of an answer.
    pub leading: Spellings,
    pub after_name: Spellings,
    pub arguments: Arguments,
    pub after_arguments: Spellings,
    /// This is empty if a reply can hold only one call.
    pub next: Spellings,
    pub close: Spellings,
}

#[derive(Clone, Debug, Default)]
pub enum Arguments {
    #[default]
    Json,
    Tagged(TagFormat),
    /// This is like JSON, but keys are unquoted, and a string stands between two of these
    /// delimiters with no escapes.
    Quoted(String),
    /// Python's keyword arguments, with the parenthesis that closes them.
    Python,
}

/// Each argument is `key` NAME, then either `text` and an unquoted string or `json` and another
/// value, and then `end`, which may repeat the name.
#[derive(Clone, Debug)]
pub struct TagFormat {
    pub key: String,
    pub text: Spellings,
    pub json: Spellings,
    pub end: Spellings,
    pub nested: Nested,
}

/// How an array or an object is written as the value of a tagged argument.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Nested {
    Json,
    Python,
    /// Its members are tagged like arguments, and an array's items have this name.
    Elements(String),
}

/// The markers around reasoning and the answer. A reply reads `open` REASONING `close`, then
/// `answer` TEXT, and may repeat this after `pause`. Every part is optional.
#[derive(Clone, Debug, Default)]
pub struct TurnFormat {
    /// The tags are plain text. Both are empty for a model that does not reason.
    pub open: String,
    pub close: String,
    pub answer: Spellings,
    pub pause: Spellings,
}

impl TurnFormat {
    pub fn can_reason(&self) -> bool {
        !self.close.is_empty()
    }

    pub fn with_tags(mut self, (open, close): (&str, &str)) -> Self {
        (self.open, self.close) = (open.into(), close.into());
        self
    }

    /// Adds what the model of the template `source` is known to write, and the template is not.
    pub fn complete(self, source: &str) -> Self {
        let is_known = |known: &&KnownTurn| source.contains(known.fingerprint);
        let Some(known) = KNOWN_TURNS.iter().find(is_known) else {
            return self;
        };
        let mut format = match self.can_reason() {
            true => self,
            false => self.with_tags(known.tags),
        };
        add(&mut format.answer, known.answer);
        add(&mut format.pause, known.pause);
        format
    }
}

impl ToolCallFormat {
    /// The format for templates that say nothing about calls.
    pub fn generic() -> Self {
        GENERIC.added_to(Self::default())
    }

    /// The format that Ollama looks for where a template offers tools and shows no call.
    pub fn bare_json() -> Self {
        BARE_JSON.added_to(Self::default())
    }

    /// The format of a template that mentions a known one, and renders no call that shows it.
    pub fn mentioned_in(source: &str) -> Option<Self> {
        let mut known = MENTIONED.iter();
        let (_, known) = known.find(|(fingerprint, _)| source.contains(fingerprint))?;
        Some(known.added_to(Self::default()))
    }

    /// Adds the spellings that models write besides their template's.
    pub fn with_variants(mut self) -> Self {
        let starts = self.first.iter().chain(&self.leading);
        let starts = Vec::from_iter(starts.map(|start| super::pattern::written(start, 0, "")));
        let has = |start: &str| starts.iter().any(|own| own.trim_start() == start);
        match VARIANTS.iter().find(|(start, _)| has(start)) {
            Some((start, known)) => {
                // What is known to begin only an answer is text anywhere else.
                let is_leading = known
                    .leading
                    .iter()
                    .any(|it| it.trim_start().starts_with(start));
                self.first.retain(|_| !is_leading);
                known.added_to(self)
            }
            None => self,
        }
    }
}

fn add(spellings: &mut Spellings, more: &[&str]) {
    for spelling in more.iter().map(|source| from_notation(source)) {
        if !spellings.contains(&spelling) {
            spellings.push(spelling);
        }
    }
}

/// Spellings of the markers of a [`ToolCallFormat`].
struct KnownCalls {
    first: &'static [&'static str],
    leading: &'static [&'static str],
    after_name: &'static [&'static str],
    after_arguments: &'static [&'static str],
    next: &'static [&'static str],
    close: &'static [&'static str],
}

impl KnownCalls {
    fn added_to(&self, mut format: ToolCallFormat) -> ToolCallFormat {
        add(&mut format.first, self.first);
        add(&mut format.leading, self.leading);
        add(&mut format.after_name, self.after_name);
        add(&mut format.after_arguments, self.after_arguments);
        add(&mut format.next, self.next);
        add(&mut format.close, self.close);
        format
    }
}

const NONE: KnownCalls = KnownCalls {
    first: &[],
    leading: &[],
    after_name: &[],
    after_arguments: &[],
    next: &[],
    close: &[],
};

const JSON: KnownCalls = KnownCalls {
    after_name: &[r#""~, "arguments"~: "#],
    after_arguments: &[""],
    close: &[""],
    ..NONE
};

const GENERIC: KnownCalls = KnownCalls {
    first: &[r#"{~"tool_call"~:^ {~"name"~: ""#],
    after_arguments: &["~}~}"],
    next: &["\n{~\"tool_call\"~: {~\"name\"~: \""],
    ..JSON
};

const BARE_JSON: KnownCalls = KnownCalls {
    leading: &[r#"{~"name"~: ""#],
    after_name: &[r#""~, "arguments"~: "#, r#""~, "parameters"~: "#],
    after_arguments: &["~}"],
    ..JSON
};

/// gpt-oss puts the recipient after the channel or before it.
const HARMONY: KnownCalls = KnownCalls {
    leading: &[
        "<|channel|>commentary to=functions.^",
        "<|channel|>analysis to=functions.^",
        " to=functions.^",
    ],
    after_name: &[
        " <|constrain|>json<|message|>",
        " json<|message|>",
        " code<|message|>",
        "~<|message|>",
        "<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary json<|message|>",
        "<|channel|>commentary<|message|>",
    ],
    ..JSON
};

/// The formats of templates that render no call, or none with its name, each with a string that
/// such a template contains.
const MENTIONED: &[(&str, KnownCalls)] = &[
    ("<|channel|>", HARMONY),
    // Some of Kimi K2's templates print the call's id, and count on it to hold the name.
    (
        "<|tool_call_argument_begin|>",
        KnownCalls {
            first: &["<|tool_calls_section_begin|>^~<|tool_call_begin|>~functions."],
            after_name: &[":#~<|tool_call_argument_begin|>~"],
            after_arguments: &["~<|tool_call_end|>"],
            next: &["~<|tool_call_begin|>~functions."],
            close: &["~<|tool_calls_section_end|>"],
            ..JSON
        },
    ),
    (
        "[TOOL_CALLS]",
        KnownCalls {
            first: &[r#"[TOOL_CALLS]^~[~{~"name"~: ""#],
            ..JSON_LIST
        },
    ),
    // Hermes' format, which SmolLM3 only describes in its system message.
    (
        "<tool_call>",
        KnownCalls {
            first: &["<tool_call>\n{^~\"name\"~: \""],
            after_arguments: &["~}\n</tool_call>"],
            next: &["\n<tool_call>\n{~\"name\"~: \""],
            ..JSON
        },
    ),
    // Granite 3
    (
        "<|tool_call|>",
        KnownCalls {
            first: &[r#"<|tool_call|>^~[~{~"name"~: ""#],
            ..JSON_LIST
        },
    ),
];

/// The base of the formats whose calls are the items of one JSON array.
const JSON_LIST: KnownCalls = KnownCalls {
    after_arguments: &["~}", r##"~, "id"~: "#"~}"##],
    next: &[r#"~, {~"name"~: ""#],
    close: &["~]"],
    ..JSON
};

/// What models write besides, by how their template begins a call.
const VARIANTS: &[(&str, KnownCalls)] = &[
    ("to=functions.", HARMONY),
    ("<|channel|>commentary to=functions.", HARMONY),
    // Qwen3-Coder and its kin sometimes leave out the outer tag.
    (
        "<tool_call>\n<function=",
        KnownCalls {
            first: &["<function="],
            after_arguments: &["~</function>"],
            ..NONE
        },
    ),
    // FunctionGemma ends its calls with the token that begins a result.
    (
        "<start_function_call>call:",
        KnownCalls {
            close: &["<start_function_response>"],
            ..NONE
        },
    ),
    // Llama 3
    (
        r#"{"name": ""#,
        KnownCalls {
            leading: &[
                r#"{~"type"~: "function"~, "name"~: ""#,
                r#"<|python_tag|>~{~"name"~: ""#,
                r#"<|python_tag|>~{~"type"~: "function"~, "name"~: ""#,
            ],
            after_name: JSON.after_name,
            ..NONE
        },
    ),
];

pub const THINK: (&str, &str) = ("<think>", "</think>");

struct KnownTurn {
    /// A string that the template contains.
    fingerprint: &'static str,
    tags: (&'static str, &'static str),
    answer: &'static [&'static str],
    pause: &'static [&'static str],
}

const KNOWN_TURNS: &[KnownTurn] = &[
    // gpt-oss has more channels than its template writes.
    KnownTurn {
        fingerprint: "<|channel|>",
        tags: (
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant",
        ),
        answer: &[
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>#<|message|>",
            "<|channel|>commentary<|message|>",
        ],
        pause: &["<|end|><|start|>assistant"],
    },
    // Apriel 1.5 only describes its markers, in its system message.
    KnownTurn {
        fingerprint: "[BEGIN FINAL RESPONSE]",
        tags: ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
        answer: &[],
        pause: &["[END FINAL RESPONSE]"],
    },
    // Apertus renders reasoning only from messages of a shape of its own.
    KnownTurn {
        fingerprint: "<|inner_suffix|>",
        tags: ("<|inner_prefix|>", "<|inner_suffix|>"),
        answer: &[],
        pause: &[],
    },
];
