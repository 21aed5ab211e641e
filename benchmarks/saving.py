"""Saving and loading a model, beside torch.save and torch.load."""

import os
import tempfile
from pathlib import Path

import numpy as np
from harness import Contestant, Task, compare, on_any_threads, ours
from networks import Job, our_model, torch_model


def our_file(job, path, loading):
    from tinygrad_bp import load, save

    model = our_model(job)
    save(model, path)
    return Task((lambda: load(path, model)) if loading else (lambda: save(model, path)))


def torch_save(job, path, atomically):
    import torch

    model, draft = torch_model(job), path.with_suffix(".draft")

    def safely():
        """What bp.save promises: the old file stays until the new one is on the disk."""
        with open(draft, "wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    return Task(safely if atomically else lambda: torch.save(model.state_dict(), path))


def torch_load(job, path, mmap):
    import torch

    model = torch_model(job)
    torch.save(model.state_dict(), path)
    return Task(lambda: model.load_state_dict(torch.load(path, mmap=mmap)))


def rows():
    with tempfile.TemporaryDirectory() as folder:
        npz, pt = Path(folder, "net.npz"), Path(folder, "net.pt")
        for sizes in ((8, 32, 32, 1), (784, 2048, 2048, 10)):
            job, name = Job(sizes, 1, np.float32), "-".join(map(str, sizes))
            for atomically in (False, True):
                us, peer = (
                    ours(our_file, job, npz, False),
                    Contestant("PyTorch", torch_save, job, pt, atomically),
                )
                yield compare(f"Save {name}{', atomically' * atomically}", us, peer)
            peers = on_any_threads("PyTorch", torch_load, job, pt, False)
            peers += on_any_threads("PyTorch, mmap", torch_load, job, pt, True)
            yield compare(f"Load {name}", ours(our_file, job, npz, True), *peers)
