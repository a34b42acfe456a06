//! `pull`, `list` and `rm`, and the models that other programs have stored.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::convert::{checkpoint, copy};
use crate::support::{Kiln, data};

/// A home folder with nothing in it, and no hub within reach.
pub struct Home(TempDir);

impl Home {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), bytes).unwrap();
    }

    pub fn kiln(&self, arguments: &str) -> Kiln {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kiln"));
        command.current_dir(self.0.path());
        Kiln(command)
            .env("KILN_HOME", self.path("kiln"))
            .env("HF_HUB_CACHE", self.path("hub"))
            .env("OLLAMA_MODELS", self.path("ollama"))
            .env("HF_ENDPOINT", "none")
            .env("OLLAMA_REGISTRY", "no://registry")
            .env("HF_TOKEN", "")
            .env("HF_HOME", self.path("hf"))
            .env("HF_HUB_OFFLINE", "0")
            .env("LLAMA_CACHE", self.path("llama"))
            .env("NO_PROXY", "127.0.0.1")
            .env("no_proxy", "127.0.0.1")
            .flags(arguments)
    }

    /// The name and the store of each model.
    pub fn list(&self) -> Vec<String> {
        let models: Vec<Value> = serde_json::from_str(&self.kiln("list --json").stdout()).unwrap();
        let line = |model: &Value| {
            ["name", "store"]
                .map(|key| model[key].as_str().unwrap())
                .join(" ")
        };
        models.iter().map(line).collect()
    }

    pub fn add_to_ollama(&self, key: &str, layers: &[(&str, &[u8])]) {
        let layer = |&(kind, bytes): &(&str, &[u8])| {
            let digest = format!("{:x}", <sha2::Sha256 as sha2::Digest>::digest(bytes));
            self.write(&format!("ollama/blobs/sha256-{digest}"), bytes);
            let media_type = format!("application/vnd.ollama.image.{kind}");
            json!({"mediaType": media_type, "digest": format!("sha256:{digest}")})
        };
        let manifest =
            json!({"schemaVersion": 2, "layers": Value::from_iter(layers.iter().map(layer))});
        self.write(&format!("ollama/manifests/{key}"), manifest.to_string());
    }
}

/// A small model with a chat template.
pub fn model() -> Vec<u8> {
    fs::read(data("store/models/hub/owner/repo/Q8_0/model.gguf")).unwrap()
}

#[test]
fn a_store_that_an_earlier_version_wrote_is_listed_run_and_emptied() {
    let home = Home::new();
    copy(&data("store"), &home.path("kiln"));
    let folder = "/models/Tiny kiln";
    assert_eq!(home.list(), ["Owner/Repo:Q8_0 kiln", folder]);
    assert!(home.kiln("list").stdout().starts_with("NAME"));
    home.kiln("run owner/repo -p hello -n 2 --device cpu")
        .succeeds();
    home.kiln("rm owner/repo:q4_0")
        .fails(1, "not in Kiln's store");
    home.kiln("rm owner/repo").succeeds();
    assert_eq!(home.list(), [folder]);
    assert!(!home.path("kiln/models/hub/owner/repo/Q8_0").exists());
}

#[test]
fn rm_of_a_folder_deletes_only_its_conversion() {
    let home = Home::new();
    copy(&checkpoint("mistral"), &home.path("tiny"));
    home.kiln("tokenize tiny -p a").succeeds();
    home.kiln("rm tiny").succeeds();
    assert!(home.list().is_empty());
    for name in [
        "tiny",
        "tiny/config.json",
        "kiln",
        "..",
        "../tiny",
        "a/../../../tiny:x",
    ] {
        home.kiln("rm").arg(name).fails(1, "not in Kiln's store");
    }
    home.kiln("tokenize tiny -p a").succeeds();
}

#[cfg(unix)]
#[test]
fn rm_follows_no_link_out_of_the_store() {
    let (home, slot) = (Home::new(), "models/hub/owner/repo/Q8_0");
    copy(&data("store"), &home.path("mine"));
    for link in [slot, "models/hub/owner"] {
        let _ = fs::remove_dir_all(home.path("kiln"));
        let (target, link) = (home.path("mine").join(link), home.path("kiln").join(link));
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, &link).unwrap();
        let removed = home.kiln("rm owner/repo").output().status.success();
        assert_eq!(removed, link.ends_with("Q8_0"));
        assert!(home.path("mine").join(slot).join("model.gguf").exists());
    }
}

#[test]
fn whole_models_in_the_hugging_face_cache_run_in_place_and_are_not_deleted() {
    let (home, snapshots) = (Home::new(), "hub/models--Owner--Tiny-GGUF/snapshots");
    home.write("hub/models--Owner--Tiny-GGUF/refs/main", "new");
    home.write(&format!("{snapshots}/aged/m-Q4_K_M.gguf"), "outdated");
    home.write(&format!("{snapshots}/aged/m-F16.gguf"), model());
    home.write(&format!("{snapshots}/new/m-Q4_K_M.gguf"), model());
    home.write(
        &format!("{snapshots}/new/Q8_0/m-00001-of-00002.gguf"),
        "half",
    );
    let names = [
        "Owner/Tiny-GGUF:F16 hub_cache",
        "Owner/Tiny-GGUF:Q4_K_M hub_cache",
    ];
    assert_eq!(home.list(), names);
    for name in ["owner/tiny-gguf", "Owner/Tiny-GGUF:f16"] {
        home.kiln("tokenize -p a").arg(name).succeeds();
        home.kiln("rm").arg(name).fails(1, "Hugging Face cache");
    }
    let path = home.kiln("pull Owner/Tiny-GGUF").stdout();
    assert!(Path::new(path.trim()).ends_with("new/m-Q4_K_M.gguf"));
    assert!(home.list() == names && !home.path("kiln").exists());
}

#[test]
fn a_repositorys_only_download_needs_no_tag_also_in_llama_cpps_cache() {
    let (home, snapshot) = (Home::new(), "llama/models--Owner--Tiny-GGUF/snapshots/abc");
    home.write(&format!("{snapshot}/m-MXFP4.gguf"), model());
    home.write(&format!("{snapshot}/mmproj-F16.gguf"), "a projector");
    let (path, notes) = home.kiln("pull Owner/Tiny-GGUF").succeeds();
    assert!(path.trim().ends_with("m-MXFP4.gguf") && notes.contains("Owner/Tiny-GGUF:MXFP4"));
    // Of two, only the hub knows which is the default.
    home.write(&format!("{snapshot}/m-F16.gguf"), model());
    assert!(!home.kiln("pull Owner/Tiny-GGUF").output().status.success());
}

#[test]
fn a_checkpoint_in_the_hugging_face_cache_is_converted_without_a_download() {
    let (home, snapshot) = (Home::new(), "hub/models--Owner--Tiny/snapshots/abc");
    copy(&checkpoint("llama"), &home.path(snapshot));
    home.kiln("convert Owner/Tiny -o out.gguf").succeeds();
    for name in ["Owner/Tiny:Q4_0", "Owner/Tiny:F16"] {
        home.kiln("pull").arg(name).succeeds();
    }
    home.kiln("rm Owner/Tiny")
        .fails(1, "could be Owner/Tiny:F16, Owner/Tiny:Q4_0");
    home.kiln("rm Owner/Tiny:F16").succeeds();
    assert_eq!(
        home.list(),
        ["Owner/Tiny:Q4_0 kiln", "Owner/Tiny hub_cache"]
    );
    fs::remove_file(home.path(snapshot).join("model-00001-of-00002.safetensors")).unwrap();
    assert_eq!(home.list(), ["Owner/Tiny:Q4_0 kiln"]);
}

#[test]
fn a_checkpoints_size_is_that_of_the_files_that_are_read() {
    let (home, snapshot) = (Home::new(), "hub/models--Owner--Tiny/snapshots/abc");
    let mut bytes = 0;
    for name in ["config.json", "model.safetensors", "tokenizer.model"] {
        let content = fs::read(checkpoint("mistral").join(name)).unwrap();
        bytes += content.len();
        home.write(&format!("{snapshot}/{name}"), content);
    }
    home.write(&format!("{snapshot}/README.md"), "not read");
    let models: Value = serde_json::from_str(&home.kiln("list --json").stdout()).unwrap();
    assert_eq!(models[0]["bytes"], bytes);
}

#[test]
fn ollamas_models_go_by_their_own_names_and_are_not_deleted() {
    let (home, model) = (Home::new(), model());
    for key in [
        "hf.co/Owner/Repo/Q8_0",
        "registry.ollama.ai/library/tiny1.5/latest",
        "registry.ollama.ai/me/tiny/1b",
    ] {
        home.add_to_ollama(key, &[("model", &model), ("license", b"MIT")]);
    }
    home.add_to_ollama("registry.ollama.ai/library/tiny/cloud", &[]);
    for name in [
        "hf.co/owner/repo:q8_0",
        "tiny1.5",
        "tiny1.5:latest",
        "me/tiny:1b",
    ] {
        home.kiln("tokenize -p a").arg(name).succeeds();
        home.kiln("rm").arg(name).fails(1, "`ollama rm`");
    }
    let names = ["hf.co/Owner/Repo:Q8_0", "tiny1.5:latest", "me/tiny:1b"];
    assert_eq!(home.list(), names.map(|name| format!("{name} ollama")));
}

#[test]
fn an_ollama_model_that_is_absent_or_cannot_run_is_named() {
    let (home, library) = (Home::new(), "registry.ollama.ai/library");
    home.add_to_ollama(&format!("{library}/tiny/cloud"), &[]);
    home.write("secret.gguf", model());
    let layer =
        json!({"mediaType": "application/vnd.ollama.image.model", "digest": "../../secret.gguf"});
    let manifest = json!({"layers": [layer]}).to_string();
    home.write(&format!("ollama/manifests/{library}/tiny/stray"), manifest);
    home.write(&format!("ollama/manifests/{library}/tiny/torn"), "{");
    for (name, cause) in [
        ("tiny:cloud", "has no GGUF"),
        ("tiny:stray", "cannot read the digests"),
        ("tiny:torn", "cannot read the manifest"),
        ("llama3.2:1b", "OLLAMA_REGISTRY"),
    ] {
        home.kiln("run -p a").arg(name).fails(1, cause);
    }
}

#[test]
fn ollamas_parameters_and_system_prompt_apply_unless_a_flag_overrides_them() {
    let home = Home::new();
    home.write("plain.gguf", model());
    let store = |parameters: Value| {
        let (model, parameters) = (model(), parameters.to_string());
        let layers = [
            ("model", &model[..]),
            ("system", b"fire"),
            ("params", parameters.as_bytes()),
        ];
        home.add_to_ollama("registry.ollama.ai/library/tiny/latest", &layers);
    };
    let run = |flags: &str| {
        // Ollama's defaults differ in these.
        let defaults = if flags.starts_with("plain") {
            "--top-p 0.9 --min-p 0"
        } else {
            ""
        };
        home.kiln("run -p pots --device cpu")
            .flags(flags)
            .flags(defaults)
            .succeeds()
    };
    store(json!({
        "temperature": 2, "seed": 7, "top_k": 9, "num_predict": 12, "num_ctx": 60, "tfs_z": 1,
    }));
    let (stored, notes) = run("tiny");
    assert!(
        notes.contains("context 60") && notes.contains("stored `tfs_z`"),
        "{notes}"
    );
    assert_eq!(
        stored,
        run("plain.gguf --temp 2 -s 7 --top-k 9 -n 12 --system fire").0
    );
    assert_ne!(stored, run("plain.gguf --temp 2 -s 7 --top-k 9 -n 12").0);
    let flags = "--temp 1 -s 3 --top-k 20 -n 16 --system the -c 64";
    let (whole, notes) = run(&format!("tiny {flags}"));
    assert!(notes.contains("context 64"), "{notes}");
    assert_eq!(whole, run(&format!("plain.gguf {flags}")).0);

    let stop: String = whole.chars().skip(3).take(2).collect();
    store(json!({"stop": [stop]}));
    let (before, _) = whole.split_once(&stop).unwrap();
    assert_eq!(run(&format!("tiny {flags}")).0, format!("{before}\n"));
}

#[cfg(feature = "hub")]
#[allow(dead_code, reason = "the library's own tests use the other faults")]
#[path = "../../src/store/hub/mock.rs"]
mod mock;

/// What takes a whole process to test. The other faults are in the library's tests.
#[cfg(feature = "hub")]
mod hub {
    use std::io::{self, Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::process::Stdio;
    use std::thread::{sleep, spawn};
    use std::time::Duration;

    use super::mock::{Fault, Mock};
    use super::*;

    fn pull(home: &Home, mock: &Mock) -> Kiln {
        home.kiln("pull Owner/Repo").env("HF_ENDPOINT", &mock.url)
    }

    #[test]
    fn the_saved_login_is_sent_unless_another_token_is_given_or_the_user_is_offline() {
        let mock = Mock::start([("m-Q4_K_M.gguf", model())]);
        for (variable, value, token) in [
            ("HF_TOKEN", "", Some("hf_saved")),
            ("HF_TOKEN", "hf_given", Some("hf_given")),
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", None),
        ] {
            let home = Home::new();
            home.write("hf/token", "\u{feff}hf_saved\r\n");
            let offline = || pull(&home, &mock).env("HF_HUB_OFFLINE", "True");
            offline().fails(1, "HF_HUB_OFFLINE");
            assert!(mock.state().requests.is_empty());
            pull(&home, &mock).env(variable, value).succeeds();
            let request = mock.state().requests.pop().unwrap();
            let sent = (request.lines()).find_map(|it| it.strip_prefix("authorization: bearer "));
            assert_eq!(sent, token);
            offline().succeeds();
        }
    }

    #[test]
    fn a_draft_head_is_pulled_unless_it_is_declined_and_goes_with_its_model() {
        let files = [("m-Q4_K_M.gguf", model()), ("mtp-m.gguf", model())];
        let (home, mock) = (Home::new(), Mock::start(files));
        let head = home.path("kiln/models/hub/owner/repo/Q4_K_M/mtp-m.gguf");
        pull(&home, &mock).arg("--no-mtp").succeeds();
        pull(&home, &mock).env("HF_HUB_OFFLINE", "1").succeeds();
        assert!(!head.exists());
        pull(&home, &mock).succeeds();
        assert!(head.exists());
        home.kiln("rm Owner/Repo").succeeds();
        assert!(!head.exists());
    }

    #[test]
    fn a_pasted_address_is_pulled_kept_and_removed() {
        let (home, mock) = (Home::new(), Mock::start([("a/m.gguf", model())]));
        let address = "https://huggingface.co/Owner/Repo/resolve/main/a/m.gguf?download=true";
        let pull = || home.kiln("pull").arg(address);
        assert_eq!(
            pull().env("HF_ENDPOINT", &mock.url).stdout(),
            pull().stdout()
        );
        assert_eq!(home.list(), ["Owner/Repo:A--M kiln"]);
        home.kiln("rm").arg(address).succeeds();
        assert!(home.list().is_empty());
    }

    /// Starts a SOCKS5 proxy that leads to `mock` whatever it is asked for, and returns its URL.
    fn socks_to(mock: &Mock) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("socks5h://{}", listener.local_addr().unwrap());
        let hub = mock.url.replace("http://", "");
        let relay = move |mut client: TcpStream| -> io::Result<u64> {
            // The methods of authentication, and then the request, each come in one piece.
            for reply in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
                assert!(client.read(&mut [0; 512])? > 0);
                client.write_all(reply)?;
            }
            let mut hub = TcpStream::connect(&hub)?;
            let (mut from, mut to) = (client.try_clone()?, hub.try_clone()?);
            spawn(move || io::copy(&mut from, &mut to));
            io::copy(&mut hub, &mut client)
        };
        spawn(move || listener.incoming().flatten().for_each(|it| drop(relay(it))));
        url
    }

    #[test]
    fn a_proxy_is_chosen_by_scheme_and_never_bypassed() {
        let [direct, proxied] =
            ["GGUF direct", "GGUF proxied"].map(|it| Mock::start([("m.gguf", it)]));
        let socks = socks_to(&proxied);
        let pull_with = |home: &Home, variable: &str, value: &str| {
            let mut kiln = pull(home, &direct);
            for name in ["no_proxy", "all_proxy", "http_proxy", "https_proxy"] {
                kiln.0.env_remove(name).env_remove(name.to_uppercase());
            }
            kiln.env(variable, value)
        };
        for (variable, content) in [
            ("ALL_PROXY", "GGUF proxied"),
            ("http_proxy", "GGUF proxied"),
            ("HTTPS_PROXY", "GGUF proxied"),
        ] {
            let home = Home::new();
            let path = pull_with(&home, variable, &socks).stdout();
            assert_eq!(
                fs::read_to_string(path.trim()).unwrap(),
                content,
                "{variable}"
            );
        }
        let home = Home::new();
        let path = pull_with(&home, "HTTPS_PROXY", &proxied.url).stdout();
        assert_eq!(fs::read(path.trim()).unwrap(), b"GGUF direct");
        pull_with(&Home::new(), "ALL_PROXY", "socks6://127.0.0.1")
            .fails(1, "not a proxy's address");
    }

    #[test]
    fn a_killed_pull_leaves_no_model_and_the_next_one_resumes() {
        let (home, mock) = (Home::new(), Mock::start([("m-Q4_K_M.gguf", model())]));
        mock.state().faults.push_back(Fault::StallAfter(1000));
        let mut child = pull(&home, &mock).0.stderr(Stdio::null()).spawn().unwrap();
        let part = home.path("kiln/work/hub/owner/repo/Q4_K_M/downloads/m-Q4_K_M.gguf.part");
        while !part.metadata().is_ok_and(|file| file.len() == 1000) {
            assert!(child.try_wait().unwrap().is_none());
            sleep(Duration::from_millis(10));
        }
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(home.list(), ["owner/repo:Q4_K_M unfinished"]);

        let path = pull(&home, &mock).stdout();
        assert_eq!(fs::read(path.trim()).unwrap(), model());
        assert!(mock.state().requests[1].contains("range: bytes=1000-"));
        assert_eq!(home.list(), ["Owner/Repo:Q4_K_M kiln"]);
    }

    #[cfg(unix)]
    #[test]
    fn a_full_disk_leaves_no_model_and_rm_frees_the_download() {
        let (home, mock) = (Home::new(), Mock::start([("m-Q4_K_M.gguf", model())]));
        let output = crate::convert::with_tiny_disk(pull(&home, &mock)).output();
        assert!(String::from_utf8_lossy(&output.stderr).ends_with("free some disk space\n"));
        assert_eq!(home.list(), ["owner/repo:Q4_K_M unfinished"]);
        home.kiln("rm Owner/Repo").succeeds();
        assert!(home.list().is_empty());
    }

    #[test]
    fn a_repository_converts_as_its_folder_does() {
        let names = [
            "config.json",
            "1_Pooling/config.json",
            "modules.json",
            "model.safetensors",
            "vocab.txt",
        ];
        let files = names.map(|name| (name, fs::read(checkpoint("bert").join(name)).unwrap()));
        let (home, mock) = (Home::new(), Mock::start(files));
        let convert = home.kiln("convert Owner/Repo -o out.gguf --type q8_0");
        convert.env("HF_ENDPOINT", &mock.url).succeeds();
        assert!(home.list().is_empty());
        let (path, notes) = pull(&home, &mock).succeeds();
        assert!(
            notes.contains("for Owner/Repo:Q8_0, to keep about"),
            "{notes}"
        );

        let embed = |model: &Path| home.kiln("embed -p pots --device cpu").arg(model).stdout();
        let expected = embed(&checkpoint("bert"));
        assert_eq!(embed("out.gguf".as_ref()), expected);
        assert_eq!(embed(path.trim().as_ref()), expected);
    }
}
