"""A loop that waits for large batches of video, which `loaderbench run --fast` speeds up."""

import torch
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    def __init__(self) -> None:
        self.video = torch.rand(400, 144, 256)

    def __len__(self) -> int:
        return len(self.video) - 60

    def __getitem__(self, start: int) -> torch.Tensor:
        return self.video[start : start + 60]


if __name__ == "__main__":
    loader = DataLoader(Clips(), batch_size=8, num_workers=2)
    model = torch.nn.Linear(256, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(3):
        for clips in loader:
            optimizer.zero_grad()
            model(clips[:, -1]).square().mean().backward()
            optimizer.step()
