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

        let cut_short = CALL.strip_suffix("</tool_call>").unwrap();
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
fn an_answer_may_mention_a_marker() {
    for (family, text) in [
        (1, "Write <function=x> there."),
        (8, "Write `<tool_call>` there."),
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
