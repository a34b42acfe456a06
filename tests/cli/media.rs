//! Pictures and sounds through the command, against what transformers makes of them.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::support::{Array, KL_FLOOR, Kiln, data, devices_for, kiln};

/// Between them, both kinds of span, the gather of activations, and rows that replace tokens.
const GPU_SAMPLE: &str = "gemma3/one qwen25vl/one";

#[derive(Deserialize)]
struct Case {
    name: String,
    prompt: String,
    media: Vec<String>,
    positions: usize,
    expected: String,
}

fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn model(name: &str) -> PathBuf {
    data(&format!("media/{name}.gguf"))
}

fn logits(command: Kiln, prompt: &str) -> Array {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.npy");
    command
        .arg("-p")
        .arg(prompt)
        .arg("-o")
        .arg(&path)
        .succeeds();
    Array::read(&path)
}

/// The logits after one file, on the CPU.
fn after(model: &Path, file: &Path, flags: &str) -> Array {
    let command = kiln("logits", model).arg("--media").arg(file);
    logits(
        command.flags("--device cpu").flags(flags),
        "See <__media__> here",
    )
}

fn last_rows(all: &Array, rows: usize) -> Array {
    Array {
        shape: vec![rows, all.shape[1]],
        numbers: all.numbers[all.numbers.len() - rows * all.shape[1]..].into(),
    }
}

#[test]
fn every_projector_gives_the_logits_of_transformers() {
    let mut count = 0;
    for entry in json(&data("media/manifest.json"))["models"]
        .as_array()
        .unwrap()
    {
        let family = entry["name"].as_str().unwrap();
        for case in Vec::<Case>::deserialize(&entry["cases"]).unwrap() {
            let (name, expected) = (
                format!("{family}/{}", case.name),
                data("media").join(&case.expected),
            );
            let expected = Array::read(&expected);
            for device in devices_for(&name, GPU_SAMPLE) {
                // Small steps cut through the media's rows.
                let batch = if *device == "cpu" { 7 } else { 512 };
                let command = kiln("logits", model(family))
                    .flags(&format!("--device {device} --batch {batch}"));
                let add =
                    |command: Kiln, file| command.arg("--media").arg(data("media").join(file));
                let all = logits(case.media.iter().fold(command, add), &case.prompt);
                assert_eq!(all.shape[0], case.positions, "{name}");
                let kl = expected.mean_kl(&last_rows(&all, expected.shape[0]));
                assert!(kl <= KL_FLOOR, "{name} on {device}: KL {kl:.1e}");
            }
            count += 1;
        }
    }
    assert_eq!(count, 23);
}

#[test]
fn a_converted_checkpoint_gives_the_logits_of_transformers_for_a_picture() {
    let checkpoints = fs::read_dir(data("checkpoints"))
        .unwrap()
        .map(|it| it.unwrap().path());
    let checkpoints = Vec::from_iter(checkpoints.filter(|it| it.join("picture.json").exists()));
    assert_eq!(checkpoints.len(), 8);
    for checkpoint in checkpoints {
        let (folder, case) = (
            tempfile::tempdir().unwrap(),
            json(&checkpoint.join("picture.json")),
        );
        let converted = folder.path().join("model.gguf");
        let report = kiln("convert", &checkpoint)
            .flags("--type F32 -o")
            .arg(&converted)
            .stdout();
        assert!(report.contains("mmproj-model.gguf: projector"), "{report}");
        let command = kiln("logits", &converted)
            .flags("--device cpu --media")
            .arg(checkpoint.join("picture.png"));
        let all = logits(command, case["prompt"].as_str().unwrap());
        assert_eq!(
            all.shape[0],
            case["ids"].as_array().unwrap().len(),
            "{checkpoint:?}"
        );
        let expected = Array {
            shape: vec![1, all.shape[1]],
            numbers: Vec::deserialize(&case["last_logits"]).unwrap(),
        };
        let kl = expected.mean_kl(&last_rows(&all, 1));
        assert!(kl <= KL_FLOOR, "{checkpoint:?}: KL {kl:.1e}");
    }
}

#[test]
fn a_limit_on_tokens_bounds_every_picture_or_is_refused() {
    let picture = data("media/large-a.png");
    for name in ["idefics3", "qwen25vl", "gemma4", "mistral3", "lfm2vl"] {
        let [free, bound] =
            ["", "--image-max-tokens 20"].map(|it| after(&model(name), &picture, it).shape[0]);
        // The text and the markers are the rest.
        assert!(bound < 36 && free > 60, "{name}: {bound} and {free}");
    }
    let gemma = |flags| after(&model("gemma4"), &data("media/small.png"), flags).shape[0];
    assert_eq!(gemma("--image-max-tokens 400"), gemma(""));
    assert!(gemma("--image-min-tokens 400") > gemma(""));
    let command = kiln("run", model("gemma3")).arg("--image").arg(&picture);
    command.flags("hi --image-max-tokens 15").fails(
        1,
        "at least 16 tokens in this model; raise --image-max-tokens",
    );
}

#[test]
fn a_plan_keeps_its_projector_and_a_packed_one_outlives_it() {
    let (folder, picture) = (tempfile::tempdir().unwrap(), data("media/a.png"));
    let expected = after(&model("qwen3vl"), &picture, "");
    let place = |name: &str| folder.path().join(name);
    fs::copy(model("qwen3vl"), place("model.gguf")).unwrap();
    fs::copy(model("qwen3vl.mmproj"), place("eyes.gguf")).unwrap();
    for (plan, flags) in [("plain.kiln", ""), ("packed.kiln", "--pack")] {
        let command = kiln("compile", place("model.gguf"))
            .arg("--mmproj")
            .arg(place("eyes.gguf"));
        assert!(
            command
                .flags(flags)
                .arg("-o")
                .arg(place(plan))
                .stdout()
                .contains("eyes.gguf")
        );
        assert_eq!(after(&place(plan), &picture, ""), expected);
        let graph = |flags| kiln("ir", place(plan)).flags(flags).stdout();
        assert!(graph("--tower image").contains("unfold") && !graph("").contains("unfold"));
    }
    fs::remove_file(place("eyes.gguf")).unwrap();
    assert_eq!(after(&place("packed.kiln"), &picture, ""), expected);
    kiln("run", place("plain.kiln"))
        .flags("hi -n 1 --device cpu")
        .succeeds();
    let output = kiln("run", place("plain.kiln"))
        .flags("hi --image")
        .arg(&picture)
        .output();
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("eyes.gguf")
    );
}

#[test]
fn a_stored_plan_with_a_projector_still_opens() {
    let picture = data("media/a.png");
    let expected = after(&model("idefics3"), &picture, "");
    assert_eq!(
        after(&data("plans/projector-2.kiln"), &picture, ""),
        expected
    );
}

#[test]
fn a_picture_changes_the_answer_and_its_rotation_in_the_file_does_not() {
    let answer = |file: &Path| {
        let command = kiln("run", model("qwen25vl")).arg("--image").arg(file);
        command
            .flags("Describe -n 8 --temp 0 --n-probs 0 --ignore-eos --device cpu")
            .stdout()
    };
    let (folder, rotated) = (
        tempfile::tempdir().unwrap(),
        data("media-files/pictures/sideways.jpg"),
    );
    // These are the pixels that Pillow shows for it.
    let pixels = fs::read(rotated.with_extension("jpg.rgb")).unwrap();
    let upright = folder.path().join("upright.bmp");
    fs::write(&upright, bitmap(37, &pixels[pixels.len() - 37 * 21 * 3..])).unwrap();
    assert_eq!(answer(&rotated), answer(&upright));
    assert_ne!(answer(&rotated), answer(&data("media/a.png")));
}

#[test]
fn the_question_may_be_piped_in_and_may_say_where_the_picture_goes() {
    let ask = || {
        let command = kiln("run", model("gemma3")).flags("-sys Look -n 4 --temp 0 --n-probs 1");
        command
            .flags("--device cpu --image")
            .arg(data("media/a.png"))
    };
    let given = ask().arg("What?").stdout();
    assert_eq!(ask().input("What?\n").stdout(), given);
    assert_eq!(ask().arg("<__media__>What?").stdout(), given);
    assert_ne!(ask().arg("What?<__media__>").stdout(), given);
    assert_ne!(ask().input("").stdout(), given);
}

/// A BMP file of 24 bits, with the oldest and shortest header.
fn bitmap(width: u16, rgb: &[u8]) -> Vec<u8> {
    let lines = rgb.chunks(3 * usize::from(width)).rev();
    let fields = [
        0x4d42,
        0,
        0,
        0,
        0,
        26,
        0,
        12,
        0,
        width,
        lines.len() as u16,
        1,
        24,
    ];
    let mut bytes = fields.map(u16::to_le_bytes).concat();
    for line in lines {
        bytes.extend(line.chunks(3).flat_map(|pixel| pixel.iter().rev()));
        bytes.extend(vec![0; line.len().next_multiple_of(4) - line.len()]);
    }
    bytes
}

#[test]
fn each_mistake_with_media_is_one_line() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| {
        fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name)
    };
    let (picture, sound) = (data("media/a.png"), data("media/short.wav"));
    let cut = write("cut.png", &fs::read(&picture).unwrap()[..5000]);
    let heic = write("phone.jpg", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic");
    let run = |model: PathBuf, flag: &str, file: &Path| {
        kiln("run", model)
            .flags("hi --device cpu")
            .arg(flag)
            .arg(file)
    };
    let seeing = |flag: &str, file: &Path| run(model("idefics3"), flag, file);

    seeing("--image", &cut).fails(1, "cut.png: ");
    seeing("--image", &heic).fails(1, "HEIC");
    seeing("--image", &folder.path().join("none.png")).fails(1, "none.png");
    seeing("--image", &sound).fails(1, "give it with --audio");
    seeing("--audio", &sound).fails(1, "no projector for sound");
    seeing("--image", &picture)
        .flags("--no-mmproj")
        .fails(1, "no projector for pictures");
    seeing("--image", &picture)
        .flags("-c 64")
        .fails(1, "131 tokens, and the context holds 64 (pictures take 112); shorten it, lower --image-max-tokens");
    run(data("zoo/llama.gguf"), "--image", &picture).fails(1, "give its mmproj file with --mmproj");
    run(model("idefics3"), "--mmproj", &model("gemma3")).fails(1, "is not a projector");
    run(model("gemma3"), "--mmproj", &model("qwen3vl.mmproj")).fails(1, "does not fit this model");
    run(model("gemma3"), "--mmproj", &model("idefics3.mmproj")).fails(1, "does not fit this model");
    let two = kiln("logits", model("idefics3"))
        .flags("-p <__media__><__media__> -o")
        .arg(folder.path().join("o.npy"));
    two.arg("--media").arg(&picture).fails(1, "once for each");
}
