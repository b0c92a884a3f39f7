//! Fetching from a hub on loopback that drops connections.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use isotrain_testkit::oracle;

use crate::job::{Job, isotrain, only_error, stderr};

const WEIGHTS: &str = "abc";
/// Longer than all the waits between tries that the hub has not asked for.
const WINDOW: Duration = Duration::from_secs(5);
/// When each model that is limited was first asked for.
static LIMITS: Mutex<BTreeMap<String, Instant>> = Mutex::new(BTreeMap::new());
const SHA256: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

/// `me/net` moved to `me/new`. Its weights are in a file store, which sends a byte a connection.
fn answer(request: &str, [hub, store]: &[String; 2], requests: usize) -> String {
    let reply = |status: &str, headers: &str, body: &str| {
        format!(
            "HTTP/1.1 {status}\r\nconnection: close\r\nx-repo-commit: c0ffee\r\n{headers}\r\n{body}"
        )
    };
    let from: usize =
        request.split_once("range: bytes=").map_or(0, |(_, rest)| rest[..1].parse().unwrap());
    match request.split(' ').nth(1).unwrap() {
        _ if requests == 1 => reply("503 Busy", "content-length: 0\r\n", ""),
        path if path.starts_with("/me/net/") => reply(
            "307 Moved",
            &format!("content-length: 0\r\nlocation: {}\r\n", path.replace("/net/", "/new/")),
            "",
        ),
        path if path.starts_with("/me/") && path.ends_with("model.safetensors") => {
            let blob = if path.starts_with("/me/new/") { "blob" } else { "wrong" };
            let headers = format!(
                "location: {store}/{blob}\r\nx-linked-etag: \"{SHA256}\"\r\nx-linked-size: 3\r\n"
            );
            reply("302 Found", &format!("content-length: 0\r\n{headers}"), "")
        }
        "/blob" => {
            let status = if from == 0 { "200 OK" } else { "206 Partial" };
            reply(status, &format!("content-length: {}\r\n", 3 - from), &WEIGHTS[from..=from])
        }
        "/wrong" => reply("200 OK", "content-length: 3\r\n", "xyz"),
        path if path.starts_with("/us/") => answer_for_us(request, path, hub, &reply),
        _ => reply("404 Not Found", "content-length: 0\r\nx-error-code: EntryNotFound\r\n", ""),
    }
}

/// Small models that each meet one more of the hub's ways.
fn answer_for_us(
    request: &str,
    path: &str,
    hub: &str,
    reply: &dyn Fn(&str, &str, &str) -> String,
) -> String {
    let empty =
        |status: &str, headers: &str| reply(status, &format!("content-length: 0\r\n{headers}"), "");
    let (model, file) = (path.split('/').nth(2).unwrap(), path.rsplit('/').next().unwrap());
    let body = match (model, file) {
        ("moved", _) => {
            return empty(
                "307 Moved",
                &format!("location: {hub}{}\r\n", path.replace("/moved/", "/open/")),
            );
        }
        ("private", _) if !request.contains("Bearer from-file") => {
            return empty("401 Unauthorized", "");
        }
        ("gated", "config.json") => return empty("403 Forbidden", "x-error-code: GatedRepo\r\n"),
        ("swamped", _) => return empty("429 Too Many Requests", "retry-after: 86400\r\n"),
        ("limited" | "busy", _)
            if LIMITS
                .lock()
                .unwrap()
                .entry(model.into())
                .or_insert_with(Instant::now)
                .elapsed()
                < WINDOW =>
        {
            let wait =
                if model == "busy" { "retry-after: 5" } else { "ratelimit: \"resolvers\";r=0;t=5" };
            return empty("429 Too Many Requests", &format!("{wait}\r\n"));
        }
        ("proposed", _) if !path.contains("/refs%2Fpr%2F1/") && !path.contains("/c0ffee/") => {
            return empty("404 Not Found", "x-error-code: RevisionNotFound\r\n");
        }
        ("split", "model.safetensors.index.json") => {
            r#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#
        }
        ("split", "1.safetensors" | "2.safetensors") => WEIGHTS,
        (_, "model.safetensors") if model != "split" => WEIGHTS,
        _ => return empty("404 Not Found", "x-error-code: EntryNotFound\r\n"),
    };
    let headers =
        format!("content-length: {}\r\netag: \"{}\"\r\n", body.len(), file.replace('.', ""));
    reply("200 OK", &headers, if request.starts_with("GET") { body } else { "" })
}

/// Returns the hub's address, and the requests that it and its store get.
fn serve() -> (String, Arc<Mutex<Vec<String>>>) {
    let listeners =
        ["127.0.0.1:0", "127.0.0.2:0"].map(|address| TcpListener::bind(address).unwrap());
    let [hub, store] =
        listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
    let requests = Arc::new(Mutex::new(Vec::new()));
    for listener in listeners {
        let (addresses, requests) = ([hub.clone(), store.clone()], Arc::clone(&requests));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                let mut requests = requests.lock().unwrap();
                requests.push(request.clone());
                let _ = stream.write_all(answer(&request, &addresses, requests.len()).as_bytes());
            }
        });
    }
    (hub, requests)
}

fn fetch(model: &str, hub: &str, home: &Path, offline: &str) -> Output {
    let variables = [("HF_ENDPOINT", hub), ("HF_TOKEN", "secret"), ("HF_HUB_OFFLINE", offline)];
    isotrain()
        .args(["weights", "fetch", model])
        .envs(variables)
        .env("HF_HOME", home)
        .output()
        .unwrap()
}

#[test]
fn a_model_is_fetched_once_through_faults_into_the_standard_cache() {
    let ((hub, requests), home) = (serve(), tempfile::tempdir().unwrap());
    let fetch = |offline| fetch("hf:me/net", &hub, home.path(), offline);
    assert!(only_error(&fetch("1")).contains("it is not in the cache, and HF_HUB_OFFLINE is set"));
    let outputs = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| fetch(""))).map(|job| job.join().unwrap())
    });
    let path = home.path().join("hub/models--me--net/snapshots/c0ffee/model.safetensors");
    for output in &outputs {
        assert_eq!(output.stdout, format!("{}\n", path.display()).as_bytes(), "{}", stderr(output));
    }
    assert_eq!(fs::read_to_string(&path).unwrap(), WEIGHTS);
    oracle("hub_cache.py", &[&home.path().join("hub"), &"me/net", &path]);

    let seen = requests.lock().unwrap().clone();
    let (to_store, to_hub): (Vec<_>, Vec<_>) =
        seen.iter().partition(|request| request.contains(" /blob "));
    assert_eq!(to_store.len(), 3, "each byte comes once");
    assert!(
        to_hub.iter().all(|request| request.contains("Bearer secret"))
            && to_store.iter().all(|request| !request.contains("secret"))
    );
    assert!([fetch(""), fetch("1")].iter().all(|again| again.stdout == outputs[0].stdout));
    assert_eq!(requests.lock().unwrap().len(), seen.len());

    // As Python leaves a cache from which it wanted the weights alone.
    fs::remove_dir_all(home.path().join("hub/models--me--net/.no_exist")).unwrap();
    assert_eq!(fetch("").stdout, outputs[0].stdout);
    assert!(!self::fetch("hf:me/net/other.bin", &hub, home.path(), "").status.success());
    let later = &requests.lock().unwrap()[seen.len()..];
    assert!(
        !later.is_empty() && later.iter().all(|request| request.contains("/resolve/c0ffee/")),
        "{later:?}"
    );
}

#[test]
fn wrong_names_and_wrong_bytes_are_errors() {
    let ((hub, _), home) = (serve(), tempfile::tempdir().unwrap());
    for (model, status, expected) in [
        ("hf:nobody/net", 2, "the hub has no model.safetensors or pytorch_model.bin in nobody/net"),
        ("hf:me/../net", 2, "is not of the form hf:owner/name"),
        ("hf:me/bad", 1, "model.safetensors arrived with the wrong checksum"),
    ] {
        let output = fetch(model, &hub, home.path(), "");
        assert!(
            output.status.code() == Some(status) && only_error(&output).contains(expected),
            "{output:?}"
        );
    }
    assert_eq!(home.path().join("hub/models--me--bad/blobs").read_dir().unwrap().count(), 0);
}

#[test]
fn the_cache_is_left_as_huggingface_hub_leaves_it() {
    let ((hub, _), home) = (serve(), tempfile::tempdir().unwrap());
    let token = home.path().join("elsewhere");
    fs::write(&token, "from-file\n").unwrap();
    for model in ["us/moved", "us/private", "us/gated", "us/proposed@refs/pr/1"] {
        let mut command = isotrain();
        command.args(["weights", "fetch", &format!("hf:{model}")]).env("HF_ENDPOINT", &hub);
        let output =
            command.env("HF_HOME", home.path()).env("HF_TOKEN_PATH", &token).output().unwrap();
        assert!(output.status.success(), "{}", stderr(&output));
        assert_eq!(stderr(&output).contains("the hub answered 403"), model == "us/gated");
    }
    oracle(
        "hub_client.py",
        &[
            &hub,
            &token,
            &home.path().join("hub"),
            &"us/moved",
            &"us/private",
            &"us/gated",
            &"us/proposed@refs/pr/1",
        ],
    );
    let anonymous = fetch("hf:us/private", &hub, &home.path().join("other"), "");
    assert!(only_error(&anonymous).contains("the hub answered 401 Unauthorized for us/private"));
}

#[test]
fn a_rate_limit_is_waited_out_unless_that_is_too_long() {
    let ((hub, _), home) = (serve(), tempfile::tempdir().unwrap());
    let fetch = |model| fetch(model, &hub, home.path(), "");
    let outputs = std::thread::scope(|scope| {
        ["hf:us/limited", "hf:us/busy"]
            .map(|model| scope.spawn(move || fetch(model)))
            .map(|job| job.join().unwrap())
    });
    for output in outputs {
        assert!(
            output.status.success() && stderr(&output).contains("trying again in 5 s"),
            "{}",
            stderr(&output)
        );
    }
    assert!(
        only_error(&fetch("hf:us/swamped"))
            .contains("429 Too Many Requests, and asks for a wait of 86400 s")
    );
}

#[test]
fn weights_in_several_files_are_fetched_whole_and_can_be_copied_as_the_hint_says() {
    let ((hub, _), home) = (serve(), tempfile::tempdir().unwrap());
    let (first, second) = (home.path().join("first"), home.path().join("second"));
    assert!(only_error(&fetch("hf:us/split", &hub, &second, "1")).contains("`cp -RL`"));
    assert!(fetch("hf:us/split", &hub, &first, "").status.success());
    // huggingface_hub may keep a file outside the model's folder, for other models to share.
    let (model, shared) = (first.join("hub/models--us--split"), first.join("hub/shared"));
    fs::rename(model.join("blobs/2safetensors"), &shared).unwrap();
    std::os::unix::fs::symlink("../../shared", model.join("blobs/2safetensors")).unwrap();
    fs::create_dir_all(second.join("hub")).unwrap();
    assert!(
        Command::new("cp").arg("-RL").args([model, second.join("hub")]).status().unwrap().success()
    );
    fs::remove_dir_all(first).unwrap();
    assert!(fetch("hf:us/split", &hub, &second, "1").status.success());
    fs::remove_file(second.join("hub/models--us--split/snapshots/c0ffee/2.safetensors")).unwrap();
    assert!(!fetch("hf:us/split", &hub, &second, "1").status.success());
}

#[test]
fn a_run_keeps_the_commit_that_it_started_from() {
    let home = tempfile::tempdir().unwrap();
    let model = home.path().join("hub/models--us--net");
    fs::create_dir_all(model.join("refs")).unwrap();
    for (commit, seed) in [("0ld", "seed=1"), ("new", "seed=2")] {
        fs::create_dir_all(model.join("snapshots").join(commit)).unwrap();
        let weights = Job::lenet(1, &["train.steps=1", seed]).succeed().read("model.safetensors");
        fs::write(model.join("snapshots").join(commit).join("model.safetensors"), weights).unwrap();
    }
    let mut job = Job::lenet(1, &["train.steps=2", "model.weights=hf:us/net"]);
    job.command.env("HF_HOME", home.path()).env("HF_HUB_OFFLINE", "1");
    let results = ["0ld", "new"].map(|main| {
        fs::write(model.join("refs/main"), main).unwrap();
        assert!(job.messages().contains("starting from the weights of hf:us/net@0ld"));
        // As if it had been killed before its first checkpoint.
        let (weights, run) = (job.read("model.safetensors"), job.runs().remove(0));
        fs::remove_dir_all(run.join("checkpoints")).unwrap();
        ["model.safetensors", "model-best.safetensors"]
            .into_iter()
            .for_each(|file| fs::remove_file(run.join(file)).unwrap());
        weights
    });
    assert!(results[0] == results[1]);
}
