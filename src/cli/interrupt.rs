//! An interrupted command leaves no half-written file.

use crate::format::file;

/// The exit status that shells give a command that was interrupted.
const INTERRUPTED: i32 = 130;

/// Signals that the caller ignores stay ignored.
pub fn clean_up_on_signals() {
    // A shell's `&` ignores Ctrl-C and `nohup` a hang-up. Either makes this fail, and `kill` must still be handled.
    if ctrlc::try_set_handler(clean_up).is_err() {
        #[cfg(unix)]
        if let Ok(mut signals) = signal_hook::iterator::Signals::new([signal_hook::consts::SIGTERM]) {
            std::thread::spawn(move || signals.forever().for_each(|_| clean_up()));
        }
    }
}

fn clean_up() {
    file::remove_staged_and(|| std::process::exit(INTERRUPTED));
}
