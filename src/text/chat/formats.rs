//! How each family of models writes tool calls and reasoning. One table drives the parser, the
//! grammar, and the calls that Kiln writes into a prompt. [`super::pattern`] has the notation.

/// The alternative spellings of one marker, with the usual one first.
pub type Ways = &'static [&'static str];

/// The markers around tool calls. A sequence of calls reads: `first` NAME `neck` ARGUMENTS `tail`,
/// then for each further call `next` NAME `neck` ARGUMENTS `tail`, and then `close`.
pub struct Format {
    /// A template that contains all of these strings uses this format.
    pub signs: &'static [&'static str],
    pub first: Ways,
    /// This is like `first`, but is recognised only at the start of an answer.
    pub leading: Ways,
    pub neck: Ways,
    pub arguments: Arguments,
    pub tail: Ways,
    /// This is empty if a reply can hold only one call.
    pub next: Ways,
    pub close: Ways,
}

#[derive(Clone, Copy)]
pub enum Arguments {
    Json,
    /// Each argument is `key` NAME, then either `text` and an unquoted string or `json` and another
    /// value, and then `end`.
    Tagged {
        key: &'static str,
        text: Ways,
        json: Ways,
        end: Ways,
    },
    /// This is like JSON, but keys are unquoted, and a string stands between two of these
    /// delimiters with no escapes.
    Quoted(&'static str),
}

/// The format for templates that do not support tools, or whose format is not listed here.
pub static GENERIC: Format = Format {
    first: &[r#"{~"tool_call"~:^ {~"name"~: ""#],
    tail: &["~}~}"],
    next: &["\n{~\"tool_call\"~: {~\"name\"~: \""],
    ..JSON
};

const JSON: Format = Format {
    signs: &[],
    first: &[],
    leading: &[],
    neck: &[r#""~, "arguments"~: "#],
    arguments: Arguments::Json,
    tail: &[""],
    next: &[],
    close: &[""],
};

/// The base of the formats whose calls are the items of one JSON array.
const JSON_LIST: Format = Format {
    tail: &["~}", r##"~, "id"~: "#"~}"##],
    next: &[r#"~, {~"name"~: ""#],
    close: &["~]"],
    ..JSON
};

const DEEPSEEK_MARKUP: Format = Format {
    neck: &["\">"],
    arguments: Arguments::Tagged {
        key: "\n<｜DSML｜parameter name=\"",
        text: &[r#"" string="true">"#],
        json: &[r#"" string="false">"#],
        end: &["</｜DSML｜parameter>"],
    },
    tail: &["\n</｜DSML｜invoke>"],
    next: &["\n<｜DSML｜invoke name=\""],
    ..JSON
};

/// The known formats. The first that matches a template is used.
static FORMATS: &[Format] = &[
    // gpt-oss. The recipient comes after the channel or before it, and an end token ends the call.
    Format {
        signs: &["<|channel|>", "<|message|>"],
        leading: &[
            "<|channel|>commentary to=functions.^",
            "<|channel|>analysis to=functions.^",
            " to=functions.^",
        ],
        neck: &[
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
    Format {
        signs: &["<|tool_call>"],
        first: &["<|tool_call>^call:"],
        neck: &[""],
        arguments: Arguments::Quoted("<|\"|>"),
        tail: &["<tool_call|>"],
        next: &["~<|tool_call>call:"],
        ..JSON
    },
    // DeepSeek V3.2
    Format {
        signs: &["｜DSML｜", "function_calls>"],
        first: &["<｜DSML｜function_calls>^\n<｜DSML｜invoke name=\""],
        close: &["\n</｜DSML｜function_calls>"],
        ..DEEPSEEK_MARKUP
    },
    // DeepSeek V4
    Format {
        signs: &["｜DSML｜"],
        first: &["<｜DSML｜tool_calls>^\n<｜DSML｜invoke name=\""],
        close: &["\n</｜DSML｜tool_calls>"],
        ..DEEPSEEK_MARKUP
    },
    // DeepSeek V3 and R1
    Format {
        signs: &["<｜tool▁calls▁begin｜>", "```json"],
        first: &["<｜tool▁calls▁begin｜>^~<｜tool▁call▁begin｜>function<｜tool▁sep｜>"],
        neck: &["\n```json\n"],
        tail: &["\n```~<｜tool▁call▁end｜>"],
        next: &["\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"],
        close: &["~<｜tool▁calls▁end｜>"],
        ..JSON
    },
    // DeepSeek V3.1
    Format {
        signs: &["<｜tool▁calls▁begin｜>"],
        first: &["<｜tool▁calls▁begin｜>^~<｜tool▁call▁begin｜>"],
        neck: &["<｜tool▁sep｜>"],
        tail: &["~<｜tool▁call▁end｜>"],
        next: &["~<｜tool▁call▁begin｜>"],
        close: &["~<｜tool▁calls▁end｜>"],
        ..JSON
    },
    // Kimi K2
    Format {
        signs: &["<|tool_call_argument_begin|>"],
        first: &["<|tool_calls_section_begin|>^~<|tool_call_begin|>~functions."],
        neck: &[":#~<|tool_call_argument_begin|>~"],
        tail: &["~<|tool_call_end|>"],
        next: &["~<|tool_call_begin|>~functions."],
        close: &["~<|tool_calls_section_end|>"],
        ..JSON
    },
    // Mistral Small 3.2 and later
    Format {
        signs: &["[TOOL_CALLS]", "[ARGS]"],
        first: &["[TOOL_CALLS]^"],
        neck: &["[ARGS]", "[CALL_ID]#[ARGS]"],
        next: &["~[TOOL_CALLS]"],
        ..JSON
    },
    // Mistral Nemo
    Format {
        signs: &["[TOOL_CALLS]"],
        first: &[r#"[TOOL_CALLS]^~[~{~"name"~: ""#],
        ..JSON_LIST
    },
    // Seed-OSS
    Format {
        signs: &["<seed:tool_call>"],
        first: &["<seed:tool_call>^\n<function="],
        neck: &[">"],
        arguments: Arguments::Tagged {
            key: "\n<parameter=",
            text: &[">"],
            json: &[">"],
            end: &["</parameter>"],
        },
        tail: &["\n</function>\n</seed:tool_call>"],
        next: &["\n<seed:tool_call>\n<function="],
        ..JSON
    },
    // GLM
    Format {
        signs: &["<arg_key>"],
        first: &["<tool_call>^"],
        neck: &[""],
        arguments: Arguments::Tagged {
            key: "\n<arg_key>",
            text: &["</arg_key>\n<arg_value>"],
            json: &["</arg_key>\n<arg_value>"],
            end: &["</arg_value>"],
        },
        tail: &["\n</tool_call>"],
        next: &["\n<tool_call>"],
        ..JSON
    },
    // Qwen3-Coder, Qwen 3.5, Nemotron and Step. They sometimes leave out the outer tag.
    Format {
        signs: &["<tool_call>", "<function="],
        first: &["<tool_call>\n<function=^", "<function=^"],
        neck: &[">"],
        arguments: Arguments::Tagged {
            key: "\n<parameter=",
            text: &[">¶", ">"],
            json: &[">¶", ">"],
            end: &["¶</parameter>", "</parameter>"],
        },
        tail: &["\n</function>\n</tool_call>"],
        next: &["\n<tool_call>\n<function="],
        ..JSON
    },
    // Apriel
    Format {
        signs: &["<tool_calls>["],
        first: &[r#"<tool_calls>~[^~{~"name"~: ""#],
        close: &["~]~</tool_calls>"],
        ..JSON_LIST
    },
    // Hermes, Qwen 2.5 and 3, and many more
    Format {
        signs: &["<tool_call>"],
        first: &["<tool_call>\n{^~\"name\"~: \""],
        tail: &["~}\n</tool_call>"],
        next: &["\n<tool_call>\n{~\"name\"~: \""],
        ..JSON
    },
    // Granite 3
    Format {
        signs: &["<|tool_call|>"],
        first: &[r#"<|tool_call|>^~[~{~"name"~: ""#],
        ..JSON_LIST
    },
    // Command R7B and later
    Format {
        signs: &["<|START_ACTION|>"],
        first: &[r##"<|START_ACTION|>^~[~{~"tool_call_id"~: "#"~, "tool_name"~: ""##],
        neck: &[r#""~, "parameters"~: "#],
        tail: &["~}"],
        next: &[r##"~, {~"tool_call_id"~: "#"~, "tool_name"~: ""##],
        close: &["~]~<|END_ACTION|>"],
        ..JSON
    },
    // Apertus
    Format {
        signs: &["<|tools_prefix|>"],
        first: &["<|tools_prefix|>^~[~{~\""],
        neck: &["\"~: "],
        tail: &["~}"],
        next: &["~, {~\""],
        close: &["~]~<|tools_suffix|>"],
        ..JSON
    },
    // Functionary 3.1
    Format {
        signs: &["<function="],
        first: &["<function=^"],
        neck: &[">"],
        tail: &["~</function>"],
        next: &["~<function="],
        ..JSON
    },
    // Llama 3. No marker starts a call, so text counts as one only once it has named a tool and its
    // parameters.
    Format {
        signs: &["ipython", "\"parameters\": "],
        leading: &[
            r#"{~"name"~: ""#,
            r#"{~"type"~: "function"~, "name"~: ""#,
            r#"<|python_tag|>~{~"name"~: ""#,
            r#"<|python_tag|>~{~"type"~: "function"~, "name"~: ""#,
        ],
        neck: &[r#""~, "parameters"~: "#, r#""~, "arguments"~: "#],
        tail: &["~}"],
        ..JSON
    },
];

impl Format {
    pub fn of(template: &str) -> Option<&'static Self> {
        (FORMATS.iter()).find(|format| format.signs.iter().all(|sign| template.contains(sign)))
    }
}

/// The markers around reasoning. A reply reads `open` REASONING `close`, then `answer` TEXT, and
/// may repeat this after `pause`. Every part is optional.
pub struct Style {
    /// A template that contains this string uses this format.
    pub sign: &'static str,
    pub open: &'static str,
    pub close: &'static str,
    pub answer: Ways,
    pub pause: Ways,
}

const fn tags(open: &'static str, close: &'static str) -> Style {
    Style {
        sign: close,
        open,
        close,
        answer: &[],
        pause: &[],
    }
}

pub const THINK: Style = Style {
    sign: "think>",
    ..tags("<think>", "</think>")
};

static STYLES: &[Style] = &[
    // gpt-oss
    Style {
        sign: "<|channel|>",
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
    Style {
        answer: &["<|START_RESPONSE|>", "<|START_TEXT|>"],
        pause: &["<|END_RESPONSE|>", "<|END_TEXT|>"],
        ..tags("<|START_THINKING|>", "<|END_THINKING|>")
    },
    // Apriel
    Style {
        pause: &["[END FINAL RESPONSE]"],
        ..tags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]")
    },
    tags("<|channel>thought", "<channel|>"),
    tags("<seed:think>", "</seed:think>"),
    tags("[THINK]", "[/THINK]"),
    tags("<|inner_prefix|>", "<|inner_suffix|>"),
    THINK,
];

impl Style {
    pub fn of(template: &str) -> Option<&'static Self> {
        STYLES.iter().find(|style| template.contains(style.sign))
    }
}
