//! Chooses among the templates that a model has: its file's, and those that Ollama stores with it.

use kiln_base::Result;
use kiln_formats::gguf::Metadata;

use super::{ChatTemplate, families};
use crate::template::{GoTemplate, Template};

const DEFAULT: &str = "tokenizer.chat_template";
const TOOL_USE: &str = "tokenizer.chat_template.tool_use";

/// What a model's stored settings say about its template.
#[derive(Clone, Copy, Default)]
pub struct StoredTemplate<'a> {
    /// The source of a Go template.
    pub go: Option<&'a str>,
    /// The name of a format that is built into Ollama.
    pub renderer: Option<&'a str>,
    /// Whether the Go template is used, if that is not for the templates' abilities to decide.
    pub uses_go: Option<bool>,
}

impl ChatTemplate {
    /// The template in a model's file. Returns `None` if it has none.
    pub fn from_metadata(metadata: &Metadata) -> Result<Option<Self>> {
        let for_tools = source(metadata, TOOL_USE)?;
        let Some(default) = source(metadata, DEFAULT)? else {
            return for_tools.map(Self::new).transpose();
        };
        Ok(Some(Self {
            for_tools: for_tools.map(|source| Self::new(source).into()),
            ..Self::new(default)?
        }))
    }

    /// The template that Ollama would use. A model without any gets that of its family, if known.
    pub fn choose(metadata: &Metadata, stored: StoredTemplate) -> Result<Option<Self>> {
        let built_in = (stored.renderer).and_then(|name| families::for_renderer(name, metadata));
        if let Some(source) = built_in {
            return Self::new(&source).map(Some);
        }
        // Beside a renderer, the Go template is only a placeholder.
        let is_eligible = stored.renderer.is_none() && stored.uses_go != Some(false);
        if let Some(go) = stored.go.filter(|_| is_eligible) {
            let go = GoTemplate::compile(go)?;
            let is_settled = stored.uses_go.is_some() || go.is_harmony();
            let jinja = source(metadata, DEFAULT)?.filter(|_| !is_settled);
            if !jinja.is_some_and(|jinja| prefers_jinja(Abilities::of_go(&go), jinja)) {
                let architecture = metadata.get::<&str>("general.architecture")?;
                // Ollama knows DeepSeek R1 by its name, which a copy or a plan does not have.
                let is_r1 = go.source().contains("<｜Assistant｜>");
                return Ok(Some(Self {
                    drops_old_reasoning: architecture == Some("qwen3") || is_r1,
                    ..Self::probed(Template::Go(go.into()))
                }));
            }
        }
        if let Some(own) = Self::from_metadata(metadata)? {
            return Ok(Some(own));
        }
        let assumed = |template| Self {
            is_assumed: stored.renderer.is_none() && !families::is_chat_model(metadata),
            ..template
        };
        let family = families::for_model(metadata).map(|source| Self::new(&source));
        Ok(family.transpose()?.map(assumed))
    }

    /// Whether Kiln has the format that Ollama calls `renderer`.
    pub fn has_renderer(renderer: &str, metadata: &Metadata) -> bool {
        families::for_renderer(renderer, metadata).is_some()
    }
}

fn source<'a>(metadata: &'a Metadata, key: &str) -> Result<Option<&'a str>> {
    let source = metadata.get::<&str>(key)?;
    Ok(source.filter(|source| !source.trim().is_empty()))
}

/// What Ollama believes that a template can do. It goes by the same words in the source, so that
/// both programs choose alike.
struct Abilities {
    /// Whether it has tools, reasoning, and a suffix.
    features: [bool; 3],
    /// Whether it renders both calls and their results.
    has_round_trip: bool,
}

impl Abilities {
    fn of_go(template: &GoTemplate) -> Self {
        let results = [r#"eq .Role "tool""#, "tool_response", "TOOL_RESULTS"];
        let tools = template.mentions("tools");
        Self {
            features: [tools, template.thinks(), template.mentions("suffix")],
            has_round_trip: tools
                && template.mentions("toolcalls")
                && results.iter().any(|it| template.source().contains(it)),
        }
    }

    fn of_jinja(source: &str) -> Self {
        let source = source.replace('"', "'");
        let has = |words: &[&str]| words.iter().any(|word| source.contains(word));
        let thinks = has(&["<think>"]) && has(&["</think>"])
            || has(&["content.split('</think>')"]) && !has(&["reasoning_content", "<SPECIAL_12>"]);
        let results = ["tool_response", "tool_results", "ipython"];
        Self {
            features: [has(&["tools", "tool_call"]), thinks, false],
            has_round_trip: has(&["tool_calls", "assistant_tool_call"])
                && (has(&results) || has(&["role'] == 'tool'", "message.role == 'tool'"])),
        }
    }

    fn count(&self) -> usize {
        self.features.iter().filter(|&&has| has).count()
    }
}

fn prefers_jinja(go: Abilities, jinja: &str) -> bool {
    let jinja = Abilities::of_jinja(jinja);
    match jinja.count() > go.count() {
        true => jinja.has_round_trip || !go.has_round_trip,
        false => jinja.features == go.features && jinja.has_round_trip && !go.has_round_trip,
    }
}
