/* Operators that keep channels apart: pooling, depthwise convolution, and (as a 1x1 maximum) a bare epilogue. */
#include <math.h>

#include "loops.h"

#define AT_ONCE 4 /* vectors, to hide the latency of each running sum */
#define SIDE_BY_SIDE 4
#define UNROLLED _Pragma("GCC unroll 9")

/* The taps [first, stop) of one axis that fall inside [low, high). */
typedef struct {
    count first, stop;
} Taps;

static inline Taps taps_inside(count start, count kernel, count dilation, count low, count high) {
    if (start >= low && start + (kernel - 1) * dilation < high) return (Taps){0, kernel};
    count first = divide_up(most(low - start, 0), dilation);
    return (Taps){first, most(first, least(kernel, divide_up(most(high - start, 0), dilation)))};
}

/* One pixel's window, clipped to the source. */
typedef struct {
    const float *corner; /* the first column, in the sample's first kept row */
    count slot;          /* of the window's first row */
    Taps down, across;
    float share;
    float *target;
    const float *residual;
} Window;

INLINE void reduce(const Job *job, const Epilogue *epilogue, const Window *window, int kind, int half, count channel,
                   int vectors, count n) {
    vector sums[AT_ONCE];
    count slot = window->slot, pitch = job->source.pitch, channels = job->target.channels;
    for (int v = 0; v < vectors; v++) sums[v] = spread(kind == MAXIMUM ? -INFINITY : 0);
    for (count i = window->down.first; i < window->down.stop; i++) {
        const float *pixel = window->corner + slot * job->source.width * pitch + channel;
        count at = (i * job->kernel_x + window->across.first) * channels + channel;
        for (count j = window->across.first; j < window->across.stop; j++) {
            for (int v = 0; v < vectors; v++) {
                vector x = load(pixel + v * LANES, n);
                if (kind == DEPTHWISE) sums[v] += x * load_weights(job->weights, half, at + v * LANES, n);
                else sums[v] = kind == MAXIMUM ? at_least(x, sums[v]) : sums[v] + x;
            }
            pixel += job->dilation_x * pitch;
            at += channels;
        }
        for (slot += job->dilation_y; slot >= job->source.kept;) slot -= job->source.kept;
    }
    for (int v = 0; v < vectors; v++)
        put(epilogue, kind == AVERAGE ? sums[v] * window->share : sums[v], window->target, window->residual,
            channel + v * LANES, n);
}

/* A depthwise window three taps wide, for `pixels` pixels side by side, which share weights and most of their source.
 * `before` and `after` say that the first or the last column is padding. */
INLINE void three_wide(const Job *job, const Epilogue *epilogue, const Window *window, int stride, int pixels,
                       int before, int after) {
    const count pitch = job->source.pitch, channels = job->target.channels, apart = job->target.pitch;
    const count rows = window->down.stop - window->down.first;
    const int columns = (pixels - 1) * stride + 3;
    const float *weights = (const float *)job->weights + window->down.first * 3 * channels, *corners[3];
    for (count i = 0, slot = window->slot; i < rows; i++, slot = slot + 1 < job->source.kept ? slot + 1 : 0)
        corners[i] = window->corner + slot * job->source.width * pitch;
    for (count c = 0; c < channels; c += LANES) {
        vector sums[SIDE_BY_SIDE];
        for (int p = 0; p < pixels; p++) sums[p] = spread(0);
        for (count i = 0; i < rows; i++) {
            vector taps[3];
            for (int j = 0; j < 3; j++) taps[j] = load(weights + (3 * i + j) * channels + c, LANES);
            UNROLLED for (int x = before; x < columns - after; x++) {
                vector v = load(corners[i] + (x - before) * pitch + c, LANES);
                UNROLLED for (int p = 0; p < pixels; p++)
                    if (x >= p * stride && x < p * stride + 3) sums[p] += v * taps[x - p * stride];
            }
        }
        vector scale = epilogue->scale ? load(epilogue->scale + c, LANES) : spread(1);
        vector bias = epilogue->bias ? load(epilogue->bias + c, LANES) : spread(0);
        vector low = spread(epilogue->first.low), high = spread(epilogue->first.high);
        UNROLLED for (int p = 0; p < pixels; p++)
            store(window->target + p * apart + c, at_most(at_least(sums[p] * scale + bias, low), high), LANES);
    }
}

static int suits_three_wide(const Job *job) {
    int plain = !job->half && !job->epilogue.residual.data && job->epilogue.first.slope == 1;
    return plain && job->kernel_x == 3 && job->kernel_y <= 3 && job->dilation_x * job->dilation_y == 1 &&
           job->stride_x <= 2 && job->target.channels % LANES == 0;
}

/* Returns how many pixels it made, from the one whose window starts at the column `left`; maybe none. */
INLINE count side_by_side(const Job *job, const Epilogue *epilogue, const Window *window, int stride, count left,
                          count pixels) {
    pixels = least(pixels, SIDE_BY_SIDE);
    count beyond = left + (pixels - 1) * stride + 3 - job->source.width;
    int full = pixels == SIDE_BY_SIDE && beyond <= 0;
    if (full && left >= 0) three_wide(job, epilogue, window, stride, SIDE_BY_SIDE, 0, 0);
    else if (full && left == -1) three_wide(job, epilogue, window, stride, SIDE_BY_SIDE, 1, 0);
    else if (left < 0 || beyond != 1 || pixels == 1) return 0;
    else if (pixels == 2) three_wide(job, epilogue, window, stride, 2, 0, 1);
    else if (pixels == 3) three_wide(job, epilogue, window, stride, 3, 0, 1);
    else three_wide(job, epilogue, window, stride, SIDE_BY_SIDE, 0, 1);
    return pixels;
}

static float share_of(const Job *job, const Window *window, count top, count left) {
    Taps down = window->down, across = window->across;
    if (job->count_padding) {
        down = taps_inside(top, job->kernel_y, job->dilation_y, -job->pad_top, job->source.height + job->pad_bottom);
        across = taps_inside(left, job->kernel_x, job->dilation_x, -job->pad_left, job->source.width + job->pad_right);
    }
    return 1.f / (float)most((down.stop - down.first) * (across.stop - across.first), 1);
}

INLINE void reduce_row(const Job *job, int kind, int half, count sample, count y) {
    const Epilogue epilogue = job->epilogue;
    const Image *source = &job->source;
    const float *rows = row_at(source, sample, 0);
    count top = y * job->stride_y - job->pad_top, channels = job->target.channels;
    Window window = {.down = taps_inside(top, job->kernel_y, job->dilation_y, 0, source->height),
                     .target = row_at(&job->target, sample, y),
                     .residual = residual_at(&epilogue, sample, y, 0)};
    window.slot = (top + window.down.first * job->dilation_y) % source->kept;
    int wide = kind == DEPTHWISE && !half && suits_three_wide(job);
    for (count x = 0; x < job->target.width; x++) {
        count left = x * job->stride_x - job->pad_left, c = 0;
        window.across = taps_inside(left, job->kernel_x, job->dilation_x, 0, source->width);
        window.corner = rows + (left + window.across.first * job->dilation_x) * source->pitch;
        count rest = job->target.width - x;
        count made = !wide ? 0 : job->stride_x == 1 ? side_by_side(job, &epilogue, &window, 1, left, rest)
                                                    : side_by_side(job, &epilogue, &window, 2, left, rest);
        if (made) {
            x += made - 1, window.target += made * job->target.pitch;
            continue;
        }
        if (kind == AVERAGE) window.share = share_of(job, &window, top, left);
        for (; c + AT_ONCE * LANES <= channels; c += AT_ONCE * LANES)
            reduce(job, &epilogue, &window, kind, half, c, AT_ONCE, LANES);
        for (; c < channels; c += LANES) reduce(job, &epilogue, &window, kind, half, c, 1, channels - c);
        window.target += job->target.pitch;
        if (window.residual) window.residual += epilogue.residual.pitch;
    }
}

LOOP void run_window(const Job *job, count first_row, count rows) {
    count band = job->bottom - job->top;
    for (count row = first_row; row < first_row + rows; row++) {
        count sample = row / band, y = job->top + row % band;
        if (job->kind == MAXIMUM) reduce_row(job, MAXIMUM, 0, sample, y);
        else if (job->kind == AVERAGE) reduce_row(job, AVERAGE, 0, sample, y);
        else if (job->half) reduce_row(job, DEPTHWISE, 1, sample, y);
        else reduce_row(job, DEPTHWISE, 0, sample, y);
    }
}
