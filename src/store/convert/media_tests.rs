//! The checkpoints with towers, against what llama.cpp's converter makes of them.

use std::fs;

use kiln_base::progress::Silent;
use kiln_formats::gguf::Gguf;
use serde_json::{Value, json};

use super::case::{Case, differences};
use super::*;

#[test]
#[ignore = "needs HuggingFaceTB/SmolVLM-256M-Instruct, in the folder that KILN_SMOLVLM names"]
fn the_published_smolvlm_converts_as_in_llama_cpp() {
    let source = PathBuf::from(std::env::var_os("KILN_SMOLVLM").unwrap());
    let folder = tempfile::tempdir().unwrap();
    let (recipe, path) = (
        Recipe::from_name("F16").unwrap(),
        folder.path().join("m.gguf"),
    );
    let projector = crate::export(source.as_ref(), recipe, true, &path, &Silent).unwrap();
    let expected: Value =
        text_file::read_json("../../tests/data/smolvlm-256m.json".as_ref()).unwrap();
    let (model, projector) = (
        Gguf::open(&path).unwrap(),
        Gguf::open_any(&projector.unwrap()).unwrap(),
    );
    assert_eq!(differences(&model, &expected["model"]), [""; 0]);
    assert_eq!(differences(&projector, &expected["projector"]), [""; 0]);

    let key = |name| model.metadata.value(name).unwrap().to_json();
    assert!(
        key("tokenizer.chat_template")
            .to_string()
            .contains("<image>")
    );
    let end_of_utterance = json!(49_279);
    let mut ends = ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id"].into_iter();
    assert!(ends.any(|name| key(name) == end_of_utterance));
}

#[test]
fn gemma_4_converts_from_the_older_names_of_its_settings() {
    let case = Case::new("gemma4moe").edit("config.json", |config| {
        let text = &mut config["text_config"];
        text["per_layer_config"] = Value::Null;
        (text["global_head_dim"], text["num_global_key_value_heads"]) = (json!(32), json!(1));
    });
    let model = case.convert("F32").unwrap().0;
    assert_eq!(
        differences(&model, &case.json("llama_cpp.json")["model"]),
        [""; 0]
    );
    assert_eq!(
        model.metadata.get("tokenizer.ggml.model").unwrap(),
        Some("gemma4")
    );
}

#[test]
fn the_processors_limits_are_written_from_either_file() {
    let limits = |case: &Case| {
        let metadata = case.projector().metadata;
        ["min", "max"].map(|it| {
            metadata
                .require::<u32>(&format!("clip.vision.image_{it}_pixels"))
                .unwrap()
        })
    };
    let case = Case::new("qwen35");
    assert_eq!(limits(&case), [256, 1024]);
    fs::remove_file(case.path("processor_config.json")).unwrap();
    let older = json!({"size": {"shortest_edge": 64, "longest_edge": 99}, "max_pixels": 4096});
    let case = case.edit("preprocessor_config.json", |it| *it = older);
    assert_eq!(limits(&case), [64, 4096]);
}

#[test]
fn the_processors_chat_template_wins_over_the_tokenizers() {
    let case = Case::new("idefics3")
        .edit("tokenizer_config.json", |it| {
            it["chat_template"] = json!("text")
        })
        .edit("chat_template.json", |it| {
            it["chat_template"] = json!("pictures")
        });
    let metadata = case.convert("F16").unwrap().0.metadata;
    assert_eq!(
        metadata.get("tokenizer.chat_template").unwrap(),
        Some("pictures")
    );
}

#[test]
fn towers_that_do_not_convert_leave_a_text_model_and_a_notice() {
    let vision = |name, key: &str, value: Value| {
        Case::new(name).edit("config.json", |it| it["vision_config"][key] = value)
    };
    let no_deviation = |it: &mut Value| it["image_processor"]["image_std"] = json!(0);
    for (case, cause) in [
        (
            Case::new("gemma3-multimodal"),
            "lacks preprocessor_config.json",
        ),
        (Case::new("gemma4-unified"), "no projector"),
        (
            vision("idefics3", "hidden_act", json!("relu")),
            "`hidden_act`",
        ),
        (
            vision("idefics3", "num_hidden_layers", json!(3)),
            "is missing",
        ),
        (
            vision("qwen35", "spatial_merge_size", json!(1 << 24)),
            "impossible shape",
        ),
        (
            vision("gemma4", "pooling_kernel_size", json!(2)),
            "`pooling_kernel_size`",
        ),
        (
            Case::new("qwen3vl").edit("processor_config.json", no_deviation),
            "`image_std`",
        ),
    ] {
        assert!(case.convert("F16").unwrap().1.is_none(), "{cause}");
        let notice = case.notices.take();
        assert!(
            notice.contains("only text") && notice.contains(cause),
            "{notice}"
        );
    }
}

#[test]
fn a_tower_without_settings_is_left_out_with_a_notice() {
    let case = Case::new("mistral3").set("vision_config", Value::Null);
    assert!(case.convert("F16").unwrap().1.is_none());
    assert!(case.notices.take().contains("lacks its `vision_config`"));
    // A text model of the same family has no such tensors.
    let case = Case::new("ministral3");
    case.model();
    assert_eq!(case.notices.take(), "");
}

#[test]
fn siglips_head_is_left_out_and_its_newer_names_are_read() {
    let case =
        Case::new("gemma3-multimodal").edit("preprocessor_config.json", |it| *it = json!({}));
    assert!(case.projector().tensor("v.blk.0.attn_q.weight").is_some());
}

#[test]
fn layer_settings_that_contradict_each_other_are_refused() {
    for (name, key, value) in [
        ("qwen35", "layer_types", json!(["full_attention"])),
        ("qwen35", "linear_num_value_heads", json!(5)),
        ("gemma4", "layer_types", json!(["a", "b", "c", "d"])),
    ] {
        let case = Case::new(name).edit("config.json", |it| it["text_config"][key] = value);
        let message = case.convert("F16").err().unwrap().to_string();
        assert!(message.contains(key), "{message}");
    }
}
