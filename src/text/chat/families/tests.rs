use std::sync::{Arc, LazyLock};

use serde_json::from_value;

use super::*;
use crate::fixtures::{parsed, with_added, with_control};
use crate::sample::Grammars;
use crate::samples::{chat, lettered, question, tools};
use crate::{ChatTemplate, Conversation, Message, Tokenizer};

/// The prompts of the real Ollama and of published templates, from `scripts/record_renderers.py`.
static RECORDED: LazyLock<Value> = LazyLock::new(|| {
    let json = include_str!("../../../../tests/data/renderers/prompts.json");
    serde_json::from_str(json).unwrap()
});
static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| Arc::new(with_added(&[])));

const RENDERERS: &str = "cogito deepseek3.1 functiongemma gemma4 gemma4-large glm-4.7 lfm2 \
    lfm2-thinking nemotron-3-nano nemotron-3.5-nano olmo3 olmo3-32b-think olmo3-think olmo3.1 \
    ornith qwen3-coder qwen3-vl-instruct qwen3-vl-thinking qwen3.5 qwen3.8";

fn model(architecture: &str, tokens: &str) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", architecture);
    let tokens = StringArray::from_iter(tokens.split(' '));
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata
}

/// The template of a renderer, or else that of an architecture.
fn template(name: &str) -> ChatTemplate {
    let source = for_renderer(name, &Metadata::default()).or_else(|| for_model(&model(name, "")));
    ChatTemplate::new(&source.unwrap()).unwrap()
}

fn prompt(template: &ChatTemplate, chat: &Conversation) -> String {
    template.prepare(&TOKENIZER, chat).unwrap().text
}

/// Reads a request in Ollama's form.
fn conversation(case: &Value) -> Conversation {
    let messages = case["messages"].to_string();
    let messages = messages.replace("\"thinking\"", "\"reasoning_content\"");
    let mut chat = chat(serde_json::from_str(&messages).unwrap());
    chat.tools = from_value(case["tools"].clone()).unwrap_or_default();
    if let Some(thinks) = case.get("think") {
        (chat.arguments).insert("enable_thinking".into(), thinks.clone());
    }
    chat
}

fn asking(text: &str, arguments: Value) -> Conversation {
    Conversation {
        arguments: from_value(arguments).unwrap(),
        ..chat(json!([{"role": "user", "content": text}]))
    }
}

fn without_date(prompt: String) -> String {
    const LABEL: &str = "Current date: ";
    match prompt.split_once(LABEL) {
        Some((before, after)) => [before, LABEL, &after["2025-01-01".len()..]].concat(),
        None => prompt,
    }
}

#[test]
fn prompts_equal_those_of_ollama_and_of_the_makers() {
    let sections = ["renderers", "architectures"].map(|it| RECORDED[it].as_object().unwrap());
    for (name, prompts) in sections.into_iter().flatten() {
        let template = template(name);
        for (title, expected) in prompts.as_object().unwrap() {
            let prompt = prompt(&template, &conversation(&RECORDED["cases"][title]));
            assert_eq!(without_date(prompt), *expected, "{name}: {title}");
        }
    }
}

const HERMES: &str = "<tool_call>\n{\"name\": \"get_weather\", \"arguments\": \
    {\"city\": \"Oslo\", \"days\": 2}}\n</tool_call>\n\
    <tool_call>\n{\"name\": \"get\", \"arguments\": {}}\n</tool_call>";
const FUNCTION_TAGS: &str = "<tool_call>\n<function=get_weather>\n\
    <parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n\
    </function>\n</tool_call>\n<tool_call>\n<function=get>\n</function>\n</tool_call>";
const LIQUID: &str =
    "<|tool_call_start|>[get_weather(city=\"Oslo\", days=2), get()]<|tool_call_end|>";
const OLMO: &str = "<function_calls>get_weather(city=\"Oslo\", days=2)\nget()</function_calls>";

/// Replies as the makers describe them: the family, its special tokens, the reasoning, the calls.
#[rustfmt::skip]
const REPLIES: &[(&str, &str, &str, &str)] = &[
    ("cogito", "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜>", "Hm.\n</think>\n",
     "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n\
      ```json\n{\"city\": \"Oslo\", \"days\": 2}\n```<｜tool▁call▁end｜>\n\
      <｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n{}\n```<｜tool▁call▁end｜>\
      <｜tool▁calls▁end｜>"),
    ("deepseek3.1", "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜>", "Hm.</think>",
     "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>\
      {\"city\": \"Oslo\", \"days\": 2}<｜tool▁call▁end｜>\
      <｜tool▁call▁begin｜>get<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"),
    ("functiongemma", "<start_function_call> <end_function_call> <escape>", "",
     "<start_function_call>call:get_weather{city:<escape>Oslo<escape>,days:2}<end_function_call>\
      <start_function_call>call:get{}<end_function_call><start_function_response>"),
    ("gemma4", "<|tool_call> <tool_call|> <|\"|> <|channel> <channel|>",
     "<|channel>thought\nHm.<channel|>",
     "<|tool_call>call:get_weather{city:<|\"|>Oslo<|\"|>,days:2}<tool_call|>\
      <|tool_call>call:get{}<tool_call|>"),
    ("glm-4.7", "<tool_call> <arg_key>", "Hm.</think>",
     "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>\
      <arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>get</tool_call>"),
    ("glm4moe", "<tool_call> <arg_key>", "\n<think>Hm.</think>\n",
     "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n\
      <arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n\
      <tool_call>get\n</tool_call>"),
    ("gpt-oss", "<|channel|> <|message|> <|start|> <|end|> <|constrain|> <|return|> <|call|>",
     "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
     "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>\
      {\"city\":\"Oslo\",\"days\":2}"),
    ("lfm2", "<|tool_call_start|> <|tool_call_end|>", "", LIQUID),
    ("lfm2-thinking", "<|tool_call_start|> <|tool_call_end|>", "<think>Hm.</think>", LIQUID),
    ("nemotron-3-nano", "<tool_call>", "Hm.\n</think>\n", FUNCTION_TAGS),
    ("nemotron-3.5-nano", "<tool_call>", "Hm.</think>", FUNCTION_TAGS),
    ("olmo3", "<function_calls>", "", OLMO),
    ("olmo3-think", "<function_calls>", "Hm.</think>", OLMO),
    ("qwen3", "<tool_call>", "<think>\nHm.\n</think>\n\n", HERMES),
    ("qwen3-coder", "<tool_call>", "", FUNCTION_TAGS),
    ("qwen3-vl-instruct", "<tool_call>", "", HERMES),
    ("qwen3-vl-thinking", "<tool_call>", "Hm.\n</think>\n\n", HERMES),
    ("qwen3.5", "<tool_call>", "Hm.\n</think>\n\n", FUNCTION_TAGS),
];

#[test]
fn replies_in_each_notation_pass_the_grammar_and_are_read_back() {
    for &(name, special, reasoning, calls) in REPLIES {
        let template = template(name);
        assert_eq!(template.can_reason(), !reasoning.is_empty(), "{name}");
        let special = Vec::from_iter(special.split(' '));
        for tokenizer in [Arc::new(with_control(&special)), TOKENIZER.clone()] {
            let mut prepared = template.prepare(&tokenizer, &question()).unwrap();
            let tokens = parsed(&tokenizer, &[reasoning, calls].concat());
            let grammar = Grammars::new(tokenizer.clone()).compile(&prepared.grammar.unwrap());
            assert!(grammar.unwrap().spells(&tokens, &tokenizer), "{name}");

            let mut events = Vec::from_iter(tokens.iter().flat_map(|&it| prepared.reply.push(it)));
            events.extend(prepared.reply.finish());
            let mut read = Message::default();
            events.iter().for_each(|event| read.absorb(event));
            let found = read.tool_calls.iter();
            let found = Vec::from_iter(found.map(|it| json!([it.name, it.parsed_arguments()])));
            let expected = [
                json!(["get_weather", {"city": "Oslo", "days": 2}]),
                json!(["get", {}]),
            ];
            // A reply in Harmony ends with its first call.
            let count = if name == "gpt-oss" { 1 } else { 2 };
            assert_eq!(found, expected[..count], "{name}");
            assert_eq!(read.content, "", "{name}");
            let thought = read.reasoning_content.unwrap_or_default();
            assert_eq!(thought.trim() == "Hm.", !reasoning.is_empty(), "{name}");
        }
    }
}

#[test]
fn every_renderer_shows_tools_calls_results_and_late_system_messages_itself() {
    let (mut chat, words) = lettered("suctasuctct");
    chat.tools = tools();
    for name in RENDERERS.split(' ') {
        let prompt = prompt(&template(name), &chat);
        for word in words.iter().map(String::as_str).chain(["Rain?", "stops"]) {
            assert!(prompt.contains(word), "{name} lacks {word}: {prompt}");
        }
        for stand_in in ["You can call these functions", "tool_result"] {
            assert!(!prompt.contains(stand_in), "{name}: {prompt}");
        }
    }
}

#[test]
fn an_unusual_schema_is_still_declared_in_the_notation_of_the_family() {
    let parameters = json!({"additionalProperties": false, "properties": {
        "free": true,
        "linked": {"$ref": "#/properties/free"},
        "pair": {"type": "array", "items": [{"type": "string"}]},
        "either": {"anyOf": [true, {"type": "null"}], "description": null},
        "items": {"type": "object"},
        "description": {"type": "string", "description": "a < b"},
    }});
    let mut chat = question();
    chat.tools[1].parameters = Some(parameters);
    for name in RENDERERS.split(' ').chain(["gpt-oss"]) {
        let prompt = prompt(&template(name), &chat);
        assert!(!prompt.contains("You can call these"), "{name}: {prompt}");
        for word in ["free", "linked", "pair", "either", "items", "a < b"] {
            assert!(prompt.contains(word), "{name} lacks {word}: {prompt}");
        }
    }
}

#[test]
fn reasoning_can_be_turned_off_in_every_renderer() {
    let chat = asking("Hi", json!({"enable_thinking": false}));
    for name in RENDERERS.split(' ') {
        let prepared = template(name).prepare(&TOKENIZER, &chat).unwrap();
        assert!(!prepared.reply.is_reasoning(), "{name}");
    }
}

#[test]
fn the_effort_reaches_the_families_that_know_one() {
    for (name, effort, sentence) in [
        ("gpt-oss", "high", "\nReasoning: high\n"),
        ("nemotron-3.5-nano", "medium", "Hi\n\n{reasoning effort: "),
        ("qwen3.8", "high", "Reasoning effort is set to xhigh."),
        ("qwen3.8", "low", "Reasoning effort is set to low."),
    ] {
        let template = template(name);
        let says = |arguments| prompt(&template, &asking("Hi", arguments)).contains(sentence);
        assert!(says(json!({"reasoning_effort": effort})), "{name}");
        assert!(!says(json!({})), "{name}");
    }
}

#[test]
fn a_switch_of_nemotron_is_a_word_of_its_own() {
    let template = template("nemotron-3-nano");
    let prompt = |text| prompt(&template, &asking(text, json!({})));
    let ending = "\nHi<|im_end|>\n<|im_start|>assistant\n<think></think>";
    assert!(prompt("Hi /no_think").ends_with(ending));
    let ending = "\nsrc/no_thinker.py<|im_end|>\n<|im_start|>assistant\n<think>\n";
    assert!(prompt("src/no_thinker.py").ends_with(ending));
}

#[test]
fn gemma_4_replies_within_a_turn_of_its_own_after_a_result() {
    let (template, mut chat) = (template("gemma4"), lettered("uct").0);
    assert!(prompt(&template, &chat).ends_with("_text1_<turn|>\n<|turn>model\n"));
    chat.messages[1].content.clear();
    assert!(prompt(&template, &chat).ends_with("<tool_response|><|channel>thought\n"));
}

#[test]
fn the_width_of_gemma_4_chooses_its_template() {
    for (width, name) in [
        (1536_u32, "gemma4-small"),
        (2560, "gemma4-small"),
        (2816, "gemma4-large"),
        (5376, "gemma4-large"),
    ] {
        let mut metadata = model("gemma4", "");
        metadata.set("gemma4.embedding_length", width);
        let expected = for_renderer(name, &Metadata::default());
        assert_eq!(for_renderer("gemma4", &metadata), expected);
        assert_eq!(for_model(&metadata), expected);
    }
}

#[test]
fn the_architecture_or_the_vocabulary_shows_the_family() {
    #[rustfmt::skip]
    let cases = [
        ("gemma", "", "<start_of_turn>user\nHi<end_of_turn>"),
        ("gemma2", "", "<start_of_turn>user\nHi<end_of_turn>"),
        ("gemma3", "", "<start_of_turn>user\nHi<end_of_turn>"),
        ("gemma3", "<start_function_call>", "<bos><start_of_turn>user\nHi<end_of_turn>"),
        ("gptoss", "", "<|start|>user<|message|>Hi<|end|><|start|>assistant"),
        ("command-r", "", "<|USER_TOKEN|>Hi<|END_OF_TURN_TOKEN|>"),
        ("deepseek2", "", "User: Hi\n\nAssistant:"),
        ("deepseek2", "[gMASK] <sop> <arg_key>", "<|user|>Hi<|assistant|><think>"),
        ("deepseek2", "<|im_user|> <|im_middle|>", "<|im_user|>user<|im_middle|>Hi"),
        ("granite", "<|start_of_role|> <|end_of_role|>", "user<|end_of_role|>Hi"),
        ("llama", "<|start_header_id|> <|eot_id|>", "<|end_header_id|>\n\nHi<|eot_id|>"),
        ("llama", "<|start_header_id|> <|eot_id|> <|im_start|> <|im_end|>", "user\nHi<|im_end|>"),
        ("llama", "[INST] [/INST]", "[INST] Hi[/INST]"),
        ("llama4", "", "<|header_end|>\n\nHi<|eot|>"),
        ("mistral3", "", "[INST]Hi[/INST]"),
        ("olmo2", "<|im_start|> <|im_end|>", "<|user|>\nHi\n<|assistant|>\n"),
        ("olmo3", "", "<functions></functions><|im_end|>\n<|im_start|>user\nHi"),
        ("phi3", "<|user|> <|assistant|> <|end|>", "<|user|>\nHi<|end|>\n<|assistant|>\n"),
        ("phi3", "<|im_start|> <|im_sep|> <|im_end|>", "user<|im_sep|>Hi<|im_end|>"),
        ("qwen2", "<|im_start|> <|im_end|> <tool_call>", "<|im_start|>user\nHi<|im_end|>"),
        ("qwen3", "<｜User｜> <｜Assistant｜>", "<｜User｜>Hi<｜Assistant｜>"),
        ("qwen35moe", "", "Hi<|im_end|>\n<|im_start|>assistant\n<think>\n"),
    ];
    for (architecture, tokens, expected) in cases {
        let template = ChatTemplate::new(&for_model(&model(architecture, tokens)).unwrap());
        let prompt = prompt(&template.unwrap(), &asking("Hi", json!({})));
        assert!(prompt.contains(expected), "{architecture}: {prompt}");
    }
}

#[test]
fn every_format_that_tokens_show_has_a_template() {
    for tokenizer in ["gpt2", "llama"] {
        for (marks, name) in BY_TOKENS {
            let mut metadata = model("llama", &marks.join(" "));
            metadata.set("tokenizer.ggml.model", tokenizer);
            assert!(format_of(&metadata).unwrap().starts_with(name));
            assert!(for_model(&metadata).is_some(), "{name}");
        }
    }
}

#[test]
fn a_model_that_shows_no_chat_format_gets_no_template() {
    let chatml = "<|im_start|> <|im_end|>";
    let mut embedder = model("qwen3", chatml);
    embedder.set("qwen3.pooling_type", 3_u32);
    let mut mistyped = model("llama", "");
    mistyped.set("tokenizer.ggml.tokens", chatml);
    mistyped.set("llama.pooling_type", "none");
    for metadata in [
        model("llama", "<s> </s> <|im_start|>"),
        model("gpt2", chatml),
        model("bert", chatml),
        embedder,
        mistyped,
        Metadata::default(),
    ] {
        assert_eq!(for_model(&metadata), None);
    }
    assert_eq!(for_renderer("chatml", &Metadata::default()), None);
}
