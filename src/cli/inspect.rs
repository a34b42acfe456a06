//! `kiln inspect`

use std::fmt;

use kiln_base::Result;
use kiln_engine::compile::{Compiled, Footprint};
use kiln_engine::plan::{self, Plan};
use kiln_engine::runtime::{self, DEFAULT_BATCH};
use kiln_formats::gguf::{Gguf, Metadata};
use kiln_ir::{Bounds, Graph};
use serde_json::{Map, json};

use super::options::ModelArg;
use super::output::{self, size};
use super::remedy::with_flags;
use super::{Failure, Outcome};

const LONGEST_LINE: usize = 100;

#[derive(clap::Args)]
pub struct InspectCommand {
    #[command(flatten)]
    model: ModelArg,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Check every byte of a plan's weights
    #[arg(long)]
    verify: bool,
}

/// What running a model takes, with the default sizes.
#[derive(serde::Serialize)]
pub struct Needs {
    operations: usize,
    kernels: usize,
    context: usize,
    bytes: Footprint,
}

pub const DEFAULT_STEP: Bounds = Bounds {
    tokens: DEFAULT_BATCH,
    outputs: 1,
};

impl Needs {
    pub fn of(model: &Compiled) -> Result<Self> {
        let computed = |graph: &Graph| graph.nodes().iter().filter(|n| !n.op.is_leaf()).count();
        let context = runtime::default_context(model)?;
        Ok(Self {
            operations: computed(&model.unfused()?),
            kernels: computed(&model.program.graph),
            context,
            bytes: Footprint::new(&model.program, DEFAULT_STEP, context),
        })
    }
}

impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            f,
            "kernels      {}, from {} operations",
            self.kernels, self.operations
        )?;
        writeln!(f, "weights      {}", size(self.bytes.weights))?;
        writeln!(
            f,
            "cache        {} for {} tokens",
            size(self.bytes.cache),
            self.context
        )?;
        writeln!(
            f,
            "activations  {} for steps of {DEFAULT_BATCH}",
            size(self.bytes.activations)
        )
    }
}

impl InspectCommand {
    pub fn run(self) -> Outcome {
        self.model.adapters.refuse()?;
        self.model.overrides.refuse()?;
        let path = self.model.path()?;
        if plan::is_plan(&path) {
            let plan = Plan::open(&path)?;
            if self.verify {
                plan.verify()?;
                note!("The weights are those that the plan was made from.");
            }
            return self.show(
                &plan.model.metadata,
                &plan.model.gguf,
                Needs::of(&plan.model),
            );
        }
        if self.verify {
            return Err(Failure::Usage(
                "a GGUF has no checksums; give --verify a plan".into(),
            ));
        }
        // A model that Kiln cannot run can still be looked at.
        match Compiled::new(Gguf::open(&path)?, true) {
            Ok(model) => self.show(&model.metadata, &model.gguf, Needs::of(&model)),
            Err(fault) => {
                let gguf = Gguf::open(&path)?;
                self.show(&gguf.metadata, &gguf, Err(fault))
            }
        }
    }

    fn show(&self, metadata: &Metadata, gguf: &Gguf, needs: Result<Needs>) -> Outcome {
        let keys: Map<_, _> = metadata
            .iter()
            .map(|(key, value)| (key.into(), value.to_json()))
            .collect();
        if self.json {
            let tensors = gguf.tensors().iter().map(|t| {
                json!({ "name": t.name, "format": t.format.name, "shape": t.shape(), "bytes": t.bytes() })
            });
            let report = json!({
                "file": gguf.path().to_string_lossy(),
                "metadata": keys,
                "tensors": tensors.collect::<Vec<_>>(),
                "needs": needs.as_ref().ok(),
                "cannot_run": needs.as_ref().err().map(|error| error.explain(with_flags)),
            });
            return output::print(format!("{report:#}"));
        }

        let mut text = format!("{}\n\nMetadata\n", gguf.path().display());
        for (key, value) in keys {
            let line = format!("  {} = {value}", key.escape_debug());
            text.extend(line.chars().take(LONGEST_LINE));
            text += if line.chars().count() > LONGEST_LINE {
                "...\n"
            } else {
                "\n"
            };
        }
        text += "\nTensors\n";
        for tensor in gguf.tensors() {
            let (name, shape) = (
                tensor.name.escape_debug().to_string(),
                format!("{:?}", tensor.shape()),
            );
            text += &format!(
                "  {name:40} {:8} {shape:20} {:>12}\n",
                tensor.format.name,
                size(tensor.bytes())
            );
        }
        match needs {
            Ok(needs) => output::print(format!("{text}\n{needs}")),
            Err(error) => output::print(format!(
                "{text}\nKiln cannot run it: {}",
                error.explain(with_flags)
            )),
        }
    }
}
