//! Turns generated tokens into text as they arrive.

use super::Tokenizer;

/// Holds back a character until its last byte has come, so the pieces are always UTF-8, and add up
/// to the lossy decoding of all the bytes.
#[derive(Clone, Default)]
pub struct StreamDecoder {
    pending: Vec<u8>,
}

impl StreamDecoder {
    /// The text that `token` completes. Control tokens and ids beyond the vocabulary have none.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> String {
        if !tokenizer.is_control(token) {
            self.pending.extend(tokenizer.token_bytes(token));
        }
        self.take(self.pending.len() - unfinished_bytes(&self.pending))
    }

    /// Returns U+FFFD if the stream ended inside a character, and otherwise nothing.
    pub fn finish(&mut self) -> String {
        self.take(self.pending.len())
    }

    fn take(&mut self, count: usize) -> String {
        String::from_utf8_lossy(self.pending.drain(..count).as_slice()).into_owned()
    }
}

/// How many bytes at the end could still become a character.
fn unfinished_bytes(bytes: &[u8]) -> usize {
    let tail = bytes
        .utf8_chunks()
        .last()
        .map_or(&[][..], |chunk| chunk.invalid());
    match str::from_utf8(tail) {
        Err(error) if error.error_len().is_none() => tail.len(),
        _ => 0,
    }
}
