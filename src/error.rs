//! The one error type. Whoever finds a fault states its cause; callers add the node and the file on the way up.

use std::fmt;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use itertools::Itertools;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a program could not be read, lowered, run or written.
///
/// It prints as `file: node "name" (Op): cause`, followed by a `help:` line where a fix is known.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Report>);

#[derive(Clone, Debug, Default, thiserror::Error)]
struct Report {
    file: Option<PathBuf>,
    position: Option<Position>,
    node: Option<String>,
    cause: String,
    help: Option<String>,
    /// The help in the words of the command, where those differ.
    command_help: Option<String>,
    needs: Needs,
    is_of_sizes: bool,
}

/// What would cure an error, if it were fixed beforehand.
#[derive(Clone, Debug, Default)]
pub(crate) struct Needs {
    /// The names of dynamic sizes.
    pub sizes: IndexSet<String>,
    /// The names of inputs.
    pub values: IndexSet<String>,
}

impl Needs {
    pub fn is_empty(&self) -> bool {
        self.sizes.is_empty() && self.values.is_empty()
    }

    pub fn and(mut self, other: Self) -> Self {
        self.sizes.extend(other.sizes);
        self.values.extend(other.values);
        self
    }

    /// As a caller of the library is asked: `the size of n and the value of axes`.
    pub fn in_words(&self) -> String {
        let listed = |(what, names): (&str, &IndexSet<String>)| {
            let names = names.iter().map(|name| name.escape_debug()).join(" and ");
            (!names.is_empty()).then(|| format!("the {what} of {names}"))
        };
        [("size", &self.sizes), ("value", &self.values)].into_iter().filter_map(listed).join(" and ")
    }

    /// As a user of the command is asked.
    pub fn as_flags(&self) -> String {
        let sizes = self.sizes.iter().map(|name| format!("--dim {}=N", name.escape_debug()));
        let flags = sizes.chain(self.values.iter().map(|name| format!("--fix {}=VALUE", name.escape_debug())));
        let what = match (self.sizes.len(), self.values.len()) {
            (1, 0) => "the size",
            (_, 0) => "the sizes",
            (0, 1) => "the input",
            (0, _) => "the inputs",
            _ => "them",
        };
        format!("fix {what} with {}", flags.format(" "))
    }
}

/// A place in a text, and the characters around it.
#[derive(Clone, Debug)]
struct Position {
    line: usize,
    column: usize,
    before: String,
    after: String,
}

impl Error {
    /// An error with this cause.
    pub fn new(cause: impl fmt::Display) -> Self {
        Self(Box::new(Report { cause: cause.to_string(), ..Report::default() }))
    }

    /// Says how to fix it.
    pub fn help(mut self, help: impl fmt::Display) -> Self {
        self.0.help = Some(help.to_string());
        self.0.command_help = None;
        self
    }

    /// Says how to fix it with the command's flags, which callers of the library do not have. It follows `help`.
    pub(crate) fn command_help(mut self, help: impl fmt::Display) -> Self {
        self.0.command_help = Some(help.to_string());
        self
    }

    /// The error as the command words it.
    pub(crate) fn for_command(mut self) -> Self {
        self.0.help = self.0.command_help.take().or(self.0.help);
        self
    }

    /// Names the file, unless one is named already.
    pub fn in_file(mut self, file: impl AsRef<Path>) -> Self {
        self.0.file.get_or_insert_with(|| file.as_ref().to_owned());
        self
    }

    /// Names the place in the file, unless one is named already.
    pub(crate) fn at(mut self, node: impl fmt::Display) -> Self {
        self.0.node.get_or_insert_with(|| node.to_string());
        self
    }

    /// Points at a byte of a text.
    pub(crate) fn at_offset(mut self, text: &str, offset: usize) -> Self {
        let (before, after) = text.split_at(offset);
        let line_start = &before[before.rfind('\n').map_or(0, |newline| newline + 1)..];
        let column = line_start.chars().count();
        let printable = |c: char| if c.is_control() { ' ' } else { c };
        self.0.position.get_or_insert_with(|| Position {
            line: before.matches('\n').count() + 1,
            column: column + 1,
            before: line_start.chars().skip(column.saturating_sub(60)).map(printable).collect(),
            after: after.lines().next().unwrap_or("").chars().take(60).map(printable).collect(),
        });
        self
    }

    /// Says what was being done.
    pub(crate) fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.cause = format!("{doing}: {}", self.0.cause);
        self
    }

    /// Records the symbols whose values would cure this error, and asks for them.
    pub(crate) fn needing(self, symbols: Vec<String>) -> Self {
        self.needing_all(Needs { sizes: symbols.into_iter().collect(), ..Needs::default() })
    }

    /// The same for sizes and the values of inputs.
    pub(crate) fn needing_all(mut self, needs: Needs) -> Self {
        if !needs.is_empty() {
            let help = format!("fix {} when you load or specialize it", needs.in_words());
            self = self.help(help).command_help(needs.as_flags());
        }
        self.0.needs = needs;
        self
    }

    /// Says that no value given beforehand would cure this error.
    pub(crate) fn needing_nothing(mut self) -> Self {
        self.0.needs = Needs::default();
        self.0.help = None;
        self.0.command_help = None;
        self
    }

    /// Marks the cause as sizes that do not fit, which a branch may hold as long as no run takes it.
    pub(crate) fn of_sizes(mut self) -> Self {
        self.0.is_of_sizes = true;
        self
    }

    /// A fault in a text is the writer's to see, wherever it stands.
    pub(crate) fn is_of_sizes(&self) -> bool {
        self.0.is_of_sizes && self.0.position.is_none()
    }

    pub(crate) fn needs(&self) -> &Needs {
        &self.0.needs
    }

    /// The cause, after the name of its node if that is another than this one.
    pub(crate) fn cause_within(&self, node: &str) -> String {
        self.0.node.iter().filter(|inner| *inner != node).chain([&self.0.cause]).join(": ")
    }

    pub(crate) fn cause(&self) -> &str {
        &self.0.cause
    }

    /// Offers the known names nearest to a misspelt one.
    pub(crate) fn suggest<'a>(self, wrong: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let mut scored: Vec<_> = known.into_iter().map(|name| (strsim::jaro_winkler(wrong, name), name)).collect();
        scored.sort_by(|a, b| b.0.total_cmp(&a.0));
        let close = |(score, _): &&(f64, &str)| *score >= scored[0].0 - 0.12;
        let nearest: Vec<_> = scored.iter().take(3).filter(close).map(|(_, name)| format!("{name:?}")).collect();
        if nearest.is_empty() { self } else { self.help(format_args!("did you mean {}?", nearest.join(" or "))) }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.file, &self.position) {
            (Some(file), Some(at)) => write!(f, "{}:{}:{}: ", file.display(), at.line, at.column)?,
            (None, Some(at)) => write!(f, "line {}, column {}: ", at.line, at.column)?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, None) => {}
        }
        if let Some(node) = &self.node {
            write!(f, "{node}: ")?;
        }
        f.write_str(&self.cause)?;
        if let Some(Position { before, after, .. }) = &self.position {
            write!(f, "\n  | {before}{after}\n  | {:1$}^", "", before.chars().count())?;
        }
        self.help.iter().try_for_each(|help| write!(f, "\nhelp: {help}"))
    }
}

// `unwrap` and `fn main() -> Result` print with `Debug`, and should read as well as the command does.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(error)
    }
}

/// An [`Error`] from format arguments.
macro_rules! error {
    ($($cause:tt)+) => { $crate::error::Error::new(format_args!($($cause)+)) };
}

/// Returns an [`Error`] made from format arguments.
macro_rules! bail {
    ($($cause:tt)+) => { return Err($crate::error::error!($($cause)+)) };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($cause:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($($cause)+);
        }
    }};
}

pub(crate) use {bail, ensure, error};
