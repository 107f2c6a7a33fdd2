from collections import Counter

import numpy as np
import pytest
from scans import AFFINE

from normsweep.deployment.surfaces import write_surface

MIRRORED = np.array([[0, 1.5, 0.4, 3], [2, 0, 0, -8], [0, 0, 1, 50], [0, 0, 0, 1]])


def read_facets(path):
    """(normals, corners)."""
    content = path.read_bytes()
    rows = np.frombuffer(content, np.uint8, offset=84).reshape(-1, 50)
    assert len(rows) == int.from_bytes(content[80:84], "little")
    numbers = rows[:, :48].copy().view("<f4").reshape(-1, 4, 3).astype(float)
    return numbers[:, 0], numbers[:, 1:]


def is_closed(corners):
    """Each edge is walked once in each direction."""
    edges = Counter((f[n].tobytes(), f[n - 1].tobytes()) for f in corners for n in range(3))
    return all(count == 1 == edges[b, a] for (a, b), count in edges.items())


@pytest.mark.parametrize("affine", [AFFINE, MIRRORED])
def test_a_ball_is_closed_faces_outwards_and_has_its_volume_and_position(tmp_path, affine):
    middle = np.array([12, 14, 17])
    ball = np.linalg.norm(np.indices((26, 28, 30)).T - middle, axis=-1).T < 10
    write_surface(tmp_path / "ball.stl", ball, affine)
    normals, corners = read_facets(tmp_path / "ball.stl")
    centre = affine[:3, :3] @ middle + affine[:3, 3]
    assert is_closed(corners)
    assert np.linalg.det(corners).sum() / 6 == pytest.approx(
        ball.sum() * abs(np.linalg.det(affine)), rel=0.01
    )
    assert (np.sum(normals * (corners.mean(1) - centre), axis=1) > 0).all()
    assert (corners.min((0, 1)) + corners.max((0, 1))) / 2 == pytest.approx(centre, abs=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_noise_that_reaches_the_border_is_closed_too(tmp_path, seed):
    noise = np.random.default_rng(seed).random((1 + seed % 6, 7, 8)) < (0.3, 0.5, 0.7)[seed % 3]
    write_surface(tmp_path / "noise.stl", noise, AFFINE)
    _, corners = read_facets(tmp_path / "noise.stl")
    assert is_closed(corners) and np.linalg.det(corners).sum() > 0
