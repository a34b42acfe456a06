//! Parses one file. Every count is checked against the bytes left before anything is allocated.

use std::path::Path;

use kiln_base::{Cause, files};

use super::value::{ARRAY_ID, NumberType, STRING_ID};
use super::*;

/// A header is read from a stream in pieces that double from this size, since nothing states its length.
const FIRST_READ: usize = 1 << 20;

pub(super) struct ParsedFile {
    pub part: Part,
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
}

pub(super) fn open(path: &Path, as_model: bool) -> Result<ParsedFile> {
    let map = files::map(path)?;
    let mut input = HeaderReader::new(&map, path);
    let (metadata, tensors) = input.header(map.len() as u64, as_model)?;
    let header_bytes = input.at;
    Ok(ParsedFile {
        part: Part::mapped(path.into(), map, header_bytes),
        metadata,
        tensors,
    })
}

pub(super) fn stream(path: &Path, source: Box<dyn ByteSource>) -> Result<ParsedFile> {
    let (size, mut header) = (source.size(), Vec::new());
    let (metadata, tensors) = loop {
        let known = header.len();
        header.resize(size.min(FIRST_READ.max(2 * known) as u64) as usize, 0);
        (source.read_at(known as u64, &mut header[known..])).map_err(|it| unreadable(path, &it))?;
        let mut input = HeaderReader::new(&header, path);
        let parsed = input.header(size, true);
        if !input.has_run_out || header.len() as u64 == size {
            header = header[..input.at].into();
            break parsed?;
        }
    };
    let fault = Default::default();
    let file = Arc::new(StreamedFile { source, fault });
    let streamed = |it: &Tensor| {
        (
            it.offset,
            StreamedTensor::new(file.clone(), it.offset, it.len),
        )
    };
    let content = Content::Streamed {
        tensors: tensors.iter().map(streamed).collect(),
        file,
        header,
    };
    let path = path.into();
    Ok(ParsedFile {
        part: Part { path, content },
        metadata,
        tensors,
    })
}

pub(super) fn unreadable(path: &Path, error: &std::io::Error) -> Error {
    let (path, reason) = (path.into(), error.to_string());
    Cause::Unreadable { path, reason }.into()
}

/// Says what a file is, and what to do, unless it is a GGUF of a version that Kiln reads.
fn not_readable(bytes: &[u8]) -> Option<String> {
    const AGAIN: &str = "get a current GGUF of the model";
    let reason = match *bytes {
        [b'G', b'G', b'U', b'F', a, b, c, d, ..] => match u32::from_le_bytes([a, b, c, d]) {
            2 | 3 => return None,
            1 => format!("is GGUF version 1, which is obsolete; {AGAIN}"),
            v if (1..=3).contains(&v.swap_bytes()) => {
                "is a big-endian GGUF; get the little-endian file".into()
            }
            v => format!("is GGUF version {v}, and Kiln reads 2 and 3; update Kiln"),
        },
        [] => "is empty; download the model again".into(),
        _ if bytes.starts_with(MAGIC) || MAGIC.starts_with(bytes) => return None,
        [b'l' | b'f' | b't', b'm' | b'j', b'g', b'g', ..] => {
            format!("is in the old GGML format; {AGAIN}")
        }
        _ if bytes.starts_with(b"KILNPLAN") => "is a plan; give a GGUF file here".into(),
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer, not the model; run `git lfs pull`".into()
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            "is a safetensors file; give its folder, which has config.json".into()
        }
        _ if bytes.trim_ascii_start().starts_with(b"<") => {
            "is a web page, not a model; download the file itself (a /resolve/ link)".into()
        }
        _ => "is not a GGUF file or a plan; give a model".into(),
    };
    Some(reason)
}

fn check_purpose(metadata: &Metadata, path: &Path) -> Result<()> {
    let kind = metadata.get("general.type")?;
    let what = match (kind, metadata.get("general.architecture")?) {
        (Some("adapter"), _) => return Err(Cause::AdapterAsModel { path: path.into() }.into()),
        (Some("imatrix"), _) => "an importance matrix",
        (Some("mmproj"), _) | (_, Some("clip")) => "a vision or audio projector",
        _ => return Ok(()),
    };
    Err(Error::Unsupported(format!(
        "{} is {what}, not a model; give the model that it belongs to",
        path.display()
    )))
}

impl Metadata {
    /// Reads what [`Metadata::encode`] wrote. `path` is the file that held it.
    pub fn decode(bytes: &[u8], path: &Path) -> Result<Self> {
        HeaderReader::new(bytes, path).metadata()
    }
}

struct HeaderReader<'a> {
    bytes: &'a [u8],
    at: usize,
    path: &'a Path,
    /// Whether it has wanted more than `bytes`.
    has_run_out: bool,
}

impl<'a> HeaderReader<'a> {
    fn new(bytes: &'a [u8], path: &'a Path) -> Self {
        Self {
            bytes,
            at: 0,
            path,
            has_run_out: false,
        }
    }

    /// Reads the whole header of a file of `size` bytes.
    fn header(&mut self, size: u64, as_model: bool) -> Result<(Metadata, Vec<Tensor>)> {
        let path = self.path;
        if let Some(reason) = not_readable(self.bytes) {
            return Err(Error::Unsupported(format!("{} {reason}", path.display())));
        }
        self.take(8)?;
        let tensor_count = self.entries("tensors")?;
        let metadata = self.metadata()?;
        if as_model {
            check_purpose(&metadata, path)?;
        }
        let tensors = (0..tensor_count).map(|_| self.tensor());
        let tensors = tensors.filter_map(Result::transpose);
        let mut tensors = tensors.collect::<Result<Vec<_>>>()?;

        let alignment = metadata.get::<u32>("general.alignment")?;
        let alignment = alignment.map_or(DEFAULT_ALIGNMENT as u64, u64::from);
        if !alignment.is_power_of_two() {
            return Err(self.corrupt(format!("has an alignment of {alignment}")));
        }
        self.locate(
            &mut tensors,
            (self.at as u64).next_multiple_of(alignment),
            size,
        )?;
        Ok((metadata, tensors))
    }

    fn corrupt(&self, fault: impl std::fmt::Display) -> Error {
        Error::Corrupt(format!("{} {fault}", self.path.display()))
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let end = self.at.saturating_add(len);
        if end > self.bytes.len() {
            self.has_run_out = end <= MAX_HEADER_BYTES;
            return Err(self.corrupt("is truncated or damaged: it ends inside its header"));
        }
        if end > MAX_HEADER_BYTES {
            return Err(self.corrupt("has more than 256 MiB of metadata"));
        }
        Ok(&self.bytes[std::mem::replace(&mut self.at, end)..end])
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le(bytemuck::pod_read_unaligned(self.take(4)?)))
    }

    fn u64(&mut self) -> Result<u64> {
        Ok(u64::from_le(bytemuck::pod_read_unaligned(self.take(8)?)))
    }

    fn size(&mut self) -> Result<usize> {
        Ok(self.u64()?.try_into().unwrap_or(usize::MAX))
    }

    fn entries(&mut self, what: &str) -> Result<usize> {
        match self.size()? {
            count @ 0..=MAX_ENTRIES => Ok(count),
            count => Err(self.corrupt(format!(
                "claims {count} {what}, over the limit of {MAX_ENTRIES}"
            ))),
        }
    }

    fn text(&mut self) -> Result<&'a [u8]> {
        let len = self.size()?;
        self.take(len)
    }

    fn name(&mut self) -> Result<String> {
        let name = String::from_utf8(self.text()?.to_vec());
        name.map_err(|_| self.corrupt("has a name that is not UTF-8"))
    }

    fn metadata(&mut self) -> Result<Metadata> {
        let mut metadata = Metadata::default();
        for _ in 0..self.entries("keys")? {
            let key = self.name()?;
            if metadata.value(&key).is_some() {
                return Err(self.corrupt(format!("has the key {} twice", quoted(&key))));
            }
            let value = self.value(&key)?;
            metadata.set(key, value);
        }
        Ok(metadata)
    }

    fn value(&mut self, key: &str) -> Result<MetadataValue> {
        let (id, count) = match self.u32()? {
            ARRAY_ID => (self.u32()?, Some(self.size()?)),
            id => (id, None),
        };
        Ok(match (id, NumberType::from_id(id), count) {
            (_, Some(kind), None) => MetadataValue::number(kind, self.take(kind.bytes())?),
            (_, Some(kind), Some(count)) => {
                let bytes = self.take(count.saturating_mul(kind.bytes()))?;
                MetadataValue::Numbers(kind, bytes.to_vec())
            }
            (STRING_ID, _, None) => MetadataValue::Text(self.text()?.to_vec()),
            (STRING_ID, _, Some(count)) => {
                MetadataValue::StringArray((0..count).map(|_| self.text()).collect::<Result<_>>()?)
            }
            _ => return Err(self.corrupt(format!("gives {} the unknown type {id}", quoted(key)))),
        })
    }

    /// Reads one tensor's description. The tensor's offset is still relative to the data section,
    /// and unchecked. Returns `None` for a placeholder without numbers.
    fn tensor(&mut self) -> Result<Option<Tensor>> {
        let name = self.name()?;
        let shown = quoted(&name);
        let rank = self.u32()? as usize;
        if rank > MAX_DIMS {
            return Err(self.corrupt(format!("gives the tensor {shown} {rank} dimensions")));
        }
        let mut dims = [1; MAX_DIMS];
        for dim in &mut dims[..rank] {
            *dim = self.size()?;
        }
        let (id, offset) = (self.u32()?, self.u64()?);
        // Ollama's converter writes these for every Phi-3, even one that has no such factors.
        if name.starts_with("rope_factors_") && dims == [0, 1, 1, 1] {
            return Ok(None);
        }
        let format = Format::from_id(id).ok_or_else(|| {
            let known: Vec<_> = Format::all().map(|format| format.name).collect();
            Error::Unsupported(format!(
                "{} stores {shown} as GGUF type {id}, which Kiln does not read; get a file in {}",
                self.path.display(),
                known.join(", ")
            ))
        })?;
        let len = (dims.iter())
            .try_fold(1, |elements, &dim| dim.checked_mul(elements))
            .filter(|&elements| elements > 0 && dims[0].is_multiple_of(format.block_len))
            .and_then(|elements| (elements / format.block_len).checked_mul(format.block_bytes))
            .filter(|&bytes| offset.checked_add(bytes as u64).is_some());
        let Some(len) = len else {
            let (dims, format) = (&dims[..rank], format.name);
            let fault = format!("gives the {format} tensor {shown} the impossible shape {dims:?}");
            return Err(self.corrupt(fault));
        };
        Ok(Some(Tensor {
            name,
            dims,
            format,
            striping: None,
            part: 0,
            offset,
            len,
        }))
    }

    /// Makes the offsets absolute. Tensors may not overlap, because a small file could otherwise
    /// claim a model of any size.
    fn locate(&self, tensors: &mut [Tensor], data_start: u64, size: u64) -> Result<()> {
        let end = |tensor: &Tensor| tensor.offset + tensor.len as u64;
        let mut in_order: Vec<_> = tensors.iter_mut().collect();
        in_order.sort_by_key(|tensor| tensor.offset);
        if let Some([a, b]) = (in_order.array_windows()).find(|[a, b]| end(a) > b.offset) {
            let (a, b) = (quoted(&a.name), quoted(&b.name));
            return Err(self.corrupt(format!("has the tensors {a} and {b} in the same place")));
        }
        let needed = (in_order.last()).map_or(0, |last| end(last).saturating_add(data_start));
        if needed > size {
            return Err(self.corrupt(format!("is truncated: it has {size} of {needed} bytes")));
        }
        for tensor in in_order {
            tensor.offset += data_start;
        }
        Ok(())
    }
}
