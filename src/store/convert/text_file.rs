//! A checkpoint's text files, in whichever encoding an editor or PowerShell left them.

use std::path::Path;

use kiln_base::encoding::utf16;
use kiln_base::{Error, Result, files};
use serde::de::DeserializeOwned;

use super::checkpoint;

/// Several times the largest `tokenizer.json` in use.
const MAX_BYTES: usize = 128 << 20;

pub fn read(path: &Path) -> Result<String> {
    let bytes = files::map(path)?;
    let corrupt = |fault| Error::Corrupt(format!("{} {fault}", path.display()));
    if bytes.len() > MAX_BYTES {
        return Err(corrupt("is over the limit of 128 MiB"));
    }
    checkpoint::refuse_lfs_pointer(&bytes, path)?;
    decode(&bytes).ok_or_else(|| corrupt("is neither UTF-8 nor UTF-16"))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read(path)?)
        .map_err(|fault| Error::Corrupt(format!("{} is malformed: {fault}", path.display())))
}

fn decode(bytes: &[u8]) -> Option<String> {
    // Without a mark, the zero half of the first ASCII character gives the byte order away.
    let mut text = match bytes {
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, _, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).ok()?.to_owned(),
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Some(text)
}

#[test]
fn byte_order_marks_and_utf_16_are_ordinary_text() {
    let spellings: [&[u8]; 6] = [
        b"{\xc3\xa9",
        b"\xef\xbb\xbf{\xc3\xa9",
        b"\xff\xfe{\0\xe9\0",
        b"\xfe\xff\0{\0\xe9",
        b"{\0\xe9\0",
        b"\0{\0\xe9",
    ];
    for bytes in spellings {
        assert_eq!(decode(bytes).as_deref(), Some("{é"), "{bytes:?}");
    }
    assert_eq!(decode(b"\xff\xfe{"), None);
}
