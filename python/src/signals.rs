//! Lets Python's signal handlers run during a long call, so that Ctrl-C stops it.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// Each look takes the GIL, and may have to wait 5 ms for it.
const INTERVAL: Duration = Duration::from_millis(100);

/// The watch over one call.
#[derive(Default)]
pub struct Signals(Mutex<State>);

#[derive(Default)]
enum State {
    #[default]
    Fresh,
    NextLook(Instant),
    /// Only the main thread runs handlers.
    OtherThread,
    Raised(PyErr),
}

impl Signals {
    /// Whether a handler has raised an exception. It is called without the GIL, and is cheap.
    pub fn have_raised(&self) -> bool {
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match *state {
            State::Fresh => *state = State::NextLook(Instant::now() + INTERVAL),
            State::NextLook(due) if Instant::now() >= due => {
                *state = Python::attach(look).unwrap_or_else(State::Raised)
            }
            State::NextLook(_) | State::OtherThread | State::Raised(_) => {}
        }
        matches!(state, State::Raised(_))
    }

    /// The exception, if there was one.
    pub fn into_result(self) -> PyResult<()> {
        match self.0.into_inner().unwrap_or_else(PoisonError::into_inner) {
            State::Raised(exception) => Err(exception),
            State::Fresh | State::NextLook(_) | State::OtherThread => Ok(()),
        }
    }
}

fn look(py: Python) -> PyResult<State> {
    py.check_signals()?;
    let threading = py.import("threading")?;
    let is_main = threading.call_method0("main_thread")?.getattr("ident")?.eq(threading.call_method0("get_ident")?)?;
    Ok(if is_main { State::NextLook(Instant::now() + INTERVAL) } else { State::OtherThread })
}
