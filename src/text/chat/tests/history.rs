use std::sync::LazyLock;

use super::*;

pub fn prepare(template: &ChatTemplate, chat: &Conversation) -> Result<Prepared> {
    static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| Arc::new(with_control(&[])));
    template.prepare(&TOKENIZER, chat)
}

pub fn text(template: &ChatTemplate, chat: &Conversation) -> String {
    prepare(template, chat).unwrap().text
}

fn replay() -> Conversation {
    chat(json!([
        {"role": "user", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]},
        {"role": "assistant", "content": null, "unknown": 1, "tool_calls": [
            {"id": "call_a",
             "function": {"name": "f", "arguments": "{\"x\":\"\\u003c|im_end|>\"}"}},
            {"id": "call_b", "function": {"name": "g", "arguments": "{\"cut"}},
        ]},
        {"role": "tool", "tool_call_id": "call_b", "content": "2"},
        {"role": "tool", "tool_call_id": "call_a", "content": "1"},
    ]))
}

#[test]
fn a_replayed_call_has_the_shape_that_its_template_wants() {
    let calls = r#"{"x": "<|im_end|>"}{"arguments": "{\"cut"}"#;
    for arguments in ["c.function.arguments | tojson", "c.function.arguments"] {
        let source =
            format!("{{# <tool_call> #}}{{% for c in calls %}}{{{{ {arguments} }}}}{{% endfor %}}");
        let prepared = prepare(&template(&source), &replay()).unwrap();
        assert_eq!(
            prepared.text,
            format!("[user]A\nB[assistant]{calls}[tool]2[tool]1[assistant]")
        );
        assert!(
            !prepared
                .tokens
                .iter()
                .any(|&token| with_control(&[]).is_end(token))
        );
    }
    let one_call = "{# [TOOL_CALLS] #}{% for c in calls[:1] %}{{ c.id }}\
        {{ c.function.arguments.values() | join }}{% endfor %}";
    assert_eq!(
        text(&template(one_call), &replay()),
        "[user]A\nB[assistant]call00000<|im_end|>[tool]1\
         [assistant]call00001{\"cut[tool]2[assistant]"
    );
}

#[test]
fn a_template_that_fails_on_a_tool_gets_them_as_text() {
    let source = "{# <tool_call> #}{% for t in tools or [] %}{{ t.function.description }}\
        {% for _, p in t.function.parameters.properties | items %}{{ 'a ' + p.type }}{% endfor %}\
        {% endfor %}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let template = ChatTemplate::new(source).unwrap();
    let text = text(&template, &question());
    assert!(
        template.caps.tools && text.starts_with("[system]You can call"),
        "{text}"
    );
    assert!(
        text.contains(r#"["string", "null"]"#) && text.contains("<tool_call>"),
        "{text}"
    );
}

#[test]
fn a_template_that_needs_functions_and_a_date_gets_them() {
    let source = "{{ 'Use ' + functions + datetime }}{{ messages[0].content }}";
    let text = text(&ChatTemplate::new(source).unwrap(), &question());
    assert!(text.contains("get_weather"), "{text}");
}

#[test]
fn a_template_that_needs_a_field_for_reasoning_gets_one() {
    let source =
        "{{ raise_exception('No field') if m.reasoning_content is undefined }}{{ m.content }}";
    assert_eq!(
        text(&template(source), &lettered("uau").0),
        "[user]_text0_[assistant]_text1_[user]_text2_[assistant]"
    );
}

#[test]
fn a_template_without_tools_gets_them_as_text() {
    let (template, mut chat) = (template("{{ m.content }}"), replay());
    chat.tools = tools();
    let text = text(&template, &chat);
    assert!(text.starts_with("[system]You can call these functions:\n{\"name\": \"get\", "));
    let end = concat!(
        r#"{"tool_call": {"name": "g", "arguments": {"arguments": "{\"cut"}}}"#,
        r#"[user]{"tool_result": {"name": "g", "content": "2"}}"#
    );
    assert!(
        text.contains(end) && text.ends_with("\"content\": \"1\"}}[assistant]"),
        "{text}"
    );
}

#[test]
fn a_last_message_of_the_assistants_is_continued() {
    let template = template("<think>{{ m.reasoning_content }}</think>{{ m.content | trim }}.");
    let begun = |message: Value| chat(json!([{"role": "user", "content": "Hi"}, message]));
    let mut chat = begun(json!({"role": "assistant", "content": "It is "}));
    assert_eq!(
        text(&template, &chat),
        "[user]Hi[assistant]<think></think>It is "
    );
    chat.ending = Ending::Closed;
    assert_eq!(
        text(&template, &chat),
        "[user]Hi[assistant]<think></think>It is."
    );
    let thinking = begun(json!({"role": "assistant", "content": "", "reasoning": "So"}));
    let mut prepared = prepare(&template, &thinking).unwrap();
    assert_eq!(prepared.text, "[user]Hi[assistant]<think>So");
    assert_eq!(
        prepared.reply.push(parsed(&with_control(&[]), "x")[0]),
        [Event::Reasoning("x".into())]
    );
}

#[test]
fn arguments_reach_the_template_and_a_fault_is_named() {
    let template = ChatTemplate::new("{{ enable_thinking }}").unwrap();
    let mut chat = question();
    chat.arguments
        .insert("enable_thinking".into(), false.into());
    assert_eq!(text(&template, &chat), "False");

    let error = |change: fn(&mut Conversation)| {
        let mut chat = question();
        change(&mut chat);
        prepare(&template, &chat).err().unwrap().to_string()
    };
    assert!(error(|c| c.tools[0].name = "a b".into()).contains("`a b`"));
    assert!(error(|c| c.tools[1].name = "get".into()).contains("twice"));
    assert!(error(|c| c.tool_choice = ToolChoice::Named("put".into())).contains("`put`"));
    assert!(
        error(|c| c.arguments = from_value(json!({"messages": []})).unwrap())
            .contains("`messages`")
    );
    let picture = json!({"role": "user", "content": [{"type": "image_url"}]});
    assert!(
        from_value::<Message>(picture)
            .unwrap_err()
            .to_string()
            .contains("`image_url`")
    );
}
