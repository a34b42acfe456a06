//! How each family of models writes tool calls and reasoning. One table drives the parser, the
//! grammar, and the calls that Kiln writes into a prompt. [`super::pattern`] has the notation.

/// The alternative spellings of one marker, with the usual one first.
pub type Spellings = &'static [&'static str];

/// The markers around tool calls. A sequence of calls reads: `first` NAME `after_name` ARGUMENTS
/// `after_arguments`, then for each further call `next` NAME `after_name` ARGUMENTS
/// `after_arguments`, and then `close`.
pub struct ToolCallFormat {
    /// A template that contains all of these strings uses this format.
    pub fingerprints: &'static [&'static str],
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

#[derive(Clone, Copy)]
pub enum Arguments {
    Json,
    /// Each argument is `key` NAME, then either `text` and an unquoted string or `json` and another
    /// value, and then `end`.
    Tagged {
        key: &'static str,
        text: Spellings,
        json: Spellings,
        end: Spellings,
    },
    /// This is like JSON, but keys are unquoted, and a string stands between two of these
    /// delimiters with no escapes.
    Quoted(&'static str),
}

/// The format for templates that do not support tools, or whose format is not listed here.
pub static GENERIC: ToolCallFormat = ToolCallFormat {
    first: &[r#"{~"tool_call"~:^ {~"name"~: ""#],
    after_arguments: &["~}~}"],
    next: &["\n{~\"tool_call\"~: {~\"name\"~: \""],
    ..JSON
};

const JSON: ToolCallFormat = ToolCallFormat {
    fingerprints: &[],
    first: &[],
    leading: &[],
    after_name: &[r#""~, "arguments"~: "#],
    arguments: Arguments::Json,
    after_arguments: &[""],
    next: &[],
    close: &[""],
};

/// The base of the formats whose calls are the items of one JSON array.
const JSON_LIST: ToolCallFormat = ToolCallFormat {
    after_arguments: &["~}", r##"~, "id"~: "#"~}"##],
    next: &[r#"~, {~"name"~: ""#],
    close: &["~]"],
    ..JSON
};

const DEEPSEEK_MARKUP: ToolCallFormat = ToolCallFormat {
    after_name: &["\">"],
    arguments: Arguments::Tagged {
        key: "\n<｜DSML｜parameter name=\"",
        text: &[r#"" string="true">"#],
        json: &[r#"" string="false">"#],
        end: &["</｜DSML｜parameter>"],
    },
    after_arguments: &["\n</｜DSML｜invoke>"],
    next: &["\n<｜DSML｜invoke name=\""],
    ..JSON
};

/// The known formats. The first that matches a template is used.
static FORMATS: &[ToolCallFormat] = &[
    // gpt-oss. The recipient comes after the channel or before it, and an end token ends the call.
    ToolCallFormat {
        fingerprints: &["<|channel|>", "<|message|>"],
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
    },
    // Gemma 4
    ToolCallFormat {
        fingerprints: &["<|tool_call>"],
        first: &["<|tool_call>^call:"],
        after_name: &[""],
        arguments: Arguments::Quoted("<|\"|>"),
        after_arguments: &["<tool_call|>"],
        next: &["~<|tool_call>call:"],
        ..JSON
    },
    // DeepSeek V3.2
    ToolCallFormat {
        fingerprints: &["｜DSML｜", "function_calls>"],
        first: &["<｜DSML｜function_calls>^\n<｜DSML｜invoke name=\""],
        close: &["\n</｜DSML｜function_calls>"],
        ..DEEPSEEK_MARKUP
    },
    // DeepSeek V4
    ToolCallFormat {
        fingerprints: &["｜DSML｜"],
        first: &["<｜DSML｜tool_calls>^\n<｜DSML｜invoke name=\""],
        close: &["\n</｜DSML｜tool_calls>"],
        ..DEEPSEEK_MARKUP
    },
    // DeepSeek V3 and R1
    ToolCallFormat {
        fingerprints: &["<｜tool▁calls▁begin｜>", "```json"],
        first: &["<｜tool▁calls▁begin｜>^~<｜tool▁call▁begin｜>function<｜tool▁sep｜>"],
        after_name: &["\n```json\n"],
        after_arguments: &["\n```~<｜tool▁call▁end｜>"],
        next: &["\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"],
        close: &["~<｜tool▁calls▁end｜>"],
        ..JSON
    },
    // DeepSeek V3.1
    ToolCallFormat {
        fingerprints: &["<｜tool▁calls▁begin｜>"],
        first: &["<｜tool▁calls▁begin｜>^~<｜tool▁call▁begin｜>"],
        after_name: &["<｜tool▁sep｜>"],
        after_arguments: &["~<｜tool▁call▁end｜>"],
        next: &["~<｜tool▁call▁begin｜>"],
        close: &["~<｜tool▁calls▁end｜>"],
        ..JSON
    },
    // Kimi K2
    ToolCallFormat {
        fingerprints: &["<|tool_call_argument_begin|>"],
        first: &["<|tool_calls_section_begin|>^~<|tool_call_begin|>~functions."],
        after_name: &[":#~<|tool_call_argument_begin|>~"],
        after_arguments: &["~<|tool_call_end|>"],
        next: &["~<|tool_call_begin|>~functions."],
        close: &["~<|tool_calls_section_end|>"],
        ..JSON
    },
    // Mistral Small 3.2 and later
    ToolCallFormat {
        fingerprints: &["[TOOL_CALLS]", "[ARGS]"],
        first: &["[TOOL_CALLS]^"],
        after_name: &["[ARGS]", "[CALL_ID]#[ARGS]"],
        next: &["~[TOOL_CALLS]"],
        ..JSON
    },
    // Mistral Nemo
    ToolCallFormat {
        fingerprints: &["[TOOL_CALLS]"],
        first: &[r#"[TOOL_CALLS]^~[~{~"name"~: ""#],
        ..JSON_LIST
    },
    // Seed-OSS
    ToolCallFormat {
        fingerprints: &["<seed:tool_call>"],
        first: &["<seed:tool_call>^\n<function="],
        after_name: &[">"],
        arguments: Arguments::Tagged {
            key: "\n<parameter=",
            text: &[">"],
            json: &[">"],
            end: &["</parameter>"],
        },
        after_arguments: &["\n</function>\n</seed:tool_call>"],
        next: &["\n<seed:tool_call>\n<function="],
        ..JSON
    },
    // GLM
    ToolCallFormat {
        fingerprints: &["<arg_key>"],
        first: &["<tool_call>^"],
        after_name: &[""],
        arguments: Arguments::Tagged {
            key: "\n<arg_key>",
            text: &["</arg_key>\n<arg_value>"],
            json: &["</arg_key>\n<arg_value>"],
            end: &["</arg_value>"],
        },
        after_arguments: &["\n</tool_call>"],
        next: &["\n<tool_call>"],
        ..JSON
    },
    // Qwen3-Coder, Qwen 3.5, Nemotron and Step. They sometimes leave out the outer tag.
    ToolCallFormat {
        fingerprints: &["<tool_call>", "<function="],
        first: &["<tool_call>\n<function=^", "<function=^"],
        after_name: &[">"],
        arguments: Arguments::Tagged {
            key: "\n<parameter=",
            text: &[">¶", ">"],
            json: &[">¶", ">"],
            end: &["¶</parameter>", "</parameter>"],
        },
        after_arguments: &["\n</function>\n</tool_call>"],
        next: &["\n<tool_call>\n<function="],
        ..JSON
    },
    // Apriel
    ToolCallFormat {
        fingerprints: &["<tool_calls>["],
        first: &[r#"<tool_calls>~[^~{~"name"~: ""#],
        close: &["~]~</tool_calls>"],
        ..JSON_LIST
    },
    // Hermes, Qwen 2.5 and 3, and many more
    ToolCallFormat {
        fingerprints: &["<tool_call>"],
        first: &["<tool_call>\n{^~\"name\"~: \""],
        after_arguments: &["~}\n</tool_call>"],
        next: &["\n<tool_call>\n{~\"name\"~: \""],
        ..JSON
    },
    // Granite 3
    ToolCallFormat {
        fingerprints: &["<|tool_call|>"],
        first: &[r#"<|tool_call|>^~[~{~"name"~: ""#],
        ..JSON_LIST
    },
    // Command R7B and later
    ToolCallFormat {
        fingerprints: &["<|START_ACTION|>"],
        first: &[r##"<|START_ACTION|>^~[~{~"tool_call_id"~: "#"~, "tool_name"~: ""##],
        after_name: &[r#""~, "parameters"~: "#],
        after_arguments: &["~}"],
        next: &[r##"~, {~"tool_call_id"~: "#"~, "tool_name"~: ""##],
        close: &["~]~<|END_ACTION|>"],
        ..JSON
    },
    // Apertus
    ToolCallFormat {
        fingerprints: &["<|tools_prefix|>"],
        first: &["<|tools_prefix|>^~[~{~\""],
        after_name: &["\"~: "],
        after_arguments: &["~}"],
        next: &["~, {~\""],
        close: &["~]~<|tools_suffix|>"],
        ..JSON
    },
    // Functionary 3.1
    ToolCallFormat {
        fingerprints: &["<function="],
        first: &["<function=^"],
        after_name: &[">"],
        after_arguments: &["~</function>"],
        next: &["~<function="],
        ..JSON
    },
    // Llama 3. No marker starts a call, so text counts as one only once it has named a tool and its
    // parameters.
    ToolCallFormat {
        fingerprints: &["ipython", "\"parameters\": "],
        leading: &[
            r#"{~"name"~: ""#,
            r#"{~"type"~: "function"~, "name"~: ""#,
            r#"<|python_tag|>~{~"name"~: ""#,
            r#"<|python_tag|>~{~"type"~: "function"~, "name"~: ""#,
        ],
        after_name: &[r#""~, "parameters"~: "#, r#""~, "arguments"~: "#],
        after_arguments: &["~}"],
        ..JSON
    },
];

impl ToolCallFormat {
    pub fn of(template: &str) -> Option<&'static Self> {
        (FORMATS.iter()).find(|format| {
            format
                .fingerprints
                .iter()
                .all(|fingerprint| template.contains(fingerprint))
        })
    }
}

/// The markers around reasoning. A reply reads `open` REASONING `close`, then `answer` TEXT, and
/// may repeat this after `pause`. Every part is optional.
pub struct ReasoningFormat {
    /// A template that contains this string uses this format.
    pub fingerprint: &'static str,
    pub open: &'static str,
    pub close: &'static str,
    pub answer: Spellings,
    pub pause: Spellings,
}

const fn tags(open: &'static str, close: &'static str) -> ReasoningFormat {
    ReasoningFormat {
        fingerprint: close,
        open,
        close,
        answer: &[],
        pause: &[],
    }
}

pub const THINK: ReasoningFormat = ReasoningFormat {
    fingerprint: "think>",
    ..tags("<think>", "</think>")
};

static REASONING_FORMATS: &[ReasoningFormat] = &[
    // gpt-oss
    ReasoningFormat {
        fingerprint: "<|channel|>",
        open: "<|channel|>analysis<|message|>",
        close: "<|end|><|start|>assistant",
        answer: &[
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>#<|message|>",
            "<|channel|>commentary<|message|>",
        ],
        pause: &["<|end|><|start|>assistant"],
    },
    // Command R7B and later
    ReasoningFormat {
        answer: &["<|START_RESPONSE|>", "<|START_TEXT|>"],
        pause: &["<|END_RESPONSE|>", "<|END_TEXT|>"],
        ..tags("<|START_THINKING|>", "<|END_THINKING|>")
    },
    // Apriel
    ReasoningFormat {
        pause: &["[END FINAL RESPONSE]"],
        ..tags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]")
    },
    tags("<|channel>thought", "<channel|>"),
    tags("<seed:think>", "</seed:think>"),
    tags("[THINK]", "[/THINK]"),
    tags("<|inner_prefix|>", "<|inner_suffix|>"),
    THINK,
];

impl ReasoningFormat {
    pub fn of(template: &str) -> Option<&'static Self> {
        REASONING_FORMATS
            .iter()
            .find(|style| template.contains(style.fingerprint))
    }
}
