/* Winograd F(4x4, 3x3) at the points 0, 1, -1, 2, -2 and infinity (Lavin and Gray, arXiv:1509.09308, section 4.3). */
#include "loops.h"

/* Floats between planes, so that 36 planes whose size is a power of two do not share one cache set. */
#define GAP 16

static const float ZEROS[MOST_CHANNELS];

typedef struct {
    count sample, y, x;
} Tile;

count winograd_units(const Job *job) {
    return job->target.samples * divide_up(job->bottom - job->top, 4) * divide_up(job->target.width, 4);
}

static Tile tile_at(const Job *job, count unit) {
    count across = divide_up(job->target.width, 4), down = divide_up(job->bottom - job->top, 4);
    return (Tile){unit / across / down, job->top + unit / across % down * 4, unit % across * 4};
}

INLINE void input_line(const vector d[6], vector out[6]) {
    vector a = d[4] - 4 * d[2], b = d[3] - 4 * d[1], c = d[4] - d[2], e = d[3] - d[1];
    out[0] = 4 * d[0] + (a - d[2]);
    out[1] = a + b;
    out[2] = a - b;
    out[3] = c + 2 * e;
    out[4] = c - 2 * e;
    out[5] = (d[5] - d[3]) - 4 * e;
}

INLINE void output_line(const vector m[6], vector out[4]) {
    vector a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], d = m[3] - m[4];
    out[0] = m[0] + a + c;
    out[1] = b + 2 * d;
    out[2] = a + 4 * c;
    out[3] = b + 8 * d + m[5];
}

INLINE void input_lanes(const float *const pixels[6][6], count c, count n, float *out, count plane) {
    vector columns[6][6], line[6], result[6];
    for (int x = 0; x < 6; x++) {
        for (int y = 0; y < 6; y++) line[y] = load(pixels[y][x] + c, n);
        input_line(line, columns[x]);
    }
    for (int y = 0; y < 6; y++) {
        for (int x = 0; x < 6; x++) line[x] = columns[x][y];
        input_line(line, result);
        for (int x = 0; x < 6; x++, out += plane) store(out + c, result[x], n);
    }
}

LOOP static void transform_input(const Job *job, Tile tile, count first, count channels, float *out, count plane) {
    const Image *source = &job->source;
    const float *pixels[6][6];
    count rows = least(job->bottom - tile.y, 4) + 2; /* rows below the band are not made yet */
    for (int i = 0; i < 6; i++) {
        count y = tile.y + i - job->pad_top;
        const float *row = i < rows && y >= 0 && y < source->height ? row_at(source, tile.sample, y) + first : NULL;
        for (int j = 0; j < 6; j++) {
            count x = tile.x + j - job->pad_left;
            pixels[i][j] = row && x >= 0 && x < source->width ? row + x * source->pitch : ZEROS;
        }
    }
    count c = 0;
    for (; c + LANES <= channels; c += LANES) input_lanes(pixels, c, LANES, out, plane);
    if (c < channels) input_lanes(pixels, c, channels - c, out, plane);
}

INLINE void filter_lanes(const void *weights, count half, count at, count tap, const float g[3], count n, float *out,
                         count plane) {
    vector h[3];
    for (int x = 0; x < 3; x++)
        h[x] = g[0] * load_weights(weights, half, at + x * tap, n) +
               g[1] * load_weights(weights, half, at + (3 + x) * tap, n) +
               g[2] * load_weights(weights, half, at + (6 + x) * tap, n);
    vector a = (h[0] + h[2]) * (-1.f / 6), b = h[0] * (1.f / 24) + h[2] * (1.f / 6);
    store(out, h[0] * .25f, n);
    store(out + plane, a - h[1] * (1.f / 6), n);
    store(out + 2 * plane, a + h[1] * (1.f / 6), n);
    store(out + 3 * plane, b + h[1] * (1.f / 12), n);
    store(out + 4 * plane, b - h[1] * (1.f / 12), n);
    store(out + 5 * plane, h[2], n);
}

/* Six of the 36 planes of the transformed filters: few enough to stay in the cache until they are used. */
LOOP static void transform_filters(const Job *job, WorkItem block, int row, count first, count channels, float *out,
                                   count plane) {
    static const float G[6][3] = {
        {.25f, 0, 0},
        {-1.f / 6, -1.f / 6, -1.f / 6},
        {-1.f / 6, 1.f / 6, -1.f / 6},
        {1.f / 24, 1.f / 12, 1.f / 6},
        {1.f / 24, -1.f / 12, 1.f / 6},
        {0, 0, 1},
    };
    const float g[3] = {G[row][0], G[row][1], G[row][2]};
    const void *weights = job->weights;
    count tap = block.channels, whole = channels - channels % LANES;
    for (count k = 0; k < block.filters; k++, out += channels) {
        count at = (block.first_filter + k) * 9 * tap + first;
        if (job->half)
            for (count c = 0; c < whole; c += LANES) filter_lanes(weights, 1, at + c, tap, g, LANES, out + c, plane);
        else
            for (count c = 0; c < whole; c += LANES) filter_lanes(weights, 0, at + c, tap, g, LANES, out + c, plane);
        if (whole < channels) filter_lanes(weights, job->half, at + whole, tap, g, channels - whole, out + whole, plane);
    }
}

typedef struct {
    count rows, columns, pitch, residual_pitch;
    float *target[4];
    const float *residual[4];
} Patch;

INLINE void output_lanes(const Epilogue *epilogue, const Patch *patch, const float *sums, count plane, count channel,
                         count n) {
    vector rows[6][4], line[6], result[4];
    for (int y = 0; y < 6; y++) {
        for (int x = 0; x < 6; x++, sums += plane) line[x] = load(sums, n);
        output_line(line, rows[y]);
    }
    for (count x = 0; x < patch->columns; x++) {
        for (int y = 0; y < 6; y++) line[y] = rows[y][x];
        output_line(line, result);
        for (int y = 0; y < 4; y++) {
            if (y >= patch->rows) break;
            const float *residual = patch->residual[y] ? patch->residual[y] + x * patch->residual_pitch : NULL;
            put(epilogue, result[y], patch->target[y] + x * patch->pitch, residual, channel, n);
        }
    }
}

LOOP static void transform_output(const Job *job, Tile tile, WorkItem block, const float *sums, count plane) {
    const Epilogue epilogue = job->epilogue;
    Patch patch = {least(job->bottom - tile.y, 4), least(job->target.width - tile.x, 4), job->target.pitch,
                   epilogue.residual.pitch, {0}, {0}};
    for (count y = 0; y < patch.rows; y++) {
        patch.target[y] = row_at(&job->target, tile.sample, tile.y + y) + tile.x * patch.pitch;
        patch.residual[y] = residual_at(&epilogue, tile.sample, tile.y + y, tile.x);
    }
    count first = job->first_filter + block.first_filter, k = 0;
    for (; k + LANES <= block.filters; k += LANES) output_lanes(&epilogue, &patch, sums + k, plane, first + k, LANES);
    if (k < block.filters) output_lanes(&epilogue, &patch, sums + k, plane, first + k, block.filters - k);
}

LOOP void run_winograd(const Job *job, WorkItem block, float *scratch) {
    count sum_plane = block.units * block.filters + GAP, input_plane = block.units * job->block_channels + GAP;
    count filter_plane = block.filters * job->block_channels + GAP;
    float *sums = scratch, *inputs = sums + 36 * sum_plane, *filters = inputs + 36 * input_plane;
    for (count first = 0; first < block.channels; first += job->block_channels) {
        count channels = least(job->block_channels, block.channels - first);
        for (count unit = 0; unit < block.units; unit++)
            transform_input(job, tile_at(job, block.first_unit + unit), block.first_channel + first, channels,
                            inputs + unit * channels, input_plane);
        for (int point = 0; point < 36; point++) {
            const float *b = filters + point % 6 * filter_plane;
            if (job->stored)
                b = (const float *)job->weights + (point * job->filters + block.first_filter) * block.channels + first;
            else if (point % 6 == 0)
                transform_filters(job, block, point / 6, first, channels, filters, filter_plane);
            multiply(block.units, block.filters, channels, inputs + point * input_plane, channels, b,
                     job->stored ? block.channels : channels, sums + point * sum_plane, first > 0);
        }
    }
    for (count unit = 0; unit < block.units; unit++)
        transform_output(job, tile_at(job, block.first_unit + unit), block, sums + unit * block.filters, sum_plane);
}
