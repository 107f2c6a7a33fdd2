"""Reading and writing a model: one safetensors file. docs/models.md describes it."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from normsweep.datasets.intensity import Intensity
from normsweep.deployment.fingerprints import FINGERPRINT_BYTES, Fingerprints
from normsweep.deployment.model_card import ModelCard
from normsweep.models.errors import ModelError
from normsweep.training.initial_weights import WEIGHT_PREFIX
from normsweep.training.norm_statistics import NormStatistics
from normsweep.utils.atomic_write import write_atomically

FORMAT_VERSION = 4  # the highest; see `_get_format_version`
_VERSION_KEY, _CARD_KEY, _CHECKSUM_KEY = "normsweep_format", "normsweep_card", "normsweep_sha256"
_SUBJECTS_KEY, _IMAGES_KEY = "seen/subjects", "seen/images"
_STATISTICS_PREFIX = "statistics/"


@dataclass(frozen=True)
class ModelMember:
    """One network of a model, and the scaling of its input."""

    weights: dict[str, Tensor]
    norm_statistics: NormStatistics
    intensity: Intensity


@dataclass(frozen=True)
class ExportedModel:
    path: Path
    card: ModelCard
    members: tuple[ModelMember, ...]  # one, or one for each of `card.members`
    fingerprints: Fingerprints

    @property
    def weights(self) -> dict[str, Tensor]:
        """Of the first member."""
        return self.members[0].weights


def write_model(model: ExportedModel) -> None:
    groups = {}
    for prefix, member in zip(_list_member_prefixes(model.card), model.members, strict=True):
        groups[prefix + WEIGHT_PREFIX] = member.weights
        groups[prefix + _STATISTICS_PREFIX] = member.norm_statistics
    # Cloned, because safetensors rejects weights that share memory.
    tensors = {
        prefix + name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for prefix, group in groups.items()
        for name, tensor in group.items()
    }
    seen = {_SUBJECTS_KEY: model.fingerprints.subjects, _IMAGES_KEY: model.fingerprints.images}
    for name, digests in seen.items():
        table = np.frombuffer(b"".join(sorted(digests)), np.uint8).reshape(-1, FINGERPRINT_BYTES)
        tensors[name] = torch.tensor(table)
    card = model.card.model_dump_json()
    checksum = _compute_checksum(card, tensors)
    version = _get_format_version(model.card)
    metadata = {_VERSION_KEY: str(version), _CARD_KEY: card, _CHECKSUM_KEY: checksum}
    write_atomically(model.path, safetensors.torch.save(tensors, metadata))


def read_model(path: Path, *, trust_code: bool) -> ExportedModel:
    """Runs no code. A model with custom code is rejected unless `trust_code` is set."""
    if not path.is_file():
        raise ModelError(f"{path}: no such model file. Create one with `normsweep export`.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _VERSION_KEY not in metadata:
                raise ValueError(f"no model header {_VERSION_KEY}")
            if (version := int(metadata[_VERSION_KEY])) > FORMAT_VERSION:
                raise ModelError(
                    f"{path} has model format {version}. Upgrade normsweep to read it."
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _compute_checksum(metadata[_CARD_KEY], tensors) != metadata[_CHECKSUM_KEY]:
            raise ValueError("checksum mismatch")
        card = ModelCard.model_validate_json(metadata[_CARD_KEY])
        seen = [frozenset(map(bytes, tensors[n].numpy())) for n in (_SUBJECTS_KEY, _IMAGES_KEY)]
    except ModelError:
        raise
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        cause = "invalid model card" if isinstance(error, ValidationError) else error
        message = f"{path} is not a valid normsweep model ({cause}). Copy or export it again."
        raise ModelError(message) from error
    check_trust(card.architecture.sources, path, trust_code=trust_code)

    def select_tensors(prefix: str) -> dict[str, Tensor]:
        return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}

    intensities = [member.intensity for member in card.members] or [card.inputs.intensity]
    members = tuple(
        ModelMember(select_tensors(p + WEIGHT_PREFIX), select_tensors(p + _STATISTICS_PREFIX), rule)
        for p, rule in zip(_list_member_prefixes(card), intensities, strict=True)
    )
    return ExportedModel(path, card, members, Fingerprints(card.origin.salt, *seen))


def _get_format_version(card: ModelCard) -> int:
    """The lowest whose readers apply this model correctly."""
    if card.inputs.preprocessing.resizes_each:
        return 4
    return 3 if card.members else 2


def _list_member_prefixes(card: ModelCard) -> list[str]:
    return [f"members/{index}/" for index in range(len(card.members))] or [""]


def check_trust(modules: Collection[str], path: Path, *, trust_code: bool) -> None:
    if modules and not trust_code:
        raise ModelError(
            f"{path} contains Python code ({', '.join(map(ascii, modules))}), "
            "which would run with your privileges. If you trust its author, pass --trust-code."
        )


def _compute_checksum(card: str, tensors: dict[str, Tensor]) -> str:
    """safetensors has no checksum, and corrupt weights would still produce masks."""
    hasher = hashlib.sha256(card.encode())
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes())
    return hasher.hexdigest()
