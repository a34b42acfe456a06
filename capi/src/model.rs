//! Loading a model, and what it does besides generating.

use std::ffi::c_char;

use kiln::{Device, Pooling};

use crate::arguments::{create, fill, free, given, parsed, put, text};
use crate::status::{Failure, Outcome, Status, guarded};

/// How a model is to be loaded.
pub struct Builder(kiln::ModelBuilder);

/// A loaded model. Requests that overlap in time are computed together.
pub struct Model(pub(crate) kiln::Model);

impl Builder {
    fn set(&mut self, name: &str, value: &str) -> Outcome {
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
            _ => {
                return Err(Failure::input(format!(
                    "{name:?} is not an option; kiln.h lists them"
                )));
            }
        };
        Ok(())
    }
}

fn pooling(name: &str) -> Outcome<Pooling> {
    match name {
        "mean" => Ok(Pooling::Mean),
        "cls" => Ok(Pooling::Cls),
        "last" => Ok(Pooling::Last),
        _ => Err(Failure::input(format!(
            "pooling cannot be {name:?}; use mean, cls or last"
        ))),
    }
}

fn device(name: &str) -> Outcome<Device> {
    match name {
        "auto" => Ok(Device::Auto),
        "cpu" => Ok(Device::Cpu),
        "gpu" => Ok(Device::Gpu(0)),
        _ => (name
            .strip_prefix("gpu:")
            .and_then(|index| index.parse().ok())
            .map(Device::Gpu))
        .ok_or_else(|| {
            Failure::input(format!(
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
    builder: *mut *mut Builder,
) -> Status {
    // SAFETY: the contract of the header.
    unsafe {
        create("builder", builder, || {
            Ok(Builder(kiln::Model::builder(text("name", name)?)))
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
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_builder_set(
    builder: Option<&mut Builder>,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        given("builder", builder)?.set(text("name", name)?, text("value", value)?)
    })
}

/// Frees a builder. Its models stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_builder_free(builder: *mut Builder) {
    // SAFETY: the contract of the header.
    unsafe { free(builder) }
}

/// Finds, compiles and loads a model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_load(
    builder: Option<&Builder>,
    model: *mut *mut Model,
) -> Status {
    let load = || Ok(Model(given("builder", builder)?.0.clone().load()?));
    // SAFETY: the contract of the header.
    unsafe { create("model", model, load) }
}

/// Unloads a model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_free(model: *mut Model) {
    // SAFETY: the contract of the header.
    unsafe { free(model) }
}

/// The most tokens of a prompt and its reply together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_context(model: Option<&Model>, tokens: *mut usize) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe { put("tokens", tokens, given("model", model)?.0.context()) })
}

/// The tokens of a text, with those that the model puts around it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_tokenize(
    model: Option<&Model>,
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
    model: Option<&Model>,
    tokens: *const u32,
    count: usize,
    output: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> Status {
    // SAFETY: the contract of the header.
    guarded(|| unsafe {
        let tokens = match count {
            0 => &[],
            _ => std::slice::from_raw_parts(
                given("tokens", (!tokens.is_null()).then_some(tokens))?,
                count,
            ),
        };
        let decoded = given("model", model)?.0.detokenize(tokens)? + "\0";
        fill(decoded.as_bytes(), output.cast(), capacity, length)
    })
}

/// The embedding of a text, scaled so that a dot product is a cosine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_embed(
    model: Option<&Model>,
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
