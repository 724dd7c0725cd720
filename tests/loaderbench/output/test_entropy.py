import random
from multiprocessing import get_context
from multiprocessing.synchronize import SemLock

from loaderbench.output.entropy import Entropy


def drawn():
    with Entropy(1):
        return random.Random().random(), SemLock._make_name()


def test_one_seed_repeats_random_numbers_but_not_the_names_of_semaphores():
    with get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        first, second = (pool.apply(drawn) for _ in range(2))
    assert first[0] == second[0]
    assert first[1] != second[1]
