/* Attention, a block of queries against a block of keys at a time, so that only that block of scores ever exists.
 *
 * Each query keeps its largest score so far and the sum of its weights, and rescales what it has gathered when a
 * larger score turns up (Milakov and Gimelshein, arXiv:1805.02867).
 */
#include <string.h>

#include "functions.h"

#define SCRATCH_FLOATS (1 << 16) /* SCRATCH_BYTES in planning/methods.py */
#define KEYS 512
#define MOST_QUERIES 128
#define LEAST_WEIGHT -64.f /* as an exponent; smaller weights change nothing, and their products are slow subnormals */

static count query_blocks(const Attention *a) {
    return divide_up(a->queries, least(MOST_QUERIES, SCRATCH_FLOATS / (least(a->keys, KEYS) + a->value_width)));
}

count attention_units(const Attention *a) { return a->samples * a->heads * query_blocks(a); }

static inline char *at(const Strided *tensor, count sample, count head, count row) {
    return tensor->data + sample * tensor->sample + head / tensor->group * tensor->head + row * tensor->row;
}

INLINE void apply(const Mask *given, const char *row, count first, float *restrict scores, count n) {
    const float *restrict terms = (const float *)row + first, if_true = given->if_true, if_false = given->if_false;
    const char *restrict flags = row + first;
    if (given->mode == ADD)
        for (count i = 0; i < n; i++) scores[i] += terms[i];
    else if (given->mode == CHOOSE)
        for (count i = 0; i < n; i++) scores[i] += flags[i] ? if_true : if_false;
    else if (given->mode == FILL_TRUE)
        for (count i = 0; i < n; i++) scores[i] = flags[i] ? if_true : scores[i];
    else
        for (count i = 0; i < n; i++) scores[i] = flags[i] ? scores[i] : if_false;
}

/* Cap and mask one query's scores for the keys from `first` on. */
INLINE void adjust(const Attention *a, count sample, count head, count query, count first, float *scores, count n) {
    for (count i = 0; a->softcap > 0 && i < n; i++) scores[i] = a->softcap * tanhf(scores[i] / a->softcap);
    for (count m = 0; m < a->mask_count; m++)
        apply(&a->masks[m], at(&a->masks[m].values, sample, head, query), first, scores, n);
    for (count i = 0; i < least(query + a->first_reach - first, n); i++) scores[i] = -INFINITY;
    for (count i = most(query + a->last_reach + 1 - first, 0); i < n; i++) scores[i] = -INFINITY;
}

LOOP void run_attention(const Attention *a, count unit, float *scratch) {
    count blocks = query_blocks(a), sample = unit / blocks / a->heads, head = unit / blocks % a->heads;
    count top = unit % blocks * a->queries / blocks, rows = (unit % blocks + 1) * a->queries / blocks - top;
    count width = a->value_width, stop = least(a->keys, top + rows + a->last_reach);
    float *scores = scratch, *gathered = scratch + rows * least(a->keys, KEYS), tops[MOST_QUERIES], sums[MOST_QUERIES];
    const float *queries = (const float *)at(&a->query, sample, head, top);
    memset(gathered, 0, (size_t)(rows * width) * sizeof(float));
    for (count row = 0; row < rows; row++) tops[row] = -INFINITY, sums[row] = 0;
    for (count first = most(top + a->first_reach, 0); first < stop; first += KEYS) {
        count n = least(KEYS, stop - first);
        const float *keys = (const float *)at(&a->key, sample, head, a->keys_transposed ? 0 : first);
        product(rows, n, a->key_width, a->scale, queries, a->query.row / 4, keys + (a->keys_transposed ? first : 0),
                a->key.row / 4, !a->keys_transposed, scores, 0);
        for (count row = 0; row < rows; row++) {
            float *own = scores + row * n;
            adjust(a, sample, head, top + row, first, own, n);
            float best = largest(own, n);
            if (best > tops[row]) {
                float factor = sums[row] == 0 ? 0 : expf(tops[row] - best);
                scale_values(gathered + row * width, gathered + row * width, width, factor);
                sums[row] *= factor, tops[row] = best;
            }
            sums[row] += exponentials(own, own, n, tops[row] == -INFINITY ? 0 : tops[row], LEAST_WEIGHT);
        }
        product(rows, width, n, 1, scores, n, (const float *)at(&a->value, sample, head, first), a->value.row / 4, 0,
                gathered, 1);
    }
    for (count row = 0; row < rows; row++) {
        int blind = !(sums[row] > 0); /* It saw no key, or a NaN. */
        float *to = (float *)at(&a->result, sample, head, top + row);
        if (!blind) scale_values(to, gathered + row * width, width, 1 / sums[row]);
        for (count i = 0; blind && i < width; i++) to[i] = sums[row] == 0 || a->hides_nan ? a->blind_result : NAN;
    }
}
