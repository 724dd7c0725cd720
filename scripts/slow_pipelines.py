"""Five training scripts that repeat fixed work in every epoch. It needs the extra 'frameworks'.

python scripts/slow_pipelines.py NAME FOLDER [--epochs N] [--by-hand] [--loader JSON]

It makes its data in FOLDER, trains, and prints the seconds of each epoch and a hash of the weights.
`--by-hand` does the fixed work ahead and keeps it in a list, as a researcher would.
"""

import argparse
import hashlib
import json
import logging
import random
import re
import time
import zlib
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

EPOCHS = 4


class Photos(Dataset[Any]):
    """JPEG files of 1280 × 960, which are resized and then cropped and flipped at random."""

    BATCH, ITEMS = 16, 128

    def __init__(self, folder: Path, items: int) -> None:
        from PIL import Image
        from torchvision import transforms

        self.files = [folder / f"{index % self.ITEMS}.jpg" for index in range(items)]
        for seed, file in enumerate(self.files):
            if not file.exists():
                coarse = np.random.default_rng(seed).integers(256, size=(120, 160, 3), dtype="u1")
                Image.fromarray(coarse).resize((1280, 960)).save(file, quality=90)
        self.transform = transforms.Compose(
            [
                transforms.Resize(256),
                transforms.RandomCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
            ]
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        from PIL import Image

        return self.transform(Image.open(self.files[index]).convert("RGB")), index % 10

    def halves(self) -> tuple[Callable[[int], Any], Callable[[Any], Any]]:
        """Return the fixed part of an item, and the part that follows it."""
        from PIL import Image
        from torchvision import transforms

        resize, *others = self.transform.transforms
        augment = transforms.Compose(others)
        return (
            lambda index: (resize(Image.open(self.files[index]).convert("RGB")), index % 10),
            lambda kept: (augment(kept[0]), kept[1]),
        )


class Recordings(Dataset[Any]):
    """Rows of 4,096 floats in an HDF5 file, with gzip and the chunks that h5py chooses."""

    BATCH, ITEMS = 32, 768

    def __init__(self, folder: Path, items: int) -> None:
        import h5py

        self.path, self.items, self.rows = folder / f"{items}.h5", items, None
        if not self.path.exists():
            values = np.random.default_rng(0).normal(size=(items, 4096)).round(2).astype("f4")
            with h5py.File(self.path, "w") as file:
                file.create_dataset("rows", data=values, compression="gzip")

    def __len__(self) -> int:
        return self.items

    def __getitem__(self, index: int) -> Any:
        import h5py

        rows = self.rows = self.rows or h5py.File(self.path)["rows"]
        return torch.from_numpy(rows[index]), index % 10

    def halves(self) -> tuple[Callable[[int], Any], Callable[[Any], Any]]:
        return self.__getitem__, lambda kept: kept


class Table(Dataset[Any]):
    """Rows of a pandas table with 32 features, a label and a name, read by `iloc`."""

    BATCH, ITEMS = 128, 4096

    def __init__(self, folder: Path, items: int) -> None:
        import pandas as pd

        self.features = [f"x{number}" for number in range(32)]
        values = np.random.default_rng(0).normal(size=(items, 32))
        self.table = pd.DataFrame(values, columns=self.features)
        self.table["label"], self.table["name"] = np.arange(items) % 10, "a name"

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Any:
        row = self.table.iloc[index]
        return torch.tensor(row[self.features].to_numpy(np.float32)), int(row["label"])

    def halves(self) -> tuple[Callable[[int], Any], Callable[[Any], Any]]:
        return self.__getitem__, lambda kept: kept


class Sounds(Dataset[Any]):
    """Clips of 5 s at 16 kHz, as spectrograms of 64 bands that are masked at random."""

    BATCH, ITEMS = 32, 768

    def __init__(self, folder: Path, items: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.items, self.sound = items, torch.randn(80_000 + 100 * items, generator=generator)
        self.bands, self.window = torch.rand(64, 513, generator=generator), torch.hann_window(1024)

    def __len__(self) -> int:
        return self.items

    def mel(self, index: int) -> torch.Tensor:
        clip = self.sound[100 * index :][:80_000]
        spectrum = torch.stft(clip, 1024, 256, window=self.window, return_complex=True)
        return (self.bands @ spectrum.abs().square()).log()

    def __getitem__(self, index: int) -> Any:
        return masked(self.mel(index)), index % 10

    def halves(self) -> tuple[Callable[[int], Any], Callable[[Any], Any]]:
        return (
            lambda index: (self.mel(index), index % 10),
            lambda kept: (masked(kept[0].clone()), kept[1]),
        )


def masked(spectrogram: torch.Tensor) -> torch.Tensor:
    start = random.randrange(spectrogram.shape[1] - 20)
    spectrogram[:, start : start + 20] = 0
    return spectrogram


def tokenise(text: str) -> list[int]:
    return [zlib.crc32(piece.encode()) % 1000 for piece in re.findall(r"\w{1,3}", text.lower())]


class Reviews(Dataset[Any]):
    """Texts of 600 words, which the loader's collate_fn tokenises."""

    BATCH, ITEMS = 32, 2048

    def __init__(self, folder: Path, items: int) -> None:
        chance = random.Random(0)
        words = [f"{chance.getrandbits(32):x}" for _ in range(5000)]
        self.texts = [" ".join(chance.choices(words, k=600)) for _ in range(items)]

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Any:
        return self.texts[index], index % 10

    def halves(self) -> tuple[Callable[[int], Any], Callable[[Any], Any]]:
        return lambda index: (tokenise(self.texts[index])[:128], index % 10), lambda kept: kept


def collate_texts(items: list[Any]) -> Any:
    rows = [tokenise(text)[:128] if isinstance(text, str) else text for text, _ in items]
    return torch.tensor(rows) / 1000, torch.tensor([label for _, label in items])


PIPELINES: dict[str, Any] = {
    "jpeg": Photos,
    "hdf5": Recordings,
    "pandas": Table,
    "spectrogram": Sounds,
    "text": Reviews,
}


class Finished(Dataset[Any]):
    """Items from a store of their fixed parts."""

    def __init__(self, kept: Any, finish: Callable[[Any], Any], items: int) -> None:
        self.kept, self.finish, self.items = kept, finish, items

    def __len__(self) -> int:
        return self.items

    def __getitem__(self, index: int) -> Any:
        return self.finish(self.kept[index])


def train(name: str, dataset: Any, epochs: int = EPOCHS, **options: Any) -> dict[str, Any]:
    """Train a small model, the spectrogram's under Lightning. Return its epochs and its weights."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    collate, make = collate_texts if name == "text" else None, options.pop("make", DataLoader)
    loader = make(dataset, PIPELINES[name].BATCH, shuffle=True, collate_fn=collate, **options)
    model = torch.nn.Linear(32, 10)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def loss(batch: Any) -> torch.Tensor:
        features = batch[0].flatten(1)
        features = features[:, :: features.shape[1] // 32][:, :32]
        return torch.nn.functional.cross_entropy(model(features), batch[1])

    times = []
    if name == "spectrogram":
        _fit(loader, model, loss, optimizer, epochs, lambda: times.append(time.perf_counter()))
    else:
        for _ in range(epochs):
            times.append(time.perf_counter())
            for batch in loader:
                optimizer.zero_grad()
                loss(batch).backward()
                optimizer.step()
    times.append(time.perf_counter())
    weights = hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest()
    return {"epochs": [end - start for start, end in pairwise(times)], "weights": weights}


def _fit(
    loader: Any, model: Any, loss: Any, optimizer: Any, epochs: int, on_epoch: Callable[[], None]
) -> None:
    import lightning

    logging.disable(logging.INFO)

    class Module(lightning.LightningModule):
        def training_step(self, batch: Any) -> Any:
            return loss(batch)

        def configure_optimizers(self) -> Any:
            return optimizer

        def on_train_epoch_start(self) -> None:
            on_epoch()

    module = Module()
    module.model = model
    lightning.Trainer(accelerator="cpu", max_epochs=epochs, barebones=True).fit(module, loader)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("name", choices=PIPELINES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--by-hand", action="store_true")
    parser.add_argument("--loader", type=json.loads, default={})
    given = parser.parse_args()
    kind = PIPELINES[given.name]
    dataset = kind(given.folder, kind.ITEMS)
    if given.by_hand:
        torch.set_num_threads(1)
        fixed, finish = dataset.halves()
        dataset = Finished([fixed(index) for index in range(len(dataset))], finish, len(dataset))
    if given.loader.pop("reuses_memory", False):
        import harness

        given.loader["make"] = harness.DataLoader
    print(json.dumps(train(given.name, dataset, given.epochs, **given.loader)))


if __name__ == "__main__":
    main()
