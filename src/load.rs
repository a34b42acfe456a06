//! Loads a model.

use kiln_engine::Defaults;
use kiln_text::sample;

pub type Presets = kiln_store::Presets<sample::Settings>;

pub fn defaults(presets: Presets) -> Defaults {
    Defaults {
        sampling: presets.sampling,
        max_tokens: presets.num_predict.and_then(|count| count.try_into().ok()),
        stop: presets.stop,
        system: presets.system.filter(|text| !text.is_empty()),
        context: presets.num_ctx,
        ..Defaults::default()
    }
}
