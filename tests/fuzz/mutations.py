"""Random changes to bytes, and to trees of dicts, lists, plain objects and arrays."""

import copy
import math
from collections import defaultdict

import numpy as np

SMALL = [-3, -2, -1, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 16, 17]
LARGE = [sign * 2**bits + step for bits in (7, 8, 12, 16, 24, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0)]
REALS = [0.0, -0.0, 1.0, -1.0, 0.5, 6.0, 1 / 256, 1e-45, 1e-30, 1e-8, 1e8, 1e30, 3e38, -3e38, 1e300]
REALS += [math.inf, -math.inf, math.nan]
STRANGE = [None, True, "", "*/ \0\n{}%s", "\ud800", "x" * 5000, 1.5, 10**400, [], [[]], {}, {"batch": 1}, {"batch": 0}]
DTYPES = ["float32", "float16", "float64", "int8", "uint8", "int32", "int64", "uint64", "bool"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(pick(rng, (1, 1, 2, 4))):
        at, other, count = *rng.integers(len(data) + 1, size=2), pick(rng, (1, 1, 2, 4, 8, 64))
        match rng.integers(8):
            case 0 | 1 | 2:
                data[at : at + 1] = [byte ^ 1 << rng.integers(8) for byte in data[at : at + 1]]
            case 3 | 4:  # an aligned length or offset
                word = pick(rng, SMALL + LARGE) % 2**32
                data[at & ~3 : (at & ~3) + 4] = word.to_bytes(4, pick(rng, ("little", "big")))
            case 5:
                data[at : at + count] = data[other : other + count]
            case 6:
                data[at : at + pick(rng, (0, count))] = rng.bytes(pick(rng, (0, count)))
            case 7:
                del data[at:]
    return bytes(data)


def places(tree):
    """Each (container, key) in a tree, grouped by the name of its field, so that a rare field is changed as often."""
    found, pending = defaultdict(list), [("", tree)]
    while pending:
        field, value = pending.pop()
        value = getattr(value, "__dict__", value)
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            name = f"{field}[]" if isinstance(value, list) else key.partition("/")[0]
            found[name].append((value, key))
            pending.append((name, value[key]))
    return found


def _number(rng, value):
    if isinstance(value, float):
        return pick(rng, [pick(rng, REALS), value * pick(rng, (-1, 2, 0.5, 1e3, 1e-3))])
    return pick(rng, [pick(rng, SMALL), pick(rng, SMALL), pick(rng, LARGE), value + 1, value - 1, value * 2])


def _array(rng, array):
    match rng.integers(6) if array.dtype.kind in "fiub" else 0:
        case 0:
            shape = [pick(rng, (n, n, n, 1, 0, 2, n + 1)) for n in array.shape]
            return np.resize(array, pick(rng, [shape, shape[1:], [1, *shape], [*shape, 1], shape[::-1]]))
        case 1:
            return array.astype(pick(rng, DTYPES))
    array = array.copy()
    if array.size:
        at = rng.integers(array.size)
        array.flat[pick(rng, (at, at, slice(None)))] = np.array(_number(rng, array.flat[at].item())).astype(array.dtype)
    return array


def mutate_tree(rng, tree, donor):
    """Change one field in place. Values may come from elsewhere in the tree, or from the donor, which is another."""
    ours, theirs = places(tree), places(donor)
    field = pick(rng, [name for name, held in ours.items() if any(each[key] is not None for each, key in held)])
    container, key = pick(rng, ours[field])
    source, other = pick(rng, pick(rng, (theirs, ours))[field] or ours[field])
    value, borrowed, chance = container[key], copy.deepcopy(source[other]), rng.random()
    if chance < 0.04:
        container[key] = copy.deepcopy(pick(rng, STRANGE))
    elif chance < 0.1:
        del container[key]
    elif chance < 0.2 and isinstance(container, list):
        container.insert(key, borrowed)
    elif chance < 0.8 and isinstance(value, int | float):
        container[key] = _number(rng, value)
    elif chance < 0.8 and isinstance(value, np.ndarray):
        with np.errstate(all="ignore"):
            container[key] = _array(rng, value)
    elif chance < 0.5 and isinstance(value, list):
        rng.shuffle(value)
    else:
        container[key] = borrowed
