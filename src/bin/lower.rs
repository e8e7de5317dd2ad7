//! The `lower` command.

/// Passes make and drop many small values, which the system's allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    unfuse::cli::main(std::env::args_os()).into()
}
