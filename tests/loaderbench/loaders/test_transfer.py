from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from loaderbench.loaders.transfer import can_copy_ahead, on_device, one_ahead

Pair = namedtuple("Pair", "x name")


@dataclass(frozen=True, slots=True)
class Record:
    xs: list


class Plain:
    def __init__(self, x):
        self.x = x


def test_tensors_move_however_they_are_nested_and_the_original_stays():
    x = torch.ones(2)
    batch = OrderedDict(
        a=[(x, None)],
        b=Pair(x, "text"),
        c=Record([Plain(x)]),
        d=MappingProxyType({"x": x}),
        e=pack_sequence([x]),
    )
    (moved,) = on_device([batch], torch.device("meta"))
    tensors = moved["a"][0][0], moved["b"].x, moved["c"].xs[0].x, moved["d"]["x"], moved["e"].data
    assert all(tensor.is_meta for tensor in tensors)
    assert [type(v) for v in (moved, *moved.values())] == [
        type(v) for v in (batch, *batch.values())
    ]
    assert moved["b"].name == "text"
    assert moved["e"].batch_sizes.is_cpu
    assert batch["a"][0][0] is x
    assert batch["c"].xs[0].x is x


def test_reading_ahead_keeps_an_error_in_its_turn():
    begun = []
    values = one_ahead(begun.append(n) or 6 // n for n in (3, 2, 0))
    assert (next(values), begun) == (2, [3, 2])
    assert next(values) == 3
    with pytest.raises(ZeroDivisionError):
        next(values)
    assert list(one_ahead(iter([None, 1]))) == [None, 1]


@pytest.mark.filterwarnings("ignore")  # some of these kinds are new to torch, and some are old
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8),
    ],
)
def test_a_kind_of_tensor_that_lacks_record_stream_is_not_copied_ahead(convert):
    assert can_copy_ahead(torch.eye(2))
    assert not can_copy_ahead(convert(torch.eye(2)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_batch_that_queued_kernels_still_read_is_not_overwritten():
    batches = ({"x": torch.full((1 << 20,), float(n))} for n in range(30))
    means = []
    for batch in on_device(batches, torch.device("cuda", 0)):
        assert batch["x"].is_cuda
        torch.cuda._sleep(10_000_000)  # the GPU falls behind the copies
        means.append(batch["x"].double().mean())
    assert torch.stack(means).tolist() == list(range(30))
