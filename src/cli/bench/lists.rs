//! llama-bench's lists, such as `-p 128,512 -t 1-8*2`.

use std::ffi::OsString;
use std::path::Path;

use crate::cli::compat::find_option;
use crate::cli::{Failure, Outcome};

const MAX_TOKENS: usize = 1 << 22;
/// The most items in a list, and the most combinations of several.
const MAX_ITEMS: usize = 256;
/// The ids of the arguments for which each item of a list needs the model to be loaded again.
const SETTINGS: &str =
    "model threads gpu_layers n_cpu_moe batch_size ubatch_size cache_type_k cache_type_v parallel";

/// Numbers of tokens. There is at least one.
#[derive(Clone)]
pub struct Counts(pub Vec<usize>);

impl Counts {
    pub fn most(&self) -> usize {
        self.0.iter().copied().max().unwrap_or(0)
    }
}

pub fn counts(text: &str) -> Result<Counts, String> {
    let counts = text
        .split(',')
        .map(range)
        .collect::<Option<Vec<_>>>()
        .map(|it| it.concat());
    (counts
        .filter(|counts| counts.len() <= MAX_ITEMS)
        .map(Counts))
    .ok_or_else(|| {
        format!("use up to {MAX_ITEMS} numbers from 0 to {MAX_TOKENS}, as in 128,512 or 128-1024*2")
    })
}

/// Parses `N`, `FIRST-LAST`, `FIRST-LAST+STEP` or `FIRST-LAST*FACTOR`.
fn range(text: &str) -> Option<Vec<usize>> {
    let number = |text: &str| {
        text.trim()
            .parse()
            .ok()
            .filter(|&n: &usize| n <= MAX_TOKENS)
    };
    let (ends, step) = text.split_once(['+', '*']).unwrap_or((text, "1"));
    let (first, last) = ends.split_once('-').unwrap_or((ends, ends));
    let (first, last, step) = (number(first)?, number(last)?, number(step)?);
    let next = |&n: &usize| {
        Some(if text.contains('*') {
            n.saturating_mul(step)
        } else {
            n + step
        })
    };
    let items = std::iter::successors(Some(first), next).take_while(|&n| n <= last);
    Some(Vec::from_iter(items.take(MAX_ITEMS + 1)))
        .filter(|items| (1..=MAX_ITEMS).contains(&items.len()))
}

/// Returns a command line for each combination of the settings that `bench` is given lists of. Any
/// other command's comes back as it is.
pub fn expand_lists(
    arguments: &[OsString],
    command: Option<&str>,
    kiln: &clap::Command,
) -> Outcome<Vec<Vec<OsString>>> {
    let mut lines = vec![(arguments.to_vec(), String::new())];
    let bench = kiln
        .find_subcommand("bench")
        .filter(|_| command == Some("bench"));
    for (at, argument) in arguments.iter().enumerate() {
        let argument = argument.to_str().unwrap_or_default();
        let (flag, list, place) = match argument.split_once('=') {
            Some((flag, list)) => (flag, Some(list), at),
            None => (
                argument,
                arguments.get(at + 1).and_then(|it| it.to_str()),
                at + 1,
            ),
        };
        let id = bench
            .and_then(|bench| find_option(bench, flag))
            .map(|it| it.get_id().as_str());
        let list = list.filter(|_| SETTINGS.split(' ').any(|it| Some(it) == id));
        // A file's name may have a comma in it.
        let items: Vec<String> = match list.filter(|list| !Path::new(list).is_file()) {
            Some(list) => match counts(list) {
                Ok(Counts(counts)) => counts.iter().map(usize::to_string).collect(),
                Err(_) => list.split(',').map(String::from).collect(),
            },
            None => continue,
        };
        if lines.len() * items.len() > MAX_ITEMS {
            return Err(Failure::Usage(format!(
                "the lists have over {MAX_ITEMS} combinations; shorten them"
            )));
        } else if items.len() > 1 {
            let pairs = lines
                .iter()
                .flat_map(|line| items.iter().map(move |item| (line.clone(), item)));
            let combine = |((mut line, label), item): ((Vec<OsString>, String), &String)| {
                line[place] = if place == at {
                    format!("{flag}={item}")
                } else {
                    item.clone()
                }
                .into();
                (line, format!("{label} {flag} {item}"))
            };
            lines = pairs.map(combine).collect();
        }
    }
    let labelled = |(mut line, label): (Vec<OsString>, String)| {
        if !label.is_empty() {
            let end = line.iter().position(|it| it == "--").unwrap_or(line.len());
            line.insert(end, format!("--label={}", label.trim()).into());
        }
        line
    };
    Ok(lines.into_iter().map(labelled).collect())
}

#[test]
fn lists_and_ranges_are_read_as_llama_bench_reads_them() {
    let read = |text| counts(text).ok().map(|counts| counts.0);
    assert_eq!(
        read("0,2-4,16-64*2,1-8+3"),
        Some(vec![0, 2, 3, 4, 16, 32, 64, 1, 4, 7])
    );
    for text in [
        "", "-1", "4-2", "0-8*2", "1-8+0", "1,", "1-1000", "99999999",
    ] {
        assert_eq!(read(text), None, "{text}");
    }
}
