use std::fs;

use crate::support::{data, kiln};

#[test]
fn a_dump_reads_back_in_any_text_encoding() {
    let folder = tempfile::tempdir().unwrap();
    let (model, path) = (data("zoo/llama.gguf"), folder.path().join("llama.ir"));
    let lowered = kiln("ir", &model).flags("--after lower").stdout();
    let windows = format!("\u{feff}{}", lowered.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [lowered.into_bytes(), windows.into_bytes(), utf16] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(kiln("ir", &path).stdout(), kiln("ir", &model).stdout());
    }
    fs::write(&path, "%a = input(tokens)\n%b = map(add(%a, %c))").unwrap();
    kiln("ir", &path).fails(1, "line 2: %c is not defined");
}

#[test]
fn a_dense_layer_is_five_kernels() {
    let report = kiln("inspect", data("zoo/llama.gguf"))
        .arg("--json")
        .stdout();
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    // Three layers, the embedding, two selections of the output rows, and the logits.
    assert_eq!(report["needs"]["kernels"], 3 * 5 + 4);
}
