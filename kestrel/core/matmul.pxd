from kestrel.kernels.table cimport (INTEGER_PRODUCT, IntegerCall, IntegerFunction, IntegerKernels, Kernels, Product,
                                    Region)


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


cdef void threaded_integer_product(const IntegerKernels *kernels, const IntegerCall *call, int threads) noexcept nogil


cdef inline void integer_call(const IntegerKernels *kernels, IntegerFunction function, const IntegerCall *call,
                              int threads) noexcept nogil:
    """A step of an integer product's k takes as long as one of a float product's."""
    if (threads > 1 and function == INTEGER_PRODUCT
            and <double>max(call.m, <Py_ssize_t>STREAMED_ROWS) * call.n * call.k >= PARALLEL_WORK):
        threaded_integer_product(kernels, call, threads)
    else:
        kernels.run(function, call)
