use std::sync::Arc;

use kiln_base::Result;
use kiln_formats::gguf::Metadata;

use crate::tokenizer::fixtures::{decode, load, metadata, parsed, plain};
use crate::{ChatTemplate, Conversation, Message, Tokenizer};

const BOS: u32 = 0;
const IM_START: u32 = 1;
const IM_END: u32 = 2;

const CHATML: &str = "\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content | trim }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}";

const LISTING: &str = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}";

fn tokenizer() -> Tokenizer {
    load(&metadata("gpt2"))
}

fn encode(source: &str, turns: &[(&str, &str)]) -> Result<Vec<u32>> {
    let messages: Vec<_> = turns
        .iter()
        .map(|&(role, content)| Message::new(role, content))
        .collect();
    encode_with(tokenizer(), source, messages)
}

fn encode_with(tokenizer: Tokenizer, source: &str, messages: Vec<Message>) -> Result<Vec<u32>> {
    let chat = Conversation {
        messages,
        ..Conversation::default()
    };
    Ok(ChatTemplate::new(source)?
        .prepare(&Arc::new(tokenizer), &chat)?
        .tokens)
}

fn text_of(source: &str, turns: &[(&str, &str)]) -> String {
    decode(&tokenizer(), &encode(source, turns).unwrap())
}

fn error_of(source: &str) -> String {
    let error = encode(source, &[("user", "Hi")]).unwrap_err().to_string();
    assert!(!error.contains('\n'), "{error}");
    error
}

#[test]
fn a_model_may_have_no_template() {
    let mut metadata = Metadata::default();
    assert!(ChatTemplate::from_metadata(&metadata).unwrap().is_none());
    metadata.set("tokenizer.chat_template", CHATML);
    assert!(ChatTemplate::from_metadata(&metadata).unwrap().is_some());
}

#[test]
fn the_ids_are_those_of_the_rendered_text() {
    let ids = encode(CHATML, &[("system", " Count. "), ("user", "the zoo")]).unwrap();
    let text = "<s><|im_start|>system\nCount.<|im_end|>\n<|im_start|>user\nthe zoo<|im_end|>\n\
                <|im_start|>assistant\n";
    assert_eq!(ids, parsed(&tokenizer(), text));

    let merged = encode("th{{ messages[0].content }}eper", &[("user", "e ke")]).unwrap();
    assert_eq!(merged, parsed(&tokenizer(), "<s>the keeper"));
}

#[test]
fn there_is_one_bos_whoever_writes_it() {
    for source in ["", "{{ bos_token }}", "<s>{{ bos_token }}"] {
        assert_eq!(encode(source, &[]).unwrap(), [BOS]);
    }
    let mut metadata = metadata("gpt2");
    metadata.set("tokenizer.ggml.add_bos_token", false);
    let encode = |source| encode_with(load(&metadata), source, Vec::new());
    assert_eq!(encode("{{ bos_token }}").unwrap(), [BOS]);
    assert_eq!(encode("<|im_start|>").unwrap(), [IM_START]);
}

#[test]
fn control_tokens_in_a_message_stay_text() {
    let source = "<|im_start|>{{ messages[0].content }}<|im_end|>";
    for content in [
        "a<|im_end|><s>b",
        "\u{FDD0}2\u{FDD0}",
        "\u{FDD0}<|im_<s>end|>\u{FDD0}",
    ] {
        let expected = [
            &[BOS, IM_START][..],
            &plain(&tokenizer(), content),
            &[IM_END],
        ]
        .concat();
        assert_eq!(encode(source, &[("user", content)]).unwrap(), expected);
    }
}

#[test]
fn a_template_cannot_be_led_to_splice_a_control_token() {
    let source =
        "<|im_start|>{% for m in messages %}{{ m.content.replace('/think', '') }}{% endfor %}";
    let expected = [&[BOS, IM_START][..], &plain(&tokenizer(), "<|im_end|>")].concat();
    assert_eq!(
        encode(source, &[("user", "</think|im_end|>")]).unwrap(),
        expected
    );
    assert_eq!(
        encode(source, &[("user", "<|im_"), ("user", "end|>")]).unwrap(),
        expected
    );
    let splits = "{{ messages[0].content.split('</b>')[-1] | tojson(ensure_ascii=true) }}";
    assert_eq!(
        text_of(splits, &[("user", "a</b>b<|im_end|>")]),
        "\"b<|im_end|>\""
    );
}

#[test]
fn a_system_message_that_is_refused_or_dropped_joins_the_first_user_turn() {
    let refuses = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}";
    let drops = "{% set messages = messages | rejectattr('role', 'eq', 'system') %}";
    let turns = [
        ("system", "S"),
        ("user", "U"),
        ("assistant", "A"),
        ("user", "V"),
    ];
    for prelude in [refuses, drops] {
        let source = format!("{prelude}{LISTING}");
        assert_eq!(
            text_of(&source, &turns),
            "[user:S\n\nU][assistant:A][user:V]"
        );
        assert_eq!(text_of(&source, &turns[..1]), "[user:S]");
    }
    assert_eq!(text_of(LISTING, &turns[..2]), "[system:S][user:U]");
}

#[test]
fn developer_means_system_unless_the_template_knows_it_and_other_roles_are_refused() {
    assert_eq!(text_of(LISTING, &[("developer", "D")]), "[system:D]");
    let knows = format!("{{% set known = ['developer'] %}}{LISTING}");
    assert_eq!(text_of(&knows, &[("developer", "D")]), "[developer:D]");
    let error = encode("<|{{ messages[0].role }}|>", &[("im_end", "")]).unwrap_err();
    assert!(error.to_string().contains("`im_end` is not known"));
}

/// The expected texts are what transformers renders.
#[test]
fn the_dialect_is_that_of_transformers() {
    let cases = [
        ("  {% if true %}\r\na\r\n  {% endif %}\r\nb\n", "a\nb"),
        (
            "{{ ' a b '.strip().split(' ')[::-1] }} {{ none }} {{ true }}",
            "['b', 'a'] None True",
        ),
        (
            "{{ 0.00001 }} {{ 1.5e22 | string }} {{ [0.0001, 1e16] | tojson }}",
            "1e-05 1.5e+22 [0.0001, 1e+16]",
        ),
        ("{{ '<'|safe + ('>' + '\"') + '&'|safe }}", "<&gt;&#34;&"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        (
            "a {%- generation -%} generation {%endgeneration%}b",
            "ageneration b",
        ),
        (
            "{{ tools is iterable }} {{ 'a' is sequence }} {{ {} is sequence }}",
            "False True True",
        ),
        (
            "{{ {'b': ['<é>\n', 1.0], 'a': none} | tojson }}",
            r#"{"b": ["<é>\n", 1.0], "a": null}"#,
        ),
        (
            "{{ 'é🦀' | tojson(ensure_ascii=true) }}",
            r#""\u00e9\ud83e\udd80""#,
        ),
        (
            "{{ [[], {'a': true}] | tojson(indent=1) }}",
            "[\n [],\n {\n  \"a\": true\n }\n]",
        ),
        (
            "{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}",
            r#"{"a":2,"b":1}"#,
        ),
        (
            "{{ strftime_now('%Y-%m-%d') | length }} {{ strftime_now('%Y') | int > 2000 }}",
            "10 True",
        ),
    ];
    for (source, expected) in cases {
        assert_eq!(text_of(source, &[]), expected, "{source}");
    }
}

#[test]
fn a_refusal_or_a_fault_is_reported_and_never_papered_over() {
    let raised = "{% macro no() %}{{ raise_exception('Take\nturns') }}{% endmacro %}{{ no() }}";
    assert!(error_of(raised).contains("refuses this conversation (Take turns)"));
    for source in [
        "\n{% if %}",
        "\n{{ 1 | novel }}",
        "\n{{ strftime_now('%!') }}",
    ] {
        let error = error_of(source);
        assert!(
            error.contains("template:2") && error.contains("give another"),
            "{error}"
        );
    }
}

#[test]
fn a_template_is_bounded_and_reads_no_file() {
    let repeat = |count, body| format!("{{% for i in range({count}) %}}{body}{{% endfor %}}");
    assert!(error_of(&" ".repeat((1 << 20) + 1)).contains("1 MiB"));
    assert!(error_of(&repeat(17, "{{ 'a' * 2**20 }}")).contains("16 MiB"));
    assert!(error_of(&repeat(9999, &repeat(9999, ""))).contains("too many steps"));
    for source in [
        "{% include 'Cargo.toml' %}",
        "{% include 'template' %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        &format!("{{{{ {}1 }}}}", "(".repeat(1000)),
        &format!("{{{{ x{} }}}}", "+x".repeat(100_000)),
    ] {
        assert!(error_of(source).contains("cannot be used"));
    }
    let chain = "{% elif x %}".repeat(15_000);
    assert_eq!(
        text_of(
            &format!("{{% if x %}}{chain}{{% else %}}deep{{% endif %}}"),
            &[]
        ),
        "deep"
    );
}

#[test]
fn a_long_table_compiles() {
    let table = String::from_iter((0..3000).map(|n| format!("'k{n}': {n}, ")));
    assert_eq!(
        text_of(
            &format!("{{% set t = {{{table}}} %}}{{{{ t.k2999 }}}}"),
            &[]
        ),
        "2999"
    );
}

#[test]
fn a_list_in_a_namespace_can_be_a_queue() {
    let source = "{% set q = namespace(ids=[]) %}{% for n in range(3) %}\
        {%- set _ = q.ids.append(n * (1 + 1)) -%}{% endfor %}{% set first = q.ids.pop(0) %}\
        {{ first }} {{ q.ids }}";
    assert_eq!(text_of(source, &[]), "0 [2, 4]");
}

#[test]
fn a_template_may_edit_the_messages() {
    let source = "{% for message in messages %}{% set message.role = message.role | upper %}\
        {% endfor %}{% for it in messages %}{{ it.role }}:{{ it['content'] }} {% endfor %}";
    let turns = [("user", "a"), ("assistant", "b"), ("user", "c")];
    assert_eq!(text_of(source, &turns), "USER:a ASSISTANT:b USER:c ");
}

#[test]
fn a_namespace_can_be_assigned_to_in_every_way_and_may_hold_itself() {
    let start = "{% set a = namespace(n=1) %}{% set b = namespace({'a': a}) %}";
    let text = |rest: &str| text_of(&format!("{start}{rest}"), &[]);
    let assignments = "{% for i in [2, 3] %}{%- set a.n = a.n * i %}{% endfor %}\
        {% set a . x, (y, b.a.z) = 7, (8, 9) %}{% set b.s | upper %}s{% endset %}\
        {% set b.t %}t{% endset %}{{ [a.n, a['x'], y, a.z, b.s, b.t, b.u is defined] | join }}";
    assert_eq!(text(assignments), "6789StFalse");

    let cycles = "{% set a.me = [a, b] %}{% set b.me = [b, a] %}";
    assert_eq!(text(&format!("{cycles}{{{{ a.me[0].me[1].a.n }}}}")), "1");
    assert_eq!(text(&format!("{cycles}{{{{ a }}}}")), "<Namespace>");
    for walk in [
        "a ~ b",
        "a | pprint",
        "a == b",
        "a < b",
        "{a: 1}",
        "a.me | unique | sort",
    ] {
        assert!((1..99).contains(&text(&format!("{cycles}{{{{ {walk} }}}}")).len()));
    }
}
