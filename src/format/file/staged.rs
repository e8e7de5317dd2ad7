//! Writing a file under a hidden name, and renaming it once it is whole.

use std::fs::{File, Metadata};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::NamedTempFile;

use super::{folder_of, job};
use crate::error::{Error, Result, ensure, error};

/// The hidden files that the command has made. Those that are committed or dropped no longer exist.
static HIDDEN: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// A file that is written in full but not yet in its place. Dropping it leaves no trace.
#[must_use = "a staged file appears only when it is committed"]
pub struct Staged {
    file: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    /// Stage every file of one output before committing any. A file that is replaced passes on who may read it.
    pub fn new(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Self> {
        Self::with_access_of(path.metadata().ok(), path, write)
    }

    /// A file that holds part of `main`, such as its weights. A new one is as private as that.
    pub fn part_of(main: &Path, path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Self> {
        Self::with_access_of(path.metadata().or_else(|_| main.metadata()).ok(), path, write)
    }

    fn with_access_of(
        existing: Option<Metadata>,
        path: &Path,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Self> {
        let staged = || -> Result<Self> {
            if let Some(existing) = &existing {
                ensure!(existing.is_file(), "cannot write it: it is not a regular file");
                ensure!(!existing.permissions().readonly(), "cannot write it: it is read-only");
            }
            let path = destination(path).map_err(cannot_write)?;
            job::claim_output(&path)?;
            let file = hidden_file(folder_of(&path), existing.as_ref()).map_err(cannot_write)?;
            let mut out = BufWriter::with_capacity(1 << 16, file.as_file());
            write(&mut out)?;
            out.flush().map_err(cannot_write)?;
            drop(out);
            Ok(Self { file, path })
        };
        staged().map_err(|error| error.in_file(path))
    }

    /// Puts the files of one output in their places. An interrupt of the command waits until all are there.
    pub fn commit(files: impl IntoIterator<Item = Self>) -> Result<()> {
        let _uninterrupted = hidden();
        files.into_iter().try_for_each(|Self { file, path }| {
            file.persist(&path).map(drop).map_err(|failure| cannot_write(failure.error).in_file(path))
        })
    }
}

/// Writes one file. If that fails, what was at `path` stays as it was.
pub fn write(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    Staged::commit([Staged::new(path, write)?])
}

/// Removes what the command has staged, and ends the process before it can stage more.
pub fn remove_staged_and(exit: impl FnOnce()) {
    let hidden = HIDDEN.lock().unwrap_or_else(PoisonError::into_inner);
    hidden.iter().for_each(|path| drop(std::fs::remove_file(path)));
    exit();
}

/// Only the command takes the lock, so the library's callers may fork at any time.
fn hidden() -> Option<MutexGuard<'static, Vec<PathBuf>>> {
    job::is_running().then(|| HIDDEN.lock().unwrap_or_else(PoisonError::into_inner))
}

/// The canonical path of a file that may not exist yet. A link is written through, not replaced.
fn destination(path: &Path) -> std::io::Result<PathBuf> {
    path.canonicalize().or_else(|_| Ok(folder_of(path).canonicalize()?.join(path.file_name().unwrap_or_default())))
}

fn hidden_file(folder: &Path, replaced: Option<&Metadata>) -> std::io::Result<NamedTempFile> {
    let mut options = tempfile::Builder::new();
    // A temporary file starts private. A new output gets what the umask allows.
    #[cfg(unix)]
    if replaced.is_none() {
        options.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    }
    let mut hidden = hidden();
    let file = options.prefix(".unfuse").tempfile_in(folder)?;
    hidden.iter_mut().for_each(|hidden| hidden.push(file.path().to_owned()));
    replaced.map(|replaced| copy_access(replaced, file.as_file())).transpose()?;
    Ok(file)
}

fn copy_access(from: &Metadata, to: &File) -> std::io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        // Only root may give a file away, and only a member may give it to a group.
        fchown(to, Some(from.uid()), Some(from.gid())).or_else(|_| fchown(to, None, Some(from.gid()))).ok();
    }
    to.set_permissions(from.permissions())
}

fn cannot_write(cause: std::io::Error) -> Error {
    match cause.kind() {
        std::io::ErrorKind::NotFound => error!("cannot write it: its folder does not exist"),
        kind => error!("cannot write it: {kind}"),
    }
}
