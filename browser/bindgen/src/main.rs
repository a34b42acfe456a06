//! `kiln-bindgen MODULE FOLDER` writes `kiln.js`, `kiln_bg.wasm` and `relaxed.js` into the folder.
//!
//! The last lists the bodies of the functions that use relaxed SIMD. A browser without that refuses the
//! whole module, so there the package fills them with zeros, which mean "no locals" and `unreachable`.

use std::error::Error;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use wasm_bindgen_cli_support::Bindgen;
use wasmparser::{Parser, ValidPayload, Validator, WasmFeatures};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, module, folder] = &Vec::from_iter(std::env::args_os().map(PathBuf::from))[..] else {
        return Err("usage: kiln-bindgen MODULE FOLDER".into());
    };
    let mut output = Bindgen::new()
        .input_bytes("kiln", fs::read(module)?)
        .web(true)?
        .omit_default_module_path(true)
        .remove_name_section(true)
        .generate_output()?;
    // llguidance exports a C API, which would keep much code alive that nothing calls.
    let exports = &mut output.wasm_mut().exports;
    let unused = exports.iter().filter(|it| it.name.starts_with("llg_"));
    for id in Vec::from_iter(unused.map(walrus::Export::id)) {
        exports.delete(id);
    }
    walrus::passes::gc::run(output.wasm_mut());
    output.emit(folder)?;
    let bodies = relaxed_bodies(&fs::read(folder.join("kiln_bg.wasm"))?)?;
    // The last byte of a body is its `end`, which has to stay.
    let ranges = Vec::from_iter(bodies.iter().map(|body| [body.start, body.end - 1]));
    fs::write(
        folder.join("relaxed.js"),
        format!("export default {ranges:?};\n"),
    )?;
    Ok(())
}

fn relaxed_bodies(module: &[u8]) -> wasmparser::Result<Vec<Range<usize>>> {
    let features = WasmFeatures::default() - WasmFeatures::RELAXED_SIMD;
    let (mut validator, mut bodies) = (Validator::new_with_features(features), Vec::new());
    for payload in Parser::new(0).parse_all(module) {
        if let ValidPayload::Func(function, body) = validator.payload(&payload?)? {
            match function.into_validator(Default::default()).validate(&body) {
                Err(error) if error.message().contains("relaxed SIMD") => bodies.push(body.range()),
                outcome => outcome?,
            }
        }
    }
    Ok(bodies)
}
