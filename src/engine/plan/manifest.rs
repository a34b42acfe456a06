//! How a plan finds its GGUF, and knows that it is still the same.

use std::path::{Component, Path, PathBuf};

use kiln_base::files::folder_of;
use kiln_base::{Error, Result};
use kiln_formats::gguf::Gguf;
use serde_json::{Value, json};

/// The fingerprint covers this many bytes at the start, the middle and the end of each tensor.
const SAMPLE_BYTES: usize = 256;

pub struct Manifest {
    /// The GGUF's path from the plan's folder, with `/` between the names.
    relative: String,
    absolute: String,
    /// CRC-32 of the headers and the samples.
    fingerprint: u32,
    /// CRC-32 of every tensor.
    checksum: u32,
}

impl Manifest {
    pub fn new(gguf: &Gguf, plan: &Path) -> Result<Self> {
        let real = |path: &Path| {
            let folder = folder_of(path);
            folder.canonicalize().map_err(Error::io("open", folder))
        };
        // The file itself may be a link, whose name says which part of the model it is.
        let absolute = real(gguf.path())?.join(gguf.path().file_name().unwrap_or_default());
        let text = |path: &Path| {
            let fault =
                || Error::Input(format!("{} is not Unicode; rename it", absolute.display()));
            path.to_str().map(str::to_owned).ok_or_else(fault)
        };
        let relative = text(&relative_to(&real(plan)?, &absolute))?;
        Ok(Self {
            relative: relative.replace(std::path::MAIN_SEPARATOR, "/"),
            absolute: text(&absolute)?,
            fingerprint: fingerprint(gguf),
            checksum: checksum(gguf),
        })
    }

    pub fn to_json(&self) -> Value {
        json!({
            "relative": self.relative,
            "absolute": self.absolute,
            "fingerprint": self.fingerprint,
            "checksum": self.checksum,
        })
    }

    pub fn from_json(json: &Value) -> Option<Self> {
        let is_one_line = |path: &&str| !path.contains(char::is_control);
        Some(Self {
            relative: json["relative"].as_str().filter(is_one_line)?.into(),
            absolute: json["absolute"].as_str().filter(is_one_line)?.into(),
            fingerprint: json["fingerprint"].as_u64()?.try_into().ok()?,
            checksum: json["checksum"].as_u64()?.try_into().ok()?,
        })
    }

    /// Looks for the GGUF at its relative path from the plan, then beside the plan, then at its
    /// absolute path.
    pub fn find_with(&self, plan: &Path, open: fn(&Path) -> Result<Gguf>) -> Result<Gguf> {
        let name = self.relative.rsplit('/').next().unwrap_or_default();
        let real = plan.canonicalize().map_err(Error::io("open", plan))?;
        let folder = folder_of(&real);
        let places = [
            folder.join(&self.relative),
            folder.join(name),
            self.absolute.clone().into(),
        ];
        let mut first_fault = None;
        for place in places.iter().filter(|place| place.exists()) {
            match open(place) {
                Ok(gguf) if fingerprint(&gguf) == self.fingerprint => return Ok(gguf),
                Ok(gguf) => first_fault.get_or_insert(changed(&gguf)),
                Err(error) => first_fault.get_or_insert(error),
            };
        }
        Err(first_fault.unwrap_or_else(|| {
            Error::Plan(format!(
                "the weights of {} are no longer at {}; put {name} beside the plan, or run `kiln compile` again",
                plan.display(),
                self.absolute
            ))
        }))
    }

    pub fn verify(&self, gguf: &Gguf) -> Result<()> {
        match checksum(gguf) == self.checksum {
            true => Ok(()),
            false => Err(changed(gguf)),
        }
    }
}

fn changed(gguf: &Gguf) -> Error {
    let path = gguf.path().display();
    Error::Plan(format!(
        "{path} has changed since the plan was made; run `kiln compile` again"
    ))
}

/// Tells one model's files from another's, without reading all of them.
pub fn fingerprint(gguf: &Gguf) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    gguf.headers().for_each(|header| crc.update(header));
    for tensor in gguf.tensors() {
        let (bytes, len) = (gguf.bytes(tensor), tensor.bytes());
        let last = len.saturating_sub(SAMPLE_BYTES);
        for start in [0, last / 2, last] {
            bytes.with_part(start..len.min(start + SAMPLE_BYTES), |part| {
                crc.update(part)
            });
        }
    }
    crc.finalize()
}

pub fn checksum(gguf: &Gguf) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    for data in gguf.tensors().iter().map(|tensor| gguf.data(tensor)) {
        crc.update(data);
        gguf.release(data);
    }
    crc.finalize()
}

/// Makes `file` relative to `folder`, both of which are absolute. A file on another drive stays
/// absolute.
fn relative_to(folder: &Path, file: &Path) -> PathBuf {
    let common = folder.components().zip(file.components());
    match common.take_while(|(a, b)| a == b).count() {
        0 => file.into(),
        shared => {
            let up = folder
                .components()
                .skip(shared)
                .map(|_| Component::ParentDir);
            up.chain(file.components().skip(shared)).collect()
        }
    }
}
