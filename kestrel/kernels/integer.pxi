# The kernels of quantized networks. Activations are unsigned bytes, weights signed bytes, and sums int32.
#
# A kernel may read, and ignore, up to a vector past the end of a buffer of unsigned bytes.

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from kestrel.kernels.integer_simd cimport *
from kestrel.kernels.simd cimport *
from kestrel.kernels.table cimport *


cdef enum:
    PANEL = BYTE_PANEL_VECTORS * LANES
    BYTES = 4 * LANES  # in a vector
    TALLEST = 8
    MASK_BITS = 64
    DEPTHWISE_ROWS = BYTE_ACCUMULATORS // 6  # each has four sums, and zipping its taps takes six registers more

include "integer_product.pxi"
include "integer_map.pxi"


cdef void run(IntegerFunction function, const IntegerCall *call) noexcept nogil:
    if function == INTEGER_PRODUCT:
        product(call)
    elif function == INTEGER_DEPTHWISE:
        depthwise(call)
    elif function == INTEGER_MAX_POOL:
        max_pool(call)
    elif function == QUANTIZE:
        each_row(QUANTIZE, call)
    elif function == DEQUANTIZE:
        each_row(DEQUANTIZE, call)
    elif function == LOOKUP:
        each_row(LOOKUP, call)
    elif function == FLIP:
        each_row(FLIP, call)
    elif function == INTEGER_ADD:
        each_row(INTEGER_ADD, call)
    elif function == INTEGER_SOFTMAX:
        each_row(INTEGER_SOFTMAX, call)
    else:
        each_row(INTEGER_COPY, call)


cdef IntegerKernels kernels = IntegerKernels(LANES, PANEL, DOT_OFFSET, run)
table = PyCapsule_New(&kernels, NULL, NULL)
