//! Blocks of memory. Where the system has none to give, that is an error and never an abort.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;
use memmap2::MmapMut;

use crate::error::{Result, error};
use crate::process;

/// Blocks start at a cache line, and so do the buffers in them.
pub const CACHE_LINE: usize = 64;

/// The bytes that go past the cache at once.
pub const STREAMED: usize = 16;

/// Blocks of this size and more get pages of their own, and huge ones where the system has them.
const HUGE_PAGE: usize = 2 << 20;

/// Such blocks start this far apart within their first page. Streams that keep the same place in their pages compete for the
/// same sets of the cache and banks of memory, and can take several times as long.
const STAGGER: usize = 9 * CACHE_LINE;
const PAGE: usize = 4 << 10;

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
            true => (bytemuck::try_zeroed_vec(len + CACHE_LINE).ok().map(Storage::Heap), CACHE_LINE),
            false => (huge_pages(len).map(Storage::Pages), HUGE_PAGE),
        };
        let mut block = Self { storage: storage.ok_or_else(|| too_large(len))?, start: 0, len };
        block.start = block.as_mut_ptr().addr().wrapping_neg() % alignment;
        if alignment == HUGE_PAGE {
            static MADE: AtomicUsize = AtomicUsize::new(0);
            block.start += MADE.fetch_add(1, Relaxed) % (PAGE / STAGGER) * STAGGER;
        }
        Ok(block)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.as_mut().as_mut_ptr()
    }
}

impl AsMut<[u8]> for Block {
    fn as_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(bytes) => &mut bytes[self.start..][..self.len],
            Storage::Pages(pages) => &mut pages[self.start..][..self.len],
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

/// Pages with room for `len` bytes from anywhere in the first page of a huge one.
fn huge_pages(len: usize) -> Option<MmapMut> {
    let pages = MmapMut::map_anon(len.checked_add(HUGE_PAGE)?).ok()?;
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

/// Refuses what the machine cannot hold.
pub fn check_room(bytes: usize) -> Result<()> {
    if process::fits_in_memory(bytes) { Ok(()) } else { Err(too_large(bytes)) }
}

/// An empty vector with room for `len` elements, for a length that the graph or the data decides.
pub fn reserve<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|_| too_large(len.saturating_mul(size_of::<T>())))?;
    Ok(vector)
}

/// Asks for a cache line to be brought near. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    // SAFETY: a prefetch never faults, and changes nothing.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Copies bytes to memory that will not be read soon, past the cache where the machine can. `row::finish_streams` follows.
///
/// # Safety
/// So many bytes at `to` are the caller's to write.
#[inline(always)]
pub unsafe fn stream(to: *mut u8, bytes: &[u8]) {
    let (head, rest) = bytes.split_at((to.addr().wrapping_neg() % STREAMED).min(bytes.len()));
    let (pieces, tail) = rest.as_chunks::<STREAMED>();
    // SAFETY: the caller's, and the pieces are aligned.
    unsafe {
        to.copy_from_nonoverlapping(head.as_ptr(), head.len());
        for (position, &piece) in pieces.iter().enumerate() {
            stream_aligned(to.add(head.len() + position * STREAMED).cast(), piece);
        }
        to.add(bytes.len() - tail.len()).copy_from_nonoverlapping(tail.as_ptr(), tail.len());
    }
}

/// The same for one value.
///
/// # Safety
/// It is the caller's to write, at a multiple of [`STREAMED`].
#[inline(always)]
pub unsafe fn stream_aligned<T: Pod>(to: *mut T, value: T) {
    #[cfg(target_arch = "x86_64")]
    if const { size_of::<T>().is_multiple_of(STREAMED) } {
        for (position, &piece) in bytemuck::bytes_of(&value).as_chunks::<STREAMED>().0.iter().enumerate() {
            // SAFETY: the caller's. Every x86-64 processor has SSE2.
            unsafe {
                std::arch::x86_64::_mm_stream_si128(to.byte_add(position * STREAMED).cast(), bytemuck::cast(piece))
            };
        }
        return;
    }
    // SAFETY: the caller's.
    unsafe { to.write_unaligned(value) };
}
