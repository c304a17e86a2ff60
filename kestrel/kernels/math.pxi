# Transcendental functions of a vector. Coefficients are minimax fits for relative error on the stated ranges;
# docs/numerics.md gives the bounds that the tests hold them to. A NaN always comes through.

cdef inline vec clamp(vec x, float low, float high) noexcept nogil:
    return vmin(vsplat(high), vmax(vsplat(low), x))


cdef inline vec horner(vec x, float c0, float c1, float c2, float c3, vec top) noexcept nogil:
    """c0 + c1 x + c2 x^2 + c3 x^3 + top x^4"""
    return vfma(vfma(vfma(vfma(top, x, vsplat(c3)), x, vsplat(c2)), x, vsplat(c1)), x, vsplat(c0))


cdef inline vec add_ln2(vec n, float sign, vec x) noexcept nogil:
    """x + sign n ln 2. The leading part of ln 2 has nine bits, so its product with a whole n is exact."""
    return vfma(n, vsplat(sign * <float>-2.12194440e-4), vfma(n, vsplat(sign * <float>0.693359375), x))


cdef inline vec nearest_power(vec x) noexcept nogil:
    """x / ln 2, rounded by adding 1.5 * 2^23, where floats are whole numbers."""
    return vsub(vfma(x, vsplat(1.44269504), vsplat(12582912.0)), vsplat(12582912.0))


cdef inline vec reduced_expm1(vec x, vec *n) noexcept nogil:
    """Split x into n ln 2 + r with |r| <= ln 2 / 2, and return exp(r) - 1."""
    n[0] = nearest_power(x)
    cdef vec r = add_ln2(n[0], -1, x)
    return vfma(vmul(r, r), horner(r, 0.499999982, 0.166665435, 0.0416672004, 0.00836653815, vsplat(0.00138825181)), r)


cdef inline vec vexp(vec x) noexcept nogil:
    cdef vec n
    cdef vec fraction = reduced_expm1(clamp(x, -104, 89), &n)
    return vscale(vadd(fraction, vsplat(1)), n)


cdef inline vec vexpm1(vec x) noexcept nogil:
    """2^n fraction + (2^n - 1), at half scale so that 2^128 is never formed."""
    cdef vec n
    cdef vec fraction = reduced_expm1(clamp(x, -20, 89), &n)
    cdef vec half = vscale(vsplat(0.5), n)
    half = vfma(half, fraction, vsub(half, vsplat(0.5)))
    return vadd(half, half)


cdef inline vec negative_expm1(vec x) noexcept nogil:
    """For x <= 0 only. The result nears -1 as n grows, so ln 2 needs no second part; one term less will do as well."""
    x = vmax(vsplat(-20), x)
    cdef vec n = nearest_power(x)
    cdef vec r = vfma(n, vsplat(-0.693147181), x)
    cdef vec power = vscale(vsplat(1), n)
    cdef vec series = horner(r, 1, 0.499994018, 0.166668312, 0.0418727157, vsplat(0.00833807509))
    return vfma(vmul(r, power), series, vsub(power, vsplat(1)))


cdef inline vec vlog(vec x) noexcept nogil:
    """With x = 2^n m and m within a factor of root 2 of 1: n ln 2 + 2 atanh(s), where s = (m - 1) / (m + 1)."""
    cdef vec one = vsplat(1)
    cdef vec normal = clamp(x, FLT_MIN, FLT_MAX)
    cdef vec n = vexponent(normal)
    cdef vec m = vscale(normal, vsub(vsplat(0), n))
    n = vif_less(m, vsplat(1.41421356), n, vadd(n, one))
    m = vif_less(m, vsplat(1.41421356), m, vmul(m, vsplat(0.5)))
    cdef vec s = vdiv(vsub(m, one), vadd(m, one))
    cdef vec t = vmul(s, s)
    cdef vec series = vfma(vfma(vsplat(0.298721531), t, vsplat(0.39977527)), t, vsplat(0.666667765))
    cdef vec y = add_ln2(n, 1, vfma(vmul(s, t), series, vadd(s, s)))
    y = vif_less(x, vsplat(FLT_MIN), vif_less(x, vsplat(0), vsplat(NAN), vsplat(-INFINITY)), y)
    return vif_at_most(x, vsplat(FLT_MAX), y, x)


cdef inline vec vlog1p(vec x) noexcept nogil:
    """log(u), plus what rounding u = 1 + x lost, to first order."""
    cdef vec u = vadd(x, vsplat(1))
    cdef vec y = vlog(u)
    cdef vec mended = vadd(y, vdiv(vsub(x, vsub(u, vsplat(1))), u))
    return vif_less(vmul(y, y), vsplat(4), mended, y)


cdef inline vec vtanh(vec x) noexcept nogil:
    """A rational function on |x| <= 9.02, past which tanh rounds to 1. It is stretched by one rounding step there."""
    x = clamp(x, -9.5, 9.5)
    cdef vec t = vmul(x, x)
    cdef vec p = horner(t, 1, 0.133797114, 0.00349402673, 2.05833526e-05, vsplat(1.33188977e-08))
    cdef vec q = horner(t, 1, 0.467130266, 0.0258710435, 0.000328308001, vsplat(7.76194708e-07))
    return clamp(vdiv(vmul(x, p), q), -1, 1)


cdef inline vec verf(vec x) noexcept nogil:
    """A rational function on |x| <= 3.92, past which erf rounds to 1."""
    x = clamp(x, -4.2, 4.2)
    cdef vec t = vmul(x, x)
    cdef vec p = horner(t, 1.12837915, 0.190405832, 0.0527486347, 0.00376558933,
                        vfma(vsplat(2.05009103e-06), t, vsplat(0.000284882059)))
    cdef vec q = horner(t, 1, 0.502075516, 0.114108846, 0.0149691602,
                        vfma(vsplat(3.80917203e-05), t, vsplat(0.0011625288)))
    return clamp(vdiv(vmul(x, p), q), -1, 1)


cdef inline vec over_logistic(vec top, vec x) noexcept nogil:
    """top * sigmoid(x)"""
    return vdiv(top, vadd(vsplat(1), vexp(vsub(vsplat(0), x))))


cdef inline vec hard_sigmoid(vec x) noexcept nogil:
    return clamp(vmul(vadd(x, vsplat(3)), vsplat(1.0 / 6)), 0, 1)


cdef inline vec vpower(vec x, vec y) noexcept nogil:
    cdef float bases[LANES]
    cdef float exponents[LANES]
    cdef int i
    vstore(bases, x)
    vstore(exponents, y)
    for i in range(LANES):
        bases[i] = powf(bases[i], exponents[i])
    return vload(bases)
