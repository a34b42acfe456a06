//! A Stockham FFT of any length, which is quick if its prime factors are small. Whisper's 400 is
//! no power of two, and the crates that take such lengths are slow to compile.

use std::f64::consts::TAU;

type Complex = [f64; 2];

struct Stage {
    radix: usize,
    /// How many transforms are interleaved in its input.
    stride: usize,
    /// A matrix of `radix` by `radix` for each butterfly, with its twiddle factors multiplied in.
    matrices: Vec<Complex>,
}

pub struct Fft {
    stages: Vec<Stage>,
    values: Vec<Complex>,
    scratch: Vec<Complex>,
}

impl Fft {
    pub fn new(len: usize) -> Self {
        let mut stages = Vec::new();
        let mut rest = len;
        while let Some(radix) = (2..=rest).find(|&radix| rest.is_multiple_of(radix)) {
            let butterflies = rest / radix;
            let entry = |index: usize| {
                let (butterfly, row) = (index / (radix * radix), index / radix % radix);
                let input = butterfly + index % radix * butterflies;
                let (sin, cos) = (-TAU * (row * input) as f64 / rest as f64).sin_cos();
                [cos, sin]
            };
            stages.push(Stage {
                radix,
                stride: len / rest,
                matrices: (0..rest * radix).map(entry).collect(),
            });
            rest = butterflies;
        }
        Self {
            stages,
            values: vec![[0.0; 2]; len],
            scratch: vec![[0.0; 2]; len],
        }
    }

    /// The squared magnitudes of a real signal, which zeros extend to the transform's length.
    pub fn power(&mut self, signal: &[f64]) -> impl Iterator<Item = f64> {
        self.values.fill([0.0; 2]);
        for (value, &sample) in self.values.iter_mut().zip(signal) {
            value[0] = sample;
        }
        // Clips are often padded with long silence, whose transform is itself.
        if signal.iter().any(|&sample| sample != 0.0) {
            for stage in &self.stages {
                stage.run(&self.values, &mut self.scratch);
                std::mem::swap(&mut self.values, &mut self.scratch);
            }
        }
        self.values.iter().map(|[re, im]| re * re + im * im)
    }
}

impl Stage {
    fn run(&self, input: &[Complex], output: &mut [Complex]) {
        let Self { radix, stride, .. } = *self;
        let spacing = input.len() / radix;
        let matrices = self.matrices.chunks_exact(radix * radix);
        for (butterfly, matrix) in matrices.enumerate() {
            for row in 0..radix {
                let factors = &matrix[row * radix..][..radix];
                let sums = &mut output[(butterfly * radix + row) * stride..][..stride];
                for (lane, sum) in sums.iter_mut().enumerate() {
                    let (mut re, mut im) = (0.0, 0.0);
                    for (column, [cos, sin]) in factors.iter().enumerate() {
                        let [x, y] = input[butterfly * stride + column * spacing + lane];
                        re += x * cos - y * sin;
                        im += x * sin + y * cos;
                    }
                    *sum = [re, im];
                }
            }
        }
    }
}
