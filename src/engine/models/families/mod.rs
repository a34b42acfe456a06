//! The model families, by their values of `general.architecture`.

mod apertus;
mod bert;
mod bitnet;
mod bloom;
mod cohere;
mod dbrx;
mod deepseek;
mod deepseek32;
mod deepseek4;
mod exaone4;
mod falcon;
mod falcon_h1;
mod gemma;
mod gemma3n;
mod gemma4;
mod glm;
mod glm5_next;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod granite;
mod hunyuan;
mod kimi_linear;
mod laguna;
mod lfm2;
mod llama;
mod llama4;
mod mamba;
mod mimo2;
mod minimax;
mod modern_bert;
mod muse_glimmer;
mod nemotron_h;
mod olmo2;
mod phi2;
mod qwen;
mod qwen3_next;
mod qwen4_exp;
mod seed_oss;
mod stablelm;
mod step35;

use kiln_base::{Error, Result, quoted};

use super::net::Net;

type BuildGraph = fn(&mut Net) -> Result<()>;

const FAMILIES: &[(&str, BuildGraph)] = &[
    ("apertus", apertus::apertus),
    ("bailingmoe3", kimi_linear::bailing_moe3),
    ("bert", bert::bert),
    ("bitnet", bitnet::bitnet),
    ("bloom", bloom::bloom),
    ("cohere2", cohere::cohere2),
    ("cohere2moe", cohere::cohere2_moe),
    ("command-r", cohere::command_r),
    ("dbrx", dbrx::dbrx),
    ("deepseek2", deepseek::deepseek2),
    ("deepseek32", deepseek32::deepseek32),
    ("deepseek4", deepseek4::deepseek4),
    ("ernie4_5", llama::llama),
    ("ernie4_5-moe", llama::llama),
    ("exaone4", exaone4::exaone4),
    ("falcon", falcon::falcon),
    ("falcon-h1", falcon_h1::falcon_h1),
    ("gemma", gemma::gemma),
    ("gemma-embedding", gemma::gemma3),
    ("gemma2", gemma::gemma2),
    ("gemma3", gemma::gemma3),
    ("gemma3n", gemma3n::gemma3n),
    ("gemma4", gemma4::gemma4),
    ("glm-dsa", deepseek32::glm_dsa),
    ("glm4", glm::glm4),
    ("glm4moe", glm::glm4_moe),
    ("glm4moelite", deepseek::deepseek2),
    ("glm5-next", glm5_next::glm5_next),
    ("glmocr", glm::glm4),
    ("gpt-oss", gpt_oss::gpt_oss),
    ("gpt2", gpt2::gpt2),
    ("gptneox", gpt_neox::gpt_neox),
    ("gptoss", gpt_oss::gpt_oss),
    ("granite", granite::granite),
    ("granitehybrid", granite::granite),
    ("granitemoe", granite::granite),
    ("hunyuan-dense", hunyuan::hunyuan),
    ("hunyuan-moe", hunyuan::hunyuan),
    ("jamba", mamba::jamba),
    ("kimi-linear", kimi_linear::kimi_linear),
    ("laguna", laguna::laguna),
    ("lfm2", lfm2::lfm2),
    ("lfm2moe", lfm2::lfm2),
    ("lfm3", lfm2::lfm3),
    ("llama", llama::llama),
    ("llama4", llama4::llama4),
    ("mamba", mamba::mamba),
    ("mamba2", mamba::mamba2),
    ("mimo2", mimo2::mimo2),
    ("minimax-m2", minimax::minimax_m2),
    ("minimax-m3", minimax::minimax_m3),
    ("mistral3", llama::llama),
    ("mistral4", deepseek::mistral4),
    ("modern-bert", modern_bert::modern_bert),
    ("mpnet", bert::mpnet),
    ("mpt", bloom::mpt),
    ("muse-glimmer", muse_glimmer::muse_glimmer),
    ("nemotron_h", nemotron_h::nemotron_h),
    ("nemotron_h_moe", nemotron_h::nemotron_h),
    ("nomic-bert", bert::nomic_bert),
    ("nomic-bert-moe", bert::nomic_bert_moe),
    ("olmo2", olmo2::olmo2),
    ("olmo3", olmo2::olmo2),
    ("olmoe", olmo2::olmoe),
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
    ("qwen4", qwen4_exp::qwen4_exp),
    ("qwen4exp", qwen4_exp::qwen4_exp),
    ("seed_oss", seed_oss::seed_oss),
    ("smollm3", llama::smollm3),
    ("stablelm", stablelm::stablelm),
    ("starcoder", gpt2::gpt2),
    ("starcoder2", gpt2::starcoder2),
    ("step35", step35::step35),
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
