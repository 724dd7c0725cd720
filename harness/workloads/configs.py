"""The configuration that the dataset and loader workloads use, the same on every commit."""

from typing import Any

FRAMES = 60  # in a chunk: two seconds of video
PREFETCH = 2  # batches for each worker, as is torch's default


def devices(stride: int = 1) -> dict[str, Any]:
    """Return the modality_config of a session's devices. Chunks start `stride` frames apart."""

    def device(rate: int, chunk: int, **interpolation: Any) -> dict[str, Any]:
        return {
            "sampling_rate": rate,
            "chunk_size": chunk,
            "offset": 0,
            "transforms": {"normalization": "normalize"},
            "interpolation": interpolation,
        }

    selection = {
        "sample_stride": stride,
        "include_blanks": False,
        "valid_condition": {"tier": "train"},
    }
    return {
        "screen": device(30, FRAMES) | selection,
        "responses": device(8, 16, interpolation_mode="nearest_neighbor"),
        "eye_tracker": device(30, FRAMES, interpolation_mode="nearest_neighbor"),
        "treadmill": device(30, FRAMES, interpolation_mode="nearest_neighbor"),
    }


def training(
    *,
    workers: int = 0,
    batch_size: int = 4,
    cache_data: bool = False,
    shuffle: bool = True,
    stride: int = 1,
) -> dict[str, Any]:
    """Return a whole configuration, with the keys `dataset` and `dataloader`."""
    dataset = {
        "global_sampling_rate": None,
        "global_chunk_size": None,
        "modality_config": devices(stride),
    }
    dataloader = {
        "batch_size": batch_size,
        "shuffle": shuffle,
        "num_workers": workers,
        "drop_last": True,
    }
    return {
        "dataset": dataset | ({"cache_data": True} if cache_data else {}),
        "dataloader": dataloader | ({"prefetch_factor": PREFETCH} if workers else {}),
    }
