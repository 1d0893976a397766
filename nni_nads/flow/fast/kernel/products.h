// Matrix products of small operands. With BFLOAT16, a rounded product takes two terms of its sum from
// each 32-bit word, at twice the rate. Sums are float32 either way.
#pragma once

#include "vectors.h"

#ifdef BFLOAT16
#include <immintrin.h>
constexpr int PER_WORD = 2;
#else
constexpr int PER_WORD = 1;
#endif
constexpr bool EXACT = false, ROUNDED = PER_WORD > 1;

// The values as words, each holding neighbours. That suits a left operand whose sums run along its rows.
inline const float* pair_columns(const Vec* values, int count, Vec* words) {
#ifdef BFLOAT16
  for (int i = 0; i < count; i += 2)
    words[i / 2] = (Vec)_mm512_cvtne2ps_pbh(values[std::min(i + 1, count - 1)], values[i]);
  values = words;
#endif
  return (const float*)values;
}

// A (rows, vecs) matrix as words, each holding a column of two rows. `words` may be `values`.
inline const Vec* pair_rows(const Vec* values, int rows, int vecs, Vec* words) {
#ifdef BFLOAT16
  const __m512i zip = (__m512i)(Mask{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16));
  for (int r = 0; r < rows; r += 2)
    for (int v = 0; v < vecs; v++) {
      Vec second = r + 1 < rows ? values[(r + 1) * vecs + v] : Vec{};
      __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(second, values[r * vecs + v]);
      words[r / 2 * vecs + v] = (Vec)_mm512_permutexvar_epi16(zip, halves);
    }
  values = words;
#endif
  return values;
}

template <bool IN_PAIRS>
inline Vec multiply_add(Vec sum, float a, Vec b) {
#ifdef BFLOAT16
  if (IN_PAIRS) return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
#endif
  return sum + a * b;
}

struct Strided { const float* data; long row, column; };

// c (rows, vecs) = base + scale * a (rows, inner) @ b (inner, vecs). A null base is zero.
struct Product {
  Strided a;
  const Vec* b;
  int rows, inner, vecs;
  float scale = 1;

  template <bool IN_PAIRS>
  __attribute__((noinline)) void into(Vec* c, const Vec* base) const {
    constexpr int TALL = LANES == 16 ? 8 : 6;  // as many sums as there are registers
    int r = 0;
    for (; r + TALL <= rows; r += TALL) strip<IN_PAIRS, TALL>(r, c, base);
    for (; r + 4 <= rows; r += 4) strip<IN_PAIRS, 4>(r, c, base);
    for (; r < rows; r++) strip<IN_PAIRS, 1>(r, c, base);
  }

  template <bool IN_PAIRS, int ROWS>
  void strip(int row, Vec* c, const Vec* base) const {
    int v = 0;
    for (; v + 2 <= vecs; v += 2) tile<IN_PAIRS, ROWS, 2>(row, v, c, base);
    if (v < vecs) tile<IN_PAIRS, ROWS, 1>(row, v, c, base);
  }

  template <bool IN_PAIRS, int ROWS, int VECS>
  void tile(int row, int vec, Vec* c, const Vec* base) const {
    const auto [a, b, rows, inner, vecs, scale] = *this;  // copies, which no store can alias
    const float* left = a.data + row * a.row;
    const Vec* right = b + vec;
    Vec sum[ROWS][VECS] = {};
    int k = 0;
    do {
      for (int r = 0; r < ROWS; r++)
        for (int v = 0; v < VECS; v++) sum[r][v] = multiply_add<IN_PAIRS>(sum[r][v], left[r * a.row], right[v]);
      left += a.column, right += vecs;
    } while (++k < inner);
    long at = row * vecs + vec;
    for (int r = 0; r < ROWS; r++, at += vecs)
      for (int v = 0; v < VECS; v++) c[at + v] = base ? base[at + v] + scale * sum[r][v] : scale * sum[r][v];
  }
};
