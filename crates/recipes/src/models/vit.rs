use isotrain::Result;
use isotrain::tch::nn::{self, Init, Module};
use isotrain::tch::{Kind, Tensor};

use super::layers::default_init;
use crate::ModelName;

const PATCH: i64 = 16;
const BLOCKS: usize = 12;
const HEAD_WIDTH: i64 = 64;
const SMALL: Init = Init::Randn { mean: 0.0, stdev: 0.02 };

/// A vision transformer on patches of 16 pixels, with the variables of timm's.
#[derive(Debug)]
pub struct ViT {
    patch_embed: nn::Conv2D,
    cls_token: Tensor,
    pos_embed: Tensor,
    blocks: Vec<Block>,
    norm: nn::LayerNorm,
    head: nn::Linear,
}

#[derive(Debug)]
struct Block {
    norm1: nn::LayerNorm,
    qkv: nn::Linear,
    proj: nn::Linear,
    norm2: nn::LayerNorm,
    fc1: nn::Linear,
    fc2: nn::Linear,
}

fn linear(path: nn::Path, inputs: i64, outputs: i64) -> nn::Linear {
    let config = nn::LinearConfig { ws_init: SMALL, bs_init: Some(Init::Const(0.0)), bias: true };
    nn::linear(path, inputs, outputs, config)
}

fn layer_norm(path: nn::Path, width: i64) -> nn::LayerNorm {
    nn::layer_norm(path, vec![width], nn::LayerNormConfig { eps: 1e-6, ..Default::default() })
}

impl ViT {
    /// Makes a classifier with `heads` heads of 64 features, for images of exactly this shape.
    pub fn new(
        path: &nn::Path,
        heads: i64,
        [channels, height, width]: [i64; 3],
        classes: i64,
    ) -> Result<Self> {
        ModelName::ViTTiny.check_sides(width, height)?;
        let (features, init) = (heads * HEAD_WIDTH, default_init(channels * PATCH * PATCH));
        let config =
            nn::ConvConfig { stride: PATCH, ws_init: init, bs_init: init, ..Default::default() };
        let tokens = 1 + (height / PATCH) * (width / PATCH);
        Ok(Self {
            patch_embed: nn::conv2d(
                path / "patch_embed" / "proj",
                channels,
                features,
                PATCH,
                config,
            ),
            cls_token: path.f_var(
                "cls_token",
                &[1, 1, features],
                Init::Randn { mean: 0.0, stdev: 1e-6 },
            )?,
            pos_embed: path.f_var("pos_embed", &[1, tokens, features], SMALL)?,
            blocks: (0..BLOCKS)
                .map(|index| Block::new(&(path / "blocks" / index), features))
                .collect(),
            norm: layer_norm(path / "norm", features),
            head: linear(path / "head", features, classes),
        })
    }

    /// Stretches a `pos_embed` for a square image to one of this height and width, as timm does.
    pub fn resize_positions(saved: &Tensor, [height, width]: [i64; 2]) -> Result<Option<Tensor>> {
        let [1, tokens @ 2..=i64::MAX, features] = saved.size()[..] else { return Ok(None) };
        let side = (tokens - 1).isqrt();
        if side * side != tokens - 1 {
            return Ok(None);
        }
        let saved = saved.f_to_kind(Kind::Float)?;
        let grid = saved.f_narrow(1, 1, side * side)?.f_reshape([1, side, side, features])?;
        let grid = grid.f_permute([0, 3, 1, 2])?;
        let grid = grid.f_internal_upsample_bicubic2d_aa(
            [height / PATCH, width / PATCH],
            false,
            None,
            None,
        )?;
        let patches = grid.f_flatten(2, 3)?.f_transpose(1, 2)?;
        Ok(Some(Tensor::f_cat(&[saved.f_narrow(1, 0, 1)?, patches], 1)?))
    }
}

impl Module for ViT {
    fn forward(&self, images: &Tensor) -> Tensor {
        let patches = images.apply(&self.patch_embed).flatten(2, 3).transpose(1, 2);
        let class = self.cls_token.expand([patches.size()[0], -1, -1], false);
        let tokens = Tensor::cat(&[class, patches], 1) + &self.pos_embed;
        let tokens = self.blocks.iter().fold(tokens, |tokens, block| block.forward(&tokens));
        tokens.select(1, 0).apply(&self.norm).apply(&self.head)
    }
}

impl Block {
    fn new(path: &nn::Path, width: i64) -> Self {
        Self {
            norm1: layer_norm(path / "norm1", width),
            qkv: linear(path / "attn" / "qkv", width, 3 * width),
            proj: linear(path / "attn" / "proj", width, width),
            norm2: layer_norm(path / "norm2", width),
            fc1: linear(path / "mlp" / "fc1", width, 4 * width),
            fc2: linear(path / "mlp" / "fc2", 4 * width, width),
        }
    }

    fn forward(&self, tokens: &Tensor) -> Tensor {
        let shape = tokens.size();
        let all = tokens
            .apply(&self.norm1)
            .apply(&self.qkv)
            .view([shape[0], shape[1], 3, -1, HEAD_WIDTH]);
        let parts = all.permute([2, 0, 3, 1, 4]).unbind(0);
        let attended = Tensor::scaled_dot_product_attention(
            &parts[0],
            &parts[1],
            &parts[2],
            None::<Tensor>,
            0.0,
            false,
            None,
            false,
        );
        let tokens = tokens + attended.transpose(1, 2).reshape(&shape).apply(&self.proj);
        &tokens + tokens.apply(&self.norm2).apply(&self.fc1).gelu("none").apply(&self.fc2)
    }
}
