FROM_A_THREAD = """
import multiprocessing, os, threading, time
from loaderbench import process

process.import_for_forks([])
ours, theirs = multiprocessing.Pipe()
child = multiprocessing.get_context("fork").Process(target=lambda: (theirs.send(0), theirs.recv()))
thread = threading.Thread(target=lambda: (child.start(), ours.recv()))
thread.start()
while os.path.exists(f"/proc/self/task/{thread.native_id}"):  # `join` returns a little earlier
    time.sleep(0.001)
ours.send(0)
child.join()
print(child.exitcode)
"""


def test_a_cases_child_outlives_the_thread_that_forked_it(python):
    """A Pool replaces its workers from a thread, and hangs if one is killed as that ends."""
    assert python("-c", FROM_A_THREAD).stdout == "0\n"
