//! The `Dense` modules of sentence-transformers, which project an embedding after pooling. Each is
//! a small checkpoint in a folder of its own.

use std::path::{Path, PathBuf};

use kiln_base::{Error, Result};
use kiln_formats::gguf::{Metadata, TensorInfo};

use super::checkpoint::{CONFIG, SafetensorsFiles, WeightFiles};
use super::config::Config;
use super::families::{DENSE_MODULES, Network};
use super::quantization::Quantization;
use super::transcode::TranscodeJob;
use super::{mapping, pooling};

pub struct Dense {
    folder: PathBuf,
    network: &'static Network,
    config: Config,
}

impl Dense {
    /// Reads the modules of the model in `folder`, whose hidden states have the given width.
    pub fn read_all(folder: &Path, architecture: &str, mut width: usize) -> Result<Vec<Self>> {
        let mut places = (DENSE_MODULES.iter()).filter(|(_, it)| it.architecture == architecture);
        let read = |path: String| {
            let place = places.next().filter(|(name, _)| *name == path);
            let (name, network) = place.ok_or_else(|| pooling::unsupported("module", "Dense"))?;
            let folder = folder.join(name);
            let mut config = Config::read(&folder.join(CONFIG))?;
            network.complete(&mut config)?;
            if config.count("in_features")? != width {
                return Err(config.invalid("in_features"));
            }
            width = config.count("out_features")?;
            let weights = folder.join(WeightFiles::Single.entry_file());
            if !weights.exists() {
                return Err(Error::Unsupported(format!(
                    "the checkpoint lacks {}; add it from the model's repository",
                    weights.display()
                )));
            }
            Ok(Self {
                folder,
                network,
                config,
            })
        };
        let paths = pooling::dense_folders(folder)?;
        paths.into_iter().map(read).collect()
    }

    pub fn describe(&self, metadata: &mut Metadata) -> Result<()> {
        self.network.describe(&self.config, metadata)
    }

    pub fn open(&self) -> Result<SafetensorsFiles> {
        SafetensorsFiles::open(&self.folder, Quantization::None)
    }

    pub fn jobs<'a>(
        &self,
        files: &'a SafetensorsFiles,
    ) -> Result<Vec<(TensorInfo, TranscodeJob<'a>)>> {
        mapping::jobs(self.network, &self.config, files, |_| true)
    }
}
