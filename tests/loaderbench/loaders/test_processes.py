"""harness.DataLoader gives what torch's DataLoader gives, and a batch that is kept stays whole."""

import copy
import functools
import gc
import inspect
import multiprocessing
import os
import random
import resource
import signal
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

import harness
from loaderbench.batches import digest, leaves
from loaderbench.loaders import processes
from loaderbench.loaders.blocks import OLDEST

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
LARGE = 96, 128
Pair = namedtuple("Pair", "image label")


class Image(torch.Tensor):
    """A subclass, as torchvision's images are."""


@dataclass
class Record:
    values: object
    name: str


def noise(*shape):
    """From all three global generators."""
    return torch.rand(shape) + random.random() + np.random.rand()


class Cached:
    """Items that the worker keeps and changes in place, and rows of a table that it keeps."""

    def __init__(self):
        self.items, self.table = {}, torch.arange(400.0).view(40, 10).clone()

    def __call__(self, index):
        if index not in self.items:
            self.items[index] = noise(*LARGE), noise(3), noise(*LARGE).numpy().copy()
        for value in self.items[index]:
            value += 1
        return *self.items[index], self.table[index]


ITEMS = {
    "cached": Cached(),
    "arrays": lambda i: (np.random.rand(*LARGE), [np.random.rand(*LARGE).astype("f4", order="F")]),
    "clip": lambda i: np.random.rand(256, 256),  # two fill memory that the consumer recycles
    "channels last": lambda i: noise(64, 64, 3).permute(2, 0, 1),
    "number": lambda i: i + np.random.rand(),
    "small": lambda i: (noise(3), i),
    "large": lambda i: noise(*LARGE),
    "nested": lambda i: {
        "pair": Pair(noise(*LARGE).T, i),
        "more": [noise(*LARGE).numpy(), noise(2).half(), f"item {i}"],
        "kinds": (noise(*LARGE).bfloat16(), noise(*LARGE) > 1, torch.empty(0, 3)),
    },
    "subclass": lambda i: noise(*LARGE).as_subclass(Image),
    "ragged": lambda i: noise(1 + 37 * i % 90, 300),
}


def overlapping(items):
    whole = noise(len(items), 9000)
    return {"x": whole[:, :-1], "y": whole[:, 1:], "again": whole, "column": whole.clone()[:, 5]}


def unusual(items):
    values = noise(*LARGE)
    return Record([values.to_sparse(), values.clone().requires_grad_(), values.numpy()], "odd")


def cropped(items):
    whole = default_collate([noise(*LARGE) for _ in items])
    return whole[:, 3:5, 7:9], noise(*LARGE)[40:42, 9:11], noise(4)[1:].expand(2, 3)


def arrays(items):
    found = []
    for values in noise(8, 30, 40).numpy(), noise(2, 3, 4).numpy():
        read_only = values.copy()
        read_only.flags.writeable = False
        found += [values, values, values[1:], values.T, values.transpose(1, 0, 2), values[::-1]]
        found += [read_only, values.astype(">f4"), np.broadcast_to(values, (2, *values.shape))]
    return found


def padded(items):
    return torch.nn.utils.rnn.pad_sequence([noise(1 + 17 * len(repr(x)) % 50, 400) for x in items])


COLLATES = {
    "list": list,
    "overlapping": overlapping,
    "unusual": unusual,
    "padded": padded,
    "cropped": cropped,
    "arrays": arrays,
    "twice": lambda items: [default_collate([noise(*LARGE) for _ in items]) for _ in "ab"],
}


class Items:
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __iter__(self):
        info = data.get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        return map(self.make, range(first, self.count + 3 * first, step))


def frozen(batch):
    """A copy of all that a caller can see of a batch, in a form that == compares."""
    found = []
    for keys, leaf in leaves(batch):
        if torch.is_tensor(leaf):
            leaf = type(leaf), leaf.layout, leaf.requires_grad, place_of(leaf), digest(leaf)
        elif isinstance(leaf, np.ndarray):
            leaf = leaf.dtype, leaf.shape, leaf.strides, leaf.flags.writeable, digest(leaf)
        found.append((keys, leaf))
    return type(batch), found


def place_of(tensor):
    if tensor.layout != torch.strided:
        return None
    storage = tensor.untyped_storage()
    return tensor.stride(), tensor.storage_offset(), storage.nbytes(), storage.resizable()


def write_into(batch):
    """Change every value in place, so that it shows in all that share its memory."""
    for _, leaf in leaves(batch):
        if torch.is_tensor(leaf) and leaf.layout == torch.strided and leaf.numel():
            leaf.detach()[(0,) * leaf.ndim] += True
        elif isinstance(leaf, np.ndarray) and leaf.flags.writeable:
            leaf[(0,) * leaf.ndim] += 1


def write_after_a_fork(batch):
    child = multiprocessing.get_context("fork").Process(target=write_into, args=(batch,))
    child.start()
    child.join()
    assert child.exitcode == 0


def training(kind, dataset, arguments, own_generator=False, first_epoch=None):
    """Three epochs, with draws and writes in between. Every third batch is kept to the end."""
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    generator = torch.Generator().manual_seed(2) if own_generator else None
    loader, seen, kept = kind(copy.deepcopy(dataset), generator=generator, **arguments), [], []
    for epoch in range(3):
        for number, batch in enumerate(loader):
            write_into(batch)
            if (epoch, number) == (1, 0):
                write_after_a_fork(batch)
            seen.append((frozen(batch), float(noise())))
            if number % 3 == 0:
                kept.append(batch)
            if (epoch, number) == (0, first_epoch):
                break
    write_after_a_fork(kept)
    return seen, list(map(frozen, kept)), float(noise())


@st.composite
def loaders(draw):
    item = draw(st.sampled_from(list(ITEMS)))
    kind = draw(st.sampled_from([Items, Items, Stream]))
    arguments = {"num_workers": draw(st.sampled_from([2, 1, 3, 0]))}
    arguments["batch_size"] = draw(st.sampled_from([2, 1, 5, None]))
    if arguments["batch_size"]:
        arguments["drop_last"] = draw(st.booleans())
        collates = [*COLLATES.values(), *([] if item == "ragged" else [None] * 5)]
        collates += [np.stack] * 5 if item == "clip" else []
        arguments["collate_fn"] = draw(st.sampled_from(collates))
    if kind is Items:
        arguments["shuffle"] = draw(st.booleans())
    if arguments["num_workers"]:
        arguments["persistent_workers"] = draw(st.booleans())
        arguments["prefetch_factor"] = draw(st.integers(1, 3))
    return kind(draw(st.integers(1, 30)), ITEMS[item]), arguments


ONE_PERSISTENT = {"batch_size": 2, "num_workers": 1, "persistent_workers": True}


@settings(max_examples=int(os.environ.get("LOADER_EXAMPLES", 25)))
@given(loaders(), st.booleans(), st.sampled_from([None, 0, 2]))
@example((Items(4, Cached()), {**ONE_PERSISTENT, "collate_fn": list}), False, None)
@example((Items(4, ITEMS["small"]), {**ONE_PERSISTENT, "collate_fn": arrays}), False, None)
@example((Items(4, ITEMS["small"]), {**ONE_PERSISTENT, "collate_fn": cropped}), False, None)
@example((Items(12, ITEMS["clip"]), {**ONE_PERSISTENT, "collate_fn": np.stack}), False, None)
def test_one_seed_gives_torchs_values_strides_and_owners(loader, own_generator, first_epoch):
    if loader[1].get("persistent_workers"):
        first_epoch = None  # what workers have drawn by a break depends on their timing
    ours, torchs = (
        training(kind, *loader, own_generator, first_epoch)
        for kind in (harness.DataLoader, data.DataLoader)
    )
    assert ours == torchs


SPAWNED = """
import sys, torch, harness
class Noise:
    def __len__(self): return 24
    def __getitem__(self, index): return torch.rand(96, 128), index
if __name__ == "__main__":
    def epochs(kind, method):
        torch.manual_seed(0)
        loader = kind(Noise(), 2, True, num_workers=1, persistent_workers=True,
                      multiprocessing_context=method)
        return [(x.is_shared(), x.sum().item(), y.tolist()) for _ in "ab" for x, y in loader]
    ours = epochs(harness.DataLoader, sys.argv[1])
    torchs = epochs(torch.utils.data.DataLoader, "fork")  # its seeds are the same by any method
    assert [batch[1:] for batch in ours] == [batch[1:] for batch in torchs]
    assert not any(batch[0] for batch in ours), "they came through torch's shared memory"
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_give_torchs_batches(method, tmp_path, python):
    (tmp_path / "train.py").write_text(SPAWNED)
    done = python(tmp_path / "train.py", method, torch=True)
    assert done.returncode == 0, done.stderr


def filled(index):
    return torch.full(LARGE, float(index))


def blocks_in(pid="self"):
    """The blocks that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:batch" in line}


def shared_after_a_view(batch):
    view = batch.numpy()
    batch.share_memory_()
    return batch, view


@pytest.mark.parametrize(
    "keep",
    [
        lambda b: b[1, 3:5],
        lambda b: b.numpy()[1:],
        lambda b: memoryview(b.numpy()),
        torch.from_dlpack,
        lambda b: b.untyped_storage(),
        lambda b: (torch.ones(1, requires_grad=True) * b).grad_fn,
        shared_after_a_view,
    ],
    ids=["view", "numpy", "buffer", "dlpack", "storage", "autograd", "moved"],
)
def test_what_the_consumer_keeps_is_never_overwritten(keep):
    def content(kept):
        if isinstance(kept, torch.UntypedStorage):
            return torch.empty(0).set_(kept)
        return kept[1] if isinstance(kept, tuple) else getattr(kept, "_saved_other", kept)

    held = {}
    for number, batch in enumerate(harness.DataLoader(Items(120, filled), 2, num_workers=2)):
        if number % 5 == 0:
            held[number] = keep(batch)
    gc.collect()
    for number, kept in held.items():
        expected = keep(torch.stack([filled(2 * number), filled(2 * number + 1)]).share_memory_())
        assert np.array_equal(content(kept), content(expected))


@pytest.mark.parametrize(
    "keep", [lambda b: b[1:][0], memoryview, torch.from_numpy], ids=["view", "buffer", "tensor"]
)
def test_an_arrays_memory_is_used_again_but_not_while_it_is_kept(keep):
    clips = Items(24, lambda index: np.full((256, 256), float(index)))
    held, addresses = {}, set()
    for number, batch in enumerate(
        harness.DataLoader(clips, 2, num_workers=1, collate_fn=np.stack)
    ):
        addresses.add(batch.ctypes.data)
        if number % 5 == 0:
            held[number] = keep(batch)
    assert len(addresses) <= len(held) + 2
    for number, kept in held.items():
        assert np.array_equal(kept, keep(np.stack([clips[2 * number], clips[2 * number + 1]])))


def test_a_forked_child_and_its_parent_each_keep_a_batch_that_the_other_drops():
    batches = iter(harness.DataLoader(Items(60, filled), num_workers=1))
    held = {"child": next(batches), "parent": next(batches)}
    context = multiprocessing.get_context("fork")
    dropped, loaded = context.Event(), context.Event()

    def child():
        del held["parent"]
        dropped.set()
        loaded.wait(60)
        os._exit(int(held["child"].any()))

    (process := context.Process(target=child)).start()
    del held["child"]
    assert dropped.wait(60)
    assert sum(1 for _ in batches) == 58
    loaded.set()
    process.join(60)
    assert process.exitcode == 0
    assert (held["parent"] == 1).all()


@pytest.mark.parametrize("shape", [LARGE, (3,)])
def test_a_batch_that_a_worker_keeps_is_shared_with_it_as_in_torch(shape):
    def epochs(kind):
        first = {}

        def collate(indices):
            new = default_collate([torch.full(shape, float(index)) for index in indices])
            return new, first.setdefault("batch", new)

        loader = kind(range(3 * OLDEST), num_workers=1, collate_fn=collate, persistent_workers=True)
        return [(float(new.mean()), float(old.add_(1).mean())) for _ in "ab" for new, old in loader]

    assert epochs(harness.DataLoader) == epochs(data.DataLoader)


@pytest.mark.parametrize("shape", [LARGE, (3,)])
@pytest.mark.parametrize("convert", [torch.clone, lambda tensor: tensor.numpy()])
def test_batches_that_pass_through_a_second_loader_have_torchs_owners(convert, shape):
    def epochs(kind):
        ones = Items(3, lambda _: convert(torch.ones(shape)))
        cache = list(kind(ones, None, num_workers=1, collate_fn=lambda item: item))

        def augmented(index):
            cache[index] += 1
            return cache[index]

        for _ in "ab":
            for batch in kind(Items(3, augmented), None, num_workers=1, collate_fn=lambda x: x):
                batch *= 2
        return frozen(cache)

    assert epochs(harness.DataLoader) == epochs(data.DataLoader)


def test_a_storage_that_a_worker_keeps_without_a_tensor_is_shared_with_it():
    storage = torch.zeros(4).untyped_storage()
    items = Items(1, lambda _: torch.empty(0).set_(storage))
    loader = harness.DataLoader(items, None, num_workers=1, persistent_workers=True)
    assert [float(batch.add_(1).mean()) for _ in "ab" for batch in loader] == [1, 2]


def test_a_python_without_memfd_create_uses_blocks_too(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as conda's
    before = blocks_in()
    kept = list(harness.DataLoader(Items(2, filled), num_workers=1))
    assert len(blocks_in() - before) == len(kept)


def test_any_other_process_of_the_context_sends_at_once():
    context = harness.DataLoader(range(1), num_workers=1).multiprocessing_context
    queue = context.Queue()
    (process := context.Process(target=queue.put, args=("hello",))).start()
    assert queue.get(timeout=60) == "hello"
    process.join()


@pytest.mark.parametrize("collate", [None, list, padded])
def test_memory_is_used_again_and_goes_with_the_epoch(collate):
    before, counts, all_blocks = blocks_in(), [], set()
    for _ in harness.DataLoader(Items(600, filled), 2, num_workers=2, collate_fn=collate):
        blocks = blocks_in() - before
        counts.append(len(blocks))
        all_blocks |= blocks
    del _
    assert 0 < max(counts) <= 24
    assert len(all_blocks) < 150  # for 300 batches
    assert blocks_in() <= before


def test_keeping_only_the_labels_keeps_no_images_and_many_batches_need_no_open_files():
    before = blocks_in()
    loader = harness.DataLoader(Items(300, lambda i: (filled(i), i)), num_workers=1)
    labels = [label for _, label in loader]
    assert len(labels) == 300
    assert blocks_in() <= before
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 80, limits[1]))
    try:
        assert [int(x.mean()) for x, _ in list(loader)] == list(range(300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_persistent_worker_lets_go_of_batches_that_were_kept():
    loader = harness.DataLoader(Items(100, filled), num_workers=1, persistent_workers=True)
    kept = list(loader)
    [worker] = loader._iterator._workers
    assert len(blocks_in(worker.pid) & blocks_in()) <= OLDEST + 3 < len(kept)


def shm_names(pid):
    links = (os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir())
    text = " ".join(links) + Path(f"/proc/{pid}/maps").read_text()
    return {word for word in text.split() if word.startswith("/dev/shm/torch")}


@pytest.mark.parametrize("collate", [None, *COLLATES.values()])
@pytest.mark.parametrize("item", ["nested", "subclass"])
def test_nothing_is_put_into_dev_shm(item, collate):
    before = shm_names("self")
    kept = list(harness.DataLoader(Items(4, ITEMS[item]), 2, num_workers=1, collate_fn=collate))
    assert len(kept) == 2
    assert shm_names("self") <= before


def fails(index):
    if index == 2:
        raise KeyError("no such item")
    return filled(index)


@pytest.mark.parametrize(
    "make, arguments",
    [
        (fails, {}),
        (ITEMS["ragged"], {"batch_size": 2}),
        (lambda i: filled(i).requires_grad_(), {}),
        (lambda i: filled(i).double() if i % 2 else filled(i), {"batch_size": 2}),
        (lambda i: filled(i) if i % 2 else filled(i).long(), {"batch_size": 2}),
        (lambda i: filled(i).to_sparse(), {}),
        (lambda i: None, {}),
        (filled, {"worker_init_fn": lambda number: 1 / number}),
    ],
)
def test_errors_and_mixed_types_act_as_in_torch(make, arguments):
    def outcomes(kind):
        torch.manual_seed(0)
        batches, found = iter(kind(Items(4, make), num_workers=1, **arguments)), []
        for _ in range(1 if "worker_init_fn" in arguments else len(batches)):
            try:
                found.append(frozen(next(batches)))
            except Exception as error:
                found.append((type(error), str(error).replace("\\n", "\n").strip().split("\n")[-1]))
        batches._shutdown_workers()  # the error's traceback keeps it alive
        return found

    assert outcomes(harness.DataLoader) == outcomes(data.DataLoader)


def test_a_stuck_worker_times_out():
    release = multiprocessing.Event()
    stuck = Items(1, lambda _: release.wait(60))
    batches = iter(harness.DataLoader(stuck, num_workers=1, timeout=0.05))
    with pytest.raises(RuntimeError, match="timed out after 0.05 seconds"):
        next(batches)
    release.set()
    batches._shutdown_workers()


def test_a_dead_worker_is_an_error_and_its_batches_stay_whole(monkeypatch):
    monkeypatch.setattr(data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1)  # seconds, in place of 5
    batches = iter(harness.DataLoader(Items(99, filled), num_workers=1))
    kept = [next(batches) for _ in range(3)]
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        os.kill(batches._workers[0].pid, signal.SIGKILL)
        batches._workers[0].join()  # while it dies, torch passes on a broken connection's error
        list(batches)
    assert [float(batch.mean()) for batch in kept] == [0, 1, 2]


def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_hang():
    loader = harness.DataLoader(range(2), num_workers=1, collate_fn=lambda _: (n for n in "ab"))
    batches = iter(loader)
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        next(batches)


def test_it_is_torchs_class_with_torchs_arguments():
    assert issubclass(harness.DataLoader, data.DataLoader)
    assert inspect.signature(harness.DataLoader) == inspect.signature(data.DataLoader)
    assert harness.DataLoader(range(4), num_workers=1).collate_fn is default_collate


def test_a_loader_that_is_rebuilt_from_its_attributes_keeps_its_memory():
    ours = harness.DataLoader(Items(2, filled), num_workers=1)
    for kind in data.DataLoader, harness.DataLoader:
        rebuilt = kind(
            ours.dataset, num_workers=1, multiprocessing_context=ours.multiprocessing_context
        )
        assert not next(iter(rebuilt)).is_shared()


def test_on_an_unknown_torch_it_is_plain_torch(monkeypatch):
    monkeypatch.setattr(processes, "KNOWN_TORCH", ((1, 0), (1, 1)))
    loader = harness.DataLoader(Items(2, filled), num_workers=1)
    assert loader.multiprocessing_context is None
    assert next(iter(loader)).is_shared()
    assert "plain torch" in repr(loader)


ROWS = np.arange(60).reshape(20, 3)


@pytest.fixture(autouse=True)
def gather_even_a_few_rows(monkeypatch):
    monkeypatch.setattr("loaderbench.loaders.rows.FEWEST_ROWS", 1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [harness.DataLoader, harness.ThreadedDataLoader])
@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(torch.tensor(ROWS).T.contiguous().T, torch.arange(20.0).half()),
        Subset(
            Subset(TensorDataset(torch.tensor(ROWS)), [9, -1, 3, 3, 7]), torch.tensor([4, 1, 2])
        ),
        torch.tensor(ROWS) > 7,
        Subset(ROWS.astype(np.uint8), range(3, 17)),
        ROWS[::-1, 0].astype(np.float32),
        np.asfortranarray(ROWS),
        torch.tensor(ROWS).view(20, 3, 1, 1),
        Subset(torch.tensor(ROWS).T.contiguous().T, [-1, 2, -3, 4, 5]),
    ],
)
def test_rows_in_memory_are_gathered_at_once_and_equal_torchs(dataset, kind, workers, monkeypatch):
    def epoch(kind):
        torch.manual_seed(0)
        return list(kind(dataset, 4, shuffle=True, num_workers=workers))

    expected = epoch(data.DataLoader)
    monkeypatch.setattr("torch.stack", None)  # which rows that came one at a time would need
    torch.testing.assert_close(epoch(kind), expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [harness.DataLoader, harness.ThreadedDataLoader])
@pytest.mark.parametrize("shape", [(4, 5, 3), (4, 5, 1), (80, 80, 3)])
def test_images_with_channels_last_get_torchs_strides(shape, kind, workers):
    images = torch.zeros(5, *shape).permute(0, 3, 1, 2)
    ours, torchs = (list(each(images, 2, num_workers=workers)) for each in (kind, data.DataLoader))
    torch.testing.assert_close(ours, torchs, check_stride=True)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [harness.DataLoader, harness.ThreadedDataLoader])
@pytest.mark.parametrize(
    "owner, name",
    [
        (TensorDataset, "__getitem__"),
        (Subset, "__getitems__"),
        (torch.Tensor, "__getitem__"),
        (data._utils.collate, "collate"),
        (data._utils.collate.default_collate_fn_map, torch.Tensor),
    ],
)
def test_a_patch_of_torch_is_never_skipped(owner, name, kind, workers, monkeypatch):
    is_table = isinstance(owner, dict)
    original = owner[name] if is_table else getattr(owner, name)

    @functools.wraps(original)
    def twice(*args, **kwargs):
        return original(*args, **kwargs) * 2

    (monkeypatch.setitem if is_table else monkeypatch.setattr)(owner, name, twice)
    dataset = Subset(TensorDataset(torch.tensor(ROWS)), [1, 2, 3])
    ours, torchs = (list(each(dataset, 2, num_workers=workers)) for each in (kind, data.DataLoader))
    monkeypatch.undo()
    torch.testing.assert_close(ours, torchs)


def test_a_dataset_that_is_changed_during_an_epoch_is_read_as_it_is_then():
    dataset = TensorDataset(torch.arange(4))
    batches = iter(harness.DataLoader(dataset, 2))
    next(batches)
    dataset.tensors = (["a", "b", "c", "d"],)
    assert next(batches) == [("c", "d")]


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_indices_that_are_masks_to_torch_are_not_taken_for_numbers():
    dataset, masks = torch.tensor(ROWS), torch.ones(2, dtype=torch.uint8)
    ours, torchs = (
        list(kind(dataset, 2, sampler=masks)) for kind in (harness.DataLoader, data.DataLoader)
    )
    torch.testing.assert_close(ours, torchs)
    with pytest.raises(RuntimeError, match="equal size"):
        list(harness.DataLoader(dataset, 2, sampler=[True, 2]))


def test_a_subclass_sees_itself_and_its_own_dataset():
    seen = []

    class Mine(harness.DataLoader):
        @property
        def _index_sampler(self):
            seen.append((self, self.dataset, self.collate_fn))
            return super()._index_sampler

    loader = Mine(TensorDataset(torch.arange(4)), 2)
    list(loader)
    assert set(seen) == {(loader, loader.dataset, default_collate)}


def test_a_subclass_is_never_gathered_and_a_bad_index_gives_torchs_error():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    assert next(iter(harness.DataLoader(Doubled(torch.arange(2)), 2))).tolist() == [0, 2]
    with pytest.raises(IndexError, match="index 25 is out of bounds"):
        list(harness.DataLoader(ROWS, 2, sampler=[1, 25]))
