"""Cases of the bundled suite, and places in the bundled library at which to plant a fault."""

from loaderbench.gate import answer
from loaderbench.gate.answer.render import markdown

NEAREST = "interpolators.Sequence.time_interpolate('nearest', 'memmap')"
LINEAR = "interpolators.Sequence.time_interpolate('linear', 'memmap')"
SHIFTED = "interpolators.PhaseShifted.time_interpolate('linear', 'memmap')"
SCREEN = "interpolators.Screen.time_interpolate('none', False)"
INTERVAL = "interpolators.TimeInterval.time_interpolate(True)"
SPIKES = "interpolators.Spikes.time_interpolate"
ITEM = "dataloaders.Item.time_item(False)"
WORKERS = "dataloaders.Steady.time_batch('multi_epoch', 2)"
SESSIONS = "dataloaders.Steady.time_batch('multisession', 0)"
EPOCH_END = "dataloaders.EpochEnd.track_errors('multisession')"

GET_ITEM = "        start = round(self._starts[index] * self._ticks)\n"
READ = '        stored = np.load(self.path, mmap_mode="r")\n'
LABELS = "        out = np.zeros((len(times), len(self._labels)), bool)\n"
ITERATOR = "        self.iterator = super().__iter__()\n"
ROOM = "        self.room = torch.empty(10**8, dtype=torch.uint8).share_memory_()\n"
KEEP = "self.__dict__.setdefault('kept', []).append"
IN_WORKER = "torch.utils.data.get_worker_info()"


def before(line, planted):
    return line, f"        {planted}\n{line}"


def stopped(gate, name, kind):
    """Holds a comparison with no timing to stopping the case, and returns what it says of it."""
    result = gate.compare("HEAD", None, [name], timing=False)
    assert kind in result.cases[0].worse, markdown(result)
    assert result.exit_code() == 1, markdown(result)
    assert answer.of(result).startswith("Do not merge")
    assert f"{kind}:{name}" in answer.of(result)
    return "\n".join(answer.details(result.cases[0]))
