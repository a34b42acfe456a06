//! `create`, `cp` and `show`. The server's tests compare named models with the real Ollama's.

use std::fs;

use kiln_formats::gguf::Gguf;
use serde_json::{Value, json};

use crate::convert::{checkpoint, copy};
use crate::library::adapter;
use crate::store::{Home, model};
use crate::support::data;

const POET: &str = r#"FROM base.gguf
TEMPLATE """{{ .System }}: {{ .Prompt }} = {{ .Response }}"""
SYSTEM fire
MESSAGE user the
MESSAGE assistant clay
PARAMETER temperature 2
PARAMETER seed 7
PARAMETER num_predict 12
"#;
/// What `POET` makes of the prompt `pots`.
const BY_HAND: &str = "--raw --temp 2 -s 7 -n 12 --top-p 0.9 --min-p 0 --device cpu";
const PROMPT: &str = "fire: the = clay: pots = ";

impl Home {
    fn with_base() -> Self {
        let home = Self::new();
        home.write("made/base.gguf", model());
        home
    }

    fn create(&self, name: &str, modelfile: impl AsRef<[u8]>) -> crate::support::Kiln {
        self.write("made/Modelfile", modelfile);
        self.kiln("create -f made/Modelfile").arg(name)
    }

    fn answer(&self, name: &str) -> String {
        self.kiln("run -p pots --device cpu").arg(name).stdout()
    }

    fn by_hand(&self, flags: &str) -> String {
        let run = self.kiln("run made/base.gguf").flags(BY_HAND).flags(flags);
        run.arg("-p").arg(PROMPT).stdout()
    }
}

#[test]
fn a_created_model_has_its_settings_and_outlives_what_it_was_made_of() {
    let home = Home::with_base();
    let expected = home.by_hand("");
    home.create("Poet", POET).succeeds();
    home.kiln("cp poet twin:v2").succeeds();
    home.create("child", "FROM poet\nPARAMETER seed 8")
        .succeeds();
    assert_eq!(home.answer("child"), home.by_hand("-s 8"));
    fs::remove_dir_all(home.path("made")).unwrap();
    home.kiln("rm poet child").succeeds();
    assert_eq!(home.list(), ["twin:v2 kiln"]);
    assert_eq!(home.answer("TWIN:v2"), expected);
    // Without a tag, the name means `latest`.
    home.kiln("rm twin").fails(1, "not in Kiln's store");
}

#[cfg(unix)]
#[test]
fn weights_are_shared_and_companions_stay_out_of_files() {
    use std::os::unix::fs::MetadataExt;

    let (home, slot) = (
        Home::with_base(),
        "kiln/models/named/registry.ollama.ai/library/a/latest",
    );
    adapter::write(
        &home.path("made/lora.gguf"),
        &home.path("made/base.gguf"),
        "blk.0.attn_v.weight",
    );
    home.create("a", "FROM base.gguf\nADAPTER lora.gguf")
        .succeeds();
    let inode = |path: &str| home.path(path).metadata().unwrap().ino();
    assert_eq!(
        inode("made/base.gguf"),
        inode(&format!("{slot}/model.gguf"))
    );
    let entry = fs::read(home.path(&format!("{slot}/entry.json"))).unwrap();
    let entry: Value = serde_json::from_slice(&entry).unwrap();
    assert_eq!(entry["files"], json!({"model.gguf": model().len()}));
    assert!(entry["adapters"]["adapter-001.gguf"].is_u64());
}

#[test]
fn a_modelfile_means_the_same_however_it_was_saved_and_as_show_prints_it() {
    let home = Home::with_base();
    home.create("clean", POET).succeeds();
    let shown = |name| home.kiln("show --modelfile").arg(name).stdout();
    let settings = |name| shown(name).split_once('\n').unwrap().1.to_owned();
    let windows = format!("\u{FEFF}# A poet\n\n{POET}").replace('\n', "  \r\n");
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    let loose = POET.replace("PARAMETER ", "\tparameter\t ");
    for saved in [
        windows.into_bytes(),
        utf16,
        loose.into(),
        shown("clean").into(),
    ] {
        home.create("other", saved).succeeds();
        assert_eq!(settings("other"), settings("clean"));
    }
    assert_eq!(home.kiln("show other --system").stdout(), "fire\n");
}

#[test]
fn a_wrong_modelfile_gets_one_line_and_leaves_the_old_model() {
    let home = Home::with_base();
    home.create("poet", POET).succeeds();
    for (modelfile, fault) in [
        ("SYSTEM a", "no FROM"),
        (
            "FROM base.gguf\n\nPARAMETER temprature 1",
            "line 3: `temprature`",
        ),
        ("FROM base.gguf\nPARAMETER top_p 7", "top_p cannot be 7"),
        (
            "FROM base.gguf\nSYSTEM \"\"\"a\nb",
            "line 2: the value's \"\"\" is never closed",
        ),
        ("FROM base.gguf\nTEMPLATE {{ if }}", "Go's syntax"),
        (
            "FROM base.gguf\nTEMPLATE {{ upper .Prompt }}",
            "upper is not defined",
        ),
        ("FROM base.gguf\nFROM ./base.gguf", "more than one model"),
        ("FROM base.gguf\nADAPTER base.gguf", "not a LoRA adapter"),
        ("FROM Modelfile", "not a GGUF"),
        ("FROM absent.gguf", "cannot open"),
        ("FROM", "line 1: FROM has no value"),
        ("FROM base.gguf\nDRAFT", "line 2: DRAFT has no value"),
    ] {
        home.create("poet", modelfile).fails(1, fault);
    }
    home.create("poet", b"FROM base.gguf\nSYSTEM caf\xe9")
        .fails(1, "made/Modelfile: the file is not UTF-8");
    home.kiln("cp")
        .arg(data("media/gemma3.mmproj.gguf"))
        .arg("poet")
        .fails(1, "is a projector");
    home.create("owner/repo", POET)
        .fails(1, "means a model on the hub");
    for name in ["../up", "a:b:c", "a b", ".hidden", "a.b/../c"] {
        home.create(name, POET).fails(1, "cannot be a model's name");
    }
    assert_eq!(home.list(), ["poet:latest kiln"]);
    assert_eq!(home.answer("poet"), home.by_hand(""));
}

#[test]
fn a_checkpoint_is_converted_and_a_model_quantised_on_request() {
    let home = Home::new();
    copy(&checkpoint("mistral"), &home.path("made/weights"));
    home.create("whole", "FROM weights").succeeds();
    home.create("small", "FROM whole")
        .flags("-q q8_0")
        .succeeds();
    let file_type = |name: &str| {
        let path = format!("kiln/models/named/registry.ollama.ai/library/{name}/latest/model.gguf");
        Gguf::open(&home.path(&path))
            .unwrap()
            .metadata
            .require::<usize>("general.file_type")
            .unwrap()
    };
    // These are llama.cpp's numbers for F16 and Q8_0.
    assert_eq!(["whole", "small"].map(file_type), [1, 7]);
    home.create("smaller", "FROM small")
        .flags("-q q4_0")
        .fails(1, "quantised already");
}

#[test]
fn a_stored_adapter_applies_and_a_plan_keeps_it_with_the_settings() {
    let home = Home::with_base();
    let (base, lora) = (home.path("made/base.gguf"), home.path("made/lora.gguf"));
    adapter::write(&lora, &base, "blk.0.attn_v.weight");
    let expected = home.by_hand("--lora made/lora.gguf");
    assert_ne!(expected, home.by_hand(""));

    let parameters = json!({"temperature": 2, "seed": 7.0, "num_predict": 12}).to_string();
    let messages =
        json!([{"role": "user", "content": "the"}, {"role": "assistant", "content": "clay"}]);
    home.add_to_ollama(
        "registry.ollama.ai/library/tuned/latest",
        &[
            ("model", &model()),
            ("adapter", &fs::read(lora).unwrap()),
            ("template", b"{{ .System }}: {{ .Prompt }} = "),
            ("system", b"fire"),
            ("messages", messages.to_string().as_bytes()),
            ("params", parameters.as_bytes()),
        ],
    );
    assert_eq!(home.answer("tuned"), expected);
    home.kiln("compile tuned --pack -o first.kiln").succeeds();
    let (_, notes) = home
        .kiln("quantize tuned out.gguf F16 --allow-requantize")
        .succeeds();
    assert!(
        notes.contains("without its settings and adapter;"),
        "{notes}"
    );
    home.kiln("cp tuned tuned").succeeds();
    fs::remove_dir_all(home.path("ollama")).unwrap();
    assert_eq!(home.answer("tuned"), expected);
    home.kiln("compile first.kiln -o second.kiln").succeeds();
    assert_eq!(home.answer("second.kiln"), expected);

    fs::rename(home.path("second.kiln"), home.path("made/moved.kiln")).unwrap();
    home.kiln("run made/moved.kiln -p a")
        .fails(1, "beside the plan");
}

#[test]
fn a_named_model_and_its_plan_from_an_earlier_version_keep_their_settings() {
    let home = Home::with_base();
    copy(&data("store-named"), &home.path("kiln"));
    assert_eq!(home.answer("poet"), home.by_hand(""));
    let plan = data("plans/settings-2.kiln");
    assert_eq!(home.answer(plan.to_str().unwrap()), home.by_hand(""));
}

#[test]
fn a_model_whose_weights_have_changed_says_so_and_can_be_created_again() {
    let home = Home::with_base();
    let expected = home.by_hand("");
    home.create("poet", POET).succeeds();
    // The model of that name in Ollama's store must not take its place either.
    home.add_to_ollama(
        "registry.ollama.ai/library/poet/latest",
        &[("model", &model())],
    );
    home.write("made/base.gguf", [model(), vec![0; 32]].concat());
    let fault = "its weights were overwritten; run `kiln create` again";
    for command in [
        "run poet -p a",
        "cp poet twin",
        "quantize poet out.gguf F16",
    ] {
        home.kiln(command).fails(1, fault);
    }
    assert_eq!(home.list(), ["poet:latest damaged", "poet:latest ollama"]);
    let (summary, notes) = home.kiln("show poet").succeeds();
    assert!(summary.contains("fire") && notes.contains(fault), "{notes}");
    let modelfile = home.kiln("show poet --modelfile").stdout();
    home.create("poet", modelfile).succeeds();
    assert_eq!(home.answer("poet"), expected);

    let slot = "kiln/models/named/registry.ollama.ai/library/poet/latest";
    fs::remove_file(home.path(slot).join("model.gguf")).unwrap();
    home.kiln("run poet -p a").fails(1, "weights were deleted");
    assert_eq!(home.kiln("show poet --system").stdout(), "fire\n");
    home.write(&format!("{slot}/entry.json"), "{");
    home.kiln("run poet -p a").fails(1, "entry.json is damaged");
    home.kiln("rm poet").succeeds();
    assert_eq!(home.list(), ["poet:latest ollama"]);
}

#[test]
fn a_path_hides_a_name_only_if_it_is_a_model() {
    let home = Home::with_base();
    let expected = home.by_hand("");
    copy(&data("store"), &home.path("kiln"));
    home.create("made", POET).succeeds();
    home.write("pirate", "FROM made:latest");
    home.kiln("create pirate -f pirate").succeeds();
    home.write("mario/Modelfile", "FROM pirate");
    home.kiln("create mario -f mario/Modelfile").succeeds();
    home.write("Modelfile", "FROM mario");
    home.kiln("create child").succeeds();
    for name in ["made", "pirate", "mario", "child"] {
        assert_eq!(home.answer(name), expected, "{name}");
    }
    home.kiln("quantize mario out.gguf F16 --allow-requantize")
        .succeeds();
    home.write("owner/repo/notes.txt", "");
    home.kiln("tokenize owner/repo -p a").succeeds();

    let system = || home.kiln("show child --system").stdout();
    home.write("child", model());
    assert_eq!(system().trim(), "");
    let (_, notes) = home.kiln("create child").succeeds();
    assert!(notes.contains("call the new one child:latest"), "{notes}");
    fs::remove_file(home.path("child")).unwrap();
    home.kiln("compile made/base.gguf -o child").succeeds();
    assert_eq!(system().trim(), "");
    fs::remove_file(home.path("child")).unwrap();
    copy(&checkpoint("mistral"), &home.path("child"));
    assert_eq!(system().trim(), "");
}

#[test]
fn stored_values_that_ollama_runs_with_do_not_keep_a_model_from_loading() {
    let home = Home::with_base();
    let run = |parameters: Value, flags: &str| {
        let parameters = parameters.to_string();
        let layers = [("model", &model()[..]), ("params", parameters.as_bytes())];
        home.add_to_ollama("registry.ollama.ai/library/odd/latest", &layers);
        let run = home.kiln("run odd -p pots -s 7 -n 12 --device cpu");
        run.flags(flags).succeeds()
    };
    let odd = json!({
        "temperature": 2, "top_p": 40, "min_p": -1, "repeat_penalty": 0, "typical_p": 0,
        "repeat_last_n": -5, "presence_penalty": 1e30, "top_k": -3, "stop": [""], "num_gpu": 999,
        "num_keep": 1_000_000, "num_batch": -1, "num_thread": -1,
    });
    let (answer, notes) = run(odd, "");
    assert_eq!(answer, run(json!({}), "--temp 2 --top-p 1 --top-k 0").0);
    for warning in [
        "top_p of 40 is out of range, and counts as 1",
        "repeat_penalty of 0 is out of range, and is ignored",
    ] {
        assert!(notes.contains(warning), "{notes}");
    }
    assert_eq!(
        run(json!({"temperature": -1}), "").0,
        run(json!({}), "--temp 0").0
    );
    home.create("child", "FROM odd").succeeds();
}

#[test]
fn a_stored_context_is_held_to_the_trained_length_and_a_flag_is_not() {
    let home = Home::with_base();
    let metadata = Gguf::open(&home.path("made/base.gguf")).unwrap().metadata;
    let architecture: &str = metadata.require("general.architecture").unwrap();
    let trained: usize = metadata
        .require(&format!("{architecture}.context_length"))
        .unwrap();
    let modelfile = "FROM base.gguf\nPARAMETER num_ctx 100000\nSYSTEM “fire”";
    let (_, notes) = home.create("long", modelfile).succeeds();
    assert!(notes.contains("curly quotes on line 3"), "{notes}");
    for (flags, context) in [("", trained), ("-c 5000", 5000)] {
        let (_, notes) = home
            .kiln("run long -p a -n 1 --device cpu")
            .flags(flags)
            .succeeds();
        assert!(notes.contains(&format!("context {context}\n")), "{notes}");
    }
}

#[test]
fn every_kind_of_ollamas_names_can_be_moved_into_kilns_store() {
    let home = Home::new();
    for key in ["registry.ollama.ai/me/tiny/1b", "hf.co/Owner/Repo/Q8_0"] {
        home.add_to_ollama(key, &[("model", &model()), ("system", b"fire")]);
    }
    for name in ["me/tiny:1b", "hf.co/Owner/Repo:Q8_0"] {
        let copy = home.kiln("cp").arg(name).arg(name);
        copy.fails(1, "means a model on the hub");
    }
    home.kiln("cp me/tiny:1b ollama.com/me/tiny:1b").succeeds();
    home.kiln("cp hf.co/Owner/Repo:Q8_0 repo").succeeds();
    fs::remove_dir_all(home.path("ollama")).unwrap();
    for (name, slot, may_be_pulled) in [
        ("ollama.com/me/tiny:1b", "me/tiny/1b", true),
        ("repo", "library/repo/latest", false),
    ] {
        assert_eq!(home.kiln("show --system").arg(name).stdout(), "fire\n");
        let path = format!("kiln/models/named/registry.ollama.ai/{slot}/entry.json");
        let entry: Value = serde_json::from_slice(&fs::read(home.path(&path)).unwrap()).unwrap();
        assert_eq!(entry["origin"]["migrated"] == true, may_be_pulled);
    }
}
