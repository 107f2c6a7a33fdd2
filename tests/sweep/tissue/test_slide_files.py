"""Images as slide scanners and cameras save them."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from stains import STAINS, create_stained_image

from normsweep import kohonen
from normsweep.models.errors import ModelError


@pytest.mark.parametrize("options", [{}, {"features": 9}, {"space": "hsi"}])
def test_what_was_not_scanned_is_background_and_is_not_trained_on(tmp_path, options):
    image, truth = create_stained_image(stains=[(220, 205, 210), *STAINS[1:]], noise=6)
    rgba = np.dstack([*image, np.full_like(truth, 255)])
    rgba[:60], truth[:60] = 0, 0
    Image.fromarray(rgba).save(slide := tmp_path / "slide.png")
    kohonen(slide, tmp_path / "out.png", mask=tmp_path / "mask.png", **options)
    assert (np.asarray(Image.open(tmp_path / "mask.png")) == truth).mean() > 0.99
    with pytest.raises(ModelError, match="0,0,90,60 is transparent"):
        kohonen(slide, tmp_path / "out.png", region=(0, 0, 90, 60), **options)


@pytest.mark.parametrize("nuclei", [STAINS[2], (30, 25, 55)])
@pytest.mark.parametrize(("trained", "applied", "word"), [(8, 12, "darker"), (12, 8, "brighter")])
def test_a_network_rejects_another_range_of_values(tmp_path, trained, applied, word, nuclei):
    image = create_stained_image(stains=[*STAINS[:2], nuclei])[0].transpose(1, 2, 0)
    tifffile.imwrite(tmp_path / "8.tif", image)
    tifffile.imwrite(tmp_path / "12.tif", image.astype(np.uint16) * 16)
    kohonen(tmp_path / f"{trained}.tif", tmp_path / "a.png", save_network=tmp_path / "network")
    with pytest.raises(ModelError, match=word):
        kohonen(tmp_path / f"{applied}.tif", tmp_path / "b.png", network=tmp_path / "network")


def test_an_empty_part_of_a_dark_field_is_not_taken_for_another_range(tmp_path):
    stains = [(8, 8, 8), (40, 220, 40), (30, 30, 200)]
    for name, strength in (("full", 1), ("empty", 0)):
        image, _ = create_stained_image(stains=stains, strength=strength, noise=2)
        tifffile.imwrite(tmp_path / f"{name}.tif", image.transpose(1, 2, 0))
    names, network = ["vessel", "nuclei", "background"], tmp_path / "network"
    kohonen(tmp_path / "full.tif", tmp_path / "a.png", names=names, save_network=network)
    table = kohonen(tmp_path / "empty.tif", tmp_path / "b.png", network=network)
    assert table.share.tolist() == [0, 0, 1]


def test_a_fourth_channel_of_data_is_not_taken_for_transparency(tmp_path):
    image = create_stained_image()[0].astype(np.uint16)
    tifffile.imwrite(tmp_path / "slide.tif", np.dstack([*image, image[0]]), photometric="rgb")
    with pytest.raises(ModelError, match="3 channels, got 4"):
        kohonen(tmp_path / "slide.tif", tmp_path / "out.png")
