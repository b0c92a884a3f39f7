use std::ops::Range;

use tch::nn::Module;
use tch::{Kind, Tensor};

use super::{CrossShard, Gathered};
use crate::{Error, Result};

/// StyleGAN2's minibatch standard deviation: adds channels that say how varied the batch is.
#[derive(Debug, Clone)]
pub struct MinibatchStdDev {
    name: String,
    group_size: i64,
    channel_groups: i64,
    eps: f64,
    /// The shards, and the least rows of a window.
    sync: Option<(CrossShard, i64)>,
}

impl MinibatchStdDev {
    /// Compares groups of up to `group_size` of a shard's samples, and adds one channel.
    pub fn new(name: &str, group_size: usize) -> Self {
        Self {
            name: name.into(),
            group_size: group_size as i64,
            channel_groups: 1,
            eps: 1e-8,
            sync: None,
        }
    }

    /// Adds a channel for each of so many slices of the input's.
    pub fn with_channel_groups(self, channel_groups: usize) -> Self {
        Self { channel_groups: channel_groups as i64, ..self }
    }

    /// Sets what is added to the variance. The default is 1e-8.
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Widens a shard's batch to a window of `sync_groups` rows of the global batch, or else of
    /// `group_size`. The window starts at the shard's first row, or as late as fits.
    pub fn sync_std(self, across: &CrossShard, sync_groups: Option<usize>) -> Self {
        let rows = sync_groups.map_or(self.group_size, |rows| rows as i64);
        Self { sync: Some((across.clone(), rows)), ..self }
    }

    /// [`forward`](Module::forward), which panics where this fails.
    pub fn try_forward(&self, input: &Tensor) -> Result<Tensor> {
        let [samples, channels, height, width] = input.size()[..] else {
            return Err(self.wrong(format!(
                "needs [samples, channels, height, width], not {:?}",
                input.size()
            )));
        };
        if self.group_size < 1 || self.channel_groups < 1 || channels % self.channel_groups != 0 {
            let (size, slices) = (self.group_size, self.channel_groups);
            return Err(self.wrong(format!(
                "cannot cut {channels} channels into {slices} slices, for groups of {size}"
            )));
        }
        let (rows, own, window) = match &self.sync {
            None => {
                self.check_window(samples, String::new())?;
                (input.shallow_clone(), 0..samples, 0..samples)
            }
            Some((across, least)) => {
                let Gathered { all, rows } = across.all_gather(&self.name, input)?;
                let window = |own: &Range<i64>| window(own, *least, all.size()[0]);
                for (shard, own) in rows.iter().enumerate() {
                    let Range { start, end } = window(own);
                    let whose = format!(" in the window of {} {shard}", across.noun());
                    self.check_window(end - start, whose)?;
                }
                let own = rows[across.shard()].clone();
                (all.shallow_clone(), own.clone(), window(&own))
            }
        };
        let compared = rows.f_narrow(0, window.start, window.end - window.start)?;
        let added = match samples {
            // Still made from the gathered rows, so that this shard joins the backward pass.
            0 => compared.f_narrow(1, 0, self.channel_groups)?,
            _ => self.deviations(&compared)?.f_narrow(0, own.start - window.start, samples)?,
        };
        let added = added.f_expand([samples, self.channel_groups, height, width], false)?;
        Ok(Tensor::f_cat(&[input, &added.f_to_kind(input.f_kind()?)?], 1)?)
    }

    fn wrong(&self, problem: String) -> Error {
        Error::Setting(format!("`{}` {problem}", self.name))
    }

    fn check_window(&self, rows: i64, whose: String) -> Result<()> {
        match rows.min(self.group_size) {
            size if size == 0 || rows % size == 0 => Ok(()),
            size => {
                Err(self.wrong(format!("cannot cut {rows} samples{whose} into groups of {size}")))
            }
        }
    }

    /// Of the shape `[rows, channel_groups, 1, 1]`.
    fn deviations(&self, rows: &Tensor) -> Result<Tensor> {
        let (count, slices) = (rows.size()[0], self.channel_groups);
        let size = count.min(self.group_size);
        // `eps` would vanish in half precision.
        let kind = if rows.f_kind()? == Kind::Double { Kind::Double } else { Kind::Float };
        let groups = rows.f_to_kind(kind)?.f_reshape([size, count / size, slices, -1])?;
        let centred = groups.f_sub(&groups.f_mean_dim(0, true, kind)?)?;
        let deviation =
            centred.f_square()?.f_mean_dim(0, false, kind)?.f_add_scalar(self.eps)?.f_sqrt()?;
        Ok(deviation
            .f_mean_dim(2, false, kind)?
            .f_repeat([size, 1])?
            .f_view([count, slices, 1, 1])?)
    }
}

/// The rows of a batch of `total` that are compared for a shard's own.
fn window(own: &Range<i64>, least: i64, total: i64) -> Range<i64> {
    let length = if own.is_empty() { 0 } else { total.min(least.max(own.end - own.start)) };
    let start = own.start.min(total - length);
    start..start + length
}

impl Module for MinibatchStdDev {
    fn forward(&self, input: &Tensor) -> Tensor {
        self.try_forward(input).unwrap_or_else(|error| panic!("{error}"))
    }
}
