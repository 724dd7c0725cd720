"""Resizing frames by the mean over each new pixel's area."""

from functools import reduce

import numpy as np


def resize(frames: np.ndarray, height: int, width: int) -> np.ndarray:
    if frames.shape[1:] == (height, width):
        return frames
    if frames.shape[1] % height == 0 and frames.shape[2] % width == 0:
        return _block_means(frames, frames.shape[1] // height, frames.shape[2] // width)
    rows, columns = _overlaps(frames.shape[1], height), _overlaps(frames.shape[2], width)
    return rows @ frames.astype(np.float32) @ columns.T


def _block_means(frames: np.ndarray, down: int, across: int) -> np.ndarray:
    fits = frames.dtype == np.uint8 and down * across <= 256
    rows: np.ndarray = frames[:, ::down].astype(np.uint16 if fits else np.float32)
    for offset in range(1, down):
        rows += frames[:, offset::down]
    sums = reduce(np.add, rows.reshape(-1, across).T)  # long strided runs; sum(axis=1) is slower
    return sums.reshape(*rows.shape[:2], -1) / np.float32(down * across)


def _overlaps(old: int, new: int) -> np.ndarray:
    """The share that each old pixel has in each new one, as a (new, old) matrix."""
    covered = np.clip(np.arange(new + 1)[:, None] * old / new - np.arange(old), 0, 1)
    return (np.diff(covered, axis=0) * new / old).astype(np.float32)
