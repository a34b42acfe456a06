//! Collects an importance matrix. An error in a weight reaches the output multiplied by that
//! column's input, so the sum of the squared inputs is what the error costs.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};

use kiln_base::{Error, Result, quoted};
use kiln_cpu::{CpuDevice, CpuOptions, Watcher};
use kiln_engine::compile::Compiled;
use kiln_engine::runtime::{Feed, Runtime, Sizes};
use kiln_ir::{Value, Weight};
use kiln_store::quantize::imatrix::{ActivationStats, ImatrixData};

/// The activation statistics of each tensor, which the backend's watchers write.
#[derive(Clone, Default)]
struct Tallies(Arc<Mutex<BTreeMap<String, ActivationStats>>>);

pub struct Collector {
    runtime: Runtime,
    tallies: Tallies,
    chunks: usize,
}

impl Collector {
    /// `model` must not be fused, or the inputs of its products would never reach memory.
    pub fn load(model: &Compiled, sizes: &Sizes, threads: usize) -> Result<Self> {
        let tallies = Tallies::default();
        let runtime = Runtime::load_with(model, sizes, |program, weights, capacity| {
            let mut cpu = CpuDevice::new(CpuOptions::with_threads(threads))
                .load(program, weights, capacity)?;
            // The parts of a fused projection are one tensor, which meets its input once.
            let mut seen = HashSet::<(String, Value)>::new();
            cpu.watch(|weight, input| {
                let is_new = seen.insert((weight.tensor.clone(), input));
                let dims = model.gguf.tensor(&weight.tensor)?.dims;
                (is_new && dims[0] == weight.cols).then(|| tallies.watcher(weight, dims))
            });
            Ok(Box::new(cpu))
        })?;
        Ok(Self {
            runtime,
            tallies,
            chunks: 0,
        })
    }

    pub fn chunk_len(&self) -> usize {
        self.runtime.context()
    }

    pub fn read(&mut self, chunk: &[u32]) -> Result<()> {
        let mut sequence = self.runtime.begin()?;
        // The end of the last layer runs only for the tokens whose logits are wanted.
        let feed = Feed::new(&mut sequence, chunk, chunk.len());
        self.runtime.feed(feed, |_| Ok(()))?;
        self.runtime.end(sequence);
        self.chunks += 1;

        let tallies = self.tallies.lock();
        let is_broken =
            |tally: &ActivationStats| tally.sums.iter().any(|&sum| !(sum as f32).is_finite());
        match tallies.iter().find(|(_, tally)| is_broken(tally)) {
            Some((name, _)) => Err(Error::Corrupt(format!(
                "the input of {} is NaN or infinite, so the model is damaged",
                quoted(name)
            ))),
            None => Ok(()),
        }
    }

    pub fn finish(self) -> ImatrixData {
        ImatrixData {
            tallies: std::mem::take(&mut self.tallies.lock()),
            chunks: self.chunks,
            chunk_len: self.chunk_len(),
        }
    }
}

impl Tallies {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, ActivationStats>> {
        self.0.lock().expect("no watcher panics")
    }

    fn watcher(&self, weight: &Weight, [cols, rows, stack, stacks]: [usize; 4]) -> Watcher {
        let tally = ActivationStats {
            sums: vec![0.0; cols * stack * stacks],
            counts: vec![0.0; stack * stacks],
        };
        self.lock().insert(weight.tensor.clone(), tally);
        let (tallies, weight) = (self.clone(), weight.clone());
        Box::new(move |matrix, input| {
            // The graph may cut the tensor into other matrices than the file does.
            let matrix = weight.source_row(matrix, 0) / rows;
            if let Some(ActivationStats { sums, counts }) = tallies.lock().get_mut(&weight.tensor) {
                counts[matrix] += 1.0;
                for (sum, &x) in sums[matrix * cols..].iter_mut().zip(input) {
                    *sum += f64::from(x).powi(2);
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use kiln_engine::models::Output;
    use kiln_formats::gguf::Gguf;
    use kiln_text::{EncodeOptions, Tokenizer};

    use super::*;

    #[test]
    fn dense_layers_and_experts_get_what_llama_imatrix_gives_them() {
        let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
        let model = Compiled::new(Gguf::open(&data.join("zoo/mixtral.gguf")).unwrap(), false);
        let model = model.unwrap().with_signature(Output::Embeddings).unwrap();
        let tokenizer = Tokenizer::new(&model.metadata, None).unwrap();
        let text = std::fs::read(data.join("calibration/text.txt")).unwrap();
        let text = kiln_base::encoding::decode_user_file(&text).unwrap();
        let options = EncodeOptions {
            add_special: true,
            parse_special: false,
        };
        let mut tokens = tokenizer.encode(text.as_bytes(), options).unwrap();
        let sizes = Sizes {
            context: Some(64),
            longest: None,
            step: kiln_ir::Bounds {
                tokens: 40,
                outputs: 40,
            },
            sequences: 1,
            pool: None,
            caps_context: false,
            cache_types: Default::default(),
        };
        let mut collector = Collector::load(&model, &sizes, 1).unwrap();
        for chunk in crate::cli::evaluate::chunks(&mut tokens, 64, tokenizer.bos()).unwrap() {
            collector.read(chunk).unwrap();
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("imatrix.gguf");
        collector
            .finish()
            .write(&path, Path::new("text.txt"))
            .unwrap();

        let [ours, theirs] = [path, data.join("calibration/mixtral.gguf")]
            .map(|path| Gguf::open_any(&path).unwrap());
        assert_eq!(ours.tensors().len(), 2 * 24);
        for tensor in ours.tensors() {
            let expected = theirs.tensor(&tensor.name).unwrap();
            assert_eq!(tensor.dims, expected.dims, "{}", tensor.name);
            let (actual, expected): (&[f32], &[f32]) = (
                bytemuck::cast_slice(ours.data(tensor)),
                bytemuck::cast_slice(theirs.data(expected)),
            );
            let miss: f32 = actual
                .iter()
                .zip(expected)
                .map(|(a, b)| (a - b).abs())
                .sum();
            assert!(
                miss < 0.01 * expected.iter().sum::<f32>(),
                "{}",
                tensor.name
            );
        }
    }
}
