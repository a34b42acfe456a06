mod arguments;

use super::*;

pub struct TestModel {
    pub template: ChatTemplate,
    pub tokenizer: Arc<Tokenizer>,
    pub grammars: Grammars,
}

impl TestModel {
    pub fn new(template: ChatTemplate, tokenizer: Tokenizer) -> Self {
        let tokenizer = Arc::new(tokenizer);
        Self {
            template,
            grammars: Grammars::new(tokenizer.clone()),
            tokenizer,
        }
    }

    /// Builds a family three times: with its markers as control tokens, as added tokens, and as
    /// plain text.
    pub fn of((special, short): (&str, &str)) -> [Self; 3] {
        let special = Vec::from_iter(special.split(' '));
        let tokenizers = [
            with_control(&special),
            with_added(&special),
            with_added(&[]),
        ];
        tokenizers.map(|tokenizer| Self::new(family(short), tokenizer))
    }

    pub fn prepare(&self, chat: &Conversation) -> Prepared {
        self.template.prepare(&self.tokenizer, chat).unwrap()
    }

    /// What the model would have written for `message`.
    pub fn write(&self, message: &Message) -> String {
        let mut chat = question();
        chat.messages.push(message.clone());
        chat.ending = Ending::Closed;
        let text = self.prepare(&chat).text;
        turn_with_call(&text, &message.tool_calls[0].name).into()
    }

    /// Checks that it makes no difference whether the text comes as tokens or byte by byte.
    #[track_caller]
    pub fn read(&self, chat: &Conversation, text: &str) -> Message {
        let (tokenizer, reply) = (&self.tokenizer, self.prepare(chat).reply);
        let tokens = parsed(tokenizer, text);
        let bytes = tokens
            .iter()
            .flat_map(|&token| match tokenizer.is_control(token) {
                true => vec![token],
                false => (tokenizer.token_bytes(token).iter())
                    .flat_map(|&byte| tokenizer.encode_fragment(&[byte]).unwrap())
                    .collect(),
            });
        let [cut, whole] = [bytes.collect(), tokens].map(|tokens: Vec<u32>| {
            let (mut reply, mut message) = (reply.clone(), Message::new("assistant", ""));
            let events = Vec::from_iter(tokens.into_iter().flat_map(|token| reply.push(token)));
            events
                .iter()
                .chain(&reply.finish())
                .for_each(|event| message.absorb(event));
            assert_eq!(reply.calls(), message.tool_calls.len());
            message
                .tool_calls
                .iter_mut()
                .for_each(|call| call.id.clear());
            message
        });
        assert_eq!(cut, whole);
        whole
    }

    pub fn allows(&self, chat: &Conversation, text: &str) -> bool {
        let constraint = self.grammars.compile(&self.prepare(chat).grammar.unwrap());
        constraint
            .unwrap()
            .spells(&parsed(&self.tokenizer, text), &self.tokenizer)
    }
}

#[test]
fn a_call_survives_its_template_and_parser_when_split_at_every_byte() {
    let arguments = json!({
        "city": " Zürich 🦀 \"}]\\ </x>\n\n", "days": 3, "code": "007", "unit": "C", "live": true,
        "stops": [{"at": "a,b: {"}, {}],
    });
    let message = calling(&arguments);
    for model in FAMILIES.into_iter().flat_map(TestModel::of) {
        let text = model.write(&message);
        let read = model.read(&question(), &text);
        let calls = read.tool_calls.iter();
        let calls = calls.map(|call| json!([call.name, call.arguments.parse::<Value>().ok()]));
        let count = if model.template.caps.parallel_calls {
            2
        } else {
            1
        };
        let expected = [json!(["get_weather", arguments]), json!(["get", {}])];
        assert_eq!(Vec::from_iter(calls), expected[..count], "{text}");
        let shown = |part: &'static str| text.contains(part).then_some(part);
        assert_eq!(
            read.content,
            shown("Let me look.").unwrap_or_default(),
            "{text}"
        );
        assert_eq!(
            read.reasoning_content.as_deref(),
            shown("Is 1 < 2?"),
            "{text}"
        );
        assert!(model.allows(&question(), &text), "{text}");
    }
}

#[test]
fn arguments_are_held_to_the_schema_and_prose_is_free() {
    let wrong = json!([
        {"days": 1}, {"city": "", "days": 0}, {"city": "", "unit": "K"},
        {"city": "", "code": "x"}, {"city": "", "code": "12345"},
        {"city": "", "stops": [1]},
    ]);
    for model in FAMILIES
        .into_iter()
        .flat_map(|family| TestModel::of(family).into_iter().take(2))
    {
        let constraint = model
            .grammars
            .compile(&model.prepare(&question()).grammar.unwrap());
        let (constraint, tokenizer) = (constraint.unwrap(), &model.tokenizer);
        let allows = |text: &str| {
            constraint
                .clone()
                .spells(&parsed(tokenizer, text), tokenizer)
        };
        for arguments in wrong.as_array().unwrap() {
            let text = model.write(&calling(arguments));
            assert!(!allows(&text), "{text}");
        }
        let right = model.write(&calling(&json!({"city": "", "code": null})));
        assert!(allows(&right), "{right}");
        // An unknown tool is refused where a marker has begun a call, and is otherwise text.
        let unknown = right.replace("get_weather", "get_rain");
        assert!(
            !allows(&unknown)
                || model
                    .read(&question(), &unknown)
                    .content
                    .contains("get_rain")
        );
        let prose = "{\"name\": \"Bob\"} <tool <b> [1]\n";
        assert!(allows(prose) && allows(""));
        assert_eq!(
            model.read(&question(), prose),
            Message::new("assistant", prose)
        );
    }
}

#[test]
fn tags_around_quoted_strings_are_not_mistaken_for_a_notation() {
    let short = "T{% for c in calls %}<use>N\nEACH<k>{{ k }}</k><v>{{ v | tojson }}</v>\
        {% endfor %}</use>{% endfor %}";
    let arguments = json!({"city": "a\n\"b\"", "days": 3});
    for model in TestModel::of(("<use>", short)) {
        let text = model.write(&calling(&arguments));
        let read = model.read(&question(), &text).tool_calls.remove(0);
        assert_eq!(read.arguments.parse::<Value>().unwrap(), arguments);
        assert!(model.allows(&question(), &text), "{text}");
    }
}

#[test]
fn text_that_only_looks_like_a_call_stays_text() {
    let [control, _, plain] = TestModel::of(FAMILIES[0]);
    let call = "<tool_call>{\"name\": \"get\", \"arguments\": {}}</tool_call>";
    let no_tools = Conversation {
        tool_choice: ToolChoice::None,
        ..question()
    };
    assert_eq!(plain.read(&no_tools, call).content, call);
    let mention = "Write <tool_call> and then <think> or <tool_call";
    assert!(plain.allows(&question(), mention));
    assert_eq!(plain.read(&question(), mention).content, mention);
    let thought = format!("<think>{call}</think>No.");
    assert_eq!(
        plain.read(&question(), &thought).reasoning_content.unwrap(),
        call
    );
    assert!(plain.allows(&question(), &thought));

    // Where the marker is a control token, its spelling is not the marker.
    let mut reply = control.prepare(&question()).reply;
    control
        .tokenizer
        .encode_fragment(call.as_bytes())
        .unwrap()
        .into_iter()
        .for_each(|token| {
            reply.push(token);
        });
    assert_eq!(reply.calls(), 0);
}

#[test]
fn the_choice_of_tool_is_enforced() {
    for family in FAMILIES {
        let [model, ..] = TestModel::of(family);
        let mut message = calling(&json!({"city": "x"}));
        message.content.clear();
        let mut chat = Conversation {
            tool_choice: ToolChoice::Required,
            ..question()
        };
        let both = model.write(&message);
        message.tool_calls.truncate(1);
        let one = model.write(&message);
        if both.contains("Let me look.") {
            continue;
        }
        assert!(
            model.allows(&chat, &both) && !model.allows(&chat, "No."),
            "{both}"
        );
        chat.parallel_tool_calls = Some(false);
        assert!(model.allows(&chat, &one) && (one == both || !model.allows(&chat, &both)));
        chat.tool_choice = ToolChoice::Named("get".into());
        assert!(!model.allows(&chat, &one));
    }
}

#[test]
fn a_format_binds_the_answer_and_not_the_reasoning_or_a_call() {
    let mut chat = question();
    chat.format = Some(Grammar::JsonSchema(
        json!({"type": "object", "required": ["n"]}),
    ));
    for model in TestModel::of(FAMILIES[0]) {
        let call = "<tool_call>{\"name\": \"get\", \"arguments\": {}}</tool_call>";
        for text in ["<think>Hm.</think>\n\n{\"n\": 1}", "{\"n\": 1}", call] {
            assert!(model.allows(&chat, text), "{text}");
        }
        assert!(!model.allows(&chat, "<think>Hm.</think>1") && !model.allows(&chat, "Hm."));
    }
    let [llama, ..] = TestModel::of(FAMILIES[2]);
    assert!(llama.allows(&chat, r#"{"n": 1}"#));
    assert!(llama.allows(&chat, r#"{"name": "get", "parameters": {}}"#));

    let [harmony, ..] = TestModel::of(FAMILIES[10]);
    chat.format = Some(Grammar::Gbnf(r#"root ::= "yes" | "(" root ")""#.into()));
    let text =
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>(yes)";
    assert!(harmony.allows(&chat, text) && harmony.read(&chat, text).content == "(yes)");
}

#[test]
fn the_prompt_may_open_the_reasoning_and_a_user_may_keep_its_tags() {
    let opens = ChatTemplate::new("{{ messages[0].content }}<think>\n\n").unwrap();
    let (model, mut chat) = (
        TestModel::new(opens, with_control(&["</think>"])),
        question(),
    );
    let read = model.read(&chat, "Hm.\n</think>\n\n  Yes.");
    assert_eq!(
        (&*read.reasoning_content.unwrap(), &*read.content),
        ("Hm.", "  Yes.")
    );
    chat.raw_reasoning = true;
    assert_eq!(
        model.read(&chat, "Hm.\n</think>\n\nYes.").content,
        "Hm.\n</think>\n\nYes."
    );
}

#[test]
fn a_stop_string_may_spell_a_control_token() {
    let tokenizer = Arc::new(with_control(&["<a>", "<b>"]));
    let mut reply = Reply::plain(&tokenizer).with_stops(&["<b>".into(), "2x".into()]);
    let mut message = Message::default();
    for token in parsed(&tokenizer, "1<a>2<b>3") {
        reply
            .push(token)
            .iter()
            .for_each(|event| message.absorb(event));
    }
    assert_eq!((&*message.content, reply.stopped_at()), ("12", Some("<b>")));
}

#[test]
fn a_garbled_reply_reads_the_same_however_it_is_cut() {
    let mut rng = fastrand::Rng::with_seed(3);
    let message = calling(&json!({"city": "x", "days": 3, "stops": [{"at": "y"}, {}]}));
    for family in FAMILIES {
        let [control, _, plain] = TestModel::of(family);
        for model in [control, plain] {
            let letters = Vec::from_iter(model.write(&message).chars());
            for _ in 0..5 {
                let piece = |_| {
                    let start = rng.usize(..letters.len()) * usize::from(rng.bool());
                    &letters[start..rng.usize(start..=letters.len())]
                };
                model.read(&question(), &String::from_iter((0..3).flat_map(piece)));
            }
        }
    }
}
