"""A Triton kernel bound to its arguments, and compiling many of them at once."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class KernelLaunch:
    """The first axis of every tensor is the slot. `grid` is that of one member."""

    def __init__(
        self, label: str, kernel: Any, grid: tuple[int, int], *arguments: Any, **constants: Any
    ) -> None:
        self.label, self.kernel, self.grid, self.arguments = label, kernel, grid, arguments
        self.constants = constants | {"enable_fp_fusion": True}  # its default varies by release

    def run(self, member_count: int) -> None:
        """For the members in the first slots."""
        self.kernel[self.grid[0], self.grid[1] * member_count](*self.arguments, **self.constants)

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.constants)

    @property
    def variant_key(self) -> str:
        """Launches with equal variants share a binary, unless Triton specializes them further."""
        absent = [value is None for value in self.arguments]
        return f"{self.kernel.__name__}{absent}{self.constants}"


def compile_launches(launches: Iterable[KernelLaunch]) -> list[Any]:
    """Fill Triton's cache in threads: its compiler releases the GIL."""
    with ThreadPoolExecutor() as executor:
        variants = {launch.variant_key: launch for launch in launches}
        return list(executor.map(KernelLaunch.compile, variants.values()))
