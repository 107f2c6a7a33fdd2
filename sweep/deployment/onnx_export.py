"""Converting a model to ONNX. docs/models.md describes the graph and its metadata."""

import json
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from normsweep.datasets.geometry import Shape
from normsweep.datasets.intensity import PERCENTILES, Intensity
from normsweep.datasets.orientation import get_axis_codes
from normsweep.deployment.inference import load_network
from normsweep.deployment.model_file import ExportedModel
from normsweep.models.errors import ModelError
from normsweep.models.norms import set_bn_stats
from normsweep.utils.atomic_write import write_atomically
from normsweep.utils.errors import SweepError
from normsweep.utils.extras import import_optional
from normsweep.utils.overwrite_check import check_outputs
from normsweep.utils.text import escape_text

_INPUT_NAME, _OUTPUT_NAME, _OPSET = "image", "probabilities", 18
_MAX_MEAN_ERROR = 1e-3  # of the probabilities, between ONNX Runtime and torch


class _ProbabilityNetwork(nn.Module):
    """From scaled slices to the members' mean probabilities, padding them as `Segmenter` does."""

    def __init__(self, model: ExportedModel) -> None:
        super().__init__()
        card, device = model.card, torch.device("cpu")
        self.networks = nn.ModuleList(load_network(model, m.weights, device) for m in model.members)
        self.networks.to(memory_format=torch.contiguous_format)
        set_bn_stats(self, card.inference.bn_stats)
        self.canvas = card.inference.patch_shape or card.inputs.canvas
        self.stride = 2 ** (card.architecture.model.levels - 1)
        self.intensities = [member.intensity for member in model.members]
        self.input_intensity = _merge_intensities(self.intensities)
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        rows, columns = (
            self.stride
            * torch.sym_max((length + self.stride - 1) // self.stride, side // self.stride)
            - length
            for length, side in zip((height, width), self.canvas, strict=True)
        )
        padding = [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]
        members = []
        for network, intensity in zip(self.networks, self.intensities, strict=True):
            x = image
            if intensity != self.input_intensity:
                x = _rescale_window(image, self.input_intensity, intensity)
            logits = network(functional.pad(x, padding))
            members.append(functional.pad(logits, [-count for count in padding]).softmax(1))
        return torch.stack(members).mean(0) if len(members) > 1 else members[0]


def _merge_intensities(intensities: Sequence[Intensity]) -> Intensity:
    """The members' common rule, or the window that contains each member's."""
    if isinstance(intensities[0], str):
        return intensities[0]
    return float(np.min(intensities)), float(np.max(intensities))


def _rescale_window(image: Tensor, source: Intensity, target: Intensity) -> Tensor:
    assert isinstance(source, tuple) and isinstance(target, tuple)
    span = target[1] - target[0]
    return (image * ((source[1] - source[0]) / span) + (source[0] - target[0]) / span).clamp(0, 1)


def import_onnx_runtime() -> Any:
    """Raises SweepError unless all libraries of the extra are installed."""
    names = "onnx", "onnxscript", "onnxruntime"
    return [import_optional(name, extra="onnx", feature="--onnx") for name in names][-1]


def check_onnx_output(path: Path, input_paths: Sequence[Path], overwrite: bool) -> None:
    """Fail before any training. The suffix keeps `path` distinct from a sweep's own files."""
    if path.suffix.lower() != ".onnx" or path.resolve() in [p.resolve() for p in input_paths]:
        raise SweepError(f"--onnx must end in .onnx and differ from the model file, got {path}.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise SweepError(f"--onnx {path} needs the writable directory {path.parent}. Create it.")
    check_outputs([path], list(filter(Path.is_file, input_paths)), lambda _: overwrite)
    import_onnx_runtime()


def write_onnx(model: ExportedModel, path: Path) -> list[str]:
    """Write the graph once ONNX Runtime has reproduced torch's result with it. Returns notes."""
    runtime, network = import_onnx_runtime(), _ProbabilityNetwork(model)
    (height, width), notes = network.canvas, []
    channels, generator = model.card.architecture.input_channels, torch.Generator().manual_seed(0)

    def create_input(count: int, shape: Shape) -> Tensor:
        return torch.rand(count, channels, *shape, generator=generator)

    inputs = [create_input(2, (height + 2 * network.stride + 1, width + 3 * network.stride - 1))]
    dimensions = {0: "batch", 2: "height", 3: "width"}
    if not _accepts_input(network, inputs[0]):
        inputs, dimensions = [create_input(2, network.canvas)], {0: "batch"}
        notes.append(f"The network accepts only {height}x{width} inputs, so {path} has that size.")
    inputs.append(create_input(1, network.canvas))
    try:
        with _silence_exporter(), torch.no_grad():
            program = torch.onnx.export(
                network,
                (inputs[0],),
                input_names=[_INPUT_NAME],
                output_names=[_OUTPUT_NAME],
                dynamic_shapes=(dimensions,),
                opset_version=_OPSET,
                verbose=False,
            )
            assert program is not None
            content = _serialize_graph(program.model, _build_metadata(model, network))
            session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
            for x in inputs:
                actual = session.run(None, {_INPUT_NAME: x.numpy()})[0]
                if not (error := np.abs(actual - network(x).numpy()).mean()) < _MAX_MEAN_ERROR:
                    raise ValueError(f"probabilities differ by {error:.2g} at {tuple(x.shape)}")
    except Exception as error:  # custom code and the exporter can raise any type
        cause = error.__cause__ or error
        detail = escape_text(" ".join(f"{type(cause).__name__}: {cause}".split())[:300])
        raise ModelError(
            f"The network in {model.path} cannot be converted to ONNX. {detail}"
        ) from error
    write_atomically(path, content)
    return notes


def _accepts_input(network: nn.Module, x: Tensor) -> bool:
    try:
        with torch.no_grad():
            return bool(network(x).shape[2:] == x.shape[2:])
    except Exception:  # custom code can raise any type
        return False


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Its warnings concern torch's internals, and its failures are raised as well."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _serialize_graph(graph: Any, metadata: dict[str, str]) -> bytes:
    from onnxscript import ir

    # The nodes' metadata has stack traces, with the paths of this machine.
    ir.passes.common.ClearMetadataAndDocStringPass()(graph)
    graph.metadata_props.update(metadata)
    source, target = graph.graph.inputs[0], graph.graph.outputs[0]
    target.shape = ir.Shape([source.shape[0], target.shape[1], *source.shape[2:]])
    return bytes(ir.to_proto(graph).SerializeToString())


def _build_metadata(model: ExportedModel, network: _ProbabilityNetwork) -> dict[str, str]:
    """Without the fingerprints, their salt and custom code, which inference does not need."""
    card = model.card
    preprocessing = card.inputs.model_dump(mode="json", exclude={"reading"}) | {
        "intensity": network.input_intensity,
        "percentiles": PERCENTILES,
        "resize": card.inputs.preprocessing.resize,
        "orientation": get_axis_codes(card.inputs.planes[0]) if card.inputs.planes else None,
        "channels": card.architecture.channels,
        "context_slices": card.architecture.model.context_slices,
    }
    return {
        "normsweep_inputs": json.dumps(preprocessing),
        "normsweep_inference": card.inference.model_dump_json(exclude={"precision"}),
        "normsweep_outputs": json.dumps(
            card.outputs.model_dump(mode="json") | {"mask_values": card.outputs.mask_values}
        ),
    }
