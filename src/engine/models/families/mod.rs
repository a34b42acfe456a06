//! The model families, by their values of `general.architecture`.

mod bert;
mod cohere;
mod dbrx;
mod deepseek;
mod falcon;
mod gemma;
mod gemma4;
mod glm;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod llama4;
mod mamba2;
mod olmo2;
mod phi2;
mod qwen;
mod qwen3_next;

use kiln_base::{Error, Result, quoted};

use super::net::Net;

type BuildGraph = fn(&mut Net) -> Result<()>;

const FAMILIES: &[(&str, BuildGraph)] = &[
    ("bert", bert::bert),
    ("cohere2", cohere::cohere2),
    ("command-r", cohere::command_r),
    ("dbrx", dbrx::dbrx),
    ("deepseek2", deepseek::deepseek2),
    ("falcon", falcon::falcon),
    ("gemma", gemma::gemma),
    ("gemma-embedding", gemma::gemma3),
    ("gemma2", gemma::gemma2),
    ("gemma3", gemma::gemma3),
    ("gemma4", gemma4::gemma4),
    ("glm4", glm::glm4),
    ("glm4moe", glm::glm4_moe),
    ("glm4moelite", deepseek::deepseek2),
    ("glmocr", glm::glm4),
    ("gpt-oss", gpt_oss::gpt_oss),
    ("gpt2", gpt2::gpt2),
    ("gptneox", gpt_neox::gpt_neox),
    ("gptoss", gpt_oss::gpt_oss),
    ("granite", granite::granite),
    ("granitehybrid", granite::granite),
    ("granitemoe", granite::granite),
    ("lfm2", lfm2::lfm2),
    ("llama", llama::llama),
    ("llama4", llama4::llama4),
    ("mamba2", mamba2::mamba2),
    ("mistral3", llama::llama),
    ("nomic-bert", bert::nomic_bert),
    ("olmo2", olmo2::olmo2),
    ("olmo3", olmo2::olmo2),
    ("phi2", phi2::phi2),
    ("phi3", llama::phi3),
    ("qwen2", qwen::qwen2),
    ("qwen25vl", qwen::qwen2),
    ("qwen2moe", qwen::qwen2),
    ("qwen2vl", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen35", qwen3_next::qwen35),
    ("qwen35moe", qwen3_next::qwen35),
    ("qwen3moe", qwen::qwen3),
    ("qwen3next", qwen3_next::qwen3_next),
    ("qwen3vl", qwen::qwen3_vl),
    ("qwen3vlmoe", qwen::qwen3_vl),
    ("smollm3", llama::smollm3),
    ("starcoder", gpt2::gpt2),
    ("starcoder2", gpt2::starcoder2),
];

pub fn find(architecture: &str) -> Result<BuildGraph> {
    let found = FAMILIES.iter().find(|(name, _)| *name == architecture);
    found.map(|(_, build)| *build).ok_or_else(|| {
        let known: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).collect();
        Error::Unsupported(format!(
            "the architecture {} is not supported; use a model of one of these: {}",
            quoted(architecture),
            known.join(", ")
        ))
    })
}
