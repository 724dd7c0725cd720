import torch

from loaderbench.loaders.buffers import Buffers


def test_memory_is_reused_when_its_last_view_goes_and_not_before():
    buffers = Buffers(pin=False)

    def take():
        return buffers.tensor(0, (4, 100), torch.uint8)

    view = take().fill_(7)[1:].numpy()
    other = take().fill_(9)
    assert (view == 7).all()
    del view
    decoy = torch.zeros(464, dtype=torch.uint8)  # would get the block, had it been freed
    assert (take() == 7).all()
    assert (other == 9).all()
    assert not decoy.any()


def test_a_block_that_is_too_small_is_replaced():
    buffers = Buffers(pin=False)
    buffers.tensor(0, (2,), torch.float32)
    assert buffers.tensor(0, (50, 50), torch.float64).fill_(1).sum() == 2500
