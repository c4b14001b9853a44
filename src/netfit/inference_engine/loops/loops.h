/* What the compiled loops share: eight-lane vectors, the description of a job, and the last step of every kernel.
 *
 * Matrix products, but for those in panels.c, go to the BLAS that NumPy has loaded. The loops allocate nothing.
 * kernels/compiled.py mirrors the structures here, and kernels/ has the same arithmetic on arrays.
 */
#ifndef NETFIT_LOOPS_H
#define NETFIT_LOOPS_H

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define LOOP __attribute__((target("avx2,fma,f16c")))
#else
#define LOOP
#endif
#define INLINE static inline __attribute__((always_inline)) LOOP

#define LANES 8
#define PANEL 16          /* filters; as in planning/weight_layouts.py */
#define MOST_CHANNELS 512 /* in one block; planning/methods.py keeps to it */

typedef int64_t count;
typedef float vector __attribute__((vector_size(32), aligned(4)));
typedef int32_t mask __attribute__((vector_size(32), aligned(4)));
typedef uint32_t bits __attribute__((vector_size(32), aligned(4)));

/* Channels last. Only `kept` rows of a sample are held, row y at y % kept; pixels lie `pitch` floats apart. */
typedef struct {
    float *data;
    count samples, height, width, channels, kept, pitch;
} Image;

/* The larger of x and slope * x, then held between low and high. */
typedef struct {
    float slope, low, high;
    int32_t used;
} ClampedRelu;

/* last(first(x * scale + bias) + residual); a null pointer leaves its part out. */
typedef struct {
    const float *scale, *bias;
    Image residual;
    ClampedRelu first, last;
} Epilogue;

/* Samples, heads and rows, each that many bytes apart. `group` heads of the queries share one of its heads. */
typedef struct {
    char *data;
    count sample, head, row, group;
} Strided;

enum { ADD, CHOOSE, FILL_TRUE, FILL_FALSE };

/* Floats for ADD, and otherwise booleans. */
typedef struct {
    Strided values;
    count mode;
    float if_true, if_false;
} Mask;

/* As Attention in graph/operators.py, for a band of the queries. */
typedef struct {
    Strided result, query, key, value;
    Mask masks[3];
    count mask_count, samples, heads, queries, keys, key_width, value_width;
    count keys_transposed, first_reach, last_reach, hides_nan;
    float scale, softcap, blind_result;
} Attention;

enum {
    WINOGRAD, IM2COL, DIRECT, PACKED,                               /* by blocks of filters */
    DEPTHWISE, MAXIMUM, AVERAGE,                                    /* windows.c */
    LAYER_NORM, RMS_NORM, SOFTMAX, GELU, GELU_TANH, SWISH, SIGMOID, /* pixels.c */
    ATTENTION
};

/* The rows [top, bottom) and the filters [first_filter, first_filter + filters) of one operator's result. */
typedef struct {
    count kind;
    Image source, target;
    Epilogue epilogue;
    count kernel_y, kernel_x, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left, pad_bottom, pad_right;
    count groups, transposed, count_padding;
    const void *weights; /* [filter][tap][channel]; [36][filter][channel] if stored; [tap][channel] if depthwise; or panels */
    count half, stored;
    count top, bottom, first_filter, filters;
    count block_units, block_filters, block_channels;
    double parameter; /* a norm's epsilon, or Swish's alpha */
    const Attention *attention;
} Job;

/* One thread's piece of a convolution. Units are pixels, tiles or row segments, by the algorithm. */
typedef struct {
    count first_unit, units;
    count first_filter, filters; /* among the job's weights */
    count first_channel, channels; /* of the source, for the filters' group */
} WorkItem;

/* One pixel of a result: its column of the source, and where its first channel and its residual's lie. */
typedef struct {
    const float *source, *residual;
    float *target;
} Pixel;

/* c[m][n] = (add ? c : 0) + a[m][k] . b[n][k] */
void multiply(count m, count n, count k, const float *a, count lda, const float *b, count ldb, float *c, int add);

/* The same times `scale`, where b is [k][n] unless it is `transposed`. */
void product(count m, count n, count k, float scale, const float *a, count lda, const float *b, count ldb,
             int transposed, float *c, int add);

count attention_units(const Attention *attention);
count winograd_units(const Job *job);
count direct_units(const Job *job);
LOOP void run_winograd(const Job *job, WorkItem block, float *scratch);
LOOP void run_im2col(const Job *job, WorkItem block, float *scratch);
LOOP void run_packed(const Job *job, WorkItem block, float *scratch);
LOOP void multiply_panels(const Job *job, WorkItem block, const Pixel *pixels, count n);
LOOP void run_direct(const Job *job, WorkItem block, float *scratch);
LOOP void run_window(const Job *job, count first_row, count rows);
LOOP void run_pixels(const Job *job, count first_row, count rows);
LOOP void run_attention(const Attention *attention, count unit, float *scratch);

static inline count least(count a, count b) { return a < b ? a : b; }
static inline count most(count a, count b) { return a > b ? a : b; }
static inline count divide_up(count a, count b) { return (a + b - 1) / b; }

static inline float *row_at(const Image *image, count sample, count y) {
    return image->data + (sample * image->kept + (y < image->kept ? y : y % image->kept)) * image->width * image->pitch;
}

INLINE vector spread(float x) { return (vector){x, x, x, x, x, x, x, x}; }
INLINE vector choose(mask where, vector a, vector b) { return (vector)((where & (mask)a) | (~where & (mask)b)); }

/* In each load and store, `n` is how many values are left; no more than that are touched. */
#if defined(__x86_64__)
INLINE __m256i first_lanes(count n) { return (__m256i)((mask){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)n); }
INLINE vector load_few(const float *p, count n) { return _mm256_maskload_ps(p, first_lanes(n)); }
INLINE void store_few(float *p, vector v, count n) { _mm256_maskstore_ps(p, first_lanes(n), v); }
INLINE vector widen(const uint16_t *p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p)); }
INLINE vector at_least(vector v, vector low) { return _mm256_max_ps(low, v); }
INLINE vector at_most(vector v, vector high) { return _mm256_min_ps(high, v); }
#else
INLINE vector load_few(const float *p, count n) {
    vector v = {0};
    for (count i = 0; i < n; i++) v[i] = p[i];
    return v;
}
INLINE void store_few(float *p, vector v, count n) {
    for (count i = 0; i < n; i++) p[i] = v[i];
}
INLINE vector widen(const uint16_t *p) {
    mask bits = {p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]};
    vector size = (vector)((bits & 0x7fff) << 13) * 0x1p112f; /* finite values only, which loading ensures */
    return choose(bits > 0x7fff, -size, size);
}
INLINE vector at_least(vector v, vector low) { return choose(v < low, low, v); }
INLINE vector at_most(vector v, vector high) { return choose(v > high, high, v); }
#endif

INLINE vector load(const float *p, count n) { return n >= LANES ? *(const vector *)p : load_few(p, n); }

INLINE void store(float *p, vector v, count n) {
    if (n >= LANES) *(vector *)p = v;
    else store_few(p, v, n);
}

INLINE vector load_weights(const void *weights, count half, count index, count n) {
    if (!half) return load((const float *)weights + index, n);
    const uint16_t *p = (const uint16_t *)weights + index;
    if (n >= LANES) return widen(p);
    uint16_t few[LANES];
    for (count i = 0; i < LANES; i++) few[i] = i < n ? p[i] : 0;
    return widen(few);
}

INLINE vector clamped_relu(const ClampedRelu *relu, vector v) {
    if (!relu->used) return v;
    if (relu->slope != 1) v = at_least(v, v * relu->slope);
    return at_most(at_least(v, spread(relu->low)), spread(relu->high));
}

/* Apply the epilogue to the values of one pixel from `channel` on. `target` and `residual` point at the pixel's first channel. */
INLINE void put(const Epilogue *epilogue, vector v, float *target, const float *residual, count channel, count n) {
    if (epilogue->scale) v *= load(epilogue->scale + channel, n);
    if (epilogue->bias) v += load(epilogue->bias + channel, n);
    v = clamped_relu(&epilogue->first, v);
    if (residual) v = clamped_relu(&epilogue->last, v + load(residual + channel, n));
    store(target + channel, v, n);
}

static inline const float *residual_at(const Epilogue *epilogue, count sample, count y, count x) {
    return epilogue->residual.data ? row_at(&epilogue->residual, sample, y) + x * epilogue->residual.pitch : NULL;
}

#endif
