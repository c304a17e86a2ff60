# What a kernel module offers, and the arguments that its kernels take. Strides count elements.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t


# Elementwise functions of x, or of x and y. Each has the name of the op that it computes.
cpdef enum Function:
    ADD
    SUBTRACT
    MULTIPLY
    DIVIDE
    POWER
    MAXIMUM
    MINIMUM
    GREATER
    EQUAL
    KEEP
    DROP
    SQRT
    EXP
    EXPM1
    LOG
    LOG1P
    TANH
    ERF
    TO_FLOAT
    RELU
    SIGMOID
    LEAKY_RELU
    ELU
    SILU
    GELU
    RELU6
    HARD_SIGMOID
    HARD_SWISH
    SOFTPLUS
    TANH_GRADIENT
    SIGMOID_GRADIENT


# Functions of a whole row or column.
cpdef enum Reduction:
    SUM
    MAX
    ARGMAX
    NAN_FLAG
    SOFTMAX
    LOG_SOFTMAX


# How a product's B lies in memory. Panels are `Kernels.panel` columns wide and follow one another; the last is only
# as wide as it must be, in whole vectors.
cpdef enum Layout:
    STRIDED
    PANELS
    TRANSPOSED_PANELS  # the transpose of B lies in panels


# What is done with the k rows of n channels in each of m windows.
cpdef enum Window:
    DEPTHWISE  # c = stages(relu(bias + their sum, weighted by b))
    MAX_POOL
    MAX_POOL_GRADIENT  # row i of b is added to c, which lies like a, where window i has its first maximum


cpdef enum IntegerFunction:
    QUANTIZE
    DEQUANTIZE
    LOOKUP
    FLIP
    INTEGER_ADD
    INTEGER_SOFTMAX
    INTEGER_COPY
    INTEGER_PRODUCT
    INTEGER_DEPTHWISE
    INTEGER_MAX_POOL


cpdef enum Rule:
    DESCENT
    MOMENTUM
    NESTEROV
    ADAM


cpdef enum:
    MAX_STAGES = 3
    SETTINGS_HEADER = 16  # int32, before the settings of an integer layer's channels; it keeps those aligned


cdef struct Strided:  # element (i, j) is data[i * row + j * col]
    float *data
    Py_ssize_t row, col


cdef struct Optimizer:  # the coefficients of one training step
    Rule rule
    float rate  # for Adam, divided by the first moment's bias correction
    float decay  # times the weight, added to the gradient
    float shrink  # times the weight, subtracted from it
    bint decay_biases  # if not, decay and shrink apply only to matrices
    float beta1, beta2, rest1, rest2  # rest is 1 - beta, taken in double
    float epsilon, correction2  # the root of the second moment is multiplied by correction2
    int64_t diverged  # set when an update was withheld because it was not finite


cdef struct Update:  # a parameter of `rows` by `cols` in panels, and its moments in the same layout
    Optimizer *optimizer
    float *weights
    float *first
    float *second
    Py_ssize_t rows, cols
    bint is_matrix


cdef struct Stage:  # c = function(c, y), applied while a finished block is in cache
    Function function
    Strided y  # col is 0 or 1


cdef struct Product:  # c = stages(relu(a b + bias)), or a step of `update` with a b as the gradient
    Py_ssize_t m, n, k
    Strided a, b, c  # c.col is 1
    const int32_t *a_rows  # or NULL; if not, element (i, j) of a is a.data[a_rows[i] + a_cols[j]], and a.col is 0
    const int32_t *a_cols
    Layout layout
    const float *bias  # or NULL
    bint adds  # start from c, and not from the bias
    bint relu
    bint sparse  # skip the zeros of a; b must be finite
    int stage_count
    Stage stages[MAX_STAGES]
    Update *update  # or NULL; needs k <= Kernels.depth


cdef struct Region:  # rows top to bottom and columns left to right, ends excluded
    Py_ssize_t top, bottom, left, right


cdef struct Kernels:
    int lanes
    int panel  # columns in a panel
    int group  # a product may be split at multiples of this many columns without changing a bit
    int depth  # the longest k that a product finishes in one pass

    void (*product)(const Product *p, const Region *part, float *workspace) noexcept nogil
    void (*one_row)(const Product *p, bint may_skip_zeros) noexcept nogil
    Py_ssize_t (*workspace)(const Product *p) noexcept nogil  # in floats; reads only shapes, strides and flags
    bint (*worth_skipping)(const Product *p) noexcept nogil
    void (*window)(Window window, const Product *p) noexcept nogil
    void (*map)(Function function, Py_ssize_t rows, Py_ssize_t cols,
                const Strided *out, const Strided *x, const Strided *y) noexcept nogil
    void (*copy)(Py_ssize_t rows, Py_ssize_t cols, const Strided *out, const Strided *x) noexcept nogil
    void (*gather)(float *out, const float *x, Py_ssize_t width, const Py_ssize_t *chosen,
                   Py_ssize_t count) noexcept nogil
    void (*reduce)(Reduction reduction, Py_ssize_t rows, Py_ssize_t cols,
                   const Strided *out, const Strided *x, bint adds) noexcept nogil
    void (*update)(const Update *u, const Region *part, const Strided *gradient) noexcept nogil
    void (*noise)(float *out, Py_ssize_t origin, Py_ssize_t count, uint64_t key) noexcept nogil
    double (*total)(const float *x, Py_ssize_t count) noexcept nogil
    bint (*finite)(const float *x, Py_ssize_t count) noexcept nogil
    void (*convert)(float *out, const char *x, Py_ssize_t count, Py_ssize_t step, char kind, int size) noexcept nogil


cdef struct IntegerCall:  # out, x and y hold bytes, except the floats that are quantized or dequantized
    Py_ssize_t m, n, k
    uint8_t *out
    const uint8_t *x
    const uint8_t *y  # the second term of a sum, or the weights
    Py_ssize_t out_row, x_row, y_row
    Py_ssize_t out_col, x_col  # only a copy has columns that are not adjacent
    const int32_t *x_rows  # as a Product's a_rows and a_cols
    const int32_t *x_cols
    const int32_t *settings
    const int32_t *channels  # a layer's settings for each channel


cdef struct IntegerKernels:
    int lanes, panel
    int offset  # that products take from each byte of x
    void (*run)(IntegerFunction function, const IntegerCall *call) noexcept nogil


cdef inline Strided strided(const float *data, Py_ssize_t row, Py_ssize_t col) noexcept nogil:
    return Strided(<float *>data, row, col)


cdef inline Strided corner(const Strided *x, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    return strided(x.data + i * x.row + j * x.col, x.row, x.col)


cdef inline Py_ssize_t round_up(Py_ssize_t n, Py_ssize_t unit) noexcept nogil:
    return (n + unit - 1) // unit * unit


cdef inline Py_ssize_t panel_width(Py_ssize_t left, Py_ssize_t cols, int panel, int lanes) noexcept nogil:
    """The row stride of the panel that starts at column `left`, which itself starts at element left * rows."""
    return min(<Py_ssize_t>panel, round_up(cols - left, lanes))


cdef const Kernels *active_kernels() noexcept nogil
cdef const Kernels *kernels_for(str name) except NULL
cdef const IntegerKernels *integer_kernels_for(str name) except NULL
