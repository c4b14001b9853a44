/* One tile of a product, for panels.c, which has widths.h include this once for each width of vector. */
#define EACH _Pragma("GCC unroll 6") for (int r = 0; r < rows; r++) _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++)
#define CLAMP(relu)                                                                         \
    if ((relu).used) {                                                                      \
        const Lanes low = (relu).low - (Lanes){0}, high = (relu).high - (Lanes){0};         \
        const float slope = (relu).slope;                                                   \
        if (slope != 1) EACH sums[r][v] = MAXIMUM_OF(sums[r][v] * slope, sums[r][v]);       \
        EACH sums[r][v] = MINIMUM_OF(high, MAXIMUM_OF(low, sums[r][v]));                    \
    }

/* `rows` pixels by `vectors` vectors of filters. The sums stay in registers through the epilogue. */
INLINED void NAME(tile)(const Epilogue *epilogue, const Pixel *pixels, const float *panel, count depth, count channel,
                        int rows, int vectors) {
    Lanes sums[TILE_ROWS][4];
    count apart = WIDE < PANEL ? WIDE : PANEL * depth;
    EACH sums[r][v] = (Lanes){0};
    _Pragma("GCC unroll 2") for (count k = 0; k < depth; k++) {
        const float *weights = panel + k * PANEL;
        EACH sums[r][v] += pixels[r].source[k] * AT(weights + v * apart);
    }
    if (epilogue->scale) EACH sums[r][v] *= AT(epilogue->scale + channel + v * WIDE);
    if (epilogue->bias) EACH sums[r][v] += AT(epilogue->bias + channel + v * WIDE);
    CLAMP(epilogue->first)
    if (pixels->residual) {
        EACH sums[r][v] += AT(pixels[r].residual + channel + v * WIDE);
        CLAMP(epilogue->last)
    }
    EACH AT(pixels[r].target + channel + v * WIDE) = sums[r][v];
}

INLINED void NAME(tiles)(const Epilogue *epilogue, const Pixel *pixels, count n, const float *panel, count depth,
                         count channel, int vectors) {
    for (; n >= TILE_ROWS && n != TILE_ROWS + 1; n -= TILE_ROWS, pixels += TILE_ROWS)
        NAME(tile)(epilogue, pixels, panel, depth, channel, TILE_ROWS, vectors);
    for (; n >= 4; n -= 4, pixels += 4) NAME(tile)(epilogue, pixels, panel, depth, channel, 4, vectors);
    if (n == 3) NAME(tile)(epilogue, pixels, panel, depth, channel, 3, vectors);
    if (n == 2) NAME(tile)(epilogue, pixels, panel, depth, channel, 2, vectors);
    if (n == 1) NAME(tile)(epilogue, pixels, panel, depth, channel, 1, vectors);
}
