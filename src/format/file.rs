//! Files: read by mapping them, and written whole or not at all.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use tempfile::NamedTempFile;

use crate::error::{Error, Result, ensure, error};

/// A smaller file is read whole. That costs little, and the program no longer depends on what happens to the file.
const MAPPED_FROM: u64 = 16 << 20;

/// A file's bytes. Those of a large one are paged in only as they are read.
pub fn map(path: &Path) -> Result<Bytes> {
    let mapped = || -> Result<Bytes> {
        let metadata = path.metadata()?;
        // Opening a pipe would wait for a writer.
        ensure!(metadata.is_file(), "it is not a regular file");
        if metadata.len() < MAPPED_FROM {
            return Ok(std::fs::read(path)?.into());
        }
        // SAFETY: the map is only read, as bytes that are checked before use. We replace files by renaming, never in
        // place; as with any mapped file, another program must not shorten it while it is open.
        Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&File::open(path)?)? }))
    };
    mapped().map_err(|cause| error!("cannot read it: {}", cause.cause()).in_file(path))
}

/// What follows the last dot of a file's name, in lower case.
pub fn suffix(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The folder that holds a file.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The bytes of a file that a model names, which must lie in the model's folder even after links are followed.
pub fn map_within(folder: &Path, name: &Path) -> Result<Bytes> {
    let outside = || error!("the file {name:?} lies outside the model's folder").help("copy it into that folder");
    if !name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let real = folder.join(name).canonicalize().map_err(|cause| error!("cannot read {name:?} beside it: {cause}"))?;
    if real.starts_with(folder.canonicalize()?) { map(&real) } else { Err(outside()) }
}

/// A file that is written in full but not yet in its place. Dropping it leaves no trace.
#[must_use = "a staged file appears only when it is committed"]
pub struct Staged {
    file: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    /// Stage every file of one output before committing any.
    pub fn new(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Self> {
        // A link is written through, not replaced.
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let staged = || -> Result<Self> {
            let replaceable = path.metadata().ok().is_none_or(|existing| existing.is_file());
            ensure!(replaceable, "cannot write it: it is not a regular file");
            let mut options = tempfile::Builder::new();
            #[cfg(unix)]
            options.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
            let file = options.prefix(".unfuse").tempfile_in(folder_of(&target)).map_err(cannot_write)?;
            let mut out = BufWriter::with_capacity(1 << 16, file.as_file());
            write(&mut out)?;
            out.flush().map_err(cannot_write)?;
            drop(out);
            Ok(Self { file, path: target.clone() })
        };
        staged().map_err(|error| error.in_file(path))
    }

    pub fn commit(self) -> Result<()> {
        self.file.persist(&self.path).map(drop).map_err(|failure| cannot_write(failure.error).in_file(&self.path))
    }
}

/// Writes one file. If that fails, what was at `path` stays as it was.
pub fn write(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    Staged::new(path, write)?.commit()
}

fn cannot_write(cause: std::io::Error) -> Error {
    match cause.kind() {
        std::io::ErrorKind::NotFound => error!("cannot write it: its folder does not exist"),
        kind => error!("cannot write it: {kind}"),
    }
}
