//! Runs a loop.
//!
//! A straight body whose sizes never change is planned once, and runs in two frames by turns, each reading what the other
//! carried: a step then allocates and looks up nothing. Any other body runs as a sequence at each step.

use std::sync::Arc;

use super::context::Settings;
use super::pool::Pool;
use super::row::Kernels;
use super::segment::Segment;
use super::sequence::Sequence;
use super::stacks::Stacks;
use super::translate::Situation;
use crate::error::{Result, ensure};
use crate::ir::{Graph, Loop, Symbols, Value};
use crate::shape::Bindings;
use crate::tensor::Tensor;

pub struct Repeater {
    repeat: Arc<Loop>,
    body: Body,
}

enum Body {
    /// With the symbols that it holds.
    Steady(Box<Segment>, Symbols),
    General(Sequence),
}

/// One run of a loop that takes at least one step.
struct Steps<'a> {
    repeat: &'a Loop,
    operands: Vec<Tensor>,
    /// How many it takes, unless it has a condition.
    count: Option<usize>,
    bindings: &'a Bindings,
    settings: Settings<'a>,
    pool: &'a Arc<Pool>,
}

impl Repeater {
    pub fn new(repeat: Arc<Loop>, body: Arc<Graph>, kernels: &Kernels) -> Result<Self> {
        let body = if body.has_flow() || !body.varying().is_empty() {
            Body::General(Sequence::new(body, kernels)?)
        } else {
            let symbols = body.symbols();
            Body::Steady(Box::new(Segment::new(body, Some(1 + repeat.carried + repeat.sliced), kernels)), symbols)
        };
        Ok(Self { repeat, body })
    }

    /// Runs the loop that is this node of that graph.
    pub fn run(
        &self,
        graph: &Graph,
        node: Value,
        operands: Vec<Tensor>,
        bindings: &Bindings,
        settings: Settings,
        pool: &Arc<Pool>,
    ) -> Result<Vec<Tensor>> {
        let repeat = &*self.repeat;
        let limit = repeat.steps.map(|steps| bindings.value(steps)).transpose()?;
        if limit.is_some_and(|limit| limit <= 0) || repeat.conditional && operands[0].bytes()[0] == 0 {
            let firsts = operands[..repeat.carried].iter().map(|first| Ok(first.to_owned_memory()));
            let empty =
                |stack: Value| Tensor::from_bytes(graph[stack].ty.dtype, &graph.empty_stack(stack, bindings)?, &[][..]);
            return firsts.chain(graph.results(node).skip(repeat.carried).map(empty)).collect();
        }
        let count = limit.filter(|_| !repeat.conditional).map(|limit| limit as usize);
        let steps = Steps { repeat, operands, count, bindings, settings, pool };
        match &self.body {
            Body::Steady(segment, symbols) => steps.in_frames(segment, symbols),
            Body::General(sequence) => steps.in_sequence(sequence),
        }
    }
}

impl<'a> Steps<'a> {
    /// The settings of one step, unless the run should stop.
    #[inline]
    fn begin(&self, index: i64) -> Result<Settings<'a>> {
        ensure!(!(self.settings.should_stop)(), "the run was interrupted");
        Ok(Settings { salt: Loop::salt(self.settings.salt, index as u64), ..self.settings })
    }

    fn in_frames(self, body: &Segment, symbols: &Symbols) -> Result<Vec<Tensor>> {
        let Self { repeat, ref operands, pool, .. } = self;
        let Loop { carried, sliced, .. } = *repeat;
        let bindings = self.bindings.restricted(symbols.iter().copied());
        body.graph.check_guards(body.graph.entry_guards(), &bindings)?;
        // A step cannot be run again, as a whole graph is when its padding has met a number that is not finite.
        let plan = body.plan(&Situation { bindings, masks_padding: true }, self.settings.threads)?;

        let mut once = plan.prelude.as_ref().map(|prelude| prelude.frame(pool)).transpose()?;
        if let Some(once) = &mut once {
            once.run(&body.graph, |position| operands[position - 1].bytes(), self.settings)?;
        }
        let computed = plan.prelude.iter().flat_map(|prelude| 0..prelude.outputs().len());
        let computed = computed.filter_map(|position| Some(once.as_ref()?.output(position)));
        let given: Vec<&[u8]> = operands.iter().map(|operand| &operand.bytes()[..]).chain(computed).collect();
        let row_bytes: Vec<usize> = operands[carried..][..sliced].iter().map(row_bytes).collect();

        let rows = plan.outputs()[carried..].iter().map(|output| (output.dtype, output.shape.clone())).collect();
        let mut stacks = Stacks::new(rows, self.count, pool)?;
        let mut frames = [plan.frame(pool)?, plan.frame(pool)?];
        let mut taken = 0;
        for index in repeat.indices(self.bindings)? {
            let [even, odd] = &mut frames;
            let (frame, last) = if taken % 2 == 0 { (even, &*odd) } else { (odd, &*even) };
            let index_bytes = index.to_le_bytes();
            let input = |position: usize| match position.checked_sub(1) {
                None => &index_bytes[..],
                Some(operand) if operand < carried && taken > 0 => last.output(operand),
                Some(operand) => match operand.checked_sub(carried).and_then(|slice| row_bytes.get(slice)) {
                    Some(&len) => &given[operand][index as usize * len..][..len],
                    None => given[operand],
                },
            };
            frame.run(&body.graph, input, self.begin(index)?)?;
            stacks.put(index as usize, |stack| frame.output(carried + stack), pool)?;
            taken += 1;
            if repeat.conditional && frame.output(0)[0] == 0 {
                break;
            }
        }
        let [even, odd] = frames;
        let mut results = if taken % 2 == 1 { even } else { odd }.into_outputs()?;
        results.truncate(carried);
        results.extend(stacks.into_tensors(taken)?);
        Ok(results)
    }

    fn in_sequence(mut self, body: &Sequence) -> Result<Vec<Tensor>> {
        let Self { repeat, pool, .. } = self;
        let mut carried: Vec<Tensor> = self.operands.drain(..repeat.carried).collect();
        let (sliced, captured) = self.operands.split_at(repeat.sliced);
        let mut stacks = None;
        let mut taken = 0;
        for index in repeat.indices(self.bindings)? {
            let mut inputs = vec![Tensor::scalar(index)];
            inputs.append(&mut carried);
            for whole in sliced {
                let len = row_bytes(whole);
                let start = index as usize * len;
                inputs.push(Tensor::from_bytes(
                    whole.dtype(),
                    &whole.shape()[1..],
                    whole.bytes().slice(start..start + len),
                )?);
            }
            inputs.extend_from_slice(captured);
            carried = body.enter(inputs, self.bindings, self.begin(index)?, pool)?;

            let rows = carried.split_off(repeat.carried);
            let stacks = match &mut stacks {
                Some(stacks) => stacks,
                None => stacks.insert(Stacks::new(
                    rows.iter().map(|row| (row.dtype(), row.shape().into())).collect(),
                    self.count,
                    pool,
                )?),
            };
            rows.iter()
                .enumerate()
                .try_for_each(|(stack, row)| Loop::check_row(stacks.row_shape(stack), row.shape()))?;
            stacks.put(index as usize, |stack| rows[stack].bytes(), pool)?;
            taken += 1;
            if repeat.conditional && carried[0].bytes()[0] == 0 {
                break;
            }
        }
        carried.extend(stacks.expect("it takes a step").into_tensors(taken)?);
        Ok(carried)
    }
}

fn row_bytes(whole: &Tensor) -> usize {
    whole.shape()[1..].iter().product::<usize>() * whole.dtype().size()
}
