//! The limits. The server's tests compare prompts with the real Ollama's.

use serde_json::json;

use super::*;
use crate::template::is_too_costly;

fn render(source: &str, messages: usize) -> Result<String> {
    let message = |at: usize| json!({"role": (["user", "assistant"][at % 2]), "content": "Hi"});
    let variables = json!({"messages": Vec::from_iter((0..messages).map(message))});
    Ok(GoTemplate::compile(source)?.render(&variables)?.text)
}

#[test]
fn a_template_cannot_take_unbounded_time_or_memory() {
    let doubling = r#"{{ $s := "ab" }}{{ range 64 }}{{ $s = print $s $s }}{{ end }}"#;
    let megabytes = r#"{{ $s := "ab" }}{{ range 21 }}{{ $s = print $s $s }}{{ end }}"#;
    let branching = r#"{{ define "t" }}{{ if . }}{{ template "t" (slice . 1) }}{{ template "t" (slice . 1) }}{{ end }}{{ end }}"#;
    for source in [
        doubling.into(),
        format!(r#"{branching}{{{{ template "t" "{}" }}}}"#, "a".repeat(60)),
        format!(
            r#"{megabytes}{{{{ printf "{}" $s }}}}"#,
            "%[1]s".repeat(9000)
        ),
        format!(
            "{megabytes}{{{{ $t := print $s }}}}{{{{ range 99999 }}}}{{{{ eq $s $t }}}}{{{{ end }}}}"
        ),
        format!("{megabytes}{{{{ range 9 }}}}{{{{ $s }}}}{{{{ end }}}}"),
    ] {
        assert!(
            is_too_costly(&render(&source, 1).unwrap_err()),
            "{source:.200}"
        );
    }
    let endless = r#"{{ define "t" }}{{ template "t" . }}{{ end }}{{ template "t" . }}"#;
    for source in [endless.into(), format!("{{{{ {} }}}}", "(".repeat(9999))] {
        assert!(render(&source, 1).is_err());
    }
}

#[test]
fn finding_the_last_message_takes_steps_in_proportion_to_their_number() {
    let source = "{{ range $i, $_ := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}{{ $i }}{{ end }}{{ end }}";
    assert_eq!(render(source, 20_000).unwrap(), "19999");
}
