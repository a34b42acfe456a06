//! Writes GGUF version 3, one tensor at a time.

use std::path::Path;

use kiln_base::{Error, Result, files};

use super::value::{ARRAY_ID, STRING_ID};
use super::{DEFAULT_ALIGNMENT, MAGIC, Metadata, MetadataValue};
use crate::quant::Format;

#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub name: String,
    /// The dimensions, innermost first.
    pub dims: Vec<usize>,
    pub format: &'static Format,
}

impl TensorInfo {
    pub fn bytes(&self) -> usize {
        self.format.bytes(self.dims.iter().product())
    }
}

/// Takes a tensor's bytes, in as many pieces as suit the caller.
pub type TensorSink<'a> = dyn FnMut(&[u8]) -> Result<()> + 'a;

/// Checks that `path` is writable, and is new or a GGUF. Call it before any long work. None of a
/// checkpoint's files is a GGUF, so none can be overwritten, by whatever path it is named.
pub fn check_output(path: &Path) -> Result<()> {
    let is_replaceable = |bytes: &[u8]| bytes.is_empty() || bytes.starts_with(MAGIC);
    if path.exists() && !files::map(path).is_ok_and(|bytes| is_replaceable(&bytes)) {
        let path = path.display();
        let fault =
            format!("{path} exists, and is not a GGUF to replace; give the output another name");
        return Err(Error::Input(fault));
    }
    tempfile::tempfile_in(files::folder_of(path)).map_err(Error::io("write", path))?;
    Ok(())
}

/// Writes the file whole or not at all. `fill` is called with the index of each tensor in turn.
pub fn write(
    path: &Path,
    metadata: &Metadata,
    tensors: &[TensorInfo],
    mut fill: impl FnMut(usize, &mut TensorSink) -> Result<()>,
) -> Result<()> {
    let alignment = metadata.get("general.alignment")?;
    let alignment = alignment.unwrap_or(DEFAULT_ALIGNMENT);
    let padding = |len: usize| vec![0; len.next_multiple_of(alignment) - len];

    let mut header = HeaderWriter(MAGIC.to_vec());
    header.u32(3);
    header.size(tensors.len());
    header.0.extend(metadata.encode());
    let mut offset = 0;
    for tensor in tensors {
        header.text(tensor.name.as_bytes());
        header.u32(tensor.dims.len() as u32);
        tensor.dims.iter().for_each(|&dim| header.size(dim));
        header.u32(tensor.format.id);
        header.size(offset);
        offset += tensor.bytes().next_multiple_of(alignment);
    }

    files::replace(path, |file| {
        let mut put = |bytes: &[u8]| file.write_all(bytes).map_err(Error::io("write", path));
        put(&header.0)?;
        put(&padding(header.0.len()))?;
        for (index, tensor) in tensors.iter().enumerate() {
            let mut written = 0;
            fill(index, &mut |piece| {
                written += piece.len();
                put(piece)
            })?;
            assert_eq!(written, tensor.bytes(), "the size of {}", tensor.name);
            put(&padding(written))?;
        }
        Ok(())
    })
}

impl Metadata {
    /// Serialises the number of keys and then the key-value pairs, as a GGUF stores them.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = HeaderWriter(Vec::new());
        out.size(self.iter().len());
        for (key, value) in self.iter() {
            out.text(key.as_bytes());
            out.value(value);
        }
        out.0
    }
}

struct HeaderWriter(Vec<u8>);

impl HeaderWriter {
    fn u32(&mut self, number: u32) {
        self.0.extend(number.to_le_bytes());
    }

    fn size(&mut self, size: usize) {
        self.0.extend((size as u64).to_le_bytes());
    }

    fn text(&mut self, text: &[u8]) {
        self.size(text.len());
        self.0.extend(text);
    }

    fn value(&mut self, value: &MetadataValue) {
        let id = match value {
            MetadataValue::Number(kind, _) | MetadataValue::Numbers(kind, _) => *kind as u32,
            MetadataValue::Text(_) | MetadataValue::StringArray(_) => STRING_ID,
        };
        if let Some(len) = value.array_len() {
            self.u32(ARRAY_ID);
            self.u32(id);
            self.size(len);
        } else {
            self.u32(id);
        }
        match value {
            MetadataValue::Number(kind, bytes) => self.0.extend(&bytes[..kind.bytes()]),
            MetadataValue::Numbers(_, bytes) => self.0.extend(bytes),
            MetadataValue::Text(text) => self.text(text),
            MetadataValue::StringArray(texts) => texts.iter().for_each(|text| self.text(text)),
        }
    }
}
