"""What a user of MONAI or ONNX Runtime would write instead of `predict`, as a script.

Usage: prediction_peers.py PEER MODEL_DIRECTORY SOURCE OUT CPUS SIDE BATCH_SIZE

Each peer imports only what it needs. nibabel and NumPy read, scale and write, without the checks
of `predict` or the metadata of MONAI's transforms.
"""

import json
import os
import sys
from pathlib import Path

import nibabel
import numpy as np


def build_stock_network(levels, features):
    """With the parameter names of normsweep's UNet."""
    import torch
    from torch import nn

    def create_block(convolution):
        return convolution, nn.InstanceNorm2d(convolution.out_channels, affine=True), nn.ReLU(True)

    def create_level(inputs, width):
        first, second = (create_block(nn.Conv2d(n, width, 3, 1, 1)) for n in (inputs, width))
        return nn.Sequential(*first, *second)

    class StockUNet(nn.Module):
        def __init__(self):
            super().__init__()
            widths = [features * 2**depth for depth in range(levels)]
            self.down = nn.ModuleList(map(create_level, [1, *widths], widths))
            ups = (nn.ConvTranspose2d(2 * w, w, 3, 2, 1, 1) for w in widths[-2::-1])
            self.up = nn.ModuleList(nn.Sequential(*create_block(up)) for up in ups)
            self.merge = nn.ModuleList(create_level(2 * w, w) for w in widths[-2::-1])
            self.head = nn.Conv2d(features, 2, 1)

        def forward(self, x):
            skips = [self.down[0](x)]
            for level in self.down[1:]:
                skips.append(level(nn.functional.max_pool2d(skips[-1], 2)))
            x = skips.pop()
            for up, merge in zip(self.up, self.merge, strict=True):
                x = merge(torch.cat([skips.pop(), up(x)], 1))
            return self.head(x)

    return StockUNet()


def load_monai(directory, cpus, side, build_network=build_stock_network):
    import monai_compat  # noqa: F401
    import torch
    from monai.inferers import SliceInferer

    torch.set_num_threads(cpus)
    network = build_network(**json.loads((directory / "network.json").read_text())).eval()
    network.load_state_dict(torch.load(directory / "weights.pt"))

    @torch.inference_mode()
    def segment_slices(scaled, batch_size):
        inferer = SliceInferer(roi_size=(side, side), sw_batch_size=batch_size, spatial_dim=0)
        logits = inferer(torch.from_numpy(scaled)[None, None], network)
        return logits.max(1).indices[0].to(torch.uint8).numpy()  # several times faster than argmax

    return segment_slices


def load_monai_with_our_network(directory, cpus, side):
    from normsweep.models.unet import UNet

    return load_monai(directory, cpus, side, lambda **s: UNet(norm="in", initialized=False, **s))


def load_onnx_runtime(directory, cpus, side):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cpus
    session = onnxruntime.InferenceSession(directory / "model.onnx", options)

    def segment_slices(scaled, batch_size):
        batches = np.split(scaled[:, None], range(batch_size, len(scaled), batch_size))
        outputs = (session.run(None, {"image": x})[0] for x in batches)
        return np.concatenate([y[:, 1] > y[:, 0] for y in outputs]).view(np.uint8)

    return segment_slices


PEERS = {
    "MONAI, stock layers": load_monai,
    "MONAI, normsweep's UNet": load_monai_with_our_network,
    "ONNX Runtime": load_onnx_runtime,
}


def segment_volume(segment_slices, batch_size, volume):
    slices = np.ascontiguousarray(volume.T, np.float32)
    low, high = np.percentile(slices, (0.5, 99.5)).tolist()
    return segment_slices(((slices - low) / (high - low)).clip(0, 1), batch_size).T


def predict_files(peer, directory, source, out, cpus, side, batch_size):
    segment_slices = PEERS[peer](directory, cpus, side)
    out.mkdir(exist_ok=True)
    for path in sorted(source.iterdir()):
        image = nibabel.load(path)
        mask = segment_volume(segment_slices, batch_size, np.asarray(image.dataobj))
        nibabel.Nifti1Image(mask, image.affine).to_filename(out / path.name)


if __name__ == "__main__":
    predict_files(sys.argv[1], *map(Path, sys.argv[2:5]), *map(int, sys.argv[5:]))
