/* The entry points: a job is cut into blocks, which the calling thread and any helpers claim one at a time.
 *
 * Each thread starts on its own share of the blocks, so from one layer to the next it mostly reads what it wrote, from
 * its own cache. Then it helps with the other shares.
 *
 * Helpers are Python's threads, parked in netfit_help for the length of a run. They spin, because a small layer takes
 * less time than waking a thread does. The caller never waits for a helper that has claimed nothing.
 */
#include <sched.h>
#include <stdatomic.h>

#include "loops.h"

#define EXPORT __attribute__((visibility("default")))
#define SPINS_BEFORE_YIELD 256
#define MOST_SHARES 16

typedef struct {
    _Atomic count unfinished, dismissed;
    const Job *job;
    count blocks, shares;
    _Atomic count unclaimed[MOST_SHARES];
} WorkerPool;

enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112 };

#define GEMM(I) void (*)(int, int, int, I, I, I, float, const float *, I, const float *, I, float, float *, I)
#define GEMV(I) void (*)(int, int, I, I, float, const float *, I, const float *, I, float, float *, I)

static void (*sgemm)(void), (*sgemv)(void);
static count wide_integers;

/* Returns 0 if this processor lacks the instructions that the loops were built with. */
EXPORT int netfit_start(void (*gemm)(void), void (*gemv)(void), count wide) {
    sgemm = gemm, sgemv = gemv, wide_integers = wide;
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return 1;
#endif
}

/* So that a build older than the Python beside it is noticed. */
EXPORT count netfit_job_size(void) { return sizeof(Job) + sizeof(Attention) + sizeof(WorkerPool); }

void product(count m, count n, count k, float scale, const float *a, count lda, const float *b, count ldb,
             int transposed, float *c, int add) {
    int way = transposed ? TRANSPOSED : PLAIN;
    if (wide_integers) ((GEMM(int64_t))sgemm)(ROW_MAJOR, PLAIN, way, m, n, k, scale, a, lda, b, ldb, add, c, n);
    else ((GEMM(int))sgemm)(ROW_MAJOR, PLAIN, way, m, n, k, scale, a, lda, b, ldb, add, c, n);
}

void multiply(count m, count n, count k, const float *a, count lda, const float *b, count ldb, float *c, int add) {
    if (m > 1) product(m, n, k, 1, a, lda, b, ldb, 1, c, add);
    else if (wide_integers) ((GEMV(int64_t))sgemv)(ROW_MAJOR, PLAIN, n, k, 1, b, ldb, a, 1, add, c, 1);
    else ((GEMV(int))sgemv)(ROW_MAJOR, PLAIN, n, k, 1, b, ldb, a, 1, add, c, 1);
}

static count units(const Job *job) {
    count rows = job->target.samples * (job->bottom - job->top);
    if (job->kind == ATTENTION) return attention_units(job->attention);
    if (job->kind == WINOGRAD) return winograd_units(job);
    if (job->kind == DIRECT) return direct_units(job);
    return job->kind == IM2COL || job->kind == PACKED ? rows * job->target.width : rows;
}

static count unit_blocks(const Job *job) {
    return job->kind == DIRECT ? units(job) : divide_up(units(job), job->block_units);
}

static count filter_blocks(const Job *job) {
    return job->kind >= DEPTHWISE ? 1 : job->groups * divide_up(job->filters / job->groups, job->block_filters);
}

static void run_block(const Job *job, count index, float *scratch) {
    count across = filter_blocks(job), down = unit_blocks(job), total = units(job), place = index / across;
    WorkItem block = {.first_unit = place * total / down};
    block.units = (place + 1) * total / down - block.first_unit;
    if (job->kind >= DEPTHWISE) {
        if (job->kind == ATTENTION) run_attention(job->attention, block.first_unit, scratch);
        else (job->kind >= LAYER_NORM ? run_pixels : run_window)(job, block.first_unit, block.units);
        return;
    }
    count per_group = across / job->groups, group = index % across / per_group, filters = job->filters / job->groups;
    count first = index % per_group * job->block_filters;
    block.first_filter = group * filters + first;
    block.filters = least(job->block_filters, filters - first);
    block.channels = job->source.channels / job->groups;
    block.first_channel = group * block.channels;
    if (job->kind == PACKED) run_packed(job, block, scratch);
    else (job->kind == WINOGRAD ? run_winograd : job->kind == IM2COL ? run_im2col : run_direct)(job, block, scratch);
}

static count share_start(const WorkerPool *pool, count share) { return share * pool->blocks / pool->shares; }

/* Run one block if any is unclaimed. The job cannot change between a claim and its end. */
static int work(WorkerPool *pool, count worker, float *scratch) {
    for (count turn = 0; turn < pool->shares; turn++) {
        count share = (worker + turn) % pool->shares, left = atomic_load(&pool->unclaimed[share]);
        while (left > 0) {
            if (atomic_compare_exchange_weak(&pool->unclaimed[share], &left, left - 1)) {
                run_block(pool->job, share_start(pool, share + 1) - left, scratch);
                atomic_fetch_sub(&pool->unfinished, 1);
                return 1;
            }
        }
    }
    return 0;
}

static void rest(count spins) {
#if defined(__x86_64__)
    _mm_pause();
#endif
    if (spins > SPINS_BEFORE_YIELD) sched_yield();
}

EXPORT void netfit_run(WorkerPool *pool, const Job *job, float *scratch) {
    pool->job = job;
    pool->blocks = unit_blocks(job) * filter_blocks(job);
    atomic_store(&pool->unfinished, pool->blocks);
    for (count share = 0; share < pool->shares; share++)
        atomic_store(&pool->unclaimed[share], share_start(pool, share + 1) - share_start(pool, share));
    while (work(pool, 0, scratch)) continue;
    for (count spins = 0; atomic_load(&pool->unfinished); spins++) rest(spins);
}

EXPORT void netfit_help(WorkerPool *pool, float *scratch, count worker) {
    for (count spins = 0; !atomic_load(&pool->dismissed); spins++) {
        if (work(pool, worker, scratch)) spins = 0;
        else rest(spins);
    }
}
