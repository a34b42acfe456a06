//! Checkpoints in FP8 and MXFP4. The fixtures' own layouts are in `family_tests`.

use safetensors::Dtype;
use serde_json::{Value, json};

use super::case::{Case, Tensors};

const QUERY: &str = "model.layers.0.self_attn.q_proj.weight";

#[test]
fn stacked_fp8_experts_equal_those_that_are_stored_one_by_one() {
    let stack = |all: &mut Tensors| {
        for ending in ["", "_scale_inv"] {
            let part = |expert| {
                let name = format!("mtp.layers.0.mlp.experts.{expert}.down_proj.weight{ending}");
                all.remove(&name).unwrap()
            };
            let parts = [0, 1, 2].map(part);
            let (dtype, shape) = (parts[0].0, [&[3], &parts[0].1[..]].concat());
            let name = format!("mtp.layers.0.mlp.experts.down_proj{ending}");
            all.insert(name, (dtype, shape, parts.map(|it| it.2).concat()));
        }
    };
    (Case::new("qwen35moe-mtp").edit_tensors(stack)).assert_is_llama_cpps();
}

#[test]
fn a_transposed_e5m2_matrix_is_scaled_by_bare_exponents() {
    // Each code is 1.5, and each of the checkpoint's rows has the scale 1/2, 1, 2 or 4.
    let replace = |all: &mut Tensors| {
        let name = "transformer.h.0.attn.c_proj.weight";
        let scales = (Dtype::U8, vec![32, 1], [126, 127, 128, 129].repeat(8));
        all.insert(
            name.into(),
            (Dtype::F8_E5M2, vec![32, 32], vec![0x3e; 1024]),
        );
        all.insert(format!("{name}_scale"), scales);
    };
    let model = Case::new("gpt2").edit_tensors(replace).model();
    let bytes = model.data(model.tensor("blk.0.attn_output.weight").unwrap());
    let weights = bytemuck::pod_collect_to_vec::<u8, f32>(bytes);
    assert_eq!(weights, [0.75, 1.5, 3.0, 6.0].repeat(256));
}

#[test]
fn fp8_that_cannot_be_decoded_is_named() {
    let (whole, scale) = (|| Case::new("smollm3"), format!("{QUERY}_scale"));
    (whole().edit_tensors(|all| drop(all.remove(&scale)))).assert_is_refused("has no scale");
    (whole().edit_tensors(|all| all.get_mut(QUERY).unwrap().2[5] = 0x7f)).assert_is_refused("NaN");
    (whole().edit_tensors(|all| all.get_mut(&scale).unwrap().0 = Dtype::I16))
        .assert_is_refused("as I16");
    for (block, cause) in [([8, 8], "does not tile"), ([0, 8], "`weight_block_size`")] {
        let edit = |it: &mut Value| it["quantization_config"]["weight_block_size"] = json!(block);
        (Case::new("qwen35moe-mtp").edit("config.json", edit)).assert_is_refused(cause);
    }
    for (pointer, value) in [
        ("/config_groups/group_0/weights/type", json!("int")),
        ("/config_groups/group_0/weights/num_bits", json!(4)),
        ("/transform_config", json!({"config_groups": {"R1": {}}})),
    ] {
        let edit =
            |it: &mut Value| *it["quantization_config"].pointer_mut(pointer).unwrap() = value;
        (whole().edit("config.json", edit)).assert_is_refused("not to plain FP8");
    }
}

#[test]
fn mxfp4_experts_stay_as_they_are_in_any_type() {
    let case = Case::new("gpt-oss");
    let model = case.convert("Q4_0").unwrap().0;
    let format = |name| model.tensor(name).unwrap().format.name;
    let names = ["blk.1.ffn_up_exps.weight", "blk.1.attn_q.weight"];
    assert_eq!(names.map(format), ["mxfp4", "q4_0"]);
    assert!(case.notices.take().contains("stay in MXFP4"));
}

#[test]
fn mxfp4_that_cannot_be_copied_is_named() {
    let (whole, scales) = (
        || Case::new("gpt-oss"),
        "model.layers.1.mlp.experts.down_proj_scales",
    );
    (whole().edit_tensors(|all| drop(all.remove(scales)))).assert_is_refused("lacks a scale");
    (whole().edit_tensors(|all| all.get_mut(scales).unwrap().2[7] = 0xff)).assert_is_refused("NaN");
    // Gemma 4's experts have the same name, and are not transposed.
    let pack = |all: &mut Tensors| {
        let name = all.keys().find(|it| it.ends_with("experts.down_proj"));
        let name = name.unwrap().clone();
        all.remove(&name);
        for (ending, shape) in [("blocks", vec![3, 32, 1, 16]), ("scales", vec![3, 32, 1])] {
            let bytes = vec![0; shape.iter().product()];
            all.insert(format!("{name}_{ending}"), (Dtype::U8, shape, bytes));
        }
    };
    (Case::new("gemma4moe").edit_tensors(pack)).assert_is_refused("only in gpt-oss");
}

#[cfg(feature = "hub")]
#[test]
fn the_estimate_before_a_download_counts_mxfp4_and_a_draft_head() {
    for name in ["gpt-oss", "qwen35moe-mtp"] {
        let case = Case::new(name);
        let recipe = super::Recipe::from_name("F32").unwrap();
        let estimate = super::Converter::new(&case.path(""))
            .unwrap()
            .estimate(recipe);
        case.model();
        let size = case.path("out.gguf").metadata().unwrap().len();
        let ratio = estimate.unwrap() as f64 / size as f64;
        assert!((0.95..1.05).contains(&ratio), "{name}: {ratio}");
    }
}
