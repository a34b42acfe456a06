use super::*;
use crate::Grammar;

pub static GRAMMARS: LazyLock<Grammars> = LazyLock::new(|| Grammars::new(TOKENIZER.clone()));

fn gbnf(source: &str) -> Grammar {
    Grammar::Gbnf(source.into())
}

#[track_caller]
pub fn assert_language(grammar: Grammar, members: &[&str], others: &[&str]) {
    let constraint = GRAMMARS.compile(&grammar).unwrap();
    for text in members.iter().chain(others) {
        let fits = constraint
            .clone()
            .spells(&plain(&TOKENIZER, text), &TOKENIZER);
        assert_eq!(fits, members.contains(text), "{text:?}");
    }
}

#[test]
fn gbnf_keeps_its_language() {
    let ambiguous = r#"root ::= [a-z]+ "x" "#;
    assert_language(gbnf(ambiguous), &["ax", "xxx"], &["x", "axa"]);
    let recursive = r#"root ::= [a-z]+ "x" | "(" root ")" | root "+" "#;
    assert_language(gbnf(recursive), &["xxx", "((ax+))+"], &["(ax", "()", "x"]);
    let rich = "# a comment\nroot ::= (\n  item-1 # another\n){2,3} [^\\]a-]? \"\\u00e9\"\r\n\
                item-1 ::= \"@\" [0-9]{2} | \"/\\n\" .\n | \"#\"{1,} |";
    assert_language(
        gbnf(rich),
        &["@12/\n🦀é", "é", "###zé"],
        &["@1é", "-é", "@11@11@11@11é"],
    );
    assert_language(gbnf(r#"root ::= "a"*"#), &["", "aa"], &["b"]);
    let never = "# old line ends\rroot ::= \"a\"{0} [b]{0,0} \"c\" # here\r \"d\"";
    assert_language(gbnf(never), &["cd"], &["acd", "bcd", "c"]);
    let unused = r#"root ::= "(" root{0} root? ")"  idle ::= "a" idle"#;
    assert_language(gbnf(unused), &["()", "(())"], &["(()())"]);
}

#[test]
fn a_regex_matches_the_whole_text_and_a_schema_its_json() {
    assert_language(
        Grammar::Regex(r"^\d{2}/(a|b )$".into()),
        &["12/b "],
        &["12/", "x12/a", "١٢/a"],
    );
    let schema = json!({
        "properties": {"n": {"type": "integer", "maximum": 9}, "next": {"$ref": "#"}},
        "required": ["n"], "type": "object",
    });
    let others = [r#"{"n": 10}"#, "{}", r#"{"n": 1, "other": 1}"#];
    assert_language(
        Grammar::JsonSchema(schema),
        &[r#"{"n": 1, "next": {"n": -20}}"#],
        &others,
    );
}

#[test]
fn the_limits_of_a_machine_type_are_no_obstacle() {
    let schema = json!({"type": "number", "minimum": f64::MIN, "maximum": u64::MAX});
    assert_language(Grammar::JsonSchema(schema), &["-12.5", "3"], &["x"]);
}

#[test]
fn an_exclusive_bound_is_left_out_of_a_narrow_range() {
    let assert = |mut schema: Value, members: &[&str], others: &[&str]| {
        schema["type"] = "number".into();
        assert_language(Grammar::JsonSchema(schema), members, others);
    };
    let halves = [
        json!({"exclusiveMinimum": 0, "maximum": 0.5}),
        json!({"exclusiveMinimum": true, "minimum": 0, "maximum": 0.5}),
        json!({"allOf": [{"exclusiveMinimum": 0}, {"maximum": 0.5}]}),
    ];
    for schema in halves {
        assert(schema, &["0.25", "0.5", "0.001"], &["0", "0.0", "0.6"]);
    }
    assert(
        json!({"minimum": -0.5, "exclusiveMaximum": 0}),
        &["-0.25"],
        &["-0", "-0.0", "0"],
    );
    let large = json!({"exclusiveMinimum": 1000000, "maximum": 1000000.5});
    assert(large, &["1000000.25"], &["1000000", "1000000.0"]);
}

#[test]
fn a_range_of_large_integers_keeps_its_members() {
    let range = |least: Value, most: Value| {
        Grammar::JsonSchema(json!({"type": "integer", "minimum": least, "maximum": most}))
    };
    let (below, within) = ("1600000000000000000", "1700000000000000001");
    let least = json!(1_600_000_000_000_000_001u64);
    assert_language(
        range(least.clone(), json!(1.8e18)),
        &[within],
        &[below, "1900000000000000000"],
    );
    assert_language(range(least, json!(u64::MAX)), &[within], &[below]);
    assert_language(
        range(json!(-1.8e18), json!(-1.6e18)),
        &["-1700000000000000001"],
        &["-1"],
    );
}

#[test]
fn a_fault_in_a_schema_is_reported_with_its_pointer() {
    let own = json!({"$ref": "#/properties/a~1b"});
    let cases = json!([
        [{"minimum": "x"}, "/minimum: this must be a number"],
        [{"type": ["null", "text"]}, "/type: this must be among object"],
        [{"items": {"format": "colour"}}, "/items/format: this must be one of date-time"],
        [{"anyOf": [{}, {"pattern": "(a"}]}, "/anyOf/1/pattern: unclosed group"],
        [{"enum": [1, 1234567890123456789u64]}, "/enum: 1234567890123456789 is too large"],
        [{"const": {"id": -9007199254740993i64}}, "/const: -9007199254740993 is too large"],
        [{"type": "object", "required": ["a"], "properties": {"a": own}}, ": this value always"],
        [{"type": "array", "minItems": 1, "items": own}, ": this value always contains itself"],
        [{"type": "array", "minItems": 999999, "items": {"const": 1}}, ": this value needs more"],
    ]);
    for case in cases.as_array().unwrap() {
        let schema = Grammar::JsonSchema(json!({"properties": {"a/b": case[0]}}));
        let error = GRAMMARS.compile(&schema).err().unwrap().to_string();
        let expected = format!("at #/properties/a~1b{}", case[1].as_str().unwrap());
        assert!(error.contains(&expected), "{error}");
    }
    let next = json!({"anyOf": [{"$ref": "#"}, {"type": "integer", "format": "int32"}]});
    let ending = json!({"type": "object", "required": ["a"], "properties": {"a": next}});
    assert_language(
        Grammar::JsonSchema(ending),
        &[r#"{"a": {"a": 1}}"#],
        &["{}"],
    );
}

#[test]
fn a_fault_is_reported_with_its_place_or_its_keyword() {
    let deep = (0..70).fold(json!({}), |inner, _| json!({"items": inner}));
    let overlapping = json!({"oneOf": [{"type": "number"}, {"type": "integer"}]});
    let cases = [
        (
            gbnf("root ::= a\na ::= \"x\" b"),
            "line 2, column 11: the rule `b` is not defined",
        ),
        (gbnf("root ::= (\"x\""), "line 1, column 14: expected `)`"),
        (gbnf("root ::= \"x\")"), "line 1, column 13"),
        (gbnf("root ::= \"\\q\""), "column 12: this escape"),
        (
            gbnf("root ::= [xy] a\ra ::= (\"a\" a)+"),
            "rule `a` always contains itself",
        ),
        (
            gbnf("root ::= [xy] a?\na ::= \"ab\"{9999}{9999}"),
            "rule `a` needs more than",
        ),
        (gbnf("root ::= a\r\n\ra ::= b"), "line 3, column 7"),
        (
            Grammar::Regex("(a{9999}){9999}".into()),
            "needs more than 100000",
        ),
        (gbnf("a ::= \"x\""), "no rule `root`"),
        (
            gbnf(&format!("root ::= {}", "(".repeat(9999))),
            "nested too deeply",
        ),
        (Grammar::Regex("ab(c".into()), "column 3: unclosed group"),
        (
            Grammar::JsonSchema(json!({"uniqueItems": true})),
            "uses \"uniqueItems\", which",
        ),
        (Grammar::JsonSchema(overlapping), "\"oneOf\" needs"),
        (
            Grammar::JsonSchema(json!({"$ref": "http://localhost/s"})),
            "localhost/s",
        ),
        (Grammar::JsonSchema(deep), "64 levels"),
    ];
    for (grammar, expected) in cases {
        let error = GRAMMARS.compile(&grammar).err().unwrap().to_string();
        assert!(
            error.contains(expected) && !error.contains(['\n', '|']),
            "{error}"
        );
    }
}

/// Generates from a model of random logits. Returns the text, and the steps that it took.
pub fn generate(grammar: &Grammar, seed: u64, takes_shortcuts: bool) -> (String, usize) {
    let (settings, constraint) = (settings(&json!({"seed": seed})), GRAMMARS.compile(grammar));
    let mut sampler = Sampler::new(&settings, &TOKENIZER, constraint.ok()).unwrap();
    let (mut tokens, mut steps) = (Vec::new(), 0);
    loop {
        tokens.extend(
            sampler
                .take_forced(if takes_shortcuts { 99 } else { 0 })
                .unwrap(),
        );
        let at = tokens.len();
        let logits = random_logits(&mut fastrand::Rng::with_seed(seed * 1000 + at as u64));
        let list = top_k(
            &logits,
            if takes_shortcuts {
                sampler.top_k_len().unwrap()
            } else {
                0
            },
        );
        let listed = sampler.sample(Logits::TopK(&list), &tokens, at).unwrap();
        let token = listed.map_or_else(|| choose(&mut sampler, &logits, &tokens, at), |c| c.token);
        if TOKENIZER.is_end(token) {
            assert!(sampler.is_complete());
            return (crate::fixtures::decode(&TOKENIZER, &tokens), steps);
        }
        tokens.push(token);
        steps += 1;
    }
}

#[test]
fn output_conforms_and_is_the_same_with_forced_tokens_and_short_lists() {
    let grammar = Grammar::JsonSchema(json!({
        "type": "object", "required": ["a long name", "kind"],
        "properties": {
            "a long name": {"type": "string", "maxLength": 9},
            "kind": {"enum": [1, "b"]},
        },
    }));
    for seed in 0..10 {
        let (plain, shortcut) = (
            generate(&grammar, seed, false),
            generate(&grammar, seed, true),
        );
        assert!(
            plain.0 == shortcut.0 && shortcut.1 + 8 < plain.1,
            "{plain:?} {shortcut:?}"
        );
        let json: Value = serde_json::from_str(&plain.0).unwrap();
        assert!(json["a long name"].as_str().unwrap().chars().count() <= 9);
        assert!(json["kind"] == 1 || json["kind"] == "b");
    }
}
