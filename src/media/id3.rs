//! Steps over ID3 tags without reading them.

const HEADER: usize = 10;

/// The length of the tag that starts here, if one does.
fn tag_len(bytes: &[u8]) -> Option<usize> {
    let [b'I', b'D', b'3', 2..=4, 0, flags, size @ ..] = *bytes.first_chunk::<HEADER>()? else {
        return None;
    };
    let digit = |size: usize, byte: u8| (byte < 0x80).then_some(size << 7 | usize::from(byte));
    let footer = if flags & 0x10 == 0 { 0 } else { HEADER };
    Some(HEADER + size.into_iter().try_fold(0, digit)? + footer)
}

/// What follows any tags at the start, and their padding.
pub fn skip(mut bytes: &[u8]) -> &[u8] {
    while let Some(len) = tag_len(bytes) {
        bytes = bytes.get(len..).unwrap_or_default();
        bytes = &bytes[bytes.iter().take_while(|&&byte| byte == 0).count()..];
    }
    bytes
}

/// What precedes a tag of version 1, which is the last 128 bytes of a file.
pub fn skip_trailer(bytes: &[u8]) -> &[u8] {
    match bytes.split_last_chunk::<128>() {
        Some((before, tag)) if tag.starts_with(b"TAG") => before,
        _ => bytes,
    }
}

/// Skips the tags at the start, and splits the rest before the next one. Compressed sound looks
/// like a tag's header once in 10^13 bytes.
pub fn split(bytes: &[u8]) -> (&[u8], &[u8]) {
    let bytes = skip(bytes);
    let next = (0..bytes.len()).find(|&at| tag_len(&bytes[at..]).is_some());
    bytes.split_at(next.unwrap_or(bytes.len()))
}
