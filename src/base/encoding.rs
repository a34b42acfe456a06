//! Text files as editors and shells save them.

use crate::{Error, Result};

/// Reads UTF-8 or UTF-16, with or without a byte order mark, and turns CRLF into LF.
pub fn decode_user_file(bytes: &[u8]) -> Result<String> {
    let text = match bytes {
        // UTF-32's marks, of which the first would pass for UTF-16's.
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => None,
        [0xEF, 0xBB, 0xBF, rest @ ..] => utf8(rest),
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ if has_high_bytes_at(1, bytes) => utf16(bytes, u16::from_le_bytes),
        _ if has_high_bytes_at(0, bytes) => utf16(bytes, u16::from_be_bytes),
        _ => utf8(bytes),
    };
    let not_text = || Error::Input("the file is not UTF-8 or UTF-16 text; save it as UTF-8".into());
    Ok(text.ok_or_else(not_text)?.replace("\r\n", "\n"))
}

/// Unmarked UTF-16 gives itself away by the zero half of its spaces and Latin letters.
fn has_high_bytes_at(half: usize, bytes: &[u8]) -> bool {
    let (units, odd) = bytes.as_chunks::<2>();
    let zeros = |half: usize| units.iter().filter(|unit| unit[half] == 0).count();
    odd.is_empty() && zeros(half) > zeros(1 - half) + units.len() / 8
}

fn utf8(bytes: &[u8]) -> Option<String> {
    String::from_utf8(bytes.to_vec()).ok()
}

/// `None` if the bytes are not UTF-16 in the byte order that `unit` reads.
pub fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (units, []) = bytes.as_chunks() else {
        return None;
    };
    let units = units.iter().copied().map(unit);
    char::decode_utf16(units).map(Result::ok).collect()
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
    fn other_encodings_are_refused() {
        let (latin1, utf32) = (b"caf\xE9", b"\xFF\xFE\0\0a\0\0\0");
        let (cut_short, lone_surrogate) = (b"\xFF\xFEa", b"\xFF\xFE\0\xD8");
        for bytes in [&latin1[..], utf32, cut_short, lone_surrogate] {
            let error = decode_user_file(bytes).unwrap_err().to_string();
            assert!(error.ends_with("save it as UTF-8"), "{error}");
        }
    }
}
