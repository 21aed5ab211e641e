"""Eager work beside PyTorch: the hand-written training loop, `fit` without compiling, and prediction."""

import numpy as np
from harness import Task, compare, on_any_threads, ours
from networks import Job, our_fit, our_loop, our_model, per_step, torch_loops, torch_model

TARGETS = {
    Job((1, 5, 1), 1): 2.5,
    Job((1, 5, 1), 21): 2.5,
    Job((2, 2, 1), 1): 2.5,
    Job((8, 32, 32, 1), 32): 2.5,
    Job((64, 128, 10), 32, np.float32): 2.5,
    Job((784, 256, 10), 128, np.float32): 1,
    Job((13, 37, 19, 3), 23, adam=True): None,
    Job((64, 128, 10), 32, np.float32, classify=True): None,
}


def our_prediction(job):
    from tinygrad_bp import no_grad

    x, model = job.data()[0], our_model(job)

    def run():
        with no_grad():
            return model(x).data

    return Task(run, run)


def torch_prediction(job):
    import torch

    x, model = job.data()[0], torch_model(job)

    def run():
        with torch.inference_mode():
            return model(torch.from_numpy(x)).numpy()

    return Task(run, run)


def rows():
    for job, target in TARGETS.items():
        name = f"Plain loop, per step: {job}"
        yield compare(name, ours(our_loop, job), *torch_loops(job), target=target)

    for job, epochs in ((Job((1, 5, 1), 1), 20), (Job((1, 5, 1), 21, batches=1), 200)):
        us = ours(per_step, our_fit, job, epochs, False)
        yield compare(f"Eager fit, per step: {job}", us, *torch_loops(job))

    for count in (1, 1_000_000):
        job, name = Job((8, 32, 32, 1), count, batches=1), f"Predict {count:,} row{'s' * (count > 1)}"
        peers = on_any_threads("PyTorch", torch_prediction, job)
        yield compare(f"{name}: 8-32-32-1", ours(our_prediction, job), *peers)
