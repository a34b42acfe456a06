//! The weights of a packed plan: a table in its `PACK` section, and the bytes after its sections.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use crc32fast::Hasher;
use kiln_backend::Tensors;
use kiln_base::files::Mapping;
use kiln_base::{Error, Result, files, parallel};
use kiln_formats::gguf::{Embedded, Gguf, TensorInfo};
use kiln_formats::quant::{Format, Striping};
use kiln_ir::{Graph, Op};
use serde_json::{Value, json};

use super::faults::{damaged, needs_newer};
use super::layouts::describe;

/// The tensors start on a page, and each on a cache line.
const PAGE_BYTES: usize = 4096;
const ALIGNMENT: usize = 64;
/// The fingerprint covers this many bytes at the start of each tensor.
const SAMPLE_BYTES: usize = 64;
/// The size of the fingerprint and the checksum that end the file.
const TRAILER_BYTES: usize = 8;
/// The bytes that a thread repacks at a time.
const PIECE_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub struct Packing {
    /// The rows in a strip.
    pub lanes: usize,
    pub threads: usize,
}

pub struct PackWriter<'a> {
    gguf: &'a Gguf,
    threads: usize,
    /// Each tensor, with its size in bytes.
    tensors: Vec<(Embedded, usize)>,
}

impl<'a> PackWriter<'a> {
    pub fn new(gguf: &'a Gguf, graph: &Graph, Packing { lanes, threads }: Packing) -> Self {
        let (multiplied, mut end) = (multiplied(graph), 0usize);
        let tensors = gguf.tensors().iter().map(|tensor| {
            let cols = (tensor.striping.map(|old| old.cols))
                .or(multiplied.get(&*tensor.name).copied())
                .filter(|&cols| tensor.dims.iter().product::<usize>().is_multiple_of(cols));
            let tensor = Embedded {
                info: tensor.info(),
                striping: cols.map(|cols| Striping { lanes, cols }),
                start: end.next_multiple_of(ALIGNMENT),
            };
            let bytes = tensor.bytes().expect("the shape of a tensor that was read");
            end = tensor.start + bytes;
            (tensor, bytes)
        });
        Self {
            gguf,
            threads,
            tensors: tensors.collect(),
        }
    }

    pub fn table(&self) -> Value {
        let mut layouts = json!({});
        let mut tensors = Vec::new();
        for (tensor, _) in &self.tensors {
            let TensorInfo { name, dims, format } = &tensor.info;
            let mut entry = json!({ "name": name, "format": format.name, "dims": dims, "offset": tensor.start });
            if let Some(Striping { lanes, cols }) = tensor.striping {
                entry["strips"] = json!({ "lanes": lanes, "cols": cols });
                layouts[format.name] = describe(&format.encoding);
            }
            tensors.push(entry);
        }
        json!({ "layouts": layouts, "tensors": tensors })
    }

    pub fn write(&self, sections: &[u8], path: &Path) -> Result<()> {
        let bytes = (self.tensors.last()).map_or(0, |(last, bytes)| last.start + bytes);
        files::require_space(files::folder_of(path), (sections.len() + bytes) as u64)?;
        let pieces = self.tensors.iter().flat_map(|(tensor, bytes)| {
            let format = tensor.info.format;
            let unit = tensor.striping.map_or(1, |s| s.strip_bytes(format));
            let size = PIECE_BYTES.next_multiple_of(unit);
            let starts = (0..*bytes).step_by(size);
            starts.map(move |at| (tensor, at, size.min(bytes - at)))
        });
        let piece = |(tensor, at, len)| (tensor, at, self.piece(tensor, at, len));
        files::replace(path, |file: &mut dyn Write| {
            let mut put = |bytes: &[u8]| file.write_all(bytes).map_err(Error::io("write", path));
            let zeros = [0; PAGE_BYTES];
            put(sections)?;
            put(&zeros[..sections.len().next_multiple_of(PAGE_BYTES) - sections.len()])?;
            let (mut fingerprint, mut checksum, mut end) = (Hasher::new(), Hasher::new(), 0);
            parallel::map(self.threads, pieces, piece, |pieces| {
                for (tensor, at, bytes) in pieces {
                    if at == 0 {
                        put(&zeros[..tensor.start - end])?;
                        fingerprint.update(sample(&bytes));
                    }
                    put(&bytes)?;
                    checksum.update(&bytes);
                    end = tensor.start + at + bytes.len();
                }
                Ok(())
            })?;
            put(&fingerprint.finalize().to_le_bytes())?;
            put(&checksum.finalize().to_le_bytes())
        })
    }

    /// Returns `len` bytes of a tensor in the plan's layout, from offset `at` on.
    fn piece(&self, tensor: &Embedded, at: usize, len: usize) -> Vec<u8> {
        let source = self.gguf.get(&tensor.info.name).expect("one of its own");
        let mut piece = vec![0; len];
        if let Some(striping) = tensor.striping {
            let (layout, size) = (
                striping.layout(source.format),
                striping.strip_bytes(source.format),
            );
            for (strip, out) in (at / size..).zip(piece.chunks_exact_mut(size)) {
                let rows = strip * striping.lanes..source.elements / striping.cols;
                let rows = rows.map(|row| source.row(striping.cols, row));
                layout.pack_strip(source.format, rows, out);
            }
        } else {
            piece.copy_from_slice(&source.bytes.whole()[at..][..len]);
        }
        self.gguf.release(source.bytes.whole());
        piece
    }
}

/// Returns the row length of each tensor that a matmul reads, and that nothing reads in another
/// shape.
fn multiplied(graph: &Graph) -> HashMap<&str, usize> {
    let products = (graph.nodes().iter()).filter(|node| matches!(node.op, Op::MatMul(_)));
    let mut tensors = HashMap::new();
    for &operand in products.flat_map(|node| &node.operands) {
        if let Op::Weight(weight) = graph.op_of(operand) {
            tensors.insert(&*weight.tensor, weight.cols);
        }
    }
    for node in graph.nodes() {
        match &node.op {
            Op::Param(op) => tensors.remove(&*op.tensor),
            Op::Weight(op) if tensors.get(&*op.tensor) != Some(&op.cols) => {
                tensors.remove(&*op.tensor)
            }
            _ => None,
        };
    }
    tensors
}

fn sample(tensor: &[u8]) -> &[u8] {
    &tensor[..tensor.len().min(SAMPLE_BYTES)]
}

/// Reads the tensors of a plan whose sections end at `sections_end`, and their checksum.
pub fn read(table: &Value, map: Mapping, sections_end: usize, path: &Path) -> Result<(Gguf, u32)> {
    let unsound = || damaged(path, "its table of tensors is unsound");
    let start = sections_end.next_multiple_of(PAGE_BYTES);
    let mut tensors = Vec::new();
    for entry in table["tensors"].as_array().ok_or_else(unsound)? {
        let name = entry["format"].as_str().ok_or_else(unsound)?;
        let format = Format::from_name(name).ok_or_else(|| needs_newer(path))?;
        let tensor = read_entry(entry, format, start).ok_or_else(unsound)?;
        if tensor.striping.is_some() && table["layouts"][name] != describe(&format.encoding) {
            return Err(needs_newer(path));
        }
        tensors.push(tensor);
    }
    let end = (tensors.last()).and_then(|last| last.start.checked_add(last.bytes()?));
    let [fingerprint, checksum] = match map.get(end.ok_or_else(unsound)?..).unwrap_or_default() {
        &[a, b, c, d, e, f, g, h] => [[a, b, c, d], [e, f, g, h]].map(u32::from_le_bytes),
        short if short.len() < TRAILER_BYTES => return Err(damaged(path, "it is truncated")),
        _ => return Err(damaged(path, "something follows its weights")),
    };
    let gguf = Gguf::embedded(path, map, tensors).ok_or_else(unsound)?;
    let mut samples = Hasher::new();
    (gguf.tensors().iter()).for_each(|tensor| samples.update(sample(gguf.data(tensor))));
    match samples.finalize() == fingerprint {
        true => Ok((gguf, checksum)),
        false => Err(changed(path)),
    }
}

pub fn changed(path: &Path) -> Error {
    damaged(path, "its weights have changed")
}

fn read_entry(entry: &Value, format: &'static Format, start: usize) -> Option<Embedded> {
    let size = |value: &Value| usize::try_from(value.as_u64()?).ok();
    let dims = entry["dims"].as_array()?.iter().map(size);
    let offset = size(&entry["offset"]).filter(|offset| offset.is_multiple_of(ALIGNMENT))?;
    Some(Embedded {
        info: TensorInfo {
            name: entry["name"].as_str()?.into(),
            dims: dims.collect::<Option<_>>()?,
            format,
        },
        striping: match entry.get("strips") {
            Some(strips) => Some(Striping {
                lanes: size(&strips["lanes"])?,
                cols: size(&strips["cols"])?,
            }),
            None => None,
        },
        start: start.checked_add(offset)?,
    })
}
