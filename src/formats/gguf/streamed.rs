//! A file that cannot be mapped, and whose tensors are read a range at a time. In a browser that lets a
//! model pass through a memory that is smaller than it is, on its way to a GPU.
//!
//! As with a mapping whose file has shrunk, a read that fails gives zeros, and
//! [`Gguf::check_unchanged`](super::Gguf::check_unchanged) reports it afterwards.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// The bytes of a file, at any offset.
pub trait ByteSource: Send + Sync {
    fn size(&self) -> u64;

    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;
}

pub(super) struct StreamedFile {
    pub source: Box<dyn ByteSource>,
    /// The first read that failed.
    pub fault: OnceLock<Arc<io::Error>>,
}

pub struct StreamedTensor {
    file: Arc<StreamedFile>,
    start: u64,
    len: usize,
    whole: OnceLock<Vec<u8>>,
}

/// A tensor's bytes, which may not have been read yet.
#[derive(Clone, Copy)]
pub enum TensorBytes<'a> {
    InMemory(&'a [u8]),
    Streamed(&'a StreamedTensor),
}

impl StreamedTensor {
    pub(super) fn new(file: Arc<StreamedFile>, start: u64, len: usize) -> Self {
        Self {
            file,
            start,
            len,
            whole: OnceLock::new(),
        }
    }

    fn read(&self, range: Range<usize>) -> Vec<u8> {
        assert!(range.end <= self.len, "the range is inside the tensor");
        let (mut bytes, offset) = (vec![0; range.len()], self.start + range.start as u64);
        if let Err(error) = self.file.source.read_at(offset, &mut bytes) {
            self.file.fault.get_or_init(|| error.into());
        }
        bytes
    }
}

impl<'a> TensorBytes<'a> {
    /// All of the bytes. Those that have to be read stay in memory from then on.
    #[inline]
    pub fn whole(self) -> &'a [u8] {
        match self {
            Self::InMemory(bytes) => bytes,
            Self::Streamed(tensor) => tensor.whole.get_or_init(|| tensor.read(0..tensor.len)),
        }
    }

    /// Calls `work` with some of the bytes, and keeps none of those that it has to read.
    pub fn with_part<T>(self, range: Range<usize>, work: impl FnOnce(&[u8]) -> T) -> T {
        match self {
            Self::InMemory(bytes) => work(&bytes[range]),
            Self::Streamed(tensor) => work(&tensor.read(range)),
        }
    }

    pub fn in_memory(self) -> Option<&'a [u8]> {
        match self {
            Self::InMemory(bytes) => Some(bytes),
            Self::Streamed(_) => None,
        }
    }

    /// Tells tensors apart, for as long as their model is open.
    pub fn address(self) -> usize {
        match self {
            Self::InMemory(bytes) => bytes.as_ptr().addr(),
            Self::Streamed(tensor) => std::ptr::from_ref(tensor).addr(),
        }
    }
}
