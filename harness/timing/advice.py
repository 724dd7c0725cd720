"""A diagnosis in plain words, with what to try."""

from harness.timing.attribution import STARVED, Stage

_ADVICE = {
    "fetch": 'Put harness.stage("name") around the parts of __getitem__ to see which it is.',
    "read": "Read less for each item, memory-map or cache the data, or move it to a local disk.",
    "decode": "Store the data smaller or already decoded, or use a faster decoder.",
    "transform": "Do fixed transforms once, ahead of training, and the rest on the whole batch, "
    "on the GPU if there is one.",
    "batchify": "Keep items in a small dtype until they are on the device, and simplify "
    "collate_fn. harness.ThreadedDataLoader copies items into reused buffers.",
    "handover": "Return a few large tensors, not NumPy arrays or many small objects, or use "
    "harness.ThreadedDataLoader, which hands nothing over.",
    "pin": "Send fewer bytes, or try pin_memory=False.",
    "transfer": "Pin the batches and send a small dtype, to convert on the device.",
    "release": "Batches are so large that freeing them is slow: keep them in a smaller dtype, or "
    "use harness.ThreadedDataLoader, which reuses their memory.",
    "unexplained": "It is in the sampler or in code with no timer: "
    'put harness.stage("name") around the suspects.',
}


def verdict(stages: dict[str, Stage], worst: str, workers: int, cores: int) -> str:
    wait, stage, around = stages["wait"].mean, stages[worst], _outwards(stages, worst)
    loop = wait + stages["step"].mean if "step" in stages else wait
    what = "time that no stage explains" if worst == "unexplained" else worst
    if stage.own < 0.99 * stage.mean:
        what += " (outside the stages in it)"
    words = [f"The largest cost is {what}, at {stage.own * 1e3:.3g} ms a batch."]
    if "step" in stages:
        words.insert(0, f"The step waits for data {wait / loop:.0%} of the time.")
        words.append(f"With free loading, the loop would be {_gain(loop, wait)}.")
    else:
        words.insert(0, "With no step, all of the time is spent waiting for data.")
        words.append(f"Without it, loading would at best be {_gain(loop, stage.cost)}.")

    if wait < STARVED * loop:
        return " ".join([*words, "The loader keeps up: look at the step."])
    if "step" in around:
        words.append("Look at the step first.")
    else:
        known = next((name for name in around if name in _ADVICE), "fetch")
        own_name = known == "fetch" and worst not in ("fetch", "prefetch")
        words.append(f"Make {worst} cheaper, or cache it." if own_name else _ADVICE[known])
    if "fetch" in stages and "prefetch" in around:
        if workers < cores:
            words.append(f"Try more workers: there are {workers}, on {cores} cores.")
        else:
            words.append(
                f"There are {workers} workers on {cores} cores, so more will help only if they "
                "wait on storage."
            )
    return " ".join(words)


def _gain(loop: float, saved: float) -> str:
    if saved > 0.99 * loop:
        return "100 times as fast or more"
    return f"{loop / (loop - saved):.2f} times as fast"


def _outwards(stages: dict[str, Stage], name: str) -> list[str]:
    parent = stages[name].parent
    return [name, *(_outwards(stages, parent) if parent else [])]
