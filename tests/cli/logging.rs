//! `-v` and `--log-file`.

use std::fs;
use std::path::Path;

use crate::support::{Kiln, data, kiln};

const PROMPT: &str = "confidential";

fn run() -> Kiln {
    kiln("run", data("zoo/llama.gguf"))
        .flags("--device cpu --raw -n 2 -p")
        .arg(PROMPT)
}

/// The level and the rest of each line of a log file, after checking the time that starts it.
fn read_log(path: &Path) -> Vec<(String, String)> {
    let parse = |line: &str| {
        let (_, rest) = chrono::NaiveDateTime::parse_and_remainder(line, "%F %T%.3f ").expect(line);
        let (level, rest) = rest.split_once(' ').expect(line);
        (level.into(), rest.trim_start().into())
    };
    fs::read_to_string(path)
        .unwrap()
        .lines()
        .map(parse)
        .collect()
}

#[test]
fn verbose_adds_debug_events_to_stderr_alone() {
    let quiet = run().flags("--temp 0").succeeds();
    assert!(!quiet.1.contains("DEBUG"), "{}", quiet.1);
    for flag in ["-v", "--verbose", "--log-verbose"] {
        let (stdout, stderr) = run().flags("--temp 0").arg(flag).succeeds();
        assert_eq!(stdout, quiet.0);
        assert!(stderr.contains(" DEBUG kiln::cli: "), "{stderr}");
        assert!(!stderr.contains(PROMPT), "{stderr}");
    }
}

#[test]
fn the_flags_may_come_before_the_command_and_llama_cpp_s_spellings() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("kiln.log");
    let command = kiln("--log-file", &log)
        .flags("-v run")
        .arg(data("zoo/llama.gguf"));
    command
        .flags("-dev cpu -no-cnv --no-warmup -n 1 -p a")
        .succeeds();
    assert_eq!(read_log(&log)[0].0, "DEBUG");
}

#[test]
fn a_log_file_collects_notices_warnings_and_errors() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("kiln.log");
    // This context is longer than the model was trained for, which gets a warning.
    let (_, stderr) = run().flags("-c 8192 --log-file").arg(&log).succeeds();
    let absent = kiln("inspect", "./absent\x1b[2J\n.gguf")
        .arg("--log-file")
        .arg(&log);
    absent.fails(1, "absent");

    let lines = read_log(&log);
    let shown: Vec<_> = stderr.lines().filter(|line| !line.is_empty()).collect();
    assert_eq!(lines.len(), shown.len() + 1, "{lines:?}");
    for ((level, logged), shown) in lines.iter().zip(&shown) {
        assert!(logged.ends_with(shown), "{logged}");
        assert_eq!(
            level,
            if shown.starts_with("warning: ") {
                "WARN"
            } else {
                "INFO"
            }
        );
    }
    assert!(stderr.contains("warning: "), "{stderr}");
    let (level, error) = lines.last().unwrap();
    assert!(
        level == "ERROR" && error.contains("absent [2J .gguf"),
        "{error}"
    );
}

#[test]
fn a_conversation_stays_out_of_the_log_file() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("kiln.log");
    let template = folder.path().join("template.jinja");
    fs::write(
        &template,
        "{% for m in messages %}{{ m.content }}{% endfor %}",
    )
    .unwrap();
    let chat = kiln("chat", data("zoo/llama.gguf"))
        .flags("--device cpu -n 2 -v -sys")
        .arg(PROMPT);
    let chat = chat
        .arg("--chat-template-file")
        .arg(template)
        .arg("--log-file")
        .arg(&log);
    let (_, stderr) = chat.input(format!("{PROMPT}\n/system\n")).succeeds();
    assert!(stderr.contains(PROMPT), "{stderr}");
    let logged = fs::read_to_string(&log).unwrap();
    assert!(
        logged.contains("DEBUG") && !logged.contains(PROMPT),
        "{logged}"
    );
}

#[test]
fn a_log_file_is_never_a_model_and_has_to_open() {
    let folder = tempfile::tempdir().unwrap();
    let [model, plan, unwritten] =
        ["model", "plan", "new.gguf"].map(|name| folder.path().join(name));
    fs::copy(data("zoo/llama.gguf"), &model).unwrap();
    kiln("compile", &model).arg("-o").arg(&plan).succeeds();
    for path in [&model, &plan, &unwritten] {
        let before = fs::read(path).ok();
        run()
            .arg("--log-file")
            .arg(path)
            .fails(1, "give --log-file another name");
        assert_eq!(fs::read(path).ok(), before);
    }
    let nowhere = folder.path().join("absent/kiln.log");
    run()
        .arg("--log-file")
        .arg(nowhere)
        .fails(1, "cannot write the log to");
}

#[test]
fn a_closed_stderr_stops_nothing() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = run().arg("-v");
    command.0.stderr(writer);
    assert!(command.output().status.success());
}
