/* Convolution as plain matrix products: on a band of gathered columns, or tap by tap on the source where it lies. */
#include "loops.h"

/* Add (or write, if `add` is 0) the product with `depth` weights of each filter, from its weight `first` on. */
LOOP static void apply_weights(const Job *job, WorkItem block, count first, count depth, const float *a, count rows,
                               count lda, float *sums, int add, float *panel) {
    count length = job->kernel_y * job->kernel_x * block.channels, at = block.first_filter * length + first;
    if (!job->half) {
        multiply(rows, block.filters, depth, a, lda, (const float *)job->weights + at, length, sums, add);
        return;
    }
    for (count done = 0; done < depth; done += job->block_channels) {
        count n = least(job->block_channels, depth - done);
        for (count k = 0; k < block.filters; k++)
            for (count c = 0; c < n; c += LANES)
                store(panel + k * n + c, load_weights(job->weights, 1, at + k * length + done + c, n - c), n - c);
        multiply(rows, block.filters, n, a + done, lda, panel, n, sums, add || done);
    }
}

/* Apply the epilogue to `pixels` pixels of one row, `step` apart. */
LOOP static void put_pixels(const Job *job, WorkItem block, const float *sums, count sample, count y, count x,
                            count pixels, count step) {
    const Epilogue epilogue = job->epilogue;
    float *target = row_at(&job->target, sample, y) + x * job->target.pitch;
    const float *residual = residual_at(&epilogue, sample, y, x);
    count first = job->first_filter + block.first_filter;
    for (count pixel = 0; pixel < pixels; pixel++, sums += block.filters) {
        count k = 0;
        for (; k + LANES <= block.filters; k += LANES)
            put(&epilogue, load(sums + k, LANES), target, residual, first + k, LANES);
        if (k < block.filters)
            put(&epilogue, load(sums + k, block.filters - k), target, residual, first + k, block.filters - k);
        target += step * job->target.pitch;
        if (residual) residual += step * epilogue.residual.pitch;
    }
}

/* The pixels of a block that lie in one row. */
typedef struct {
    count sample, y, x, pixels;
} Run;

static Run run_at(const Job *job, WorkItem block, count done) {
    count unit = block.first_unit + done, width = job->target.width, rows = job->bottom - job->top;
    return (Run){unit / width / rows, job->top + unit / width % rows, unit % width,
                 least(width - unit % width, block.units - done)};
}

/* Copy `n` floats, or zeros if `from` is null. Partial stores are slow, so it may write up to a vector past them. */
INLINE void copy(float *to, const float *from, count n) {
    for (count i = 0; i < n; i += LANES) store(to + i, from ? load(from + i, n - i) : spread(0), LANES);
}

/* Each pixel's column is written in order, and has a spare vector at its end. */
LOOP static void gather(const Job *job, WorkItem block, Run run, float *columns) {
    const Image source = job->source;
    count line = job->kernel_x * block.channels, depth = job->kernel_y * line;
    int adjacent = job->dilation_x == 1 && source.pitch == block.channels;
    for (count i = 0; i < job->kernel_y; i++) {
        count y = run.y * job->stride_y + i * job->dilation_y - job->pad_top;
        const float *row = y >= 0 && y < source.height ? row_at(&source, run.sample, y) + block.first_channel : NULL;
        for (count pixel = 0; pixel < run.pixels; pixel++) {
            count x = (run.x + pixel) * job->stride_x - job->pad_left;
            float *to = columns + pixel * (depth + LANES) + i * line;
            if (row && adjacent && x >= 0 && x + job->kernel_x <= source.width) {
                copy(to, row + x * source.pitch, line);
                continue;
            }
            for (count j = 0; j < job->kernel_x; j++, x += job->dilation_x, to += block.channels)
                copy(to, row && x >= 0 && x < source.width ? row + x * source.pitch : NULL, block.channels);
        }
    }
}

/* A 1x1 convolution's columns are its source, so each stretch that is whole in memory is multiplied in place. */
LOOP static void multiply_source(const Job *job, WorkItem block, float *sums, float *panel) {
    count pitch = job->source.pitch;
    for (count done = 0; done < block.units;) {
        const float *start = NULL;
        count pixels = 0;
        while (done + pixels < block.units) {
            Run run = run_at(job, block, done + pixels);
            const float *here = row_at(&job->source, run.sample, run.y) + run.x * pitch + block.first_channel;
            if (!start) start = here;
            if (here != start + pixels * pitch) break;
            pixels += run.pixels;
        }
        apply_weights(job, block, 0, block.channels, start, pixels, pitch, sums + done * block.filters, 0, panel);
        done += pixels;
    }
}

static int is_one_tap(const Job *job) {
    return job->kernel_y * job->kernel_x == 1 && !(job->pad_top | job->pad_left | job->pad_bottom | job->pad_right);
}

#define MOST_PIXELS 96 /* PACKED_PIXELS in planning/methods.py */

/* As im2col, but so few pixels at a time that their columns are still in the cache when they are multiplied. */
LOOP void run_packed(const Job *job, WorkItem block, float *columns) {
    count pitch = job->kernel_y * job->kernel_x * block.channels + LANES, parts = divide_up(block.units, MOST_PIXELS);
    count step = least(divide_up(divide_up(block.units, parts), 6) * 6, job->block_units);
    Pixel pixels[MOST_PIXELS];
    for (count start = 0; start < block.units; start += step) {
        count n = least(step, block.units - start);
        for (count done = 0; done < n;) {
            Run run = run_at(job, block, start + done);
            run.pixels = least(run.pixels, n - done);
            Pixel pixel = {columns + done * pitch, residual_at(&job->epilogue, run.sample, run.y, run.x),
                           row_at(&job->target, run.sample, run.y) + run.x * job->target.pitch};
            count apart = is_one_tap(job) ? job->stride_x * job->source.pitch : pitch;
            if (is_one_tap(job)) pixel.source = row_at(&job->source, run.sample, run.y * job->stride_y) + run.x * apart;
            else gather(job, block, run, columns + done * pitch);
            for (count i = 0; i < run.pixels; i++) {
                pixels[done++] = pixel;
                pixel.source += apart, pixel.target += job->target.pitch;
                if (pixel.residual) pixel.residual += job->epilogue.residual.pitch;
            }
        }
        multiply_panels(job, block, pixels, n);
    }
}

LOOP void run_im2col(const Job *job, WorkItem block, float *scratch) {
    count depth = job->kernel_y * job->kernel_x * block.channels;
    float *sums = scratch, *panel = sums + block.units * block.filters;
    float *columns = panel + (job->half ? block.filters * job->block_channels : 0);
    Run run;
    if (is_one_tap(job) && job->stride_y == 1 && job->stride_x == 1) {
        multiply_source(job, block, sums, panel);
    } else {
        for (count done = 0; done < block.units; done += run.pixels)
            gather(job, block, run = run_at(job, block, done), columns + done * (depth + LANES));
        apply_weights(job, block, 0, depth, columns, block.units, depth + LANES, sums, 0, panel);
    }
    for (count done = 0; done < block.units; done += run.pixels) {
        run = run_at(job, block, done);
        put_pixels(job, block, sums + done * block.filters, run.sample, run.y, run.x, run.pixels, 1);
    }
}

/* A transposed convolution's row falls into `stride` phases, each of which uses taps of its own. */
static count phases(const Job *job) { return job->transposed ? job->stride_x : 1; }

static count segments(const Job *job) {
    return divide_up(divide_up(job->target.width, phases(job)), job->block_units);
}

count direct_units(const Job *job) {
    return job->target.samples * (job->bottom - job->top) * phases(job) * segments(job);
}

/* Where `tap` reads for the result at `position`; false if a transposed convolution skips it. */
static int tap_source(const Job *job, count position, count tap, count stride, count pad, count *source) {
    *source = job->transposed ? (position + pad - tap) / stride : position * stride + tap - pad;
    return !job->transposed || (position + pad - tap) % stride == 0;
}

LOOP void run_direct(const Job *job, WorkItem block, float *scratch) {
    const Image *source = &job->source;
    count step = phases(job), across = step * segments(job), rows = job->bottom - job->top, unit = block.first_unit;
    count sample = unit / across / rows, y = job->top + unit / across % rows;
    count x = unit % step + unit % across / step * job->block_units * step;
    count pixels = least(job->block_units, divide_up(job->target.width - x, step));
    count advance = job->transposed ? 1 : job->stride_x, from_y, from_x;
    float *sums = scratch, *panel = sums + job->block_units * block.filters;
    if (pixels <= 0) return;
    copy(sums, NULL, pixels * block.filters);
    for (count i = 0; i < job->kernel_y; i++) {
        if (!tap_source(job, y, i * job->dilation_y, job->stride_y, job->pad_top, &from_y)) continue;
        if (from_y < 0 || from_y >= source->height) continue;
        const float *row = row_at(source, sample, from_y) + block.first_channel;
        for (count j = 0; j < job->kernel_x; j++) {
            if (!tap_source(job, x, j * job->dilation_x, job->stride_x, job->pad_left, &from_x)) continue;
            count first = divide_up(most(-from_x, 0), advance);
            count stop = least(pixels, divide_up(most(source->width - from_x, 0), advance));
            if (first < stop)
                apply_weights(job, block, (i * job->kernel_x + j) * block.channels, block.channels,
                              row + (from_x + first * advance) * source->pitch, stop - first, advance * source->pitch,
                              sums + first * block.filters, 1, panel);
        }
    }
    put_pixels(job, block, sums, sample, y, x, pixels, step);
}
