"""Creating and inspecting a store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from normsweep.datasets.importing.class_names import resolve_class_names
from normsweep.datasets.importing.discovery import SubjectArrays
from normsweep.datasets.importing.labels import format_label, swap_background
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.pipeline import ImportResult, ProgressCallback, run_import
from normsweep.datasets.store import Store
from normsweep.datasets.store_writer import update_catalog
from normsweep.utils.atomic_write import atomic_path
from normsweep.utils.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

Label = int | str  # a mask value, or a colour such as "#ff0000"
ClassNames = Mapping[Label, str] | Sequence[str]  # by mask value, or as "1=liver"


def import_store(
    source: str | Path | SubjectArrays,
    store: str | Path,
    *,
    masks: str | Path | None = None,
    images: str | None = None,
    subject: str | None = None,
    manifest: str | Path | None = None,
    exclude: Sequence[str] = (),
    image_key: str | None = None,
    mask_key: str | None = None,
    contour: Literal["inner", "outer"] = "inner",
    label: Sequence[Label] = (),
    ignore_label: Label | None = None,
    background: Label = 0,
    large_label: Sequence[Label] = (),
    threshold: float | None = None,
    segment: Sequence[str] = (),
    priority: Sequence[str] = (),
    empty: Literal["skip", "keep"] | None = None,
    class_name: ClassNames = (),
    trust_grid: Sequence[str] = (),
    mask_axes: Sequence[str] = (),
    channel_axis: Literal["first", "last"] | None = None,
    channels: int | None = None,
    axis: int | None = None,
    spacing: float | None = None,
    crop: int | None = None,
    size: int | None = None,
    resize: Literal["common", "each"] | None = None,
    hounsfield: bool | None = None,
    keep_names: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> ImportResult:
    """Read scans and their masks into a store.

    The keywords not listed here are the options of `normsweep import`; see docs/data.md.

    Args:
        source: A directory, file or archive, or arrays as `{"subject": (image, mask)}`. Keys such
            as `"subject/case"` give a subject several cases.
        store: The HDF5 file to write.
        progress: Called with the completed and total slice counts.

    Returns:
        The store's path and catalog, the detected layout, the notes and the skipped files.

    Raises:
        DataError: With every error in the input. No store is written.
    """
    arguments = locals()
    if not isinstance(source, str | Path | Mapping):
        raise DataError(
            'source must be a path or a mapping {"subject": (image, mask), ...}, '
            f"got {type(source).__name__}."
        )
    options = ImportOptions.from_keywords(
        **{name: arguments[name] for name in ImportOptions.model_fields}
    )
    source = Path(source) if isinstance(source, str) else source
    progress = progress or (lambda done, total: None)
    return run_import(source, Path(store), options, overwrite=overwrite, progress=progress)


def name_classes(store: str | Path, names: ClassNames) -> dict[str, str]:
    """Name the classes of an existing store. Its content hash, and so every trial, stays valid.

    Args:
        store: The store's HDF5 file. It is replaced with a copy.
        names: Such as `{1: "liver"}`. An empty name removes one; other classes keep theirs.

    Returns:
        The name of each named class, by mask value.

    Raises:
        DataError: A mask value is no foreground class, or a name is repeated or too long.
    """
    requested = ImportOptions.from_keywords(class_name=names).class_name
    with Store(store) as opened:
        catalog, background = opened.catalog, opened.catalog.background
    current = {swap_background(n, background): name for n, name in catalog.class_names.items()}
    resolved = resolve_class_names(catalog.labels, background, current, requested)
    by_value = {format_label(swap_background(n, background)): resolved[n] for n in resolved}
    if resolved != catalog.class_names:
        fields: dict[str, object] = {"class_names": resolved}
        if provenance := catalog.provenance:  # the report prints the import command
            options = {
                **provenance.options,
                "class_name": [f"{n}={s}" for n, s in by_value.items()],
            }
            fields["provenance"] = provenance.model_dump() | {"options": options}
        update_catalog(Path(store), **fields)
    return by_value


def inspect(store: str | Path, *, sheet: str | Path | None = None) -> "pd.DataFrame":
    """Check a store against its hash, and count its cases, slices and foreground by subject.

    Args:
        store: The store's HDF5 file.
        sheet: A PNG file for a contact sheet. Further pages go to numbered files beside it.

    Returns:
        One row per subject. `attrs` holds the totals and the import settings.

    Raises:
        DataError: If the store is invalid or corrupt, or `sheet` cannot be written.
    """
    import pandas as pd

    with Store(store) as opened:
        opened.verify()
        sheets = _write_contact_sheets(opened, Path(sheet)) if sheet else []
    catalog = opened.catalog
    cases = pd.DataFrame([dict(case) for case in catalog.cases]).astype({"fold": "Int64"})
    table = cases.groupby("subject", as_index=False).agg(
        cases=("id", "size"),
        slices=("slices", "sum"),
        foreground_pixels=("foreground_pixels", "sum"),
        cut_pixels=("cut_pixels", "sum"),
        fold=("fold", "first"),
        stratum=("stratum", "first"),
        holdout=("holdout", "first"),
    )
    table.attrs = {
        "subjects": len(table),
        **{name: int(table[name].sum()) for name in ("cases", "slices", "foreground_pixels")},
        "channels": catalog.channels,
        "classes": len(catalog.labels),
        "labels": [format_label(label) for label in catalog.labels],
        "class_names": {format_label(n): name for n, name in catalog.class_names.items()},
        "ignore_label": catalog.ignore_label,
        "canvas": list(catalog.canvas_shape),
        **dict(catalog.preprocessing),
        "resize": catalog.preprocessing.resize,
        "slice_axis": catalog.slice_axis,
        "hounsfield": catalog.hounsfield,
        "synthetic": catalog.synthetic,
        "content_hash": opened.hash,
        "contact_sheets": list(map(str, sheets)),
    }
    return table


def _write_contact_sheets(store: Store, first_path: Path) -> list[Path]:
    from normsweep.datasets.contact_sheet import render_contact_sheets

    if first_path.suffix.lower() != ".png":
        raise DataError(f"--sheet must end in .png, got {first_path}.")
    paths = []
    for number, page in enumerate(render_contact_sheets(store), 1):
        path = first_path if number == 1 else first_path.with_stem(f"{first_path.stem}-{number}")
        paths.append(path)
        try:
            with atomic_path(path) as temporary_path:
                page.save(temporary_path, "PNG", compress_level=1)
        except OSError as error:
            message = f"{path} could not be written: {error.strerror}. Pass --sheet or --no-sheet."
            raise DataError(message) from error
    return paths
