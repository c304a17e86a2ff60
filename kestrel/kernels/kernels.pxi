# Every kernel, and the table through which the core calls them.
#
# Loops that step by a named constant use `for ... from ... by`: Cython compiles range() to C only for a literal step.

from cpython.pycapsule cimport PyCapsule_New
from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport INFINITY, NAN, isnan, powf
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport llabs

from kestrel.kernels.simd cimport *
from kestrel.kernels.system cimport shared_swap
from kestrel.kernels.table cimport *


cdef enum:
    PANEL = PANEL_VECTORS * LANES
    LINE = 16  # floats in a cache line

include "math.pxi"
include "elementwise.pxi"
include "copy.pxi"
include "reduce.pxi"
include "update.pxi"
include "tile.pxi"
include "row.pxi"
include "dots.pxi"
include "product.pxi"
include "window.pxi"

cdef Kernels kernels = Kernels(
    lanes=LANES, panel=PANEL, group=GROUP, depth=BLOCK_DEPTH,
    product=product, one_row=one_row, workspace=workspace, worth_skipping=worth_skipping, map=map_block,
    copy=copy_block, gather=gather, reduce=reduce_block, update=update_block, noise=noise, total=total,
    finite=all_finite, convert=convert, window=window_block,
)
table = PyCapsule_New(&kernels, NULL, NULL)
