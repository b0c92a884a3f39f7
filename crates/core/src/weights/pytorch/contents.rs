//! Sorts a pickle's graph into tensors, tables, plain values and what is passed over.

use std::io;

use serde_json::{Value, json};

use super::container::{Container, Storage, View};
use super::pickle::{Id, Node, damaged};

const DEEPEST: usize = 64;
const MOST_DIMENSIONS: usize = 64;
/// A value that is referred to twice is spelled out twice, up to so many times the pickle's size.
const MOST_GROWTH: usize = 128;
const ALLOWED_BYTES: [usize; 2] = [64 << 20, 2 << 30];
/// A longer key is no name, and would be repeated in the place of all that it holds.
const LONGEST_KEY: usize = 512;

#[derive(Debug)]
pub(super) enum Item {
    Plain(Value),
    Tensor(View),
    List(Vec<Item>),
    Table(Vec<(String, Item)>),
    /// An `nn.Module`, with what its `state_dict` would have.
    Module(Vec<(String, Item)>),
    /// What it is, in words.
    Other(String),
}

impl Item {
    pub fn of(container: &Container) -> io::Result<Self> {
        let [least, most] = ALLOWED_BYTES;
        let bytes_left = container.pickle.bytes.saturating_mul(MOST_GROWTH).clamp(least, most);
        Sorter { container, path: Vec::new(), place_bytes: 0, bytes_left }
            .item(container.pickle.root)
    }

    pub fn children(&self) -> Vec<(String, &Self)> {
        match self {
            Self::List(items) => {
                items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect()
            }
            Self::Table(entries) | Self::Module(entries) => {
                entries.iter().map(|(key, item)| (key.clone(), item)).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn holds_tensors(&self) -> bool {
        self.children()
            .iter()
            .any(|(_, child)| matches!(child, Self::Tensor(_)) || child.holds_tensors())
    }
}

struct Sorter<'a> {
    container: &'a Container,
    /// From the root to the value at hand.
    path: Vec<Id>,
    /// The length of its dotted name.
    place_bytes: usize,
    bytes_left: usize,
}

impl Sorter<'_> {
    fn spend(&mut self, bytes: usize) -> io::Result<()> {
        let left = self.bytes_left.checked_sub(bytes);
        self.bytes_left = left.ok_or_else(|| {
            damaged("its values are too many when the shared ones are spelled out")
        })?;
        Ok(())
    }

    fn item(&mut self, id: Id) -> io::Result<Item> {
        let pickle = &self.container.pickle;
        self.spend(size_of::<Item>() + self.place_bytes + pickle.text(id).map_or(0, str::len))?;
        if self.path.len() == DEEPEST || self.path.contains(&id) {
            return Ok(Item::Other("nested too deeply, or within itself".into()));
        }
        self.path.push(id);
        let item = match &pickle.nodes[id] {
            Node::None => Item::Plain(Value::Null),
            Node::Bool(flag) => Item::Plain(json!(flag)),
            Node::Int(number) => Item::Plain(json!(number)),
            Node::Float(number) => Item::Plain(json!(number)),
            Node::Text(text) => Item::Plain(json!(text)),
            Node::List(items) => {
                Item::List(items.iter().map(|&item| self.item(item)).collect::<io::Result<_>>()?)
            }
            Node::Dict(_) => Item::Table(self.entries(id)?),
            Node::Global(name) => Item::Other(name.clone()),
            Node::Other(what) => Item::Other((*what).into()),
            Node::Persistent(key) => {
                match pickle.key(*key).and_then(|key| self.container.tensors.get(&key)) {
                    Some(view) => self.tensor(Some(view.clone()))?,
                    None => Item::Other("a storage".into()),
                }
            }
            &Node::Object { maker, arguments, state } => {
                self.object(maker, pickle.items(arguments), state)?
            }
        };
        self.path.pop();
        Ok(item)
    }

    fn entries(&mut self, dict: Id) -> io::Result<Vec<(String, Item)>> {
        let pickle = &self.container.pickle;
        let entry = |&[key, value]: &[Id; 2]| {
            self.spend(size_of::<Item>() + pickle.text(key).map_or(0, str::len))?;
            Ok(match pickle.key(key).filter(|key| key.len() <= LONGEST_KEY) {
                Some(key) => {
                    self.place_bytes += key.len();
                    let item = self.item(value)?;
                    self.place_bytes -= key.len();
                    (key, item)
                }
                None => {
                    ("?".into(), Item::Other("a key that is neither a name nor a number".into()))
                }
            })
        };
        pickle.entries(dict).iter().map(entry).collect()
    }

    fn object(&mut self, maker: Id, arguments: &[Id], state: Id) -> io::Result<Item> {
        let pickle = &self.container.pickle;
        let name = pickle.text(maker).unwrap_or("an object");
        // For searching it.
        self.spend(pickle.entries(state).len())?;
        match (name, arguments) {
            (
                "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2",
                &[storage, offset, shape, strides, ref rest @ ..],
            ) => {
                let numbers = |list| {
                    pickle
                        .items(list)
                        .iter()
                        .take(MOST_DIMENSIONS + 1)
                        .map(|&item| pickle.int(item))
                        .collect::<Option<_>>()
                };
                let view = || {
                    let mut storage = Storage::of(pickle, storage)?;
                    storage.offset = storage.offset.checked_add(pickle.int(offset)?)?;
                    Some(View { storage, shape: numbers(shape)?, strides: numbers(strides)? })
                };
                // A last argument says that the values are to be negated or conjugated.
                self.tensor(
                    view().filter(|_| {
                        rest.get(2).is_none_or(|&flags| pickle.entries(flags).is_empty())
                    }),
                )
            }
            (
                "torch._utils._rebuild_parameter"
                | "torch._utils._rebuild_parameter_with_state"
                | "torch.nn.parameter.Parameter",
                &[data, ..],
            ) => self.item(data),
            // A subclass of tensors, or a tensor with attributes.
            ("torch._tensor._rebuild_from_type_v2", &[maker, _, arguments, ..])
                if pickle.text(maker) != Some(name) =>
            {
                self.object(maker, pickle.items(arguments), state)
            }
            _ if pickle.get(state, "_modules").is_some() => self.module(state),
            ("_codecs.encode", _) => Ok(Item::Other("bytes".into())),
            _ => self.spend(name.len()).map(|()| Item::Other(name.into())),
        }
    }

    fn tensor(&mut self, view: Option<View>) -> io::Result<Item> {
        match view.filter(|view| view.storage.kind.is_some() && view.shape.len() <= MOST_DIMENSIONS)
        {
            Some(view) => self
                .spend(view.storage.key.len() + 16 * view.shape.len())
                .map(|()| Item::Tensor(view)),
            None => Ok(Item::Other("a tensor of a kind that is not read".into())),
        }
    }

    fn module(&mut self, state: Id) -> io::Result<Item> {
        let pickle = &self.container.pickle;
        let unsaved = pickle.get(state, "_non_persistent_buffers_set").map_or(&[][..], |set| {
            match pickle.nodes[set] {
                // Before protocol 4, a set is a call on a list.
                Node::Object { arguments, .. } => {
                    pickle.items(arguments).first().map_or(&[][..], |&list| pickle.items(list))
                }
                _ => pickle.items(set),
            }
        });
        let mut members = Vec::new();
        for table in
            ["_parameters", "_buffers", "_modules"].iter().filter_map(|key| pickle.get(state, key))
        {
            members.extend(self.entries(table)?);
        }
        self.spend(members.len().saturating_mul(unsaved.len()))?;
        members.retain(|(key, item)| {
            !matches!(item, Item::Plain(_))
                && unsaved.iter().all(|&name| pickle.text(name) != Some(key))
        });
        Ok(Item::Module(members))
    }
}
