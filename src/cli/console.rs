//! Where the command speaks. Results go to stdout. Progress goes to stderr, and only if that is a terminal.

use std::fmt::{self, Display};
use std::io::{self, BufWriter, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressState, ProgressStyle};

use crate::error::{Result, error};

/// Work that ends sooner than this shows no progress.
const PATIENCE: Duration = Duration::from_millis(400);

pub struct Console {
    progress: ProgressBar,
    doing: Arc<Mutex<&'static str>>,
}

impl Console {
    pub fn new() -> Self {
        let doing = Arc::new(Mutex::new("working"));
        let shown = doing.clone();
        let status = move |state: &ProgressState, out: &mut dyn fmt::Write| {
            if state.elapsed() > PATIENCE {
                let doing = shown.lock().unwrap_or_else(PoisonError::into_inner);
                write!(out, "{doing}... {:.1} s", state.elapsed().as_secs_f64()).ok();
            }
        };
        let style = ProgressStyle::with_template("{status}").expect("the template is valid").with_key("status", status);
        let progress = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
        if !progress.is_hidden() {
            progress.enable_steady_tick(Duration::from_millis(100));
        }
        Self { progress, doing }
    }

    pub fn doing(&self, what: &'static str) {
        *self.doing.lock().unwrap_or_else(PoisonError::into_inner) = what;
    }

    pub fn print(&self, text: impl Display) -> Result<()> {
        self.write(&mut io::stdout().lock(), &text)
    }

    pub fn remark(&self, text: impl Display) -> Result<()> {
        self.write(&mut io::stderr(), &text)
    }

    fn write(&self, out: &mut dyn Write, text: &dyn Display) -> Result<()> {
        self.progress.finish_and_clear();
        let mut out = BufWriter::new(out);
        match write!(out, "{text}").and_then(|()| out.flush()) {
            // A reader that has seen enough, such as `head`, is no failure.
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(error!("cannot print: {cause}")),
            _ => Ok(()),
        }
    }
}
