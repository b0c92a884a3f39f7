//! Fetching from a hub on loopback that drops connections.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Output;
use std::sync::{Arc, Mutex};

use isotrain_testkit::oracle;

use crate::job::{isotrain, only_error, stderr};

const WEIGHTS: &str = "abc";
const SHA256: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

/// `me/net` moved to `me/new`. Its weights are in a file store, which sends a byte a connection.
fn answer(request: &str, store: &str, requests: usize) -> String {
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
        _ => reply("404 Not Found", "content-length: 0\r\n", ""),
    }
}

/// Returns the hub's address, and the requests that it and its store get.
fn serve() -> (String, Arc<Mutex<Vec<String>>>) {
    let listeners =
        ["127.0.0.1:0", "127.0.0.2:0"].map(|address| TcpListener::bind(address).unwrap());
    let [hub, store] =
        listeners.each_ref().map(|one| format!("http://{}", one.local_addr().unwrap()));
    let requests = Arc::new(Mutex::new(Vec::new()));
    for listener in listeners {
        let (store, requests) = (store.clone(), Arc::clone(&requests));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                let mut requests = requests.lock().unwrap();
                requests.push(request.clone());
                let _ = stream.write_all(answer(&request, &store, requests.len()).as_bytes());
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
    assert_eq!(std::fs::read_to_string(&path).unwrap(), WEIGHTS);
    oracle("hub_cache.py", &[&home.path().join("hub"), &"me/net", &path]);

    let seen = requests.lock().unwrap().clone();
    let (to_store, to_hub): (Vec<_>, Vec<_>) =
        seen.iter().partition(|request| request.contains(" /blob "));
    assert_eq!(to_store.len(), 3, "each byte comes once");
    assert!(
        to_hub.iter().all(|one| one.contains("Bearer secret"))
            && to_store.iter().all(|one| !one.contains("secret"))
    );
    assert!([fetch(""), fetch("1")].iter().all(|again| again.stdout == outputs[0].stdout));
    assert_eq!(requests.lock().unwrap().len(), seen.len());

    // As Python leaves a cache from which it wanted the weights alone.
    std::fs::remove_dir_all(home.path().join("hub/models--me--net/.no_exist")).unwrap();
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
