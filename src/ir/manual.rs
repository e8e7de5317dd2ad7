//! The primitives in words: what the author of a back end implements. `eval` says the same in code.

/// One primitive of the operator reference.
pub struct Entry {
    pub name: &'static str,
    /// Its operands, then its attributes.
    pub signature: &'static str,
    pub meaning: &'static str,
}

macro_rules! entries {
    ($($name:literal $signature:literal: $meaning:literal,)*) => {
        [$(Entry { name: $name, signature: $signature, meaning: $meaning }),*]
    };
}

#[rustfmt::skip]
pub const PRIMITIVES: [Entry; 50] = entries! {
    "const" "values": "A tensor that is given.",
    "iota" "len": "`0, 1, .., len - 1`.",
    "dim" "values, shape?":
        "Sizes as a tensor, to compute with: a vector, unless `shape` says otherwise. The text writes a 0-D one as \
         `dim(value=n)`. Only a dynamic graph has it.",
    "random" "dtype, shape, stream, seed=none":
        "Uniform in `[0, 1)`. With SplitMix64's `mix` and `G`, and `key = mix(mix(seed) + (stream + 1) G)`, element `i` is \
         the top 24 (f32) or 53 (f64) bits of `mix(key + (i + 1) G)`, as a fraction. The seed is the run's unless it is given.",
    "neg" "x": "`-x`.",
    "abs" "x": "The magnitude. The lowest signed integer stays as it is.",
    "sign" "x": "-1 or 1; zeros and NaN stay.",
    "floor" "x": "Rounds down.",
    "round" "x": "Rounds to the nearest integer, and halves to the even one.",
    "exp" "x": "`e^x`.",
    "expm1" "x": "`e^x - 1`, accurate near 0.",
    "log" "x": "The natural logarithm: -inf at 0, and NaN below.",
    "log1p" "x": "`log(1 + x)`, accurate near 0.",
    "sqrt" "x": "The square root: NaN below 0.",
    "rsqrt" "x": "`1 / sqrt(x)`.",
    "sin" "x": "The sine.",
    "cos" "x": "The cosine.",
    "tanh" "x": "The hyperbolic tangent.",
    "erf" "x": "The error function.",
    "not" "x": "Logical on bool, and bitwise on integers.",
    "cast" "x; to":
        "Converts. Integers wrap. Floats round to nearest, reaching f16 and bf16 through f32. To an integer, a float \
         truncates and saturates, with NaN as 0. Anything but 0 is true.",
    "bitcast" "x; to": "The same bits as another dtype of the same width.",
    "add" "a, b": "`a + b`.",
    "sub" "a, b": "`a - b`.",
    "mul" "a, b": "`a * b`.",
    "div" "a, b": "`a / b`. Integers round toward zero, and give 0 where b is 0.",
    "rem" "a, b": "The remainder with a's sign, as C's `fmod`. Integers give a where b is 0.",
    "pow" "a, b": "`a^b`, as C's `pow`. An integer to a negative power is `1 / a^-b` as `div` rounds it.",
    "max" "a, b": "The larger; NaN if either is.",
    "min" "a, b": "The smaller; NaN if either is.",
    "atan2" "a, b": "The angle of the point `(b, a)`, as C's `atan2`.",
    "compare" "a, b; op": "`eq`, `ne`, `lt` or `le`, as bool. With a NaN, only `ne` holds.",
    "bitwise" "a, b; op":
        "`and`, `or` or `xor`; or on integers `shl` or `shr`, which keeps a sign. A shift by a negative amount, or by the \
         width or more, moves every bit out.",
    "select" "condition, a, b": "a where the bool condition holds, else b.",
    "reshape" "x; shape": "The same elements, in row-major order.",
    "transpose" "x; axes": "Axis `i` of the result is axis `axes[i]` of x.",
    "broadcast" "x; shape, axes=[]":
        "Axis `i` of x becomes axis `axes[i]` of the result, and `axes` rises. New axes, and those of size 1, repeat. A \
         dynamic size may be 1 in one run and not in another.",
    "slice" "x; starts, shape, steps=1": "`result[i] = x[starts + i * steps]` on every axis, all within x. Steps are 1 or more.",
    "pad" "x, value; low, high": "Puts a 0-D value before and after each axis. No amount is negative.",
    "concat" "x, ..; axis": "Joins its operands along the axis.",
    "reverse" "x; axes": "Reverses these axes.",
    "gather" "x, indices; axis, batch=0":
        "`result[b, a, i, r] = x[b, a, indices[b, i], r]`. Each letter is a run of axes: `b` the first `batch`, and `a` the \
         rest before `axis`. Indices are i64, from 0 to below the size; any other fails the run.",
    "scatter" "x, indices, updates; axis, batch=0, op=none":
        "x, with each update combined by `sum`, `prod`, `max` or `min` into the element that `gather` would read for it. \
         With no op, the last update in row-major order replaces the element.",
    "reduce" "x; op, axes":
        "The `sum`, `prod`, `max` or `min` over the axes, which are dropped. Over nothing it is 0, 1, the lowest or the \
         highest value. `max` and `min` pass NaN on, and are \"any\" and \"all\" on bool.",
    "mean" "x; axes": "The mean over the axes, which are dropped. Over nothing it is NaN.",
    "argmax" "x; axis": "The i64 position of the first largest element, with NaN largest. The axis is dropped, and is not empty.",
    "scan" "x; op, axis":
        "The running `sum`, `prod`, `max` or `logsumexp`, each element included. `linear` takes a and b: `y[0] = b[0]`, \
         `y[i] = a[i] y[i - 1] + b[i]`. It is the gradient of the last three.",
    "argsort" "x; axis": "The i64 positions of a stable upward sort, with NaN last.",
    "dot" "a, b; batch=[[], []], contract, wide=false":
        "Sums products over the `contract` axes. Both attributes list a's axes, then b's. The result has the `batch` axes as \
         listed, then a's other axes, then b's. With `wide`, each operand is i8 or u8 and the result is i32.",
    "conv" "a, b; role=output, size, strides=1, dilations=1, pads=0, groups=1":
        "Relates `x[N, C, i]`, `w[M, C / groups, k]` and `y[N, M, o]` at `i = o * strides + k * dilations - pads`, and sums \
         the products of two of them into the third, whose spatial sizes are `size`. `pads` is the padding before each \
         axis, and may be negative; that after it follows from the sizes. Positions outside a tensor add nothing, even beside \
         an infinity. Role `output` makes y from x and w, `input` x from y and w, and `filter` w from x and y. In the \
         role `output`, operands that are each i8 or u8 give i32.",
};
