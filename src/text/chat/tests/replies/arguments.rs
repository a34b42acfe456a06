//! A tool's arguments under its schema, in every notation.

use super::*;
use crate::fixtures::decode;
use crate::grammar::oracle::{is_valid, random_object, random_value};
use crate::sample::Constraint;

/// One family for each notation of arguments, with its markers as control tokens and as text.
fn models() -> impl Iterator<Item = TestModel> {
    [0, 1, 7, 8, 9, 13, 14].into_iter().flat_map(|index| {
        let [control, _, plain] = TestModel::of(FAMILIES[index]);
        [control, plain]
    })
}

/// A model that must call a tool, and is offered one named `put`.
struct Offer<'a> {
    model: &'a TestModel,
    chat: Conversation,
    constraint: Constraint,
}

impl<'a> Offer<'a> {
    fn new(model: &'a TestModel, parameters: &Value) -> Self {
        Self::among(model, parameters, Vec::new(), ToolChoice::Auto)
    }

    fn forced(model: &'a TestModel, parameters: &Value) -> Self {
        Self::among(model, parameters, Vec::new(), ToolChoice::Required)
    }

    fn among(
        model: &'a TestModel,
        parameters: &Value,
        others: Vec<Value>,
        tool_choice: ToolChoice,
    ) -> Self {
        let names = (0..others.len())
            .map(|n| format!("t{n}"))
            .chain(["put".into()]);
        let tools = names.zip(others.iter().chain([parameters]));
        let tools = tools.map(|(name, it)| json!({"function": {"name": name, "parameters": it}}));
        let chat = Conversation {
            tools: from_value(tools.collect()).unwrap(),
            tool_choice,
            ..question()
        };
        let grammar = model.prepare(&chat).grammar.unwrap();
        let constraint = model.grammars.compile(&grammar).unwrap();
        Self {
            model,
            chat,
            constraint,
        }
    }

    fn write(&self, arguments: &Value) -> String {
        let call = json!({"function": {"name": "put", "arguments": arguments}});
        let message = json!({"role": "assistant", "content": "", "tool_calls": [call]});
        self.model.write(&from_value(message).unwrap())
    }

    /// The arguments that a client gets if the model writes `text`, unless the grammar refuses it.
    fn receive(&self, text: &str) -> Option<Value> {
        let tokenizer = &self.model.tokenizer;
        let is_allowed = (self.constraint.clone()).spells(&parsed(tokenizer, text), tokenizer);
        let message = is_allowed.then(|| self.model.read(&self.chat, text))?;
        Some(message.tool_calls.first()?.arguments.parse().unwrap())
    }

    #[track_caller]
    fn assert(&self, right: &Value, wrong: &Value) {
        for (values, is_right) in [(right, true), (wrong, false)] {
            for arguments in values.as_array().unwrap() {
                let text = self.write(arguments);
                let expected = is_right.then_some(arguments);
                assert_eq!(self.receive(&text).as_ref(), expected, "{text}");
            }
        }
    }
}

/// Checks cases of a schema, the arguments that arrive unchanged, and those that are refused.
#[track_caller]
fn assert_cases(cases: &Value) {
    for model in models() {
        for case in cases.as_array().unwrap() {
            Offer::new(&model, &case[0]).assert(&case[1], &case[2]);
        }
    }
}

#[test]
fn keys_come_in_any_order_at_any_depth_and_required_ones_must_come() {
    let number = json!({"type": "integer"});
    let span =
        json!({"type": "object", "properties": {"to": number, "from": number}, "required": ["to"]});
    let schema = json!({
        "properties": {
            "path": {"type": "string"}, "offset": number, "limit": number,
            "spans": {"type": "array", "items": span},
        },
        "required": ["path"],
    });
    assert_cases(&json!([[
        schema,
        [
            {"path": "a", "limit": 2, "offset": 1},
            {"spans": [{"from": 1, "to": 2}, {"to": 3, "from": 4}], "limit": 2, "path": "1"},
        ],
        [{"limit": 2, "offset": 1}, {"path": "a", "spans": [{"from": 1}]}, {}],
    ]]));
    for model in models() {
        let offer = Offer::new(&model, &schema);
        let text = offer.write(&json!({"path": "a", "limit": 2, "offset": 1}));
        assert_eq!(offer.receive(&text.replace("offset", "limit")), None);
    }
}

#[test]
fn every_key_that_the_schema_allows_can_be_written() {
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
    assert_cases(&json!([
        [{"properties": {"a": text}, "required": ["a"], "additionalProperties": true},
         [{"b": "y", "a": "1", "ab": [1, {"c": null}], "größe in cm": 2}], [{"b": "y"}]],
        [{"properties": {"a": text}, "additionalProperties": number},
         [{"b": 1, "a": "x"}], [{"b": "x"}]],
        [{"patternProperties": {"^s_": text, "^n_": number}, "additionalProperties": false},
         [{"s_1": "1", "n_1": 1}], [{"n_1": "x"}, {"z": 1}]],
        [{"allOf": [{"properties": {"a": text}}, {"properties": {"b": number}, "required": ["a"]}]},
         [{"b": 1, "a": "2"}], [{"b": 1}]],
        [{"anyOf": [{"properties": {"a": text}, "required": ["a"]}, {"properties": {"b": number}}]},
         [{"a": "1"}, {"b": 1}, {"b": 1, "a": "1"}], [{"b": "x"}]],
        [{"$ref": "#/$defs/it",
          "$defs": {"it": {"properties": {"a": text}, "required": ["a", "b"]}}},
         [{"b": 1, "a": "1"}], [{"a": "1"}]],
        [{"properties": {"env": {"type": "object", "properties": {}}}},
         [{"env": {"B": 1, "A": "x"}}], []],
        [{"propertyNames": {"enum": ["red", "blue"]}}, [{"blue": 1, "red": 2}], [{"green": 1}]],
    ]));
}

#[test]
fn only_the_schema_closes_an_object() {
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
    let open = json!({"type": "object", "properties": {"a": text, "n": number}, "required": ["a"]});
    let cases = json!([
        [open, [{"a": "x", "b": "y"}, {"nn": [1], "a": "1"}], [{"a": "x", "n": "y"}, {"b": "y"}]],
        [{"properties": {"v": open}}, [{"v": {"b": "y", "a": "x"}}], [{"v": {"a": "x", "n": "y"}}]],
        [{"properties": {"v": {"anyOf": [open, {"type": "object", "properties": {"b": number}}]}}},
         [{"v": {"b": 1, "a": "1"}}], [{"v": {"b": "y"}}]],
        [{"properties": {}}, [{"b": 1}], []],
        [{"properties": {"a": text}, "additionalProperties": false}, [{"a": "x"}], [{"b": 1}]],
        [{"allOf": [open, {"properties": {"b": number}}], "unevaluatedProperties": false},
         [{"b": 1, "a": "x"}], [{"a": "x", "c": 1}]],
        [true, [{"b": 1}], []],
        [[], [{"b": 1}], []],
    ]);
    assert_cases(&cases);
}

/// Checks what arrives if the model spells the arguments `{"v": 777}` with other text in place of
/// `part`. Null stands for a refusal.
#[track_caller]
fn assert_spellings(family: usize, schema: &Value, part: &str, cases: &[(&str, Value)]) {
    let [control, _, plain] = TestModel::of(FAMILIES[family]);
    for model in [control, plain] {
        let offer = Offer::new(&model, schema);
        let usual = offer.write(&json!({"v": 777}));
        assert!(usual.contains(part), "{usual}");
        for (spelling, expected) in cases {
            let text = usual.replace(part, spelling);
            assert_eq!(
                &offer.receive(&text).unwrap_or_default(),
                expected,
                "{text}"
            );
        }
    }
}

#[test]
fn a_forced_call_has_unlisted_keys_only_where_the_schema_speaks_of_them() {
    let (text, free) = (
        json!({"type": "string"}),
        json!({"type": "object", "properties": {}}),
    );
    let listed = json!({"properties": {"a": text, "free": free}});
    let open = json!({"properties": {"a": text}, "additionalProperties": true});
    let unlisted = json!([{"a": "x", "b": "y"}]);
    for model in models() {
        Offer::forced(&model, &listed).assert(&json!([{"free": {"b": "y"}}]), &unlisted);
        Offer::forced(&model, &open).assert(&unlisted, &json!([]));
    }
}

#[test]
fn blank_space_and_escapes_are_free_but_bounded() {
    let item = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    let schema = json!({"properties": {
        "v": {"type": "array", "items": item}, "s": {"type": "string"}, "e": {"enum": ["é"]},
    }});
    let value = json!({"v": [{"a": 1, "b": 2}, {}]});
    let endless = format!("[{}]", " ".repeat(500));
    let values = [
        (
            "[\n  {\n    \"a\": 1,\r\n\t\"b\": 2\n  },\n  { }\n]",
            value.clone(),
        ),
        (r#" [ {"a" : 1 , "b" :2} ,{}] "#, value.clone()),
        (r#"[{"a":1,"b":2},{}]"#, value.clone()),
        (
            r#"[{"\u00e9\/": "\ud83e\uDD80\/"}]"#,
            json!({"v": [{"é/": "🦀/"}]}),
        ),
        (r#"[{"\u0061": "x"}]"#, Value::Null),
        (r#"[{"a": 1, "a": 2}]"#, Value::Null),
        (&endless, Value::Null),
    ];
    for family in [0, 1, 4, 7, 8, 13, 14, 18] {
        assert_spellings(family, &schema, "777", &values);
    }
    let both = json!({"s": "é", "e": "é"});
    let json = [
        (
            "{\n\t\"s\" : \"\\u00E9\",\n\t\"e\": \"\\u00e9\"\n}",
            both.clone(),
        ),
        (" { }", json!({})),
    ];
    for family in [0, 2, 4, 10] {
        assert_spellings(family, &schema, r#"{"v": 777}"#, &json);
    }
    let python = [
        ("\n  s = '\\u00e9',\n  e='é',\n", both),
        ("v=[ { 'a' : 1,\n'b': 2, }, {} ] ", value.clone()),
    ];
    assert_spellings(13, &schema, "v=777", &python);
    let quoted = [("{\n v : [ { a: 1,\n b :2 }, { } ]\n}", value)];
    assert_spellings(9, &schema, "{v:777}", &quoted);
}

#[test]
fn a_number_in_range_arrives_in_any_spelling() {
    let cases = [
        (
            json!({"type": "number", "minimum": 0, "maximum": 1}),
            "1e-07 1E0 0.5e-3 10e-1 0e0 -0.0 1.0 9.99e-1 0.25",
            "1.1e0 1e1 -1e-9 11e-1 1.01 2 2000e0",
        ),
        (
            json!({"type": "number", "minimum": 0}),
            "1e+21 12345.6e7 0",
            "-1e+21 -0.1",
        ),
        (
            json!({"type": "number", "exclusiveMinimum": 2.5e-7, "exclusiveMaximum": 1250}),
            "2.51e-07 0.0000003 1.249e3 1249.99 1e-6",
            "2.5e-7 0.00000025 1.25e3 1250.0 0 1e10 -1",
        ),
        (
            json!({"type": "number", "minimum": -1e300, "exclusiveMaximum": 0}),
            "-1e300 -9e299 -1e-300 -12345678901234567890",
            "-1.1e300 -1e301 0 -0 1",
        ),
        (
            json!({"type": "integer", "minimum": 0, "maximum": u64::MAX}),
            "18446744073709551615 1e19 1.5e3 5.0",
            "18446744073709551616 2e19 1.5 1.55e1 -1",
        ),
        (
            json!({"type": "integer", "minimum": i64::MIN, "maximum": -19}),
            "-9223372036854775808 -19 -2e1",
            "-9223372036854775809 -18 -1e1 19",
        ),
        (json!({"type": "integer"}), "1e+21 -3.0", "1e-1 0.5"),
        (
            json!({"type": "number", "multipleOf": 5, "maximum": u64::MAX}),
            "18446744073709551615 15 15.0 1e3",
            "7 7e0 15.5",
        ),
        (
            json!({"type": "number", "multipleOf": 0.25, "minimum": 0.25, "maximum": 0.75}),
            "0.25 0.50 0.75",
            "0.3 1e0",
        ),
    ];
    for (number, right, wrong) in cases {
        let right = (right.split(' ')).map(|it| (it, json!({"v": it.parse::<Value>().unwrap()})));
        let all = Vec::from_iter(right.chain(wrong.split(' ').map(|it| (it, Value::Null))));
        for family in [0, 1] {
            assert_spellings(family, &json!({"properties": {"v": number}}), "777", &all);
        }
    }
}

#[test]
fn a_discriminator_types_the_arguments_before_it_too() {
    let variant = |tag: &str, value: Value| json!({"properties": {"k": {"const": tag}, "v": value}, "required": ["k", "v"]});
    let schema = json!({"oneOf": [
        variant("s", json!({"type": "string"})),
        variant("n", json!({"type": "integer", "minimum": 1})),
        variant("l", json!({"type": "array", "items": {"type": "integer"}})),
        {"properties": {"k": {"const": "none"}}, "required": ["k"]},
    ]});
    let right = json!([
        {"v": "12", "k": "s"}, {"v": 12, "k": "n"}, {"v": [1], "k": "l"}, {"v": "[1]", "k": "s"},
        {"v": "[draft", "k": "s"}, {"k": "s", "v": "12"}, {"k": "l", "v": [1]},
        {"v": true, "k": "none"},
    ]);
    let wrong = json!([
        {"v": "x", "k": "n"}, {"v": 0, "k": "n"}, {"v": 1, "k": "l"}, {"k": "l", "v": ["x"]},
    ]);
    for family in [0, 1, 7, 8, 12, 14, 15] {
        for model in TestModel::of(FAMILIES[family]) {
            Offer::new(&model, &schema).assert(&right, &wrong);
        }
    }
}

#[test]
fn a_value_of_several_types_keeps_its_own() {
    let of = |options: Value| json!({"properties": {"v": {"anyOf": options}}});
    let word = json!({"type": "string", "minLength": 1});
    let short = json!({"type": "string", "maxLength": 2});
    assert_cases(&json!([
        [of(json!([word, {"type": "array"}])), [{"v": "[draft] x"}, {"v": [1]}], [{"v": ""}]],
        [of(json!([short, {"type": "integer", "minimum": 1}, {"type": "null"}])),
         [{"v": 12345}, {"v": null}, {"v": "ab"}], [{"v": "abc"}]],
    ]));
}

#[test]
fn a_rich_schema_never_fails_a_tool() {
    let address = json!({"type": "string", "pattern": "^(?!\\.)[a-z.]+@[a-z.]+$"});
    let properties = json!({
        "to": address, "copy": {"type": "array", "items": address, "uniqueItems": true},
        "file": {"type": "string", "format": "path"}, "part": {"$ref": "#/$defs/gone"},
        "never": {"type": "integer", "minimum": 2, "maximum": 1}, "odd": "string",
        "day": {"type": "string", "format": "date"},
    });
    let endless = json!({"properties": {"a": {"$ref": "#"}}, "required": ["a"]});
    assert_cases(&json!([
        [{"properties": properties, "required": ["to", "never"]},
         [{"copy": ["a@b"], "to": "a@b", "file": "/", "part": [1], "never": 3, "odd": "x",
           "day": "2024-02-29"}],
         [{"never": 3}, {"to": "a@b", "never": 3, "day": "today"}]],
        [endless, [{}], []],
        [{"enum": [1]}, [{"a": 1}], []],
        [{"properties": [], "required": true}, [{"a": 1}], []],
    ]));
}

#[test]
fn elements_python_and_indented_json_keep_types_at_any_depth() {
    let node = json!({"properties": {
        "id": {"type": "string"}, "on": {"type": ["boolean", "null"]},
        "kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [{"type": "integer"}, {"enum": ["a", "b"]}]},
    }, "required": ["id"], "type": "object"});
    let tree =
        json!({"kids": [{"on": null, "id": "2", "kids": []}], "id": "it's </b>", "pair": [1, "b"]});
    let leaf = json!({"id": ""});
    let cases = json!([
        [node, [tree, {"id": "true", "on": true}],
         [{"id": "", "kids": [{}]}, {"id": "", "kids": [leaf, leaf, leaf]},
          {"id": "", "pair": ["a"]}]],
        [{"additionalProperties": true}, [{"a": {"b": {"a": [1, "x", false]}}, "c": "y z"}], []],
    ]);
    for index in [12, 13, 14, 18] {
        let [control, _, plain] = TestModel::of(FAMILIES[index]);
        for model in [control, plain] {
            for case in cases.as_array().unwrap() {
                Offer::new(&model, &case[0]).assert(&case[1], &case[2]);
            }
        }
    }
}

#[test]
fn a_hundred_keys_come_in_any_order() {
    let names = Vec::from_iter((0..100).map(|n| format!("k{n}")));
    let object = |names: &[String], value: Value| -> Value {
        (names.iter().map(|it| (it.clone(), value.clone()))).collect()
    };
    let properties = object(&names, json!({"type": "integer"}));
    let reversed = Vec::from_iter(names.iter().rev().cloned());
    let (all, few) = (
        object(&reversed, json!(1)),
        object(&reversed[..2], json!(1)),
    );
    let all_but_one = object(&reversed[1..], json!(1));
    for model in [0, 1].map(|index| TestModel::of(FAMILIES[index]).into_iter().next().unwrap()) {
        let offer = |required| {
            Offer::new(
                &model,
                &json!({"properties": properties, "required": required}),
            )
        };
        offer(&names[99..]).assert(&json!([few]), &json!([{"k98": 1}]));
        offer(&names[..]).assert(&json!([all]), &json!([all_but_one]));
    }
}

#[test]
fn a_tool_keeps_its_schema_among_many_others() {
    let other = |n| json!({"properties": {"n": {"type": "integer", "maximum": n}}});
    let schema = json!({"properties": {"n": {"type": "integer", "minimum": 5}}});
    let [model, ..] = TestModel::of(FAMILIES[0]);
    let offer = Offer::among(
        &model,
        &schema,
        (0..300).map(other).collect(),
        ToolChoice::Auto,
    );
    offer.assert(&json!([{"n": 5}]), &json!([{"n": 4}]));
}

#[test]
fn valid_arguments_arrive_unchanged_and_no_invalid_ones_arrive() {
    let (mut rng, mut seen) = (fastrand::Rng::with_seed(1), [0; 2]);
    for model in models() {
        for _ in 0..4 {
            let schema = random_object(&mut rng, 2);
            let offer = Offer::new(&model, &schema);
            for arguments in (0..8).map(|_| random_value(&mut rng, &schema)) {
                if !arguments.is_object() {
                    continue;
                }
                let (text, is_right) = (offer.write(&arguments), is_valid(&schema, &arguments));
                let received = offer.receive(&text);
                seen[usize::from(is_right)] += 1;
                // Without quotes, a value of the wrong type may read as a string.
                let is_sound = match is_right {
                    true => received == Some(arguments),
                    false => received.as_ref().is_none_or(|it| is_valid(&schema, it)),
                };
                assert!(is_sound, "{text} gave {received:?} under {schema}");
            }
        }
    }
    assert!(seen.iter().all(|&count| count > 40), "{seen:?}");
}

#[test]
fn a_model_that_writes_at_random_still_makes_valid_calls() {
    let (mut rng, mut calls) = (fastrand::Rng::with_seed(2), 0);
    for model in models() {
        for _ in 0..3 {
            let schema = random_object(&mut rng, 1);
            let offer = Offer::forced(&model, &schema);
            // A text that strays into free reasoning does not end.
            let texts = (0..3).map(|_| offer.constraint.clone().random_text(&mut rng, 150));
            for tokens in texts.flatten() {
                let (mut reply, mut message) =
                    (model.prepare(&offer.chat).reply, Message::default());
                let events = Vec::from_iter(tokens.iter().flat_map(|&token| reply.push(token)));
                (events.iter().chain(&reply.finish())).for_each(|event| message.absorb(event));
                let arguments =
                    (message.tool_calls.first()).and_then(|it| it.arguments.parse().ok());
                let text = decode(&model.tokenizer, &tokens);
                assert!(
                    arguments.is_some_and(|it| is_valid(&schema, &it)),
                    "{text:?} under {schema}"
                );
                calls += 1;
            }
        }
    }
    assert!(calls > 30, "{calls}");
}
