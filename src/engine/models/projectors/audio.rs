//! From a sound to the steps of an audio encoder.
//!
//! Strided convolutions shorten the spectrogram before the transformer, whose positions are a step's
//! tokens. So a token has several rows in each convolution, one for each time and frequency that lies
//! under it, and the step gives the indices by which each row is unfolded from the rows before.

use std::ops::Range;
use std::sync::Arc;

use kiln_base::{Error, Result};
use kiln_ir::{FloatRows, Step, Unfold, Value};
use kiln_media::{MAX_SECONDS, SAMPLE_RATE, Sound, Spectrogram};

use super::file::{ProjectorFile, TowerTensor, bad_tensor};
use super::{Pass, Piece, Processed, Processor, give};
use crate::models::blocks::GROUPS;
use crate::models::net::Net;

const FRAMES: &str = "frames";
const PLACES: &str = "places";
const FREQUENCIES: &str = "frequencies";
const TABLE: &str = "a.position_embd.weight";

/// The samples from one frame to the next, in every family.
const HOP: usize = 160;
/// Every convolution has this many taps along each of its axes, and is padded by one.
const KERNEL: usize = 3;
const PADDING: f32 = -1.0;
const MAX_BINS: usize = 256;

/// A family's preprocessing.
#[derive(Clone)]
pub struct Audio {
    pub bins: usize,
    pub spectrogram: fn(&[f32], usize) -> Spectrogram,
    pub padding: Padding,
    /// The convolutions see nothing across the edges of a chunk of this many frames.
    pub chunk: usize,
    /// The chunks that attend to each other, and so form a step.
    pub chunks_per_pass: usize,
    /// Each convolution's stride.
    pub strides: &'static [usize],
    pub axes: Axes,
    /// How many tokens make one output.
    pub stack: usize,
    pub markers: Markers,
    pub transcription: Transcription,
    /// Further inputs of the graph, given the number of tokens.
    pub more_inputs: Option<Arc<dyn Fn(usize) -> Vec<FloatRows> + Send + Sync>>,
    pub(super) places: Option<TowerTensor>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Padding {
    /// The convolutions end where the sound does.
    None,
    /// Silence fills the last chunk, and gives tokens like the rest.
    Silence,
    /// Silence makes the sound at least this many samples long. Frames of zeros fill the last chunk,
    /// and give no tokens.
    ZeroFrames { least: usize },
}

/// The axes of the convolutions' kernels, outermost first.
#[derive(Clone, Copy, PartialEq)]
pub enum Axes {
    /// The frequencies are the channels.
    Time,
    TimeFrequency,
    FrequencyTime,
}

#[derive(Clone, Copy)]
pub struct Markers {
    /// What the chat template writes for a sound.
    pub placeholder: &'static str,
    pub open: &'static str,
    pub close: &'static str,
}

/// How a model is asked to write down what is said.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transcription {
    /// In words, through its chat template.
    Chat,
    /// It does nothing else, and names the language before the text.
    Qwen,
    /// By a control token after the user's turn.
    Voxtral,
}

/// The rows of one token before or after a convolution.
#[derive(Clone, Copy)]
struct Level {
    times: usize,
    frequencies: usize,
}

impl Audio {
    /// What the keys say, for a family like Whisper. Its file overrides the rest.
    pub fn read(net: &Net, markers: Markers) -> Result<Self> {
        let bins = net.source.count("num_mel_bins")?;
        if bins > MAX_BINS {
            return Err(net.source.bad_key("num_mel_bins", &format!("is {bins}")));
        }
        Ok(Self {
            bins,
            spectrogram: Spectrogram::whisper,
            padding: Padding::Silence,
            chunk: 30 * SAMPLE_RATE / HOP,
            chunks_per_pass: 1,
            strides: &[1, 2],
            axes: Axes::Time,
            stack: 1,
            markers,
            transcription: Transcription::Chat,
            more_inputs: None,
            places: None,
        })
    }

    /// The level that the convolution with this index reads.
    fn level(&self, index: usize) -> Level {
        let (before, after) = self.strides.split_at(index);
        Level {
            times: after.iter().product(),
            frequencies: match self.axes {
                Axes::Time => 1,
                _ => self.bins.div_ceil(before.iter().product()),
            },
        }
    }

    fn taps(&self) -> usize {
        match self.axes {
            Axes::Time => KERNEL,
            _ => KERNEL * KERNEL,
        }
    }

    fn frames_per_token(&self) -> usize {
        self.level(0).times
    }

    fn tokens_per_chunk(&self) -> usize {
        self.chunk.div_ceil(self.frames_per_token())
    }

    pub(super) fn pass_tokens(&self) -> usize {
        self.chunks_per_pass * self.tokens_per_chunk()
    }

    /// Starts the graph with the convolutions, and returns a row for each token. `layer` is given the
    /// index of a convolution and its unfolded input.
    pub fn subsample(
        &self,
        net: &mut Net,
        layer: impl Fn(&mut Net, usize, Value) -> Result<Value>,
    ) -> Result<Value> {
        let mut x = net.input(FRAMES, self.frames_per_token() * self.bins)?;
        let mut channels = self.bins / self.level(0).frequencies;
        for index in 0..self.strides.len() {
            let (level, taps) = (self.level(index + 1), self.taps());
            let indices = net.input(&taps_input(index), level.times * level.frequencies * taps)?;
            let unfolded = net.graph.add(Unfold {
                x,
                indices,
                channels,
                taps,
                interleaved: true,
            })?;
            x = layer(net, index, unfolded)?;
            channels = net.width(x);
        }
        if self.axes == Axes::Time {
            return Ok(x);
        }
        let taps = self.level(self.strides.len()).frequencies;
        let indices = net.input(FREQUENCIES, taps)?;
        Ok(net.graph.add(Unfold {
            x,
            indices,
            channels,
            taps,
            interleaved: self.axes == Axes::FrequencyTime,
        })?)
    }

    /// Adds the position embeddings, which start again in each chunk.
    pub fn add_places(&mut self, net: &mut Net, file: &ProjectorFile, x: Value) -> Result<Value> {
        net.source.tensor(TABLE)?;
        let table = file.tensor(TABLE)?;
        let (width, rows) = table.shape();
        if rows < self.tokens_per_chunk() {
            return Err(bad_tensor(TABLE, "is too short"));
        }
        self.places = Some(table);
        let places = net.input(PLACES, width)?;
        net.add(x, places)
    }

    pub(super) fn done(self) -> Result<Processor> {
        match self.tokens_per_chunk().is_multiple_of(self.stack) {
            true => Ok(Processor::Audio(self.into())),
            false => Err(Error::Corrupt(
                "the projector stacks an impossible number of frames".into(),
            )),
        }
    }

    fn tokens(&self, frames: usize) -> usize {
        let rest = (frames % self.chunk).div_ceil(self.frames_per_token());
        frames / self.chunk * self.tokens_per_chunk() + rest
    }

    pub(super) fn process(
        self: &Arc<Self>,
        bytes: &[u8],
        admit: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Processed> {
        let mut samples = Sound::decode(bytes, MAX_SECONDS)?.samples;
        let len = match self.padding {
            // This is enough for one frame.
            Padding::None => samples.len().max(2 * HOP),
            Padding::Silence => samples.len().next_multiple_of(self.chunk * HOP),
            Padding::ZeroFrames { least } => samples.len().max(least),
        };
        samples.resize(len, 0.0);
        // The last frame may be lost to the window, so this is at most the true number.
        admit(self.tokens(len / HOP - 1) / self.stack)?;
        let frames = Arc::new((self.spectrogram)(&samples, self.bins).frames);
        let (count, size) = (frames.len() / self.bins, self.chunk * self.chunks_per_pass);
        let pass = |first: usize| -> Pass {
            let (audio, frames) = (self.clone(), frames.clone());
            let own = first * self.bins..count.min(first + size) * self.bins;
            Box::new(move |blank| audio.step(&frames[own.clone()], blank))
        };
        Ok(Processed {
            layout: vec![
                Piece::Marker(self.markers.open.into()),
                Piece::Rows(self.tokens(count) / self.stack),
                Piece::Marker(self.markers.close.into()),
            ],
            passes: (0..count).step_by(size).map(pass).collect(),
            bytes: size_of_val(&frames[..]),
            grid_columns: None,
            is_span: false,
        })
    }

    fn step(&self, frames: &[f32], blank: &dyn Fn(usize) -> Step) -> Step {
        let count = frames.len() / self.bins;
        let tokens = self.tokens(count);
        let mut step = blank(tokens);
        step.outputs = (0..(tokens / self.stack) as u32).collect();
        step.floats
            .extend(self.more_inputs.iter().flat_map(|more| more(tokens)));
        let counting = |range: Range<usize>| range.map(|index| index as f32).collect();

        // A chunk need not fill its last token, so each starts at a token of its own.
        let token_len = self.frames_per_token() * self.bins;
        let mut spaced = vec![0.0; tokens * token_len];
        let places = spaced.chunks_mut(self.tokens_per_chunk() * token_len);
        for (place, chunk) in places.zip(frames.chunks(self.chunk * self.bins)) {
            place[..chunk.len()].copy_from_slice(chunk);
        }
        give(&mut step, FRAMES, tokens, spaced);

        let mut valid = if self.padding == Padding::None {
            count
        } else {
            self.chunk
        };
        for (index, &stride) in self.strides.iter().enumerate() {
            give(
                &mut step,
                &taps_input(index),
                tokens,
                self.tap_indices(index, tokens, valid),
            );
            valid = valid.div_ceil(stride);
        }
        if self.axes != Axes::Time {
            let frequencies = self.level(self.strides.len()).frequencies;
            give(
                &mut step,
                FREQUENCIES,
                tokens,
                counting(0..tokens * frequencies),
            );
        }
        if self.stack > 1 {
            give(&mut step, GROUPS, tokens / self.stack, counting(0..tokens));
        }
        if let Some(table) = &self.places {
            let mut numbers = vec![0.0; tokens * table.dims[0]];
            for (token, sum) in numbers.chunks_exact_mut(table.dims[0]).enumerate() {
                table.add_row(token % self.tokens_per_chunk(), 1.0, sum);
            }
            give(&mut step, PLACES, tokens, numbers);
        }
        step
    }

    /// The rows that each tap of a convolution reads, where a chunk's input has `valid` times.
    fn tap_indices(&self, index: usize, tokens: usize, valid: usize) -> Vec<f32> {
        let (from, to, stride) = (
            self.level(index),
            self.level(index + 1),
            self.strides[index],
        );
        let [chunk_from, chunk_to] = [from, to].map(|it| it.times * self.tokens_per_chunk());
        let source = |at: usize, tap: usize, len: usize| {
            (at * stride + tap)
                .checked_sub(KERNEL / 2)
                .filter(|&at| at < len)
        };
        let mut indices = Vec::new();
        for time in 0..tokens * to.times {
            for frequency in 0..to.frequencies {
                indices.extend((0..self.taps()).map(|tap| {
                    let (time_tap, frequency_tap) = match self.axes {
                        Axes::Time => (tap, KERNEL / 2),
                        Axes::TimeFrequency => (tap / KERNEL, tap % KERNEL),
                        Axes::FrequencyTime => (tap % KERNEL, tap / KERNEL),
                    };
                    let within = source(time % chunk_to, time_tap, valid);
                    let frequency = source(frequency, frequency_tap, from.frequencies);
                    within
                        .zip(frequency)
                        .map_or(PADDING, |(within, frequency)| {
                            ((time / chunk_to * chunk_from + within) * from.frequencies + frequency)
                                as f32
                        })
                }));
            }
        }
        indices
    }
}

fn taps_input(index: usize) -> String {
    format!("taps_{index}")
}
