//! What becomes of each flag of llama.cpp's that Kiln does not have under the same spelling.
//!
//! In these lists, a flag that ends in `=` takes a value, and one that ends in `?` may take a switch
//! such as `on` or `0`.

/// llama.cpp's single-dash flags and their long forms. clap would read each as several one-letter
/// flags.
#[rustfmt::skip]
pub const SPELLINGS: &[(&str, &str)] = &[
    ("-hf -hfr", "--hf-repo"),
    ("-dev", "--device"),
    ("-ngl", "--gpu-layers"),
    ("-ub", "--ubatch-size"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-tb", "--threads-batch"),
    ("-ts", "--tensor-split"),
    ("-ot", "--override-tensor"),
    ("-nr", "--no-repack"),
    ("-cmoe", "--cpu-moe"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-sys", "--system-prompt"),
    ("-jf", "--json-schema-file"),
    ("-rea", "--reasoning"),
    ("-sysf", "--system-prompt-file"),
    ("-md -hfd -hfrd --spec-draft-hf", "--model-draft"),
    ("-cram", "--cache-ram"),
    ("-mm", "--mmproj"),
    ("-np", "--parallel"),
    ("-to", "--timeout"),
    ("-cb", "--cont-batching"),
    ("-kvu", "--kv-unified"),
    ("-no-cnv", "--raw"),
];

/// Flags for what Kiln does anyway. They are dropped, unless a command has a use for one.
pub const IMPLIED: &str = "--jinja -st --single-turn --no-display-prompt --no-warmup --mmap --metrics \
    --no-context-shift --no-escape --ids --simple-io --no-perf --perf -kvo --kv-offload --repack \
    --op-offload --mmproj-auto --mmproj-offload --no-mmproj --no-mmproj-auto --prefill-assistant --models-autoload --cont-batching \
    --kv-unified --show-timings";

/// Flags that cannot change an answer. They are dropped with a notice, each group with its reason.
#[rustfmt::skip]
pub const HARMLESS: &[(&str, &str)] = &[
    ("-fa? --flash-attn?", "attention always runs that way"),
    ("--mlock --no-mmap -mmp= -dio --direct-io -ndio --no-direct-io -lm= --load-mode= -lzm= \
      --lazy-mode= --numa= --no-host --check-tensors --warmup",
        "Kiln lays the weights out as it loads them"),
    ("--prio= --prio-batch= --poll= --poll-batch= -C= --cpu-mask= -Cr= --cpu-range= --cpu-strict= \
      -Cb= --cpu-mask-batch= -Crb= --cpu-range-batch= --cpu-strict-batch=",
        "the system schedules the threads"),
    ("-mg= --main-gpu= -sm= --split-mode=",
        "the GPUs split by layer, and --device gpu:1,gpu:0 names them"),
    ("-fit? --fit? -fitt= --fit-target= -fitc= --fit-ctx=",
        "the model is fitted unless -ngl is given, within --vram-limit if that is"),
    ("-nkvo? --no-kv-offload? -ncffn= --n-cpu-ffn= --moe-cache-mib= --moe-cache-cpu-share=",
        "-ngl, --n-cpu-moe and -ot place the layers, and their cache follows them"),
    ("--swa-full -ctxcp= --ctx-checkpoints= --swa-checkpoints= -cms= --checkpoint-min-step= \
      -no-kvu --no-kv-unified --kv-unified-per-slot= --cache-idle-slots --no-cache-idle-slots \
      -sps= --slot-prompt-similarity= -dt= --defrag-thold= -nocb --no-cont-batching",
        "all requests share one paged cache, which takes its own checkpoints"),
    ("-bs --backend-sampling", "the device picks the likeliest tokens whenever that is enough"),
    ("-td= --threads-draft= -tbd= --threads-batch-draft= --spec-draft-threads= \
      --spec-draft-threads-batch= -devd= --device-draft= --spec-draft-device= -ngld= \
      --gpu-layers-draft= --n-gpu-layers-draft= --spec-draft-ngl= -ctkd= --cache-type-k-draft= \
      --spec-draft-type-k= -ctvd= --cache-type-v-draft= --spec-draft-type-v= -cd= --ctx-size-draft= \
      -otd= --override-tensor-draft= --spec-draft-override-tensor= -cmoed --cpu-moe-draft \
      --spec-draft-cpu-moe -ncmoed= --n-cpu-moe-draft= --spec-draft-n-cpu-moe= --spec-draft-n-ubatch= \
      --spec-draft-ncmoe= --prio-draft= --prio-batch-draft= --spec-draft-prio= --spec-draft-prio-batch= \
      --poll-draft= --poll-batch-draft= --spec-draft-poll= --spec-draft-poll-batch= -Cd= -Cbd= -Crd= \
      -Crbd= --cpu-mask-draft= --cpu-mask-batch-draft= --spec-draft-cpu-mask= \
      --spec-draft-cpu-mask-batch= --cpu-range-draft= --cpu-range-batch-draft= --spec-draft-cpu-range= \
      --spec-draft-cpu-range-batch= --cpu-strict-draft= --cpu-strict-batch-draft= \
      --spec-draft-cpu-strict= --spec-draft-cpu-strict-batch= \
      --spec-draft-backend-sampling --no-spec-draft-backend-sampling",
        "a draft model runs as the model does"),
    ("--draft-p-min= --spec-draft-p-min= --draft-p-split= --spec-draft-p-split= --spec-draft-sampling= \
      --spec-ngram-size-n= --spec-ngram-size-m= --spec-ngram-min-hits= --spec-ngram-mod-n-min= \
      --spec-ngram-mod-n-max= --spec-ngram-mod-n-match= --spec-ngram-simple-size-n= \
      --spec-ngram-simple-size-m= --spec-ngram-simple-min-hits= --spec-ngram-map-k-size-n= \
      --spec-ngram-map-k-size-m= --spec-ngram-map-k-min-hits= --spec-ngram-map-k4v-size-n= \
      --spec-ngram-map-k4v-size-m= --spec-ngram-map-k4v-min-hits= -lcs= --lookup-cache-static= -lcd= \
      --lookup-cache-dynamic= --spec-default",
        "--spec-type chooses what drafts, and the engine measures what pays"),
    ("--log-disable --log-colors? --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps \
      --log-jsonl --no-log-jsonl -lv= --verbosity= --log-verbosity= --verbose-prompt --progress \
      --log-prompts-dir=",
        "-v and --log-file steer the log"),
    ("-co? --color? -sp --special --display-prompt --no-show-timings -ptc= --print-token-count= -mli \
      --multiline-input",
        "a reply is printed as plain text"),
    ("--no-jinja", "the template is always Jinja"),
    ("-mmdev= --mmproj-device=", "a projector runs on the first GPU, unless --no-mmproj-offload"),
    ("--props --tags= --reuse-port --cors-methods= --cors-headers= --cors-credentials \
      --no-cors-credentials --ui-config= --webui-config= --ui-config-file= --webui-config-file= \
      --no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag --no-agent --models-memory-margin=",
        "the server has no such setting"),
];

/// Flags that Kiln refuses, each group with its remedy.
#[rustfmt::skip]
pub const REFUSED: &[(&str, &str)] = &[
    ("-cnv --conversation -i --interactive -if --interactive-first", "use `kiln chat`"),
    ("-hff= --hf-file=", "choose a file by its tag, as in owner/repo:Q4_K_M"),
    ("-hft= --hf-token=", "set HF_TOKEN"),
    ("-mu= --model-url=", "download the file and give its path"),
    ("-e --escape", "a prompt is taken as it is; write real line breaks, or use -f FILE"),
    ("--adaptive-target= --adaptive-decay=", "use --min-p or --mirostat"),
    ("--kl-divergence --kl-divergence-base=", "give the reference model itself, with --kl-against"),
    ("--keep-split", "`kiln quantize` joins the parts into one file; leave it out"),
    ("-mmu= --mmproj-url=", "download the file and give it with --mmproj"),
    ("--ssl-key-file= --ssl-cert-file=", "put the server behind a proxy that has TLS"),
];

/// Each cache type that Kiln has, after those that it stands in for. No type is wider than f16.
pub const CACHE_TYPES: &[(&str, &str)] = &[("iq4_nl q4_1 q5_0 q5_1", "q8_0"), ("bf16 f32", "f16")];

/// The variables, after `LLAMA_ARG_`, whose names are not their flags'.
#[rustfmt::skip]
pub const VARIABLES: &[(&str, &str)] = &[
    ("BATCH", "--batch-size"),
    ("UBATCH", "--ubatch-size"),
    ("N_PARALLEL", "--parallel"),
    ("ROPE_SCALING_TYPE", "--rope-scaling"),
    ("THINK", "--reasoning-format"),
    ("THINK_BUDGET", "--reasoning-budget"),
    ("THINK_BUDGET_MESSAGE", "--reasoning-budget-message"),
    ("ENDPOINT_METRICS", "--metrics"),
    ("ENDPOINT_PROPS", "--props"),
    ("ENDPOINT_SLOTS", "--slots"),
    ("CHECKPOINT_MIN_SPACING_NT", "--checkpoint-min-step"),
    ("SPEC_DRAFT_HF_REPO", "--model-draft"),
    ("SPEC_DRAFT_CACHE_TYPE_K", "--cache-type-k-draft"),
    ("SPEC_DRAFT_CACHE_TYPE_V", "--cache-type-v-draft"),
];

/// The values of a switch.
pub const ON: [&str; 4] = ["1", "on", "true", "enabled"];
pub const OFF: [&str; 4] = ["0", "off", "false", "disabled"];

/// Whether a flag takes a value.
#[derive(Clone, Copy, PartialEq)]
pub enum Arity {
    None,
    One,
    OptionalSwitch,
}

pub fn arity_in(list: &str, flag: &str) -> Option<Arity> {
    list.split_whitespace()
        .find_map(|known| match known.strip_prefix(flag)? {
            "" => Some(Arity::None),
            "=" => Some(Arity::One),
            "?" => Some(Arity::OptionalSwitch),
            _ => None,
        })
}

/// Finds the row of a table whose list has `flag`.
pub fn look_up(table: &[(&str, &'static str)], flag: &str) -> Option<(Arity, &'static str)> {
    table
        .iter()
        .find_map(|&(list, text)| Some((arity_in(list, flag)?, text)))
}
