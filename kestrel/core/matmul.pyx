"""The matrix product three ways: as in the textbook, blocked for the cache, and on the vector kernels."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t

from kestrel.core.arena cimport ALIGNMENT, Arena, Piece
from kestrel.core.arrays cimport as_numbers, checked_out, new_array, overlap
from kestrel.core.matrix cimport Matrix
from kestrel.core.pool cimport run_tasks, thread_limit
from kestrel.kernels.system cimport enter_float_mode, leave_float_mode
from kestrel.kernels.table cimport STRIDED, Strided, active_kernels, round_up, strided

import numpy as np

cnp.import_array()

cdef Piece spare = None  # where the last product packed, under 1 MiB a thread; the next takes it while it runs
cdef object spare_guard = object()


cdef enum:
    BLOCK = 64  # three 64 x 64 blocks of floats fit in a first-level cache
    TASK_ROWS = 24  # a multiple of every tile's height
    FLIPPED_ROWS = 512  # of a product that is computed as its transpose, at a time; any more would be packed
    FLIPPED_SIZE = 1 << 15  # elements, so that the transpose stays in cache


cdef enum Method:
    NAIVE
    BLOCKED
    SIMD


cdef void naive_product(const Product *p) noexcept nogil:
    """c[i, j] is the dot product of row i of a and column j of b."""
    cdef Py_ssize_t i, j, k
    cdef float total
    for i in range(p.m):
        for j in range(p.n):
            total = 0
            for k in range(p.k):
                total += p.a.data[i * p.a.row + k * p.a.col] * p.b.data[k * p.b.row + j * p.b.col]
            p.c.data[i * p.c.row + j] = total


cdef void blocked_product(const Product *p) noexcept nogil:
    """The same sums, a block of b at a time: each block is copied once and then serves every row of a from cache."""
    cdef float block[BLOCK][BLOCK]
    cdef Py_ssize_t i, j, k, left, front, width, depth
    cdef float a
    cdef float *c
    for i in range(p.m):
        for j in range(p.n):
            p.c.data[i * p.c.row + j] = 0
    for left from 0 <= left < p.n by BLOCK:
        width = min(p.n - left, BLOCK)
        for front from 0 <= front < p.k by BLOCK:
            depth = min(p.k - front, BLOCK)
            for k in range(depth):
                for j in range(width):
                    block[k][j] = p.b.data[(front + k) * p.b.row + (left + j) * p.b.col]
            for i in range(p.m):
                c = p.c.data + i * p.c.row + left
                for k in range(depth):
                    a = p.a.data[i * p.a.row + (front + k) * p.a.col]
                    for j in range(width):
                        c[j] += a * block[k][j]


cdef struct Split:  # a product cut into a grid of tasks
    const Kernels *kernels
    const Product *product
    Py_ssize_t down, across  # tasks each way
    char *workspace
    Py_ssize_t workspace_stride


cdef inline Py_ssize_t cut(Py_ssize_t length, Py_ssize_t unit, Py_ssize_t index, Py_ssize_t parts) noexcept nogil:
    return min((length + unit - 1) // unit * index // parts * unit, length)


cdef void product_task(void *job, Py_ssize_t task, int thread) noexcept nogil:
    cdef const Split *s = <Split *>job
    cdef const Product *p = s.product
    cdef Py_ssize_t i = task % s.down, j = task // s.down
    cdef Region part
    part.top, part.bottom = cut(p.m, TASK_ROWS, i, s.down), cut(p.m, TASK_ROWS, i + 1, s.down)
    part.left, part.right = cut(p.n, s.kernels.group, j, s.across), cut(p.n, s.kernels.group, j + 1, s.across)
    s.kernels.product(p, &part, <float *>(s.workspace + thread * s.workspace_stride))


cdef void threaded_product(const Kernels *kernels, const Product *p, int threads, char *workspace,
                           Py_ssize_t workspace_stride) noexcept nogil:
    """Columns are split first, so that each thread keeps its own part of the weights in its cache."""
    cdef Py_ssize_t groups = (p.n + kernels.group - 1) // kernels.group, bands = (p.m + TASK_ROWS - 1) // TASK_ROWS
    cdef Split split = Split(kernels, p, 1, min(groups, threads), workspace, workspace_stride)
    cdef bint even = groups >= threads and p.n * 8 >= round_up(groups, threads) * kernels.group * 7
    if not even and bands >= threads:
        split.down, split.across = threads, 1
    elif not even:
        split.down = min(bands, threads // split.across)
    run_tasks(product_task, &split, split.down * split.across, threads)


cdef struct IntegerSplit:
    const IntegerKernels *kernels
    const IntegerCall *call
    int parts


cdef void integer_task(void *job, Py_ssize_t task, int thread) noexcept nogil:
    """Some of the panels, if there are enough to go round, and otherwise some of the rows."""
    cdef const IntegerSplit *s = <IntegerSplit *>job
    cdef IntegerCall part = s.call[0]
    cdef Py_ssize_t first
    if part.n >= s.parts * s.kernels.panel:
        first = cut(part.n, s.kernels.panel, task, s.parts)
        part.n = cut(part.n, s.kernels.panel, task + 1, s.parts) - first
        part.out, part.y, part.channels = part.out + first, part.y + 4 * first * part.k, part.channels + 4 * first
    else:
        first = cut(part.m, TASK_ROWS, task, s.parts)
        part.m = cut(part.m, TASK_ROWS, task + 1, s.parts) - first
        part.out, part.x_rows = part.out + first * part.out_row, part.x_rows + first
    s.kernels.run(INTEGER_PRODUCT, &part)


cdef void threaded_integer_product(const IntegerKernels *kernels, const IntegerCall *call, int threads) noexcept nogil:
    cdef IntegerSplit split = IntegerSplit(kernels, call, threads)
    run_tasks(integer_task, &split, threads, threads)


cdef inline cnp.ndarray operand(object value, str name, bint transpose, Strided *matrix, Py_ssize_t *shape):
    cdef cnp.ndarray array = as_numbers(value, name)
    if array.ndim != 2:
        raise ValueError(f"{name} must be 2-D, got shape {(<object>array).shape}")
    if cnp.PyArray_TYPE(array) != cnp.NPY_FLOAT32 or not cnp.PyArray_ISBEHAVED_RO(array):
        array = array.astype(np.float32)
    matrix[0] = strided(<float *>array.data, array.strides[transpose] // 4, array.strides[not transpose] // 4)
    shape[0], shape[1] = array.shape[transpose], array.shape[not transpose]
    return array


cdef inline Piece swap_spare(Piece piece):
    global spare
    with cython.critical_section(spare_guard):
        piece, spare = spare, piece
    return piece


cdef inline bint better_flipped(const Product *p) noexcept nogil:
    """With a transposed `a`, if a few columns would fill little of a vector, or c is less to transpose than `b`."""
    if p.a.row != 1 or p.a.col == 1 or p.k < 16:
        return False
    if p.b.col != 1 and p.b.row == 1 and 2 * p.m <= p.k and p.m >= 8 and p.m * p.n <= FLIPPED_SIZE:
        return True
    return 4 * p.n <= 3 * active_kernels().lanes and (p.m >= 32 or (p.m >= 2 * p.n and p.k >= 64))


cdef inline Product flipped(const Product *p, Py_ssize_t top, Py_ssize_t m, float *c) noexcept nogil:
    """The transpose of m rows of a product, which is b^T a^T."""
    cdef Product q = p[0]
    q.m, q.n, q.c = p.n, m, strided(c, m, 1)
    q.a, q.b = strided(p.b.data, p.b.col, p.b.row), strided(p.a.data + top * p.a.row, p.a.col, p.a.row)
    return q


cdef void flipped_product(const Product *p, int threads, char *workspace, Py_ssize_t size) noexcept nogil:
    """Each band's transpose lies after the threads' workspaces."""
    cdef Product band
    cdef Strided to, source
    cdef Py_ssize_t top
    for top from 0 <= top < p.m by FLIPPED_ROWS:
        band = flipped(p, top, min(p.m - top, FLIPPED_ROWS), <float *>(workspace + threads * size))
        simd_product(active_kernels(), &band, threads, workspace, size)
        to, source = strided(p.c.data + top * p.c.row, p.c.row, 1), strided(band.c.data, 1, band.n)
        active_kernels().copy(band.n, band.m, &to, &source)


cdef void multiply(Method method, const Product *p, int threads, char *workspace, Py_ssize_t size) noexcept nogil:
    cdef uint64_t mode = enter_float_mode()
    if method == SIMD and better_flipped(p):
        flipped_product(p, threads, workspace, size)
    elif method == SIMD:
        simd_product(active_kernels(), p, threads, workspace, size)
    elif method == BLOCKED:
        blocked_product(p)
    else:
        naive_product(p)
    leave_float_mode(mode)


cdef int run(Method method, Product *p) except -1:
    if p.n == 1 and p.c.row == 1:  # the kernels work along rows, so a column is computed as its transpose
        p[0] = flipped(p, 0, p.m, p.c.data)
    cdef int threads = thread_limit() if product_work(p) >= PARALLEL_WORK else 1
    cdef Product band
    cdef Py_ssize_t size, needed = 0
    if better_flipped(p):
        band = flipped(p, 0, min(p.m, FLIPPED_ROWS), NULL)
        needed = 4 * band.m * band.n
    size = round_up(active_kernels().workspace(&band if needed else p) * 4, ALIGNMENT)
    needed += size * threads
    cdef Piece workspace = swap_spare(None)
    if workspace is None or workspace.size < needed:
        workspace = Arena(needed).allocate(needed)
    if product_work(p) < LONG_WORK:
        multiply(method, p, threads, workspace.data, size)
    else:
        with nogil:
            multiply(method, p, threads, workspace.data, size)
    swap_spare(workspace)
    return 0


def matmul(a, b, out=None, bint transpose_a=False, bint transpose_b=False, method="auto"):
    """The float32 product of two matrices or 2-D arrays, either of them transposed with no copy.

    `method` is "naive" (the triple loop), "blocked", "simd", or "auto", which is "simd". The result is `out` if that
    is given, a Matrix if `a` is one, and otherwise a new array.

    >>> matmul([[1, 2]], [[3, 4]], transpose_b=True)
    array([[11.]], dtype=float32)
    """
    cdef Method chosen = SIMD
    if method != "auto" and method != "simd":
        if method != "naive" and method != "blocked":
            raise ValueError(f"method must be 'auto', 'naive', 'blocked' or 'simd', got {method!r}")
        chosen = NAIVE if method == "naive" else BLOCKED
    cdef Product p
    cdef Py_ssize_t[2] a_shape, b_shape
    left = operand(a, "a", transpose_a, &p.a, a_shape)
    right = operand(b, "b", transpose_b, &p.b, b_shape)
    p.m, p.k, p.n = a_shape[0], a_shape[1], b_shape[1]
    if b_shape[0] != p.k:
        raise ValueError(f"cannot multiply ({p.m}, {p.k}) by ({b_shape[0]}, {p.n}), transposes applied: "
                         "the columns of a must match the rows of b")
    p.a_rows, p.adds = NULL, False
    p.layout, p.bias, p.relu, p.sparse, p.stage_count, p.update = STRIDED, NULL, False, False, 0, NULL

    cdef cnp.npy_intp[2] shape = [p.m, p.n]
    cdef cnp.ndarray target = None, c
    if out is not None:
        target = checked_out(np.asarray(out) if type(out) is Matrix else out, 2, shape, cnp.NPY_FLOAT32, "out")
        if overlap(target, left) or overlap(target, right):
            raise ValueError("out overlaps a or b, which the product reads while it writes; pass a separate array")
    c = target
    if c is None or not cnp.PyArray_ISALIGNED(c) or (c.strides[1] != 4 and p.n > 1):
        c = new_array(2, shape, cnp.NPY_FLOAT32)
    p.c = strided(<float *>c.data, c.strides[0] // 4, 1)
    if p.m and p.n:
        run(chosen, &p)
    if out is None:
        return Matrix(c) if type(a) is Matrix else c
    if c is not target:
        target[...] = c
    return out
