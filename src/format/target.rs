//! A [`Target`] as TOML: its own file, or the part of a `.uf` file that says what that was lowered to.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use toml::{Table, Value};

use super::text::{is_function, read_rules};
use super::{file, onnx};
use crate::decomp::{self, composites};
use crate::error::{Result, ensure, error};
use crate::target::{Target, vocabulary};
use crate::tensor::DType;

const KEYS: [&str; 6] = ["ops", "dtypes", "max_rank", "static", "opset", "rules"];

/// The oldest opset that we write.
const OLDEST_OPSET: i64 = 11;

impl Target {
    /// Reads a `.toml` file. The path of its `rules` starts from the file's folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = file::read(path)?;
        let text = str::from_utf8(&bytes).map_err(|_| error!("it is not text").help("a target is a .toml file"));
        let folder = path.parent().unwrap_or(Path::new(""));
        text.and_then(|text| read(text, Some(folder))).map_err(|error| error.in_file(path))
    }

    /// Reads the text of such a file.
    pub fn parse(text: &str) -> Result<Self> {
        read(text, Some(Path::new("")))
    }

    /// What a graph that is already lowered must keep to. Its rules have done their work, and are left out.
    pub(crate) fn restrictions(&self) -> String {
        let is_own_function = |name: &str| decomp::find(name).is_some_and(|op| is_function(&*op));
        let ops = self.ops.as_ref().map(|ops| list(ops.iter().filter(|name| !is_own_function(name))));
        let fields = [
            ("ops", ops),
            ("dtypes", self.dtypes.as_ref().map(|dtypes| list(dtypes.iter()))),
            ("max_rank", self.max_rank.map(|rank| rank.to_string())),
            ("static", self.is_static.then(|| true.to_string())),
            ("opset", self.opset.map(|opset| opset.to_string())),
        ];
        fields.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}\n", value?))).collect()
    }

    /// Reads what [`Self::restrictions`] gave.
    pub(crate) fn from_restrictions(text: &str) -> Result<Self> {
        read(text, None).map_err(|error| error!("its target: {}", error.cause()).help("correct or delete that block"))
    }
}

fn list(names: impl Iterator<Item = impl std::fmt::Display>) -> String {
    format!("[{}]", names.map(|name| format!("\"{name}\"")).join(", "))
}

/// Without a folder, it may name no file.
fn read(text: &str, folder: Option<&Path>) -> Result<Target> {
    let table: Table = toml::from_str(text).map_err(|cause| {
        let offset = text.floor_char_boundary(cause.span().map_or(0, |span| span.start));
        error!("{}", cause.message()).at_offset(text, offset)
    })?;
    if let Some(key) = table.keys().find(|key| !KEYS.contains(&key.as_str())) {
        return Err(error!("a target has no key {key:?}").suggest(key, KEYS));
    }
    let dtypes = field(&table, "dtypes", "a list of names, such as [\"f32\", \"bool\"]", names)?;
    let rank = |value: &Value| usize::try_from(value.as_integer()?).ok().filter(|&rank| rank > 0);
    let rules = field(&table, "rules", "the path of a .uf file", |value| value.as_str().map(PathBuf::from))?;
    ensure!(rules.is_none() || folder.is_some(), "it cannot have rules");
    let rules = folder.zip(rules).map(|(folder, rules)| folder.join(rules));
    let target = Target {
        ops: field(&table, "ops", "a list of names, such as [\"Add\", \"dot\"]", names)?.map(<_>::from_iter),
        keep: Vec::new(),
        dtypes: dtypes.map(|names| names.iter().map(|name| dtype(name)).collect()).transpose()?,
        max_rank: field(&table, "max_rank", "a number from 1 up", rank)?,
        is_static: field(&table, "static", "true or false", Value::as_bool)?.unwrap_or(false),
        opset: field(&table, "opset", "a number", Value::as_integer)?,
        functions: rules.map(|rules| read_rules(&rules)).transpose()?.unwrap_or_default(),
    };
    if let Some(opset) = target.opset {
        let newest = onnx::NEWEST_OPSET;
        ensure!(
            (OLDEST_OPSET..=newest).contains(&opset),
            "its opset is {opset}, and we write {OLDEST_OPSET} to {newest}"
        );
    }
    check_op_names(&target)?;
    Ok(target)
}

fn field<T>(table: &Table, key: &str, due: &str, read: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
    table.get(key).map(|value| read(value).ok_or_else(|| error!("{key} must be {due}"))).transpose()
}

fn names(value: &Value) -> Option<Vec<String>> {
    value.as_array()?.iter().map(|name| name.as_str().map(String::from)).collect()
}

fn dtype(name: &str) -> Result<DType> {
    let found = DType::ALL.into_iter().find(|dtype| dtype.to_string() == name);
    found.ok_or_else(|| error!("there is no dtype {name:?}").help(format!("use {}", DType::ALL.iter().join(", "))))
}

/// A misspelt name would silently leave its op out.
fn check_op_names(target: &Target) -> Result<()> {
    let all = composites();
    let own = vocabulary::own_names()
        .map(|name| -> &str { name })
        .chain(all.iter().chain(&target.functions).map(|op| op.name()));
    let known: indexmap::IndexSet<&str> = own.chain(onnx::op_types().map(|name| -> &str { name })).collect();
    match target.ops.iter().flatten().find(|name| !known.contains(name.as_str())) {
        Some(name) => Err(error!("there is no op named {name:?}").suggest(name, known)),
        None => Ok(()),
    }
}
