"""Where the time of a batch goes under the configuration that the commit itself ships."""

import json
import tempfile

import harness
from harness.library import REFERENCE, Library, measured
from harness.workloads.data import SYNTHETIC

BATCHES = 16  # that are timed: enough for a steady mean, in a few seconds
WARMUP = 4  # batches before those, while the workers start
# The stages of each part but "rest", which has all other work on the batch.
STAGES = {
    "screen": ["screen"],
    "rescale": ["rescale"],
    "responses": ["responses"],
    "other_devices": ["other_devices"],
    "transforms": ["transform"],
    "stacking": ["batchify"],
    "handover": ["handover", "release"],
}
_WAITING = "wait", "unexplained", "start", "end"  # stages that are no work on a batch
# asv runs each part's case in a process of its own. Those forked from one server share this file,
# so that all parts come from the same batches.
_SHARED = tempfile.TemporaryFile("w+")  # noqa: SIM115


def part(name: str, library: str) -> float:
    """Return one part's mean seconds in a batch, in the "measured" or the "reference" library."""
    if not _SHARED.seek(0, 2):
        json.dump({"measured": _parts(measured()), "reference": _parts(REFERENCE)}, _SHARED)
    _SHARED.seek(0)
    return json.load(_SHARED)[library][name]


def _parts(library: Library) -> dict[str, float]:
    """Diagnose one loader, and divide the work on a batch, in all workers, among the parts."""
    config = measured().default_config()
    [folder] = SYNTHETIC.sessions(1, config)
    dataset = library.dataset(folder, config)
    for name, device in library.devices(dataset).items():
        stage = name if name in ("screen", "responses") else "other_devices"
        device.interpolate = harness.stage(stage)(device.interpolate)
        if hasattr(device, "rescale_frame"):
            device.rescale_frame = harness.stage("rescale")(device.rescale_frame)
    loader = library.session_loader(dataset, **config["dataloader"])
    stages = harness.diagnose(loader, n_batches=BATCHES, n_warmup=WARMUP).stages
    own = {name: stage.own for name, stage in stages.items() if name not in _WAITING}
    found = {part: sum(own.pop(name, 0.0) for name in names) for part, names in STAGES.items()}
    return found | {"rest": sum(own.values())}
