//! The WGSL templates of the GPU backend. `kiln-gpu` specialises and joins them.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

/// The text of one `.wgsl` file in this folder.
#[derive(Clone, Copy)]
pub struct Template {
    pub name: &'static str,
    pub text: &'static str,
}

/// Names are unique, which spares hashing the text.
impl std::hash::Hash for Template {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl PartialEq for Template {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Template {}

macro_rules! templates {
    ($($constant:ident = $name:literal;)*) => {$(
        pub const $constant: Template = Template {
            name: $name,
            text: include_str!(concat!($name, ".wgsl")),
        };
    )*};
}

templates! {
    ATTENTION = "attention";
    ATTENTION_MERGE = "attention_merge";
    BEST = "best";
    BEST_GROUPS = "best_groups";
    BYTES = "bytes";
    CACHE = "cache";
    CACHE_BLOCKS = "cache_blocks";
    CODEBOOK = "codebook";
    CONV = "conv";
    ENTRANTS = "entrants";
    ENTRY = "entry";
    FINISHED = "finished";
    GATHER = "gather";
    GEMM = "gemm";
    GEMM_BYTES = "gemm_bytes";
    GEMM_JOIN = "gemm_join";
    GEMM_MATRICES = "gemm_matrices";
    GEMM_PIECE = "gemm_piece";
    GEMV = "gemv";
    GEMV_INPUT = "gemv_input";
    GEMV_PIECE = "gemv_piece";
    GEMV_WEIGHT = "gemv_weight";
    GROUP_EXPERTS = "group_experts";
    MAP = "map";
    MATH = "math";
    MOMENTS = "moments";
    NORM = "norm";
    PAIRS = "pairs";
    PEAK = "peak";
    PIECE = "piece";
    QUADS = "quads";
    QUANTIZE = "quantize";
    RECURRENCE = "recurrence";
    ROUTE = "route";
    SEQUENCES = "sequences";
    STAGE = "stage";
    STRIPS = "strips";
    TEAMS = "teams";
    TILES = "tiles";
    WEIGHTS = "weights";
}
