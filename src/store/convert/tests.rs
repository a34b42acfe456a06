use std::fs;

use kiln_base::progress::Silent;
use kiln_formats::gguf::{Gguf, StringArray};
use safetensors::Dtype;
use serde_json::json;

use super::fixture::Checkpoint;
use super::*;

/// `modify` changes the checkpoint before it is saved, and `damage` its folder afterwards.
fn attempt(
    recipe: &str,
    modify: impl FnOnce(&mut Checkpoint),
    damage: impl FnOnce(&Path),
) -> Result<Gguf> {
    let folder = tempfile::tempdir().unwrap();
    let mut checkpoint = Checkpoint::tiny();
    modify(&mut checkpoint);
    checkpoint.save(folder.path());
    damage(folder.path());
    let output = folder.path().join("out.gguf");
    let converter = Converter::new(folder.path())?;
    let outcome = converter.write(
        converter.metadata("tiny")?,
        Recipe::from_name(recipe)?,
        &output,
        &Silent,
    );
    assert_eq!(output.exists(), outcome.is_ok());
    outcome.and_then(|_| Gguf::open(&output))
}

fn converted(modify: impl FnOnce(&mut Checkpoint)) -> Gguf {
    attempt("F32", modify, |_| {}).unwrap()
}

#[track_caller]
fn assert_error_contains(outcome: Result<Gguf>, cause: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(
        message.contains(cause) && !message.contains('\n'),
        "{message}"
    );
}

/// Returns the first weight of each row of a matrix, or every weight of a vector.
fn column(gguf: &Gguf, name: &str) -> Vec<f32> {
    let tensor = gguf.tensor(name).unwrap();
    let mut weights = vec![0.0; tensor.dims.iter().product()];
    tensor.format.decode(gguf.data(tensor), &mut weights);
    let step = if tensor.dims[1] == 1 {
        1
    } else {
        tensor.dims[0]
    };
    weights.into_iter().step_by(step).collect()
}

fn key<'a, T: gguf::FromValue<'a>>(gguf: &'a Gguf, name: &str) -> T {
    gguf.metadata.require(name).unwrap()
}

#[test]
fn the_halves_of_each_query_and_key_head_are_interleaved_in_any_source_type() {
    let expected = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15].map(|n| n as f32);
    for (dtype, shards) in [(Dtype::F32, 1), (Dtype::F16, 2), (Dtype::BF16, 3)] {
        let gguf = converted(|c| {
            (c.dtype, c.shards) = (dtype, shards);
            c.add("model.layers.0.self_attn.k_proj.bias", &[16]);
        });
        assert_eq!(column(&gguf, "blk.0.attn_q.weight")[..16], expected);
        assert_eq!(column(&gguf, "blk.0.attn_k.weight"), expected);
        assert_eq!(column(&gguf, "blk.0.attn_k.bias"), expected);
        assert_eq!(column(&gguf, "blk.0.attn_v.weight")[..3], [0.0, 1.0, 2.0]);
    }
}

#[test]
fn a_tensor_shared_among_threads_keeps_its_order() {
    let gguf = converted(|c| {
        c.json["config"]["vocab_size"] = json!(5001);
        c.add("model.embed_tokens.weight", &[5001, 32]);
    });
    let rows = column(&gguf, "token_embd.weight");
    assert!(rows.into_iter().eq((0..5001).map(|n| n as f32)));
}

#[test]
fn vectors_stay_f32_and_rows_that_are_not_whole_blocks_become_f16() {
    let gguf = attempt("Q8_0", |_| {}, |_| {}).unwrap();
    let format = |name| {
        gguf.tensor(&format!("blk.0.{name}.weight"))
            .unwrap()
            .format
            .name
    };
    assert_eq!(
        ["ffn_up", "ffn_down", "ffn_norm"].map(format),
        ["q8_0", "f16", "f32"]
    );
    assert_eq!(
        gguf.tensor("blk.0.ffn_down.weight").unwrap().shape(),
        [40, 32]
    );
    assert_eq!(key::<u32>(&gguf, "general.file_type"), 7);
    assert_eq!(key::<u32>(&gguf, "llama.attention.key_length"), 8);
}

#[test]
fn only_a_tied_model_may_lack_its_output_matrix() {
    assert!(converted(|_| {}).tensor("output.weight").is_none());
    let untie = |c: &mut Checkpoint| c.json["config"]["tie_word_embeddings"] = json!(false);
    assert_error_contains(attempt("F16", untie, |_| {}), "`lm_head.weight` is missing");
    let untied = converted(|c| {
        untie(c);
        c.add("lm_head.weight", &[8, 32]);
    });
    assert!(untied.tensor("output.weight").is_some());
}

#[test]
fn old_and_new_rope_settings_give_the_same_keys() {
    let old = converted(|c| {
        c.json["config"]["rope_theta"] = json!(500);
        c.json["config"]["rope_scaling"] = json!({"type": "linear", "factor": 4});
    });
    let new = converted(|c| {
        c.json["config"]["rope_parameters"] =
            json!({"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0});
    });
    assert_eq!(old.metadata, new.metadata);
    assert_eq!(key::<f32>(&new, "llama.rope.freq_base"), 500.0);
    assert_eq!(key::<f32>(&new, "llama.rope.scaling.factor"), 4.0);
    assert_eq!(key::<&str>(&new, "llama.rope.scaling.type"), "linear");
}

#[test]
fn yarns_own_gain_becomes_a_multiple_of_the_usual_one() {
    let gguf = converted(|c| {
        c.json["config"]["rope_scaling"] =
            json!({"rope_type": "yarn", "factor": 4, "attention_factor": 1.0});
    });
    assert_eq!(
        key::<u32>(&gguf, "llama.rope.scaling.original_context_length"),
        4096
    );
    // The paper's gain for a factor of 4 is 1.1386.
    assert!((key::<f32>(&gguf, "llama.rope.scaling.attn_factor") * 1.1386 - 1.0).abs() < 1e-4);
}

#[test]
fn llama3_scaling_becomes_a_tensor_of_divisors() {
    let gguf = converted(|c| {
        c.json["config"]["rope_parameters"] = json!({
            "rope_type": "llama3", "rope_theta": 10000, "factor": 8, "low_freq_factor": 1,
            "high_freq_factor": 4, "original_max_position_embeddings": 1024,
        });
    });
    // These are transformers' unscaled frequencies divided by its scaled ones.
    let expected = [1.0, 1.0, 3.2399, 8.0];
    let found = column(&gguf, "rope_freqs.weight");
    assert!(
        found
            .iter()
            .zip(expected)
            .all(|(a, b)| (a - b).abs() < 1e-3),
        "{found:?}"
    );
}

#[test]
fn a_byte_level_vocabulary_is_typed_and_padded_to_the_embedding() {
    let gguf = converted(|_| {});
    let tokens = [
        "a", "b", "ab", "<s>", "</s>", "<|end|>", "<think>", "[PAD7]",
    ];
    assert_eq!(
        key::<&StringArray>(&gguf, "tokenizer.ggml.tokens"),
        &StringArray::from_iter(tokens)
    );
    assert_eq!(
        key::<Vec<i32>>(&gguf, "tokenizer.ggml.token_type"),
        [1, 1, 1, 3, 3, 3, 4, 5]
    );
    assert_eq!(
        key::<&StringArray>(&gguf, "tokenizer.ggml.merges"),
        &StringArray::from_iter(["a b"])
    );
    assert_eq!(key::<&str>(&gguf, "tokenizer.ggml.pre"), "gpt-2");
    assert!(!key::<bool>(&gguf, "tokenizer.ggml.add_bos_token"));
}

#[test]
fn llama_3s_pipeline_is_recognised_by_its_structure() {
    let gguf = converted(|c| {
        let pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
            .to_owned()
            + r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
        let tokenizer = &mut c.json["tokenizer"];
        tokenizer["model"]["ignore_merges"] = json!(true);
        tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
            {"type": "ByteLevel", "use_regex": false},
        ]});
        tokenizer["post_processor"] = json!({"type": "Sequence", "processors": [
            {"type": "ByteLevel"},
            {"type": "TemplateProcessing",
             "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}]},
        ]});
    });
    assert_eq!(key::<&str>(&gguf, "tokenizer.ggml.pre"), "llama-bpe");
    assert!(key::<bool>(&gguf, "tokenizer.ggml.add_bos_token"));
    assert!(!key::<bool>(&gguf, "tokenizer.ggml.add_eos_token"));
}

#[test]
fn sentencepiece_scores_follow_the_order_of_the_merges() {
    let gguf = converted(|c| {
        c.json["tokenizer"] = json!({
            "model": {
                "type": "BPE", "byte_fallback": true, "unk_token": "<unk>",
                "vocab": {"<unk>": 0, "<0x0A>": 1, "▁": 2, "a": 3, "▁a": 4, "aa": 5, "▁aa": 6},
                "merges": ["a a", "▁ aa", "▁ a", "▁a a"],
            },
            "added_tokens": [{"id": 0, "content": "<unk>", "special": true}],
            "pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first"},
        });
    });
    assert_eq!(key::<&str>(&gguf, "tokenizer.ggml.model"), "llama");
    assert_eq!(
        key::<Vec<i32>>(&gguf, "tokenizer.ggml.token_type")[..3],
        [2, 6, 1]
    );
    let scores: Vec<f32> = key(&gguf, "tokenizer.ggml.scores");
    assert!(scores[5] > scores[6] && scores[6] > scores[4]);
    assert!(key::<bool>(&gguf, "tokenizer.ggml.add_space_prefix"));
}

#[test]
fn the_makers_sampling_defaults_are_kept() {
    let settings = json!({"temperature": 0.5, "top_k": 20, "repetition_penalty": 1, "top_p": null});
    let gguf = converted(|c| c.json["generation_config"] = settings.clone());
    let float = |name| key::<f32>(&gguf, &format!("general.sampling.{name}"));
    assert_eq!(["temp", "penalty_repeat"].map(float), [0.5, 1.0]);
    assert_eq!(key::<u32>(&gguf, "general.sampling.top_k"), 20);
    assert!(gguf.metadata.value("general.sampling.top_p").is_none());
}

#[test]
fn every_end_token_is_kept_with_the_tokenizers_own_first() {
    let gguf = converted(|c| c.json["generation_config"] = json!({"eos_token_id": [5, 4, -1, 99]}));
    let id = |role| key::<u32>(&gguf, &format!("tokenizer.ggml.{role}_token_id"));
    assert_eq!(["bos", "eos", "eot"].map(id), [3, 4, 5]);
    assert!(gguf.metadata.value("tokenizer.ggml.eom_token_id").is_none());
}

#[test]
fn the_tokens_that_the_maker_suppresses_are_kept() {
    let gguf = converted(|c| c.json["generation_config"] = json!({"suppress_tokens": [6, 99, 2]}));
    assert_eq!(
        key::<Vec<u32>>(&gguf, "tokenizer.ggml.suppress_tokens"),
        [6, 2]
    );
}

#[test]
fn a_template_file_wins_over_the_setting_which_may_be_a_list() {
    let list = |c: &mut Checkpoint| {
        c.json["tokenizer_config"]["chat_template"] = json!([
            {"name": "tool_use", "template": "tools"},
            {"name": "default", "template": "plain"},
        ]);
    };
    let gguf = converted(list);
    assert_eq!(key::<&str>(&gguf, "tokenizer.chat_template"), "plain");
    assert_eq!(
        key::<&str>(&gguf, "tokenizer.chat_template.tool_use"),
        "tools"
    );
    let file = |f: &Path| fs::write(f.join("chat_template.jinja"), "\u{feff}file").unwrap();
    let gguf = attempt("F32", list, file).unwrap();
    assert_eq!(key::<&str>(&gguf, "tokenizer.chat_template"), "file");
}

#[test]
fn a_setting_that_cannot_be_converted_is_named() {
    let cases = [
        ("config", "architectures", json!(["T5Model"]), "`T5Model`"),
        (
            "config",
            "quantization_config",
            json!({"quant_method": "awq"}),
            "quantised by `awq`",
        ),
        (
            "config",
            "rope_scaling",
            json!({"type": "longrope"}),
            "`longrope`",
        ),
        ("config", "hidden_act", json!("gelu"), "`gelu`"),
        (
            "config",
            "num_attention_heads",
            json!(0),
            "invalid `num_attention_heads`",
        ),
        (
            "config",
            "vocab_size",
            json!(1 << 23),
            "invalid `vocab_size`",
        ),
        ("config", "hidden_size", json!(null), "lacks `hidden_size`"),
        (
            "config",
            "intermediate_size",
            json!(48),
            "has the shape [40, 32]",
        ),
        (
            "config",
            "num_hidden_layers",
            json!(2),
            "layers.1.input_layernorm.weight` is missing",
        ),
        (
            "tokenizer",
            "model",
            json!({"type": "WordLevel", "vocab": {"a": 0}}),
            "`WordLevel`",
        ),
        (
            "tokenizer",
            "normalizer",
            json!({"type": "Lowercase"}),
            "`Lowercase`",
        ),
    ];
    for (file, key, value, cause) in cases {
        assert_error_contains(
            attempt("Q8_0", |c| c.json[file][key] = value, |_| {}),
            cause,
        );
    }
}

#[test]
fn weights_that_cannot_be_converted_are_named() {
    let refused = |modify: &dyn Fn(&mut Checkpoint)| attempt("F16", modify, |_| {});
    let with = |weight: f32| {
        refused(&|c| c.tensors.get_mut("model.embed_tokens.weight").unwrap().1[77] = weight)
    };
    assert_error_contains(with(f32::NAN), "`model.embed_tokens.weight` has NaN");
    assert_error_contains(with(f32::INFINITY), "infinite");
    assert_error_contains(with(1e5), "too large for F16");
    assert_error_contains(refused(&|c| c.dtype = Dtype::I32), "already quantised");
    assert_error_contains(
        refused(&|c| c.add("vision.weight", &[2])),
        "`vision.weight` has no place",
    );
}

#[test]
fn a_damaged_file_is_named() {
    let whole = &Checkpoint::tiny().files()["model.safetensors"];
    let cases: [(&str, &[u8], &str); 5] = [
        (
            "model.safetensors",
            &whole[..whole.len() - 1],
            "model.safetensors is truncated",
        ),
        (
            "model.safetensors",
            &[0xff; 64],
            "damaged safetensors header",
        ),
        (
            "model.safetensors",
            b"version https://git-lfs.github.com/spec/v1",
            "Git LFS",
        ),
        (
            "tokenizer.json",
            b"{\"model\"",
            "tokenizer.json is malformed",
        ),
        ("config.json", b"", "config.json is malformed"),
    ];
    for (name, bytes, cause) in cases {
        let damage = |folder: &Path| fs::write(folder.join(name), bytes).unwrap();
        assert_error_contains(attempt("Q8_0", |_| {}, damage), cause);
    }
}

/// Converts a copy of one of `tests/data/checkpoints`, after `damage`.
fn attempt_family(name: &str, damage: impl FnOnce(&Path)) -> Result<Gguf> {
    let original = Path::new("../../tests/data/checkpoints").join(name);
    let replace = |folder: &Path| {
        fs::remove_dir_all(folder).unwrap();
        for name in inputs(&original).unwrap() {
            fs::create_dir_all(files::folder_of(&folder.join(&name))).unwrap();
            fs::copy(original.join(&name), folder.join(name)).unwrap();
        }
        damage(folder);
    };
    attempt("F32", |_| {}, replace)
}

fn edit(file: &str, key: &str, value: serde_json::Value) -> impl FnOnce(&Path) {
    move |folder| {
        let mut settings: serde_json::Value = text_file::read_json(&folder.join(file)).unwrap();
        settings[key] = value;
        fs::write(folder.join(file), settings.to_string()).unwrap();
    }
}

#[test]
fn a_variant_that_would_run_wrongly_is_refused() {
    let cases = [
        ("qwen2", "use_sliding_window", json!(true)),
        ("qwen2moe", "norm_topk_prob", json!(true)),
        ("qwen3moe", "mlp_only_layers", json!([0])),
        ("gemma2", "query_pre_attn_scalar", json!(144)),
        ("gemma3", "layer_types", json!(vec!["full_attention"; 6])),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(true)),
        ("bert", "position_embedding_type", json!("relative_key")),
        ("llama", "num_hidden_layers", json!(1 << 24)),
    ];
    for (name, key, value) in cases {
        assert_error_contains(attempt_family(name, edit("config.json", key, value)), key);
    }
    let experts = edit("config.json", "num_experts", json!(4));
    assert_error_contains(attempt_family("qwen3moe", experts), "implies [4, 32]");
}

#[test]
fn a_window_that_is_null_is_no_window() {
    let window = |value| {
        let gguf = attempt_family("mistral", edit("config.json", "sliding_window", value));
        let metadata = gguf.unwrap().metadata;
        metadata
            .get::<u32>("llama.attention.sliding_window")
            .unwrap()
    };
    assert_eq!([json!(7), json!(null)].map(window), [Some(7), None]);
}

#[test]
fn gemma_3s_older_rope_settings_give_the_same_keys() {
    let old = attempt_family("gemma3", |folder| {
        let settings = [
            ("rope_parameters", json!(null)),
            ("rope_theta", json!(500)),
            ("rope_local_base_freq", json!(50)),
            ("rope_scaling", json!({"rope_type": "linear", "factor": 4})),
        ];
        for (key, value) in settings {
            edit("config.json", key, value)(folder);
        }
    });
    let new = attempt_family("gemma3", |_| {});
    assert_eq!(old.unwrap().metadata, new.unwrap().metadata);
}

#[test]
fn pooling_is_kept_or_refused_by_name() {
    let with = |file: &str, text: &str| {
        attempt_family("bert", |folder| fs::write(folder.join(file), text).unwrap())
    };
    let gguf = with("1_Pooling/config.json", r#"{"pooling_mode": "cls"}"#).unwrap();
    assert_eq!(key::<u32>(&gguf, "bert.pooling_type"), 2);
    let max = r#"{"pooling_mode_max_tokens": true}"#;
    assert_error_contains(with("1_Pooling/config.json", max), "`max_tokens`");
    assert_error_contains(with("modules.json", r#"[{"type": "a.Dense"}]"#), "`Dense`");
}

#[test]
fn a_damaged_sentencepiece_model_is_named() {
    let whole = fs::read("../../tests/data/checkpoints/mistral/tokenizer.model").unwrap();
    for bytes in [&whole[..5], &[0xff; 32], b"\x0a\xff\xff\xff\xff\x7f", b""] {
        let damage = |folder: &Path| fs::write(folder.join("tokenizer.model"), bytes).unwrap();
        assert_error_contains(
            attempt_family("mistral", damage),
            "not a SentencePiece model",
        );
    }
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    for name in [
        "../model.safetensors",
        "/model.safetensors",
        r"..\model",
        "C:model",
    ] {
        let modify = |c: &mut Checkpoint| {
            c.shards = 2;
            c.json["model.safetensors.index"]["weight_map"]["stray"] = json!(name);
        };
        assert_error_contains(
            attempt("Q8_0", modify, |_| {}),
            "not a file of its own folder",
        );
    }
}
