//! Where reasoning ends, and what does not apply to it.

use super::replies::TestModel;
use super::*;

const CALL: &str = "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n\
    </function>\n</tool_call>";

/// A template whose every prompt opens the reasoning, with its markers as tokens and as text.
fn models() -> [TestModel; 2] {
    let source = family(&format!("<think>\nR\n</think>\n\n{}", FAMILIES[1].1));
    let source = source
        .source()
        .replace("'[assistant]' if", "'[assistant]<think>\\n' if");
    let markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"];
    [with_control(&markers), with_added(&[])]
        .map(|tokenizer| TestModel::new(ChatTemplate::new(&source).unwrap(), tokenizer))
}

fn required() -> Conversation {
    Conversation {
        tool_choice: ToolChoice::Required,
        ..question()
    }
}

fn parts(message: Message) -> (String, String, Vec<String>) {
    let calls = message.tool_calls.into_iter().map(|call| call.arguments);
    (
        message.reasoning_content.unwrap_or_default(),
        message.content,
        calls.collect(),
    )
}

fn expected(reasoning: &str, text: &str, calls: usize) -> (String, String, Vec<String>) {
    (
        reasoning.into(),
        text.into(),
        vec![r#"{"city": "Oslo"}"#.into(); calls],
    )
}

#[test]
fn whole_calls_end_reasoning_that_was_left_open() {
    for model in models() {
        for tool_choice in [ToolChoice::Auto, ToolChoice::Required] {
            let chat = Conversation {
                tool_choice,
                ..question()
            };
            for count in 1..=2 {
                let text = format!("I will look.\n\n{}", format!("{CALL}\n").repeat(count));
                assert_eq!(
                    parts(model.read(&chat, &text)),
                    expected("I will look.", "", count)
                );
                assert!(model.allows(&chat, &text), "{text}");
            }
        }
    }
}

#[test]
fn a_call_ends_open_reasoning_in_every_notation_with_a_marker() {
    let mut message = calling(&json!({"city": "Oslo"}));
    message.tool_calls.truncate(1);
    for model in FAMILIES.into_iter().flat_map(TestModel::of) {
        let TemplateCaps { turn, format, .. } = &model.template.caps;
        if turn.can_reason() && !format.first.is_empty() {
            let text = model.write(&message).replace(&turn.close, "");
            let calls = parts(model.read(&question(), &text)).2;
            assert_eq!(
                calls.concat().replace(' ', ""),
                r#"{"city":"Oslo"}"#,
                "{text}"
            );
            assert!(model.allows(&question(), &text), "{text}");
        }
    }
}

#[test]
fn what_reasoning_only_mentions_stays_reasoning() {
    let thoughts = [
        "Some write <function=x>, and some <tool_call> first.".into(),
        "It begins <tool_call>\n<function=get_weather> and goes on.".into(),
        "Then <tool_call>\n<function=get_weather>\n<parameter=city>\nwhere?".into(),
        format!("I could write {CALL} but where?"),
        format!("A draft:\n{CALL}"),
    ];
    for model in models() {
        for thought in &thoughts {
            for (rest, answer, calls) in [(CALL, "", 1), ("No.", "No.", 0)] {
                let text = format!("{thought}\n</think>\n\n{rest}");
                assert_eq!(
                    parts(model.read(&question(), &text)),
                    expected(thought, answer, calls)
                );
                assert!(model.allows(&question(), &text), "{text}");
            }
        }
        let text = format!("{}\n{CALL}", thoughts[3]);
        assert_eq!(
            parts(model.read(&question(), &text)),
            expected(&thoughts[3], "", 1)
        );
        assert!(model.allows(&question(), &text));

        let cut_short = CALL.strip_suffix("</function>\n</tool_call>").unwrap();
        for text in [
            cut_short,
            &CALL.replace("city", "days"),
            &CALL.replace("get_", "set_"),
        ] {
            assert_eq!(parts(model.read(&question(), text)), expected(text, "", 0));
        }
    }
}

#[test]
fn a_reply_can_end_in_open_reasoning_unless_a_call_is_required() {
    for model in models() {
        for text in ["thinking", &format!("t\n{CALL}\nDone.")] {
            assert_eq!(parts(model.read(&question(), text)), expected(text, "", 0));
            assert!(model.allows(&question(), text), "{text}");
            assert!(!model.allows(&required(), text), "{text}");
        }
    }
}

#[test]
fn a_call_counts_without_its_outer_tags_or_before_an_empty_answer() {
    let bare = CALL
        .replace("<tool_call>\n", "")
        .replace("\n</tool_call>", "");
    for model in models() {
        for rest in [
            &bare,
            &format!("{CALL}\n</think>"),
            &format!("{CALL}</think>\n\n"),
        ] {
            let text = format!("hm\n{rest}");
            assert_eq!(parts(model.read(&question(), &text)), expected("hm", "", 1));
            assert!(model.allows(&question(), &text), "{text}");
        }
    }
}

#[test]
fn a_call_that_was_only_begun_does_not_swallow_the_real_one() {
    let hermes = r#"<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>"#;
    let glm =
        "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>";
    let check = |model: TestModel, open, thought: &str, call| {
        let text = format!("{open}{thought}\n{call}");
        assert_eq!(
            parts(model.read(&question(), &text)),
            expected(thought, "", 1)
        );
        assert!(model.allows(&question(), &text), "{text}");
    };
    for model in models() {
        check(
            model,
            "",
            "As <function=get_weather>\n<parameter=city>\n and so on.",
            CALL,
        );
    }
    for (family, thought, call) in [
        (
            0,
            r#"Like <tool_call>{"name": "get", "arguments": { etc. Go"#,
            hermes,
        ),
        (8, "Like <tool_call>get_weather<arg_key> etc.", glm),
    ] {
        for model in TestModel::of(FAMILIES[family]) {
            check(model, "<think>", thought, call);
        }
    }
}

#[test]
fn a_required_call_may_follow_a_mention_in_open_reasoning() {
    for model in models() {
        for thought in [
            "use <tool_call> now",
            "a </tool_call>, <function=get> or <function=x>",
        ] {
            let text = format!("{thought}\n{CALL}");
            assert_eq!(
                parts(model.read(&required(), &text)),
                expected(thought, "", 1)
            );
            assert!(model.allows(&required(), &text), "{text}");
            assert!(!model.allows(&required(), thought), "{thought}");
        }
    }
}

#[test]
fn a_call_in_open_reasoning_may_quote_the_closing_tag() {
    let [_, model] = models();
    let text = format!("hm\n{}", CALL.replace("Oslo", "a</think>b"));
    let call = r#"{"city": "a</think>b"}"#.into();
    assert_eq!(
        parts(model.read(&question(), &text)),
        ("hm".into(), "".into(), vec![call])
    );
    assert!(model.allows(&question(), &text));
}

#[test]
fn the_first_call_counts_where_only_one_is_allowed() {
    let chat = Conversation {
        parallel_tool_calls: Some(false),
        ..question()
    };
    let text = format!("hm\n{CALL}\n{}", CALL.replace("Oslo", "Rome"));
    for model in models() {
        assert_eq!(parts(model.read(&chat, &text)), expected("hm", "", 1));
    }
}

#[test]
fn a_call_on_another_channel_ends_open_reasoning() {
    let text = "<|channel|>analysis<|message|>hm<|channel|>commentary to=functions.get_weather \
        <|constrain|>json<|message|>{\"city\": \"Oslo\"}";
    for model in TestModel::of(FAMILIES[10]) {
        for chat in [question(), required()] {
            assert_eq!(parts(model.read(&chat, text)), expected("hm", "", 1));
            assert!(model.allows(&chat, text));
        }
    }
}

#[test]
fn a_budget_can_close_a_draft_that_goes_on_and_on() {
    let begun = "<tool_call>\n<function=get_weather>\n<parameter=city>\n";
    for model in models() {
        for text in [format!("{begun}{}", "b ".repeat(300)), begun.repeat(15)] {
            let (mut reply, mut message) = (model.prepare(&question()).reply, Message::default());
            let mut push = |reply: &mut Reply, tokens: Vec<u32>| {
                let events = tokens.into_iter().flat_map(|token| reply.push(token));
                events.for_each(|event| message.absorb(&event));
            };
            push(&mut reply, parsed(&model.tokenizer, &text));
            assert!(reply.is_reasoning(), "{text}");
            let end = reply.reasoning_end();
            push(&mut reply, end);
            push(&mut reply, parsed(&model.tokenizer, "Yes."));
            assert!(!reply.is_reasoning());
            assert_eq!(parts(message), expected(text.trim_end(), "Yes.", 0));
        }
    }
}

#[test]
fn an_answer_may_mention_a_marker() {
    for (family, text) in [
        (0, "Write <tool_call>{...}</tool_call> there."),
        (
            0,
            r#"Write <tool_call>{"name": "get", "arguments": ...} there."#,
        ),
        (1, "Write <function=x> there."),
        (1, "Use <function=get> here, or <function=get>"),
        (
            1,
            "Use <tool_call>\n<function=get> or <tool_call>\n<function=*> here.",
        ),
        (4, "Use [TOOL_CALLS]get or [TOOL_CALLS] here."),
        (8, "Write `<tool_call>` there."),
        (18, "Write >> use: and then a name."),
        (8, "Write <tool_call></tool_call> around it"),
        (
            8,
            "The <tool_call>-tag, <tool_call>getter and <tool_call>get are <tool_call>",
        ),
    ] {
        let [_, added, plain] = TestModel::of(FAMILIES[family]);
        for model in [added, plain] {
            assert!(model.allows(&question(), text), "{text}");
            assert_eq!(model.read(&question(), text).content, text);
        }
    }
}

#[test]
fn stop_strings_apply_to_the_answer_alone() {
    let read = |model: &TestModel, raw_reasoning, text: &str| {
        let reply = model
            .prepare(&Conversation {
                raw_reasoning,
                ..question()
            })
            .reply;
        let (mut reply, mut message) = (reply.with_stops(&["Oslo".into()]), Message::default());
        let events = Vec::from_iter(
            parsed(&model.tokenizer, text)
                .into_iter()
                .flat_map(|it| reply.push(it)),
        );
        events
            .iter()
            .chain(&reply.finish())
            .for_each(|event| message.absorb(event));
        (parts(message), reply.stopped_at().is_some(), reply.calls())
    };
    for model in models() {
        let text = format!("Oslo?\n</think>\n\nIn Oslo, yes.\n{CALL}");
        assert_eq!(
            read(&model, false, &text),
            (expected("Oslo?", "In ", 0), true, 0)
        );
        assert_eq!(
            read(&model, true, &text),
            (expected("", "Oslo?\n</think>\n\nIn ", 0), true, 0)
        );
        let text = format!("Oslo?</think>Os\n{CALL}");
        assert_eq!(
            read(&model, false, &text),
            (expected("Oslo?", "Os", 1), false, 1)
        );
    }
}

#[test]
fn reasoning_that_is_off_is_closed_in_the_prompt() {
    let mut chat = question();
    chat.arguments
        .insert("enable_thinking".into(), false.into());
    for model in models() {
        assert!(
            model
                .prepare(&question())
                .text
                .ends_with("[assistant]<think>\n")
        );
        assert!(
            model
                .prepare(&chat)
                .text
                .ends_with("[assistant]<think>\n\n</think>\n\n")
        );
        assert_eq!(parts(model.read(&chat, "Yes.")), expected("", "Yes.", 0));
        assert!(model.allows(&chat, "Yes."));
    }
}

#[test]
fn reasoning_can_be_closed_wherever_a_reply_says_that_it_is_reasoning() {
    let [harmony, ..] = TestModel::of(FAMILIES[10]);
    let answer = "<|channel|>final<|message|>Yes.";
    let channels = format!("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{answer}");
    let [control, plain] = models();
    let tags = format!("Hm 🦀 <tool_call>\n</think>\n\n{CALL}");
    for (model, text, answer) in [
        (harmony, &channels, answer),
        (control, &tags, "Yes."),
        (plain, &tags, "Yes."),
    ] {
        let Prepared {
            grammar, mut reply, ..
        } = model.prepare(&question());
        let constraint = model.grammars.compile(&grammar.unwrap()).unwrap();
        let (tokens, mut places) = (parsed(&model.tokenizer, text), 0);
        for (index, &token) in tokens.iter().enumerate() {
            reply.push(token);
            assert_eq!(reply.is_reasoning(), !reply.reasoning_end().is_empty());
            if reply.is_reasoning() {
                let rest = [reply.reasoning_end(), parsed(&model.tokenizer, answer)].concat();
                let (mut closed, mut message) = (reply.clone(), Message::default());
                rest.iter()
                    .flat_map(|&it| closed.push(it))
                    .for_each(|event| message.absorb(&event));
                assert_eq!(message.content, "Yes.");
                let whole = [&tokens[..=index], &rest].concat();
                assert!(constraint.clone().spells(&whole, &model.tokenizer));
                places += 1;
            }
        }
        assert!(places > 1 && !reply.is_reasoning());
    }
}
