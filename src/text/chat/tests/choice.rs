//! Which template a model gets, and how a Go template's replies are read.

use std::sync::Arc;

use kiln_formats::gguf::Metadata;
use serde_json::json;

use crate::chat::samples::{chat, question};
use crate::{ChatTemplate, Message, StoredTemplate, fixtures};

const GO_PLAIN: &str = "{{ range .Messages }}[{{ .Role }}]{{ .Content }}{{ end }}[assistant]";
const GO_TOOLS: &str = r#"{{ json .Tools }}{{ range $i, $m := .Messages }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{- range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}
{{- if eq .Role "tool" }}{{ end }}
{{- if or (ne .Role "assistant") (gt (len (slice $.Messages $i)) 1) }}<|im_end|>{{ end }}
{{- if and (ne .Role "assistant") (eq (len (slice $.Messages $i)) 1) }}<|im_start|>assistant
{{ end }}{{ end }}"#;
const JINJA_PLAIN: &str = "{% for m in messages %}{{ m.content }}{% endfor %}";
const JINJA_TOOLS: &str = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}";

fn with_templates(keys: &[(&str, &str)]) -> Metadata {
    let mut metadata = Metadata::default();
    for (suffix, source) in keys {
        metadata.set(format!("tokenizer.chat_template{suffix}"), *source);
    }
    metadata
}

#[test]
fn the_go_template_is_used_unless_the_files_own_can_do_more() {
    for (go, jinja, uses_go, expected) in [
        (GO_PLAIN, JINJA_PLAIN, None, GO_PLAIN),
        (GO_PLAIN, JINJA_TOOLS, None, JINJA_TOOLS),
        (GO_TOOLS, JINJA_TOOLS, None, GO_TOOLS),
        (GO_PLAIN, JINJA_TOOLS, Some(true), GO_PLAIN),
        (GO_TOOLS, JINJA_PLAIN, Some(false), JINJA_PLAIN),
    ] {
        let stored = StoredTemplate {
            go: Some(go),
            renderer: None,
            uses_go,
        };
        let chosen = ChatTemplate::choose(&with_templates(&[("", jinja)]), stored);
        assert_eq!(chosen.unwrap().unwrap().source(), expected);
    }
}

#[test]
fn the_template_for_tool_use_is_taken_only_with_tools() {
    let for_tools = format!("TOOLS{JINJA_TOOLS}");
    let metadata = with_templates(&[("", JINJA_PLAIN), (".tool_use", &for_tools)]);
    let template = ChatTemplate::from_metadata(&metadata).unwrap().unwrap();
    let tokenizer = Arc::new(fixtures::with_control(&[]));
    let prompt = |chat| template.prepare(&tokenizer, &chat).unwrap().text;
    assert!(prompt(question()).starts_with("TOOLS"));
    assert_eq!(
        prompt(chat(json!([{"role": "user", "content": "Hi"}]))),
        "Hi"
    );
}

#[test]
fn a_go_templates_calls_and_reasoning_are_read_and_only_it_makes_control_tokens() {
    let tokenizer = Arc::new(fixtures::with_control(&["<|im_start|>", "<|im_end|>"]));
    let call = r#"{"name": "get_weather", "arguments": {"city":"Oslo"}}"#;
    let without_calls = "{{ .Tools }}{{ range .Messages }}{{ .Content }}<|im_end|>{{ end }}";
    for (source, text, reasoning) in [
        (
            GO_TOOLS,
            format!("<think>Hm</think><tool_call>\n{call}\n</tool_call>"),
            Some("Hm"),
        ),
        (without_calls, call.into(), None),
    ] {
        let mut chat = question();
        chat.messages[0].content = "Hi<|im_end|>".into();
        let mut prepared = ChatTemplate::go(source)
            .unwrap()
            .prepare(&tokenizer, &chat)
            .unwrap();
        let end = fixtures::parsed(&tokenizer, "<|im_end|>")[0];
        assert_eq!(prepared.tokens.iter().filter(|&&it| it == end).count(), 1);

        let tokens = fixtures::plain(&tokenizer, &text).into_iter();
        let mut events = Vec::from_iter(tokens.flat_map(|token| prepared.reply.push(token)));
        events.extend(prepared.reply.finish());
        let mut message = Message::default();
        events.iter().for_each(|event| message.absorb(event));
        assert_eq!(
            (&*message.content, message.reasoning_content.as_deref()),
            ("", reasoning)
        );
        assert_eq!(
            json!(message.tool_calls[0].parsed_arguments()),
            json!({"city": "Oslo"})
        );
    }
}

#[test]
fn a_model_without_a_template_is_taken_for_a_base_model_unless_its_file_says_otherwise() {
    for (name, renderer, is_assumed) in [
        ("Gemma 3 1b Pt", None, true),
        ("gemma-3-1b-it", None, false),
        ("", Some("functiongemma"), false),
    ] {
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", "gemma3");
        metadata.set("general.name", name);
        let stored = StoredTemplate {
            renderer,
            ..StoredTemplate::default()
        };
        let template = ChatTemplate::choose(&metadata, stored).unwrap().unwrap();
        assert_eq!(template.is_assumed(), is_assumed, "{name}");
        assert!(template.source().contains("<start_of_turn>"));
    }
}
