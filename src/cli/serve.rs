//! `kiln serve`

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use kiln_base::{Error, Result, files};
use kiln_engine::models;
use kiln_server::{
    AccessOptions, CatalogEntry, KeepAlive, ModelLoader, PendingModel, RegistryOptions,
    ServerOptions, SettingNames,
};

use super::batch_args::BatchArgs;
use super::engine_args::EngineArgs;
use super::lora_args::LoraArgs;
use super::options::between;
use super::override_args::OverrideArgs;
use super::progress::Bars;
use super::{Failure, Outcome};
use crate::load::{self, ModelSource};

#[derive(clap::Args)]
pub struct ServeCommand {
    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value = "8080")]
    port: u16,
    /// Start every path with this, such as /kiln
    #[arg(long, value_name = "PATH", value_parser = path_prefix)]
    api_prefix: Option<String>,
    /// Clients must send this key, or one of several with commas between [env: KILN_API_KEY]
    #[arg(
        long,
        value_name = "KEY",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    api_key: Vec<String>,
    /// The same from a file, with a key on each line
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Sites whose pages may call the server: origins such as https://example.com, localhost, or *
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',')]
    cors_origins: Vec<String>,
    /// Other names for a server on loopback, such as a proxy's, or *
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// Let clients download models, with /api/pull
    #[arg(long)]
    allow_pull: bool,
    /// Let clients save and restore slots, as files in this folder
    #[arg(long, value_name = "FOLDER")]
    slot_save_path: Option<PathBuf>,
    /// Do not list the slots at /slots
    #[arg(long, overrides_with = "slots")]
    no_slots: bool,
    #[arg(long, hide = true)]
    slots: bool,
    /// Serve no chat page
    #[arg(long, alias = "no-webui")]
    no_ui: bool,
    /// The most models in memory at once; 0 is as many as fit
    #[arg(long, value_name = "N", default_value = "4", value_parser = between(0, 1024))]
    models_max: usize,
    /// Unload a model that is idle for this long; -1 never does [default: 300, or -1 for one MODEL]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    sleep_idle_seconds: Option<f64>,
    /// How long to wait for a client that sends or reads nothing, or a busy model to make room (also -to)
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    timeout: Duration,
    /// How long a stream may be silent before it gets a ping
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    #[arg(allow_negative_numbers = true)]
    sse_ping_interval: Duration,
    /// How long running requests may go on after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    drain_timeout: Duration,
    /// Kiln always works as these flags of llama.cpp's ask.
    #[arg(long, hide = true, aliases = ["cont-batching", "kv-unified", "cache-prompt", "webui", "ui"])]
    always: bool,
    /// These tune what needs no tuning here.
    #[arg(
        long,
        hide = true,
        alias = "threads-http",
        allow_negative_numbers = true
    )]
    cache_reuse: Option<i64>,
    #[command(flatten)]
    models: Models,
}

#[derive(clap::Args)]
struct Models {
    /// GGUF files, plans, safetensors folders, owner/repo[:QUANT], or Ollama's names [default: all of `kiln list`]
    #[arg(value_name = "MODEL")]
    positional: Vec<OsString>,
    /// The same as MODEL
    #[arg(short, long, value_name = "MODEL")]
    model: Vec<OsString>,
    /// A model on Hugging Face, even if a file has that name (also -hf)
    #[arg(long, value_name = "OWNER/REPO")]
    hf_repo: Vec<OsString>,
    /// What clients call each model, in order [default: its name, or its file's]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    alias: Vec<String>,
    #[command(flatten)]
    lora: LoraArgs,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    batch: BatchArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

/// What the server's messages call its settings.
const FLAGS: SettingNames = SettingNames {
    host: "--host",
    port: "--port",
    api_key: "--api-key or KILN_API_KEY",
    allowed_origins: "--cors-origins",
    allowed_hosts: "--allow-host",
    allow_pull: "--allow-pull",
    drain_timeout: "--drain-timeout",
    alias: "--alias",
    no_slots: "--no-slots",
    slot_folder: "--slot-save-path",
    chat_template: "--chat-template-file",
};

/// A year in seconds, which is as good as never and far from any overflow.
const A_YEAR: f64 = 365.0 * 24.0 * 3600.0;

fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(-1.0) => Ok(Duration::from_secs_f64(A_YEAR)),
        Ok(seconds @ 0.001..=A_YEAR) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("use a number of seconds over 0"),
    }
}

fn path_prefix(text: &str) -> Result<String, &'static str> {
    let is_plain = |part: &str| {
        part.bytes()
            .all(|b| b.is_ascii_alphanumeric() || b"-._~".contains(&b))
    };
    let parts = text.split('/').filter(|part| !part.is_empty());
    (parts
        .map(|part| is_plain(part).then(|| format!("/{part}")))
        .collect::<Option<_>>())
    .ok_or("use letters, digits, slashes and -._~")
}

/// Once glibc has freed a large block, it keeps later ones of that size in each thread's arena. A few
/// large requests would then hold their memory for good, many times over.
fn return_large_blocks() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for setting in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it takes no pointer, and no other thread is allocating much yet.
        unsafe { libc::mallopt(setting, 2 << 20) };
    }
}

impl ServeCommand {
    pub fn run(self) -> Outcome {
        self.models.check()?;
        if let Some(folder) = &self.slot_save_path {
            folder.read_dir().map_err(Error::io("open", folder))?;
        }
        // The engine finds out that a file has changed, and fails only that model.
        files::survive_truncation();
        return_large_blocks();
        let options = ServerOptions {
            access: AccessOptions {
                keys: self.keys()?,
                origins: self.cors_origins,
                hosts: self.allow_host,
            },
            host: self.host,
            port: self.port,
            path_prefix: self.api_prefix.unwrap_or_default(),
            lists_slots: !self.no_slots,
            slot_folder: self.slot_save_path,
            models: RegistryOptions {
                max_loaded: if self.models_max == 0 {
                    usize::MAX
                } else {
                    self.models_max
                },
                keep_alive: self.sleep_idle_seconds.map(KeepAlive::from_seconds),
                is_context_fixed: self.models.engine.fixes_context(),
                max_waiting: self.models.batch.most_requests(),
                swap_timeout: self.timeout,
            },
            timeout: self.timeout,
            ping_interval: self.sse_ping_interval,
            drain_timeout: self.drain_timeout,
            allow_pull: self.allow_pull,
            page: !self.no_ui,
            remedies: super::remedy::with_flags,
            setting_names: &FLAGS,
        };
        Ok(kiln_server::serve(options, self.models)?)
    }

    /// Collects the API keys. An empty key or key file is an error, so that it cannot leave the
    /// server open.
    fn keys(&self) -> Outcome<Vec<String>> {
        let mut keys = self.api_key.clone();
        if let Some(path) = &self.api_key_file {
            let text = kiln_base::encoding::decode_user_file(&files::read_text(path)?)?;
            let lines = text.lines().map(str::trim);
            keys.extend(
                lines
                    .filter(|line| !line.is_empty() && !line.starts_with('#'))
                    .map(String::from),
            );
            if keys.is_empty() {
                return Err(Error::Input(format!(
                    "{} has no key; put one on a line",
                    path.display()
                ))
                .into());
            }
        } else if keys.is_empty() {
            let variables = ["KILN_API_KEY", "LLAMA_API_KEY"]
                .into_iter()
                .filter_map(std::env::var_os);
            for value in variables.filter(|value| !value.is_empty()).take(1) {
                keys.extend(value.to_string_lossy().split(',').map(String::from));
            }
        }
        let check = |key: &String| match key.trim() {
            key if !key.is_empty() && key.bytes().all(|byte| matches!(byte, b' '..=b'~')) => {
                Ok(key.into())
            }
            _ => Err(Failure::Usage(
                "an API key is empty or not ASCII; use letters and digits".into(),
            )),
        };
        keys.iter().map(check).collect()
    }
}

impl Models {
    /// Yields each model's name, with whether it can only be on the hub.
    fn sources(&self) -> impl Iterator<Item = (&OsString, bool)> {
        let anywhere = self
            .positional
            .iter()
            .chain(&self.model)
            .map(|name| (name, false));
        anywhere.chain(self.hf_repo.iter().map(|name| (name, true)))
    }

    /// Checks the flags whose errors would otherwise show only when a model is first asked for.
    fn check(&self) -> Outcome {
        let count = self.sources().count();
        // A single model may have several aliases, as in llama.cpp, since any name selects it
        // anyway.
        if count != 1 && self.alias.len() > count {
            return Err(Failure::Usage(
                "there are more aliases than models; give one for each".into(),
            ));
        }
        self.engine.options(ModelSource::default()).map(drop)
    }
}

impl ModelLoader for Models {
    fn given(&self) -> Result<Vec<CatalogEntry>> {
        let entry = |(at, (name, from_hub)): (usize, (&OsString, bool))| {
            let path = kiln_store::resolve(name, from_hub, &Bars::default())?;
            Ok(CatalogEntry {
                name: self
                    .alias
                    .get(at)
                    .cloned()
                    .unwrap_or_else(|| usual_name(name, from_hub)),
                source: if from_hub {
                    path.clone().into()
                } else {
                    name.clone()
                },
                path,
            })
        };
        self.sources().enumerate().map(entry).collect()
    }

    fn open(&self, entry: &CatalogEntry, context: Option<usize>) -> Result<PendingModel<'_>> {
        let source = ModelSource {
            adapters: self.lora.files().map_err(into_error)?,
            overrides: self.overrides.overrides(),
            ..ModelSource::new(&entry.source)
        };
        let mut options = self.engine.options(source).map_err(into_error)?;
        options.settings = self.batch.apply(options.settings);
        let mut pending = load::open(options, &Bars::default())?;
        let (compiled, sizes) = (&pending.model.compiled, &mut pending.settings.sizes);
        if let Some(wanted) = context {
            let wanted = wanted.min(models::trained_context(&compiled.metadata)?);
            if wanted > sizes.wanted_context(compiled) {
                sizes.context = Some(wanted);
            }
        }
        Ok(PendingModel {
            memory: pending.model.memory(&pending.settings),
            start: Box::new(move || pending.start(&Bars::default())),
        })
    }
}

/// A file is known by its name, without its folder, its extension or the number of its part.
fn usual_name(source: &OsStr, from_hub: bool) -> String {
    let path = Path::new(source);
    let name = match (from_hub || !path.exists(), path.is_dir()) {
        (true, _) => source,
        (_, true) => path.file_name().unwrap_or(source),
        (_, false) => path.file_stem().unwrap_or(source),
    };
    let name = name.to_string_lossy();
    name.split("-00001-of-").next().unwrap_or_default().into()
}

fn into_error(failure: Failure) -> Error {
    match failure {
        Failure::Usage(message) => Error::Input(message),
        Failure::Error(error) => error,
    }
}
