//! Tells a file's format from its first bytes.

use kiln_base::{Error, Result};

use crate::{MAX_FILE_BYTES, id3};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Picture,
    Sound,
}

impl Format {
    pub(crate) fn containers(self) -> &'static str {
        match self {
            Self::Picture => "JPEG, PNG, WebP, GIF or BMP",
            Self::Sound => "WAV, MP3, FLAC or Ogg Vorbis",
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Picture => "a picture",
            Self::Sound => "sound",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    Jpeg,
    Png,
    WebP,
    Gif,
    Bmp,
    Wav,
    Mp3,
    Flac,
    Ogg,
}

impl Container {
    pub fn name(self) -> &'static str {
        match self {
            Self::Jpeg => "JPEG",
            Self::Png => "PNG",
            Self::WebP => "WebP",
            Self::Gif => "GIF",
            Self::Bmp => "BMP",
            Self::Wav => "WAV",
            Self::Mp3 => "MP3",
            Self::Flac => "FLAC",
            Self::Ogg => "Ogg",
        }
    }

    pub fn format(self) -> Format {
        match self {
            Self::Jpeg | Self::Png | Self::WebP | Self::Gif | Self::Bmp => Format::Picture,
            Self::Wav | Self::Mp3 | Self::Flac | Self::Ogg => Format::Sound,
        }
    }

    /// Fails unless the file holds the `wanted` format.
    pub fn expect(bytes: &[u8], wanted: Format) -> Result<Self> {
        let container = Self::of(bytes)?;
        if container.format() != wanted {
            return Err(Error::Input(format!(
                "the {} file holds {}, not {}; give {}",
                container.name(),
                container.format().noun(),
                wanted.noun(),
                wanted.containers()
            )));
        }
        Ok(container)
    }

    pub fn of(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(Error::Input(format!(
                "the file is larger than the limit of {} MiB; compress, shrink or split it",
                MAX_FILE_BYTES >> 20
            )));
        }
        Self::supported(bytes).ok_or_else(|| refusal(bytes))
    }

    fn supported(bytes: &[u8]) -> Option<Self> {
        let at = |offset, magic: &[u8]| has(bytes, offset, magic);
        let audio = id3::skip(bytes);
        // Two letters alone would match text, so the size of the header has to be a known one.
        let bmp_header = |size| at(14, &[size, 0, 0, 0]);
        Some(if at(0, b"\xff\xd8\xff") {
            Self::Jpeg
        } else if at(0, b"\x89PNG\r\n\x1a\n") {
            Self::Png
        } else if at(0, b"RIFF") && at(8, b"WEBP") {
            Self::WebP
        } else if at(0, b"GIF87a") || at(0, b"GIF89a") {
            Self::Gif
        } else if at(0, b"BM") && [12, 40, 52, 56, 64, 108, 124].into_iter().any(bmp_header) {
            Self::Bmp
        } else if (at(0, b"RIFF") || at(0, b"RF64")) && at(8, b"WAVE") {
            Self::Wav
        } else if at(0, b"OggS") && foreign_ogg(bytes).is_none() {
            Self::Ogg
        } else if audio.starts_with(b"fLaC") {
            Self::Flac
        } else if match mpeg_layer(audio) {
            Some(layer) => layer == MpegLayer::Three,
            // A stream that was cut and then tagged starts in the middle of a frame.
            None => audio.len() < bytes.len(),
        } {
            Self::Mp3
        } else {
            return None;
        })
    }
}

/// Goes by content, never by name. The error names a format that cannot be read.
pub fn identify(bytes: &[u8]) -> Result<Format> {
    Container::of(bytes).map(Container::format)
}

fn has(bytes: &[u8], offset: usize, magic: &[u8]) -> bool {
    bytes.get(offset..offset + magic.len()) == Some(magic)
}

#[derive(PartialEq)]
enum MpegLayer {
    Aac,
    Two,
    Three,
}

fn mpeg_layer(bytes: &[u8]) -> Option<MpegLayer> {
    let [0xff, second @ 0xe0..=0xff, ..] = *bytes else {
        return None;
    };
    match second >> 1 & 3 {
        0 => Some(MpegLayer::Aac),
        1 => Some(MpegLayer::Three),
        2 => Some(MpegLayer::Two),
        // Layer I is out of use, and its header is also how UTF-16 text starts.
        _ => None,
    }
}

/// A format's name, and what it can be converted to if that is only one of the two.
type Foreign = (&'static str, Option<Format>);

const VIDEO: Foreign = ("video", None);

fn foreign_ogg(bytes: &[u8]) -> Option<Foreign> {
    // The first packet follows the page's header and its table of segments.
    let packet = 27 + usize::from(*bytes.get(26)?);
    let at = |magic: &[u8]| has(bytes, packet, magic);
    if at(b"OpusHead") {
        Some(("Ogg Opus", Some(Format::Sound)))
    } else if at(b"Speex") {
        Some(("Ogg Speex", Some(Format::Sound)))
    } else {
        (at(b"\x80theora") || at(b"fishead")).then_some(VIDEO)
    }
}

fn foreign(bytes: &[u8]) -> Option<Foreign> {
    let picture = |name| (name, Some(Format::Picture));
    let sound = |name| (name, Some(Format::Sound));
    let at = |offset, magic: &[u8]| has(bytes, offset, magic);
    let head = &bytes[..bytes.len().min(1024)];
    let mentions = |word: &[u8]| head.windows(word.len()).any(|window| window == word);
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head);
    let markup = text.trim_ascii_start().starts_with(b"<");
    Some(if at(4, b"ftyp") {
        match bytes.get(8..12)? {
            b"avif" | b"avis" => picture("AVIF"),
            b"mif1" | b"msf1" if mentions(b"avif") => picture("AVIF"),
            b"mif1" | b"msf1" | [b'h', b'e', ..] => picture("HEIC/HEIF"),
            b"crx " => picture("camera raw"),
            b"M4A " | b"M4B " | b"M4P " => sound("M4A"),
            _ => ("MP4 or QuickTime video or sound", None),
        }
    } else if at(0, b"OggS") {
        foreign_ogg(bytes)?
    } else if at(0, b"II*\0") || at(0, b"MM\0*") || at(0, b"II+\0") || at(0, b"MM\0+") {
        picture("TIFF or camera raw")
    } else if at(0, b"\xff\x0a") || at(4, b"JXL ") {
        picture("JPEG XL")
    } else if at(4, b"jP  ") {
        picture("JPEG 2000")
    } else if at(0, b"8BPS") {
        picture("Photoshop")
    } else if at(0, b"%PDF") {
        picture("PDF")
    } else if markup && (mentions(b"<html") || mentions(b"<!DOCTYPE html")) {
        ("HTML", None)
    } else if markup && mentions(b"<svg") {
        picture("SVG")
    } else if at(0, b"\x1a\x45\xdf\xa3") {
        ("WebM or Matroska video or sound", None)
    } else if at(8, b"AVI ") || at(0, b"FLV\x01") || at(0, b"\0\0\x01\xba") {
        VIDEO
    } else if at(0, b"FORM") && at(8, b"AIF") {
        sound("AIFF")
    } else if at(0, b"caff") {
        sound("CAF")
    } else if at(0, b"#!AMR") {
        sound("AMR")
    } else {
        match mpeg_layer(id3::skip(bytes))? {
            MpegLayer::Aac => sound("AAC"),
            _ => sound("MP2"),
        }
    })
}

fn refusal(bytes: &[u8]) -> Error {
    let either = format!(
        "give a picture as {}, or sound as {}",
        Format::Picture.containers(),
        Format::Sound.containers()
    );
    Error::Input(match foreign(bytes) {
        Some((name, Some(format))) => format!(
            "the file is {name}, which cannot be decoded; convert it to {}",
            format.containers()
        ),
        Some((name, None)) => format!("the file is {name}, which cannot be decoded; {either}"),
        None if bytes.is_empty() => format!("the file is empty; {either}"),
        None => format!("the file is in no known format of pictures or sound; {either}"),
    })
}
