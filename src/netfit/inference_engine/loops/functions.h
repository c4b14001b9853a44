/* exp and its kin on vectors, and sums across one. kernels/functions.py has the same fit for GELU. */
#ifndef NETFIT_FUNCTIONS_H
#define NETFIT_FUNCTIONS_H

#include <math.h>

#include "loops.h"

#define LEAST_EXPONENT -87.f /* below it, exp leaves the normal floats */

/* To 2e-7 of the result, for x up to 88; 0 below `least`. It is 2^n times a polynomial in what is left of x. */
INLINE vector exponential(vector x, float least) {
    const float round = 12582912.f; /* adding it leaves the nearest whole number in the lowest bits */
    vector shifted = x * 1.44269504f + round, n = shifted - round, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vector p = ((((0.0082903143f * r + 0.0418979321f) * r + 0.166676362f) * r + 0.499991495f) * r + 0.999999707f) * r;
    vector power = (vector)(((bits)shifted + 127) << 23);
    return (vector)((mask)(p * power + power) & ~(x < least));
}

INLINE vector sigmoid(vector x) { return 1 / (1 + exponential(at_most(-x, spread(88)), LEAST_EXPONENT)); }

/* The normal distribution is the sigmoid of this minimax fit, to 1e-7; unlike 1 + erf, it is accurate in the tail. */
INLINE vector normal_logit(vector x) {
    vector t = at_most(x * x, spread(36));
    vector p = (((6.92765742e-13f * t - 1.22155193e-10f) * t + 9.09765504e-9f) * t - 3.7138555e-7f) * t + 8.89920089e-6f;
    return x * ((((p * t - 1.14843698e-4f) * t - 5.68244719e-5f) * t + 0.0726598055f) * t + 1.59577109f);
}

/* The first `n` lanes of v, and `rest` in the others. */
INLINE vector only(vector v, count n, float rest) {
    return n >= LANES ? v : choose((mask){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)n, v, spread(rest));
}

INLINE float sum_of(vector v) { return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7])); }

/* The largest of `n` values; NaN does not count. */
INLINE float largest(const float *values, count n) {
    vector tops[4] = {spread(-INFINITY), spread(-INFINITY), spread(-INFINITY), spread(-INFINITY)};
    count i = 0;
    for (; i + 4 * LANES <= n; i += 4 * LANES)
        for (int k = 0; k < 4; k++) tops[k] = at_least(tops[k], load(values + i + k * LANES, LANES));
    for (; i < n; i += LANES) tops[0] = at_least(tops[0], only(load(values + i, n - i), n - i, -INFINITY));
    vector v = at_least(at_least(tops[0], tops[1]), at_least(tops[2], tops[3]));
    float top = v[0];
    for (int k = 1; k < LANES; k++) top = v[k] > top ? v[k] : top;
    return top;
}

/* Write exp(value - shift) for `n` values, and return their sum. */
INLINE float exponentials(float *to, const float *values, count n, float shift, float least) {
    vector sum = spread(0);
    count i = 0;
    for (; i + LANES <= n; i += LANES) {
        vector e = exponential(load(values + i, LANES) - shift, least);
        store(to + i, e, LANES);
        sum += e;
    }
    if (i < n) {
        vector e = exponential(load(values + i, n - i) - shift, least);
        store(to + i, e, n - i);
        sum += only(e, n - i, 0);
    }
    return sum_of(sum);
}

INLINE void scale_values(float *to, const float *values, count n, float factor) {
    for (count i = 0; i < n; i += LANES) store(to + i, load(values + i, n - i) * factor, n - i);
}

#endif
