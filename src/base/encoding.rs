//! Decodes text files, which editors and shells save as UTF-8 or UTF-16.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::{Error, Result};

/// Decodes UTF-8 or UTF-16, with or without a byte order mark (BOM). Returns `None` for anything
/// else.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let strictly = |encoding: &'static Encoding, bytes| {
        encoding.decode_without_bom_handling_and_without_replacement(bytes)
    };
    // These are the BOMs of UTF-32. The first would otherwise pass for that of UTF-16.
    if let [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] = bytes {
        return None;
    }
    if let Some((encoding, bom_len)) = Encoding::for_bom(bytes) {
        return strictly(encoding, &bytes[bom_len..]);
    }
    // Without a BOM, UTF-16 is recognised by the zero high byte of its ASCII characters.
    let (units, odd_byte) = bytes.as_chunks::<2>();
    let zeros = [0, 1].map(|at| units.iter().filter(|unit| unit[at] == 0).count());
    for (encoding, high) in [(UTF_16LE, 1), (UTF_16BE, 0)] {
        if odd_byte.is_empty() && zeros[high] > zeros[1 - high] + units.len() / 8 {
            return strictly(encoding, bytes);
        }
    }
    // Text that is mostly not ASCII has too few zeros for that, so its first character decides.
    // UTF-8 is tried first because it may contain NUL.
    strictly(UTF_8, bytes).or_else(|| match bytes {
        [_, 0, ..] => strictly(UTF_16LE, bytes),
        [0, _, ..] => strictly(UTF_16BE, bytes),
        _ => None,
    })
}

/// Decodes a prompt or another text of the user's with [`decode`], and turns CRLF into LF.
pub fn decode_user_file(bytes: &[u8]) -> Result<String> {
    let not_text = || Error::Input("the file is not UTF-8 or UTF-16 text; save it as UTF-8".into());
    Ok(decode(bytes).ok_or_else(not_text)?.replace("\r\n", "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        for mark in ["", "\u{FEFF}"] {
            let saved = format!("{mark}Grüße,\r\n世界 🦀\n");
            let little = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [saved.into_bytes(), little, big] {
                assert_eq!(decode_user_file(&bytes).unwrap(), "Grüße,\n世界 🦀\n");
            }
        }
        assert_eq!(decode_user_file(b"").unwrap(), "");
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

    #[test]
    fn utf_16_with_few_ascii_characters_is_recognised_by_its_first() {
        let text = format!("{{{}\r\n", "語".repeat(100));
        for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes = Vec::from_iter(text.encode_utf16().flat_map(to_bytes));
            assert_eq!(decode(&bytes).unwrap(), text);
        }
    }

    #[test]
    fn utf_8_may_contain_nul() {
        for text in [
            "a\0b",
            "\0 starts a longer line",
            "a\0 starts a longer line.",
        ] {
            assert_eq!(decode(text.as_bytes()).unwrap(), text);
        }
    }

    #[test]
    fn other_encodings_are_refused() {
        let (latin1, utf32) = (b"caf\xE9", b"\xFF\xFE\0\0a\0\0\0");
        let (cut_short, lone_surrogate) = (b"\xFF\xFEa", b"\xFF\xFE\0\xD8");
        for bytes in [&latin1[..], utf32, cut_short, lone_surrogate] {
            let error = decode_user_file(bytes).unwrap_err().to_string();
            assert!(error.ends_with("save it as UTF-8"), "{error}");
        }
    }
}
