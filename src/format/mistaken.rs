//! Files that people give as models and that are none, with what to do about each.

use std::path::Path;

use crate::error::{Result, error};

const PYTORCH: (&str, &str) =
    ("a PyTorch checkpoint or another archive", "export the model with torch.export, and save it as a .pt2 file");
const WEIGHTS: (&str, &str) =
    ("a file of tensors, with no program", "give the .onnx, .pt2, .json or .uf file of the model");

/// Says what a file is, if it is one of the usual mistakes.
pub fn refuse(path: &Path, bytes: &[u8]) -> Result<()> {
    let suffix = super::file::suffix(path);
    let (what, fix) = match (bytes, suffix.as_str()) {
        ([], _) => ("empty", "download or export the model again"),
        _ if bytes.starts_with(b"version https://git-lfs") => {
            ("a Git LFS pointer, not the model", "fetch it with `git lfs pull`")
        }
        ([b'P', b'K', ..], "pt2") => return Ok(()),
        // A zip file, or a pickle.
        ([b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..], _) | (_, "pt" | "pth" | "pt2" | "ckpt") => PYTORCH,
        (_, "pdmodel") => (
            "a program in the old format of Paddle 2",
            "save its network with paddle.jit.save in Paddle 3, which writes .json",
        ),
        (_, "pdiparams" | "pdparams" | "safetensors" | "npy") => WEIGHTS,
        ([0xFF, 0xFE, ..] | [0xFE, 0xFF, ..], _) => ("UTF-16 text", "save it as UTF-8"),
        _ => return Ok(()),
    };
    Err(error!("it is {what}").help(fix))
}
