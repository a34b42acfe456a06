//! Finds a chunk in a RIFF file (WAV, WebP) or a PNG file.

pub struct Chunk<'a> {
    /// The length that its header states, which may reach past the end of the file.
    pub len: usize,
    /// From the start of its content to the end of the file.
    pub rest: &'a [u8],
}

impl<'a> Chunk<'a> {
    pub fn content(&self) -> Option<&'a [u8]> {
        self.rest.get(..self.len)
    }
}

pub fn riff<'a>(file: &'a [u8], name: &[u8; 4]) -> Option<Chunk<'a>> {
    let mut bytes = file.get(12..)?;
    loop {
        let (found, rest) = bytes.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let len = u32::from_le_bytes(*len) as usize;
        if found == name {
            return Some(Chunk { len, rest });
        }
        // Chunks start at even offsets.
        bytes = rest.get(len..)?.get(len % 2..)?;
    }
}

pub fn png<'a>(file: &'a [u8], name: &[u8; 4]) -> Option<Chunk<'a>> {
    let mut bytes = file.get(8..)?;
    loop {
        let (len, rest) = bytes.split_first_chunk()?;
        let (found, rest) = rest.split_first_chunk()?;
        let len = u32::from_be_bytes(*len) as usize;
        if found == name {
            return Some(Chunk { len, rest });
        }
        // A checksum follows the content.
        bytes = rest.get(len..)?.get(4..)?;
    }
}
