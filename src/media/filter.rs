//! The filters of Pillow's `Image.resize`. The order of the floating-point operations is part of
//! the definition, since a last bit can change how a weight is rounded.

use std::f64::consts::PI;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    /// For each of `to` outputs, the first of the `from` inputs that it reads, and the weights from
    /// there on, which sum to one. They are also those of torch's antialiased interpolation.
    pub fn weights(self, from: usize, to: usize) -> Vec<(usize, Vec<f64>)> {
        let step = from as f64 / to as f64;
        // When shrinking, the filter widens so that it removes what the output cannot hold.
        let stretch = step.max(1.0);
        let (radius, squeeze) = (self.radius() * stretch, 1.0 / stretch);
        let window = |output| {
            let centre = (output as f64 + 0.5) * step;
            let first = (centre - radius + 0.5) as usize;
            let end = ((centre + radius + 0.5) as usize).min(from);
            let mut weights: Vec<f64> = (first..end)
                .map(|input| self.at((input as f64 - centre + 0.5) * squeeze))
                .collect();
            let sum: f64 = weights.iter().sum();
            weights.iter_mut().for_each(|weight| *weight /= sum);
            (first, weights)
        };
        (0..to).map(window).collect()
    }

    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, offset: f64) -> f64 {
        let x = offset.abs();
        let sinc = |x: f64| (x * PI).sin() / (x * PI);
        match self {
            _ if x >= self.radius() => 0.0,
            _ if x == 0.0 => 1.0,
            Self::Bilinear => 1.0 - x,
            // Keys' cubic, with a = -0.5.
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}
