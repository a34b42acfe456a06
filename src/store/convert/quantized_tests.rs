//! Checkpoints in FP8 and MXFP4. The fixtures' own layouts are in `family_tests`.

use safetensors::Dtype;
use serde_json::{Value, json};

use super::case::{Case, Tensor, Tensors};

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

/// A checkpoint with one matrix of 32 rows and 48 columns in FP8. Each code is 1.5.
fn with_fp8_matrix(settings: Value, ending: &str, scales: Tensor) -> Case {
    let replace = |all: &mut Tensors| {
        for (name, shape) in [("gate", [48, 32]), ("up", [48, 32]), ("down", [32, 48])] {
            let name = format!("model.layers.0.mlp.{name}_proj.weight");
            all.insert(name, (Dtype::BF16, shape.into(), vec![0; 2 * 32 * 48]));
        }
        let module = "model.layers.0.mlp.down_proj";
        let codes = (Dtype::F8_E4M3, vec![32, 48], vec![0x3c; 32 * 48]);
        all.insert(format!("{module}.weight"), codes);
        all.insert(format!("{module}.weight{ending}"), scales);
        all.insert(format!("{module}.input_scale"), floats(&[], &[9.0]));
    };
    Case::new("granite")
        .set("intermediate_size", json!(48))
        .set("quantization_config", settings)
        .edit_tensors(replace)
}

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    (
        Dtype::F32,
        shape.into(),
        bytemuck::cast_slice(values).into(),
    )
}

#[test]
fn each_method_of_fp8_gives_a_weight_its_own_scale() {
    let method = |name| json!({"quant_method": name});
    let modelopt = |algorithm| json!({"quant_method": "modelopt", "quant_algo": algorithm});
    let groups = json!({
        "quant_method": "compressed-tensors",
        "config_groups": {"0": {"weights": {"type": "float", "num_bits": 8, "group_size": 32}}},
    });
    // The second block of each row is the shorter.
    let exponents = (Dtype::U8, vec![32, 2], [126, 129].repeat(32));
    let by_block = [vec![0.75; 32], vec![6.0; 16]].concat().repeat(32);
    let rows = |shape: &[usize]| floats(shape, &[0.5, 4.0].repeat(16));
    let by_row = [[0.75; 48], [6.0; 48]].concat().repeat(16);
    let by_tensor = vec![3.0; 32 * 48];
    for (settings, ending, scales, expected) in [
        (method("mxfp8"), "_scale_inv", exponents.clone(), &by_block),
        (groups, "_scale", exponents.clone(), &by_block),
        (method("fbgemm_fp8"), "_scale", rows(&[32, 1]), &by_row),
        (modelopt("FP8"), "_scale", floats(&[], &[2.0]), &by_tensor),
        (
            modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
            "_scale",
            rows(&[32]),
            &by_row,
        ),
    ] {
        let model = with_fp8_matrix(settings.clone(), ending, scales).model();
        let bytes = model.data(model.tensor("blk.0.ffn_down.weight").unwrap());
        let weights = bytemuck::pod_collect_to_vec::<u8, f32>(bytes);
        assert_eq!(&weights, expected, "{settings}");
    }
    for (settings, cause) in [
        (Value::Null, "does not tile"),
        (modelopt("NVFP4"), "not to plain FP8"),
    ] {
        with_fp8_matrix(settings, "_scale", exponents.clone()).assert_is_refused(cause);
    }
    let nan = floats(&[], &[f32::NAN]);
    with_fp8_matrix(method("fp8"), "_scale", nan).assert_is_refused("NaN");
}

#[test]
fn modelopts_blocks_have_128_rows_even_if_a_smaller_size_would_fit() {
    let replace = |all: &mut Tensors| {
        let name = "model.embed_tokens.weight";
        let codes = (Dtype::F8_E4M3, vec![306, 32], vec![0x3c; 306 * 32]);
        all.insert(name.into(), codes);
        let scales = floats(&[3, 1, 1, 1], &[1.0, 2.0, 4.0]);
        all.insert(format!("{name}_scale"), scales);
    };
    let settings = json!({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"});
    let case = Case::new("granite").set("quantization_config", settings);
    let case = case.set("vocab_size", json!(306)).edit_tensors(replace);
    let model = case.model();
    let bytes = model.data(model.tensor("token_embd.weight").unwrap());
    let expected = [(1.5, 128), (3.0, 128), (6.0, 50)].map(|(value, rows)| vec![value; rows * 32]);
    assert_eq!(
        bytemuck::pod_collect_to_vec::<u8, f32>(bytes),
        expected.concat()
    );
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
