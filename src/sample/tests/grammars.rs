use super::*;
use crate::text::Grammar;

static GRAMMARS: LazyLock<Grammars> = LazyLock::new(|| Grammars::new(TOKENIZER.clone()));

fn gbnf(source: &str) -> Grammar {
    Grammar::Gbnf(source.into())
}

#[track_caller]
fn assert_language(grammar: Grammar, members: &[&str], others: &[&str]) {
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

/// From a model of random logits. Returns the text, and the steps that it took.
fn generate(grammar: &Grammar, seed: u64, is_thrifty: bool) -> (String, usize) {
    let (settings, constraint) = (settings(&json!({"seed": seed})), GRAMMARS.compile(grammar));
    let mut sampler = Sampler::new(&settings, &TOKENIZER, constraint.ok()).unwrap();
    let (mut tokens, mut steps) = (Vec::new(), 0);
    loop {
        tokens.extend(
            sampler
                .take_forced(if is_thrifty { 99 } else { 0 })
                .unwrap(),
        );
        let at = tokens.len();
        let logits = random_logits(&mut fastrand::Rng::with_seed(seed * 1000 + at as u64));
        let list = best(
            &logits,
            if is_thrifty {
                sampler.best().unwrap()
            } else {
                0
            },
        );
        let listed = sampler.sample(Scores::Best(&list), &tokens, at).unwrap();
        let token = listed.map_or_else(|| choose(&mut sampler, &logits, &tokens, at), |c| c.token);
        if TOKENIZER.is_end(token) {
            assert!(sampler.is_complete());
            return (crate::text::fixtures::decode(&TOKENIZER, &tokens), steps);
        }
        tokens.push(token);
        steps += 1;
    }
}

#[test]
fn output_conforms_and_is_the_same_with_forced_tokens_and_short_lists() {
    let grammar = Grammar::JsonSchema(json!({
        "type": "object", "required": ["a long name", "kind"],
        "properties": {"a long name": {"type": "string", "maxLength": 9}, "kind": {"enum": [1, "b"]}},
    }));
    for seed in 0..10 {
        let (plain, thrifty) = (
            generate(&grammar, seed, false),
            generate(&grammar, seed, true),
        );
        assert!(
            plain.0 == thrifty.0 && thrifty.1 + 8 < plain.1,
            "{plain:?} {thrifty:?}"
        );
        let json: Value = serde_json::from_str(&plain.0).unwrap();
        assert!(json["a long name"].as_str().unwrap().chars().count() <= 9);
        assert!(json["kind"] == 1 || json["kind"] == "b");
    }
}
