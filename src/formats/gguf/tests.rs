use std::fs;

use super::*;
use crate::quant::{F32, Q8_0};

fn save(path: &Path, metadata: &Metadata, names: &[&str]) {
    let tensor = |(index, name): (usize, &&str)| TensorInfo {
        name: name.to_string(),
        dims: vec![32, 3],
        format: [&Q8_0, &F32][index % 2],
    };
    let tensors: Vec<_> = names.iter().enumerate().map(tensor).collect();
    let fill = |i: usize, sink: &mut TensorSink| sink(&vec![i as u8 + 1; tensors[i].bytes()]);
    write(path, metadata, &tensors, fill).unwrap();
}

fn sample() -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("general.alignment", 256u32);
    metadata.set("negative", -5i32);
    metadata.set("scores", &[0.5f32, -1.0][..]);
    metadata.set(
        "tokens",
        StringArray::from_iter([&b"a\0"[..], b"", b"\xff"]),
    );
    metadata
}

fn error_of(path: &Path) -> String {
    Gguf::open(path).err().expect("an error").to_string()
}

#[test]
fn a_written_file_reads_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    save(&path, &sample(), &["a", "b"]);
    let gguf = Gguf::open(&path).unwrap();
    assert_eq!(gguf.metadata, sample());
    let b = gguf.tensor("b").unwrap();
    assert_eq!((b.shape(), b.offset % 256), (&[32, 3][..], 0));
    assert_eq!(gguf.data(b), [2; 384]);
}

#[test]
fn integers_convert_only_when_they_fit() {
    let metadata = sample();
    assert_eq!(metadata.require::<i128>("negative").unwrap(), -5);
    assert_eq!(metadata.require::<i32>("general.alignment").unwrap(), 256);
    assert!(metadata.require::<usize>("negative").is_err());
    assert!(metadata.require::<u8>("general.alignment").is_err());
}

#[test]
fn every_truncation_is_refused_and_no_damaged_byte_panics() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    save(&path, &sample(), &["a", "b"]);
    let whole = fs::read(&path).unwrap();
    let last = Gguf::open(&path).unwrap().tensors[1].clone();
    let data_end = last.offset as usize + last.len;
    for len in 1..data_end {
        fs::write(&path, &whole[..len]).unwrap();
        assert!(error_of(&path).contains("truncated"), "at {len}");
    }
    for at in 0..300 {
        let mut damaged = whole.clone();
        damaged[at] ^= 0xff;
        fs::write(&path, damaged).unwrap();
        if let Err(error) = Gguf::open(&path) {
            assert!(!error.to_string().contains('\n'));
        }
    }
}

#[test]
fn a_file_that_is_not_a_model_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let cases: [(&[u8], &str); 7] = [
        (b"", "empty"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"tjgg\x03\0\0\0", "old GGML"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"\n<!doctype html>", "web page"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
    ];
    for (bytes, expected) in cases {
        fs::write(&path, bytes).unwrap();
        assert!(error_of(&path).contains(expected), "{expected}");
    }
    for (kind, expected) in [("adapter", "LoRA"), ("mmproj", "projector")] {
        let mut metadata = sample();
        metadata.set("general.type", kind);
        save(&path, &metadata, &[]);
        assert!(error_of(&path).contains(expected));
    }
}

#[test]
fn a_split_model_opens_from_any_part_and_names_a_missing_one() {
    let folder = tempfile::tempdir().unwrap();
    let part = |n: u16| folder.path().join(format!("m-0000{}-of-00003.gguf", n + 1));
    for (n, name) in (0..).zip(["a", "b", "c"]) {
        let mut metadata = sample();
        metadata.set("split.count", 3u16);
        metadata.set("split.no", n);
        save(&part(n), &metadata, &[name]);
    }
    let gguf = Gguf::open(&part(1)).unwrap();
    assert_eq!((gguf.tensors().len(), gguf.path()), (3, &*part(0)));
    drop(gguf);
    fs::remove_file(part(2)).unwrap();
    assert!(error_of(&part(0)).contains("m-00003-of-00003.gguf is missing"));
}

/// Claims to have `size` bytes, and fails to read any beyond those that it has.
struct Source {
    bytes: Vec<u8>,
    size: usize,
}

impl ByteSource for Source {
    fn size(&self) -> u64 {
        self.size as u64
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> std::io::Result<()> {
        std::io::Read::read_exact(
            &mut self.bytes.get(offset as usize..).unwrap_or_default(),
            out,
        )
    }
}

fn stream(path: &Path, bytes: &[u8], size: usize) -> Result<Gguf> {
    let source = || Source {
        bytes: bytes.into(),
        size,
    };
    Gguf::stream(path, |_| Some(Box::new(source())))
}

#[test]
fn a_stream_gives_what_a_mapping_does_however_long_its_header_is_and_wherever_it_ends() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut metadata) = (folder.path().join("model"), sample());
    metadata.set("long", &vec![0.5f32; 700_000][..]);
    save(&path, &metadata, &["a", "b"]);
    let whole = fs::read(&path).unwrap();
    let (mapped, streamed) = (
        Gguf::open(&path).unwrap(),
        stream(&path, &whole, whole.len()).unwrap(),
    );
    assert!(streamed.metadata == metadata && streamed.headers().eq(mapped.headers()));
    assert_eq!(streamed.data(&streamed.tensors[1]), [2; 384]);
    drop(mapped);
    for len in [0, 3, 100, 1 << 20, (1 << 21) + 1, whole.len() - 500] {
        fs::write(&path, &whole[..len]).unwrap();
        let error = stream(&path, &whole, len).err().expect("an error");
        assert_eq!(
            error.to_string(),
            Gguf::open(&path).err().unwrap().to_string()
        );
    }
}

#[test]
fn a_read_that_fails_is_reported_afterwards() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut metadata) = (folder.path().join("model"), sample());
    metadata.set("general.alignment", 1u32 << 21);
    save(&path, &metadata, &["a"]);
    let whole = fs::read(&path).unwrap();
    let gguf = stream(&path, &whole[..1 << 21], whole.len()).unwrap();
    assert!(gguf.check_unchanged().is_ok());
    gguf.data(&gguf.tensors[0]);
    let error = gguf.check_unchanged().unwrap_err();
    assert!(matches!(error.cause(), Some(Cause::Unreadable { .. })));
}
