//! Chat templates for models that bring none: those whose configuration in Ollama names one of its
//! built-in renderers, and those whose file has no template at all.
//!
//! The formats and their fixed sentences are the makers'. Where a format leaves a choice, such as
//! the order of a schema's keys, a template makes Ollama's, so that a stored model gets the prompt
//! that it got there. Unlike Ollama, it drops no message and no part of a tool that the maker's
//! format has a place for.
//!
//! A template is a few settings followed by some of this folder's files. The last of them writes
//! the prompt, and the others define its macros.

#[cfg(test)]
mod tests;

use std::collections::HashSet;

use kiln_formats::gguf::{Metadata, StringArray};
use serde_json::{Value, json};

use super::named;

/// Joins `common.jinja` and the named files of this folder.
macro_rules! parts {
    ($($name:literal),+) => {
        concat!(include_str!("common.jinja"), $(include_str!(concat!($name, ".jinja"))),+)
    };
}

const COGITO: &str = parts!("json", "think", "cogito");
const DEEPSEEK_31: &str = parts!("json", "think", "deepseek31");
const FUNCTIONGEMMA: &str = parts!("gemma_tools", "functiongemma");
const GEMMA_4: &str = parts!("gemma_tools", "gemma4");
const GLM: &str = parts!("json", "think", "glm");
const HARMONY: &str = parts!("harmony");
const LFM2: &str = parts!("json", "chatml", "keywords", "lfm2");
const LFM2_THINKING: &str = parts!("json", "think", "chatml", "keywords", "lfm2");
const NEMOTRON: &str = parts!("json", "think", "chatml", "function_tags", "nemotron");
const OLMO_3: &str = parts!("json", "chatml", "keywords", "olmo3");
const OLMO_3_THINK: &str = parts!("json", "think", "chatml", "keywords", "olmo3");
const QWEN_3: &str = parts!("json", "think", "chatml", "qwen3");
const QWEN_3_CODER: &str = parts!("json", "chatml", "function_tags", "qwen3_coder");
const QWEN_3_INSTRUCT: &str = parts!("json", "chatml", "qwen3");
const QWEN_35: &str = parts!("json", "think", "chatml", "function_tags", "qwen35");
const TULU: &str = include_str!("tulu.jinja");

const OLMO_IDENTITY: &str = "You are Olmo, a helpful AI assistant built by Ai2. Your date cutoff \
    is December 2024, and your model weights are available at https://huggingface.co/allenai.";

/// The width of Gemma 4 E4B. The models of 12 billion parameters and more are all wider.
const WIDEST_SMALL_GEMMA_4: usize = 2560;

/// The formats of the architectures that many makers share, each with the tokens that show it. The
/// first match counts, so a token that fine-tuning adds stands before the base model's own.
const BY_TOKENS: &[(&[&str], &str)] = &[
    (&["<｜User｜>", "<｜Assistant｜>"], "deepseek3"),
    (&["<|im_user|>", "<|im_middle|>"], "kimi-k2"),
    (&["<|im_start|>", "<|im_sep|>"], "phi4"),
    (&["<|im_start|>", "<tool_call>", "<think>"], "qwen3"),
    (&["<|im_start|>", "<tool_call>"], "qwen3-vl-instruct"),
    (&["<|im_start|>", "<|im_end|>"], "chatml"),
    (&["[gMASK]", "<arg_key>"], "glm-4.7"),
    (&["[gMASK]", "<sop>"], "chatglm4"),
    (&["<|start_header_id|>", "<|eot_id|>"], "llama3"),
    (&["<|start_of_role|>", "<|end_of_role|>"], "granite"),
    (&["<|START_OF_TURN_TOKEN|>"], "command-r"),
    (&["<|user|>", "<|assistant|>", "<|end|>"], "phi3"),
    (&["<|end_of_turn|>"], "openchat"),
    (&["<start_of_turn>", "<end_of_turn>"], "gemma"),
    (&["[INST]", "[SYSTEM_PROMPT]"], "mistral-v7"),
    (&["[INST]", "[/INST]"], "mistral-v3"),
];

/// The Jinja source for a model whose Ollama configuration names this renderer.
pub fn for_renderer(name: &str, metadata: &Metadata) -> Option<String> {
    let gemma4 = |is_large: bool| {
        let settings = json!({"QUOTE": "<|\"|>", "always_describes": false, "is_large": is_large});
        (GEMMA_4, settings)
    };
    let qwen35 = |settings| (QWEN_35, settings);
    let olmo = |identity| (OLMO_3, json!({"reasons": false, "identity": identity}));
    let olmo_think = |identity| (OLMO_3_THINK, json!({"reasons": true, "identity": identity}));
    let (parts, settings) = match name {
        "cogito" => (COGITO, json!({})),
        "deepseek3.1" => (DEEPSEEK_31, json!({})),
        "functiongemma" => (
            FUNCTIONGEMMA,
            json!({"QUOTE": "<escape>", "always_describes": true}),
        ),
        "gemma4" => gemma4(count(metadata, "embedding_length") > WIDEST_SMALL_GEMMA_4),
        "gemma4-large" => gemma4(true),
        "gemma4-small" => gemma4(false),
        "glm-4.7" => (GLM, json!({"version": 4.7})),
        "lfm2" => (LFM2, json!({"reasons": false})),
        "lfm2-thinking" => (LFM2_THINKING, json!({"reasons": true})),
        "nemotron-3-nano" => (NEMOTRON, json!({"version": 3})),
        "nemotron-3.5-nano" => (NEMOTRON, json!({"version": 3.5})),
        "olmo3" => olmo("You are a helpful function-calling AI assistant."),
        "olmo3-32b-think" => olmo_think("You are a helpful AI assistant."),
        "olmo3-think" => olmo_think(OLMO_IDENTITY),
        "olmo3.1" => olmo(OLMO_IDENTITY),
        "ornith" => qwen35(json!({"keeps_reasoning": true, "has_effort": false})),
        "qwen3-coder" => (QWEN_3_CODER, json!({})),
        "qwen3-vl-instruct" => (QWEN_3_INSTRUCT, json!({"reasoning": "never"})),
        "qwen3-vl-thinking" => (QWEN_3, json!({"reasoning": "always"})),
        "qwen3.5" => qwen35(json!({"keeps_reasoning": false, "has_effort": false})),
        "qwen3.8" => qwen35(json!({"keeps_reasoning": true, "has_effort": true})),
        _ => return None,
    };
    Some(with_settings(parts, &settings))
}

/// The Jinja source for the family of a model that has no template at all.
pub fn for_model(metadata: &Metadata) -> Option<String> {
    match format_of(metadata)? {
        "glm-4.5" => Some(with_settings(GLM, &json!({"version": 4.5}))),
        "harmony" => Some(HARMONY.into()),
        "qwen3" => Some(with_settings(QWEN_3, &json!({"reasoning": "optional"}))),
        "tulu" => Some(TULU.into()),
        name => for_renderer(name, metadata).or_else(|| named::source(name).map(Into::into)),
    }
}

/// Whether a model's file shows that it was trained to chat: by its name, or by ending its text with
/// the token that ends a turn. A base model has its family's vocabulary too.
pub fn is_chat_model(metadata: &Metadata) -> bool {
    const TURN_ENDS: &str = "<|im_end|> <|eot_id|> <|eot|> <end_of_turn> <turn|> <|end|> <|return|> \
                             <|END_OF_TURN_TOKEN|>";
    let names = ["general.name", "general.finetune"].map(|key| text(metadata, key));
    let words = names
        .into_iter()
        .flatten()
        .flat_map(|it| it.split([' ', '-', '_', '/']));
    let words = Vec::from_iter(words.map(str::to_ascii_lowercase));
    let has = |word: &str| words.iter().any(|it| it == word);
    let end = metadata.get("tokenizer.ggml.eos_token_id").ok().flatten();
    let end = end.and_then(|id| tokens(metadata).nth(id));
    let ends_turns = TURN_ENDS.split(' ').any(|it| Some(it.as_bytes()) == end);
    ["instruct", "chat", "it"].into_iter().any(has) || ends_turns && !has("base")
}

fn with_settings(parts: &str, settings: &Value) -> String {
    let settings = settings.as_object().into_iter().flatten();
    let lines = settings.map(|(name, value)| format!("{{%- set {name} = {value} %}}\n"));
    String::from_iter(lines) + parts
}

/// Names a model's format: a renderer, a layout of [`named`], or one that [`for_model`] adds.
fn format_of(metadata: &Metadata) -> Option<&'static str> {
    // A model that pools its outputs makes embeddings, whatever its architecture.
    if count(metadata, "pooling_type") != 0 {
        return None;
    }
    let has = |token: &str| tokens(metadata).any(|it| it == token.as_bytes());
    Some(match text(metadata, "general.architecture")? {
        "bert" | "gemma-embedding" | "gpt2" | "nomic-bert" => return None,
        "cohere2" | "command-r" => "command-r",
        "dbrx" => "chatml",
        "deepseek2" => by_tokens(metadata).unwrap_or("deepseek2"),
        "gemma3" if has("<start_function_call>") => "functiongemma",
        "gemma" | "gemma2" | "gemma3" | "gemma3n" => "gemma",
        "gemma4" => "gemma4",
        "glm4" => "chatglm4",
        "glm4moe" => "glm-4.5",
        "glm4moelite" => "glm-4.7",
        "gpt-oss" | "gptoss" => "harmony",
        "lfm2" | "lfm2moe" => "lfm2",
        "llama4" => "llama4",
        "mistral3" => "mistral-v7-tekken",
        "nemotron_h" | "nemotron_h_moe" => "nemotron-3-nano",
        // llama.cpp's converter calls Olmo 3 by the earlier name. Only Olmo 3 has a window.
        "olmo2" if count(metadata, "attention.sliding_window") == 0 => "tulu",
        "olmo2" | "olmo3" => "olmo3",
        "qwen3" | "qwen3moe" | "qwen3next" | "smollm3" => by_tokens(metadata).unwrap_or("qwen3"),
        "qwen35" | "qwen35moe" => "qwen3.5",
        "qwen3vl" | "qwen3vlmoe" => "qwen3-vl-instruct",
        _ => by_tokens(metadata)?,
    })
}

fn by_tokens(metadata: &Metadata) -> Option<&'static str> {
    let marks = BY_TOKENS.iter().flat_map(|(marks, _)| *marks);
    let marks = HashSet::<&[u8]>::from_iter(marks.map(|mark| mark.as_bytes()));
    // Converters disagree on the types of these tokens, so only their spellings count.
    let bracketed = tokens(metadata).filter(|token| matches!(token.first(), Some(b'<' | b'[')));
    let found = HashSet::<&[u8]>::from_iter(bracketed.filter(|token| marks.contains(token)));
    let is_shown = |marks: &[&str]| marks.iter().all(|mark| found.contains(mark.as_bytes()));
    let (_, format) = BY_TOKENS.iter().find(|(marks, _)| is_shown(marks))?;
    // With Mistral's byte-level vocabulary, no space follows a control token.
    let is_tekken = text(metadata, "tokenizer.ggml.model") == Some("gpt2");
    Some(match *format {
        "mistral-v3" if is_tekken => "mistral-v3-tekken",
        "mistral-v7" if is_tekken => "mistral-v7-tekken",
        format => format,
    })
}

/// A key of the wrong type counts as missing in this module, because loading the model reports it.
fn text<'a>(metadata: &'a Metadata, key: &str) -> Option<&'a str> {
    metadata.get(key).ok().flatten()
}

/// The value of one of the architecture's own keys, or zero.
fn count(metadata: &Metadata, key: &str) -> usize {
    let architecture = text(metadata, "general.architecture").unwrap_or_default();
    let value = metadata.get(&format!("{architecture}.{key}"));
    value.ok().flatten().unwrap_or(0)
}

fn tokens(metadata: &Metadata) -> impl Iterator<Item = &[u8]> {
    let tokens = metadata.get::<&StringArray>("tokenizer.ggml.tokens");
    let tokens = tokens.ok().flatten().into_iter();
    tokens.flat_map(StringArray::iter)
}
