//! Reduces every number and tensor of a [`Value`] over the ranks, in one collective.

use tch::{Kind, Tensor};

use super::Value;
use crate::{Device, Error, NamedTensors, ProcessGroup, ReduceOp, Result, tensor_bytes};
use isotrain_core::agreement::exchange;
use isotrain_core::divisor;

impl Value {
    /// Reduces each number and tensor over the ranks that have one at the same place.
    ///
    /// Maps are matched by key, and the result has this rank's structure. Anything else passes
    /// through. A mean of integers is a float. The tensors of the result need no gradient.
    pub fn reduce(&self, group: &ProcessGroup, op: ReduceOp) -> Result<Self> {
        self.reduce_weighted(group, op, 1.0)
    }

    /// Like a mean by [`reduce`](Self::reduce), with this rank's values counting `count` times.
    pub fn weighted_mean(&self, group: &ProcessGroup, count: f64) -> Result<Self> {
        self.reduce_weighted(group, ReduceOp::Mean, count)
    }

    fn reduce_weighted(&self, group: &ProcessGroup, op: ReduceOp, weight: f64) -> Result<Self> {
        let mut leaves = NamedTensors::new();
        self.map_leaves("", &mut |path, leaf| {
            leaves.extend(as_tensor(leaf).map(|tensor| (path.to_owned(), tensor)));
            Ok(None)
        })?;
        let mut ranks = Vec::new();
        for (rank, (their_op, weight, bytes)) in exchange(
            group.host(),
            &(op.to_string(), weight, tensor_bytes::encode_tensors(&leaves)?),
        )?
        .into_iter()
        .enumerate()
        {
            if their_op != op.to_string() {
                return Err(Error::invalid(format!(
                    "rank {rank} takes the {their_op} of a value, and rank {} the {op}",
                    group.rank()
                )));
            }
            ranks.push((weight, tensor_bytes::decode_tensors(&bytes)?));
        }
        self.map_leaves("", &mut |path, leaf| {
            let Some(own) = leaves.get(path) else { return Ok(None) };
            let parts: Vec<_> = ranks
                .iter()
                .enumerate()
                .filter_map(|(rank, (weight, leaves))| Some((rank, *weight, leaves.get(path)?)))
                .collect();
            let result = combine(path, &parts, op)?;
            Ok(Some(match leaf {
                Self::Tensor(_) => Self::Tensor(Device::of(own).place(&result)?),
                _ => Self::Tensor(result).to_scalars()?,
            }))
        })
    }
}

fn as_tensor(leaf: &Value) -> Option<Tensor> {
    match leaf {
        Value::Tensor(tensor) => tensor.defined().then(|| tensor.shallow_clone()),
        Value::Int(number) => Some((*number).into()),
        Value::Float(number) => Some((*number).into()),
        _ => None,
    }
}

/// `parts` holds the rank, weight and tensor of each rank that has this leaf.
fn combine(path: &str, parts: &[(usize, f64, &Tensor)], op: ReduceOp) -> Result<Tensor> {
    let (first_rank, _, first) = parts[0];
    if let Some((rank, _, other)) = parts.iter().find(|(_, _, other)| other.size() != first.size())
    {
        let (first, other) = (first.size(), other.size());
        return Err(Error::invalid(format!(
            "value{path} has shape {first:?} on rank {first_rank}, but {other:?} on rank {rank}"
        )));
    }
    let all = Tensor::f_stack(&parts.iter().map(|part| part.2).collect::<Vec<_>>(), 0)?;
    Ok(match op {
        ReduceOp::Sum => all.f_sum_dim_intlist(0, false, None)?,
        ReduceOp::Min => all.f_amin(0, false)?,
        ReduceOp::Max => all.f_amax(0, false)?,
        ReduceOp::Mean => {
            let mut total = first.f_to_kind(Kind::Double)?.f_zeros_like()?;
            // A rank that counts for nothing may hold NaN, the mean of nothing.
            for (_, weight, tensor) in parts.iter().filter(|part| part.1 != 0.0) {
                total = total.f_add(&tensor.f_to_kind(Kind::Double)?.f_mul_scalar(*weight)?)?;
            }
            let kind = if all.f_is_floating_point()? { all.f_kind()? } else { Kind::Double };
            total.f_div_scalar(divisor(parts.iter().map(|part| part.1).sum()))?.f_to_kind(kind)?
        }
        other => return Err(Error::invalid(format!("a nested value has no {other}"))),
    })
}
