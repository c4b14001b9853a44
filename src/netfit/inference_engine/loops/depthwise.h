/* The common depthwise convolution, for windows.c, which has widths.h include this once for each width of vector. */

/* A depthwise window three taps wide, for `pixels` pixels side by side, which share weights and most of their source.
 * `before` and `after` say that the first or the last column is padding. */
INLINED void NAME(three_wide)(const Job *job, const Epilogue *epilogue, const Window *window, int stride, int pixels,
                              int before, int after) {
    const count pitch = job->source.pitch, channels = job->target.channels, apart = job->target.pitch;
    const count rows = window->down.stop - window->down.first;
    const int columns = (pixels - 1) * stride + 3;
    const float *weights = (const float *)job->weights + window->down.first * 3 * channels, *corners[3];
    for (count i = 0, slot = window->slot; i < rows; i++, slot = slot + 1 < job->source.kept ? slot + 1 : 0)
        corners[i] = window->corner + slot * job->source.width * pitch;
    for (count c = 0; c < channels; c += WIDE) {
        Lanes sums[SIDE_BY_SIDE];
        for (int p = 0; p < pixels; p++) sums[p] = (Lanes){0};
        for (count i = 0; i < rows; i++) {
            Lanes taps[3];
            for (int j = 0; j < 3; j++) taps[j] = AT(weights + (3 * i + j) * channels + c);
            UNROLLED for (int x = before; x < columns - after; x++) {
                Lanes v = AT(corners[i] + (x - before) * pitch + c);
                UNROLLED for (int p = 0; p < pixels; p++)
                    if (x >= p * stride && x < p * stride + 3) sums[p] += v * taps[x - p * stride];
            }
        }
        Lanes scale = epilogue->scale ? AT(epilogue->scale + c) : 1 - (Lanes){0};
        Lanes bias = epilogue->bias ? AT(epilogue->bias + c) : (Lanes){0};
        Lanes low = epilogue->first.low - (Lanes){0}, high = epilogue->first.high - (Lanes){0};
        UNROLLED for (int p = 0; p < pixels; p++)
            AT(window->target + p * apart + c) = MINIMUM_OF(high, MAXIMUM_OF(low, sums[p] * scale + bias));
    }
}

/* Returns how many pixels it made, from the one whose window starts at the column `left`; maybe none. */
INLINED count NAME(strided)(const Job *job, const Epilogue *epilogue, const Window *window, int stride, count left,
                            count pixels) {
    pixels = least(pixels, SIDE_BY_SIDE);
    count beyond = left + (pixels - 1) * stride + 3 - job->source.width;
    int full = pixels == SIDE_BY_SIDE && beyond <= 0;
    if (full && left >= 0) NAME(three_wide)(job, epilogue, window, stride, SIDE_BY_SIDE, 0, 0);
    else if (full && left == -1) NAME(three_wide)(job, epilogue, window, stride, SIDE_BY_SIDE, 1, 0);
    else if (left < 0 || beyond != 1 || pixels == 1) return 0;
    else if (pixels == 2) NAME(three_wide)(job, epilogue, window, stride, 2, 0, 1);
    else if (pixels == 3) NAME(three_wide)(job, epilogue, window, stride, 3, 0, 1);
    else NAME(three_wide)(job, epilogue, window, stride, SIDE_BY_SIDE, 0, 1);
    return pixels;
}

TARGET static count NAME(side_by_side)(const Job *job, const Epilogue *epilogue, const Window *window, count left,
                                       count pixels) {
    return job->stride_x == 1 ? NAME(strided)(job, epilogue, window, 1, left, pixels)
                              : NAME(strided)(job, epilogue, window, 2, left, pixels);
}
