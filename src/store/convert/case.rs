//! The checkpoints in `tests/data/checkpoints`, for tests to modify, convert and compare.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;

use kiln_formats::gguf::Gguf;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::*;
use crate::folders;

pub const CHECKPOINTS: &str = "../../tests/data/checkpoints";

/// The type, the shape and the bytes of a tensor.
pub type Tensor = (Dtype, Vec<usize>, Vec<u8>);
pub type Tensors = BTreeMap<String, Tensor>;

/// A copy of one of the checkpoints.
pub struct Case {
    folder: TempDir,
    pub notices: RefCell<String>,
}

impl Case {
    pub fn new(name: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let source = Path::new(CHECKPOINTS).join(name);
        let names = [1, 2].map(|depth| folders::descendants(&source, depth));
        for name in names.concat().iter().filter(|it| source.join(it).is_file()) {
            let copy = folder.path().join(name);
            fs::create_dir_all(files::folder_of(&copy)).unwrap();
            fs::copy(source.join(name), copy).unwrap();
        }
        let notices = RefCell::default();
        Self { folder, notices }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn json(&self, name: &str) -> Value {
        text_file::read_json(&self.path(name)).unwrap_or_default()
    }

    pub fn edit(self, name: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let mut json = self.json(name);
        edit(&mut json);
        fs::write(self.path(name), json.to_string()).unwrap();
        self
    }

    pub fn set(self, key: &str, value: Value) -> Self {
        self.edit("config.json", |config| config[key] = value)
    }

    pub fn edit_tensors(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        let path = self.path("model.safetensors");
        let bytes = fs::read(&path).unwrap();
        let views = SafeTensors::deserialize(&bytes).unwrap().tensors();
        let own = |it: TensorView| (it.dtype(), it.shape().to_vec(), it.data().to_vec());
        let mut tensors = Tensors::from_iter(views.into_iter().map(|(name, it)| (name, own(it))));
        edit(&mut tensors);
        let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
        self
    }

    pub fn rename_tensors(self, rename: impl Fn(String) -> String) -> Self {
        self.edit_tensors(|all| {
            let old = std::mem::take(all).into_iter();
            all.extend(old.map(|(name, tensor)| (rename(name), tensor)));
        })
    }

    pub fn model(&self) -> Gguf {
        self.convert("F32").unwrap().0
    }

    #[track_caller]
    pub fn assert_is_llama_cpps(&self) {
        let expected = &self.json("llama_cpp.json")["model"];
        assert_eq!(differences(&self.model(), expected), [""; 0]);
    }

    #[track_caller]
    pub fn assert_is_refused(&self, cause: &str) {
        let message = self.convert("F16").err().expect(cause).to_string();
        assert!(message.contains(cause), "{cause}: {message}");
    }

    pub fn convert(&self, recipe: &str) -> Result<(Gguf, Option<Gguf>)> {
        let (converter, output) = (Converter::new(self.folder.path())?, self.path("out.gguf"));
        let metadata = converter.metadata("tiny")?;
        let projector = converter.write(metadata, Recipe::from_name(recipe)?, &output, self)?;
        assert_eq!(Companion::Projector.of_file(&output), projector.as_slice());
        let projector = projector.map(|path| Gguf::open_any(&path)).transpose()?;
        Ok((Gguf::open(&output)?, projector))
    }

    pub fn projector(&self) -> Gguf {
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
pub fn differences(gguf: &Gguf, expected: &Value) -> Vec<String> {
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
