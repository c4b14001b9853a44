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

#define FOR_EACH_WIDTH "depthwise.h"
#include "widths.h"

static int suits_three_wide(const Job *job) {
    int plain = !job->half && !job->epilogue.residual.data && job->epilogue.first.slope == 1;
    return plain && job->kernel_x == 3 && job->kernel_y <= 3 && job->dilation_x * job->dilation_y == 1 &&
           job->stride_x <= 2 && job->target.channels % LANES == 0;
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
    int three_wide = kind == DEPTHWISE && !half && suits_three_wide(job);
    __auto_type side_by_side = narrow_side_by_side;
#if defined(__x86_64__)
    if (channels % 16 == 0 && __builtin_cpu_supports("avx512f")) side_by_side = wide_side_by_side;
#endif
    for (count x = 0; x < job->target.width; x++) {
        count left = x * job->stride_x - job->pad_left, c = 0;
        window.across = taps_inside(left, job->kernel_x, job->dilation_x, 0, source->width);
        window.corner = rows + (left + window.across.first * job->dilation_x) * source->pitch;
        count made = three_wide ? side_by_side(job, &epilogue, &window, left, job->target.width - x) : 0;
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
