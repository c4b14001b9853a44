/* Includes the file FOR_EACH_WIDTH once for vectors of eight floats, and on x86 again for AVX-512's sixteen.
 *
 * There NAME(x) is narrow_x or wide_x, and Lanes is a vector of WIDE floats. MAXIMUM_OF and MINIMUM_OF keep a NaN in
 * their second argument.
 */
#define Lanes NAME(lanes)
#define AT(pointer) (*(Lanes *)(pointer))
#define INLINED static inline __attribute__((always_inline)) TARGET

#define NAME(x) narrow_##x
#define TARGET LOOP
#define WIDE LANES
#define MAXIMUM_OF(bound, v) at_least(v, bound)
#define MINIMUM_OF(bound, v) at_most(v, bound)
typedef vector Lanes;
#include FOR_EACH_WIDTH

#if defined(__x86_64__)
#undef NAME
#undef TARGET
#undef WIDE
#undef MAXIMUM_OF
#undef MINIMUM_OF
#define NAME(x) wide_##x
#define TARGET __attribute__((target("avx512f,avx2,fma,f16c")))
#define WIDE 16
#define MAXIMUM_OF _mm512_max_ps
#define MINIMUM_OF _mm512_min_ps
typedef float Lanes __attribute__((vector_size(4 * WIDE), aligned(4)));
#include FOR_EACH_WIDTH
#endif
