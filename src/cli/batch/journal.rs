//! The results that a batch has so far, in a file beside its output that outlives a kill.
//!
//! After [`HEADER`], each line has a request's key, a space and its result. Lines are appended as
//! requests end, and one that a kill or a power cut has damaged is passed over.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use kiln_base::{Error, Result};
use serde::de::IgnoredAny;

const HEADER: &[u8] = b"kiln batch 1\n";
/// Ends a line that was cut short, so that it is never JSON.
const TORN: &[u8] = b" torn\n";

pub struct Journal {
    pub path: PathBuf,
    /// It is locked, and every write goes to its end.
    file: File,
    length: u64,
    /// Where each key's result lies in the file.
    results: HashMap<String, Range<u64>>,
}

impl Journal {
    pub fn open(output: &Path) -> Result<Self> {
        let path = output.with_added_extension("resume");
        let refuse = |path: &Path, fault| Err(Error::Input(format!("{} {fault}", path.display())));
        if output.metadata().is_ok_and(|kind| !kind.is_file()) {
            return refuse(output, "is not a regular file; give -o another name");
        }
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(&path);
        let file = file.map_err(Error::io("write", &path))?;
        // A file system that has no locks is still of use.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return refuse(output, "is being written by another batch; wait for it");
        }
        let mut journal = Self {
            path: path.clone(),
            file,
            length: 0,
            results: HashMap::new(),
        };
        match journal.read_index().map_err(Error::io("read", &path))? {
            true => Ok(journal),
            false => refuse(&path, "is not a batch's; move it, or give -o another name"),
        }
    }

    /// Returns whether the file is a journal, or is empty.
    fn read_index(&mut self) -> io::Result<bool> {
        let (mut reader, mut line) = (BufReader::new(&self.file), Vec::new());
        reader
            .by_ref()
            .take(HEADER.len() as u64)
            .read_to_end(&mut line)?;
        if line != HEADER {
            return Ok(line.is_empty());
        }
        self.length = HEADER.len() as u64;
        loop {
            line.clear();
            self.length += reader.read_until(b'\n', &mut line)? as u64;
            let Some(whole) = line.strip_suffix(b"\n") else {
                // The next line must not join the start of this one.
                if !line.is_empty() {
                    (&self.file).write_all(TORN)?;
                    self.length += TORN.len() as u64;
                }
                return Ok(true);
            };
            if let Some((key, result)) =
                str::from_utf8(whole).ok().and_then(|it| it.split_once(' '))
                && serde_json::from_str::<IgnoredAny>(result).is_ok()
            {
                let end = self.length - 1;
                (self.results).insert(key.into(), end - result.len() as u64..end);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.results.len()
    }

    pub fn has(&self, key: &str) -> bool {
        self.results.contains_key(key)
    }

    pub fn add(&mut self, key: &str, result: &str) -> Result<()> {
        let header = if self.length == 0 { HEADER } else { &[] };
        let line = [header, key.as_bytes(), b" ", result.as_bytes(), b"\n"].concat();
        (self.file.write_all(&line)).map_err(Error::io("write", &self.path))?;
        self.length += line.len() as u64;
        let end = self.length - 1;
        (self.results).insert(key.into(), end - result.len() as u64..end);
        Ok(())
    }

    /// The key has to be there.
    pub fn get(&mut self, key: &str) -> Result<Vec<u8>> {
        let Range { start, end } = self.results[key];
        let mut result = vec![0; (end - start) as usize];
        let read = (self.file.seek(SeekFrom::Start(start)))
            .and_then(|_| self.file.read_exact(&mut result));
        read.map(|()| result).map_err(Error::io("read", &self.path))
    }

    pub fn delete(self) -> Result<()> {
        fs::remove_file(&self.path).map_err(Error::io("delete", &self.path))
    }
}

impl Drop for Journal {
    /// A run that got no result leaves no file.
    fn drop(&mut self) {
        if self.file.metadata().is_ok_and(|file| file.len() == 0) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
