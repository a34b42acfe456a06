//! Running the binary, and judging what it wrote.

use std::ffi::OsStr;
use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// A right implementation with an f16 cache stays ten times under this.
pub const KL_FLOOR: f64 = 5e-5;

pub fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/data")
        .join(path)
}

/// The devices to test. Without an adapter the GPU's tests fail, unless they are switched off.
pub fn devices() -> &'static [&'static str] {
    match std::env::var("KILN_SKIP_GPU_TESTS").as_deref() {
        Ok("1") => &["cpu"],
        _ if !cfg!(feature = "gpu") => &["cpu"],
        _ => &["cpu", "gpu"],
    }
}

/// The same for a model of a large set. A software GPU takes up to half a minute to compile each
/// one's kernels, so the GPU gets only the `sample`, unless `KILN_TEST_EVERY_MODEL=1`.
pub fn devices_for(name: &str, sample: &str) -> &'static [&'static str] {
    let wants_all = std::env::var("KILN_TEST_EVERY_MODEL").as_deref() == Ok("1");
    match wants_all || sample.split(' ').any(|sampled| sampled == name) {
        true => devices(),
        false => &["cpu"],
    }
}

pub struct Kiln(pub Command);

/// A command with a store of its own, which is kept between runs of the tests.
pub fn kiln(subcommand: &str, model: impl AsRef<OsStr>) -> Kiln {
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("home");
    let mut command = Command::new(env!("CARGO_BIN_EXE_kiln"));
    command.env("KILN_HOME", &home);
    command.env("HF_HUB_CACHE", home.join("no-hub-cache"));
    command.env_remove("LLAMA_CACHE");
    command.env("OLLAMA_MODELS", home.join("no-ollama"));
    command.env("OLLAMA_REGISTRY", "no://registry");
    command.arg(subcommand).arg(model);
    Kiln(command)
}

impl Kiln {
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.0.arg(argument);
        self
    }

    /// Arguments with spaces between them.
    pub fn flags(self, flags: &str) -> Self {
        flags.split_whitespace().fold(self, Self::arg)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Gives it `text` on stdin.
    pub fn input(mut self, text: impl AsRef<[u8]>) -> Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(text.as_ref()).unwrap();
        file.rewind().unwrap();
        self.0.stdin(file);
        self
    }

    pub fn output(mut self) -> Output {
        self.0.output().unwrap()
    }

    /// Stdout and stderr of a command that has to succeed.
    pub fn succeeds(self) -> (String, String) {
        let (command, output) = (format!("{:?}", self.0), self.output());
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{command}: {stderr}");
        (String::from_utf8(output.stdout).unwrap(), stderr)
    }

    pub fn stdout(self) -> String {
        self.succeeds().0
    }

    /// Checks that it exits with `status`, and says one line that has `expected` in it.
    #[track_caller]
    pub fn fails(self, status: i32, expected: &str) {
        let output = self.output();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{stderr}");
        assert!(
            stderr.lines().count() == 1 && stderr.contains(expected),
            "{stderr}"
        );
        assert!(output.stdout.is_empty());
    }

    /// Adds `--tokens` and `-o`, and returns what the command wrote.
    pub fn array(self, tokens: &[u32]) -> Array {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out.npy");
        let ids: Vec<_> = tokens.iter().map(u32::to_string).collect();
        self.arg("--tokens")
            .arg(ids.join(","))
            .arg("-o")
            .arg(&path)
            .succeeds();
        Array::read(&path)
    }
}

#[derive(Debug, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub numbers: Vec<f32>,
}

impl Array {
    /// Reads a NumPy file of f32.
    pub fn read(path: &Path) -> Self {
        let bytes = fs::read(path).unwrap();
        let (header, body) = bytes[10..].split_at(u16::from_le_bytes([bytes[8], bytes[9]]).into());
        let header = std::str::from_utf8(header).unwrap();
        assert!(header.contains("'<f4'"), "{header}");
        let dims = header.split(['(', ')']).nth(1).unwrap().split(',');
        let shape: Vec<usize> = dims.filter_map(|dim| dim.trim().parse().ok()).collect();
        let numbers: Vec<_> = body
            .as_chunks()
            .0
            .iter()
            .map(|&b| f32::from_le_bytes(b))
            .collect();
        assert_eq!(numbers.len(), shape.iter().product::<usize>());
        Self { shape, numbers }
    }

    /// The mean KL divergence of each row of logits in `actual` from this one's, in nats.
    pub fn mean_kl(&self, actual: &Self) -> f64 {
        assert_eq!(self.shape, actual.shape);
        let log_softmax = |row: &[f32]| -> Vec<f64> {
            let most = row.iter().copied().fold(f32::MIN, f32::max);
            let total: f64 = row.iter().map(|x| f64::from(x - most).exp()).sum();
            row.iter()
                .map(|x| f64::from(x - most) - total.ln())
                .collect()
        };
        let rows = self
            .numbers
            .chunks(self.shape[1])
            .zip(actual.numbers.chunks(self.shape[1]));
        let terms = rows.flat_map(|(p, q)| log_softmax(p).into_iter().zip(log_softmax(q)));
        terms.map(|(p, q)| p.exp() * (p - q)).sum::<f64>() / self.shape[0] as f64
    }
}

/// A tiny model with the result that it should give, from a `manifest.json`.
pub struct Reference {
    pub name: String,
    pub model: PathBuf,
    pub tokens: Vec<u32>,
    pub expected: Array,
    /// Rounding the activations is allowed up to three times llama.cpp's error.
    pub kl_limit: f64,
}

impl Reference {
    pub fn all(folder: &str) -> Vec<Self> {
        let folder = data(folder);
        let manifest = fs::read(folder.join("manifest.json")).unwrap();
        let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
        let reference = |entry: &serde_json::Value| Self {
            name: entry["name"].as_str().unwrap().into(),
            model: folder.join(entry["gguf"].as_str().unwrap()),
            tokens: serde_json::from_value(entry["tokens"].clone()).unwrap(),
            expected: Array::read(&folder.join(entry["expected"].as_str().unwrap())),
            kl_limit: KL_FLOOR.max(3.0 * entry["mean_kl"].as_f64().unwrap_or(0.0)),
        };
        manifest["models"]
            .as_array()
            .unwrap()
            .iter()
            .map(reference)
            .collect()
    }

    pub fn named(folder: &str, name: &str) -> Self {
        Self::all(folder)
            .into_iter()
            .find(|r| r.name == name)
            .unwrap()
    }

    pub fn check_logits(&self, flags: &str) {
        let actual = kiln("logits", &self.model)
            .flags("-c 256")
            .flags(flags)
            .array(&self.tokens);
        let kl = self.expected.mean_kl(&actual);
        assert!(kl <= self.kl_limit, "{} {flags}: KL {kl:.1e}", self.name);
    }
}
