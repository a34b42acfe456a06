//! The checkpoints with towers, against what llama.cpp's converter makes of them.

use std::cell::RefCell;
use std::fs;

use kiln_base::progress::Silent;
use kiln_formats::gguf::Gguf;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::*;

/// A copy of one of the checkpoints that `scripts/make_media_checkpoints.py` writes.
struct Case {
    folder: TempDir,
    notices: RefCell<String>,
}

impl Case {
    fn new(name: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let source = Path::new("../../tests/data/checkpoints").join(name);
        for file in source.read_dir().unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        let notices = RefCell::default();
        Self { folder, notices }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn json(&self, name: &str) -> Value {
        text_file::read_json(&self.path(name)).unwrap_or_default()
    }

    fn edit(self, name: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let mut json = self.json(name);
        edit(&mut json);
        fs::write(self.path(name), json.to_string()).unwrap();
        self
    }

    fn convert(&self, recipe: &str) -> Result<(Gguf, Option<Gguf>)> {
        let (converter, output) = (Converter::new(self.folder.path())?, self.path("out.gguf"));
        let metadata = converter.metadata("tiny")?;
        let projector = converter.write(metadata, Recipe::from_name(recipe)?, &output, self)?;
        assert_eq!(projectors::of_file(&output), projector.as_slice());
        let projector = projector.map(|path| Gguf::open_any(&path)).transpose()?;
        Ok((Gguf::open(&output)?, projector))
    }

    fn projector(&self) -> Gguf {
        let projector = self.convert("Q8_0").unwrap().1;
        projector.unwrap_or_else(|| panic!("{}", self.notices.borrow()))
    }
}

impl Progress for Case {
    fn start(&self, _: &str, _: u64) {}

    fn advance(&self, _: u64) {}

    fn finish(&self) {}

    fn notice(&self, text: &str) {
        self.notices.borrow_mut().push_str(text);
    }
}

fn is_close(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (Value::Array(found), Value::Array(expected)) => {
            found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| is_close(a, b))
        }
        _ => match found.as_f64().zip(expected.as_f64()) {
            Some((a, b)) => (a - b).abs() <= 1e-6 * b.abs(),
            None => found == expected,
        },
    }
}

/// Lists where `gguf` departs from `expected`. It may have more keys, but no other tensors.
fn differences(gguf: &Gguf, expected: &Value) -> Vec<String> {
    let mut differences = Vec::new();
    for (key, expected) in expected["keys"].as_object().unwrap() {
        let found = gguf.metadata.value(key).map(|it| it.to_json());
        if !found.as_ref().is_some_and(|it| is_close(it, expected)) {
            differences.push(format!("{key} is {found:?}, not {expected}"));
        }
    }
    let mut tensors = expected["tensors"].as_object().unwrap().clone();
    for tensor in gguf.tensors() {
        let (expected, data) = (tensors.remove(&tensor.name), gguf.data(tensor));
        let expected = expected.unwrap_or_default();
        let content = match expected[2].is_array() {
            true => json!(bytemuck::pod_collect_to_vec::<u8, f32>(data)),
            false => json!(format!("{:.16x}", Sha256::digest(data))),
        };
        let rank = expected[1].as_array().map_or(0, Vec::len);
        let found = json!([
            tensor.format.name.to_uppercase(),
            tensor.dims[..rank],
            content
        ]);
        if !is_close(&found, &expected) {
            differences.push(format!("{} is {found}, not {expected}", tensor.name));
        }
    }
    differences.extend(tensors.keys().map(|name| format!("{name} is missing")));
    differences
}

#[test]
fn the_model_and_its_projector_have_the_keys_and_tensors_of_llama_cpps() {
    let mut all = Vec::new();
    for name in "idefics3 gemma3-vision qwen3vl qwen35 qwen35moe gemma4 gemma4moe".split(' ') {
        let case = Case::new(name);
        let expected = case.json("llama_cpp.json");
        let mut found = differences(&case.convert("F32").unwrap().0, &expected["model"]);
        found.extend(differences(&case.projector(), &expected["projector"]));
        all.extend(found.iter().map(|it| format!("{name}: {it}")));
    }
    assert!(all.is_empty(), "{all:#?}");
}

#[test]
#[ignore = "needs HuggingFaceTB/SmolVLM-256M-Instruct, in the folder that KILN_SMOLVLM names"]
fn the_published_smolvlm_converts_as_in_llama_cpp() {
    let source = PathBuf::from(std::env::var_os("KILN_SMOLVLM").unwrap());
    let folder = tempfile::tempdir().unwrap();
    let (recipe, path) = (
        Recipe::from_name("F16").unwrap(),
        folder.path().join("m.gguf"),
    );
    let projector = crate::export(source.as_ref(), recipe, &path, &Silent).unwrap();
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
