//! Loading a model, and what it does besides generating.

use std::ffi::c_char;

use kiln::{CacheType, Device, Pooling};

use crate::arguments::{array, create, fill, free, given, parsed, put, text};
use crate::status::{CallError, CallResult, Status, guarded};

/// How a model is to be loaded.
pub struct BuilderHandle(kiln::ModelBuilder);

/// A loaded model. Requests that overlap in time are computed together.
pub struct ModelHandle(pub(crate) kiln::Model);

impl BuilderHandle {
    fn set(&mut self, name: &str, value: &str) -> CallResult {
        let (builder, count) = (self.0.clone(), || parsed(name, value, "a whole number"));
        self.0 = match name {
            "device" => builder.device(device(value)?),
            "threads" => builder.threads(count()?),
            "context" => builder.context(count()?),
            "gpu_layers" => builder.gpu_layers(count()?),
            "parallel" => builder.parallel(count()?),
            "embeddings" => builder.embeddings(parsed(name, value, "true or false")?),
            "pooling" => builder.pooling(pooling(value)?),
            "chat_template" => builder.chat_template(value),
            "mmproj" => builder.mmproj(value),
            "use_mmproj" => builder.use_mmproj(parsed(name, value, "true or false")?),
            "image_max_tokens" => builder.image_max_tokens(count()?),
            "draft_model" => builder.draft_model(value),
            "use_draft_head" => builder.use_draft_head(parsed(name, value, "true or false")?),
            "prompt_lookup" => builder.prompt_lookup(parsed(name, value, "true or false")?),
            "cache_type_k" => builder.cache_type_k(cache_type(name, value)?),
            "cache_type_v" => builder.cache_type_v(cache_type(name, value)?),
            _ => {
                return Err(CallError::input(format!(
                    "{name:?} is not an option; kiln.h lists them"
                )));
            }
        };
        Ok(())
    }
}

fn pooling(name: &str) -> CallResult<Pooling> {
    match name {
        "mean" => Ok(Pooling::Mean),
        "cls" => Ok(Pooling::Cls),
        "last" => Ok(Pooling::Last),
        _ => Err(CallError::input(format!(
            "pooling cannot be {name:?}; use mean, cls or last"
        ))),
    }
}

fn cache_type(option: &str, name: &str) -> CallResult<CacheType> {
    match name {
        "f16" => Ok(CacheType::F16),
        "q8_0" => Ok(CacheType::Q8_0),
        "q4_0" => Ok(CacheType::Q4_0),
        _ => Err(CallError::input(format!(
            "{option} cannot be {name:?}; use f16, q8_0 or q4_0"
        ))),
    }
}

fn device(name: &str) -> CallResult<Device> {
    match name {
        "auto" => Ok(Device::Auto),
        "cpu" => Ok(Device::Cpu),
        "gpu" => Ok(Device::Gpu(0)),
        _ => (name
            .strip_prefix("gpu:")
            .and_then(|index| index.parse().ok())
            .map(Device::Gpu))
        .ok_or_else(|| {
            CallError::input(format!(
                "device cannot be {name:?}; use auto, cpu, gpu or gpu:N"
            ))
        }),
    }
}

/// `name` is a GGUF file, a plan, a safetensors folder, a name in Ollama's store, or
/// owner/repo[:QUANT] on Hugging Face.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_builder_new(
    name: *const c_char,
    builder: *mut *mut BuilderHandle,
) -> Status {
    // SAFETY: the contract of the header.
    unsafe {
        create("builder", builder, || {
            Ok(BuilderHandle(kiln::Model::builder(text("name", name)?)))
        })
    }
}

/// Sets an option:
///
///   device          auto, cpu, gpu or gpu:N
///   threads         by default, one for each core
///   context         in tokens; by default the trained length, up to 32768
///   gpu_layers      how many of the last layers go to the GPU
///   parallel        the most replies computed at once; by default 8
///   embeddings      true lets a model that generates text embed it too
///   pooling         mean, cls or last, in place of the model's
///   chat_template   Jinja, in place of the model's
///   draft_model     a smaller model with the same vocabulary, for speculative decoding
///   use_draft_head  false neither downloads nor uses the model's own head for that
///   prompt_lookup   true speculates with drafts that are copied from earlier in the context
///   cache_type_k    how the KV cache stores keys: f16 (the default), q8_0 or q4_0
///   cache_type_v    the same for values
///
/// and for pictures and sound:
///
///   mmproj            the projector's file; by default the one stored with the model, or beside it
///   use_mmproj        false neither downloads nor uses a projector
///   image_max_tokens  a picture is scaled down to at most this many tokens
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_builder_set(
    builder: Option<&mut BuilderHandle>,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        given("builder", builder)?.set(text("name", name)?, text("value", value)?)
    })
}

/// Adds a LoRA adapter from a GGUF file. A scale of 1 applies it as it was trained.
/// kiln_model_load reports a wrong file or scale.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_builder_add_lora(
    builder: Option<&mut BuilderHandle>,
    path: *const c_char,
    scale: f32,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let builder = given("builder", builder)?;
        builder.0 = builder.0.clone().lora(text("path", path)?, scale);
        Ok(())
    })
}

/// Frees a builder. Its models stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_builder_free(builder: *mut BuilderHandle) {
    // SAFETY: the contract of the header.
    unsafe { free(builder) }
}

/// Finds, compiles and loads a model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_load(
    builder: Option<&BuilderHandle>,
    model: *mut *mut ModelHandle,
) -> Status {
    let load = || Ok(ModelHandle(given("builder", builder)?.0.clone().load()?));
    // SAFETY: the contract of the header.
    unsafe { create("model", model, load) }
}

/// Unloads a model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_free(model: *mut ModelHandle) {
    // SAFETY: the contract of the header.
    unsafe { free(model) }
}

/// The most tokens of a prompt and its reply together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_context(
    model: Option<&ModelHandle>,
    tokens: *mut usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe { put("tokens", tokens, given("model", model)?.0.context()) })
}

/// Whether it reads pictures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_supports_images(
    model: Option<&ModelHandle>,
    supports: *mut bool,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        put(
            "supports",
            supports,
            given("model", model)?.0.supports_images(),
        )
    })
}

/// Whether it reads sound.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_supports_audio(
    model: Option<&ModelHandle>,
    supports: *mut bool,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        put(
            "supports",
            supports,
            given("model", model)?.0.supports_audio(),
        )
    })
}

/// The tokens of a text, with those that the model puts around it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_tokenize(
    model: Option<&ModelHandle>,
    input: *const c_char,
    tokens: *mut u32,
    capacity: usize,
    length: *mut usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let ids = given("model", model)?.0.tokenize(text("input", input)?)?;
        fill(&ids, tokens, capacity, length)
    })
}

/// The text of `count` tokens. It ends with a NUL, which `length` includes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_detokenize(
    model: Option<&ModelHandle>,
    tokens: *const u32,
    count: usize,
    output: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let tokens = array("tokens", tokens, count)?;
        let decoded = given("model", model)?.0.detokenize(tokens)? + "\0";
        fill(decoded.as_bytes(), output.cast(), capacity, length)
    })
}

/// The embedding of a text, scaled so that a dot product is a cosine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_embed(
    model: Option<&ModelHandle>,
    input: *const c_char,
    vector: *mut f32,
    capacity: usize,
    length: *mut usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let rows = given("model", model)?.0.embed([text("input", input)?])?;
        fill(&rows[0], vector, capacity, length)
    })
}

/// A reranker's score for each of `count` documents, in their order. A higher score means that the
/// document answers the query better.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_rank(
    model: Option<&ModelHandle>,
    query: *const c_char,
    documents: *const *const c_char,
    count: usize,
    scores: *mut f32,
    capacity: usize,
    length: *mut usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let (model, query) = (given("model", model)?, text("query", query)?);
        let documents = (array("documents", documents, count)?.iter().enumerate())
            .map(|(index, &document)| text(&format!("document {index}"), document))
            .collect::<CallResult<Vec<_>>>()?;
        fill(&model.0.rank(query, documents)?, scores, capacity, length)
    })
}
