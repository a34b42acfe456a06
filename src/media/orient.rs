//! Turns a picture as its EXIF data says.

use image::metadata::Orientation;

use crate::Picture;

/// The source rows that are transposed together, so that each line of the cache is fetched once.
const BAND: usize = 32;

impl Picture {
    /// EXIF data that cannot be read leaves the picture as it is, as it does in any viewer.
    pub(crate) fn upright(mut self, exif: Option<&[u8]>) -> Self {
        // Some writers copy JPEG's prefix into PNG and WebP.
        let exif = exif.map(|exif| exif.strip_prefix(b"Exif\0\0").unwrap_or(exif));
        let (transpose, mirror, flip) = match exif.and_then(Orientation::from_exif_chunk) {
            None | Some(Orientation::NoTransforms) => return self,
            Some(Orientation::FlipHorizontal) => (false, true, false),
            Some(Orientation::Rotate180) => (false, true, true),
            Some(Orientation::FlipVertical) => (false, false, true),
            Some(Orientation::Rotate90FlipH) => (true, false, false),
            Some(Orientation::Rotate90) => (true, true, false),
            Some(Orientation::Rotate270FlipH) => (true, true, true),
            Some(Orientation::Rotate270) => (true, false, true),
        };
        if transpose {
            self = self.transposed();
        }
        let mut rows = self.rgb.chunks_exact_mut(self.width * 3);
        while flip && let (Some(top), Some(bottom)) = (rows.next(), rows.next_back()) {
            top.swap_with_slice(bottom);
        }
        if mirror {
            for row in self.rgb.chunks_exact_mut(self.width * 3) {
                row.as_chunks_mut::<3>().0.reverse();
            }
        }
        self
    }

    fn transposed(&self) -> Self {
        let (width, height) = (self.height, self.width);
        let mut rgb = vec![0; self.rgb.len()];
        let bands = self.rgb.as_chunks::<3>().0.chunks(BAND * self.width);
        for (index, band) in bands.enumerate() {
            for (y, row) in rgb.as_chunks_mut().0.chunks_exact_mut(width).enumerate() {
                let column = band[y..].iter().step_by(self.width);
                for (to, from) in row[index * BAND..].iter_mut().zip(column) {
                    *to = *from;
                }
            }
        }
        Self { width, height, rgb }
    }
}
