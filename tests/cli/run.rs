use std::fs;
use std::io::Read;
use std::process::Stdio;

use serde_json::Value;

use crate::support::{Kiln, data, devices_for, kiln};

fn run(model: &str) -> Kiln {
    kiln("run", data(&format!("zoo/{model}.gguf"))).flags("--device cpu -t 1 --seed 1 -n 12")
}

#[test]
fn a_prompt_may_be_piped_in() {
    let expected = run("llama").arg("Hello\nthere").stdout();
    assert_eq!(
        run("llama").input("\u{FEFF}Hello\r\nthere\r\n").stdout(),
        expected
    );
    assert_eq!(
        run("llama").flags("-f -").input("Hello\nthere").stdout(),
        expected
    );
}

#[test]
fn a_closed_pipe_ends_an_endless_text_quietly() {
    let mut command = run("llama")
        .flags("hello --raw -n -1 -c 32 --context-shift --ignore-eos")
        .0;
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut [0; 500])
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    assert_eq!(String::from_utf8(output.stderr).unwrap().lines().count(), 1);
}

#[test]
fn a_format_that_is_cut_short_says_so_and_a_stop_string_is_left_out() {
    let digits = || run("llama").flags("hello --regex [0-9]{5}-[0-9]{5}");
    let (text, notes) = digits().succeeds();
    assert!(
        text.len() == 12 && !notes.contains("cut off"),
        "{text}{notes}"
    );
    assert!(
        digits()
            .flags("-n 3")
            .succeeds()
            .1
            .contains("does not match its format; raise -n")
    );
    assert_eq!(digits().flags("--stop=-").stdout().trim_end(), &text[..5]);
}

#[test]
fn log_probabilities_come_as_a_line_of_json_a_token() {
    let text = run("llama")
        .flags("hello --temp 0 --ignore-eos --n-probs 2")
        .stdout();
    assert_eq!(text.lines().count(), 12);
    for line in text
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
    {
        assert_eq!(line["top_logprobs"].as_array().unwrap().len(), 2);
        assert!(line["logprob"].as_f64().unwrap() < 0.0);
    }
}

#[test]
fn a_prompt_cache_saves_the_work_and_belongs_to_its_model() {
    let folder = tempfile::tempdir().unwrap();
    let prompt = "The same long prompt. ".repeat(6);
    for (model, device) in ["llama", "qwen35"]
        .iter()
        .flat_map(|m| devices_for(m, "llama").iter().map(move |d| (m, d)))
    {
        let path = folder.path().join(format!("{model}-{device}"));
        let cached = |model| {
            let command = run(model).arg("--device").arg(device).arg(&prompt);
            command.arg("--prompt-cache").arg(&path)
        };
        let (first, second) = (cached(model).succeeds(), cached(model).succeeds());
        assert!(!first.1.contains("from the cache") && second.1.contains("from the cache"));
        assert!(*device == "gpu" || first.0 == second.0);

        let bytes = fs::read(&path).unwrap();
        cached("mistral").fails(1, "another model");
        let (_, notes) = cached(model)
            .flags("-ctk q8_0 --prompt-cache-ro")
            .succeeds();
        assert!(
            notes.contains("computed again") && !notes.contains("from the cache"),
            "{notes}"
        );
        assert!(fs::read(&path).unwrap() == bytes);
    }
}

#[test]
fn a_quantised_state_from_before_rotation_is_computed_again_and_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    fs::copy(data("chat/unrotated-q8_0.state"), &path).unwrap();
    let plain = || run("llama").flags("Hi -ctk q8_0 -ctv q8_0");
    for expected in ["computed again", "from the cache"] {
        let (text, notes) = plain().arg("--prompt-cache").arg(&path).succeeds();
        assert!(
            text == plain().stdout() && notes.contains(expected),
            "{notes}"
        );
    }
}

#[test]
fn speculation_takes_the_flags_of_llama_cpp_and_changes_no_text() {
    let plain = || run("qwen35").flags("hello --ignore-eos");
    let draft = plain()
        .flags("--draft-min 3 -md")
        .arg(data("zoo/qwen35.gguf"));
    let (text, notes) = draft.succeeds();
    assert!(notes.contains("tokens accepted"), "{notes}");
    assert_eq!(text, plain().stdout());
    assert_eq!(
        text,
        plain()
            .flags("--spec-type ngram-simple --draft-max 4")
            .stdout()
    );
    plain()
        .flags("--spec-type draft-simple")
        .fails(2, "-md MODEL");
    plain()
        .arg("-md")
        .arg(data("zoo/bert.gguf"))
        .fails(1, "cannot generate");
    plain()
        .flags("--spec-type draft-mtp")
        .fails(1, "no draft head");
}

#[test]
fn a_draft_head_is_used_by_default_wherever_it_is_stored() {
    let folder = tempfile::tempdir().unwrap();
    let [whole, trunk, head] =
        ["qwen35", "qwen35-trunk", "mtp-qwen35"].map(|name| data(&format!("heads/{name}.gguf")));
    let [alone, beside, plan] = ["q.gguf", "mtp-q.gguf", "p.kiln"].map(|it| folder.path().join(it));
    let run = |model| {
        kiln("run", model).flags("hi --device cpu -t 1 -n 12 --temp 0 --draft-min 2 --ignore-eos")
    };
    let (expected, notes) = run(&whole).flags("--spec-type none").succeeds();
    assert!(!notes.contains("tokens accepted"), "{notes}");
    let says = |command: Kiln, note: &str| {
        let (text, notes) = command.succeeds();
        assert!(text == expected && notes.contains(note), "{notes}");
    };
    let compile = kiln("compile", &whole).flags("--pack -o").arg(&plan);
    compile.succeeds();
    fs::copy(&trunk, &alone).unwrap();
    fs::copy(&head, &beside).unwrap();
    for model in [&whole, &alone, &plan] {
        says(run(model), "tokens accepted");
    }
    for flags in ["-md", "--spec-type draft-mtp,ngram-simple -md"] {
        says(run(&trunk).flags(flags).arg(&head), "tokens accepted");
    }

    fs::remove_file(&beside).unwrap();
    fs::copy(data("heads/mtp-gemma4.gguf"), &beside).unwrap();
    says(run(&alone), "no draft head is used");
    (run(&alone).flags("--spec-type draft-mtp")).fails(1, "not a draft head for this model");
}
