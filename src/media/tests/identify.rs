use super::*;
use crate::{Format, MAX_FILE_BYTES, Picture, Sound, identify};

#[test]
fn every_fixture_is_told_by_its_content() {
    for name in picture_names() {
        assert_eq!(identify(&fixture(&name)).unwrap(), Format::Picture);
    }
    for name in names("sounds") {
        assert_eq!(identify(&fixture(&name)).unwrap(), Format::Sound);
    }
}

#[test]
fn other_formats_are_named_with_the_ones_that_work() {
    let opus = [&b"OggS"[..], &[0; 22], b"\x01\x13OpusHead"].concat();
    let files: [(&[u8], _, _); _] = [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC", "JPEG"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif", "AVIF", "JPEG"),
        (b"\0\0\0\x18ftypM4A \0\0\0\0", "M4A", "WAV"),
        (b"\0\0\0\x18ftypisom\0\0\0\0", "video", "WAV"),
        (b"\x1a\x45\xdf\xa3", "WebM", "WAV"),
        (b"II*\0\x08\0\0\0", "TIFF", "JPEG"),
        (b"<?xml version=\"1.0\"?>\n<svg>", "SVG", "PNG"),
        (b"%PDF-1.7", "PDF", "PNG"),
        (b"\xff\xf1\x50\x80", "AAC", "MP3"),
        (&opus, "Opus", "Vorbis"),
        (b"", "empty", "JPEG"),
        (b"BMW makes cars and motorcycles", "no known", "WAV"),
        (b"\xff\xfeH\0i\0", "no known", "JPEG"),
    ];
    for (file, name, remedy) in files {
        assert_refused(identify(file), name);
        assert_refused(identify(file), remedy);
    }
}

#[test]
fn a_picture_is_no_sound_and_a_sound_no_picture() {
    let (png, wav) = (fixture("pictures/rgb.png"), fixture("sounds/u8-50.wav"));
    assert_refused(Sound::decode(&png, 1), "holds a picture, not sound");
    assert_refused(Picture::decode(&wav), "holds sound, not a picture");
}

#[test]
fn a_file_past_the_limit_is_refused() {
    assert_refused(identify(&vec![0; MAX_FILE_BYTES + 1]), "256 MiB");
}
