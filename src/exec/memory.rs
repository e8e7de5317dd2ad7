//! Blocks of memory, and the pool that keeps them between runs: fresh pages cost more than most arithmetic.

use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use memmap2::MmapMut;

use crate::error::{Result, ensure, error};

/// Blocks start at a cache line, and so do the buffers in them.
pub const LINE: usize = 64;

/// Blocks of this size and more get pages of their own, and huge ones where the system has them.
const HUGE_PAGE: usize = 2 << 20;

/// When no idle block will do, the oldest are freed until this much is left.
const MAX_IDLE_BYTES: usize = 64 << 20;
const MAX_IDLE_BLOCKS: usize = 1024;

/// Initialised bytes.
pub struct Block {
    storage: Storage,
    start: usize,
    len: usize,
}

enum Storage {
    Heap(Vec<u8>),
    Pages(MmapMut),
}

impl Block {
    pub fn new(len: usize) -> Result<Self> {
        let (storage, alignment) = match len < HUGE_PAGE {
            true => (bytemuck::try_zeroed_vec(len + LINE).ok().map(Storage::Heap), LINE),
            false => (huge_pages(len).map(Storage::Pages), HUGE_PAGE),
        };
        let mut block = Self { storage: storage.ok_or_else(|| too_large(len))?, start: 0, len };
        block.start = block.as_mut_ptr().addr().wrapping_neg() % alignment;
        Ok(block)
    }

    pub fn as_ptr(&self) -> *const u8 {
        self.as_ref().as_ptr()
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        match &mut self.storage {
            Storage::Heap(bytes) => bytes[self.start..].as_mut_ptr(),
            Storage::Pages(pages) => pages[self.start..].as_mut_ptr(),
        }
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(bytes) => &bytes[self.start..][..self.len],
            Storage::Pages(pages) => &pages[self.start..][..self.len],
        }
    }
}

/// Pages with room for `len` bytes from the start of a huge page on.
fn huge_pages(len: usize) -> Option<MmapMut> {
    let pages = MmapMut::map_anon(len + HUGE_PAGE).ok()?;
    // Only a wish, and not for the last part: a huge page there would be mostly waste.
    #[cfg(target_os = "linux")]
    let _ = pages.advise_range(
        memmap2::Advice::HugePage,
        pages.as_ptr().addr().wrapping_neg() % HUGE_PAGE,
        len - len % HUGE_PAGE,
    );
    Some(pages)
}

fn too_large(bytes: usize) -> crate::Error {
    error!("there is not enough memory: the run needs {:.1} GiB", bytes as f64 / f64::from(1 << 30))
}

/// Refuses what the machine cannot hold. Linux would hand out the pages, and end the process once they are used.
pub fn check_room(bytes: usize) -> Result<()> {
    if bytes >= 1 << 28 && installed().is_some_and(|installed| bytes > installed) {
        return Err(too_large(bytes));
    }
    ensure!(isize::try_from(bytes).is_ok(), "{}", too_large(bytes));
    Ok(())
}

/// The bytes of memory and swap, or the container's limit if that is less.
fn installed() -> Option<usize> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kib = |name| -> Option<usize> {
        report.lines().find_map(|line| line.strip_prefix(name)?.trim_end_matches("kB").trim().parse().ok())
    };
    let total: usize = kib("MemTotal:")? + kib("SwapTotal:").unwrap_or(0);
    let limit = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    Some(limit.unwrap_or(usize::MAX).min(total.saturating_mul(1024)))
}

/// Idle blocks, oldest first.
#[derive(Default)]
pub struct Pool(Mutex<Vec<Block>>);

/// A block that goes back to its pool when it is dropped.
pub struct Loan {
    block: Option<Block>,
    pool: std::sync::Weak<Pool>,
}

impl Pool {
    /// A block of at least `len` bytes, and at most about twice that.
    pub fn lend(self: &Arc<Self>, len: usize) -> Result<Loan> {
        let mut idle = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // The newest of equals is the likeliest to be in the cache.
        let fitting = idle.iter().enumerate().rev().filter(|(_, block)| (len..=2 * len + LINE).contains(&block.len));
        let block = match fitting.min_by_key(|(_, block)| block.len) {
            Some((position, _)) => idle.remove(position),
            None => {
                let mut bytes: usize = idle.iter().map(|block| block.len).sum();
                while bytes > MAX_IDLE_BYTES {
                    bytes -= idle.remove(0).len;
                }
                Block::new(len)?
            }
        };
        Ok(Loan { block: Some(block), pool: Arc::downgrade(self) })
    }
}

impl Loan {
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.block.as_mut().map_or(std::ptr::null_mut(), Block::as_mut_ptr)
    }

    /// Its first `len` bytes. The block goes back once nobody holds them.
    pub fn into_bytes(self, len: usize) -> Bytes {
        let mut bytes = Bytes::from_owner(self);
        bytes.truncate(len);
        bytes
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        self.block.as_ref().map_or(&[], Block::as_ref)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            let mut idle = pool.0.lock().unwrap_or_else(PoisonError::into_inner);
            if idle.len() == MAX_IDLE_BLOCKS {
                idle.remove(0);
            }
            idle.extend(self.block.take());
        }
    }
}

/// Asks for a cache line to be brought near. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    let _ = address;
}
