from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias, final

from numpy.typing import ArrayLike, NDArray

__all__ = [
    "VERSION",
    "Error",
    "Node",
    "Program",
    "Region",
    "Size",
    "Target",
    "TorchCall",
    "from_aten",
    "load",
    "load_tensors",
    "main",
    "parse",
    "reads_aten_op",
    "save_tensors",
    "share_threads_with",
    "unpickle",
]

_Signature: TypeAlias = dict[str, tuple[str, tuple[int | str, ...]]]

VERSION: str

class Error(Exception):
    """A bad model, bad data or a failed check. It names the file, the node, the cause and a fix."""

@final
class Size:
    """A size that is known only when the program runs. `str` gives its formula."""

    @property
    def terms(self) -> tuple[tuple[int, tuple[tuple[Any, ...], ...]], ...]:
        """It is the sum of these terms, each a coefficient times some factors.

        A factor is `("size", name)`; `("signed", name)`, which a node computes and may be negative;
        `("element", input, index)`; or `"div"`, `"mod"`, `"min"`, `"max"` or `"broadcast"` followed by its operands,
        which are sizes or integers. Division rounds down.
        """

    def evaluate(self, sizes: dict[str, int]) -> int:
        """Its value for these named sizes. An element of an input has a name such as `shape[0]`."""

    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Node:
    """One step of a program, and the value that it defines."""

    @property
    def index(self) -> int | None:
        """Its position among the nodes of its program or its region.

        In `interpret`, what runs inside a branch or a loop has no index, name or operand nodes.
        """

    @property
    def name(self) -> str | None:
        """Its name in the text form. A number that appears only as an operand has none."""

    @property
    def op(self) -> str:
        """A primitive or a composite; `input`, `weight`, `if`, `loop` or `size`; or its operand's further `result`."""

    @property
    def is_composite(self) -> bool: ...
    @property
    def operands(self) -> tuple[Node | None, ...]:
        """`None` stands for an optional operand of a composite that is left out."""

    @property
    def regions(self) -> tuple[Region, ...]:
        """The branches of an `if`, for true and for false, or the body of a `loop`."""

    @property
    def sizes(self) -> tuple[Size, ...]:
        """The sizes that have no value until it has run."""

    @property
    def attributes(self) -> dict[str, Any]:
        """Every attribute, with the defaults filled in. A list is a tuple, and a dtype is NumPy's name of it."""

    @property
    def dtype(self) -> str:
        """NumPy's name of its dtype."""

    @property
    def shape(self) -> tuple[int | Size, ...]: ...
    @property
    def source(self) -> tuple[str, str] | None:
        """The name and the op of the model's node that it came from."""

    @property
    def backward(self) -> bool:
        """Whether it belongs to the gradient of that node."""

    @property
    def data(self) -> NDArray[Any] | None:
        """The elements of a constant or a weight, read-only."""

    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Region:
    """A branch of an `if`, or the body of a `loop`. It reads no value but its inputs."""

    @property
    def nodes(self) -> list[Node]:
        """Its nodes, each after its operands."""

    @property
    def inputs(self) -> list[Node]:
        """For a branch, the operands after the condition. For a body, the step's index and then the loop's operands."""

    @property
    def outputs(self) -> list[Node]:
        """For a branch, the results. For a body, the next carried values and then those to stack."""

    @property
    def guards(self) -> list[str]:
        """What must hold between sizes each time that it runs."""

    @property
    def varying(self) -> tuple[Size, ...]:
        """The sizes of carried values that may change from step to step."""

@final
class Target:
    """What a back end has: its ops, dtypes and ranks."""

    @staticmethod
    def load(path: str | PathLike[str]) -> Target:
        """Read a `.toml` file."""

    @staticmethod
    def parse(text: str) -> Target:
        """Read the text of such a file."""

    def keeping(self, composites: Sequence[str]) -> Target:
        """The same target, which also has these composites."""

@final
class Program:
    """A tensor program. It never changes: each pass returns a new one. `str` gives its text form."""

    @property
    def inputs(self) -> _Signature:
        """NumPy's name of the dtype, and the shape, of each input in order. A dynamic size is a string."""

    @property
    def outputs(self) -> _Signature:
        """The same for each output."""

    @property
    def nodes(self) -> list[Node]:
        """Its nodes, each after its operands."""

    @property
    def output_nodes(self) -> dict[str, Node]:
        """The node of each output."""

    @property
    def guards(self) -> list[str]:
        """What must hold between the sizes of a run, such as `2 <= n`."""

    def interpret(
        self,
        inputs: Mapping[str, ArrayLike],
        kernels: Mapping[str, Callable[..., Any]] | Callable[..., Any],
        *,
        seed: int | None = None,
        fallback: bool = False,
    ) -> dict[str, Any]:
        """Run it as it is on your own kernels, with every size a number, and return the outputs by name.

        Each node calls `kernels[op](*operands, **attributes)`, or `kernels(node, *operands)` if that is one function.
        Values may be of any type; a NumPy array must have the node's dtype and shape. Inputs, weights and constants
        come as `const`, whose kernel gets a read-only array and may be left out. With `fallback`, any other op may too.
        Branches and loops need no kernel, but `numpy.asarray` must take a value that is a condition or a size.
        """

    def with_all_values(self) -> Program:
        """The same program, which also returns every value by its name in the text form."""

    def check_against(
        self,
        inputs: Mapping[str, ArrayLike],
        values: Mapping[str, ArrayLike],
        *,
        seed: int | None = None,
        case: str | PathLike[str] | None = None,
    ) -> int:
        """Check values that a back end computed, named as in `with_all_values`, and say how many were compared.

        `Error` names the first node that is wrong for the operands that it had, which is written to the folder `case`.
        """

    def grad(self, wrt: Sequence[str] = ..., of: Sequence[str] = ...) -> Program:
        """Add the gradients of the outputs `of` for the inputs and weights `wrt`; by default, all floats.

        The result also takes `grad_<output>` for each output in `of`, and also returns `grad_<name>` for each name.
        """

    def specialize(
        self,
        dims: dict[str, int] | None = None,
        shapes: dict[str, Sequence[int]] | None = None,
        values: Mapping[str, ArrayLike] | None = None,
    ) -> Program:
        """Fix dynamic sizes by their names, or the shapes of inputs. An input in `values` becomes a constant."""

    def lower(
        self,
        keep: Sequence[str] = ...,
        dims: dict[str, int] | None = None,
        shapes: dict[str, Sequence[int]] | None = None,
        *,
        values: Mapping[str, ArrayLike] | None = None,
        simplify: bool = True,
    ) -> Program:
        """Fix what `specialize` does, turn all composites but `keep` into primitives, and simplify."""

    def lower_to(self, target: Target, *, simplify: bool = True) -> Program:
        """Lower it to what a target has. Its exports then hold nothing else."""

    def freeze(self) -> Program:
        """Make its weights constants, and fold what depends on them alone, now and when it is lowered."""

    def split_weights(self) -> tuple[Program, dict[str, NDArray[Any]]]:
        """The program with its weights as further inputs, and their values."""

    def run(
        self, inputs: Mapping[str, ArrayLike], *, seed: int | None = None, threads: int | None = None
    ) -> dict[str, NDArray[Any]]:
        """Run it without the GIL. Contiguous inputs are not copied, and the plan for each set of sizes is kept.

        Signal handlers run meanwhile, and an exception of theirs, such as `KeyboardInterrupt`, stops the run.
        """

    def check(self, inputs: Mapping[str, ArrayLike] | None = None, *, grad: bool = False, seed: int = 0) -> str:
        """Compare its lowering with the fused kernels, on these or on random inputs, and return a report.

        With `grad`, also compare gradients with finite differences. A difference raises `Error`.
        """

    def save(self, path: str | PathLike[str]) -> None:
        """Write it as it is to `.uf`, `.onnx`, `.mlir`, `.json`, `.dot`, `.svg` or `.html`, whole or not at all."""

    def to_stablehlo(self) -> str:
        """Its StableHLO module. All sizes must be fixed."""

    def op_counts(self) -> dict[str, int]:
        """How many operations of each kind it has, most first."""

    def __reduce__(self) -> tuple[Callable[[bytes], Program], tuple[bytes]]: ...
    def __copy__(self) -> Program: ...
    def __deepcopy__(self, memo: object, /) -> Program: ...
    def _repr_svg_(self) -> str | None: ...

def load(
    source: str | PathLike[str] | bytes,
    keep: Sequence[str],
    dims: dict[str, int] | None,
    shapes: dict[str, Sequence[int]] | None,
    values: Mapping[str, ArrayLike] | None,
) -> Program: ...
def parse(text: str) -> Program:
    """Read the text form."""

def load_tensors(path: str | PathLike[str]) -> dict[str, NDArray[Any]]:
    """Read a `.safetensors` file."""

def save_tensors(arrays: Mapping[str, ArrayLike], path: str | PathLike[str]) -> None:
    """Write a `.safetensors` file, whole or not at all."""

@final
class TorchCall:
    """A program as a function of torch tensors. An order lists a tensor's axes from the outermost in memory."""

    def __new__(
        cls, program: Program, input_orders: Sequence[Sequence[int]], output_orders: Sequence[Sequence[int]]
    ) -> TorchCall: ...
    def run(self, inputs: Sequence[Any], seed: int, threads: int) -> list[Any]: ...

def from_aten(json: str, tensors: Mapping[str, ArrayLike]) -> Program: ...
def reads_aten_op(target: str) -> bool: ...
def share_threads_with(library: str | PathLike[str]) -> bool: ...
def unpickle(state: bytes) -> Program: ...
def main(args: Sequence[str]) -> int: ...
