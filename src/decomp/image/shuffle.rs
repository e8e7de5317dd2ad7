//! Rearranging the channels and the pixels of an image.

use crate::error::{Result, bail, ensure};
use crate::ir::Expr;
use crate::shape::Dim;

/// Moves channels of `x[N, C, H, W]` into square blocks of pixels, or with `inverse` back again.
/// With `channel_major`, the channels that make one block are adjacent.
pub fn depth_to_space(x: Expr, block: i64, channel_major: bool, inverse: bool) -> Result<Expr> {
    let Some(&[batch, channels, height, width]) = x.shape().dims().as_array() else {
        bail!("x must be [N, C, H, W], but it is {}", x.ty());
    };
    ensure!(block > 0, "the block size must be positive, but it is {block}");
    let block = Dim::from(block);
    let order: &[usize] = if channel_major { &[0, 1, 4, 2, 5, 3] } else { &[0, 3, 4, 1, 5, 2] };
    if inverse {
        let height = height / block;
        let width = width / block;
        let blocks = x.reshape([batch, channels, height, block, width, block]);
        return Ok(blocks.untranspose(order).reshape([batch, channels * block * block, height, width]));
    }
    let channels = channels / (block * block);
    let split = if channel_major { [channels, block, block] } else { [block, block, channels] };
    Ok(x.split_axis(1, &split).transpose(order).reshape([batch, channels, height * block, width * block]))
}

/// Interleaves the `groups` runs of channels of `x[N, C, ..]`.
pub fn shuffle_channels(x: Expr, groups: Dim) -> Expr {
    x.split_axis(1, &[groups, x.dim(1) / groups]).move_axis(1, 2).reshape(x.shape())
}
