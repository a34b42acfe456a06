use serde_json::json;

use super::*;
use crate::layout::Store;
use crate::{Presets, models_in};

#[test]
fn a_name_has_ollamas_defaults_and_a_folder_of_its_own() {
    let library = "named/registry.ollama.ai/library/llama3.2/latest";
    for (text, shown, key) in [
        ("Llama3.2", "Llama3.2:latest", library),
        (
            "https://ollama.com/library/llama3.2",
            "llama3.2:latest",
            library,
        ),
        (
            "ollama.com/me/m:1b",
            "registry.ollama.ai/me/m:1b",
            "named/registry.ollama.ai/me/m/1b",
        ),
        (
            "http://box:5000/a/b",
            "box:5000/a/b:latest",
            "named/box+5000/a/b/latest",
        ),
    ] {
        let name = OllamaName::parse(text).unwrap();
        assert_eq!([name.to_string(), name.key()], [shown, key]);
        assert_eq!(OllamaName::from_key(key).unwrap().key(), key);
    }
    let others =
        "owner/repo hf.co/owner/repo a/b/c ./a/b x.y/../z x.y/a/b/c a:.. a: -a a\\b me@x.y/a/b";
    for text in others.split(' ') {
        assert_eq!(OllamaName::parse(text), None, "{text}");
    }
}

#[test]
fn a_value_ends_with_its_line_unless_a_quote_is_open() {
    for (written, value) in [
        ("a # b  ", "a # b"),
        (r#"say "a""#, r#"say "a""#),
        (r#"" a \n ""#, r" a \n "),
        ("\"a\n# b\"", "a\n# b"),
        ("\"\"\"\n \"a\"\n\"\"\"  ", "\n \"a\"\n"),
        (r#"""""a"""""#, r#""a""#),
    ] {
        let modelfile = Modelfile::parse(&format!("system {written}\nFROM m")).unwrap();
        assert_eq!(modelfile.settings.system.as_deref(), Some(value));
        assert_eq!(Modelfile::parse(&modelfile.to_string()).unwrap(), modelfile);
    }
}

#[test]
fn a_path_cannot_be_empty() {
    for line in [
        "FROM",
        "from  \nSYSTEM a",
        "ADAPTER \"\"",
        "DRAFT \"\"\" \"\"\"",
    ] {
        let error = Modelfile::parse(&format!("FROM m\n{line}"))
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("line 2") && error.contains("has no value"),
            "{error}"
        );
    }
}

#[test]
fn curly_quotes_are_noticed_and_kept() {
    let text =
        "FROM m\n# “a”\nSYSTEM “a”\nLICENSE \"\n“a”\"\nPARAMETER stop ‘a’\nMESSAGE user a “b”";
    let modelfile = Modelfile::parse(text).unwrap();
    assert_eq!(modelfile.curly_lines, [3, 6]);
    assert_eq!(modelfile.settings.system.as_deref(), Some("“a”"));
    assert!(
        Modelfile::parse(&modelfile.to_string())
            .unwrap()
            .curly_lines
            .is_empty()
    );
    let error = Modelfile::parse("FROM m\nSYSTEM “““a\nb”””").unwrap_err();
    assert!(error.to_string().contains("line 2 has a curly quote"));
}

#[test]
fn parameters_have_their_types_and_only_stops_add_up() {
    let lines = [
        "stop 1",
        "stop \" b\"",
        "top_k 1",
        "top_k 2.0",
        "top_p .5",
        "use_mmap False",
        "mirostat 2",
    ];
    let text = String::from_iter(lines.map(|line| format!("\nPARAMETER {line}")));
    let modelfile = Modelfile::parse(&format!("FROM m{text}")).unwrap();
    let expected = json!({"stop": ["1", " b"], "top_k": 2, "top_p": 0.5, "use_mmap": false});
    assert_eq!(json!(modelfile.settings.parameters), expected);
    assert_eq!(modelfile.deprecated, ["mirostat"]);
    for wrong in ["top_k many", "top_p NaN", "use_mmap 2", "seed"] {
        assert!(
            Modelfile::parse(&format!("FROM m\nPARAMETER {wrong}")).is_err(),
            "{wrong}"
        );
    }
}

#[test]
fn an_upload_is_kept_only_with_its_digest_and_within_the_limit() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store {
        root: folder.path().into(),
    };
    let upload =
        |bytes: &[u8], named: &[u8]| uploads::receive(&store, &Digest::of(named), bytes, 8);
    assert!(upload(b"other", b"first").is_err() && upload(b"nine byte", b"nine byte").is_err());
    upload(b"first", b"first").unwrap();
    assert!(upload(b"again", b"again").is_err());
    assert_eq!(
        crate::folders::descendants(&store.uploads(), 1),
        [Digest::of("first").file_name()]
    );
}

#[test]
fn presets_have_sections_and_comments() {
    let text = "version = 1\n[*]\nc=8 ; all\n\n# one\n[a/b:Q8_0]\r\nmodel = /c#/m.gguf\n[empty]";
    let presets = Presets::parse(text).unwrap();
    assert_eq!(json!(presets.shared), json!([["version", "1"], ["c", "8"]]));
    let expected = json!({"a/b:Q8_0": [["model", "/c#/m.gguf"]], "empty": []});
    assert_eq!(json!(presets.models), expected);
    assert!(
        Presets::parse("[a]\njinja")
            .unwrap_err()
            .to_string()
            .starts_with("line 2")
    );
}

#[test]
fn a_folder_of_models_has_one_name_for_each() {
    let folder = tempfile::tempdir().unwrap();
    let files = "a.gguf b.kiln notes.txt mmproj-a.gguf c/x-00001-of-00002.gguf c/x-00002-of-00002.gguf \
                 c/mmproj.gguf d/e.gguf d/f.gguf";
    for path in files.split_whitespace().map(|it| folder.path().join(it)) {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, "").unwrap();
    }
    let (names, paths): (Vec<_>, Vec<_>) = models_in(folder.path()).into_iter().unzip();
    assert_eq!(names, ["a", "b", "c", "e", "f"]);
    assert!(paths[2].ends_with("c/x-00001-of-00002.gguf"));
}

#[test]
fn a_created_model_keeps_its_sources_projector_unless_another_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store {
        root: folder.path().join("kiln"),
    };
    let create = |name, inputs: &[&std::path::Path]| {
        let blueprint = Blueprint {
            inputs: Vec::from_iter(inputs.iter().map(|it| Input::Path(it.into()))),
            ..Blueprint::default()
        };
        let name = OllamaName::parse(name).unwrap();
        create::create_in(&store, &name, blueprint, None, &kiln_base::progress::Silent).unwrap()
    };
    let projectors = |model: &crate::LocatedModel| {
        Vec::from_iter(model.projectors.iter().map(|it| std::fs::read(it).unwrap()))
    };
    let a = create("a", &["../../tests/data/checkpoints/idefics3".as_ref()]);
    let b = create("b", &["../../tests/data/checkpoints/qwen35".as_ref()]);
    assert_eq!((a.projectors.len(), b.projectors.len()), (1, 1));
    assert!(projectors(&create("c", &[&a.path])) == projectors(&a));
    assert!(projectors(&create("d", &[&b.projectors[0], &a.path])) == projectors(&b));
}

#[test]
fn a_created_model_keeps_its_sources_draft_head() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    // A GGUF of version 3, without keys or tensors.
    let empty = [&b"GGUF\x03"[..], &[0; 27]].concat();
    std::fs::write(path("a.gguf"), empty).unwrap();
    std::fs::write(path("mtp-a.gguf"), "the head").unwrap();
    let (store, mut source) = (Store { root: path("kiln") }, path("a.gguf"));
    for name in ["first", "second"] {
        let blueprint = Blueprint {
            base: Some(source.into()),
            ..Blueprint::default()
        };
        let name = OllamaName::parse(name).unwrap();
        let model = create::create_in(&store, &name, blueprint, None, &kiln_base::progress::Silent)
            .unwrap();
        assert_eq!(
            model.draft_head,
            Some(model.path.with_file_name("mtp-model.gguf"))
        );
        assert_eq!(
            std::fs::read(model.draft_head.unwrap()).unwrap(),
            b"the head"
        );
        source = model.path;
    }
}
