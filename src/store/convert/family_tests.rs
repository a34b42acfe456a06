//! The text models, against what llama.cpp's converter makes of them.

use std::fs;

use serde_json::{Value, json};

use super::case::{CHECKPOINTS, Case, differences};
use crate::folders;

#[test]
fn the_model_and_its_projector_have_the_keys_and_tensors_of_llama_cpps() {
    let (mut all, mut compared) = (Vec::new(), 0);
    for file in folders::descendants(CHECKPOINTS.as_ref(), 2) {
        let Some(name) = file.strip_suffix("/llama_cpp.json") else {
            continue;
        };
        let case = Case::new(name);
        let expected = case.json("llama_cpp.json");
        let mut found = differences(&case.model(), &expected["model"]);
        if let Some(expected) = expected.get("projector") {
            found.extend(differences(&case.projector(), expected));
        }
        all.extend(found.iter().map(|it| format!("{name}: {it}")));
        compared += 1;
    }
    assert!(all.is_empty(), "{all:#?}");
    assert_eq!(compared, 26);
}

#[test]
fn settings_and_tensors_convert_under_their_other_names() {
    Case::new("lfm2")
        .set("layer_types", Value::Null)
        .set("intermediate_size", Value::Null)
        .set("block_ff_dim", json!(60))
        .assert_is_llama_cpps();
    (Case::new("smollm3").set("no_rope_layers", Value::Null)).assert_is_llama_cpps();
    let doubled = |name: String| {
        name.replace("_blocks", "_blocks_blocks")
            .replace("_scales", "_blocks_scales")
    };
    (Case::new("gpt-oss").rename_tensors(doubled)).assert_is_llama_cpps();
    let unsaved = |name: String| {
        name.replace("moe.input_linear.weight", "moe.experts.gate_up_proj")
            .replace("moe.output_linear.weight", "moe.experts.down_proj")
            .replace("router.layer", "router")
    };
    Case::new("granitehybrid-moe")
        .set("layer_types", json!(["linear_attention", "full_attention"]))
        .rename_tensors(unsaved)
        .edit_tensors(|all| assert!(all.keys().any(|name| name.ends_with("gate_up_proj"))))
        .assert_is_llama_cpps();
}

#[test]
fn lfm2_needs_an_output_matrix_if_its_older_setting_unties_it() {
    let older = |is_tied| {
        Case::new("lfm2").edit("config.json", |it| {
            it.as_object_mut().unwrap().remove("tie_word_embeddings");
            it["tie_embedding"] = is_tied;
        })
    };
    older(Value::Null).assert_is_llama_cpps();
    older(json!(false)).assert_is_refused("`lm_head.weight` is missing");
}

#[test]
fn a_variant_that_gguf_cannot_express_is_refused_by_name() {
    for (name, key, value) in [
        ("gpt-oss", "swiglu_limit", json!(10)),
        ("gpt-oss", "layer_types", json!(vec!["full_attention"; 2])),
        ("granitehybrid", "time_step_limit", json!([0.0, 0.1])),
        ("granitehybrid", "mamba_n_groups", json!(3)),
        ("lfm2", "layer_types", json!(["conv", "sliding_attention"])),
        ("ministral3", "rope_parameters", Value::Null),
        ("qwen4", "output_gate_type", json!("relu")),
        ("qwen4exp", "ple_layer_ids", json!([1, 2])),
        ("qwen4exp", "ngram_size", json!(1)),
        ("qwen4exp", "eos_token_id", json!([])),
        ("smollm3", "use_sliding_window", json!(true)),
        ("smollm3", "no_rope_layers", json!([1])),
        ("xlm-roberta", "pad_token_id", json!(63)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
    ] {
        Case::new(name).set(key, value).assert_is_refused(key);
    }
    // A setting may happen to have the name of one that the tables derive.
    (Case::new("granitehybrid").set("mamba_group_size", json!(64)))
        .assert_is_refused("impossible shape");
    let mistral4 = |it: &mut Value| it["text_config"]["model_type"] = json!("mistral4");
    (Case::new("mistral3").edit("config.json", mistral4)).assert_is_refused("`mistral4`");
}

#[test]
fn the_tensors_and_not_the_settings_decide_whether_there_is_a_draft_head() {
    let whole = || Case::new("qwen35-mtp");
    (whole().set("mtp_num_hidden_layers", Value::Null)).assert_is_llama_cpps();
    for (lost, cause) in [
        ("mtp.", "the checkpoint lacks it"),
        ("mtp.layers.0.mlp.up", "up_proj.weight` is missing"),
    ] {
        let case = whole().edit_tensors(|all| all.retain(|name, _| !name.starts_with(lost)));
        let model = case.model();
        assert_eq!(model.metadata.get("qwen35.block_count").unwrap(), Some(2));
        assert!(model.tensors().iter().all(|it| !it.name.contains("blk.2.")));
        let notice = case.notices.take();
        assert!(
            notice.contains("no draft head") && notice.contains(cause),
            "{notice}"
        );
    }
}

#[test]
fn a_table_of_ngrams_has_to_be_whole() {
    let whole = || Case::new("qwen4exp").set("architectures", json!(["Qwen4MoeForCausalLM"]));
    whole().assert_is_llama_cpps();
    for (lost, cause) in [
        ("shard_2.", "shard_2.weight` is missing"),
        ("shard_10.", "do not fit"),
        ("layer_multipliers", "layer_multipliers` is missing"),
    ] {
        let case = whole().edit_tensors(|all| all.retain(|name, _| !name.contains(lost)));
        case.assert_is_refused(cause);
    }
}

#[test]
fn qwen4s_draft_head_is_left_out_with_a_notice() {
    let case = Case::new("qwen4exp").edit_tensors(|all| {
        let any = all.values().next().unwrap().clone();
        all.insert("mtp.fc_hidden.weight".into(), any);
    });
    case.assert_is_llama_cpps();
    assert!(case.notices.take().contains("no draft head: Kiln"));
}

#[test]
fn dense_modules_that_are_not_two_linear_maps_after_pooling_are_refused() {
    let whole = || Case::new("embeddinggemma");
    for (key, value) in [
        ("activation_function", json!("torch.nn.Tanh")),
        ("bias", json!(true)),
        ("in_features", json!(32)),
    ] {
        (whole().edit("3_Dense/config.json", |it| it[key] = value)).assert_is_refused(key);
    }
    let normalise_first = |it: &mut Value| it.as_array_mut().unwrap().swap(3, 4);
    (whole().edit("modules.json", normalise_first)).assert_is_refused("`Dense`");

    let case = whole();
    assert!(super::is_convertible(&case.path("")));
    fs::remove_file(case.path("2_Dense/model.safetensors")).unwrap();
    assert!(!super::is_convertible(&case.path("")));
    case.assert_is_refused("add it from the model's repository");
}

#[test]
fn a_unigram_tokenizer_with_other_rules_is_refused() {
    let charsmap = json!({"type": "Precompiled", "precompiled_charsmap": "?"});
    for (pointer, value, cause) in [
        ("/normalizer", json!({"type": "Lowercase"}), "`Lowercase`"),
        ("/normalizer", charsmap, "`precompiled_charsmap`"),
        ("/pre_tokenizer", Value::Null, "SentencePiece's rules"),
        ("/model/unk_id", json!(999), "unknown token"),
        ("/model/byte_fallback", json!(true), "byte fallback"),
    ] {
        let edit = |it: &mut Value| *it.pointer_mut(pointer).unwrap() = value;
        (Case::new("xlm-roberta").edit("tokenizer.json", edit)).assert_is_refused(cause);
    }
}
