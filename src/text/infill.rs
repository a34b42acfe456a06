//! The fill-in-the-middle (FIM) prompt, which asks a code model for the text between a prefix and a
//! suffix.

use kiln_base::{Error, Result};

use super::Tokenizer;

#[derive(Clone, Debug, Default)]
pub struct Infill {
    pub prefix: String,
    pub suffix: String,
    /// What is already typed after the prefix. It is never cut.
    pub middle: String,
    /// Other files of the project, each as its name and its text.
    pub extra: Vec<(String, String)>,
    /// The most tokens that the prompt may have. Truncation keeps the text nearest to the gap.
    pub budget: usize,
}

impl Tokenizer {
    pub fn supports_infill(&self) -> bool {
        self.infill_tokens()[..3].iter().all(Option::is_some)
    }

    /// Builds the prompt in the layout of Qwen2.5-Coder's report, which llama.cpp also uses.
    pub fn infill(&self, request: &Infill) -> Result<Vec<u32>> {
        let [Some(before), Some(after), Some(gap), project, file] = self.infill_tokens() else {
            let fault = "the model has no fill-in-the-middle tokens; use a code model that has";
            return Err(Error::Input(fault.into()));
        };
        let encode = |text: &str| self.encode_fragment(text.as_bytes());
        let heading = |name: &str| match file {
            Some(file) => Ok([vec![file], encode(&format!("{name}\n"))?].concat()),
            None => encode("\n\n--- snippet ---\n\n"),
        };
        let mut context = Vec::new();
        if let Some(project) = project {
            context = [vec![project], encode("myproject\n")?].concat();
        }
        for (name, text) in &request.extra {
            context.extend([heading(name)?, encode(text)?].concat());
        }
        if file.is_some() {
            context.extend(heading("filename")?);
        }

        let (prefix, suffix) = (encode(&request.prefix)?, encode(&request.suffix)?);
        let (bos, middle) = (Vec::from_iter(self.bos()), encode(&request.middle)?);
        let room = request.budget.saturating_sub(bos.len() + middle.len() + 3);
        // If both are too long, the prefix gets three quarters of the room.
        let suffix = &suffix[..suffix
            .len()
            .min(room.saturating_sub(prefix.len()).max(room / 4))];
        let prefix = last(&prefix, room - suffix.len());
        let context = last(&context, room - suffix.len() - prefix.len());
        Ok([
            &bos,
            context,
            &[before],
            prefix,
            &middle,
            &[after],
            suffix,
            &[gap],
        ]
        .concat())
    }
}

fn last(tokens: &[u32], count: usize) -> &[u32] {
    &tokens[tokens.len().saturating_sub(count)..]
}

#[test]
fn the_text_nearest_to_the_gap_fills_the_budget() {
    use super::tokenizer::fixtures::{parsed, with_control};
    let tokenizer = with_control(&[
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        "<|file_sep|>",
    ]);
    let mut request = Infill {
        prefix: "#$%&#$%&".into(),
        suffix: "@^@^".into(),
        middle: "~".into(),
        extra: vec![("a".into(), "b".into())],
        budget: 100,
    };
    let whole = "<s><|file_sep|>a\nb<|file_sep|>filename\n\
                 <|fim_prefix|>#$%&#$%&~<|fim_suffix|>@^@^<|fim_middle|>";
    assert_eq!(
        tokenizer.infill(&request).unwrap(),
        parsed(&tokenizer, whole)
    );
    request.budget = 9;
    let cut = "<s><|fim_prefix|>$%&~<|fim_suffix|>@<|fim_middle|>";
    assert_eq!(tokenizer.infill(&request).unwrap(), parsed(&tokenizer, cut));
    assert!(with_control(&[]).infill(&request).is_err());
}
