//! A model of random weights that exists only in memory.

use kiln_base::{Error, Result};
use memmap2::MmapMut;

use super::{Gguf, MAX_DIMS, Metadata, Part, Tensor, TensorInfo};
use crate::quant::Encoder;

/// The weights repeat after this many. The large prime factor makes neighbouring rows and experts
/// differ.
const PERIOD: usize = 1021 * 256;

impl Gguf {
    /// Builds a model with random weights. Tensors of one format share their bytes, so this takes
    /// as much memory as the largest of each. A backend makes a copy of every one, as it does of a
    /// file's.
    pub fn synthetic(metadata: Metadata, infos: &[TensorInfo]) -> Result<Self> {
        let mut rng = fastrand::Rng::with_seed(0);
        let weights: Vec<_> = (0..PERIOD).map(|_| 0.1 * (rng.f32() - 0.5)).collect();
        let mut gguf = Self {
            metadata,
            tensors: Vec::new(),
            by_name: Default::default(),
            parts: Vec::new(),
        };
        for encoder in Encoder::all() {
            let own = infos.iter().filter(|info| info.format == encoder.format);
            let Some(bytes) = own.clone().map(TensorInfo::bytes).max() else {
                continue;
            };
            for info in own {
                let mut dims = [1; MAX_DIMS];
                dims[..info.dims.len()].copy_from_slice(&info.dims);
                gguf.by_name.insert(info.name.clone(), gguf.tensors.len());
                gguf.tensors.push(Tensor {
                    name: info.name.clone(),
                    dims,
                    format: info.format,
                    striping: None,
                    part: gguf.parts.len(),
                    offset: 0,
                    len: info.bytes(),
                });
            }
            let mut period = vec![0; encoder.format.bytes(PERIOD)];
            encoder.encode(&weights, &mut period);
            let no_memory =
                |_| Error::Device("the model does not fit in memory; take a smaller one".into());
            let mut map = MmapMut::map_anon(bytes).map_err(no_memory)?;
            for chunk in map.chunks_mut(period.len()) {
                chunk.copy_from_slice(&period[..chunk.len()]);
            }
            let map = map.make_read_only().map_err(no_memory)?.into();
            gguf.parts
                .push(Part::mapped("random weights".into(), map, 0));
        }
        Ok(gguf)
    }
}

#[test]
fn weights_survive_being_released() {
    let format = &crate::quant::Q8_0;
    let info = TensorInfo {
        name: "w".into(),
        dims: vec![256, 2000],
        format,
    };
    let gguf = Gguf::synthetic(Metadata::default(), &[info]).unwrap();
    let (data, mut weights) = (gguf.data(&gguf.tensors[0]), vec![0.0; 256 * 2000]);
    gguf.release(data);
    format.decode(data, &mut weights);
    // A uniform distribution 0.1 wide has a variance of 1/1200.
    let variance = weights.iter().map(|w| w * w).sum::<f32>() / weights.len() as f32;
    assert!((variance * 1200.0 - 1.0).abs() < 0.02);
}
