//! Files. They are read whole, so that a program never depends on its file, and written whole or not at all.

mod job;
mod staged;

use std::fs::File;
use std::path::{Component, Path};

use bytes::Bytes;

pub use job::as_one_job;
pub use staged::{Staged, remove_staged_and, write};

use crate::error::{Result, ensure, error};

/// Reading a smaller file costs less than mapping it.
const MAPPED_FROM: u64 = 256 << 10;

/// A file's bytes. Within [`as_one_job`], those of a large one are paged in only as they are read.
pub fn read(path: &Path) -> Result<Bytes> {
    let bytes = || -> Result<Bytes> {
        let metadata = path.metadata()?;
        // Opening a pipe would wait for a writer.
        ensure!(metadata.is_file(), "it is not a regular file");
        job::note_input(&path.canonicalize()?);
        if metadata.len() < MAPPED_FROM || !job::is_running() {
            return Ok(std::fs::read(path)?.into());
        }
        // SAFETY: the map is only read, as bytes that are checked before use, and it ends with the command, which
        // never writes to its inputs. As with any mapped file, another program must not shorten it meanwhile.
        Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&File::open(path)?)? }))
    };
    bytes().map_err(|cause| error!("cannot read it: {}", cause.cause()).in_file(path))
}

/// The bytes of a file that a model names. After links are followed, it must lie in the model's folder.
///
/// A model that is itself a link has two: download caches link a model and its data into one store of blobs.
pub fn read_beside(model: &Path, name: &Path) -> Result<Bytes> {
    let outside = || error!("the file {name:?} lies outside the model's folder").help("copy it into that folder");
    if !name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let folder = folder_of(model).canonicalize()?;
    let real = folder.join(name).canonicalize().map_err(|cause| error!("cannot read {name:?} beside it: {cause}"))?;
    let is_inside = real.starts_with(folder) || real.starts_with(folder_of(&model.canonicalize()?));
    if is_inside { read(&real) } else { Err(outside()) }
}

/// What follows the last dot of a file's name, in lower case.
pub fn suffix(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
