//! Decodes a picture to upright RGB, as transformers does with Pillow.

use std::io::Cursor;

use image::codecs::{bmp::BmpDecoder, gif::GifDecoder, png::PngDecoder, webp::WebPDecoder};
use image::{ImageDecoder, ImageError, ImageResult, Limits};
use kiln_base::{Error, Result};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions};

use crate::fault::{contain_panic, damaged, unsupported};
use crate::identify::{Container, Format};
use crate::{MAX_PIXELS, chunks};

/// The longest side that JPEG and GIF can state. It bounds the tables that resizing needs.
const MAX_SIDE: usize = 65_535;

/// What a PNG's text and colour profile may unpack to.
const MAX_METADATA_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Picture {
    pub width: usize,
    pub height: usize,
    /// Row by row, three bytes a pixel.
    pub rgb: Vec<u8>,
}

impl Picture {
    /// Applies the EXIF orientation, and puts transparent parts on white. An animation gives its
    /// first frame. Like Pillow, it ignores colour profiles.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let container = Container::expect(bytes, Format::Picture)?;
        contain_panic(container, || match container {
            Container::Jpeg => jpeg(bytes),
            Container::Png => png(bytes),
            Container::WebP => webp(bytes),
            Container::Gif => read(container, GifDecoder::new(Cursor::new(bytes))),
            _ => bmp(bytes),
        })
    }

    /// Panics unless the rectangle lies inside the picture.
    pub fn crop(&self, left: usize, top: usize, width: usize, height: usize) -> Self {
        assert!(left + width <= self.width && top + height <= self.height);
        let mut rgb = Vec::with_capacity(width * height * 3);
        for y in top..top + height {
            rgb.extend_from_slice(&self.rgb[(y * self.width + left) * 3..][..width * 3]);
        }
        Self { width, height, rgb }
    }
}

fn check_size(container: Container, width: usize, height: usize) -> Result<()> {
    if width == 0 || height == 0 {
        return Err(damaged(container));
    }
    if width.max(height) > MAX_SIDE || width * height > MAX_PIXELS {
        return Err(too_large(&format!("has {width} x {height} pixels")));
    }
    Ok(())
}

fn too_large(size: &str) -> Error {
    Error::Input(format!(
        "the picture {size}, and the limit is {} million pixels and {MAX_SIDE} a side; \
         scale it down",
        MAX_PIXELS / 1_000_000
    ))
}

fn jpeg(bytes: &[u8]) -> Result<Picture> {
    let fault = |error| match error {
        DecodeErrors::Unsupported(_) => unsupported(Container::Jpeg),
        _ => damaged(Container::Jpeg),
    };
    // Cameras and editors leave harmless oddities in the headers, so those are read leniently.
    let options = DecoderOptions::default()
        .set_strict_mode(false)
        .set_max_width(MAX_SIDE)
        .set_max_height(MAX_SIDE)
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers().map_err(fault)?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    check_size(Container::Jpeg, width, height)?;
    // Each block takes at least a bit, and there is at least one for each 128 pixels. A progressive
    // file that is shorter would fail only after all its coefficients were allocated.
    if bytes.len() < width * height / 1024 {
        return Err(damaged(Container::Jpeg));
    }
    decoder.set_options(options.set_strict_mode(true));
    let mut rgb = vec![0; width * height * 3];
    decoder.decode_into(&mut rgb).map_err(fault)?;
    Ok(Picture { width, height, rgb }.upright(decoder.exif().map(Vec::as_slice)))
}

fn png(bytes: &[u8]) -> Result<Picture> {
    // The decoder reads on to the pixels before it tells the size.
    if let Some(header) = chunks::png(bytes, b"IHDR")
        && let [width, height, ..] = header.rest.as_chunks().0
    {
        let side = |side: &[u8; 4]| u32::from_be_bytes(*side) as usize;
        check_size(Container::Png, side(width), side(height))?;
    }
    let decoder = PngDecoder::with_limits(Cursor::new(bytes), limits(MAX_METADATA_BYTES));
    if let Err(ImageError::Limits(_)) = decoder {
        return Err(Error::Input(format!(
            "the PNG file has more than {} MiB of metadata; export it without any",
            MAX_METADATA_BYTES >> 20
        )));
    }
    // The decoder misses EXIF that follows the pixels, which is where ImageMagick puts it.
    let exif = chunks::png(bytes, b"eXIf").and_then(|chunk| chunk.content());
    Ok(read(Container::Png, decoder)?.upright(exif))
}

fn webp(bytes: &[u8]) -> Result<Picture> {
    // The decoder makes up the end of a lossy stream that is a little short.
    if chunks::riff(bytes, b"VP8 ").is_some_and(|chunk| chunk.content().is_none()) {
        return Err(damaged(Container::WebP));
    }
    let exif = chunks::riff(bytes, b"EXIF").and_then(|chunk| chunk.content());
    Ok(read(Container::WebP, WebPDecoder::new(Cursor::new(bytes)))?.upright(exif))
}

fn bmp(bytes: &[u8]) -> Result<Picture> {
    // The decoder reports a very long side as damage. Only the oldest header has sides of 16 bits.
    if let [header, width, height, ..] = bytes[14..].as_chunks().0
        && u32::from_le_bytes(*header) >= 40
    {
        // A negative height means that the rows run from the top.
        let side = |side: &[u8; 4]| i32::from_le_bytes(*side).unsigned_abs() as usize;
        check_size(Container::Bmp, side(width), side(height))?;
    }
    read(Container::Bmp, BmpDecoder::new(Cursor::new(bytes)))
}

fn limits(bytes: u64) -> Limits {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(bytes);
    limits
}

fn read(container: Container, decoder: ImageResult<impl ImageDecoder>) -> Result<Picture> {
    let fault = |error| match error {
        ImageError::Limits(_) => too_large("is too large"),
        ImageError::Unsupported(_) => unsupported(container),
        _ => damaged(container),
    };
    let mut decoder = decoder.map_err(fault)?;
    let (width, height) = decoder.dimensions();
    let (width, height) = (width as usize, height as usize);
    check_size(container, width, height)?;
    // A GIF's frame has a size of its own, which may be larger than the picture's.
    let frame_limit = limits(4 * MAX_PIXELS as u64);
    decoder.set_limits(frame_limit).map_err(fault)?;
    let color = decoder.color_type();
    let channels = usize::from(color.channel_count());
    let pixel_bytes = usize::from(color.bytes_per_pixel());
    // Every conversion happens inside this one buffer.
    let count = width * height;
    let mut rgb = vec![0; count * pixel_bytes.max(3)];
    let decoded = &mut rgb[..count * pixel_bytes];
    decoder.read_image(decoded).map_err(fault)?;
    if pixel_bytes > channels {
        let high_byte = |sample| (u16::from_ne_bytes(sample) >> 8) as u8;
        convert(&mut rgb, count * channels, |sample| [high_byte(sample)]);
    }
    match channels {
        1 => convert(&mut rgb, count, |[grey]| [grey; 3]),
        2 => convert(&mut rgb, count, |[grey, alpha]| [on_white(grey, alpha); 3]),
        4 => convert(&mut rgb, count, |[r, g, b, a]| {
            [on_white(r, a), on_white(g, a), on_white(b, a)]
        }),
        _ => {}
    }
    rgb.truncate(count * 3);
    rgb.shrink_to_fit();
    Ok(Picture { width, height, rgb })
}

/// Maps `count` items in place, in the direction that overwrites none before it is read.
fn convert<const FROM: usize, const TO: usize>(
    bytes: &mut [u8],
    count: usize,
    map: impl Fn([u8; FROM]) -> [u8; TO],
) {
    for step in 0..count {
        let index = if TO > FROM { count - 1 - step } else { step };
        let item = map(bytes.as_chunks().0[index]);
        bytes.as_chunks_mut().0[index] = item;
    }
}

fn on_white(value: u8, alpha: u8) -> u8 {
    let darkness = u32::from(255 - value) * u32::from(alpha);
    255 - ((darkness + 127) / 255) as u8
}
