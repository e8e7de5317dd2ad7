//! Dropping what no output needs: nodes, guards, and the results and operands of branches and loops.

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{Graph, If, Loop, Node, Op, Value};
use crate::shape::Symbol;

type Definitions = FxHashMap<&'static Symbol, Value>;

impl Graph {
    /// Inputs and named weights stay, and so do all results of a call that stays.
    pub(crate) fn pruned(mut self) -> Self {
        let definitions = self.definitions();
        let mut live: Vec<bool> = self.nodes.iter().map(|node| matches!(node.op, Op::Weight(_))).collect();
        self.inputs.values().chain(self.outputs.values()).for_each(|value| live[value.index()] = true);
        for value in (0..self.nodes.len() as u32).rev().map(Value) {
            let results = value.index()..value.index() + self[value].results();
            if !live[results.clone()].contains(&true) {
                continue;
            }
            match self[value].op {
                Op::If(_) | Op::Loop(_) => self.trim(value, &mut live[results.clone()]),
                Op::Call(_) => live[results.clone()].fill(true),
                _ => {}
            }
            for result in results {
                if live[result] {
                    needs(&self.nodes[result], &definitions, |needed| live[needed.index()] = true);
                }
            }
        }
        self.retain(&live);
        if !definitions.is_empty() {
            self.schedule_guards(&definitions);
        }
        self
    }

    fn retain(&mut self, live: &[bool]) {
        let mut renamed = Vec::with_capacity(live.len());
        let mut kept = 0;
        self.nodes.retain_mut(|node| {
            let stays = live[renamed.len()];
            renamed.push(Value(kept));
            kept += u32::from(stays);
            node.args.iter_mut().for_each(|arg| *arg = renamed[arg.index()]);
            stays
        });
        self.inputs.retain(|_, input| live[input.index()]);
        self.inputs.values_mut().chain(self.outputs.values_mut()).for_each(|value| *value = renamed[value.index()]);
    }

    /// Puts each guard after the last node that computes one of its symbols. It goes if one of those has gone.
    fn schedule_guards(&mut self, earlier: &Definitions) {
        let definitions = self.definitions();
        let guards = self.guards().collect_vec();
        self.guards.clear();
        self.later_guards.clear();
        self.varying.retain(|symbol| definitions.contains_key(symbol));
        for (guard, origin) in guards {
            let computed = guard.symbols().filter(|symbol| earlier.contains_key(symbol));
            let nodes: Option<Vec<_>> = computed.map(|symbol| Some(self.producer(*definitions.get(symbol)?))).collect();
            let Some(nodes) = nodes else { continue };
            match nodes.into_iter().filter(|&node| !matches!(self[node].op, Op::Input)).max() {
                Some(last) => self.later_guards.entry(last).or_default().push((guard, origin)),
                None => _ = self.guards.insert(guard, origin),
            }
        }
    }

    /// Cuts a branch or a loop down to the results that are live and those that they need, which it marks too.
    fn trim(&mut self, value: Value, live: &mut [bool]) {
        let Node { op, args, origin, .. } = &mut self.nodes[value.index()];
        let origin = *origin;
        let mut op = std::mem::replace(op, Op::Input);
        let mut args = std::mem::take(args);
        let (used, sizes) = match &mut op {
            Op::If(choice) => {
                let choice = Arc::make_mut(choice);
                (choice.trim(live, self), &mut choice.sizes)
            }
            Op::Loop(repeat) => {
                let repeat = Arc::make_mut(repeat);
                (repeat.trim(live, self), &mut repeat.sizes)
            }
            _ => unreachable!("only a branch or a loop has regions"),
        };
        let mut is_used = used.into_iter();
        args.retain(|_| is_used.next() == Some(true));
        let kept = live.iter().positions(|&is_live| is_live).map(|position| value.index() + position).collect_vec();
        let axes = || kept.iter().flat_map(|&result| self.nodes[result].ty.shape.dims());
        sizes.retain(|&symbol| axes().any(|dim| dim.symbol() == Some(symbol)));
        self.nodes[kept[0]] = Node { op, args, origin, ty: self.nodes[kept[0]].ty };
        for (position, &result) in kept.iter().enumerate().skip(1) {
            self.nodes[result].op = Op::Result(position);
            self.nodes[result].args[0] = Value(kept[0] as u32);
        }
    }

    /// Prunes a region to these of its outputs, and says which of its inputs they need.
    fn keep_outputs(&mut self, kept: &[bool], around: &Self) -> Vec<bool> {
        let mut is_kept = kept.iter();
        self.outputs.retain(|_, _| is_kept.next() == Some(&true));
        self.sources = around.sources.clone();
        self.fitted = around.fitted;
        *self = std::mem::take(self).pruned();
        let needed = self.needed(self.outputs.values().copied(), |_| None);
        self.inputs.values().map(|input| needed[input.index()]).collect()
    }

    /// Drops the other inputs of a region, which nothing reads.
    fn keep_inputs(&mut self, kept: &[bool]) {
        if kept.contains(&false) {
            let definitions = self.definitions();
            let mut live = vec![true; self.nodes.len()];
            self.inputs.values().zip(kept).for_each(|(input, &is_kept)| live[input.index()] = is_kept);
            self.retain(&live);
            self.schedule_guards(&definitions);
        }
    }

    /// For each value, whether the roots need it. `also` gives what else is needed along with a value.
    fn needed(&self, roots: impl Iterator<Item = Value>, also: impl Fn(Value) -> Option<Value>) -> Vec<bool> {
        let definitions = self.definitions();
        let mut needed = vec![false; self.nodes.len()];
        let mut pending = roots.collect_vec();
        while let Some(value) = pending.pop() {
            if !std::mem::replace(&mut needed[value.index()], true) {
                needs(&self[value], &definitions, |needed| pending.push(needed));
                pending.extend(also(value).into_iter().chain(self.results(value)));
            }
        }
        needed
    }
}

/// Calls a function with a node's operands, and with the values that give its symbols.
fn needs(node: &Node, definitions: &Definitions, mut note: impl FnMut(Value)) {
    node.args.iter().copied().for_each(&mut note);
    if !definitions.is_empty() {
        node.symbols().into_iter().filter_map(|symbol| definitions.get(symbol).copied()).for_each(note);
    }
}

impl If {
    /// Says which operands stay.
    fn trim(&mut self, live: &[bool], around: &Graph) -> Vec<bool> {
        let [first, second] = self.branches.each_mut().map(|branch| branch.keep_outputs(live, around));
        let used = first.into_iter().zip(second).map(|(a, b)| a || b).collect_vec();
        self.branches.iter_mut().for_each(|branch| branch.keep_inputs(&used));
        std::iter::once(true).chain(used).collect()
    }
}

impl Loop {
    /// Says which operands stay.
    fn trim(&mut self, live: &mut [bool], around: &Graph) -> Vec<bool> {
        let Self { body, carried, .. } = self;
        // A carried value is needed as an input if and only if it is needed as an output.
        let next_of: FxHashMap<Value, Value> = (0..*carried).map(|i| (body.inputs[1 + i], body.outputs[i])).collect();
        let wanted = live.iter().positions(|&is_live| is_live).chain(self.conditional.then_some(0));
        let roots = wanted.map(|i| if i < *carried { body.inputs[1 + i] } else { body.outputs[i] });
        let needed = body.needed(roots, |input| next_of.get(&input).copied());
        (0..*carried).for_each(|i| live[i] = needed[body.inputs[1 + i].index()]);

        let mut used = body.keep_outputs(live, around);
        used[0] = true;
        used[1..=*carried].copy_from_slice(&live[..*carried]);
        body.keep_inputs(&used);
        let count = |kept: &[bool]| kept.iter().filter(|&&is_kept| is_kept).count();
        self.sliced = count(&used[1 + self.carried..][..self.sliced]);
        self.carried = count(&live[..self.carried]);
        used.split_off(1)
    }
}
