//! Streams a model to its file. Tensor data is never copied on the way, and above 2 GB it goes to a second file.

use std::io::Write;
use std::path::Path;

use super::encode::{self, Piece};
use super::model::Model;
use super::names::Names;
use super::net::Producer;
use crate::error::{Result, ensure};
use crate::format::file::Staged;

/// The largest message that protobuf's readers accept.
const MAX_MESSAGE: usize = i32::MAX as usize;

/// Smaller tensors stay in the model, where shape inference can read them.
const MIN_EXTERNAL: usize = 1024;

/// External tensors start on a page, so that they can be mapped.
const PAGE: usize = 4096;

pub fn save(model: &Model, path: &Path) -> Result<()> {
    save_within(model, path, MAX_MESSAGE)
}

fn save_within(model: &Model, path: &Path, limit: usize) -> Result<()> {
    let names = Names::new(model)?;
    let tensors = model.tensors.keys().enumerate().filter_map(|(id, producer)| match producer {
        Producer::Initializer(_, tensor) => Some((names.tensor(id)?, tensor)),
        _ => None,
    });
    let structure = encode::structure(model, &names);
    let mut initializers: Vec<_> = tensors.clone().map(|(name, tensor)| encode::inline(name, tensor)).collect();
    let size =
        |pieces: &[Piece]| structure.len() + pieces.iter().map(|(head, data)| head.len() + data.len()).sum::<usize>();

    let mut data_file = None;
    if encode::header(model, size(&initializers)).len() + size(&initializers) > limit {
        let data_path = path.with_added_extension("data");
        let location = data_path.file_name().unwrap_or_default().to_string_lossy();
        data_file = Some(Staged::part_of(path, &data_path, |out| {
            let mut offset = 0;
            for (piece, (name, tensor)) in initializers.iter_mut().zip(tensors) {
                if tensor.bytes().len() >= MIN_EXTERNAL {
                    let start = usize::next_multiple_of(offset, PAGE);
                    out.write_all(&[0; PAGE][..start - offset])?;
                    out.write_all(tensor.bytes())?;
                    *piece = encode::external(name, tensor, &location, start);
                    offset = start + tensor.bytes().len();
                }
            }
            Ok(())
        })?);
    }
    ensure!(size(&initializers) <= MAX_MESSAGE, "the graph is over ONNX's limit of 2 GB even without its weights");
    let model_file = Staged::new(path, |out: &mut dyn Write| {
        let pieces = initializers.iter().flat_map(|(head, data)| [&head[..], data]);
        out.write_all(&encode::header(model, size(&initializers)))?;
        Ok([&structure[..]].into_iter().chain(pieces).try_for_each(|bytes| out.write_all(bytes))?)
    })?;
    Staged::commit(data_file.into_iter().chain([model_file]))
}

#[cfg(test)]
mod tests {
    use super::super::translate::translate;
    use super::save_within;
    use crate::ir::{Builder, Type};
    use crate::{DType, Program, Tensor, Tensors};

    #[test]
    fn weights_over_the_limit_go_to_a_file_beside_the_model() {
        let builder = Builder::new();
        let weight =
            |name, factor| builder.weight(name, Tensor::from_scalars(DType::F32, &[300], (0..300).map(|i| i * factor)));
        let y = builder.input("x", Type::new(DType::F32, [1])) * weight("a", 1) + weight("b", 10);
        let graph = builder.finish([("y", y)]).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("large.onnx");
        save_within(&translate(&graph, &Default::default()).unwrap(), &path, 2000).unwrap();

        let size = |name| folder.path().join(name).metadata().unwrap().len();
        assert!(size("large.onnx") < 500 && size("large.onnx.data") == 4096 + 1200);
        let inputs = Tensors::from([("x".into(), Tensor::new(&[1], vec![2f32]))]);
        assert_eq!(Program::load(&path).unwrap().run(&inputs).unwrap()["y"].as_slice::<f32>()[299], 299.0 * 12.0);
    }
}
