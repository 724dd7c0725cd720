"""The settings that a user gets without choosing any."""

from typing import Any


def _device(rate: float, chunk_size: int, normalization: str, **more: Any) -> dict[str, Any]:
    return {
        "sampling_rate": rate,
        "chunk_size": chunk_size,
        "offset": 0.0,
        "transforms": {"normalization": normalization},
        "interpolation": {"interpolation_mode": "nearest_neighbor"},
        **more,
    }


DEFAULT_CONFIG: dict[str, Any] = {
    "dataset": {
        "global_sampling_rate": None,
        "global_chunk_size": None,
        "cache_data": False,
        "modality_config": {
            "screen": _device(
                30,
                60,
                "normalize",
                sample_stride=1,
                include_blanks=True,
                valid_condition={"tier": "train"},
                interpolation={"rescale": False},
            ),
            "responses": _device(8, 16, "normalize_variance_only"),
            "eye_tracker": _device(30, 60, "normalize"),
            "treadmill": _device(30, 60, "normalize"),
        },
    },
    "dataloader": {"batch_size": 16, "shuffle": True, "num_workers": 2, "drop_last": True},
}
