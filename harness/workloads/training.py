"""Each stage of the library's loader, while it feeds a small real model."""

import json
import tempfile
from collections.abc import Callable
from typing import Any

import harness
from harness import synthetic
from harness.library import measured, tensors
from harness.workloads import configs, dataloaders
from harness.workloads.data import SYNTHETIC
from loaderbench.errors import Skip
from loaderbench.timing.report import Report

# asv runs each stage's case in a process of its own. Those forked from one server share this file,
# so that all stages come from the same batches.
_SHARED = tempfile.TemporaryFile("w+")  # noqa: SIM115


def training_step() -> Callable[[Any], None]:
    """Return a function that updates a small model, which predicts responses from the screen."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    size = synthetic.chosen_size()
    model = nn.Sequential(
        nn.Conv2d(configs.FRAMES, 8, kernel_size=4, stride=4),
        nn.ELU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(32, size.neurons),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(batch: Any) -> None:
        batch = tensors(batch)
        # The channel axis lies before or after the frames, depending on the era.
        frames = batch["screen"].float().reshape(-1, configs.FRAMES, size.height, size.width)
        loss = nn.functional.mse_loss(model(frames), batch["responses"].float().mean(dim=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def _report() -> Report:
    loader = dataloaders.builder("multisession", sessions=1, workers=1)()
    return harness.diagnose(loader, training_step(), n_batches=10, n_warmup=3)


def diagnosis() -> str:
    """Return the text of `harness.diagnose` on that model, fed under the default configuration."""
    library = measured()
    config = library.default_config()
    [folder] = SYNTHETIC.sessions(1, config)
    settings = {**config["dataloader"], "batch_size": 4}  # a quarter, so that it takes seconds
    loader = library.session_loader(library.dataset(folder, config), **settings)
    return str(harness.diagnose(loader, training_step(), n_batches=10, n_warmup=3))


def _diagnose() -> dict[str, list[float]]:
    """Return each stage's seconds in each batch. Those of fetch leave out its inner stages."""
    stages = _report().stages
    samples = {name: stage.samples for name, stage in stages.items()}
    for name, stage in stages.items():
        if stage.parent == "fetch":  # so that the stages add up
            samples["fetch"] = [a - b for a, b in zip(samples["fetch"], samples[name], strict=True)]
    return samples


def stage(name: str) -> list[float]:
    """Return one stage's seconds in each of ten batches."""
    if not _SHARED.seek(0, 2):
        json.dump(_diagnose(), _SHARED)
    _SHARED.seek(0)
    samples = json.load(_SHARED)
    if name not in samples:
        raise Skip(f"no stage {name} can be seen in this commit's loader")
    return samples[name]
