/* Products with filters that were laid out in panels when they were loaded.
 *
 * The BLAS packs both of its factors at every call and leaves the epilogue to a second pass, which costs a thin layer
 * as much as its arithmetic does. A panel holds PANEL filters, interleaved: [weight][filter]. The last may hold fewer.
 */
#include "loops.h"

#define TILE_ROWS 6

#define FOR_EACH_WIDTH "tile.h"
#include "widths.h"

#if defined(__x86_64__)
/* Four panels at a time and then fewer. Returns how many filters are done. */
TARGET static count wide_panels(const Epilogue *epilogue, const Pixel *pixels, count n, const float *panels,
                                count depth, count first, count filters) {
    count done = 0;
    for (; done + 4 * PANEL <= filters; done += 4 * PANEL)
        wide_tiles(epilogue, pixels, n, panels + done * depth, depth, first + done, 4);
    for (; done + 2 * PANEL <= filters; done += 2 * PANEL)
        wide_tiles(epilogue, pixels, n, panels + done * depth, depth, first + done, 2);
    for (; done + PANEL <= filters; done += PANEL)
        wide_tiles(epilogue, pixels, n, panels + done * depth, depth, first + done, 1);
    return done;
}
#endif

/* Up to a vector of the filters of a last panel, which holds `width`. */
LOOP static void last_filters(const Epilogue *epilogue, const Pixel *pixels, count n, const float *panel, count depth,
                              count width, count channel, count filters) {
    for (count first = 0; first < n; first += 8) {
        const float *sources[8];
        vector sums[8];
        for (int r = 0; r < 8; r++) sums[r] = spread(0), sources[r] = pixels[least(first + r, n - 1)].source;
        for (count k = 0; k < depth; k++) {
            vector weights = load(panel + k * width, filters);
            for (int r = 0; r < 8; r++) sums[r] += sources[r][k] * weights;
        }
        for (count r = 0; r < least(8, n - first); r++)
            put(epilogue, sums[r], pixels[first + r].target, pixels[first + r].residual, channel, filters);
    }
}

LOOP void multiply_panels(const Job *job, WorkItem block, const Pixel *pixels, count n) {
    const Epilogue epilogue = job->epilogue;
    count depth = job->kernel_y * job->kernel_x * block.channels, done = 0;
    count first = job->first_filter + block.first_filter;
    const float *panels = (const float *)job->weights + block.first_filter * depth;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) done = wide_panels(&epilogue, pixels, n, panels, depth, first, block.filters);
#endif
    for (; done + PANEL <= block.filters; done += PANEL)
        narrow_tiles(&epilogue, pixels, n, panels + done * depth, depth, first + done, PANEL / LANES);
    for (count width = block.filters - done, k = 0; k < width; k += LANES)
        last_filters(&epilogue, pixels, n, panels + done * depth + k, depth, width, first + done + k, width - k);
}
