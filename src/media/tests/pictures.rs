use super::*;
use crate::{Filter, Picture};

fn decode(name: &str) -> Picture {
    Picture::decode(&fixture(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}

#[test]
fn every_picture_has_pillows_pixels() {
    let mut wrong = Vec::new();
    for name in picture_names() {
        let difference = largest_difference(&decode(&name).rgb, &fixture(&format!("{name}.rgb")));
        if difference > 0.0 {
            wrong.push((name, difference));
        }
    }
    assert_eq!(wrong, []);
}

#[test]
fn a_rotated_jpeg_equals_the_upright_one() {
    let (rotated, upright) = (decode("pictures/sideways.jpg"), decode("pictures/rgb.png"));
    assert_eq!((rotated.width, rotated.height), (37, 21));
    assert!(largest_difference(&rotated.rgb, &upright.rgb) <= 4.0);
}

#[test]
fn a_quarter_turn_moves_every_pixel_of_a_picture_of_several_bands() {
    let (width, height) = (5, 70);
    let pixels = (0..height).flat_map(|y| (0..width).flat_map(move |x| [x, y, 0]));
    let picture = Picture {
        width: width.into(),
        height: height.into(),
        rgb: pixels.collect(),
    };
    let clockwise = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0";
    let turned = (0..width).flat_map(|x| (0..height).rev().flat_map(move |y| [x, y, 0]));
    assert!(picture.upright(Some(clockwise)).rgb.into_iter().eq(turned));
}

#[test]
fn resizing_gives_pillows_bytes() {
    let mut cases = 0;
    for name in names("resized") {
        let [width, height, to_width, to_height] = numbers(&name, "/")[..] else {
            continue;
        };
        let rgb = fixture(&format!("resized/{width}x{height}.rgb"));
        let picture = Picture { width, height, rgb };
        let resized = [Filter::Bilinear, Filter::Bicubic, Filter::Lanczos]
            .map(|filter| picture.resize(to_width, to_height, filter).rgb);
        assert!(resized.concat() == fixture(&name), "{name}");
        cases += 1;
    }
    assert_eq!(cases, 8);
}

#[test]
fn the_weights_are_those_of_torch() {
    for (name, filter) in [("bilinear", Filter::Bilinear), ("bicubic", Filter::Bicubic)] {
        for to in [5, 16] {
            let mut matrix = vec![0.0; to * 12];
            for (row, (first, weights)) in matrix.chunks_mut(12).zip(filter.weights(12, to)) {
                for (cell, weight) in row[first..].iter_mut().zip(weights) {
                    *cell = weight as f32;
                }
            }
            let expected = floats(&format!("resized/{name}-12-{to}.f32"));
            assert!(largest_difference(&matrix, &expected) < 1e-5);
        }
    }
}

#[test]
fn cropping_keeps_the_rectangle() {
    let picture = Picture {
        width: 3,
        height: 3,
        rgb: (0..27).collect(),
    };
    let cropped = picture.crop(2, 1, 1, 2);
    assert_eq!((cropped.width, cropped.height), (1, 2));
    assert_eq!(cropped.rgb, [15, 16, 17, 24, 25, 26]);
}

#[test]
fn a_huge_picture_is_refused_from_its_header() {
    let refuse = |name: &str, anchor: &[u8], offset: usize, size: &[u8]| {
        let mut file = fixture(&format!("pictures/{name}"));
        let anchor = file.windows(anchor.len()).position(|bytes| bytes == anchor);
        file[anchor.unwrap() + offset..][..size.len()].copy_from_slice(size);
        assert_refused(Picture::decode(&file), "scale it down");
    };
    for size in [[50_000, 50_000], [1, 1 << 28], [1 << 28, 1], [u32::MAX; 2]] {
        let size = size.map(u32::to_be_bytes);
        refuse("rgb.png", b"IHDR", 4, size.as_flattened());
    }
    refuse("baseline.jpg", b"\xff\xc0", 5, b"\xc3\x50\xc3\x50");
    refuse("progressive.jpg", b"\xff\xc2", 5, b"\xc3\x50\xc3\x50");
    refuse("transparent.gif", b"GIF", 6, b"\x50\xc3\x50\xc3");
    refuse("transparent.gif", b",\0\0\0\0", 5, b"\x50\xc3\x50\xc3");
    refuse("rgb.bmp", b"BM", 18, b"\x50\xc3\0\0\x50\xc3\0\0");
    refuse("rgb.bmp", b"BM", 18, b"\x01\0\0\0\0\0\0\x10");
    refuse("exif.webp", b"VP8X", 12, b"\x4f\xc3\0\x4f\xc3\0");
}
