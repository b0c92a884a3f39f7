//! CenterNet's focal loss on the centres, and a GIoU loss on the boxes of the cells around each.

use isotrain::data::ImageTensors;
use isotrain::tch::{Kind, Tensor};
use isotrain::{Device, Result, StepOutput};

use crate::models::CenterNet;

/// The deviation of the bell around a centre, as a share of the box's side, and at least in pixels.
const SPREAD: f64 = 0.09;
const LEAST_SPREAD: f64 = 1.5;
/// Cells where the bell is lower do not learn the box.
const LOWEST_BELL: f64 = 0.05;
const BOX_WEIGHT: f64 = 5.0;

/// Sums over some images. The engine divides them by the boxes of all shards.
pub(super) struct Loss {
    centres: Tensor,
    edges: Tensor,
    boxes: i64,
}

impl Loss {
    /// Made from `maps`, so that a shard without images still joins the backward pass.
    pub fn zero(maps: &Tensor) -> Result<Self> {
        let zero = maps.f_narrow(0, 0, 0)?.f_sum(Kind::Float)?;
        Ok(Self { centres: zero.shallow_clone(), edges: zero, boxes: 0 })
    }

    /// Adds the loss of the `map` that the model gave for this `image` of a batch.
    pub fn add(&mut self, map: &Tensor, batch: &ImageTensors, image: usize) -> Result<()> {
        let (boxes, classes) = (&batch.boxes.0[image], &batch.box_classes.0[image]);
        let middles = CenterNet::cell_middles(map).f_flatten(1, 2)?.f_transpose(0, 1)?;
        let [logits, edges] = &map.f_flatten(1, 2)?.f_tensor_split_indices([-4], 0)?[..] else {
            unreachable!("one cut gives two parts")
        };
        let size = batch.info.0[image].unpadded_size.map(|side| side as f32);
        let size = Device::of(map).place(&Tensor::f_from_slice(&size)?)?;

        let bells = bells(boxes, &middles, &size)?;
        let rows = classes.f_unsqueeze(1)?.f_expand_as(&bells)?;
        let heat =
            logits.f_zeros_like()?.f_internal_scatter_reduce(0, &rows, &bells, "amax", true)?;
        let counted = counted(&middles, &size, &batch.crowd_boxes.0[image])?;
        self.centres = &self.centres + focal(logits, &heat, &counted)?;
        if boxes.size()[0] > 0 {
            self.edges = &self.edges + edge_loss(&edges.f_transpose(0, 1)?, boxes, &bells)?;
        }
        self.boxes += boxes.size()[0];
        Ok(())
    }

    pub fn into_output(self) -> StepOutput {
        let (boxes, edges) = (self.boxes as f64, self.edges * BOX_WEIGHT);
        StepOutput::sum(&self.centres + &edges, boxes)
            .log_ratio("center_loss", self.centres, boxes)
            .log_ratio("box_loss", edges, boxes)
    }
}

/// Splits rows of edges into their left and top, and their right and bottom.
fn corners(boxes: &Tensor) -> Result<(Tensor, Tensor)> {
    Ok((boxes.f_narrow(-1, 0, 2)?, boxes.f_narrow(-1, 2, 2)?))
}

/// For each box and cell, a Gaussian that is exactly 1 in the cell of the box's centre.
fn bells(boxes: &Tensor, middles: &Tensor, size: &Tensor) -> Result<Tensor> {
    let (start, end) = corners(&boxes.f_unsqueeze(1)?)?;
    let centres = ((&start + &end) / 2.0).f_minimum(&(size - 0.5))?;
    let peaks = ((centres / CenterNet::STRIDE).f_floor()? + 0.5) * CenterNet::STRIDE;
    let spreads = ((end - start) * SPREAD).f_clamp_min(LEAST_SPREAD)?;
    let distances = ((middles - peaks) / spreads).f_square()?.f_sum_dim_intlist(2, false, None)?;
    // Cut off far out, where denormal numbers would slow all that follows.
    Ok((distances.f_clamp_max(40.0)? * -0.5).f_exp()?)
}

/// Which cells are background if they are no centre: those outside the padding and any crowd.
fn counted(middles: &Tensor, size: &Tensor, crowds: &Tensor) -> Result<Tensor> {
    let (start, end) = corners(&crowds.f_unsqueeze(1)?)?;
    let inside = middles.f_ge_tensor(&start)?.f_logical_and(&middles.f_lt_tensor(&end)?)?;
    let in_crowd = inside.f_all_dim(2, false)?.f_any_dim(0, false)?;
    let in_image = (middles - CenterNet::STRIDE / 2).f_lt_tensor(size)?.f_all_dim(1, false)?;
    Ok(in_image.f_logical_and(&in_crowd.f_logical_not()?)?)
}

fn focal(logits: &Tensor, heat: &Tensor, counted: &Tensor) -> Result<Tensor> {
    let (scores, log_scores) = (logits.f_sigmoid()?, logits.f_log_sigmoid()?);
    let centres = (1.0_f32 - &scores).f_square()? * &log_scores;
    let weights = (1.0_f32 - heat).f_square()?.f_square()? * counted;
    let others = scores.f_square()? * (log_scores - logits) * weights;
    Ok(-centres.f_where_self(&heat.f_eq(1.0)?, &others)?.f_sum(Kind::Float)?)
}

/// A cell learns the box whose bell is highest there. The weights of a box's cells add up to 1.
fn edge_loss(edges: &Tensor, boxes: &Tensor, bells: &Tensor) -> Result<Tensor> {
    let (heights, owners) = bells.f_max_dim(0, false)?;
    let cells = heights.f_gt(LOWEST_BELL)?.f_nonzero()?.f_squeeze_dim(1)?;
    let (heights, owners) = (heights.f_index_select(0, &cells)?, owners.f_index_select(0, &cells)?);
    let totals = boxes.f_select(1, 0)?.f_zeros_like()?.f_index_add(0, &owners, &heights)?;
    let weights = heights / totals.f_index_select(0, &owners)?;
    let overlap = giou(&edges.f_index_select(0, &cells)?, &boxes.f_index_select(0, &owners)?)?;
    Ok(((1.0_f32 - overlap) * weights).f_sum(Kind::Float)?)
}

fn giou(first: &Tensor, second: &Tensor) -> Result<Tensor> {
    let area = |start: &Tensor, end: &Tensor| -> Result<Tensor> {
        let sides = (end - start).f_clamp_min(0.0)?;
        Ok(sides.f_select(1, 0)? * sides.f_select(1, 1)?)
    };
    let ((start, end), (other_start, other_end)) = (corners(first)?, corners(second)?);
    let shared = area(&start.f_maximum(&other_start)?, &end.f_minimum(&other_end)?)?;
    let hull = area(&start.f_minimum(&other_start)?, &end.f_maximum(&other_end)?)? + 1e-6;
    let union = area(&start, &end)? + area(&other_start, &other_end)? - &shared + 1e-6;
    Ok(shared / &union - (&hull - union) / hull)
}
