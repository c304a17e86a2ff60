from kestrel.kernels.table cimport Kernels, Product, Region


cdef enum:
    PARALLEL_WORK = 1 << 22  # multiply-adds, about 40 microseconds' worth: waking a worker costs a quarter of that
    LONG_WORK = 1 << 21  # past this a call lets go of the GIL
    STREAMED_ROWS = 6  # reading B from beyond the first-level cache takes as long as this many rows of arithmetic


cdef void threaded_product(const Kernels *kernels, const Product *p, int threads, char *workspace,
                           Py_ssize_t workspace_stride) noexcept nogil


cdef inline double product_work(const Product *p) noexcept nogil:
    return <double>max(p.m, <Py_ssize_t>STREAMED_ROWS) * p.n * p.k * (0.5 if p.sparse else 1)


cdef inline void simd_product(const Kernels *kernels, const Product *p, int threads, char *workspace,
                              Py_ssize_t workspace_stride) noexcept nogil:
    """Thread t packs into the workspace at t * workspace_stride."""
    cdef Region whole
    if threads > 1 and product_work(p) >= PARALLEL_WORK:
        threaded_product(kernels, p, threads, workspace, workspace_stride)
    else:
        whole.top, whole.bottom, whole.left, whole.right = 0, p.m, 0, p.n
        kernels.product(p, &whole, <float *>workspace)
