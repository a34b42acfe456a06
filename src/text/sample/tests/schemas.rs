//! What each keyword of JSON Schema lets through, and what becomes of those that cannot be enforced.

use std::fmt::Debug;
use std::sync::Mutex;

use tracing::span::{Attributes, Id, Record};

use super::grammars::{GRAMMARS, assert_language, generate};
use super::*;
use crate::Grammar;
use crate::grammar::oracle::{is_valid, random_schema};
use crate::template::dumps;

/// Checks cases of a schema, the values that it allows and those that it does not.
#[track_caller]
fn assert_cases(grammar: fn(Value) -> Grammar, cases: &Value) {
    for case in cases.as_array().unwrap() {
        let constraint = GRAMMARS.compile(&grammar(case[0].clone()));
        let constraint = constraint.unwrap_or_else(|error| panic!("{}: {error}", case[0]));
        for (values, expected) in [(&case[1], true), (&case[2], false)] {
            for text in values.as_array().unwrap().iter().map(dumps) {
                let fits = (constraint.clone()).spells(&plain(&TOKENIZER, &text), &TOKENIZER);
                assert_eq!(fits, expected, "{text} under {}", case[0]);
            }
        }
    }
}

#[test]
fn the_keywords_for_objects_are_enforced() {
    let (flag, text) = (json!({"type": "boolean"}), json!({"type": "string"}));
    let cases = json!([
        [{"propertyNames": {"enum": ["red", "blue"]}, "additionalProperties": flag},
         [{}, {"blue": true}, {"red": true, "blue": false}], [{"green": true}, {"red": 1}]],
        [{"propertyNames": {"$ref": "#/$defs/id"}, "$defs": {"id": {"pattern": "^k", "maxLength": 2}}},
         [{"k": 1, "k\n": []}], [{"j": 1}, {"key": 1}]],
        [{"propertyNames": false}, [{}], [{"a": 1}]],
        [{"properties": {"a": flag, "bb": flag}, "propertyNames": {"maxLength": 1}},
         [{"a": true, "c": 1}], [{"bb": true}, {"a": 1}]],
        [{"patternProperties": {"^a": {"minimum": 1}, "z$": {"maximum": 3}}, "additionalProperties": false},
         [{"a": 9, "z": 0, "az": 2}], [{"az": 9}, {"az": 0}, {"b": 1}]],
        [{"properties": {"a": flag}, "additionalProperties": text},
         [{"a": true, "ab": "", "\"": ""}], [{"a": ""}, {"b": true}]],
        [{"properties": {"a": flag, "b": flag, "c": flag}, "required": ["c"], "minProperties": 2,
          "maxProperties": 2, "additionalProperties": false},
         [{"a": true, "c": true}, {"b": true, "c": true}],
         [{"c": true}, {"a": true, "b": true}, {"a": true, "b": true, "c": true}]],
        [{"allOf": [{"properties": {"a": flag}}, {"properties": {"b": text}, "required": ["a"]}]},
         [{"a": true, "b": ""}], [{"b": ""}, {"a": true, "b": 1}]],
        [{"oneOf": [{"type": "object", "properties": {"a": flag}, "required": ["a"]},
                    {"type": "object", "properties": {"b": flag}, "required": ["b"]}]},
         [{"a": true}, {"b": true}], [{"a": true, "b": true}, {}]],
        [{"properties": {"gone": {"not": {}}, "a": flag}}, [{"a": true}], [{"gone": 1}]],
    ]);
    assert_cases(Grammar::JsonSchema, &cases);
}

#[test]
fn the_keywords_for_other_values_are_enforced() {
    let cases = json!([
        [{"items": {"enum": ["red", "blue", 1]}, "uniqueItems": true, "minItems": 1, "maxItems": 2},
         [["blue", "red"], [1]], [[], ["red", "red"], ["red", "blue", 1]]],
        [{"items": [{"const": 1}, {"const": 2}], "additionalItems": false}, [[], [1, 2]], [[2], [1, 2, 3]]],
        [{"prefixItems": [{"const": 1}], "items": {"const": 2}, "minItems": 3}, [[1, 2, 2]], [[1, 2]]],
        [{"enum": [[1, {"a": null}], "a\\\"", 2.5]}, [[1, {"a": null}], "a\\\"", 2.5], [[1, {}], 2]],
        [{"type": "string", "enum": ["a", "bb", 1], "minLength": 2}, ["bb"], ["a", 1]],
        [{"pattern": "b\\d"}, ["a\"b1\n"], ["b"]],
        [{"pattern": "^a|b$"}, ["ax", "xb"], ["xa", "bx"]],
        [{"pattern": "^[^a]{2}$"}, ["\"\\", "\né"], ["\n", "ab"]],
        [{"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0}, [5, 120], [0, 7]],
        [{"format": "date"}, ["2024-02-29"], ["2023-02-29", "2024-13-01"]],
        [{"format": "date-time"}, ["2024-01-31T23:59:00.5+01:00"], ["2024-01-31T24:00:00Z"]],
        [{"format": "duration"}, ["P1DT2H", "P3W"], ["P", "PT1D"]],
        [{"format": "email", "maxLength": 9}, ["a.b@c.de"], ["a..b@c.de", "abcde@c.de"]],
        [{"format": "ipv6"}, ["::1", "1:2::ffff:10.0.0.1"], ["1::2::3", "1:2"]],
        [{"format": "uri"}, ["https://a.example/b?c=%20#d"], ["/b", "a:b c"]],
        [{"format": "uuid4"}, ["0f8fad5b-d9cb-469f-a165-70867728950e"],
         ["0f8fad5b-d9cb-169f-a165-70867728950e"]],
        [{"$id": "https://a.example/s/root", "items": {"$ref": "part#it"},
          "$defs": {"a": {"$id": "/s/part", "$anchor": "it", "const": 1}}}, [[1]], [[2]]],
        [{"$ref": "#/$defs/a%20b", "maximum": 3, "$defs": {"a b": {"minimum": 2}}}, [2], [1, 4]],
    ]);
    assert_cases(Grammar::JsonSchema, &cases);
}

#[test]
fn a_lenient_schema_passes_over_only_what_a_strict_one_is_refused_for() {
    let own = json!({"$ref": "#"});
    let cases = json!([
        [{"type": "string", "pattern": "^(?!\\.)[a-z.]+$", "maxLength": 2}, ["A."], ["abc", 1]],
        [{"type": "string", "pattern": "(a)\\1"}, ["x"], [1]],
        [{"type": "string", "pattern": "\\bx"}, ["y"], [1]],
        [{"type": "string", "pattern": "(a{9999}){9999}"}, ["x"], [1]],
        [{"type": "string", "format": "path", "minLength": 1}, ["a b"], [""]],
        [{"type": "string", "format": "date", "maxLength": 3}, ["abc"], ["abcd"]],
        [{"type": "array", "items": {"type": "integer"}, "uniqueItems": true}, [[1, 1]], [["a"]]],
        [{"type": "array", "contains": {"const": 1}, "maxItems": 1}, [[2]], [[1, 1]]],
        [{"type": "array", "minItems": 999999, "items": {"const": 1}}, [[1]], [[2]]],
        [{"type": "integer", "not": {"const": 1}}, [1], ["a"]],
        [{"type": "integer", "minimum": 5, "maximum": 1}, [3], ["a"]],
        [{"type": "integer", "minimum": "0", "maximum": 1}, [-1], [2]],
        [{"type": "int", "nullable": true}, [1, null], ["a"]],
        [{"type": "string", "enum": []}, ["a"], [1]],
        [{"type": "string", "enum": [1, 2]}, [1], [3]],
        [{"oneOf": [{"type": "number"}, {"type": "integer"}]}, [1], ["a"]],
        [{"oneOf": [{"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]},
                    {"type": "object", "properties": {"b": {"const": 1}}}]}, [{"a": 1}], [{"a": 2}]],
        [{"properties": {"a": {"$ref": "#/$defs/gone"}, "b": {"const": 1}}, "required": ["a"]},
         [{"a": [], "b": 1}], [{"a": 1, "b": 2}, {"b": 1}]],
        [{"type": "integer", "$ref": "https://a.example/schema"}, [1], ["a"]],
        [{"type": "object", "properties": {"a": own}, "required": ["a"]}, [{"a": {}}], [{"a": 1}]],
        [{"type": "object", "properties": {"a": false}, "required": ["a"]}, [{"a": 1}], [{}]],
        [{"properties": {"a": {"const": 1}}, "if": {"required": ["a"]}, "then": {"required": ["b"]}},
         [{"a": 1, "b": 2}], [{"a": 2}]],
        [{"properties": {"a": {"const": 1}}, "dependentRequired": {"a": ["b"]}},
         [{"a": 1, "b": 2}], [{"a": 2}]],
        [{"patternProperties": {"^(?=x)": {}, "^a": {"const": 1}}, "additionalProperties": false},
         [{"x": 2}], [{"a": 2}]],
        [own, [1], []],
        [false, [1], []],
    ]);
    assert_cases(Grammar::LenientJsonSchema, &cases);
    for case in cases.as_array().unwrap() {
        let strict = GRAMMARS.compile(&Grammar::JsonSchema(case[0].clone()));
        let error = strict.err().map(|it| it.to_string()).unwrap_or_default();
        assert!(error.contains("is wrong at #"), "{}: {error}", case[0]);
    }
}

#[test]
fn a_vast_schema_is_enforced_as_far_as_it_can_be() {
    let deep = (0..100).fold(
        json!({}),
        |inner, _| json!({"type": "array", "items": inner}),
    );
    // Each level doubles the number of alternatives.
    let level = |n: usize| {
        let next = json!({"$ref": format!("#/$defs/{}", n + 1)});
        json!({"anyOf": [next, {"allOf": [next, {"minimum": n}]}]})
    };
    let doubling = json!({
        "type": "object", "properties": {"a": {"$ref": "#/$defs/0"}, "b": {"const": 1}},
        "$defs": Value::from_iter((0..60).map(level)),
    });
    let cases = json!([
        [deep, [[[[]]]], [[[1]]]],
        [doubling, [{"a": 70, "b": 1}], [{"b": 2}]],
        [{"type": "string", "maxLength": u64::MAX}, ["a"], [1]],
        [{"type": "array", "maxItems": 1_000_000}, [[1, 2]], [1]],
    ]);
    assert_cases(Grammar::LenientJsonSchema, &cases);
}

/// Whether a model may write `value`. As in the sampler, only a refused token takes a mask.
fn follow(grammar: &Grammar, value: &Value) -> kiln_base::Result<bool> {
    let (mut constraint, text) = (GRAMMARS.compile(grammar)?, dumps(value));
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        let forced = constraint.forced_token();
        let token = forced.unwrap_or(TOKENIZER.encode_fragment(&rest[..1])?[0]);
        let is_allowed = forced.is_some() || constraint.allows(token);
        match rest.strip_prefix(&TOKENIZER.token_bytes(token)[..]) {
            Some(after) if is_allowed || constraint.mask()?.is_allowed(token) => rest = after,
            _ => return Ok(false),
        }
        constraint.accept(token)?;
    }
    Ok(constraint.is_complete())
}

#[test]
fn a_pattern_that_proves_too_costly_in_a_reply_is_given_up_alone() {
    // Each letter multiplies the ways in which the text so far can be divided.
    let text =
        json!({"type": "string", "pattern": r"^([a-z ]{1,40}\s?){1,200}$", "maxLength": 900});
    let schema = json!({"properties": {"a": text, "b": {"const": 1}}, "required": ["a", "b"]});
    let words = "abc de ".repeat(40);
    let (whole, part) = (json!({"a": words, "b": 1}), json!({"a": words}));
    let error = follow(&Grammar::JsonSchema(schema.clone()), &whole).unwrap_err();
    assert!(error.to_string().contains("cannot be followed"), "{error}");
    let lenient = Grammar::LenientJsonSchema(schema);
    assert!(follow(&lenient, &whole).unwrap() && !follow(&lenient, &part).unwrap());
}

#[test]
fn a_long_string_that_never_needs_a_mask_is_followed_to_its_end() {
    let schema = json!({"type": "string", "pattern": "Yours sincerely$", "maxLength": 100_000});
    let text = json!("ab c\n".repeat(3000) + "Yours sincerely");
    assert!(follow(&Grammar::JsonSchema(schema), &text).unwrap());
}

#[test]
fn a_key_is_never_written_twice() {
    let schema = json!({"properties": {"a": {"const": 1}}, "additionalProperties": true});
    let twice = [r#"{"a": 1, "a": 2}"#, r#"{"a": 1, "\u0061": 2}"#];
    assert_language(
        Grammar::JsonSchema(schema),
        &[r#"{"a": 1, "b": 2}"#],
        &twice,
    );
}

#[test]
fn output_fits_the_enforceable_part_of_a_random_schema() {
    for seed in 0..24 {
        let enforceable = random_schema(&mut fastrand::Rng::with_seed(seed), 2);
        let rich = json!({"allOf": [enforceable], "not": {"const": 7}, "format": "colour"});
        let (text, _) = generate(&Grammar::LenientJsonSchema(rich), seed, true);
        let value = serde_json::from_str(&text).unwrap();
        assert!(is_valid(&enforceable, &value), "{text} under {enforceable}");
    }
}

static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Recorder;

impl tracing::Subscriber for Recorder {
    fn enabled(&self, _: &tracing::Metadata) -> bool {
        true
    }

    fn event(&self, event: &tracing::Event) {
        event.record(&mut |_: &tracing::field::Field, line: &dyn Debug| {
            LOG.lock().unwrap().push(format!("{line:?}"));
        });
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn what_is_passed_over_is_logged_once_with_its_pointer() {
    tracing::subscriber::set_global_default(Recorder).unwrap();
    tracing::callsite::rebuild_interest_cache();
    let logged = json!({"properties": {
        "file": {"format": "path"}, "part": {"$ref": "#/gone"}, "fine": {"format": "date"},
    }});
    let grammar = Grammar::LenientJsonSchema(json!({"properties": {"logged": logged}}));
    for _ in 0..2 {
        GRAMMARS.compile(&grammar).unwrap();
    }
    let log = LOG.lock().unwrap().clone();
    let lines = Vec::from_iter(log.iter().filter(|it| it.contains("#/properties/logged/")));
    assert_eq!(lines.len(), 2, "{lines:?}");
    assert!(lines[0].contains("file/format") && lines[0].contains("`path`"));
    assert!(lines[1].contains("part/$ref") && lines[1].contains("`#/gone`"));
}
