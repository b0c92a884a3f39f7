//! Requests to the hub, with retries.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use aws_lc_rs::digest;
use indicatif::{ProgressBar, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{cache, is_plain, is_set, variable};

/// Tries in a row that get nothing further. The wait between them doubles.
const TRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// The hub limits requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const MOST_REDIRECTS: u32 = 10;

/// A file on the hub.
pub(super) struct Remote {
    pub file: String,
    pub commit: String,
    /// The SHA-256 of a large file, and git's hash of a small one.
    pub etag: String,
    size: Option<u64>,
}

/// What the hub says of a file.
pub(super) enum Answer {
    Found(Remote),
    /// The revision has no such file, which it will never get.
    NoSuchFile,
    /// There is no such model or revision, or none that this user may see.
    Refused(StatusCode),
}

/// An answer that a later try may not get.
#[derive(Debug, thiserror::Error)]
#[error("it answered {status}")]
struct Unexpected {
    status: StatusCode,
    /// How long it has asked to be left alone.
    wait: Option<Duration>,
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
        match error.get_ref().and_then(|inner| inner.downcast_ref::<Unexpected>()?.wait) {
            Some(wait) if wait > LONGEST_WAIT => {
                return Err(io::Error::other(format!(
                    "{error}, and asks for a wait of {} s",
                    wait.as_secs()
                )));
            }
            Some(wait) => {
                tracing::warn!(
                    "the hub: {error}; trying again in {} s, as it asks",
                    wait.as_secs()
                );
                std::thread::sleep(wait + FIRST_WAIT);
            }
            None => {
                tracing::warn!("the hub: {error}; trying again");
                std::thread::sleep(FIRST_WAIT * (1 << (failures - 1)));
            }
        }
    }
}

fn header<'r>(response: &'r Response<Body>, names: &[&str]) -> Option<&'r str> {
    names.iter().find_map(|name| response.headers().get(*name)?.to_str().ok())
}

/// The wait is from `Retry-After`, or from a `RateLimit` such as `"resolvers";r=0;t=55`.
fn unexpected(response: &Response<Body>) -> io::Error {
    let until_reset = || {
        let mut parts =
            header(response, &["ratelimit"])?.split([';', ',']).map(|part| part.replace(' ', ""));
        parts.find(|part| part == "r=0")?;
        parts.find_map(|part| part.strip_prefix("t=")?.parse().ok())
    };
    let seconds = until_reset().or_else(|| header(response, &["retry-after"])?.trim().parse().ok());
    io::Error::other(Unexpected {
        status: response.status(),
        wait: seconds.map(Duration::from_secs),
    })
}

fn token() -> Option<String> {
    let file = cache::path_variable("HF_TOKEN_PATH").unwrap_or(cache::home().join("token"));
    let token = variable("HF_TOKEN")
        .or(variable("HUGGING_FACE_HUB_TOKEN"))
        .or_else(|| fs::read_to_string(file).ok());
    token
        .map(|token| token.trim().to_owned())
        .filter(|token| !token.is_empty() && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

/// The scheme, the host and the port.
fn origin(address: &Uri) -> Option<(&str, String, u16)> {
    let usual = if address.scheme_str()? == "https" { 443 } else { 80 };
    Some((
        address.scheme_str()?,
        address.host()?.to_lowercase(),
        address.port_u16().unwrap_or(usual),
    ))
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
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            repository,
            token: token(),
        }
    }

    /// A `GET` follows redirects, and a `HEAD` does not.
    fn send(&self, method: Method, address: &str, from: u64) -> io::Result<Response<Body>> {
        let redirects = if method == Method::GET { MOST_REDIRECTS } else { 0 };
        let mut request = Request::builder().method(method).uri(address);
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

    fn address(&self, revision: &str, file: &str) -> String {
        format!(
            "{}/{}/resolve/{}/{file}",
            self.endpoint,
            self.repository,
            revision.replace('/', "%2F")
        )
    }

    pub fn look_up(&self, revision: &str, file: &str) -> io::Result<Answer> {
        retry(|| 0, || self.look_up_once(revision, file))
    }

    /// Where a redirect within the hub leads, as for a renamed model. One to the file store is not
    /// followed: it has the file's headers itself, and the token must not go there.
    fn within_the_hub(&self, response: &Response<Body>) -> Option<String> {
        let leads_on =
            response.status().is_redirection() && header(response, &["x-linked-etag"]).is_none();
        let target = header(response, &["location"]).filter(|_| leads_on)?;
        let endpoint: Uri = self.endpoint.parse().ok()?;
        let scheme = endpoint.scheme_str()?;
        let address = match target {
            _ if target.starts_with("//") => format!("{scheme}:{target}"),
            _ if target.starts_with('/') => format!("{scheme}://{}{target}", endpoint.authority()?),
            _ => target.into(),
        };
        (origin(&address.parse().ok()?)? == origin(&endpoint)?).then_some(address)
    }

    fn look_up_once(&self, revision: &str, file: &str) -> io::Result<Answer> {
        let mut response = self.send(Method::HEAD, &self.address(revision, file), 0)?;
        for _ in 0..MOST_REDIRECTS {
            let Some(address) = self.within_the_hub(&response) else { break };
            response = self.send(Method::HEAD, &address, 0)?;
        }
        match response.status().as_u16() {
            404 if header(&response, &["x-error-code"]) == Some("EntryNotFound") => {
                return Ok(Answer::NoSuchFile);
            }
            401 | 403 | 404 => return Ok(Answer::Refused(response.status())),
            200..=399 => {}
            _ => return Err(unexpected(&response)),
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
        Ok(Answer::Found(Remote { file: file.into(), commit, etag, size }))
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
        let response = self.send(Method::GET, &self.address(&remote.commit, &remote.file), from)?;
        let from = match response.status() {
            StatusCode::PARTIAL_CONTENT => from,
            StatusCode::OK => 0,
            _ => return Err(unexpected(&response)),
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
