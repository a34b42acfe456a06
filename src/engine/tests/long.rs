use std::fs;

use kiln_formats::gguf::{self, Metadata, TensorInfo};
use kiln_formats::quant::F32;
use kiln_text::{ChatTemplate, Conversation, Message};

use super::*;
use crate::compile::LoraAdapter;

fn with_context(context: usize) -> EngineSettings {
    let mut settings = settings(1);
    settings.sizes.context = Some(context);
    settings
}

#[test]
fn a_full_context_is_a_stop_or_a_refusal_with_both_sizes() {
    let engine = start(model("llama"), with_context(40));
    let answer = ask(&engine, &request(&random_tokens(1, 30), 1, 1000));
    assert_eq!(
        (answer.tokens.len(), &answer.finish().reason),
        (11, &Reason::ContextFull)
    );
    let refusal = engine.stream(request(&random_tokens(1, 41), 1, 1)).err();
    assert!(matches!(
        refusal,
        Some(Refusal::Overflow {
            pictures: 0,
            prompt: 41,
            context: 40,
            index: None
        })
    ));
}

#[test]
fn a_shift_goes_on_as_if_the_older_half_had_never_been_there() {
    for (name, lookup) in MODELS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut settings = with_context(200);
        (settings.speculation.lookup, settings.speculation.least) = (lookup, 4);
        let request = Request {
            overflow: Some(Overflow::Shift { keep: Some(70) }),
            ..request(&random_tokens(1, 150), 1, 140)
        };
        let shift =
            |history: &mut Vec<u32>| history.len() > 200 && history.drain(70..135).len() > 0;
        let answer = ask(&start(model(name), settings), &request);
        assert_eq!(
            answer.tokens,
            Oracle::new(name).answer_editing(&request, shift),
            "{name}"
        );
        assert_eq!(answer.finish().usage.dropped, 130);
    }
}

#[test]
fn a_chat_that_is_too_long_loses_whole_turns_and_keeps_its_system_message() {
    let mut prompter = model("llama").prompter;
    let source = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}";
    prompter.template = ChatTemplate::new(source);
    let turn = |n| ["user", "assistant"].map(|role| Message::new(role, format!("turn {n}")));
    let mut messages = vec![Message::new("system", "rules")];
    messages.extend((0..30).flat_map(turn).take(59));
    let prompt = Prompt::Chat(Conversation {
        messages,
        ..Default::default()
    });
    let fitted = prompter
        .fit(&prompt, None, Overflow::Shift { keep: Some(0) }, 150)
        .unwrap();
    let text = fitted.prepared.text;
    assert!(
        text.starts_with("s:rules\nu:turn 2") && text.ends_with("u:turn 29\n"),
        "{text}"
    );
    assert!((60..=150).contains(&fitted.prepared.tokens.len()) && fitted.dropped > 0);
}

#[test]
fn a_turn_that_is_too_long_is_cut_after_the_system_message_and_its_own_header() {
    let mut prompter = model("llama").prompter;
    let source = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}";
    prompter.template = ChatTemplate::new(source);
    let long = Message::new("user", "x".repeat(900) + " end");
    let prompt = Prompt::Chat(Conversation {
        messages: vec![Message::new("system", "rules"), long],
        ..Default::default()
    });
    let fitted = prompter
        .fit(&prompt, None, Overflow::Shift { keep: Some(0) }, 100)
        .unwrap();
    let (tokens, keep) = (fitted.prepared.tokens, fitted.shift.unwrap().keep);
    let text = |tokens| kiln_text::fixtures::decode(&prompter.tokenizer, tokens);
    assert!(text(&tokens[..keep]).ends_with("system:\nrules\nuser:\n"));
    assert!(tokens.len() <= 100 && fitted.dropped > 0 && text(&tokens).ends_with("x end\n"));
}

#[test]
fn a_restored_state_continues_with_the_same_logits() {
    let folder = tempfile::tempdir().unwrap();
    for name in MODELS {
        let (path, prompt) = (folder.path().join(name), random_tokens(1, 300));
        let engine = start(model(name), settings(1));
        let (file, restored) = StateFile::open(&engine, &path).unwrap();
        assert_eq!(restored, Restored::Nothing);
        ask(&engine, &request(&prompt, 1, 100));
        file.save(&engine, prompt[..299].to_vec()).unwrap();

        let engine = start(model(name), settings(2));
        let Restored::State { tokens } = StateFile::open(&engine, &path).unwrap().1 else {
            panic!("{name}")
        };
        let request = request(&prompt, 2, 10);
        let answer = ask(&engine, &request);
        assert_eq!(answer.tokens, Oracle::new(name).answer(&request), "{name}");
        assert!(
            tokens >= 292 && answer.finish().usage.cached == tokens,
            "{name}"
        );

        assert_no_leak(&engine);
    }
}

#[test]
fn a_state_of_version_1_opens_and_any_damage_to_it_gets_one_line() {
    let folder = tempfile::tempdir().unwrap();
    let (path, bytes) = (
        folder.path().join("state"),
        fs::read(data("chat/version-1.state")).unwrap(),
    );
    let open = |engine: &Engine, bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        StateFile::open(engine, &path)
            .map(|it| it.1)
            .map_err(|it| it.to_string())
    };
    let engine = start(model("llama"), settings(1));
    let (Restored::State { tokens } | Restored::TokensOnly { tokens }) =
        open(&engine, &bytes).unwrap()
    else {
        panic!("the file is there")
    };
    assert_eq!(tokens, 6);
    let other = open(&start(model("mistral"), settings(1)), &bytes);
    assert!(other.unwrap_err().contains("another model"));
    assert!(
        open(&engine, b"my notes")
            .unwrap_err()
            .contains("not a prompt cache")
    );
    assert!(
        open(&engine, &bytes[..bytes.len() / 2])
            .unwrap_err()
            .contains("damaged")
    );

    let hello = Request {
        prompt: Prompt::Text("Hello there, you".into()),
        ..request(&[], 1, 2)
    };
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut bytes = bytes.clone();
        bytes[rng.usize(..200)] ^= 1 << rng.u8(..8);
        assert!(open(&engine, &bytes).is_err());
        // With a right checksum, the change reaches the code behind it.
        let (body, checksum) = bytes.split_last_chunk_mut().unwrap();
        *checksum = crc32fast::hash(body).to_le_bytes();
        if open(&engine, &bytes).is_ok() {
            let _ = collect(engine.stream(hello.clone()).unwrap());
        }
        assert!(engine.failure().is_none());
    }
}

#[test]
fn a_state_belongs_to_its_adapters_and_their_scales() {
    let folder = tempfile::tempdir().unwrap();
    let [adapter, state] = ["adapter", "state"].map(|name| folder.path().join(name));
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    metadata.set("general.type", "adapter");
    metadata.set("adapter.type", "lora");
    let name = "blk.0.attn_v.weight";
    let [cols, rows, ..] = compiled("llama").gguf.tensor(name).unwrap().dims;
    let factors = [("a", [cols, 2]), ("b", [2, rows])].map(|(side, dims)| TensorInfo {
        name: format!("{name}.lora_{side}"),
        dims: dims.into(),
        format: &F32,
    });
    gguf::write(&adapter, &metadata, &factors, |index, sink| {
        sink(bytemuck::cast_slice(&vec![0.1f32; 2 * [cols, rows][index]]))
    })
    .unwrap();
    let adapted = |scale: Option<f32>| {
        let adapters = Vec::from_iter(scale.map(|it| LoraAdapter::open(&adapter, it).unwrap()));
        let compiled = compiled("llama").with_adapters(adapters).unwrap();
        start(
            OpenedModel {
                compiled,
                ..model("llama")
            },
            settings(1),
        )
    };

    let (engine, prompt) = (adapted(Some(1.0)), random_tokens(1, 9));
    let (file, _) = StateFile::open(&engine, &state).unwrap();
    ask(&engine, &request(&prompt, 1, 1));
    file.save(&engine, prompt).unwrap();
    let open = |scale| StateFile::open(&adapted(scale), &state).ok().map(|it| it.1);
    assert_eq!(open(Some(1.0)), Some(Restored::State { tokens: 9 }));
    assert_eq!((open(Some(0.5)), open(None)), (None, None));
}
