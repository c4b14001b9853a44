/* Operators that take one pixel or token at a time, with all of its channels: norms, Softmax and activations. */
#include "functions.h"

#define RUN 1024 /* values that are summed in float32 before the sum is widened */

/* The mean of (x - centre), or of its square. */
INLINE float mean_of(const float *x, count n, float centre, int squared) {
    double total = 0;
    for (count start = 0; start < n; start += RUN) {
        vector sum = spread(0);
        for (count i = start; i < least(n, start + RUN); i += LANES) {
            vector v = only(load(x + i, n - i) - centre, n - i, 0);
            sum += squared ? v * v : v;
        }
        total += sum_of(sum);
    }
    return (float)(total / (double)n);
}

INLINE void normalize(const Job *job, const Epilogue *epilogue, float *to, const float *x, const float *residual) {
    count n = job->target.channels;
    float mean = job->kind == LAYER_NORM ? mean_of(x, n, 0, 0) : 0;
    float factor = 1 / sqrtf(mean_of(x, n, mean, 1) + (float)job->parameter);
    for (count i = 0; i < n; i += LANES) put(epilogue, (load(x + i, n - i) - mean) * factor, to, residual, i, n - i);
}

INLINE vector activation(int kind, vector x, float alpha) {
    if (kind == GELU) return x * sigmoid(normal_logit(x));
    if (kind == GELU_TANH) return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x));
    return kind == SWISH ? x * sigmoid(x * alpha) : sigmoid(x);
}

INLINE void activate(int kind, float *to, const float *x, count n, float alpha) {
    count i = 0;
    for (; i + LANES <= n; i += LANES) store(to + i, activation(kind, load(x + i, LANES), alpha), LANES);
    if (i < n) store(to + i, activation(kind, load(x + i, n - i), alpha), n - i);
}

LOOP void run_pixels(const Job *job, count first_row, count rows) {
    const Epilogue epilogue = job->epilogue;
    count band = job->bottom - job->top, n = job->target.channels, pixels = job->target.width;
    float alpha = (float)job->parameter;
    if (job->kind >= GELU && job->source.pitch == n && job->target.pitch == n) n *= pixels, pixels = 1;
    for (count row = first_row; row < first_row + rows; row++) {
        count sample = row / band, y = job->top + row % band;
        const float *from = row_at(&job->source, sample, y);
        float *to = row_at(&job->target, sample, y);
        for (count x = 0; x < pixels; x++, from += job->source.pitch, to += job->target.pitch) {
            if (job->kind == GELU) activate(GELU, to, from, n, alpha);
            else if (job->kind == GELU_TANH) activate(GELU_TANH, to, from, n, alpha);
            else if (job->kind == SWISH) activate(SWISH, to, from, n, alpha);
            else if (job->kind == SIGMOID) activate(SIGMOID, to, from, n, alpha);
            else if (job->kind != SOFTMAX) normalize(job, &epilogue, to, from, residual_at(&epilogue, sample, y, x));
            else scale_values(to, to, n, 1 / exponentials(to, from, n, largest(from, n), LEAST_EXPONENT));
        }
    }
}
