//! The thread's float mode. A caller may have set it to flush denormals, as `torch.set_flush_denormal` does.

use std::marker::PhantomData;

/// While it lives, this thread rounds to nearest, keeps denormals and traps nothing.
pub struct StandardFloatMode {
    callers: register::Bits,
    _same_thread: PhantomData<*const ()>,
}

impl StandardFloatMode {
    #[inline]
    pub fn enter() -> Self {
        let callers = register::read();
        if !register::is_standard(callers) {
            register::write(register::STANDARD);
        }
        Self { callers, _same_thread: PhantomData }
    }
}

impl Drop for StandardFloatMode {
    #[inline]
    fn drop(&mut self) {
        if !register::is_standard(self.callers) {
            register::write(self.callers);
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Bits = u32;
    pub const STANDARD: Bits = 0x1F80;
    /// These only record which exceptions have occurred.
    const FLAGS: Bits = 0x3F;

    pub fn is_standard(bits: Bits) -> bool {
        bits & !FLAGS == STANDARD
    }

    pub fn read() -> Bits {
        let mut bits: Bits = 0;
        // SAFETY: it writes four bytes, to `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Bits = u64;
    pub const STANDARD: Bits = 0;

    pub fn is_standard(bits: Bits) -> bool {
        bits == STANDARD
    }

    pub fn read() -> Bits {
        let bits;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller came with.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

/// Elsewhere the mode is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Bits = u8;
    pub const STANDARD: Bits = 0;

    pub fn is_standard(_: Bits) -> bool {
        true
    }

    pub fn read() -> Bits {
        STANDARD
    }

    pub fn write(_: Bits) {}
}
