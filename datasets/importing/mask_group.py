"""Several mask files of one image."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from normsweep.datasets.importing.alignment import find_alignment
from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.orientation import AxisMap
from normsweep.datasets.readers.scan import Scan, ScanHeader


class MaskMember(NamedTuple):
    scan: Scan
    label: str | None  # the class of its foreground; None if the file's own values are the classes


@dataclass(eq=False)
class MaskGroup(Scan):
    """Its path, name and grid are those of the first member."""

    members: tuple[MaskMember, ...]
    is_trusted: bool = False  # --trust-grid applies between the members too

    @property
    def format_name(self) -> str:
        return self.members[0].scan.format_name

    @property
    def source_names(self) -> tuple[str, ...]:
        return tuple(name for member in self.members for name in member.scan.source_names)

    def _read_header(self) -> ScanHeader:
        return self.members[0].scan.header

    def _read_pixels(self) -> NDArray[Any]:
        raise NotImplementedError("Each member is decoded separately.")


def list_members(mask: Scan) -> tuple[MaskMember, ...]:
    return mask.members if isinstance(mask, MaskGroup) else (MaskMember(mask, None),)


def align_member(group: MaskGroup, member: Scan) -> AxisMap:
    """From the member's axes to the group's. Raises InputError."""
    first = group.members[0].scan
    if member.header is first.header:
        return AxisMap()
    try:
        return find_alignment(first, member, trusted=group.is_trusted)
    except InputError as error:
        message = "The mask files of these images differ in grid. Export all on their image's grid."
        raise InputError(message, error.instance) from None
