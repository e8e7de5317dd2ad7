//! Loading and saving a program, in the format that a file's suffix names.

use std::path::Path;
use std::time::Instant;

use bytes::Bytes;

use super::Program;
use super::lower::refitted;
use crate::error::{Result, error};
use crate::format::text::Parsed;
use crate::format::{self, Imported, ReadOptions, file, mistaken, picture, text};
use crate::process::StandardFloatMode;
use crate::target::Target;
use crate::tensor::Tensors;

impl Program {
    /// Reads a `.onnx` file, PyTorch's `.pt2`, Paddle's `.json` with its `.pdiparams`, or a `.uf` file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path, &ReadOptions::default())
    }

    /// Reads a file with some sizes fixed from the start, or with ops to keep that unfuse does not know.
    pub fn load_with(path: impl AsRef<Path>, options: &ReadOptions) -> Result<Self> {
        let _mode = StandardFloatMode::enter();
        let path = path.as_ref();
        let bytes = file::read(path)?;
        let start = Instant::now();
        let read = || -> Result<Self> {
            mistaken::refuse(path, &bytes)?;
            let imported = match file::suffix(path).as_str() {
                "onnx" => format::onnx::read(bytes, Some(path), options),
                "json" => format::paddle::read(&bytes, path, options),
                "pt2" => format::aten::read(bytes, options),
                "uf" => {
                    let Parsed { graph, target } = text::read(&bytes, path)?;
                    let graph = if options.sizes.is_empty() { graph } else { graph.fixed(&options.sizes)? };
                    return Self::parsed(Parsed { graph, target }, Some(path), start);
                }
                _ => Err(error!("its suffix names no format")
                    .help("a model is .onnx, PyTorch's .pt2, Paddle's .json, or .uf")),
            };
            Self::imported(imported, Some(path), start)
        };
        read().map_err(|error| error.in_file(path))
    }

    /// Reads an ONNX model that holds all of its weights.
    pub fn from_onnx(bytes: impl Into<Bytes>, options: &ReadOptions) -> Result<Self> {
        let _mode = StandardFloatMode::enter();
        let start = Instant::now();
        Self::imported(format::onnx::read(bytes.into(), None, options), None, start)
    }

    /// Reads a graph of PyTorch's, given as the JSON that a `.pt2` file holds, with its weights, buffers and constants by name.
    pub fn from_aten(json: &[u8], tensors: &Tensors, options: &ReadOptions) -> Result<Self> {
        let _mode = StandardFloatMode::enter();
        let start = Instant::now();
        Self::imported(format::aten::read_json(json, tensors, options), None, start)
    }

    /// Reads the text form.
    ///
    /// ```
    /// let program = unfuse::Program::parse("fn main(x: f32[n]) { y = celu(x, alpha=2) return y }")?;
    /// assert!(program.lower()?.to_string().contains("expm1"));
    /// # Ok::<(), unfuse::Error>(())
    /// ```
    pub fn parse(text: &str) -> Result<Self> {
        let _mode = StandardFloatMode::enter();
        let start = Instant::now();
        Self::parsed(text::parse_alone(text)?, None, start)
    }

    /// The program with its weights and its target, for [`from_bytes`](Self::from_bytes) to read in another process.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let _mode = StandardFloatMode::enter();
        text::to_bytes(&self.graph, &self.target.restrictions()).map_err(|error| self.blame(error))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        let _mode = StandardFloatMode::enter();
        let start = Instant::now();
        Self::parsed(text::from_bytes(&bytes.into())?, None, start)
    }

    /// A text may have been edited since it was lowered, so it is fitted to its target again.
    fn parsed(Parsed { graph, target }: Parsed, path: Option<&Path>, start: Instant) -> Result<Self> {
        let target = Target::from_restrictions(&target)?;
        let graph = refitted(graph, &target)?;
        Ok(Self { target: target.into(), ..Self::new(graph, path.map(Path::to_owned), start.elapsed()) })
    }

    fn imported(imported: Result<Imported>, path: Option<&Path>, start: Instant) -> Result<Self> {
        let Imported { graph, decoding } = imported?;
        graph.verify_names()?;
        Ok(Self::new(graph, path.map(Path::to_owned), start.elapsed().saturating_sub(decoding)))
    }

    /// A picture of it, as an SVG element.
    pub fn to_svg(&self) -> String {
        picture::svg(&self.graph)
    }

    /// Writes `.uf`, `.onnx`, `.mlir` (StableHLO), `.json` (Paddle), `.dot`, `.svg` or `.html`, whole or not at all.
    ///
    /// The program is written as it is: [`lower`](Self::lower) it first to get primitives.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let _mode = StandardFloatMode::enter();
        let path = path.as_ref();
        let graph = &*self.graph;
        match file::suffix(path).as_str() {
            "uf" => text::write(graph, &self.target.restrictions(), path),
            "dot" => file::write(path, |out| Ok(write!(out, "{}", picture::dot(graph))?)),
            "svg" => file::write(path, |out| Ok(write!(out, "{}", self.to_svg())?)),
            "html" => {
                let title = self.file.as_deref().unwrap_or(path).file_name().unwrap_or_default().to_string_lossy();
                let page = picture::html(&title, &self.source, self.without_target().as_deref(), graph);
                file::write(path, |out| Ok(write!(out, "{page}")?))
            }
            "onnx" => format::onnx::write(graph, &self.target, path),
            "json" => format::paddle::write(graph, path),
            "mlir" => file::write(path, |out| format::stablehlo::write(graph, &self.target, out)),
            _ => Err(error!("its suffix names no format").help("use .uf, .onnx, .mlir, .json, .dot, .svg or .html")),
        }
        .map_err(|error| error.in_file(path))
    }

    /// Its StableHLO module, as [`save`](Self::save) writes it to `.mlir`.
    pub fn to_stablehlo(&self) -> Result<String> {
        let _mode = StandardFloatMode::enter();
        let mut text = Vec::new();
        format::stablehlo::write(&self.graph, &self.target, &mut text).map_err(|error| self.blame(error))?;
        Ok(String::from_utf8(text).expect("the module is ASCII"))
    }
}
