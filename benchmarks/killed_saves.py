"""Kills an overwriting `save_checkpoint` at random moments, with readers running.

It fails unless every read, and the folder after every kill, is wholly the old model or the new.

python benchmarks/killed_saves.py [--kills 200] [--readers 2] [--folder PARENT]
"""

import argparse
import collections
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

import glulam
from glulam.errors import GlulamError

HIDDEN, FFN, LAYERS, RANKS, MODELS = 256, 1024, 2, 4, 3
FORK = multiprocessing.get_context("fork")


def layers(seed):
    torch.manual_seed(seed)
    return [glulam.layers.GatedMLP(HIDDEN, FFN, "silu") for _ in range(LAYERS)]


def held(folder, models, layer):
    """The number of the model that a layer of the folder is, or what is wrong with it."""
    try:
        loaded = glulam.load_mlp(folder, layer).state_dict()
    except GlulamError:
        return "unreadable"
    for number, model in enumerate(models):
        if all(torch.equal(x, loaded[name]) for name, x in model[layer].state_dict().items()):
            return number
    return "mixed"


def read(folder, models, stop, results):
    counts = collections.Counter()
    while not stop.wait(random.uniform(0, 0.1)):  # saves wait for loads, so those must pause
        found = held(folder, models, random.randrange(LAYERS))
        counts[found if isinstance(found, str) else "whole"] += 1
    results.put(counts)


def save(model, folder, seconds=None):
    """Save in a child, which is killed after `seconds`. Returns whether it was still at work."""
    child = FORK.Process(target=glulam.save_checkpoint, args=(model, folder, RANKS))
    child.start()
    child.join(seconds)
    child.kill()
    child.join()
    if child.exitcode not in (0, -signal.SIGKILL):
        sys.exit("a save failed")
    return child.exitcode != 0


def kill_saves(folder, models, kills):
    """What the kills left. Their moments are drawn from about as long as a save takes."""
    start = time.perf_counter()
    save(models[0], folder)
    seconds, old, counts = time.perf_counter() - start, 0, collections.Counter()
    while counts.total() < kills:
        new = (old + 1) % MODELS
        was_killed = save(models[new], folder, random.uniform(0, seconds))
        seconds *= 1.02 if was_killed else 0.9  # so that some saves finish, and the end is reached
        found = {held(folder, models, layer) for layer in range(LAYERS)}
        kind = "old" if found == {old} else "new" if found == {new} else "broken"
        if was_killed or kind != "new":
            counts[kind if was_killed else "broken"] += 1
        if kind == "broken":
            save(models[new], folder)
        old = old if kind == "old" else new
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--readers", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="a folder on the file system to test")
    options = parser.parse_args()
    torch.set_num_threads(1)  # a forked child cannot use its parent's threads
    models, stop, results = [layers(seed) for seed in range(MODELS)], FORK.Event(), FORK.Queue()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        glulam.save_checkpoint(models[0], folder, RANKS)
        for _ in range(options.readers):
            FORK.Process(target=read, args=(folder, models, stop, results), daemon=True).start()
        left = kill_saves(folder, models, options.kills)
        stop.set()
        reads = sum(
            (results.get(timeout=60) for _ in range(options.readers)), collections.Counter()
        )
    print(
        f"{left.total()} kills left: {left['old']} old, {left['new']} new, {left['broken']} broken"
    )
    kinds = ", ".join(f"{reads[kind]} {kind}" for kind in ("whole", "mixed", "unreadable"))
    print(f"{reads.total()} reads: {kinds}")
    sys.exit("a model was lost" if left["broken"] or reads["whole"] < reads.total() else 0)
