use std::thread;
use std::time::Duration;

use kiln_base::progress::Silent;
use serde_json::{Value, json};

use super::*;
use crate::hub::mock::{COMMIT, Detail, Fault, Mock, REPO, TOKEN};
use crate::pull::pull;

const LONG_TIMEOUT: Duration = Duration::from_secs(20);
const CONTENT: &[u8] = b"GGUF: twenty-six bytes all";
const PART: &str = "work/hub/owner/repo/Q4_K_M/downloads/m-Q4_K_M.gguf.part";

fn name(tag: &str) -> HubName {
    HubName::parse(&format!("{REPO}{tag}")).unwrap()
}

fn one_gguf(faults: impl IntoIterator<Item = Fault>) -> Mock {
    let mock = Mock::start([("m-Q4_K_M.gguf", CONTENT)]);
    mock.state().faults.extend(faults);
    mock
}

/// Each file holds the magic, and its own name.
fn holding(paths: &[&str]) -> Mock {
    Mock::start(paths.iter().map(|&path| (path, format!("GGUF {path}"))))
}

impl Home {
    fn pull(&self, mock: &Mock, tag: &str) -> Result<PathBuf> {
        let model = pull(
            &self.store,
            &mock.client(LONG_TIMEOUT),
            &name(tag),
            Companions::ALL,
            self,
        )?;
        assert_eq!(self.bytes_left.get(), 0);
        assert_eq!(self.store.find(&name(tag)).as_ref(), Some(&model));
        Ok(model)
    }

    fn pulled(&self, mock: &Mock, tag: &str) -> Vec<u8> {
        fs::read(self.pull(mock, tag).unwrap()).unwrap()
    }
}

#[test]
fn a_download_is_announced_and_stored_in_the_documented_layout() {
    let home = Home::new();
    assert_eq!(home.pulled(&one_gguf([]), ""), CONTENT);
    assert!(home.notices.take()[0].starts_with("downloading 26 B for Owner/Repo:Q4_K_M"));
    let slot = "models/hub/owner/repo/Q4_K_M";
    let files = home.files();
    assert_eq!(
        files,
        [
            format!("{slot}/entry.json"),
            format!("{slot}/m-Q4_K_M.gguf")
        ]
    );
    let entry = fs::read(home.store.root.join(&files[0])).unwrap();
    let expected = json!({
        "origin": {"kind": "hub", "repo": REPO, "revision": COMMIT, "default": true},
        "files": {"m-Q4_K_M.gguf": 26},
    });
    assert_eq!(serde_json::from_slice::<Value>(&entry).unwrap(), expected);
    assert!(
        home.store
            .find(&HubName::parse("owner/REPO:q4_k_m").unwrap())
            .is_some()
    );
}

#[test]
fn a_name_without_a_tag_means_q4_k_m_or_the_only_model() {
    let (home, mock) = (Home::new(), holding(&["m-Q4_K_M.gguf", "m-Q8_0.gguf"]));
    assert_eq!(home.pulled(&mock, ":q8_0"), b"GGUF m-Q8_0.gguf");
    assert_eq!(home.store.find(&name("")), None);
    assert_eq!(home.pulled(&mock, ""), b"GGUF m-Q4_K_M.gguf");
    let mock = holding(&["my model.gguf", "mmproj-F16.gguf"]);
    assert_eq!(Home::new().pulled(&mock, ""), b"GGUF my model.gguf");
}

#[test]
fn a_files_address_gives_that_file() {
    let paths = ["m-Q8_0.gguf", "m.gguf", "Q4_K_M/m.gguf", "Q8_0/m.gguf"];
    let (home, mock) = (Home::new(), holding(&paths));
    for path in paths {
        let address = format!("https://huggingface.co/{REPO}/resolve/main/{path}");
        let tag = HubName::parse(&address).unwrap().tag.unwrap();
        assert_eq!(
            home.pulled(&mock, &format!(":{tag}")),
            format!("GGUF {path}").as_bytes()
        );
    }
}

#[test]
fn the_wait_that_a_refusal_names_is_kept_unless_it_is_long() {
    let (home, start) = (Home::new(), std::time::Instant::now());
    let mock = one_gguf([Fault::Limit(r#"ratelimit: "resolvers";r=0;t=1"#)]);
    assert_eq!(home.pulled(&mock, ""), CONTENT);
    assert!(start.elapsed() >= Duration::from_secs(1));
    assert!(home.notices.take()[1].ends_with("retrying in 1 s"));

    let mock = one_gguf([Fault::Limit("retry-after: 3600")]);
    assert_error_contains(Home::new().pull(&mock, ""), "run this again in 3600 s");
    assert_eq!(mock.state().requests.len(), 1);
}

#[test]
fn a_split_model_comes_whole_or_not_at_all() {
    let parts = ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"];
    let home = Home::new();
    assert_error_contains(
        home.pull(&holding(&parts[..1]), ""),
        "00002-of-00002.gguf` of Owner/Repo is missing",
    );
    let first = home.pull(&holding(&parts), "").unwrap();
    assert!(first.ends_with("m-00001-of-00002.gguf"));
    assert!(first.with_file_name("m-00002-of-00002.gguf").exists());
}

#[test]
fn a_checkpoint_is_converted_and_its_downloads_removed() {
    let mut checkpoint = Checkpoint::tiny();
    for (shards, tag, format) in [(1, "", "q8_0"), (3, ":bf16", "bf16"), (1, ":q4_1", "q4_1")] {
        checkpoint.shards = shards;
        let (home, mock) = (Home::new(), Mock::start(checkpoint.files()));
        let gguf = Gguf::open(&home.pull(&mock, tag).unwrap()).unwrap();
        assert_eq!(
            gguf.tensor("blk.0.ffn_up.weight").unwrap().format.name,
            format
        );
        assert_eq!(home.files().len(), 2);
    }
}

#[test]
fn a_checkpoint_that_cannot_be_converted_is_refused_before_its_weights_are_fetched() {
    let cases = [
        ("config", "architectures", json!(["T5Model"]), "`T5Model`"),
        (
            "config",
            "quantization_config",
            json!({"quant_method": "gptq"}),
            "already quantised by `gptq`",
        ),
        (
            "tokenizer",
            "pre_tokenizer",
            json!({"type": "Whitespace"}),
            "tokenizer",
        ),
    ];
    for (file, key, value, cause) in cases {
        let mut checkpoint = Checkpoint::tiny();
        checkpoint.json[file][key] = value;
        let mock = Mock::start(checkpoint.files());
        let home = Home::new();
        assert_error_contains(home.pull(&mock, ""), cause);
        assert!(!mock.state().requests.concat().contains("safetensors"));
        assert!(crate::list::own(&home.store).is_empty(), "{cause}");
    }
}

#[test]
fn a_checkpoint_with_nan_weights_or_a_stray_shard_leaves_no_model() {
    let (mut nan, mut stray) = (Checkpoint::tiny(), Checkpoint::tiny());
    nan.tensors.values_mut().last().unwrap().1[0] = f32::NAN;
    stray.shards = 2;
    stray.json["model.safetensors.index"]["weight_map"]["x"] = json!("../../entry.json");
    for (checkpoint, cause) in [(nan, "NaN"), (stray, "not a file of its own folder")] {
        let home = Home::new();
        assert_error_contains(home.pull(&Mock::start(checkpoint.files()), ""), cause);
        assert_eq!(home.files(), [""; 0], "{cause}");
    }
}

#[test]
fn what_the_hub_lacks_or_withholds_is_named() {
    let home = Home::new();
    let mock = holding(&["m-Q5_K_S.gguf", "m-F16.gguf"]);
    assert_error_contains(
        home.pull(&mock, ":Q2_K"),
        "has no Q2_K; give Owner/Repo:TAG with one of F16, Q5_K_S",
    );
    assert_error_contains(home.pull(&mock, ""), "has no Q4_K_M");
    assert_error_contains(
        home.pull(&mock, "-typo"),
        "Owner/Repo-typo is not on the hub",
    );
    let checkpoint = Mock::start(Checkpoint::tiny().files());
    assert_error_contains(
        home.pull(&checkpoint, ":IQ1_S"),
        "has no IQ1_S; give Owner/Repo:TAG with one of BF16, F16, ",
    );
    assert_error_contains(
        home.pull(&holding(&["config.json", "pytorch_model.bin"]), ""),
        "pickle",
    );
    assert_error_contains(
        home.pull(&one_gguf([Fault::Refuse(401, "GatedRepo")]), ""),
        "is gated",
    );
}

#[test]
fn a_model_that_does_not_fit_on_the_disk_is_refused_before_it_is_fetched() {
    let (home, mock) = (Home::new(), one_gguf([]));
    mock.state().claimed_size = Some(10u64.pow(18));
    assert_error_contains(home.pull(&mock, ""), "this needs 1.00 EB in");
    assert!(mock.state().requests.is_empty());

    // Here the downloads fit, and what config.json says they will become does not.
    let mut checkpoint = Checkpoint::tiny();
    let config = &mut checkpoint.json["config"];
    for key in ["hidden_size", "intermediate_size"] {
        config[key] = json!(1 << 19);
    }
    config["num_hidden_layers"] = json!(2000);
    let mock = Mock::start(checkpoint.files());
    assert_error_contains(home.pull(&mock, ""), "free some disk space");
    assert!(!mock.state().requests.concat().contains("safetensors"));
}

#[test]
fn a_listed_name_cannot_leave_its_folder() {
    let home = Home::new();
    for path in ["../m-Q4_K_M.gguf", "/m-Q4_K_M.gguf", r"a\m-Q4_K_M.gguf"] {
        assert_error_contains(home.pull(&holding(&[path]), ""), "unsafe name");
    }
    assert_eq!(home.files(), [""; 0]);
}

#[test]
fn a_connection_may_drop_any_number_of_times_while_it_makes_headway() {
    let mock = one_gguf(vec![Fault::DropAfter(2); 10]);
    assert_eq!(Home::new().pulled(&mock, ""), CONTENT);
    assert!(mock.state().requests[10].contains("range: bytes=20-"));
}

#[test]
fn a_busy_hub_and_an_ignored_range_are_survived() {
    let faults = [
        Fault::Refuse(503, "-"),
        Fault::DropAfter(5),
        Fault::Refuse(429, "-"),
        Fault::IgnoreRange,
    ];
    assert_eq!(Home::new().pulled(&one_gguf(faults), ""), CONTENT);
}

#[test]
fn a_stalled_download_times_out_and_resumes() {
    let (home, mock) = (Home::new(), one_gguf([Fault::StallAfter(5)]));
    let model = pull(
        &home.store,
        &mock.client(Duration::from_millis(300)),
        &name(""),
        Companions::ALL,
        &home,
    );
    assert_eq!(fs::read(model.unwrap()).unwrap(), CONTENT);
}

#[test]
fn the_next_run_resumes_a_download_that_gave_up() {
    let mut faults = vec![Fault::DropAfter(0); 5];
    faults[0] = Fault::DropAfter(7);
    let (home, mock) = (Home::new(), one_gguf(faults));
    assert_error_contains(home.pull(&mock, ""), "broke off");
    assert_eq!(home.files(), [PART]);
    assert_eq!(home.pulled(&mock, ""), CONTENT);
    assert!(mock.state().requests[5].contains("range: bytes=7-"));
}

#[test]
fn leftovers_of_another_file_are_discarded() {
    for leftover in [&b"other"[..], &[b'x'; 26], &[b'x'; 100]] {
        let home = Home::new();
        let part = home.store.root.join(PART);
        fs::create_dir_all(part.parent().unwrap()).unwrap();
        fs::write(part, leftover).unwrap();
        assert_eq!(home.pulled(&one_gguf([]), ""), CONTENT);
    }
}

#[test]
fn a_wrong_hash_or_size_leaves_no_model() {
    let cases = [
        (Detail::Everywhere, Fault::FlipBit, "wrong hash"),
        (Detail::TreeOnly, Fault::FlipBit, "wrong hash"),
        (Detail::Everywhere, Fault::Shorten, "wrong size"),
    ];
    for (detail, fault, cause) in cases {
        let (home, mock) = (Home::new(), one_gguf([fault]));
        mock.state().detail = detail;
        assert_error_contains(home.pull(&mock, ""), cause);
        assert_eq!(home.files(), [PART]);
        assert_eq!(home.pulled(&mock, ""), CONTENT);
    }
}

#[test]
fn a_download_that_is_no_gguf_is_refused_and_deleted() {
    let parts = [
        ("m-00001-of-00002.gguf", "GGUF"),
        ("m-00002-of-00002.gguf", "<html>"),
    ];
    let home = Home::new();
    assert_error_contains(
        home.pull(&Mock::start(parts), ""),
        "00002-of-00002.gguf` of Owner/Repo is not a GGUF",
    );
    assert!(home.files().is_empty());
}

#[test]
fn a_small_file_is_checked_against_its_git_id() {
    let (home, mock) = (Home::new(), Mock::start([("m.gguf", "GGUF\n")]));
    // This id comes from `echo GGUF | git hash-object --stdin`.
    let id = "6aad6ce2ac9fa560abaa0bce36e0f6d2118ab69c";
    mock.state().git_ids.insert("m.gguf".into(), id);
    mock.state().faults.push_back(Fault::FlipBit);
    assert_error_contains(home.pull(&mock, ""), "wrong hash");
    assert_eq!(home.pulled(&mock, ""), b"GGUF\n");
}

#[test]
fn a_listing_of_bare_names_is_enough() {
    let mock = one_gguf([]);
    mock.state().detail = Detail::Nowhere;
    assert_eq!(Home::new().pulled(&mock, ""), CONTENT);
}

#[test]
fn the_token_follows_redirects_only_within_the_hub() {
    let storage = one_gguf([]);
    let hub = one_gguf([
        Fault::Redirect("".into()),
        Fault::Redirect(storage.url.clone()),
    ]);
    assert_eq!(Home::new().pulled(&hub, ""), CONTENT);
    let has_token =
        |mock: &Mock| Vec::from_iter(mock.state().requests.iter().map(|r| r.contains(TOKEN)));
    assert_eq!(
        (has_token(&hub), has_token(&storage)),
        (vec![true, true], vec![false])
    );
    let endless = one_gguf(vec![Fault::Redirect("".into()); 50]);
    assert_error_contains(Home::new().pull(&endless, ""), "redirects");
}

#[test]
fn pulls_at_the_same_time_download_once() {
    let (home, mock) = (Home::new(), one_gguf([]));
    let store = &home.store;
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let model = pull(
                    store,
                    &mock.client(LONG_TIMEOUT),
                    &name(""),
                    Companions::ALL,
                    &Silent,
                );
                assert_eq!(fs::read(model.unwrap()).unwrap(), CONTENT);
            });
        }
    });
    assert_eq!(mock.state().requests.len(), 1);
}

const WITH_PROJECTORS: [&str; 3] = ["m-Q4_K_M.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"];

impl Home {
    fn pull_alone(&self, mock: &Mock) -> PathBuf {
        let hub = mock.client(LONG_TIMEOUT);
        pull(&self.store, &hub, &name(""), NO_COMPANIONS, self).unwrap()
    }

    fn pull_companions(&self, mock: &Mock) -> Result<()> {
        crate::pull::missing_companions(
            &self.store,
            &mock.client(LONG_TIMEOUT),
            &name(""),
            Companions::ALL,
            self,
        )
    }
}

#[test]
fn a_projector_is_stored_and_listed_with_its_model_but_not_among_its_files() {
    let home = Home::new();
    let model = home.pull(&holding(&WITH_PROJECTORS), "").unwrap();
    let entry = fs::read(model.with_file_name("entry.json")).unwrap();
    let entry: Value = serde_json::from_slice(&entry).unwrap();
    assert_eq!(entry["files"], json!({"m-Q4_K_M.gguf": 18}));
    assert_eq!(entry["projectors"], json!({"mmproj-F16.gguf": 20}));
    assert_eq!(
        Companion::Projector.of_file(&model),
        [model.with_file_name("mmproj-F16.gguf")]
    );
    assert_eq!(list::own(&home.store)[0].0.bytes, 38);
}

#[test]
fn a_skipped_projector_comes_later_without_the_weights() {
    let (home, mock) = (Home::new(), holding(&WITH_PROJECTORS));
    let model = home.pull_alone(&mock);
    assert_eq!(home.files().len(), 2);

    mock.state().requests.clear();
    mock.state().faults.push_back(Fault::Refuse(403, ""));
    assert_error_contains(home.pull_companions(&mock), "denies access");
    assert_eq!(home.store.find(&name("")).as_ref(), Some(&model));
    mock.state().faults.push_back(Fault::DropAfter(7));
    home.pull_companions(&mock).unwrap();
    home.pull_companions(&mock).unwrap();
    let projector = fs::read(&Companion::Projector.of_file(&model)[0]).unwrap();
    assert_eq!(projector, b"GGUF mmproj-F16.gguf");
    let requests = mock.state().requests.clone();
    assert!(requests.len() == 3 && requests.iter().all(|it| it.contains("mmproj-f16")));
    assert_eq!(home.files().len(), 3);
}

#[test]
fn a_projector_is_not_added_to_weights_that_the_hub_has_replaced() {
    let (home, mock) = (Home::new(), holding(&WITH_PROJECTORS));
    home.pull_alone(&mock);
    (mock.state().files).insert("m-Q4_K_M.gguf".into(), CONTENT.into());
    assert_error_contains(home.pull_companions(&mock), "has changed on the hub");
}

const WITH_HEADS: [&str; 4] = [
    "m-Q4_K_M.gguf",
    "mmproj-F16.gguf",
    "MTP/m-F16-MTP.gguf",
    "MTP/m-Q8_0-MTP.gguf",
];

#[test]
fn a_draft_head_is_stored_with_its_model_which_is_whole_without_it() {
    let (home, mock) = (Home::new(), holding(&WITH_HEADS));
    let model = home.pull(&mock, "").unwrap();
    let entry = fs::read(model.with_file_name("entry.json")).unwrap();
    let entry: Value = serde_json::from_slice(&entry).unwrap();
    assert_eq!(entry["files"], json!({"m-Q4_K_M.gguf": 18}));
    assert_eq!(entry["draft_heads"], json!({"m-Q8_0-MTP.gguf": 24}));
    let head = model.with_file_name("m-Q8_0-MTP.gguf");
    let state = || {
        let found = with_companions(home.store.find(&name("")).unwrap());
        (found.draft_head, list::own(&home.store)[0].0.bytes)
    };
    assert_eq!(state(), (Some(head.clone()), 62));

    fs::remove_file(&head).unwrap();
    assert_eq!(state(), (None, 38));
    mock.state().requests.clear();
    home.pull_companions(&mock).unwrap();
    assert_eq!(state(), (Some(head), 62));
    assert_eq!(mock.state().requests.len(), 1);
}

#[test]
fn a_skipped_draft_head_comes_later_unless_the_hub_has_replaced_the_weights() {
    let mock = holding(&["m-Q4_K_M.gguf", "mtp-m.gguf"]);
    let homes = [Home::new(), Home::new()];
    let models = homes.each_ref().map(|home| home.pull_alone(&mock));
    homes[0].pull_companions(&mock).unwrap();
    (mock.state().files).insert("m-Q4_K_M.gguf".into(), CONTENT.into());
    homes[1].pull_companions(&mock).unwrap();
    assert_eq!(
        models.map(|it| Companion::DraftHead.of_file(&it).len()),
        [1, 0]
    );
    assert!(homes[1].notices.take()[1].contains("its draft head may not fit"));
}

#[test]
fn a_checkpoint_with_a_tower_is_stored_with_its_projector() {
    let folder = Path::new("../../tests/data/checkpoints/qwen35");
    let read = |name: String| (name.clone(), fs::read(folder.join(name)).unwrap());
    let mock = Mock::start(folders::descendants(folder, 1).into_iter().map(read));
    let home = Home::new();
    let model = home.pull(&mock, "").unwrap();
    assert_eq!(
        Companion::Projector.of_file(&model),
        [model.with_file_name("mmproj-model.gguf")]
    );
    assert_eq!(home.files().len(), 3);
}

#[test]
fn an_embedding_model_is_fetched_with_its_dense_modules() {
    let folder = Path::new("../../tests/data/checkpoints/embeddinggemma");
    let names = [1, 2].map(|depth| folders::descendants(folder, depth));
    let read = |name: String| Some((name.clone(), fs::read(folder.join(name)).ok()?));
    let mock = Mock::start(names.concat().into_iter().filter_map(read));
    let home = Home::new();
    let model = Gguf::open(&home.pull(&mock, "").unwrap()).unwrap();
    assert!(model.tensor("dense_3.weight").is_some());
}
