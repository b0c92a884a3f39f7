//! Requests to the hub, with retries.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use aws_lc_rs::digest;
use indicatif::{ProgressBar, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{cache, is_plain, variable};

/// Tries in a row that get nothing further. The wait between them doubles.
const TRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(250);
const MOST_REDIRECTS: u32 = 10;

/// A file on the hub.
pub(super) struct Remote {
    pub file: String,
    pub commit: String,
    /// The SHA-256 of a large file, and git's hash of a small one.
    pub etag: String,
    size: Option<u64>,
}

pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: String,
    repository: &'a str,
    token: Option<String>,
}

/// Runs `attempt` until it succeeds. Tries that raise `progress` are not counted.
fn retry<T>(progress: impl Fn() -> u64, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let (mut failures, mut furthest) = (0, progress());
    loop {
        let error = match attempt() {
            Err(error) if error.kind() != io::ErrorKind::StorageFull => error,
            outcome => return outcome,
        };
        failures = if progress() > furthest { 1 } else { failures + 1 };
        furthest = furthest.max(progress());
        if failures == TRIES {
            return Err(error);
        }
        tracing::warn!("the hub: {error}; trying again");
        std::thread::sleep(FIRST_WAIT * (1 << (failures - 1)));
    }
}

fn header<'r>(response: &'r Response<Body>, names: &[&str]) -> Option<&'r str> {
    names.iter().find_map(|name| response.headers().get(*name)?.to_str().ok())
}

fn unexpected(status: StatusCode) -> io::Error {
    io::Error::other(format!("it answered {status}"))
}

impl<'a> Client<'a> {
    pub fn new(repository: &'a str) -> Self {
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let patience = Some(Duration::from_secs(seconds.unwrap_or(20).clamp(1, 3600)));
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // The token must not follow a redirect to the hub's file store.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .user_agent(concat!("isotrain/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(patience)
            .timeout_connect(patience)
            .timeout_per_read(patience);
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let token =
            variable("HF_TOKEN").or_else(|| fs::read_to_string(cache::home().join("token")).ok());
        let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            repository,
            token,
        }
    }

    /// A `GET` follows redirects, and a `HEAD` does not.
    fn send(&self, method: Method, path: &str, from: u64) -> io::Result<Response<Body>> {
        let redirects = if method == Method::GET { MOST_REDIRECTS } else { 0 };
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.endpoint));
        request = request.header("accept-encoding", "identity");
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        let request = self.agent.configure_request(request.body(()).map_err(io::Error::other)?);
        let response = self.agent.run(request.max_redirects(redirects).build());
        response.map_err(|error| io::Error::other(format!("{}: {error}", self.endpoint)))
    }

    fn path(&self, revision: &str, file: &str) -> String {
        format!("/{}/resolve/{revision}/{file}", self.repository)
    }

    /// `None` if there is no such file, or none that this user may see.
    pub fn look_up(&self, revision: &str, file: &str) -> io::Result<Option<Remote>> {
        retry(|| 0, || self.look_up_once(revision, file))
    }

    fn look_up_once(&self, revision: &str, file: &str) -> io::Result<Option<Remote>> {
        let mut response = self.send(Method::HEAD, &self.path(revision, file), 0)?;
        // A redirect within the hub is a renamed model. One to the file store has the headers itself.
        for _ in 0..MOST_REDIRECTS {
            match header(&response, &["location"])
                .filter(|to| response.status().is_redirection() && to.starts_with('/'))
            {
                Some(to) => response = self.send(Method::HEAD, to, 0)?,
                None => break,
            }
        }
        match response.status().as_u16() {
            401 | 403 | 404 => return Ok(None),
            200..=399 => {}
            _ => return Err(unexpected(response.status())),
        }
        let plain = |names: &[&str]| {
            let value = header(&response, names)
                .map(|value| value.trim_start_matches("W/").trim_matches('"'));
            let absent =
                || io::Error::other(format!("its answer has no usable `{}` header", names[0]));
            value.filter(|value| is_plain(value)).map(str::to_owned).ok_or_else(absent)
        };
        let own_length =
            response.status().is_success().then(|| header(&response, &["content-length"]));
        let size = header(&response, &["x-linked-size"])
            .or(own_length.flatten())
            .and_then(|size| size.parse().ok());
        let (commit, etag) = (plain(&["x-repo-commit"])?, plain(&["x-linked-etag", "etag"])?);
        Ok(Some(Remote { file: file.into(), commit, etag, size }))
    }

    /// Completes the file at `partial`, from wherever an earlier download got to.
    pub fn download(&self, remote: &Remote, partial: &Path) -> io::Result<()> {
        if let Some(size @ 1_000_000..) = remote.size {
            tracing::info!(
                "fetching {} of {} ({} MB)",
                remote.file,
                self.repository,
                size / 1_000_000
            );
        }
        let style = ProgressStyle::with_template(
            "{bar:30.cyan/dim} {decimal_bytes}/{decimal_total_bytes}  {eta} left",
        );
        let bar = ProgressBar::new(remote.size.unwrap_or(0))
            .with_style(style.expect("a valid template").progress_chars("━╸─"));
        let length = || partial.metadata().map_or(0, |found| found.len());
        let outcome = retry(length, || {
            let from = length();
            if remote.size.is_none_or(|size| from < size || size == 0) {
                self.append(remote, partial, if remote.size.is_some() { from } else { 0 }, &bar)?;
            }
            verify(remote, partial)
        });
        bar.finish_and_clear();
        outcome
    }

    fn append(
        &self,
        remote: &Remote,
        partial: &Path,
        from: u64,
        bar: &ProgressBar,
    ) -> io::Result<()> {
        let response = self.send(Method::GET, &self.path(&remote.commit, &remote.file), from)?;
        let from = match response.status() {
            StatusCode::PARTIAL_CONTENT => from,
            StatusCode::OK => 0,
            status => return Err(unexpected(status)),
        };
        let mut file = OpenOptions::new().create(true).append(true).open(partial)?;
        file.set_len(from)?;
        bar.set_position(from);
        let body = response
            .into_body()
            .into_reader()
            .take(remote.size.map_or(u64::MAX, |size| size - from));
        io::copy(&mut bar.wrap_read(body), &mut file)?;
        file.sync_all()
    }
}

/// Removes a file that is whole but wrong.
fn verify(remote: &Remote, partial: &Path) -> io::Result<()> {
    let (mut file, mut hash) = (File::open(partial)?, digest::Context::new(&digest::SHA256));
    let length = file.metadata()?.len();
    if remote.size.is_some_and(|size| length < size) {
        return Err(io::Error::other(format!("{} arrived only in part", remote.file)));
    }
    let mut block = vec![0; 1 << 20];
    while let count @ 1.. = file.read(&mut block)? {
        hash.update(&block[..count]);
    }
    let hash: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    if remote.size.is_some_and(|size| length > size)
        || (remote.etag.len() == hash.len() && remote.etag != hash)
    {
        fs::remove_file(partial)?;
        return Err(io::Error::other(format!("{} arrived with the wrong checksum", remote.file)));
    }
    Ok(())
}
