"""Spoken-digit clips with five kinds of fault. Try: errdiag scan examples/dataset.py

The data is written to a temporary folder on first use, so the example needs no download.
"""

import json
import os
import tempfile
import time
import wave
from pathlib import Path

import numpy as np

CLIPS, RATE = 600, 8000
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


class SpokenDigits:
    def __init__(self, root, latency):
        self.root = root
        self.latency = latency
        self.lines = (root / "manifest.jsonl").read_text().splitlines()

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        time.sleep(self.latency)  # stands in for network storage
        record = json.loads(self.lines[index])
        label = WORDS.index(record["word"])
        audio = read_clip(self.root / record["file"])
        return {"audio": audio / np.abs(audio).max(), "label": label}


def read_clip(path):
    with wave.open(str(path)) as clip:
        frames = clip.readframes(clip.getnframes())
    return np.frombuffer(frames, np.int16).astype(np.float32)


def get_dataset(latency=0.01):
    root = Path(tempfile.gettempdir()) / f"errdiag-example-{os.getuid()}"
    if not (root / "manifest.jsonl").exists():
        write_data(root)
    return SpokenDigits(root, latency)


def write_data(root):
    root.mkdir(exist_ok=True)
    lines = []
    for index in range(CLIPS):
        name, digit = f"clip_{index:03}.wav", index % 10
        tone = 9000 * np.sin(np.arange(800 + 40 * (index % 7)) * (digit + 1) / 20)
        if index in (230, 471):
            tone *= 0  # a muted microphone: normalising it gives NaN, and raises nothing
        with wave.open(str(root / name), "wb") as clip:
            clip.setparams((1, 2, RATE, 0, "NONE", ""))
            clip.writeframes(tone.astype(np.int16).tobytes())
        word = WORDS[digit].title() if index in (88, 304, 555) else WORDS[digit]  # another spelling
        lines.append(json.dumps({"file": name, "word": word}))
    for index in range(120, 132):
        (root / f"clip_{index:03}.wav").unlink()  # a sync that stopped
    (root / "clip_017.wav").write_text("<html><body>403 Forbidden</body></html>")
    lines[412] = lines[412][:19]  # a line cut short
    draft = root / f"manifest.{os.getpid()}"
    draft.write_text("\n".join(lines))
    draft.replace(root / "manifest.jsonl")
