//! WebDataset's tar files, in which the members `KEY.jpg` and `KEY.cls` make a sample.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use isotrain_comm::wording::{self, spelled};
use serde_json::{Map, Value};

use super::archives::Archives;
use super::catalog::Catalog;
use super::json::{self, scalar_text};
use super::labels::Labels;
use super::walk::{has_image_ending, is_litter};
use super::{LabelKind, ReadContext, SourceOptions, columns};
use crate::regular_file::open_regular;
use crate::{Error, Result, text};

const MOST_LABEL_BYTES: u64 = 1 << 20;

struct Member {
    /// What follows the first dot of the file's name.
    ending: String,
    offset: u64,
    length: u64,
}

/// The members by key, so that their order in the archive does not matter.
///
/// Archives that were joined may each count their keys from the start. So a name that comes again
/// begins the next part, and a key is known by its part's number too.
fn list(file: &File, length: u64) -> io::Result<BTreeMap<(usize, String), Vec<Member>>> {
    let mut start = [0; 4];
    file.read_exact_at(&mut start, 0)
        .map_err(|_| io::Error::other("this tar file is empty or truncated"))?;
    if matches!(start, [0x1F, 0x8B, ..] | [0x28, 0xB5, 0x2F, 0xFD] | [0xFD, b'7', b'z', b'X']) {
        let problem = "a compressed tar file cannot be read in a random order: decompress it, or if it holds class folders, extract them";
        return Err(io::Error::other(problem));
    }
    let damaged = |error: io::Error| {
        // The library's message may quote the bytes that it found.
        let cause: String = error.to_string().chars().take_while(|&letter| letter != ':').collect();
        io::Error::other(format!("this tar file is truncated or damaged ({cause})"))
    };
    let (mut samples, mut end) = (BTreeMap::<_, Vec<Member>>::new(), 0);
    let mut part = 0;
    let mut archive = tar::Archive::new(file);
    // Archives that were joined have end marks in the middle.
    archive.set_ignore_zeros(true);
    for entry in archive.entries_with_seek().map_err(damaged)? {
        let entry = entry.map_err(damaged)?;
        let (path, offset) = (entry.path()?, entry.raw_file_position());
        end = offset.saturating_add(entry.size());
        let is_hidden = |own| matches!(own, Component::Normal(name) if is_litter(name));
        let kind = entry.header().entry_type();
        if kind.is_dir() || kind.is_pax_global_extensions() || path.components().any(is_hidden) {
            continue;
        }
        let path = spelled(&*path);
        if !kind.is_file() && !kind.is_contiguous() {
            let problem = "is a link or a special file: pack with `tar -h --hard-dereference`";
            return Err(io::Error::other(format!("{path} {problem}")));
        }
        let path = path.trim_start_matches("./");
        let name_start = path.rfind('/').map_or(0, |slash| slash + 1);
        if let Some(dot) = path[name_start..].find('.').map(|dot| name_start + dot) {
            let member = Member { ending: path[dot + 1..].into(), offset, length: entry.size() };
            let earlier = samples.get(&(part, path[..dot].to_owned()));
            part += usize::from(
                earlier.is_some_and(|all| all.iter().any(|own| own.ending == member.ending)),
            );
            samples.entry((part, path[..dot].to_owned())).or_default().push(member);
        }
    }
    // A whole archive has a block of zeros after its last member.
    match end.saturating_add(512) <= length {
        true => Ok(samples),
        false => Err(io::Error::other("this tar file is truncated")),
    }
}

fn label(
    file: &File,
    members: &[Member],
    options: &SourceOptions,
) -> std::result::Result<(String, LabelKind), String> {
    let text_of = |member: &Member| {
        let mut bytes = vec![0; member.length.min(MOST_LABEL_BYTES) as usize];
        file.read_exact_at(&mut bytes, member.offset).map_err(|error| error.to_string())?;
        let decoded = text::decode(&bytes, options.known_encoding())
            .filter(|_| member.length <= MOST_LABEL_BYTES);
        decoded.ok_or_else(|| {
            format!(
                "its .{} is not a text of at most 1 MiB, in UTF-8 or in `data.encoding`",
                member.ending
            )
        })
    };
    let with =
        |ending: &str| members.iter().find(|member| member.ending.eq_ignore_ascii_case(ending));
    let mut usual = [("cls", LabelKind::Classes), ("txt", LabelKind::Text)];
    usual.sort_by_key(|(_, kind)| Some(*kind) != options.labels);
    let plain = match &options.label_column {
        Some(ending) => with(ending).map(|member| (member, LabelKind::Classes)),
        None => usual.iter().find_map(|(ending, kind)| Some((with(ending)?, *kind))),
    };
    if let Some((member, kind)) = plain {
        return Ok((text_of(member)?.trim().into(), options.labels.unwrap_or(kind)));
    }
    let record = text_of(with("json").ok_or("it has no label in a .cls, .txt or .json member")?)?;
    let record: Map<_, Value> = json::parse(&record)?;
    let (names, values): (Vec<_>, Vec<_>) = record.iter().unzip();
    let (column, kind) = columns::label(&names, None, options)?;
    let label = scalar_text(values[column]);
    Ok((label.ok_or_else(|| format!("`{}` is not a string or a number", names[column]))?, kind))
}

pub(super) fn read(files: &[PathBuf], context: &mut ReadContext) -> Result<Catalog> {
    let (mut store, mut labels) = (Archives::default(), None);
    for path in files {
        let (file, length) = open_regular(path).map_err(|error| Error::file(path, error))?;
        store.begin(path, path);
        let mut without_image = Vec::new();
        for ((_, key), members) in list(&file, length).map_err(|error| Error::file(path, error))? {
            let wrong = |problem: String| Error::file(path, format!("sample `{key}`: {problem}"));
            let is_image =
                |member: &&Member| has_image_ending(Path::new(&format!("_.{}", member.ending)));
            let image = match members.iter().filter(is_image).collect::<Vec<_>>()[..] {
                [] => {
                    without_image.push(key);
                    continue;
                }
                [image] => image,
                [first, second, ..] => {
                    let (first, second) = (&first.ending, &second.ending);
                    return Err(wrong(format!(
                        "it has two images, .{first} and .{second}, and may have only one: masks are not read"
                    )));
                }
            };
            let (label, kind) = label(&file, &members, context.options).map_err(wrong)?;
            labels.get_or_insert_with(|| Labels::new(kind)).push(&label).map_err(wrong)?;
            store.push(image.offset, image.length);
            store.names.push(format!("{key}.{}", image.ending));
        }
        context.notices.extend(without_image.first().map(|key| {
            let keys = wording::count(without_image.len(), "key");
            let path = path.display();
            format!("{path}: skipped {keys} without an image, such as `{key}`")
        }));
    }
    let mut labels = labels.unwrap_or(Labels::new(LabelKind::Classes));
    labels.sort();
    Ok(Catalog::new(store, labels))
}
