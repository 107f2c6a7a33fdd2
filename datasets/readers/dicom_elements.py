"""Access to DICOM elements through pydicom, converting no more of them than is needed."""

import warnings
import zlib
from collections.abc import Iterable
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from normsweep.utils.errors import DataError

PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_DEFLATED_SYNTAX = "1.2.840.10008.1.2.1.99"
_MAX_INFLATED_BYTES = 2**30


def read_dataset(
    stream: BinaryIO, stop_keywords: tuple[str, ...] = (), keywords: tuple[str, ...] = ()
) -> Any:
    """The elements before any of `stop_keywords`; only those of `keywords`, if there are any."""
    import pydicom

    # Scanners often write invalid values, and pydicom would print each, including names.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.")
    _check_inflated_size(stream)
    stop_tags = get_tags(stop_keywords)
    dataset = pydicom.filereader.read_partial(
        stream,
        (lambda tag, vr, length: tag in stop_tags) if stop_tags else None,
        force=True,
        specific_tags=list(get_tags(keywords)),
    )
    if "TransferSyntaxUID" not in dataset.file_meta:  # older files have no meta header
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return dataset


def _check_inflated_size(stream: BinaryIO) -> None:
    """pydicom inflates a whole file, to up to 1,032 times its size, even to read its header."""
    from pydicom.filereader import read_dataset, read_preamble

    if stream.seek(0, 2) * 1032 > _MAX_INFLATED_BYTES:
        stream.seek(0)
        read_preamble(stream, force=True)
        meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while meta.get("TransferSyntaxUID") == _DEFLATED_SYNTAX and (data := stream.read(2**14)):
            if (size := size + len(inflater.decompress(data))) > _MAX_INFLATED_BYTES:
                raise DataError(
                    f"{stream.name} inflates to over {_MAX_INFLATED_BYTES:,} bytes. Export it "
                    "uncompressed."
                )
    stream.seek(0)


@cache
def get_tags(keywords: tuple[str, ...]) -> frozenset[int]:
    from pydicom.tag import Tag

    return frozenset(int(Tag(keyword)) for keyword in keywords)


def get_frame_items(dataset: Any, index: int, sequence: str) -> list[Any]:
    """Where a frame's attributes are: in its own functional group, the shared one, or the top."""
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    own = [per_frame[index]] if index < len(per_frame) else []
    groups = [*own, *(dataset.get("SharedFunctionalGroupsSequence") or ())]
    return [*(item for group in groups for item in group.get(sequence) or ()), dataset]


def get_numbers(datasets: Iterable[Any], keyword: str) -> tuple[float, ...] | None:
    """The first value of a decimal string (DS) or integer string (IS) in `datasets`."""
    (tag,) = get_tags((keyword,))
    for dataset in datasets:
        value: Any = element.value if (element := dataset.get_item(tag)) is not None else None
        if isinstance(value, bytes):  # pydicom would build an object for each number
            if text := value.strip(b" \0"):
                return tuple(map(float, text.split(b"\\")))
        elif value not in (None, ""):
            return tuple(np.asarray(value, float).ravel().tolist())
    return None
