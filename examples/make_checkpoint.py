"""Writes a small run folder for check-ckpt: python examples/make_checkpoint.py FOLDER

Step 100 is healthy, step 200 has diverged, and the disk filled while step 300 was being saved.
"""

import json
import sys
from pathlib import Path

import numpy as np


def safetensors_bytes(tensors):
    header, offset = {}, 0
    for name, array in tensors.items():
        place = [offset, offset + array.nbytes]
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": place}
        offset += array.nbytes
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + b"".join(map(bytes, tensors.values()))


def main(run):
    random = np.random.default_rng(0)
    shapes = {"embed.weight": (500, 64), "mlp.weight": (256, 64), "mlp.bias": (256,)}
    for step in (100, 200, 300):
        tensors = {name: random.normal(size=shape).astype("<f4") for name, shape in shapes.items()}
        if step == 200:
            tensors["mlp.weight"][7] = np.nan
        data = safetensors_bytes(tensors)
        folder = Path(run, f"step_{step}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.safetensors").write_bytes(data[:150_000] if step == 300 else data)


if __name__ == "__main__":
    main(sys.argv[1])
