"""Which timed case of the bundled suite runs the operation that a tracked case describes."""

from loaderbench.cases import Case

FLOOR = "against_reference.Headroom"  # its cases give the library's time over the reference's
STAGES = "dataloaders.Stages"  # its cases give the time of each stage of a batch
PARTS = "dataloaders.BatchParts"  # and its cases that of each part, under the default configuration
DEFAULT_BATCH = "dataloaders.DefaultConfig.time_load('batch')"
BATCH = "dataloaders.Steady.time_batch('multisession', 0)"
# The timed case of each operation whose distance from the reference library is measured.
OPERATIONS = {
    "batch": BATCH,
    "item": "dataloaders.Item.time_item(False)",
    "experiment": "interpolators.Experiment.time_interpolate(False)",
    "spikes": "interpolators.Spikes.time_interpolate",
    "time_interval": "interpolators.TimeInterval.time_interpolate(False)",
    "screen": "interpolators.Screen.time_interpolate('none', False)",
    "screen same_size": "interpolators.Screen.time_interpolate('same_size', False)",
    "screen quarter": "interpolators.Screen.time_interpolate('quarter', False)",
    "sequence nearest": "interpolators.Sequence.time_interpolate('nearest', 'memmap')",
    "sequence linear": "interpolators.Sequence.time_interpolate('linear', 'memmap')",
    "phase_shifted nearest": "interpolators.PhaseShifted.time_interpolate('nearest', 'memmap')",
    "phase_shifted linear": "interpolators.PhaseShifted.time_interpolate('linear', 'memmap')",
}


def timed_case_of(case: Case) -> str:
    """Return the name of the case that times the same operation, or "" if there is none."""
    if case.group == FLOOR:
        return OPERATIONS.get(case.label, "")
    return {STAGES: BATCH, PARTS: DEFAULT_BATCH}.get(case.group, "")
