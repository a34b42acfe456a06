use std::fs;
use std::path::PathBuf;

use kiln_base::progress::Silent;
use kiln_formats::quant::{Encoder, F16, F32};

use super::*;

fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/data")
        .join(path)
}

fn info(name: &str, dims: &[usize]) -> TensorInfo {
    let (name, dims) = (name.into(), dims.into());
    TensorInfo {
        name,
        dims,
        format: &F32,
    }
}

fn save(path: &Path, metadata: &Metadata, tensors: &[(TensorInfo, &[f32])]) {
    let infos: Vec<_> = tensors.iter().map(|(info, _)| info.clone()).collect();
    let fill =
        |index: usize, sink: &mut gguf::TensorSink| sink(bytemuck::cast_slice(tensors[index].1));
    gguf::write(path, metadata, &infos, fill).unwrap();
}

fn quantize(input: &Path, output: &Path, recipe: &str, imatrix: Option<&Path>) -> Result<Gguf> {
    let options = QuantizeOptions {
        recipe: Recipe::from_name(recipe)?,
        adjustments: Adjustments::default(),
        imatrix: imatrix.map(Imatrix::read).transpose()?,
        allow_requantize: false,
    };
    Quantizer::new(&Gguf::open(input)?, &options, &Silent)?.write(output, 3, &Silent)?;
    Gguf::open(output)
}

#[track_caller]
fn assert_error_contains<T>(outcome: Result<T>, cause: &str) {
    let error = outcome.err().expect("an error").to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn q4_k_m_raises_the_tensors_that_llama_cpp_raises_in_llama_3_2_1b() {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    metadata.set("llama.block_count", 16u32);
    let mut tensors = vec![info("token_embd.weight", &[2048, 128])];
    let mut expected = vec!["q6_k"];
    for layer in 0..16 {
        let is_raised = [0, 1, 4, 7, 10, 13, 14, 15].contains(&layer);
        let raised = if is_raised { "q6_k" } else { "q4_k" };
        let kinds = [
            ("attn_v", raised),
            ("attn_q", "q4_k"),
            ("ffn_down", raised),
            ("ffn_gate_inp", "f32"),
        ];
        for (kind, format) in kinds {
            tensors.push(info(&format!("blk.{layer}.{kind}.weight"), &[2048, 64]));
            expected.push(format);
        }
    }
    let notices = Recipe::from_name("q4_k")
        .unwrap()
        .apply(&mut metadata, &mut tensors);
    assert_eq!(
        Vec::from_iter(tensors.iter().map(|t| t.format.name)),
        expected
    );
    assert_eq!(metadata.require::<u32>("general.file_type").unwrap(), 15);
    assert!(notices.is_empty());
}

#[test]
fn rows_that_are_not_whole_blocks_fall_back_with_a_notice() {
    let mut tensors = [512, 576, 576, 100].map(|cols| info("blk.0.ffn_up.weight", &[cols, 8]));
    let notices =
        (Recipe::from_name("Q5_K_S").unwrap()).apply(&mut Metadata::default(), &mut tensors);
    assert_eq!(
        tensors.map(|t| t.format.name),
        ["q5_k", "q5_1", "q5_1", "f16"]
    );
    assert!(notices[0].starts_with("1 tensor is F16 instead of Q5_K"));
    assert!(notices[1].starts_with("2 tensors are Q5_1 instead of Q5_K"));
}

#[test]
fn each_expert_is_encoded_with_its_own_importance_across_pieces() {
    let folder = tempfile::tempdir().unwrap();
    let [input, output, imatrix] = ["in", "out", "imatrix"].map(|name| folder.path().join(name));
    let (name, [cols, rows, experts]) = ("blk.0.ffn_up_exps.weight", [96, 1901, 3]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut draw = |len| Vec::from_iter((0..len).map(|_| random.f32().powi(4)));
    let (weights, sums) = (draw(cols * rows * experts), draw(cols * experts));
    let none = Metadata::default();
    save(
        &input,
        &none,
        &[(info(name, &[cols, rows, experts]), &weights)],
    );
    save(
        &imatrix,
        &none,
        &[(info(&format!("{name}.in_sum2"), &[cols, experts]), &sums)],
    );

    let importance: Vec<_> = sums.chunks(cols).flat_map(|own| own.repeat(rows)).collect();
    let mut expected = vec![0; weights.len() / 32 * 18];
    Encoder::Q4_0.encode_weighted(&weights, Some(&importance), &mut expected);
    let written = quantize(&input, &output, "Q4_0", Some(&imatrix)).unwrap();
    assert!(written.data(&written.tensors()[0]) == expected);
}

#[test]
fn a_split_model_is_joined_and_none_of_its_parts_can_be_the_output() {
    let folder = tempfile::tempdir().unwrap();
    let parts = [1, 2].map(|n| folder.path().join(format!("m-0000{n}-of-00002.gguf")));
    for (index, path) in (0u16..).zip(&parts) {
        let mut metadata = Metadata::default();
        metadata.set("split.no", index);
        metadata.set("split.count", 2u16);
        save(
            path,
            &metadata,
            &[(info(&format!("{index}.weight"), &[32, 2]), &[1.5; 64])],
        );
    }
    let joined = quantize(&parts[0], &folder.path().join("out"), "F16", None).unwrap();
    assert_eq!(joined.tensors()[1].format, &F16);
    assert_eq!(joined.data(&joined.tensors()[1]), [0x00, 0x3e].repeat(64));
    assert!(joined.metadata.value("split.count").is_none());
    assert_error_contains(
        quantize(&parts[0], &parts[1], "F16", None),
        "would replace the input",
    );
}

#[test]
fn bad_weights_are_named_and_leave_the_old_output_alone() {
    let folder = tempfile::tempdir().unwrap();
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    fs::write(&output, "old").unwrap();
    for (name, bad, cause) in [
        ("up.weight", f32::NAN, "`up.weight` has NaN or infinite"),
        ("up.bias", f32::INFINITY, "`up.bias` has NaN or infinite"),
        ("up.weight", 1e9, "too large for Q4_0"),
    ] {
        let mut weights = [0.5; 64];
        weights[40] = bad;
        save(
            &input,
            &Metadata::default(),
            &[(info(name, &[32, 2]), &weights)],
        );
        assert_error_contains(quantize(&input, &output, "Q4_0", None), cause);
    }
    assert_eq!(fs::read(&output).unwrap(), b"old");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn both_of_llama_cpps_imatrix_files_give_the_same_importance() {
    let [new, old] = ["gguf", "dat"]
        .map(|kind| Imatrix::read(&data(&format!("calibration/mixtral.{kind}"))).unwrap());
    let [new, old] = [&new, &old].map(|it| it.columns("blk.1.ffn_down_exps.weight").unwrap());
    assert_eq!((new.len(), old.len()), (4 * 32, 4 * 32));
    for (new, old) in new.chunks(32).zip(old.chunks(32)) {
        let is_same = |c: usize| (new[c] / new[0] / (old[c] / old[0]) - 1.0).abs() < 1e-5;
        assert!((0..32).all(is_same));
    }
}

#[test]
fn a_damaged_or_foreign_imatrix_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let [path, output] = ["imatrix", "out"].map(|name| folder.path().join(name));
    let with = |model: &str, bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        quantize(&data(model), &output, "Q4_0", Some(&path))
    };
    let (model, mut whole) = (
        "zoo/mixtral.gguf",
        fs::read(data("calibration/mixtral.dat")).unwrap(),
    );
    for len in (0..50).chain([5000]) {
        assert_error_contains(with(model, &whole[..len]), "not a whole importance matrix");
    }
    assert_error_contains(with(model, &[0x7f; 64]), "not a whole importance matrix");
    assert_error_contains(with("formats/f16.gguf", &whole), "64 columns, not 256");
    whole[100..108].fill(0xff);
    assert_error_contains(with(model, &whole), "NaN, infinite or negative");
    assert!(!output.exists());
}
