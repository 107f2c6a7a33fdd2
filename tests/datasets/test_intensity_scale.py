import numpy as np
import pytest

from normsweep.datasets.intensity_scale import measure_intensity_range


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.float32, np.float64])
def test_the_range_is_numpys_percentiles_without_padding(dtype):
    random = np.random.default_rng(0)
    for size in (2, 7, 999):
        values = random.permutation(np.linspace(0, 250, size) ** 2 / 250).astype(dtype)
        padding = {"u": [], "i": [-3024] * 5, "f": [-3024, np.nan, -3024, np.nan]}[
            values.dtype.kind
        ]
        image = np.concatenate([np.array(padding, dtype), values]).reshape(1, 1, 1, -1)
        expected = np.percentile(values.astype(float), (0, 5, 90, 99.5, 100))
        np.testing.assert_allclose(measure_intensity_range(image), expected)
