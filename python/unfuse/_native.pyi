from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias, final

from numpy.typing import ArrayLike, NDArray

__all__ = ["VERSION", "Error", "Program", "load", "main", "parse", "unpickle"]

_Signature: TypeAlias = dict[str, tuple[str, tuple[int | str, ...]]]

VERSION: str

class Error(Exception):
    """A bad model, bad data or a failed check. Its text is what the `lower` command would print."""

@final
class Program:
    """A tensor program. It never changes: each pass returns a new one. `str` gives its text form."""

    @property
    def inputs(self) -> _Signature:
        """NumPy's name of the dtype, and the shape, of each input in order. A dynamic size is a string."""

    @property
    def outputs(self) -> _Signature:
        """The same for each output."""

    def grad(self, wrt: Sequence[str] = ..., of: Sequence[str] = ...) -> Program:
        """Add the gradients of the outputs `of` for the inputs and weights `wrt`; by default, all floats.

        The result also takes `grad_<output>` for each output in `of`, and also returns `grad_<name>` for each name.
        """

    def specialize(self, dims: dict[str, int] | None = None, shapes: dict[str, Sequence[int]] | None = None) -> Program:
        """Fix dynamic sizes by their names, or the shapes of inputs."""

    def lower(
        self,
        keep: Sequence[str] = ...,
        dims: dict[str, int] | None = None,
        shapes: dict[str, Sequence[int]] | None = None,
        *,
        simplify: bool = True,
    ) -> Program:
        """Fix the sizes in `dims` and the inputs' `shapes`, turn all composites but `keep` into primitives, simplify."""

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
        """Write it as it is to `.uf`, `.onnx`, `.mlir`, `.dot`, `.svg` or `.html`, whole or not at all."""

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
) -> Program: ...
def parse(text: str) -> Program:
    """Read the text form."""

def unpickle(state: bytes) -> Program: ...
def main(args: Sequence[str]) -> int: ...
