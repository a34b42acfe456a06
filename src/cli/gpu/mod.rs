//! The parts of the commands that exist only in a build with GPUs.

mod check;
mod shaders;
mod tuning;

use kiln_gpu::TierChoice;

pub use check::CheckArgs;
pub use shaders::ShaderArgs;
pub use tuning::{TuningArgs, tune};

#[derive(clap::Args)]
pub struct GpuArgs {
    /// The GPU's optional tiers: auto, all, none, a list of subgroups, f16, int8 and matrices, or a list such as no-matrices
    #[arg(long, value_name = "LIST", default_value = "auto")]
    pub gpu_features: TierChoice,
}
