import pickle

import numpy as np
import pytest
import safetensors.numpy
from scans import save_scan, truncate_file
from threshold_models import CARD, create_block_scan, write_threshold_model

import normsweep
from normsweep.deployment.model_file import read_model
from normsweep.models import ModelError, UNet


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_format_1_stays_readable_and_loses_no_field(tmp_path):
    card = read_model(write_threshold_model(tmp_path / "model"), trust_code=False).card
    read = card.model_dump(mode="json", exclude_unset=True)
    assert all(read[part].items() >= fields.items() for part, fields in CARD.items())


def test_the_names_of_the_weights_stay_those_of_format_1():
    layers = {name.rpartition(".")[0] for name in UNet(norm="bn", levels=2).state_dict()}
    levels = {f"{level}.{n}" for level in ("down.0", "down.1", "merge.0") for n in (0, 1, 3, 4)}
    assert layers == levels | {"up.0.0", "up.0.1", "head"}


@pytest.mark.parametrize(
    ("changes", "damage", "message"),
    [
        ({}, flip_a_bit, "checksum mismatch"),
        ({}, truncate_file, "not a valid normsweep model"),
        ({}, lambda path: path.unlink(), "no such model"),
        ({}, lambda path: path.write_bytes(pickle.dumps({})), "not a valid normsweep model"),
        ({}, lambda path: safetensors.numpy.save_file({"a": np.ones(1)}, path), "no model header"),
        ({"version": "5"}, id, "Upgrade normsweep"),
        ({"batch_size": 0}, id, "invalid model card"),
        ({"norm": "gn"}, id, "cannot be built"),
        ({"levels": 10, "features": 1024}, id, "too few weights"),
    ],
)
def test_a_file_that_is_no_valid_model_is_rejected(tmp_path, changes, damage, message):
    damage(model := write_threshold_model(tmp_path / "model", **changes))
    with pytest.raises(ModelError, match=message):
        normsweep.predict(
            model, save_scan(tmp_path / "a.nii", create_block_scan(0)[0]), tmp_path / "out"
        )


def test_code_in_a_model_runs_only_when_it_is_trusted(tmp_path, phantoms):
    mark, scan = tmp_path / "ran", save_scan(tmp_path / "a.nii", create_block_scan(0)[0])
    code = f"from torch.nn import Identity\nopen({str(mark)!r}, 'w').close()"
    model = write_threshold_model(tmp_path / "model", norm="mine:Identity", sources={"mine": code})
    with pytest.raises(ModelError, match="--trust-code"):
        normsweep.predict(model, scan, tmp_path / "out")
    with pytest.raises(ModelError, match="--trust-code"):
        normsweep.evaluate(model, phantoms)
    no_function = write_threshold_model(tmp_path / "other", norm="mine", sources={"mine": code})
    with pytest.raises(ModelError, match="--trust-code"):
        normsweep.predict(no_function, scan, tmp_path / "out")
    assert not mark.exists()
    table = normsweep.predict(model, scan, tmp_path / "out", trust_code=True)
    assert mark.exists() and table.foreground_pixels[0] == create_block_scan(0)[1].sum()
