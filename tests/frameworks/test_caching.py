"""The cache with torchvision's Composes, and `run`'s flags under Lightning."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import v2

import harness
from loaderbench.batches import digest
from loaderbench.timing.caches import cache_uses


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    (folder / "cats").mkdir()
    for seed in range(12):
        pixels = np.random.default_rng(seed).integers(256, size=(60, 80, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "cats" / f"{seed}.jpg")
    return folder


def two_epochs(dataset, **options):
    torch.manual_seed(0)
    loader = DataLoader(dataset, 4, shuffle=True, **options)
    return digest([*loader, *loader, torch.rand(1)])


COMPOSES = {
    "v1": transforms.Compose(
        [transforms.Resize(24), transforms.RandomCrop(16), transforms.ToTensor()]
    ),
    "v2": v2.Compose(
        [v2.ToImage(), v2.Resize(24), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32)]
    ),
}


@pytest.mark.parametrize("name, workers", [("v1", 0), ("v1", 2), ("v2", 0)])
def test_an_image_folder_gives_the_same_batches(photos, name, workers):
    folder = datasets.ImageFolder(photos, COMPOSES[name])
    plain = two_epochs(folder, num_workers=workers)
    assert two_epochs(harness.cached(folder), num_workers=workers) == plain


class Segmented:
    transforms = None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        image = tv_tensors.Image(torch.arange(3 * 64.0).reshape(3, 8, 8) + index)
        image, mask = self.transforms(image, tv_tensors.Mask(image[0].long()))
        return {"image": image, "mask": mask}


def test_a_compose_may_take_an_image_and_its_mask():
    dataset = Segmented()
    dataset.transforms = v2.Compose([v2.Resize(6), v2.RandomCrop(4)])
    assert two_epochs(harness.cached(dataset)) == two_epochs(dataset)
    assert type(harness.cached(dataset)[0]["mask"]) is tv_tensors.Mask
    assert [use.hits for use in cache_uses() if use.name == "Segmented"] == [12]


LIGHTNING = """
import sys, lightning, torch
from torchvision import datasets, transforms

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)

    def train_dataloader(self):
        steps = transforms.Resize(24), transforms.RandomCrop(16), transforms.ToTensor()
        self.photos = datasets.ImageFolder(sys.argv[1], transforms.Compose(list(steps)))
        self.unused = torch.utils.data.DataLoader(self.photos)
        return torch.utils.data.DataLoader(self.photos, 3, shuffle=True, num_workers=1)

    def training_step(self, batch):
        return self.layer(batch[0]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

lightning.Trainer(accelerator="cpu", devices=2, max_epochs=3, barebones=True).fit(Module())
"""


def test_lightnings_ranks_share_the_items_and_the_line_is_the_users(loaderbench, photos, tmp_path):
    (tmp_path / "train.py").write_text(LIGHTNING)
    arguments = "run", "--cache", "ImageFolder", "--fast", "train.py", photos
    done = loaderbench(*arguments, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}, anew=True)
    assert done.returncode == 0, done.stderr
    assert "ImageFolder answered 24 of 36 calls, and holds 12 results" in done.stderr
    assert "--fast changed the loader of train.py:14:" in done.stderr
