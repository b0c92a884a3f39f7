//! The three ways in which `torch.save` has packed a pickle with its tensors' storages.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::path::Path;

use zip::ZipArchive;

use super::pickle::{Id, Node, Pickle, damaged, take, unsigned};
use crate::tensor::ElementType;

/// Each class of storage, the bytes of an element, and its type if it is read.
const STORAGES: [(&str, u64, Option<ElementType>); 13] = [
    ("FloatStorage", 4, Some(ElementType::F32)),
    ("DoubleStorage", 8, Some(ElementType::F64)),
    ("HalfStorage", 2, Some(ElementType::F16)),
    ("BFloat16Storage", 2, Some(ElementType::BF16)),
    ("LongStorage", 8, Some(ElementType::I64)),
    ("IntStorage", 4, Some(ElementType::I32)),
    ("ShortStorage", 2, Some(ElementType::I16)),
    ("CharStorage", 1, Some(ElementType::I8)),
    ("ByteStorage", 1, Some(ElementType::U8)),
    ("BoolStorage", 1, Some(ElementType::Bool)),
    ("ComplexFloatStorage", 8, None),
    ("ComplexDoubleStorage", 16, None),
    ("QInt32Storage", 4, None),
];

/// A place in a storage.
#[derive(Debug, Clone)]
pub(super) struct Storage {
    pub key: String,
    pub kind: Option<ElementType>,
    pub element_bytes: u64,
    /// In elements.
    pub offset: i64,
}

/// A tensor, apart from its values.
#[derive(Debug, Clone)]
pub(super) struct View {
    pub storage: Storage,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
}

impl Storage {
    fn new(pickle: &Pickle, class: Id, key: Id) -> Option<Self> {
        let class = pickle.text(class)?.rsplit('.').next()?;
        let known = STORAGES.iter().find(|(name, ..)| *name == class);
        let (element_bytes, kind) = known.map_or((1, None), |&(_, bytes, kind)| (bytes, kind));
        Some(Self { key: pickle.key(key)?, kind, element_bytes, offset: 0 })
    }

    /// From `("storage", class, key, device, length)`, which old files follow with a view.
    pub fn of(pickle: &Pickle, id: Id) -> Option<Self> {
        let Node::Persistent(fields) = pickle.nodes[id] else { return None };
        let [_, class, key, _, _, view @ ..] = pickle.items(fields) else { return None };
        let offset = view.first().and_then(|&view| pickle.int(*pickle.items(view).get(1)?));
        Some(Self { offset: offset.unwrap_or(0), ..Self::new(pickle, *class, *key)? })
    }
}

pub(super) struct Container {
    pub pickle: Pickle,
    /// A tar file's, which its pickle names by their keys.
    pub tensors: HashMap<String, View>,
    pub storages: Storages,
}

pub(super) enum Storages {
    /// And the folder in it.
    Zip(ZipArchive<BufReader<File>>, String),
    /// The bytes, and where each storage is in them.
    Packed(Vec<u8>, HashMap<String, Range<usize>>),
}

fn unsupported(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, what)
}

fn entry(zip: &mut ZipArchive<BufReader<File>>, name: &str, most: u64) -> io::Result<Vec<u8>> {
    let mut entry = zip.by_name(name).map_err(|error| damaged(format!("{name}: {error}")))?;
    let (mut bytes, size) = (Vec::new(), entry.size());
    if size > most {
        return Err(damaged(format!("{name} claims {size} bytes")));
    }
    // Reading past the end checks the sum, which PyTorch can be told to leave at zero.
    let length = size + u64::from(entry.crc32() != 0);
    entry
        .by_ref()
        .take(length)
        .read_to_end(&mut bytes)
        .map_err(|error| damaged(format!("{name}: {error}")))?;
    Ok(bytes)
}

impl Storages {
    /// Refuses one that would unpack to over `most` bytes.
    pub fn read(&mut self, key: &str, most: u64) -> io::Result<Vec<u8>> {
        match self {
            Self::Zip(zip, folder) => entry(zip, &format!("{folder}data/{key}"), most),
            Self::Packed(bytes, places) => match places.get(key) {
                Some(place) => Ok(bytes[place.clone()].to_vec()),
                None => Err(damaged(format!("it lacks the storage {key}"))),
            },
        }
    }
}

/// Skips a length in elements and that many, and returns where they are in `whole`.
fn place(whole: &[u8], input: &mut &[u8], storage: &Storage) -> io::Result<Range<usize>> {
    let length = unsigned(input, 8)?.saturating_mul(storage.element_bytes);
    let start = whole.len() - input.len();
    take(input, length).map(|bytes| start..start + bytes.len())
}

impl Container {
    /// Since PyTorch 1.6.
    pub fn zip(path: &Path, most: u64) -> io::Result<Self> {
        // A zip file's index is at its end.
        let mut zip = ZipArchive::new(BufReader::new(File::open(path)?))
            .map_err(|_| io::ErrorKind::UnexpectedEof)?;
        let names = Vec::from_iter(
            (0..zip.len()).filter_map(|at| Some(zip.by_index_raw(at).ok()?.name_raw().to_vec())),
        );
        let folder = names.iter().find_map(|name| name.strip_suffix(b"data.pkl"));
        let folder = String::from_utf8_lossy(
            folder.ok_or_else(|| unsupported("a zip file, but not PyTorch's"))?,
        )
        .into_owned();
        let mut read = |name: &str| entry(&mut zip, &format!("{folder}{name}"), most);
        if read("constants.pkl").is_ok() {
            return Err(unsupported(
                "TorchScript\nhint: save `torch.jit.load(FILE).state_dict()` with torch.save",
            ));
        }
        if read("byteorder").is_ok_and(|order| order == b"big") {
            return Err(unsupported("a big-endian file"));
        }
        let pickle = Pickle::read(&mut &read("data.pkl")?[..])?;
        Ok(Self { pickle, tensors: HashMap::new(), storages: Storages::Zip(zip, folder) })
    }

    /// Before that: five pickles, then the storages in the order of the last.
    pub fn legacy(path: &Path) -> io::Result<Self> {
        let bytes = std::fs::read(path)?;
        let input = &mut &bytes[..];
        let magic = Pickle::read(input)?;
        if !matches!(magic.nodes[magic.root], Node::Other("a large integer")) {
            return Err(unsupported("a pickle that torch.save did not write"));
        }
        let (_version, system) = (Pickle::read(input)?, Pickle::read(input)?);
        if system
            .get(system.root, "little_endian")
            .is_some_and(|flag| matches!(system.nodes[flag], Node::Bool(false)))
        {
            return Err(unsupported("a big-endian file"));
        }
        let (pickle, keys) = (Pickle::read(input)?, Pickle::read(input)?);
        let named = (0..pickle.nodes.len()).filter_map(|id| Storage::of(&pickle, id));
        let named = HashMap::<_, _>::from_iter(named.map(|storage| (storage.key.clone(), storage)));
        let mut places = HashMap::new();
        for &key in keys.items(keys.root) {
            let storage = keys
                .key(key)
                .and_then(|key| named.get(&key))
                .ok_or_else(|| damaged("it lists an unknown storage"))?;
            places.insert(storage.key.clone(), place(&bytes, input, storage)?);
        }
        Ok(Self { pickle, tensors: HashMap::new(), storages: Storages::Packed(bytes, places) })
    }

    /// The first format, in which torchvision's oldest ResNets still are.
    pub fn tar(path: &Path) -> io::Result<Self> {
        let mut members = HashMap::new();
        for member in tar::Archive::new(File::open(path)?).entries()? {
            let (mut member, mut bytes) = (member?, Vec::new());
            if member.read_to_end(&mut bytes)? as u64 != member.size() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            members.insert(member.path_bytes().into_owned(), bytes);
        }
        let mut member = |name: &str| {
            members
                .remove(name.as_bytes())
                .ok_or_else(|| unsupported("a tar file, but not PyTorch's"))
        };
        let (bytes, tensors, pickle) = (member("storages")?, member("tensors")?, member("pickle")?);
        let (storages, places) = tar_storages(&bytes)?;
        let tensors = tar_tensors(&mut &tensors[..], &storages)?;
        Ok(Self {
            pickle: Pickle::read(&mut &pickle[..])?,
            tensors,
            storages: Storages::Packed(bytes, places),
        })
    }
}

fn odd_record() -> io::Error {
    damaged("its list of storages or tensors is wrong")
}

fn count(input: &mut &[u8]) -> io::Result<i64> {
    let pickle = Pickle::read(input)?;
    pickle.int(pickle.root).ok_or_else(odd_record)
}

type ByKey<T> = HashMap<String, T>;

fn tar_storages(bytes: &[u8]) -> io::Result<(ByKey<Storage>, ByKey<Range<usize>>)> {
    let (input, mut storages, mut places) = (&mut &bytes[..], HashMap::new(), HashMap::new());
    for _ in 0..count(input)? {
        let record = Pickle::read(input)?;
        let &[key, _device, class] = record.items(record.root) else { return Err(odd_record()) };
        let storage = Storage::new(&record, class, key).ok_or_else(odd_record)?;
        places.insert(storage.key.clone(), place(bytes, input, &storage)?);
        storages.insert(storage.key.clone(), storage);
    }
    let views = Pickle::read(input)?;
    for &view in views.items(views.root) {
        let read = || {
            let &[key, base, offset, _length] = views.items(view) else { return None };
            Some((
                views.key(key)?,
                Storage { offset: views.int(offset)?, ..storages.get(&views.key(base)?)?.clone() },
            ))
        };
        let (key, storage) = read().ok_or_else(odd_record)?;
        storages.insert(key, storage);
    }
    Ok((storages, places))
}

fn tar_tensors(input: &mut &[u8], storages: &ByKey<Storage>) -> io::Result<ByKey<View>> {
    let mut tensors = HashMap::new();
    for _ in 0..count(input)? {
        let record = Pickle::read(input)?;
        let &[key, storage, _class] = record.items(record.root) else { return Err(odd_record()) };
        let mut storage =
            record.key(storage).and_then(|key| storages.get(&key)).ok_or_else(odd_record)?.clone();
        let dims = unsigned(input, 8)? as u32;
        let mut numbers = |count| {
            (0..count).map(|_| Ok(unsigned(input, 8)? as i64)).collect::<io::Result<Vec<_>>>()
        };
        let (shape, strides) = (numbers(dims)?, numbers(dims)?);
        storage.offset = storage.offset.saturating_add(numbers(1)?[0]);
        tensors.insert(record.key(key).ok_or_else(odd_record)?, View { storage, shape, strides });
    }
    Ok(tensors)
}
