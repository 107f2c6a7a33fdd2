"""The options that select and read scans, for both `import` and `predict`."""

from typing import Annotated, Any

from typer import Option


def create_option(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, show_default=False)


SubjectOption = Annotated[
    str | None, create_option("REGEX", "Searched in a file's path; its first group is the subject.")
]
ImagesOption = Annotated[
    str | None,
    create_option("PATTERN", "A path pattern, as in {subject}/{channel}.nii, or a regex."),
]
ImageKeyOption = Annotated[str | None, create_option("KEY", "The image in HDF5 and NPZ files.")]
AxisOption = Annotated[int | None, create_option("0|1|2", "The axis to slice volumes along.")]
