//! Repacked weights on disk, for a model that does not fit in memory. They are mapped, so the system
//! pages them in and out as it would the model's own file.
//!
//! Each of the model's files has a [folder](kiln_base::derived) of *packs*. A load adds packs for
//! just the matrices that none has, so every use and every placement of a model shares them. A pack
//! starts with a line for each of its matrices, of the start of its strips and its key. A zero byte
//! ends those lines, and the starts count from the next multiple of [`ALIGNMENT`].

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kiln_backend::Weights;
use kiln_base::derived::{self, DerivedFolder};
use kiln_base::files::{self, Mapping};
use kiln_base::progress::Progress;
use kiln_base::{Error, Result};

use crate::memory::Region;
use crate::packed::PackedMatrix;
use crate::pool::ThreadPool;

const EXTENSION: &str = "pack";
/// A change to how strips are laid out has to raise this.
const VERSION: u32 = 1;
const ALIGNMENT: usize = 4096;
/// A pack ends once it has this much, which bounds the work that an interruption loses.
const PACK_BYTES: usize = u32::MAX as usize;
/// The strips that are repacked between two writes.
const PIECE_BYTES: usize = 4 << 20;
/// The disk keeps at least this much free.
const SPARE_BYTES: u64 = 2 << 30;

/// A matrix's strips in a pack.
#[derive(Clone)]
pub struct Spilled {
    pub pack: Arc<(PathBuf, Mapping)>,
    pub start: usize,
}

pub struct Spill<'a> {
    pub root: &'a Path,
    pub weights: &'a Weights,
    pub pool: &'a mut ThreadPool,
    pub progress: &'a dyn Progress,
}

impl Spill<'_> {
    /// Finds or writes the strips of each matrix, all of which have to be in files.
    pub fn obtain(&mut self, matrices: &[&PackedMatrix]) -> Result<Vec<Spilled>> {
        derived::sweep(self.root);
        let mut by_file = BTreeMap::<_, (&Mapping, Vec<&PackedMatrix>)>::new();
        for &matrix in matrices {
            let (path, mapping) = self
                .weights
                .file_of(&matrix.weight)
                .expect("it is in a file");
            (by_file.entry(path).or_insert((mapping, Vec::new())).1).push(matrix);
        }
        let (mut found, mut missing) = (HashMap::new(), Vec::new());
        for (path, (mapping, mut own)) in by_file {
            let folder = DerivedFolder::open(self.root, (path, mapping), self.progress)?;
            let entries = folder.path.read_dir();
            for entry in entries.map_err(Error::io("open", &folder.path))?.flatten() {
                if entry.path().extension().is_some_and(|it| it == EXTENSION) {
                    // One that does not open is written again.
                    found.extend(self.open(entry.path(), &own).unwrap_or_default());
                }
            }
            own.retain(|matrix| !found.contains_key(&key(matrix)));
            missing.push((folder, own));
        }
        let all = missing.iter().flat_map(|(_, own)| own);
        if let bytes @ 1.. = all.map(|matrix| padded_bytes(matrix)).sum() {
            files::require_space(self.root, bytes as u64 + SPARE_BYTES)?;
            self.progress.notice(&format!(
                "The weights do not fit in memory, so {} MiB of them are repacked into {}, once.",
                bytes.div_ceil(1 << 20),
                self.root.display()
            ));
            let progress = self.progress;
            progress.during("Repacking", bytes as u64, || {
                for (folder, own) in &missing {
                    let mut rest = &own[..];
                    while !rest.is_empty() {
                        let unwritten = rest;
                        let path = self.write(&folder.path, &mut rest)?;
                        found.extend(self.open(path, unwritten)?);
                    }
                }
                Ok::<_, Error>(())
            })?;
        }
        let spilled = matrices
            .iter()
            .map(|matrix| found.get(&key(matrix)).cloned());
        (spilled.collect::<Option<_>>()).ok_or_else(|| damaged(self.root))
    }

    /// Returns those of `wanted` that a pack has, by their keys. It deletes a pack in which one of
    /// them is cut short, or starts or ends with another strip. The rest is trusted, as the model's
    /// own file is.
    fn open(&self, path: PathBuf, wanted: &[&PackedMatrix]) -> Result<Vec<(String, Spilled)>> {
        let mapping = files::map(&path)?;
        let pack = Arc::new((path, mapping));
        let (path, bytes) = (&pack.0, &pack.1[..]);
        let index = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        let (first, index) = (
            (index.len() + 1).next_multiple_of(ALIGNMENT),
            String::from_utf8_lossy(index),
        );
        let starts = index.lines().filter_map(|line| {
            let (start, key) = line.split_once(' ')?;
            Some((key, start.parse::<usize>().ok()?.checked_add(first)?))
        });
        let (starts, mut found) = (HashMap::<_, _>::from_iter(starts), Vec::new());
        for matrix in wanted {
            let key = key(matrix);
            let Some(&start) = starts.get(&*key) else {
                continue;
            };
            let own = bytes
                .get(start..)
                .and_then(|it| it.get(..matrix.stack_bytes()));
            let is_sound = |own: &[u8]| {
                let (stored, size) = (self.weights.matrix(&matrix.weight), matrix.strip_bytes);
                [0, matrix.stack_strips() - 1].into_iter().all(|index| {
                    let mut strip = vec![0; size];
                    matrix.pack_counted(&stored, index, &mut strip);
                    own[index * size..].starts_with(&strip)
                })
            };
            if !own.is_some_and(is_sound) || !start.is_multiple_of(ALIGNMENT) {
                let _ = fs::remove_file(path);
                return Err(damaged(path));
            }
            let pack = pack.clone();
            found.push((key, Spilled { pack, start }));
        }
        Ok(found)
    }

    /// Writes a pack of the first of `matrices`, and takes those off.
    fn write(&mut self, folder: &Path, matrices: &mut &[&PackedMatrix]) -> Result<PathBuf> {
        let (mut own, mut index, mut end) = (Vec::new(), String::new(), 0);
        while end < PACK_BYTES
            && let Some(&matrix) = matrices.split_off_first()
        {
            index += &format!("{end} {}\n", key(matrix));
            end += padded_bytes(matrix);
            own.push(matrix);
        }
        let path = folder.join(format!(
            "{:08x}.{EXTENSION}",
            crc32fast::hash(index.as_bytes())
        ));
        let mut index = index.into_bytes();
        index.resize((index.len() + 1).next_multiple_of(ALIGNMENT), 0);
        let largest = own
            .iter()
            .map(|it| it.strip_bytes)
            .fold(PIECE_BYTES, usize::max);
        let mut piece = Region::new(largest, "weights")?;
        files::replace(&path, |file| {
            let mut put = |bytes: &[u8]| file.write_all(bytes).map_err(Error::io("write", &path));
            put(&index)?;
            for matrix in own {
                let (count, each) = (matrix.stack_strips(), largest / matrix.strip_bytes);
                for first in (0..count).step_by(each) {
                    let strips = first..count.min(first + each);
                    let out = &mut piece.get_mut()[..strips.len() * matrix.strip_bytes];
                    out.fill(0);
                    matrix.pack_all(self.weights, strips, out, self.pool);
                    put(out)?;
                    self.progress.advance(out.len() as u64);
                }
                put(&[0; ALIGNMENT][..padded_bytes(matrix) - matrix.stack_bytes()])?;
                self.weights.release(&matrix.weight);
            }
            Ok(())
        })?;
        Ok(path)
    }
}

/// All that a matrix's strips depend on, besides its file. It is one line.
fn key(matrix: &PackedMatrix) -> String {
    let (weight, lanes) = (&matrix.weight, matrix.layout.lanes);
    format!("{VERSION} {lanes} {weight:?}")
}

fn padded_bytes(matrix: &PackedMatrix) -> usize {
    matrix.stack_bytes().next_multiple_of(ALIGNMENT)
}

fn damaged(path: &Path) -> Error {
    Error::Input(format!(
        "the weights in {} are damaged; check the disk",
        path.display()
    ))
}
