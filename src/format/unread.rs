//! What a reader leaves unread, and the one error that lists all that it refuses.
//!
//! What a rule has not read of its node is refused, because it may have changed the result.

use std::cell::Cell;

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use smallvec::SmallVec;

use crate::error::{Error, Needs, error};

/// A node's inputs or attributes, each of which remembers whether a rule has read it.
pub struct Tracked<T>(SmallVec<[(T, Cell<bool>); 4]>);

impl<T> FromIterator<T> for Tracked<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().map(|item| (item, Cell::new(false))).collect())
    }
}

impl<T: Copy> Tracked<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn read(&self, position: usize) -> Option<T> {
        let (item, is_read) = self.0.get(position)?;
        is_read.set(true);
        Some(*item)
    }

    pub fn read_all(&self) -> impl Iterator<Item = T> {
        (0..self.len()).filter_map(|position| self.read(position))
    }

    /// The items that nothing has read, with their positions.
    pub fn unread(&self) -> impl Iterator<Item = (usize, T)> {
        let items = self.0.iter().enumerate();
        items.filter(|(_, (_, is_read))| !is_read.get()).map(|(position, (item, _))| (position, *item))
    }
}

impl<T: Copy> Tracked<(&str, T)> {
    /// The first of this name. A second one stays unread.
    pub fn read_named(&self, name: &str) -> Option<T> {
        let position = self.0.iter().position(|((own, _), _)| *own == name)?;
        self.read(position).map(|(_, value)| value)
    }
}

/// What would get a refused node through.
pub enum Cure {
    None,
    /// Keeping its op.
    Keep,
    /// Fixing sizes or inputs.
    Fix(Needs),
    /// A change to the model, as advice.
    Edit(&'static str),
}

impl Cure {
    pub fn fixing(needs: &Needs) -> Self {
        if needs.is_empty() { Self::None } else { Self::Fix(needs.clone()) }
    }
}

struct Refusal {
    op: String,
    name: String,
    cause: String,
    cure: Cure,
}

/// Everything in a model that we cannot lower.
#[derive(Default)]
pub struct Refusals(Vec<Refusal>);

impl Refusals {
    /// Refuses a node of this op and name. For a value, `op` says what it is, such as `input`.
    pub fn add(&mut self, op: &str, name: &str, cause: &str, cure: Cure) {
        self.0.push(Refusal { op: op.escape_debug().to_string(), name: name.into(), cause: cause.into(), cure });
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Says that fixing these may avoid all but the first `earlier` refusals, as a branch's condition may.
    pub fn avoid_by(&mut self, needs: &Needs, earlier: usize) {
        for Refusal { cure, .. } in self.0[earlier..].iter_mut().filter(|_| !needs.is_empty()) {
            let own = if let Cure::Fix(own) = cure { own.clone() } else { Needs::default() };
            *cure = Cure::Fix(own.and(needs.clone()));
        }
    }

    /// A line for each op and cause. A node of a subgraph may be read several times, and counts once.
    fn listing(&self) -> String {
        let mut groups: IndexMap<[&str; 2], IndexSet<&str>> = IndexMap::new();
        for Refusal { op, name, cause, .. } in &self.0 {
            groups.entry([op, cause]).or_default().insert(name);
        }
        let line = |([op, cause], names): (&[&str; 2], &IndexSet<&str>)| match names.len() {
            1 => format!("\n  1 {op}, {:?}: {cause}", names[0]),
            count => format!("\n  {count} {op}, the first {:?}: {cause}", names[0]),
        };
        groups.iter().map(line).collect()
    }

    fn needs(&self) -> Needs {
        let add = |all: Needs, refusal: &Refusal| match &refusal.cure {
            Cure::Fix(needs) => all.and(needs.clone()),
            _ => all,
        };
        self.0.iter().fold(Needs::default(), add)
    }

    /// Each piece of advice, for a caller of the library and for a user of the command. Together they cure every
    /// refusal, so there is none while something has no cure.
    fn advice(&self) -> Vec<(String, String)> {
        let ops = |has: fn(&Cure) -> bool| self.0.iter().filter(move |own| has(&own.cure)).map(|own| &own.op).unique();
        let incurable = ops(|cure| matches!(cure, Cure::None)).join(", ");
        if !incurable.is_empty() {
            let advice = |options| format!("neither {options} helps with: {incurable}");
            return vec![(advice("keeping an op nor fixing a size"), advice("--keep nor --dim"))];
        }
        let edit = |refusal: &Refusal| if let Cure::Edit(edit) = refusal.cure { Some(edit) } else { None };
        let mut advice = self.0.iter().filter_map(edit).unique().map(|edit| (edit.into(), edit.into())).collect_vec();
        let needs = self.needs();
        if !needs.is_empty() {
            advice.push((format!("fix {} when you load the model", needs.in_words()), needs.as_flags()));
        }
        let keep = ops(|cure| matches!(cure, Cure::Keep)).join(",");
        if !keep.is_empty() {
            let passes = "passes them through to an ONNX export, but nothing can run them here";
            advice
                .push((format!("keeping {keep} when you load the model {passes}"), format!("--keep {keep} {passes}")));
        }
        advice
    }

    pub fn into_error(self) -> Error {
        let (help, command_help): (Vec<_>, Vec<_>) = self.advice().into_iter().unzip();
        error!("some of it is not supported:{}", self.listing())
            .needing_all(self.needs())
            .help(help.join("\nhelp: "))
            .command_help(command_help.join("\nhelp: "))
    }
}
