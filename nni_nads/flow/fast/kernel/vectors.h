// Vectors of LANES floats, as wide as the CPU's, and the arithmetic that the compiler lacks for them.
#pragma once

#include <algorithm>
#include <vector>

typedef float Vec __attribute__((vector_size(4 * LANES), may_alias));
typedef float LooseVec __attribute__((vector_size(4 * LANES), may_alias, aligned(4)));
typedef int Mask __attribute__((vector_size(4 * LANES), may_alias));

inline int units(int n, int unit) { return (n + unit - 1) / unit; }

struct Buffer {  // zeroed and aligned, with room for a vector that overhangs its end
  struct alignas(64) Line { float values[16]; };
  std::vector<Line> lines;
  Buffer() = default;
  explicit Buffer(size_t floats) : lines(floats / 16 + 2) {}
  float* f() const { return (float*)lines.data(); }
  Vec* v() const { return (Vec*)lines.data(); }
};

// A tensor that terms are added to. The first term overwrites it, which saves clearing it.
struct Sum {
  Vec* values;
  int count;
  const Vec* so_far = nullptr;  // null for zeros; it may start as another tensor

  template <class Term>
  void add(Term term) {
    Vec* to = values;
    if (const Vec* from = so_far)
      for (int i = 0, n = count; i < n; i++) to[i] = from[i] + term(i);
    else
      for (int i = 0, n = count; i < n; i++) to[i] = term(i);
    so_far = to;
  }
  Vec* total() {
    if (so_far != values) add([](int) { return Vec{}; });
    return values;
  }
};

inline Vec relu(Vec x) { return x <= 0 ? Vec{} : x; }  // keeps NaN, as torch does

inline float dot(const Vec* a, const Vec* b, int count) {
  Vec even = {}, odd = {};
  int i = 0;
  for (; i + 1 < count; i += 2) even += a[i] * b[i], odd += a[i + 1] * b[i + 1];
  if (i < count) even += a[i] * b[i];
  float total = 0;
  for (int lane = 0; lane < LANES; lane++) total += even[lane] + odd[lane];
  return total;
}

// to[c][r] = from[r][c], in blocks of four by four.
inline void transpose(const float* from, long from_step, int rows, int columns, float* to, long to_step) {
  typedef float Four __attribute__((vector_size(16), may_alias, aligned(4)));
  const int whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (int r = 0; r < whole_rows; r += 4)
    for (int c = 0; c < whole_columns; c += 4) {
      Four in[4];
      for (int k = 0; k < 4; k++) in[k] = *(const Four*)(from + (r + k) * from_step + c);
      for (int k = 0; k < 4; k += 2) {
        Four upper = {in[0][k], in[1][k], in[0][k + 1], in[1][k + 1]};
        Four lower = {in[2][k], in[3][k], in[2][k + 1], in[3][k + 1]};
        *(Four*)(to + (c + k) * to_step + r) = Four{upper[0], upper[1], lower[0], lower[1]};
        *(Four*)(to + (c + k + 1) * to_step + r) = Four{upper[2], upper[3], lower[2], lower[3]};
      }
    }
  for (int c = whole_columns; c < columns; c++)
    for (int r = 0; r < whole_rows; r++) to[c * to_step + r] = from[r * from_step + c];
  for (int r = whole_rows; r < rows; r++)
#pragma GCC unroll 4
    for (int c = 0; c < columns; c++) to[c * to_step + r] = from[r * from_step + c];
}

// For x <= 0: 2^n times Taylor's series of the remainder. ln 2 comes in two parts, to keep its digits.
inline Vec exp_of_negative(Vec x) {
  x = x < -87 ? Vec{} - 87 : x;
  Mask n = __builtin_convertvector(x * 1.44269504f - 0.5f, Mask);
  Vec whole = __builtin_convertvector(n, Vec), r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Vec series = Vec{} + 1;
  for (int k = 7; k > 0; k--) series = 1 + series * (r * (1.0f / k));
  return series * (Vec)((n + 127) << 23);
}

// For x in [0, 1]: the series of 2 atanh(x / (2 + x)).
inline Vec log_one_plus(Vec x) {
  Vec u = x / (2 + x), series = {};
  for (int k = 13; k > 0; k -= 2) series = series * (u * u) + 2.0f / k;
  return u * series;
}
