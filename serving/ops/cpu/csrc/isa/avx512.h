/* Sixteen lanes. The including file has set the target. */
#define LANES 16
#define TILE_ROWS 12
typedef float vec __attribute__((vector_size(LANES * 4)));

static inline vec madd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
static inline vec load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
static inline void store_f16(void *to, vec v) { _mm256_storeu_si256(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
static inline vec load_int8(const void *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
}
