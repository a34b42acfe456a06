//! `kiln list`

use indicatif::DecimalBytes;
use serde_json::{Value, json};

use super::{Outcome, output};

#[derive(clap::Args)]
pub struct ListCommand {
    /// Print JSON, with each model's path
    #[arg(long)]
    json: bool,
}

impl ListCommand {
    pub fn run(self) -> Outcome {
        let models = kiln_store::list()?;
        if self.json {
            let objects = models.iter().map(|model| {
                json!({
                    "name": model.name, "bytes": model.bytes, "store": model.place,
                    "path": model.path.to_string_lossy(),
                })
            });
            return output::print(format!("{:#}", Value::from_iter(objects)));
        } else if models.is_empty() {
            note!("There are no models yet; get one with `kiln pull owner/repo`.");
            return Ok(());
        }
        let mut rows = vec![("NAME".into(), "SIZE".into(), "STORE")];
        rows.extend(models.iter().map(|model| {
            let name = model.name.replace(char::is_control, " ");
            (
                name,
                DecimalBytes(model.bytes).to_string(),
                model.place.label(),
            )
        }));
        let widths = rows.iter().map(|(name, ..)| name.chars().count());
        let width = widths.max().unwrap_or(0).min(MAX_WIDTH);
        let line = |(name, size, store)| format!("{name:width$}  {size:>10}  {store}\n");
        output::print(rows.into_iter().map(line).collect::<String>())
    }
}

/// One long path should not push every other row's size off the screen.
const MAX_WIDTH: usize = 72;
