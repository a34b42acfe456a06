//! The WGSL templates of the GPU backend. `kiln-gpu` specialises them and assembles them into
//! modules; its `wgsl.rs` describes the template syntax.
//!
//! The templates share a few terms:
//!
//! - A *block* is 32 columns of a weight matrix, and `col4` numbers a group of four columns.
//! - A *strip* is `LANES` rows of a weight matrix, stored interleaved.
//! - A *quad* is the four values in one vector: four rows of a strip, or four activations.
//! - A *level* is a quantised weight before its scale and offset are applied.
//! - An *octet* is eight columns.
//! - A *reduction group* is `REDUCE_WIDTH` neighbouring threads that reduce a value together.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

/// The text of one `.wgsl` file in this folder.
#[derive(Clone, Copy)]
pub struct Template {
    pub name: &'static str,
    pub text: &'static str,
}

/// Only the name is hashed: names are unique, and the text is long.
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
    ($($constant:ident = $name:literal;)*) => {
        $(pub const $constant: Template = Template {
            name: $name,
            text: include_str!(concat!($name, ".wgsl")),
        };)*

        pub const ALL: &[Template] = &[$($constant),*];
    };
}

templates! {
    ATTENTION = "attention";
    ATTENTION_COOP_MATRICES = "attention_coop_matrices";
    ATTENTION_MERGE = "attention_merge";
    ATTENTION_PARTS = "attention_parts";
    ATTENTION_TILE = "attention_tile";
    BRANCH = "branch";
    CODEBOOK = "codebook";
    CONV = "conv";
    ENTRY = "entry";
    EPILOGUE = "epilogue";
    GATHER = "gather";
    GEMM = "gemm";
    GEMM_BRANCH = "gemm_branch";
    GEMM_COOP_MATRICES = "gemm_coop_matrices";
    GEMM_INT8 = "gemm_int8";
    GEMM_REDUCE = "gemm_reduce";
    GEMM_ROW = "gemm_row";
    GEMV = "gemv";
    GEMV_BATCH = "gemv_batch";
    GEMV_BRANCH = "gemv_branch";
    GEMV_INPUT = "gemv_input";
    GEMV_INT8 = "gemv_int8";
    GEMV_SINGLE = "gemv_single";
    GEMV_UNIT = "gemv_unit";
    GIVEN_EXPERTS = "given_experts";
    GROUP_EXPERTS = "group_experts";
    HADAMARD = "hadamard";
    HALF = "half";
    HALF_TILE = "half_tile";
    INDEXER = "indexer";
    INDEXER_PICK = "indexer_pick";
    INDEXER_SCORE = "indexer_score";
    INT8 = "int8";
    KV_CACHE = "kv_cache";
    KV_CACHE_QUANTIZED = "kv_cache_quantized";
    MAP = "map";
    MATH = "math";
    MEAN = "mean";
    MOMENTS = "moments";
    NGRAM = "ngram";
    NORM = "norm";
    PAIRS = "pairs";
    PEAK = "peak";
    POOL = "pool";
    POSITIONS = "positions";
    PREFETCH = "prefetch";
    QUADS = "quads";
    QUANTIZE = "quantize";
    RECURRENCE = "recurrence";
    REDUCE = "reduce";
    ROUND = "round";
    ROUNDING = "rounding";
    ROUTE = "route";
    SEQUENCES = "sequences";
    SEQUENCE_OF = "sequence_of";
    SINKHORN = "sinkhorn";
    SORT_KEY = "sort_key";
    SPARSE_ATTENTION = "sparse_attention";
    SPARSE_MERGE = "sparse_merge";
    SPARSE_PARTS = "sparse_parts";
    STAGE = "stage";
    STRIPS = "strips";
    SUM_TILE = "sum_tile";
    TILES = "tiles";
    TOP_K = "top_k";
    TOP_K_GROUPS = "top_k_groups";
    UNFOLD = "unfold";
    WEIGHTS = "weights";
}
