//! Lowering to a target: decompose, simplify, fit.

use std::sync::Arc;

use super::Program;
use crate::decomp;
use crate::error::Result;
use crate::format::onnx::KeptBy;
use crate::target::Target;

impl Program {
    /// Lowers it to what a target has. Its exports then hold nothing else.
    pub fn lower_to(&self, target: &Target) -> Result<Self> {
        self.lower_with(target, true)
    }

    /// As [`Self::lower_to`], with a choice of whether to simplify.
    pub fn lower_with(&self, target: &Target, simplify: bool) -> Result<Self> {
        let unfitted = Self { target: Arc::default(), ..self.clone() };
        let kept = KeptBy::new(target);
        let mut program =
            unfitted.pass("decompose", |graph| decomp::decompose_for(graph, &target.keep, Some(&kept)))?;
        if simplify {
            program = program.simplify()?;
        }
        Ok(Self { target: Arc::new(target.clone()), ..program })
    }
}
