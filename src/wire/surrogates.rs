//! JavaScript and Python cut strings in the middle of a surrogate pair, as when an agent shortens a
//! tool's output, and then write the half that is left into their JSON. It is no character, and
//! serde refuses it.

/// Replaces each lone surrogate in a JSON text, escaped or encoded, with U+FFFD. That takes the same
/// number of bytes, so the positions in a parser's error still hold.
pub fn mend_surrogates(json: &mut [u8]) {
    let mut at = 0;
    while at < json.len() {
        let rest = &mut json[at..];
        at += match (&*rest, escaped_unit(rest)) {
            (_, Some(0xD800..0xDC00))
                if matches!(escaped_unit(&rest[6..]), Some(0xDC00..0xE000)) =>
            {
                12
            }
            (_, Some(0xD800..0xE000)) => put(rest, br"\uFFFD"),
            ([b'\\', ..], _) => 2,
            ([0xED, 0xA0..0xC0, 0x80..0xC0, ..], _) => put(rest, "\u{FFFD}".as_bytes()),
            _ => 1,
        };
    }
}

/// The UTF-16 code unit of the escape that `json` starts with.
fn escaped_unit(json: &[u8]) -> Option<u16> {
    let digits = json.strip_prefix(br"\u")?.get(..4)?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

fn put(json: &mut [u8], replacement: &[u8]) -> usize {
    json[..replacement.len()].copy_from_slice(replacement);
    replacement.len()
}

#[test]
fn halves_are_replaced_and_pairs_are_kept() {
    for (json, expected) in [
        (&br#""a\ud83d""#[..], "a\u{FFFD}"),
        (
            br#""\ude00\ud83d\ud83d\ude00\ud83d\n""#,
            "\u{FFFD}\u{FFFD}😀\u{FFFD}\n",
        ),
        (br#""\\ud83d \u00e9""#, r"\ud83d é"),
        (b"\"\xED\xA0\xBD \xED\x95\x9C\"", "\u{FFFD} 한"),
    ] {
        let mut json = json.to_vec();
        mend_surrogates(&mut json);
        assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), expected);
    }
}
