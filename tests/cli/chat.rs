use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Kiln, data, kiln};

fn with_template(command: &str, folder: &Path) -> Kiln {
    let mut command = kiln(command, data("zoo/llama.gguf"))
        .flags("--device cpu -t 1 -c 256 -n 8 --chat-template-file")
        .arg(data("chat/template.jinja"));
    command.0.current_dir(folder);
    command
}

fn saved(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn field(file: &Value, name: &str) -> Vec<String> {
    let messages = file["messages"].as_array().unwrap().iter();
    messages
        .map(|it| it[name].as_str().unwrap().into())
        .collect()
}

#[test]
fn a_chat_answers_as_run_does_and_its_commands_shape_the_conversation() {
    let folder = tempfile::tempdir().unwrap();
    let script = "/set seed 3\n/system Be brief.\none\\\ntwo\n/save a\n/retry\n\
                  \"\"\"\n/not a command\n\"\"\"\n/stats\n/save b\n/clear\n/save c\n/exit\nunread\n";
    let (_, notes) = with_template("chat", folder.path())
        .input(script)
        .succeeds();
    let [a, b, c] = ["a", "b", "c"].map(|name| saved(&folder.path().join(name)));

    let run = |seed| {
        let command = with_template("run", folder.path())
            .flags("--seed")
            .arg(seed);
        command
            .arg("-sys")
            .arg("Be brief.")
            .arg("one\ntwo")
            .stdout()
    };
    assert_eq!(format!("{}\n", field(&a, "content")[2]), run("3"));
    assert_eq!(format!("{}\n", field(&b, "content")[2]), run("4"));
    assert_eq!(
        field(&b, "role"),
        ["system", "user", "assistant", "user", "assistant"]
    );
    assert_eq!(field(&b, "content")[3], "/not a command");
    assert_eq!(field(&c, "content"), ["Be brief."]);
    assert!(
        notes.contains("from the cache") && notes.contains("of 256 tokens"),
        "{notes}"
    );
}

#[test]
fn a_conversation_of_version_1_goes_on_with_its_settings() {
    let (folder, fixture) = (tempfile::tempdir().unwrap(), data("chat/version-1.json"));
    let text = fs::read_to_string(&fixture).unwrap().replace('\n', "\r\n");
    let utf16 = ["\u{FEFF}", &text]
        .concat()
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect::<Vec<_>>();
    fs::write(folder.path().join("windows"), utf16).unwrap();
    let chat = || with_template("chat", folder.path());
    let reply = chat()
        .arg("--load")
        .arg(&fixture)
        .input("/save copy\nAnd Rome?\n")
        .stdout();
    assert_eq!(saved(&folder.path().join("copy")), saved(&fixture));
    assert_eq!(
        chat().input("/load windows\r\nAnd Rome?\r\n").stdout(),
        reply
    );

    let prompt = "<system>Be brief.\n<user>Où est Paris ?\n<assistant>En France.\n\
                  <user>And Rome?\n<assistant>";
    let run = with_template("run", folder.path()).flags("--raw --temp 0.5 --seed 7 -n 6");
    assert_eq!(run.arg(prompt).stdout().trim(), reply.trim());
}

#[test]
fn a_loaded_conversation_gets_the_system_message_and_may_outgrow_the_context() {
    let folder = tempfile::tempdir().unwrap();
    let long = json!({"messages": [{"role": "user", "content": "word ".repeat(300)}]});
    fs::write(folder.path().join("long"), long.to_string()).unwrap();
    let chat = with_template("chat", folder.path()).flags("-sys Rhyme.");
    let (_, notes) = chat.input("/load long\n/system\n/stats\n").succeeds();
    assert!(
        notes.contains("Rhyme.") && notes.contains("256 tokens, too few"),
        "{notes}"
    );
}

#[test]
fn a_script_stops_at_a_bad_command_and_no_other_file_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let newer = json!({"format": "kiln-conversation", "version": 3});
    fs::write(folder.path().join("newer"), newer.to_string()).unwrap();
    fs::write(folder.path().join("notes"), "mine").unwrap();
    let long = "word ".repeat(300);
    let picture = format!("/image {}", data("media/a.png").display());
    for (script, expected) in [
        ("/save notes", "notes is some other file"),
        ("/load notes", "not a conversation"),
        ("/load newer", "needs a newer Kiln"),
        ("/set top_p 7", "top_p"),
        ("/retry", "nothing to answer"),
        ("/undo", "nothing to take back"),
        ("/image my photo.png", "my photo.png"),
        ("/audio notes", "no known format"),
        (&picture, "no projector for pictures"),
        ("/frobnicate", "/help lists them"),
        (&long, "the context holds 256"),
    ] {
        let output = with_template("chat", folder.path()).input(script).output();
        let notes = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(notes.lines().last().unwrap().contains(expected), "{notes}");
    }
    assert_eq!(fs::read(folder.path().join("notes")).unwrap(), b"mine");
    kiln("chat", data("zoo/gpt2.gguf")).fails(1, "no chat template");
}

fn with_media(command: &str, folder: &Path) -> Kiln {
    let mut command = kiln(command, data("media/gemma4-audio.gguf"))
        .flags("--device cpu -t 1 -c 1024 -n 8 --temp 0 -sys Look.");
    command.0.current_dir(folder);
    command
}

#[test]
fn files_go_with_the_next_message_however_their_paths_are_typed() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, sound) = (folder.path(), data("media/short.wav"));
    fs::copy(data("media/a.png"), folder.join("it's a.png")).unwrap();
    fs::copy(data("media/b.png"), folder.join("b.png")).unwrap();
    let asked = |command, picture| {
        let command = with_media(command, folder).arg("--image").arg(picture);
        command
            .arg("--audio")
            .arg(&sound)
            .flags("-p What?")
            .stdout()
    };
    let answer = asked("run", "it's a.png");
    assert_ne!(answer, asked("run", "b.png"));
    assert_eq!(answer, asked("chat", "it's a.png"));

    let mut paths = vec!["it's a.png".into(), "\"it's a.png\"".into()];
    if cfg!(unix) {
        let url = format!("file://{}/it%27s%20a.png", folder.display());
        paths
            .extend([r"it\'s\ a.png ", r"'it'\''s a.png'", "~/it's a.png", &url].map(String::from));
    }
    let sound = sound.display();
    let turn = |path: &String| format!("/undo\n/image {path}\n/audio {sound}\nWhat?\n");
    let script = format!(
        "/image b.png\n{}/retry\n/save saved\n/clear\n/load saved\n/retry\n/image b.png b.png\n",
        String::from_iter(paths.iter().map(turn))
    );
    let chat = with_media("chat", folder).env("HOME", folder);
    let (answers, notes) = chat.input(script).succeeds();
    assert_eq!(answers, answer.repeat(paths.len() + 2));
    assert!(notes.contains("> [image] [audio] What?"), "{notes}");
    assert_eq!(notes.matches("b.png is not sent").count(), 2, "{notes}");
}

#[test]
fn a_conversation_of_version_2_keeps_its_picture_and_its_sound() {
    let (folder, fixture) = (tempfile::tempdir().unwrap(), data("chat/version-2.json"));
    let chat = with_media("chat", folder.path())
        .arg("--load")
        .arg(&fixture);
    chat.input("/save copy\n/retry\n").succeeds();
    assert_eq!(saved(&folder.path().join("copy")), saved(&fixture));
}
