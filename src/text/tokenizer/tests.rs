//! The vocabularies and expected ids come from `scripts/make_vocabularies.py`.

use std::path::Path;
use std::time::{Duration, Instant};

use kiln_formats::gguf::{Gguf, MetadataValue, StringArray};
use serde_json::Value as Json;

use super::fixtures::*;
use super::split::Splitter;
use super::*;

const LOSSLESS_KINDS: [&str; 3] = ["gpt2", "gemma4", "llama"];
const NORMAL: i32 = 1;

fn wrapped(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    let options = EncodeOptions {
        add_special: true,
        parse_special: false,
    };
    tokenizer.encode(text.as_bytes(), options).unwrap()
}

fn error_of(metadata: &Metadata) -> String {
    Tokenizer::new(metadata, None).err().unwrap().to_string()
}

#[test]
fn every_kind_gives_the_ids_of_the_library_that_trained_it() {
    for kind in KINDS {
        let tokenizer = load(&metadata(kind));
        let texts: Vec<String> = read(&FIXTURE["texts"]);
        for (text, ids) in texts
            .iter()
            .zip(read::<Vec<Vec<u32>>>(&FIXTURE[kind]["ids"]))
        {
            assert_eq!(plain(&tokenizer, text), ids, "{kind}: {text:?}");
        }
    }
}

#[test]
fn a_converted_model_gives_the_ids_of_transformers() {
    let zoo = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/zoo");
    let manifest = std::fs::read(zoo.join("manifest.json")).unwrap();
    let manifest: Json = serde_json::from_slice(&manifest).unwrap();
    let model = &manifest["models"][0];
    let gguf = Gguf::open(&zoo.join(model["gguf"].as_str().unwrap())).unwrap();
    let ids = wrapped(&load(&gguf.metadata), manifest["text"].as_str().unwrap());
    assert_eq!(ids, read::<Vec<u32>>(&model["tokens"]));
}

fn words_of<'a>(splitter: &Splitter, text: &'a str) -> Vec<&'a str> {
    let mut words = Vec::new();
    splitter.split(text, &mut |word| words.push(word));
    words
}

#[test]
fn words_are_those_of_the_patterns_that_look_ahead() {
    let texts: Vec<String> = read(&FIXTURE["texts"]);
    for (name, expected) in FIXTURE["words"].as_object().unwrap() {
        let splitter = Splitter::new(PreType::named(name).unwrap().rules);
        let words: Vec<_> = texts.iter().map(|text| words_of(&splitter, text)).collect();
        assert_eq!(words, read::<Vec<Vec<String>>>(expected), "{name}");
    }
}

/// The expected words come from `scripts/make_word_splits.py`.
#[test]
fn every_pre_tokenizer_of_llama_cpp_cuts_as_its_patterns_do() {
    let fixture = include_str!("../../../tests/data/text/words.json");
    let fixture: Json = serde_json::from_str(fixture).unwrap();
    for expected in fixture["types"].as_array().unwrap() {
        for name in read::<Vec<String>>(&expected["names"]) {
            let pre = PreType::named(&name).unwrap();
            let text = (pre.normalize)(fixture["text"].as_str().unwrap());
            let words = words_of(&Splitter::new(pre.rules), &text);
            assert_eq!(words, read::<Vec<String>>(&expected["words"]), "{name}");
            assert_eq!(pre.ignore_merges, expected["ignore_merges"], "{name}");
            assert_eq!(pre.add_bos, expected["add_bos"], "{name}");
        }
    }
}

#[test]
fn a_long_run_of_whitespace_is_cut_into_at_most_512() {
    let text = " ".repeat(1100) + "a";
    let words = words_of(
        &Splitter::new(PreType::named("jais-2").unwrap().rules),
        &text,
    );
    let lengths = Vec::from_iter(words.iter().map(|word| word.len()));
    assert_eq!(lengths, [512, 512, 64, 8, 2, 1, 2]);
}

#[track_caller]
fn gives_the_ids_of(kind: &str, metadata: &Metadata) {
    let (tokenizer, texts) = (load(metadata), read::<Vec<String>>(&FIXTURE["texts"]));
    let ids = Vec::from_iter(texts.iter().map(|text| plain(&tokenizer, text)));
    assert_eq!(ids, read::<Vec<Vec<u32>>>(&FIXTURE[kind]["ids"]), "{kind}");
}

#[test]
fn a_pre_tokenizer_may_ask_for_merges_of_characters() {
    for name in ["sarvam-moe", "granite-embed-multi-311m"] {
        let mut metadata = metadata("gemma4");
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", name);
        gives_the_ids_of("gemma4", &metadata);
    }
}

#[test]
fn of_two_tokens_with_one_spelling_the_merges_make_the_first() {
    for kind in KINDS {
        let mut metadata = metadata(kind);
        let vocabulary = Vocabulary::read(&metadata).unwrap();
        for token in vocabulary.iter().filter(|it| it.kind == TokenType::Normal) {
            add_token(&mut metadata, token.text, NORMAL);
        }
        gives_the_ids_of(kind, &metadata);
    }
}

#[test]
fn an_added_token_gives_way_to_an_ordinary_one_of_the_same_text() {
    let expected = plain(&load(&metadata("gpt2")), "a!");
    // This added token is a letter, and the ordinary one with its spelling is half of another.
    let mut metadata = metadata("gpt2");
    let letter = add_token(&mut metadata, "Ã", ADDED);
    add_token(&mut metadata, "!", ADDED);
    let tokenizer = load(&metadata);
    assert_eq!(plain(&tokenizer, "a!"), expected);
    assert_eq!(plain(&tokenizer, "Ã"), [letter]);
    assert_eq!(decode(&tokenizer, &plain(&tokenizer, "ü")), "ü");
}

#[test]
fn a_llama_3_vocabulary_marked_default_splits_as_llama_3() {
    let mut metadata = metadata("gpt2");
    let key = "tokenizer.ggml.tokens";
    let mut tokens = metadata.require::<&StringArray>(key).unwrap().clone();
    (tokens.len()..128_009).for_each(|_| tokens.push(b""));
    tokens.push(b"<|eot_id|>");
    metadata.set(key, tokens);
    let mut kinds: Vec<i32> = metadata.require("tokenizer.ggml.token_type").unwrap();
    kinds.resize(128_010, CONTROL);
    metadata.set("tokenizer.ggml.token_type", &kinds[..]);
    for name in ["default", ""] {
        metadata.set("tokenizer.ggml.pre", name);
        gives_the_ids_of("gpt2", &metadata);
    }
}

#[test]
fn a_charsmap_may_be_base64() {
    use base64::Engine;
    let (mut metadata, key) = (metadata("t5"), "tokenizer.ggml.precompiled_charsmap");
    let blob: Vec<u8> = metadata.require(key).unwrap();
    let text = base64::engine::general_purpose::STANDARD.encode(blob);
    metadata.set(key, StringArray::from_iter(text.as_bytes().chunks(1)));
    gives_the_ids_of("t5", &metadata);
    metadata.set(key, StringArray::from_iter(["?"]));
    assert!(error_of(&metadata).contains("charsmap"));
}

#[test]
fn tokens_that_ollamas_converter_mistypes_get_their_types_back() {
    let mut metadata = metadata("llama");
    metadata.set("general.architecture", "gemma3");
    let turn = add_token(&mut metadata, "<start_of_turn>", NORMAL);
    let table = add_token(&mut metadata, "<table>", NORMAL);
    let padding = add_token(&mut metadata, "[PAD0]", ADDED);
    let tokenizer = load(&metadata);
    assert_eq!(parsed(&tokenizer, "<start_of_turn><table>"), [turn, table]);
    assert!(tokenizer.is_control(turn) && !tokenizer.is_control(table));
    assert!(!plain(&tokenizer, "[PAD0]").contains(&padding));
}

#[test]
fn generation_ends_at_every_listed_end_token() {
    let mut metadata = metadata("gpt2");
    let [user, other] = ["<|user|>", "<|other|>"].map(|it| add_token(&mut metadata, it, CONTROL));
    let listed = [-1, user as i32, user as i32, i32::MAX];
    let mut expected = load(&metadata).ends().to_vec();
    expected.push(user);
    metadata.set("tokenizer.ggml.eos_token_ids", &listed[..]);
    assert_eq!(load(&metadata).ends(), expected);
    assert!(!load(&metadata).is_end(other));
}

#[test]
fn a_missing_pre_tokenizer_warns_and_an_unknown_one_needs_the_override() {
    let mut metadata = metadata("gpt2");
    assert_eq!(load(&metadata).warning(), None);
    metadata.set("tokenizer.ggml.pre", "");
    assert_eq!(
        load(&metadata).warning(),
        Some(&kiln_base::Cause::UnnamedPreTokenizer)
    );
    metadata.set("tokenizer.ggml.pre", "novel");
    assert!(error_of(&metadata).contains("`novel` is not known"));
    assert_eq!(
        Tokenizer::new(&metadata, Some("qwen2")).unwrap().warning(),
        None
    );
}

#[test]
fn a_whole_word_beats_the_merges_only_where_the_pre_tokenizer_says() {
    let mut metadata = metadata("gpt2");
    let word = add_token(&mut metadata, "Ġquux", NORMAL);
    assert_eq!(plain(&load(&metadata), " quux"), [word]);
    metadata.set("tokenizer.ggml.pre", "dbrx");
    assert!(!plain(&load(&metadata), " quux").contains(&word));
}

#[test]
fn each_kind_puts_its_own_markers_around_a_text() {
    let markers: [&[u32]; 5] = [&[0], &[0], &[1], &[1, 2], &[2]];
    for (kind, markers) in KINDS.into_iter().zip(markers) {
        assert_eq!(wrapped(&load(&metadata(kind)), ""), markers, "{kind}");
    }
    let mut metadata = metadata("llama");
    metadata.set("tokenizer.ggml.add_bos_token", false);
    metadata.set("tokenizer.ggml.add_eos_token", true);
    assert_eq!(wrapped(&load(&metadata), ""), [2]);
}

#[test]
fn control_tokens_are_found_on_request_and_added_tokens_always() {
    for kind in KINDS {
        let mut metadata = metadata(kind);
        // Merges or a whole-word match could reach a spelling like this one.
        let control = add_token(&mut metadata, "tt", CONTROL);
        let short = add_token(&mut metadata, "<é", ADDED);
        let long = add_token(&mut metadata, "<é >", ADDED);
        let tokenizer = load(&metadata);
        assert_eq!(parsed(&tokenizer, "<é >tt<é"), [long, control, short]);
        assert_eq!(decode(&tokenizer, &[long, control, short]), "<é ><é");
        assert_eq!(plain(&tokenizer, "<é >"), [long]);
        assert!(!plain(&tokenizer, "tt").contains(&control), "{kind}");
    }
}

#[test]
fn a_space_goes_before_text_as_the_file_says() {
    let mut metadata = metadata("llama");
    let spaced = |metadata: &Metadata| {
        let tokenizer = load(metadata);
        decode(&tokenizer, &parsed(&tokenizer, "a</s>b"))
    };
    assert_eq!(spaced(&metadata), " a b");
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    assert_eq!(spaced(&metadata), "ab");
    metadata.set("tokenizer.ggml.metaspace.prepend_scheme", "first");
    assert_eq!(spaced(&metadata), " ab");
}

#[test]
fn phi3_markers_swallow_the_whitespace_after_them() {
    let mut metadata = metadata("llama");
    add_token(&mut metadata, "<|placeholder1|>", CONTROL);
    add_token(&mut metadata, "<|user|>", CONTROL);
    let tokenizer = load(&metadata);
    assert_eq!(
        parsed(&tokenizer, "<|user|>\n a<|user|>\n"),
        parsed(&tokenizer, "<|user|>a<|user|>")
    );
    assert_ne!(parsed(&tokenizer, "<s>\na"), parsed(&tokenizer, "<s>a"));
}

#[test]
fn text_is_composed_if_the_file_asks_for_nfc() {
    let mut metadata = metadata("gpt2");
    metadata.set("tokenizer.ggml.normalizer.nfc", true);
    let tokenizer = load(&metadata);
    assert_eq!(
        decode(&tokenizer, &plain(&tokenizer, "cafe\u{301}")),
        "caf\u{E9}"
    );
}

#[test]
fn generation_ends_at_declared_and_at_well_known_tokens() {
    let mut metadata = metadata("gpt2");
    let declared = add_token(&mut metadata, "<|user|>", CONTROL);
    metadata.set("tokenizer.ggml.eot_token_id", declared);
    let mistyped = add_token(&mut metadata, "<end_of_turn>", NORMAL);
    let html = add_token(&mut metadata, "</s>", ADDED);
    let end = add_token(&mut metadata, "<|end|>", CONTROL);
    let ends = |metadata: &Metadata, ids: [u32; 4]| ids.map(|id| load(metadata).is_end(id));
    assert_eq!(
        ends(&metadata, [declared, mistyped, html, end]),
        [true, true, false, true]
    );

    let harmony = add_token(&mut metadata, "<|return|>", CONTROL);
    assert_eq!(
        ends(&metadata, [harmony, end, 0, u32::MAX]),
        [true, false, false, false]
    );
}

#[test]
fn any_bytes_come_back_as_their_lossy_decoding() {
    let parts: [&[u8]; 9] = [
        b"\0",
        b" ",
        b"the",
        b"\n",
        b"\xFF",
        b"\xF0\x9F",
        b"\xA6\x80",
        b"\xC3",
        "世".as_bytes(),
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for kind in LOSSLESS_KINDS {
        let mut metadata = metadata(kind);
        metadata.set("tokenizer.ggml.add_space_prefix", false);
        let tokenizer = load(&metadata);
        for _ in 0..300 {
            let bytes = [(); 8].map(|()| rng.choice(parts).unwrap()).concat();
            let text = decode(&tokenizer, &plain(&tokenizer, &bytes));
            assert_eq!(text, String::from_utf8_lossy(&bytes), "{kind}");
        }
    }
}

#[test]
fn a_split_character_is_held_back_until_it_is_whole() {
    let tokenizer = load(&metadata("gpt2"));
    let crab: [u32; 4] = plain(&tokenizer, "🦀").try_into().unwrap();
    let mut decoder = StreamDecoder::default();
    assert_eq!(
        crab.map(|id| decoder.push(&tokenizer, id)),
        ["", "", "", "🦀"]
    );
    assert_eq!(
        [crab[0], tokenizer.len() as u32, u32::MAX].map(|id| decoder.push(&tokenizer, id)),
        [""; 3]
    );
    assert_eq!(decoder.finish(), "\u{FFFD}");
}

#[test]
fn tokens_may_be_empty_or_hold_nul_or_invalid_utf8() {
    for kind in KINDS {
        let mut metadata = metadata(kind);
        for kind in [NORMAL, CONTROL, ADDED] {
            add_token(&mut metadata, b"", kind);
            add_token(&mut metadata, b"\xB8", kind);
        }
        let nul = add_token(&mut metadata, b"a\0b", ADDED);
        let halves = [b"\xF0\x9F", b"\xA6\x80"].map(|half| add_token(&mut metadata, half, NORMAL));
        let tokenizer = load(&metadata);
        assert_eq!(plain(&tokenizer, b"a\0b"), [nul]);
        assert_eq!(decode(&tokenizer, &halves), "🦀");
        assert!(
            decode(&tokenizer, &parsed(&tokenizer, "世")).contains('世'),
            "{kind}"
        );
        plain(&tokenizer, b"a\xFF\0\xB8");
    }
}

#[test]
fn long_runs_take_linear_time() {
    for kind in KINDS {
        let tokenizer = load(&metadata(kind));
        for letter in ["a", " ", "1"] {
            let (text, start) = (letter.repeat(100_000), Instant::now());
            let ids = plain(&tokenizer, &text);
            // Quadratic work would take minutes.
            assert!(
                start.elapsed() < Duration::from_secs(10),
                "{kind}: {letter:?}"
            );
            assert!(!LOSSLESS_KINDS.contains(&kind) || decode(&tokenizer, &ids).ends_with(&text));
        }
    }
}

#[test]
fn merges_of_absent_tokens_are_ignored() {
    let mut metadata = metadata("gpt2");
    let expected = plain(&load(&metadata), "the keeper");
    let long = add_token(&mut metadata, "q".repeat(99), NORMAL);
    for merge in ["", " ", "é", "no such", &format!("{0} {0}", "q".repeat(99))] {
        push_text(&mut metadata, "tokenizer.ggml.merges", merge.as_bytes());
    }
    metadata.set("tokenizer.ggml.bos_token_id", long + 1);
    assert_eq!(wrapped(&load(&metadata), "the keeper"), expected);
}

#[test]
fn a_damaged_charsmap_never_panics() {
    let mut metadata = metadata("t5");
    let key = "tokenizer.ggml.precompiled_charsmap";
    let intact: Vec<u8> = metadata.require(key).unwrap();
    let text = read::<Vec<String>>(&FIXTURE["texts"]).concat();
    for index in 0..intact.len() {
        let mut blob = intact.clone();
        blob[index] ^= 0x86;
        metadata.set(key, &blob[..]);
        if let Ok(charsmap) = charsmap::Charsmap::read(&metadata) {
            charsmap.apply(&text);
        }
    }
}

#[test]
fn an_unusable_vocabulary_is_refused_with_the_reason() {
    assert!(error_of(&Metadata::default()).contains("no vocabulary"));
    let with = |kind, key: &str, value: MetadataValue| {
        let mut metadata = metadata(kind);
        metadata.set(format!("tokenizer.ggml.{key}"), value);
        error_of(&metadata)
    };
    assert!(with("llama", "model", "rwkv".into()).contains("`rwkv` is not supported"));
    assert!(with("llama", "model", "gpt2".into()).contains("tokenizer.ggml.merges"));
    assert!(with("llama", "scores", [0f32][..].into()).contains("1 entries for 370 tokens"));
    assert!(with("bert", "unknown_token_id", (-1).into()).contains("no unknown token"));
    assert!(with("t5", "precompiled_charsmap", [9u8; 5][..].into()).contains("charsmap"));
}
