"""The one place where time is read, so that a test can put a clock of its own here.

Import the module and call `clock.now()`. A name that is imported from here would keep the real
clock. These are the standard library's own functions, so a reading costs nothing extra.
"""

import time

now = time.perf_counter  # seconds, for measuring
now_ns = time.perf_counter_ns
monotonic = time.monotonic  # seconds, for deadlines
date = time.time  # seconds since 1970
thread_time = time.thread_time  # seconds for which this thread has had a core
thread_time_ns = time.thread_time_ns
process_time = time.process_time  # the same, for all threads of this process
sleep = time.sleep
