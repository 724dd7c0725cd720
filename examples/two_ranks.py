"""A job in which rank 0 logs images while the others wait for it. Start it with torchrun."""

import zlib

import torch
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def log_images(images: torch.Tensor) -> bytes:
    return zlib.compress(images.numpy().tobytes())


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    images = TensorDataset(torch.rand(640, 3, 128, 128))
    sampler = DistributedSampler(images)
    loader = DataLoader(images, batch_size=16, sampler=sampler)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(3, 8, 3, stride=2))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for [batch] in loader:
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()
            if distributed.get_rank() == 0:
                log_images(batch)
    distributed.destroy_process_group()
