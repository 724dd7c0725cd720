DRAWN = """
import random
from multiprocessing.synchronize import SemLock
from loaderbench.output.entropy import Entropy

with Entropy(1):
    print(random.Random().random(), SemLock._make_name())
"""


def test_one_seed_repeats_random_numbers_but_not_the_names_of_semaphores(python):
    (number, name), (again, other) = (python("-c", DRAWN).stdout.split() for _ in range(2))
    assert number == again
    assert name != other
