"""Finds in the interpreter what would go wrong on a GPU, where programs run at once and memory has no slack.

Every load and store must lie within one of the launch's arguments. No element may be stored twice, or loaded by any
program but the one that stores it, or by that one afterwards, since another of its threads may do the loading.
"""

import numpy as np


def check_launch(arguments, accesses):
    """Each access is its program, whether it is a store, and its addresses."""
    spans = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in arguments if hasattr(x, "data_ptr")]
    for program, _, addresses in accesses:
        low, high = addresses.min(), addresses.max()
        assert any(start <= low and high < end for start, end in spans), f"program {program} is out of bounds"
    stores = [(time, program, at) for time, (program, is_store, at) in enumerate(accesses) if is_store]
    if not stores:
        return
    times, programs, parts = zip(*stores, strict=True)
    order = np.argsort(stored := np.concatenate(parts), kind="stable")
    stored = stored[order]
    times, programs = (np.repeat(each, [len(part) for part in parts])[order] for each in (times, programs))
    assert np.diff(stored).all(), "an element is stored twice"
    for time, (program, is_store, addresses) in enumerate(accesses):
        if not is_store:
            found = np.searchsorted(stored, addresses) % len(stored)
            found = found[stored[found] == addresses]
            assert (programs[found] == program).all(), f"program {program} loads what another stores"
            assert (times[found] > time).all(), f"program {program} loads what it has stored"


def watch(monkeypatch):
    from triton.runtime import interpreter

    builder, accesses = interpreter.interpreter_builder, []
    load, store, run = builder.create_masked_load, builder.create_masked_store, interpreter.GridExecutor.__call__

    def note(is_store, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            accesses.append((builder.grid_idx[0], is_store, addresses))

    def noted_load(pointers, mask, *rest):
        note(False, pointers, mask)
        return load(pointers, mask, *rest)

    def noted_store(pointers, value, mask, *rest):
        note(True, pointers, mask)
        return store(pointers, value, mask, *rest)

    def checked_run(self, *arguments, **options):
        accesses.clear()
        run(self, *arguments, **options)
        check_launch(arguments, accesses)

    monkeypatch.setattr(builder, "create_masked_load", noted_load)
    monkeypatch.setattr(builder, "create_masked_store", noted_store)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", checked_run)
