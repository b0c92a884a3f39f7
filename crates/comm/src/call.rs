//! What a rank asks of a collective, in a form that ranks can compare.

use std::fmt;
use std::hash::{DefaultHasher, Hasher};

use crate::{DType, ReduceOp};

/// One collective and every argument on which the ranks must agree.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Call {
    #[default]
    Barrier,
    NamedBarrier(Name),
    Broadcast {
        values: Values,
        root: usize,
    },
    AllReduce {
        values: Values,
        op: ReduceOp,
    },
    AllGather {
        values: Values,
    },
    ReduceScatter {
        values: Values,
        op: ReduceOp,
    },
    GatherBytes {
        root: Option<usize>,
    },
    SumShards {
        values: Values,
        shards: usize,
    },
    NativeSum {
        values: Values,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Values {
    pub dtype: DType,
    pub count: usize,
}

/// The start of a text, and a hash of all of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Name {
    start: [u8; 120],
    hash: u64,
}

impl Name {
    pub fn new(text: &str) -> Self {
        let (mut start, mut hasher) = ([0; 120], DefaultHasher::new());
        let kept = text.floor_char_boundary(start.len());
        start[..kept].copy_from_slice(&text.as_bytes()[..kept]);
        hasher.write(text.as_bytes());
        Self { start, hash: hasher.finish() }
    }
}

/// Two calls are equal exactly if their signatures are.
pub(crate) type Signature = [u64; 4];

impl Call {
    pub fn signature(self) -> Signature {
        let with = |kind: u64, values: Values, detail: usize| {
            [kind, values.dtype as u64, values.count as u64, detail as u64]
        };
        match self {
            Self::Barrier => [0; 4],
            Self::NamedBarrier(name) => [7, 0, 0, name.hash],
            Self::Broadcast { values, root } => with(1, values, root),
            Self::AllReduce { values, op } => with(2, values, op as usize),
            Self::AllGather { values } => with(3, values, 0),
            Self::ReduceScatter { values, op } => with(4, values, op as usize),
            Self::GatherBytes { root } => [5, 0, 0, root.map_or(u64::MAX, |root| root as u64)],
            Self::SumShards { values, shards } => with(6, values, shards),
            Self::NativeSum { values } => with(8, values, 0),
        }
    }
}

impl fmt::Display for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {}", self.count, self.dtype)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Barrier => write!(f, "barrier"),
            Self::NamedBarrier(name) => {
                f.write_str(String::from_utf8_lossy(&name.start).trim_end_matches('\0'))
            }
            Self::Broadcast { values, root } => write!(f, "broadcast({values}, from rank {root})"),
            Self::AllReduce { values, op } => write!(f, "all_reduce({values}, {op})"),
            Self::AllGather { values } => write!(f, "all_gather({values})"),
            Self::ReduceScatter { values, op } => write!(f, "reduce_scatter({values}, {op})"),
            Self::GatherBytes { root: Some(root) } => write!(f, "gather_bytes(to rank {root})"),
            Self::GatherBytes { root: None } => write!(f, "all_gather_bytes"),
            Self::SumShards { values, shards } => write!(f, "sum of {shards} shards({values})"),
            Self::NativeSum { values } => write!(f, "native sum({values})"),
        }
    }
}

/// Says who asked for what, given each rank's call in words.
pub(crate) fn describe_mismatch(number: u64, calls: &[String]) -> String {
    let mut camps: Vec<(&str, Vec<usize>)> = Vec::new();
    for (rank, call) in calls.iter().enumerate() {
        match camps.iter_mut().find(|(asked, _)| asked == call) {
            Some((_, ranks)) => ranks.push(rank),
            None => camps.push((call, vec![rank])),
        }
    }
    let camps: Vec<_> =
        camps.iter().map(|(call, ranks)| format!("{} called {call}", name_ranks(ranks))).collect();
    format!("the ranks disagree at collective {number}: {}", camps.join("; "))
}

/// Reads like `rank 1` or `ranks 0, 2, 4 to 9`.
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, _, _, .., last] => format!("{first} to {last}"),
        _ => Vec::from_iter(run.iter().map(usize::to_string)).join(", "),
    };
    let runs = Vec::from_iter(ranks.chunk_by(|a, b| a + 1 == *b).map(run));
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, runs.join(", "))
}
