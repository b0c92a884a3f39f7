//! Reads a pickle into a graph of plain data. A call is written down, and never made.

use std::collections::HashMap;
use std::io;

/// Each can take up to about 50 bytes of memory. A model has a few thousand.
const MOST_CODES: usize = 1 << 24;

pub(super) type Id = usize;

#[derive(Debug)]
pub(super) enum Node {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    /// A list, a tuple or a set.
    List(Vec<Id>),
    /// Keys and values in turn. Any object that is given items counts.
    Dict(Vec<Id>),
    /// A class or a function, as `module.name`.
    Global(String),
    Object {
        maker: Id,
        arguments: Id,
        state: Id,
    },
    /// Something that is stored outside the pickle.
    Persistent(Id),
    Other(&'static str),
}

pub(super) fn damaged(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}

pub(super) fn take<'a>(input: &mut &'a [u8], length: u64) -> io::Result<&'a [u8]> {
    let length = usize::try_from(length).unwrap_or(usize::MAX);
    input.split_off(..length).ok_or(io::ErrorKind::UnexpectedEof.into())
}

/// A little-endian number of `size` bytes.
pub(super) fn unsigned(input: &mut &[u8], size: u64) -> io::Result<u64> {
    Ok(take(input, size)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

fn counted<'a>(input: &mut &'a [u8], size: u64) -> io::Result<&'a [u8]> {
    let length = unsigned(input, size)?;
    take(input, length)
}

fn line(input: &mut &[u8]) -> io::Result<String> {
    let end = input.iter().position(|&byte| byte == b'\n').unwrap_or(input.len());
    Ok(String::from_utf8_lossy(&take(input, end as u64 + 1)?[..end]).into())
}

fn signed(bytes: &[u8]) -> Node {
    let sign = -i64::from(bytes.last().is_some_and(|last| last & 0x80 != 0));
    match bytes.len() {
        ..=8 => {
            Node::Int(bytes.iter().rev().fold(sign, |number, &byte| number << 8 | i64::from(byte)))
        }
        _ => Node::Other("a large integer"),
    }
}

fn text(bytes: &[u8]) -> Node {
    Node::Text(String::from_utf8_lossy(bytes).into())
}

/// The values of one pickle. They refer to each other by number, so sharing and cycles cost nothing.
pub(super) struct Pickle {
    pub nodes: Vec<Node>,
    pub root: Id,
    /// How many it was read from.
    pub bytes: usize,
}

const NONE: Id = 0;

impl Pickle {
    /// Reads up to the pickle's end, in any binary protocol.
    pub fn read(input: &mut &[u8]) -> io::Result<Self> {
        let pickle = Self { nodes: vec![Node::None], root: NONE, bytes: input.len() };
        let mut machine =
            Machine { pickle, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
        for _ in 0..MOST_CODES {
            match take(input, 1)?[0] {
                b'.' => {
                    return Ok(Self {
                        root: machine.pop()?,
                        bytes: machine.pickle.bytes - input.len(),
                        ..machine.pickle
                    });
                }
                code => machine.step(code, input)?,
            }
        }
        Err(damaged(format!("its pickle has over {MOST_CODES} instructions")))
    }

    /// Of anything but a list, there are none.
    pub fn items(&self, id: Id) -> &[Id] {
        if let Node::List(items) = &self.nodes[id] { items } else { &[] }
    }

    /// Of anything but a dict, there are none.
    pub fn entries(&self, id: Id) -> &[[Id; 2]] {
        if let Node::Dict(entries) = &self.nodes[id] { entries.as_chunks().0 } else { &[] }
    }

    pub fn get(&self, dict: Id, key: &str) -> Option<Id> {
        self.entries(dict)
            .iter()
            .find(|[own, _]| self.text(*own) == Some(key))
            .map(|[_, value]| *value)
    }

    /// A text, or a global's name.
    pub fn text(&self, id: Id) -> Option<&str> {
        if let Node::Text(text) | Node::Global(text) = &self.nodes[id] { Some(text) } else { None }
    }

    pub fn int(&self, id: Id) -> Option<i64> {
        if let Node::Int(number) = self.nodes[id] { Some(number) } else { None }
    }

    /// A text or a number, as it would stand in a dotted name.
    pub fn key(&self, id: Id) -> Option<String> {
        match self.nodes[id] {
            Node::Int(number) => Some(number.to_string()),
            Node::Float(number) => Some(number.to_string()),
            _ => self.text(id).map(Into::into),
        }
    }
}

struct Machine {
    pickle: Pickle,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl Machine {
    fn top(&self) -> io::Result<Id> {
        self.stack.last().copied().ok_or_else(|| damaged("its pickle runs out of values"))
    }

    fn pop(&mut self) -> io::Result<Id> {
        let top = self.top()?;
        self.stack.pop();
        Ok(top)
    }

    /// The last `count` values, or those since the last mark.
    fn pop_many(&mut self, count: Option<usize>) -> io::Result<Vec<Id>> {
        let start =
            count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count));
        let start = start.filter(|&start| start <= self.stack.len());
        Ok(self.stack.split_off(start.ok_or_else(|| damaged("its pickle runs out of values"))?))
    }

    fn call(&mut self) -> io::Result<Node> {
        let (arguments, maker) = (self.pop()?, self.pop()?);
        let pickle = &self.pickle;
        // Python 2 passes an OrderedDict its items, as pairs. They are moved, since copies of a
        // shared list could fill the memory.
        if pickle.text(maker) != Some("collections.OrderedDict") {
            return Ok(Node::Object { maker, arguments, state: NONE });
        }
        let first = pickle.items(arguments).first().copied().unwrap_or(NONE);
        let given = if let Node::List(items) = &mut self.pickle.nodes[first] {
            std::mem::take(items)
        } else {
            Vec::new()
        };
        let pairs = given.iter().filter_map(|&pair| self.pickle.items(pair).first_chunk::<2>());
        Ok(Node::Dict(pairs.flatten().copied().collect()))
    }

    /// Objects other than lists let appended items go.
    fn extend(&mut self, count: Option<usize>, is_dict: bool) -> io::Result<()> {
        let more = self.pop_many(count)?;
        let target = self.top()?;
        match (&mut self.pickle.nodes[target], is_dict) {
            (Node::List(items), false) | (Node::Dict(items), true) => items.extend(more),
            (object @ Node::Object { .. }, true) => *object = Node::Dict(more),
            _ => {}
        }
        Ok(())
    }

    fn remember(&mut self, key: u64) -> io::Result<()> {
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    /// The codes are those that Python's `pickletools` describes.
    fn step(&mut self, code: u8, input: &mut &[u8]) -> io::Result<()> {
        let made = match code {
            b'N' => Node::None,
            0x88 | 0x89 => Node::Bool(code == 0x88),
            b'K' => Node::Int(unsigned(input, 1)? as i64),
            b'M' => Node::Int(unsigned(input, 2)? as i64),
            b'J' => signed(take(input, 4)?),
            0x8a => signed(counted(input, 1)?),
            0x8b => signed(counted(input, 4)?),
            b'I' | b'L' => line(input)?
                .trim_end_matches('L')
                .parse()
                .map_or(Node::Other("a large integer"), Node::Int),
            b'G' => Node::Float(f64::from_bits(unsigned(input, 8)?.swap_bytes())),
            b'U' | 0x8c => text(counted(input, 1)?),
            b'T' | b'X' => text(counted(input, 4)?),
            0x8d => text(counted(input, 8)?),
            b'C' => counted(input, 1).map(|_| Node::Other("bytes"))?,
            b'B' => counted(input, 4).map(|_| Node::Other("bytes"))?,
            0x8e | 0x96 => counted(input, 8).map(|_| Node::Other("bytes"))?,
            b']' | b')' | 0x8f => Node::List(Vec::new()),
            0x85..=0x87 => Node::List(self.pop_many(Some(usize::from(code - 0x84)))?),
            b't' | b'l' | 0x91 => Node::List(self.pop_many(None)?),
            b'}' => Node::Dict(Vec::new()),
            b'd' => Node::Dict(self.pop_many(None)?),
            b'c' => Node::Global(format!("{}.{}", line(input)?, line(input)?)),
            0x93 => {
                let parts = self
                    .pop_many(Some(2))?
                    .into_iter()
                    .map(|part| self.pickle.text(part).filter(|name| name.len() < 256));
                Node::Global(Vec::from_iter(parts.map(|part| part.unwrap_or("?"))).join("."))
            }
            b'R' | 0x81 => self.call()?,
            0x92 => self.pop().and_then(|_keywords| self.call())?,
            b'o' => self.pop_many(None).map(|_| Node::Other("a Python 2 object"))?,
            b'Q' => Node::Persistent(self.pop()?),
            _ => return self.rearrange(code, input),
        };
        self.stack.push(self.pickle.nodes.len());
        self.pickle.nodes.push(made);
        Ok(())
    }

    /// The codes that make no value.
    fn rearrange(&mut self, code: u8, input: &mut &[u8]) -> io::Result<()> {
        match code {
            0x80 => drop(take(input, 1)?),
            0x95 => drop(take(input, 8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),
            b'1' => drop(self.pop_many(None)?),
            b'2' => self.stack.push(self.top()?),
            b'a' => self.extend(Some(1), false)?,
            b'e' | 0x90 => self.extend(None, false)?,
            b's' => self.extend(Some(2), true)?,
            b'u' => self.extend(None, true)?,
            b'q' => self.remember(unsigned(input, 1)?)?,
            b'r' => self.remember(unsigned(input, 4)?)?,
            0x94 => self.remember(self.memo.len() as u64)?,
            b'h' | b'j' => {
                let known = self.memo.get(&unsigned(input, if code == b'h' { 1 } else { 4 })?);
                self.stack.push(*known.ok_or_else(|| damaged("its pickle refers to nothing"))?);
            }
            b'b' => {
                let (given, target) = (self.pop()?, self.top()?);
                if let Node::Object { state, .. } = &mut self.pickle.nodes[target] {
                    *state = given;
                }
            }
            _ => return Err(damaged(format!("its pickle has the unknown code {code:#04x}"))),
        }
        Ok(())
    }
}
