//! No message is lost, whatever the template and the order of the roles.

use kiln_base::Cause;

use super::history::{prepare, text};
use super::*;

/// Each of these drops or refuses some messages, as published templates do.
const LOSSY: [&str; 8] = [
    // Only the first message can be the system's.
    "{% for m in messages if m.role not in ['system', 'developer'] %}\
     {{ messages[0].content if loop.first }}[{{ m.role }}]{{ m.content }}{% endfor %}",
    // The last system message wins.
    "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}\
     {% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}",
    // The roles must alternate.
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}\
     {{ raise_exception('Take turns') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}",
    // A message with calls shows no text.
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{% for c in m.tool_calls %}\
     <use>{{ c.function.name }}{{ c.function.arguments | tojson }}</use>\
     {% else %}{{ m.content }}{% endfor %}{% endfor %}{{ '[assistant]' if add_generation_prompt }}",
    // A result is shown only directly after its call.
    "{% for m in messages %}{% if m.role != 'tool' or (loop.previtem or {}).tool_calls %}\
     [{{ m.role }}]{{ m.content }}{% endif %}{% for c in m.tool_calls %}\
     <use>{{ c.function.name }}{{ c.function.arguments | tojson }}</use>{% endfor %}{% endfor %}",
    // Only the last message is shown.
    "Say: {{ messages[-1].content }}",
    // The system message waits for a turn of the user's.
    "{% set ns = namespace(rule='') %}{% for m in messages %}{% if m.role == 'system' %}\
     {% set ns.rule = m.content %}{% elif m.role == 'user' %}[user]{{ ns.rule }}{{ m.content }}\
     {% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}",
    // Content has to be a list of parts.
    "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}{{ part.text }}{% endfor %}\
     {% endfor %}",
];

#[track_caller]
fn assert_whole(template: &ChatTemplate, order: &str) {
    let (chat, words) = lettered(order);
    let prompt = text(template, &chat);
    let lost = words.iter().find(|word| !prompt.contains(*word));
    assert_eq!(lost, None, "{order} as {prompt}\nby {}", template.source());
}

#[test]
fn every_message_reaches_the_prompt_wherever_it_stands() {
    let pairs = "sduact"
        .chars()
        .flat_map(|a| "sduact".chars().map(move |b| format!("{a}{b}")));
    let orders = Vec::from_iter(pairs.flat_map(|it| [format!("{it}u"), format!("suct{it}"), it]));
    for source in LOSSY {
        let template = ChatTemplate::new(source).unwrap();
        orders
            .iter()
            .for_each(|order| assert_whole(&template, order));
    }
}

#[test]
fn every_named_template_shows_every_message() {
    for name in ChatTemplate::names() {
        let template = ChatTemplate::new(ChatTemplate::named(name).unwrap()).unwrap();
        assert_whole(&template, "sductasu");
    }
    let chatml = ChatTemplate::new(ChatTemplate::named("chatml").unwrap()).unwrap();
    assert_eq!(
        text(&chatml, &lettered("u").0),
        "<|im_start|>user\n_text0_<|im_end|>\n<|im_start|>assistant\n"
    );
    assert_eq!(ChatTemplate::named("unheard-of"), None);
}

#[test]
fn a_conversation_is_changed_no_more_than_its_template_needs() {
    let [last_wins, no_text] = [1, 3].map(|index| ChatTemplate::new(LOSSY[index]).unwrap());
    assert_eq!(
        text(&last_wins, &lettered("ddu").0),
        "_text0_\n\n_text1_[user]_text2_"
    );
    assert_eq!(
        text(&last_wins, &lettered("sus").0),
        "_text0_[user]_text1_[user]_text2_"
    );
    assert_eq!(
        text(&no_text, &lettered("uct").0),
        "null[user]_text0_[assistant]_text1_\n<use>get_weather{\"city\": \"_city1_\"}</use>\
         [tool]_text2_[assistant]"
    );
}

#[test]
fn a_template_that_scans_all_messages_for_each_renders_a_long_conversation() {
    let turn = "[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}<use>{{ c.function.name }}\
        {{ c.function.arguments | tojson }}</use>{% endfor %}{{ '!' if loop.last }}{% endfor %}";
    let scan =
        "{% for other in messages %}{% set text = 'x' * 6400 * loop.revindex0 ** 0 %}{% endfor %}";
    let [linear, quadratic] = ["", scan]
        .map(|scan| ChatTemplate::new(&format!("{{% for m in messages %}}{scan}{turn}")).unwrap());
    for turns in ["au", "ct", "ctau"] {
        let (chat, _) = lettered(&format!("su{}", turns.repeat(400 / turns.len())));
        let whole = json!({"messages": chat.messages});
        assert!(
            quadratic
                .template
                .render(&whole)
                .is_err_and(|it| it.to_string().contains("steps"))
        );
        assert_eq!(text(&quadratic, &chat), text(&linear, &chat));
    }
}

#[test]
fn a_conversation_that_is_too_long_to_render_is_a_prompt_that_is_too_long() {
    let template = template("{{ m.content }}");
    let long_text = vec![Message::new("user", "x".repeat(17 << 20))];
    for messages in [long_text, vec![Message::new("user", ""); 200_000]] {
        let chat = Conversation {
            messages,
            ..question()
        };
        let error = prepare(&template, &chat).err().unwrap();
        assert!(
            matches!(error.cause(), Some(Cause::PromptTooLong { .. })),
            "{error}"
        );
    }
}

#[test]
fn only_allowed_tools_can_be_called_and_all_are_shown() {
    let listed =
        json!({"mode": "required", "tools": [{"type": "function", "function": {"name": "get"}}]});
    let nested = json!({"type": "allowed_tools", "allowed_tools": listed});
    let flat = json!({
        "type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "get"}],
    });
    let [model, ..] = replies::TestModel::of(FAMILIES[0]);
    let call = |name| format!(r#"<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>"#);
    for choice in [nested, flat] {
        let chat = Conversation {
            tool_choice: from_value(choice).unwrap(),
            ..question()
        };
        assert!(model.prepare(&chat).text.contains("get_weather"));
        assert!(model.allows(&chat, &call("get")) && !model.allows(&chat, "No."));
        assert!(!model.allows(
            &chat,
            &call("get_weather").replace("{}", r#"{"city": "x"}"#)
        ));
    }
}

#[test]
fn a_part_of_a_result_that_cannot_be_read_becomes_a_note() {
    let parts = json!([{"type": "text", "text": "See:"}, {"type": "image_url"}]);
    for role in ["tool", "function"] {
        let message: Message = from_value(json!({"role": role, "content": parts})).unwrap();
        assert!(message.content.starts_with("See:\n[image omitted: "));
    }
}

/// The base64 of `GIF89a` and of `fLaC`, which is all that it takes to tell their kinds.
const GIF: &str = "R0lGODlh";
const FLAC: &str = "ZkxhQw==";

fn places(message: &Message) -> Vec<(usize, &str)> {
    let media = message.media.iter();
    media.map(|it| (it.at, it.media.kind.name())).collect()
}

#[test]
fn media_keep_their_places_among_the_texts_and_are_written_back() {
    let text = |text| json!({"type": "text", "text": text});
    let url = format!("data:image/gif;base64,{GIF}");
    let picture = json!({"type": "image_url", "image_url": {"url": url}});
    let sound = json!({"type": "input_audio", "input_audio": {"data": FLAC, "format": "flac"}});
    let parts = json!([text("a"), text("é"), picture, sound, text("c"), picture]);
    let message: Message = from_value(json!({"role": "user", "content": parts})).unwrap();
    assert_eq!(message.content, "a\néc");
    assert_eq!(places(&message), [(4, "image"), (4, "audio"), (5, "image")]);
    let parts = json!([text("a\né"), picture, sound, text("c"), picture]);
    assert_eq!(json!(message), json!({"role": "user", "content": parts}));
}

#[test]
fn ollamas_images_take_the_places_of_their_tags_or_come_first() {
    let read = |text| {
        let wire = json!({"role": "user", "content": text, "images": [GIF, FLAC]});
        let message: Message = from_value(wire).unwrap();
        (message.content.clone(), json!(places(&message)))
    };
    for (given, text, expected) in [
        ("ab", "ab", json!([[0, "image"], [0, "audio"]])),
        ("a[img]b", "ab", json!([[0, "audio"], [1, "image"]])),
        ("[img-1]a[img]", "a", json!([[0, "audio"], [1, "image"]])),
        (
            "[img][img][img]",
            "[img]",
            json!([[0, "image"], [0, "audio"]]),
        ),
        (
            "[img-2][imgs",
            "[img-2][imgs",
            json!([[0, "image"], [0, "audio"]]),
        ),
    ] {
        assert_eq!(read(given), (text.into(), expected), "{given}");
    }
}

#[test]
fn a_refusal_and_a_call_of_the_older_api_are_read() {
    let call = json!({"name": "get", "arguments": "{}"});
    let wire = json!({"role": "assistant", "refusal": "No.", "function_call": call});
    let usual = json!({"role": "assistant", "content": "No.", "tool_calls": [{"function": call}]});
    assert_eq!(
        from_value::<Message>(wire).unwrap(),
        from_value(usual).unwrap()
    );
}

#[test]
fn only_what_is_plainly_reasoning_is_cut_from_an_earlier_answer() {
    let closed = template("{{ m.content.split('</think>')[-1] }}");
    let opened = closed
        .source()
        .replace("'[assistant]' if", "'[assistant]<think>' if");
    let opened = ChatTemplate::new(&opened).unwrap();
    let check = |template, content: &str, shown: &str| {
        let mut chat = lettered("uau").0;
        chat.messages[1].content = content.into();
        let prompt = text(template, &chat);
        assert!(
            prompt.contains(&format!("[assistant]{shown}[user]")),
            "{prompt}"
        );
    };
    for template in [&closed, &opened] {
        for content in ["It ends with </think>", "Write `</think>` there."] {
            check(template, content, content);
        }
        check(template, "<think>Hm</think>A </think> B", "A </think> B");
    }
    check(&closed, "Hm\n</think>Yes", "Hm\n</think>Yes");
    check(&opened, "Hm\n</think>Yes", "Yes");
}

#[test]
fn a_question_that_looks_like_a_result_is_not_refused() {
    let source = "{{ raise_exception('No query') if messages[-1].content.endswith('</result>') }}\
        {% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let chat = chat(json!([{"role": "user", "content": "<result>x</result>"}]));
    assert_eq!(
        text(&ChatTemplate::new(source).unwrap(), &chat),
        "[user]<result>x</result>"
    );
}
