"""Measure `loaderbench run` against its targets. It needs the extra 'frameworks'.

python -m scripts.run_targets stall      five training scripts, beside their own stopwatches
python -m scripts.run_targets overhead   a watched epoch over a plain one, in turns
"""

import json
import math
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

import harness
from harness.timing import paired

COMMON = """
import io, json, time, numpy as np, torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
waited = looped = 0
def stopwatch(loader):
    global waited, looped
    began = asked = time.perf_counter()
    for batch in loader:
        waited += time.perf_counter() - asked
        yield batch
        asked = time.perf_counter()
    waited, looped = waited + time.perf_counter() - asked, looped + time.perf_counter() - began
def train(loader, model, epochs, flat=lambda batch: batch[0]):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(epochs):
        for batch in stopwatch(loader):
            model(flat(batch)).mean().backward()
            optimizer.step()
torch.set_num_threads(1)
def mlp(inputs, width):
    return torch.nn.Sequential(torch.nn.Linear(inputs, width), torch.nn.Linear(width, width))
"""
SCRIPTS = {
    "JPEG images, a Compose, 2 workers": """
from PIL import Image, ImageFilter
from torchvision import transforms
Image.fromarray(np.random.randint(255, size=(256, 256, 3), dtype="u1")).save("a.jpg")
def soften(image):
    return image.filter(ImageFilter.MedianFilter(3))  # planted
class Images:
    transform = transforms.Compose([soften, transforms.Resize(32), transforms.ToTensor()])
    def __len__(self): return 160
    def __getitem__(self, index): return self.transform(Image.open("a.jpg")), index
train(DataLoader(Images(), 8, True, num_workers=2), torch.nn.Conv2d(3, 256, 7), 2)
""",
    "text, tokenized in Python, no workers": """
words = [f"w{n}" for n in range(4000)]
class Text:
    def __len__(self): return 640
    def __getitem__(self, index):
        ids = [words.index(word) for word in words[2000 + index :: 150]]  # planted
        return torch.tensor(ids)
loader = DataLoader(Text(), 16, collate_fn=torch.nn.utils.rnn.pad_sequence)
model = torch.nn.Sequential(torch.nn.Embedding(4000, 128), mlp(128, 1024))
train(loader, model, 3, lambda batch: batch)
""",
    "a stream from slow storage, persistent workers": """
class Shards(IterableDataset):
    def __iter__(self):
        for n in range(get_worker_info().id, 800, 2):
            time.sleep(0.004)  # planted
            yield torch.randn(512), n
train(DataLoader(Shards(), 16, num_workers=2, persistent_workers=True), mlp(512, 2048), 2)
""",
    "short epochs, slow start-up, a slow collate_fn": """
def collate(rows):
    order = sorted(range(150_000), key=lambda n: -n)  # planted
    return torch.stack(rows), order[0]
loader = DataLoader(list(torch.randn(160, 512)), 8, collate_fn=collate, num_workers=1,
                    worker_init_fn=lambda _: time.sleep(0.1))
train(loader, mlp(512, 2048), 4)
""",
    "signals, under accelerate": """
from accelerate import Accelerator
class Signals:
    def __len__(self): return 480
    def __getitem__(self, index):
        signal = np.random.rand(20_000)
        smooth = np.convolve(signal, np.ones(1500), "same")  # planted
        return torch.tensor(smooth[:512]).float(), index
model, loader = Accelerator(cpu=True).prepare(mlp(512, 2048), DataLoader(Signals(), 8))
train(loader, model, 2)
""",
}


def stall() -> None:
    for name, code in SCRIPTS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_text(f"{COMMON}{code}print(waited / looped)\n")
            command = sys.executable, "-m", "loaderbench", "run", "--save", "run.json", "train.py"
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
            [report] = json.loads(Path(folder, "run.json").read_text())["loaders"]
        first: Any = (
            report["profile"]["lines"][0] if report["profile"] else {"code": "", "share": 0}
        )
        print(
            f"{name}: stall {report['stall']:.3f}, stopwatch {float(done.stdout):.3f}; the planted "
            f"line is {'' if 'planted' in first['code'] else 'NOT '}first ({first['share']:.0%})"
        )


class _Pictures(torch.utils.data.Dataset[Any]):
    def __len__(self) -> int:
        return 50 * 32

    def __getitem__(self, index: int) -> Any:
        return torch.full((3, 64, 64), float(index)), index


def overhead() -> None:
    """The step is 50 ms of this thread's own work, so whatever takes the GIL or a core shows."""

    def epoch(loader: Any, watched: bool) -> float:
        with harness.watch() if watched else nullcontext():
            start = time.perf_counter()
            for _ in loader:
                end = time.thread_time() + 0.05
                while time.thread_time() < end:
                    sum(range(1000))
            return time.perf_counter() - start

    torch.set_num_threads(1)
    for workers in 0, 2:
        loader = torch.utils.data.DataLoader(_Pictures(), 32, num_workers=workers)
        epoch(loader, True)
        logs = []
        for turn in range(10):
            seconds = {watched: epoch(loader, watched) for watched in (turn % 2 > 0, turn % 2 == 0)}
            logs.append(math.log(seconds[True] / seconds[False]))
        found = paired.estimate(logs, paired.RUN_ERROR, once=True)
        print(f"{workers} workers: {found.ratio:.3f} ({found.low:.3f} to {found.high:.3f})")


if __name__ == "__main__":
    parts = {"stall": stall, "overhead": overhead}
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]]()
