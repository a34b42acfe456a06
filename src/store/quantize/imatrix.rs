//! Importance matrices, which record how strongly a calibration text activated each input column of
//! each of a model's matrices.
//!
//! The files are llama.cpp's. Its GGUF has two tensors for each of the model's: `NAME.in_sum2`, the
//! sums of the squared inputs, and `NAME.counts`. Only the ratios within a matrix matter to the
//! encoders, so the counts are written and never read.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use kiln_base::{Error, Result, files, quoted};
use kiln_formats::gguf::{self, Gguf, Metadata, StringArray, TensorInfo};
use kiln_formats::quant::{Encoding, F32};

const SUMS: &str = ".in_sum2";
const DATASETS: &str = "imatrix.datasets";
const CHUNK_COUNT: &str = "imatrix.chunk_count";

/// The statistics of the activations that one tensor has been multiplied by.
pub struct ActivationStats {
    /// The sum of the squared activations, for each column of each matrix in the tensor.
    pub sums: Vec<f64>,
    /// The number of activation rows, for each matrix in the tensor.
    pub counts: Vec<f64>,
}

/// The statistics that were collected over a calibration text.
pub struct ImatrixData {
    pub tallies: BTreeMap<String, ActivationStats>,
    pub chunks: usize,
    pub chunk_len: usize,
}

impl ImatrixData {
    pub fn write(&self, path: &Path, text: &Path) -> Result<()> {
        let mut metadata = Metadata::default();
        metadata.set("general.type", "imatrix");
        metadata.set(DATASETS, StringArray::from_iter([file_name(text)]));
        metadata.set(CHUNK_COUNT, self.chunks as u32);
        metadata.set("imatrix.chunk_size", self.chunk_len as u32);
        let (mut tensors, mut contents) = (Vec::new(), Vec::new());
        for (name, ActivationStats { sums, counts }) in &self.tallies {
            for (suffix, numbers) in [(SUMS, sums), (".counts", counts)] {
                tensors.push(TensorInfo {
                    name: format!("{name}{suffix}"),
                    dims: vec![numbers.len() / counts.len(), counts.len()],
                    format: &F32,
                });
                contents.push(numbers);
            }
        }
        gguf::write(path, &metadata, &tensors, |index, sink| {
            contents[index]
                .iter()
                .try_for_each(|&number| sink(&(number as f32).to_le_bytes()))
        })
    }
}

/// An importance matrix that has been read from a file.
#[derive(Default)]
pub struct Imatrix {
    path: PathBuf,
    sums: BTreeMap<String, Vec<f32>>,
    dataset: Option<String>,
    chunks: Option<u32>,
}

impl Imatrix {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = files::map(path)?;
        let read = match bytes.starts_with(b"GGUF") {
            true => Self::from_gguf(&Gguf::open_any(path)?),
            false => Self::from_dat(&bytes),
        };
        let fault = |fault| {
            let path = path.display();
            Error::Input(format!("{path} {fault}; make one with `kiln imatrix`"))
        };
        let read = read.filter(|read| !read.sums.is_empty());
        let read = read.ok_or_else(|| fault("is not a whole importance matrix"))?;
        if !read
            .sums
            .values()
            .flatten()
            .all(|sum| (0.0..=f32::MAX).contains(sum))
        {
            return Err(fault("has NaN, infinite or negative importances"));
        }
        let path = path.to_owned();
        Ok(Self { path, ..read })
    }

    fn from_gguf(file: &Gguf) -> Option<Self> {
        let datasets: Option<&StringArray> = file.metadata.get(DATASETS).ok()?;
        let mut read = Self {
            dataset: datasets.and_then(|all| all.get(0)).map(lossy),
            chunks: file.metadata.get(CHUNK_COUNT).ok()?,
            ..Self::default()
        };
        for tensor in file.tensors() {
            if let Some(name) = tensor.name.strip_suffix(SUMS) {
                let sums = (tensor.format == &F32).then(|| floats(file.data(tensor)))?;
                read.sums.insert(name.into(), sums);
            }
        }
        Some(read)
    }

    /// Parses llama.cpp's older `.dat` format: a count of entries, each a name, a count of calls
    /// and the numbers; then, optionally, the count of chunks and the text's name. Counts and
    /// lengths are 32 bits.
    fn from_dat(mut bytes: &[u8]) -> Option<Self> {
        fn count(bytes: &mut &[u8]) -> Option<u32> {
            Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?))
        }
        fn array<'a>(bytes: &mut &'a [u8], size: usize) -> Option<&'a [u8]> {
            let len = (count(bytes)? as usize).checked_mul(size)?;
            bytes.split_off(..len).filter(|_| len > 0)
        }
        let (bytes, mut read) = (&mut bytes, Self::default());
        for _ in 0..count(bytes).filter(|&entries| entries as usize <= gguf::MAX_ENTRIES)? {
            let (name, _calls) = (lossy(array(bytes, 1)?), count(bytes)?);
            read.sums.insert(name, floats(array(bytes, 4)?));
        }
        (read.chunks, read.dataset) = (count(bytes), array(bytes, 1).map(lossy));
        Some(read)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn columns(&self, tensor: &str) -> Option<&[f32]> {
        self.sums.get(tensor).map(Vec::as_slice)
    }

    /// Fails if the importance matrix belongs to a model other than that of `tensors`. Returns a
    /// notice if it covers only some of them.
    pub(super) fn check(&self, tensors: &[TensorInfo]) -> Result<Option<String>> {
        let path = self.path.display();
        let foreign = |why: String| {
            Error::Input(format!(
                "{path} is for another model: {why}; make one with `kiln imatrix`"
            ))
        };
        let (mut found, mut missing) = (0, 0);
        for TensorInfo { name, dims, format } in tensors {
            let needed = dims[0] * dims.iter().skip(2).product::<usize>();
            match self.columns(name).map(<[f32]>::len) {
                Some(len) if len == needed => found += 1,
                Some(len) => {
                    return Err(foreign(format!(
                        "it gives {} {len} columns, not {needed}",
                        quoted(name)
                    )));
                }
                None if name.starts_with("blk.")
                    && matches!(format.encoding, Encoding::Coded(_)) =>
                {
                    missing += 1
                }
                None => {}
            }
        }
        if found == 0 {
            return Err(foreign("it names none of the tensors".into()));
        }
        Ok((missing > 0).then(|| {
            format!("{path} lacks {missing} of the matrices, which are quantised without it")
        }))
    }

    /// Records in a model how it was calibrated.
    pub(super) fn describe(&self, metadata: &mut Metadata) {
        metadata.set("quantize.imatrix.file", &*file_name(&self.path));
        metadata.set("quantize.imatrix.entries_count", self.sums.len() as u32);
        if let Some(dataset) = &self.dataset {
            metadata.set("quantize.imatrix.dataset", &*file_name(dataset.as_ref()));
        }
        if let Some(chunks @ 1..) = self.chunks {
            metadata.set("quantize.imatrix.chunks_count", chunks);
        }
    }
}

/// Returns the file's name without its folders, which should stay private when the model is shared.
fn file_name(path: &Path) -> String {
    lossy(path.file_name().unwrap_or_default().as_encoded_bytes())
}

fn lossy(text: &[u8]) -> String {
    String::from_utf8_lossy(text).into_owned()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| f32::from_le_bytes(bytes))
        .collect()
}
