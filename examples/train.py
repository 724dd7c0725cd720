"""A small training script whose loader is slow. docs/slow-training.md follows it.

It needs torchvision. Its photos are random pixels, which it holds as JPEG files in memory.
"""

import argparse
import io
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


def denoise(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.MedianFilter(3))


def jpeg(seed: int) -> bytes:
    pixels = np.random.default_rng(seed).integers(256, size=(160, 160, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()


class Photos(Dataset):
    def __init__(self, *steps: Callable) -> None:
        self.files = [jpeg(seed) for seed in range(480)]
        self.transform = transforms.Compose([*steps, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(io.BytesIO(self.files[index])).convert("RGB")
        return self.transform(image), index % 10


def old() -> DataLoader:
    return DataLoader(Photos(denoise, transforms.Resize(64)), 16, shuffle=True)


def new() -> DataLoader:
    return DataLoader(Photos(transforms.Resize(64), denoise), 16, shuffle=True)


model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 32, 5), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(32 * 60**2, 10)
)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)


def train_step(batch: list[torch.Tensor]) -> None:
    images, labels = batch
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    loader = old()
    for _ in range(parser.parse_args().epochs):
        for batch in loader:
            train_step(batch)
