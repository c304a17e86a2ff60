# The optimizers' steps.

cdef inline vec step(Rule rule, const Optimizer *o, float *weights, float *first, float *second,
                     vec gradient) noexcept nogil:
    """Update one vector of weights. A lane that would not be finite keeps its weight, and is NaN in the result."""
    cdef vec old = vload(weights), velocity, variance
    cdef vec direction = vfma(old, vsplat(o.decay), gradient)
    cdef vec new = old
    if rule == ADAM:
        velocity = vfma(vload(first), vsplat(o.beta1), vmul(direction, vsplat(o.rest1)))
        variance = vfma(vload(second), vsplat(o.beta2), vmul(vmul(direction, vsplat(o.rest2)), direction))
        vstore(first, velocity)
        vstore(second, variance)
        direction = vdiv(velocity, vfma(vsqrt(variance), vsplat(o.correction2), vsplat(o.epsilon)))
        new = vfma(old, vsplat(-o.shrink), old)
    elif rule != DESCENT:
        velocity = vfma(vload(first), vsplat(o.beta1), direction)
        vstore(first, velocity)
        direction = vfma(velocity, vsplat(o.beta1), direction) if rule == NESTEROV else velocity
    new = vfma(direction, vsplat(-o.rate), new)
    cdef vec probe = vmul(vadd(new, variance) if rule == ADAM else new, vsplat(0))
    vstore(weights, vif_at_most(probe, probe, new, old))
    return probe


cdef inline void update_with(Rule rule, const Update *update, const Region *part,
                             const Strided *gradient) noexcept nogil:
    cdef Update u = update[0]
    cdef Optimizer o = u.optimizer[0]
    cdef Py_ssize_t left, i, j, at, width, cols, top = part.top, bottom = part.bottom, row = gradient.row
    cdef const float *g
    cdef uint64_t withheld = 0
    cdef vec probes
    if not (u.is_matrix or o.decay_biases):
        o.decay = o.shrink = 0
    for left from part.left <= left < part.right by PANEL:
        width = panel_width(left, u.cols, PANEL, LANES)
        cols = min(part.right - left, PANEL)
        g = gradient.data + left - part.left
        at = left * u.rows + top * width
        for i in range(top, bottom):
            probes = vsplat(0)
            # The padding of the last vector gets a gradient of zero, so it stays zero.
            for j from 0 <= j < PANEL by LANES:
                if j < cols:
                    probes = vadd(probes, step(
                        rule, &o, u.weights + at + j, u.first + at + j, u.second + at + j,
                        vload(g + j) if j + LANES <= cols else vload_part(g + j, cols - j)))
            withheld |= vnonzero(probes)
            g += row
            at += width
    if withheld:
        shared_swap(&u.optimizer.diverged, 1)


cdef void update_block(const Update *u, const Region *part, const Strided *gradient) noexcept nogil:
    """Step the weights in `part`, which starts at a panel's edge. `gradient` starts at the corner of `part`."""
    if u.optimizer.rule == ADAM:
        update_with(ADAM, u, part, gradient)
    elif u.optimizer.rule == DESCENT:
        update_with(DESCENT, u, part, gradient)
    elif u.optimizer.rule == MOMENTUM:
        update_with(MOMENTUM, u, part, gradient)
    else:
        update_with(NESTEROV, u, part, gradient)
