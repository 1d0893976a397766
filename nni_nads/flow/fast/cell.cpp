// A whole coupling cell, forward and backward, one image at a time so that it stays in cache.
// `Cell.forward` in cell.py is the specification; compiled.py builds and calls this file.
//
// Hidden tensors are (pixels, width), with width a multiple of LANES. Every weight arrives as a
// (width, rows) matrix in one flat array, in the order: stem 0, its bias, stem 1, its bias, head,
// then each candidate's depthwise and pointwise weights.

#include <omp.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace {

typedef float Vec __attribute__((vector_size(4 * LANES), may_alias));
typedef int Mask __attribute__((vector_size(4 * LANES), may_alias));

enum Kind { IDENTITY, AVERAGE, MAXIMUM, PROJECTION, SEPARABLE };
constexpr int REACH = 4;  // of the widest filter: 5x5, dilated by 2
constexpr int BLOCK = 8;  // pixels that a depthwise filter works on at once
constexpr int SOURCE[5] = {0, 1, 0, 1, 2};  // edges 0 and 1 end in node 2, the others in node 3

struct Sizes { int images, draws, inputs, outputs, rows, columns, width, size, candidates, threads; };
struct Candidate { int edge, kind, size, dilation; };

int round_up(int n, int unit) { return (n + unit - 1) / unit * unit; }
Vec relu(Vec x) { return x <= 0 ? Vec{} : x; }  // keeps NaN, as torch does

struct Buffer {  // zeroed and aligned
  struct alignas(64) Line { float values[16]; };
  std::vector<Line> lines;
  explicit Buffer(size_t floats = 0) : lines(floats / 16 + 1) {}
  float* f() const { return (float*)lines.data(); }
  Vec* v() const { return (Vec*)lines.data(); }
};

// ---- Matrix products ---------------------------------------------------------------------------

struct Strided { const float* data; long row, column; };

template <int ROWS, int VECS>
void tile(Strided a, const Vec* b, Vec* c, int inner, int vecs, float scale, bool add) {
  Vec sum[ROWS][VECS] = {};
  for (int k = 0; k < inner; k++, a.data += a.column, b += vecs)
    for (int r = 0; r < ROWS; r++)
      for (int v = 0; v < VECS; v++) sum[r][v] += a.data[r * a.row] * b[v];
  for (int r = 0; r < ROWS; r++)
    for (int v = 0; v < VECS; v++) c[r * vecs + v] = scale * sum[r][v] + (add ? c[r * vecs + v] : Vec{});
}

template <int ROWS>
void strip(Strided a, const Vec* b, Vec* c, int inner, int vecs, float scale, bool add) {
  constexpr int WIDE = LANES == 16 || ROWS < 8 ? 2 : 1;  // as many sums as there are registers
  int v = 0;
  for (; v + WIDE <= vecs; v += WIDE) tile<ROWS, WIDE>(a, b + v, c + v, inner, vecs, scale, add);
  if (v < vecs) tile<ROWS, 1>(a, b + v, c + v, inner, vecs, scale, add);
}

// c (rows, vecs) = or += scale * a (rows, inner) @ b (inner, vecs)
void multiply(Strided a, const Vec* b, Vec* c, int rows, int inner, int vecs, float scale, bool add) {
  constexpr int TALL = LANES == 16 ? 8 : 6;
  auto from = [&](int r) { return Strided{a.data + r * a.row, a.row, a.column}; };
  int r = 0;
  for (; r + TALL <= rows; r += TALL) strip<TALL>(from(r), b, c + r * vecs, inner, vecs, scale, add);
  for (; r + 2 <= rows; r += 2) strip<2>(from(r), b, c + r * vecs, inner, vecs, scale, add);
  if (r < rows) strip<1>(from(r), b, c + r * vecs, inner, vecs, scale, add);
}

// ---- Weights -----------------------------------------------------------------------------------

struct Weight {
  int rows = 0, padded = 0;
  long offset = 0;
  Buffer by_row, by_channel;  // (rows, width) and (width, padded)
};

struct Weights {
  Weight stem[2], bias[2], head;
  std::vector<Weight> depthwise, pointwise;
  std::vector<const Weight*> all;
  long floats = 0;

  Weights(const Sizes& s, const Candidate* candidates, const float* flat)
      : depthwise(s.candidates), pointwise(s.candidates) {
    auto take = [&](Weight& w, int rows) {
      int padded = round_up(rows, LANES);
      w = {rows, padded, floats, Buffer(rows * s.width), Buffer(s.width * padded)};
      for (int c = 0; c < s.width; c++)
        for (int r = 0; r < rows; r++)
          w.by_row.f()[r * s.width + c] = w.by_channel.f()[c * padded + r] = flat[floats++];
      all.push_back(&w);
    };
    for (int i = 0; i < 2; i++) take(stem[i], s.inputs * s.size * s.size), take(bias[i], 1);
    take(head, s.outputs * s.size * s.size);
    for (int k = 0; k < s.candidates; k++) {
      if (candidates[k].kind == SEPARABLE) take(depthwise[k], candidates[k].size * candidates[k].size);
      if (candidates[k].kind >= PROJECTION) take(pointwise[k], s.width);
    }
  }
};

// ---- One thread's work -------------------------------------------------------------------------

class Worker {
 public:
  Worker(const Sizes& s, const Candidate* candidates, const Weights& weights)
      : s(s), candidates(candidates), w(weights), pixels(s.rows * s.columns), vecs(s.width / LANES),
        count(pixels * vecs), pitch(s.columns + 2 * REACH), position(round_up(pixels, BLOCK)),
        ninths(9 * s.width), patches(pixels * w.stem[0].padded), head_patches(pixels * w.head.padded) {
    for (int p = 0; p < (int)position.size(); p++) {
      int q = std::min(p, pixels - 1);
      position[p] = ((q / s.columns + REACH) * pitch + q % s.columns + REACH) * vecs;
    }
    std::fill_n(ninths.f(), 9 * s.width, 1.0f / 9);
    for (Buffer* b : {&stem[0], &stem[1], &filtered, &back, &d_node[0], &d_node[1], &d_node[2], &d_node[3]})
      *b = Buffer(position.size() * s.width);
    for (Buffer* b : {&activated, &framed}) *b = Buffer((s.rows + 2 * REACH) * pitch * s.width);
  }

  // `inner` gets node 2 and `hidden` gets relu(node 2 + node 3): all that backward needs.
  void forward(const float* x, const float* mix, Vec* inner, Vec* hidden, float* y) {
    run_stems(x);
    std::fill_n(inner, count, Vec{});
    std::fill_n(hidden, count, Vec{});
    const Vec* node[3] = {stem[0].v(), stem[1].v(), inner};
    for (int k = 0; k < s.candidates; k++)
      if (int edge = candidates[k].edge; mix[k] != 0)
        apply(k, mix[k], node[SOURCE[edge]], edge < 2 ? inner : hidden);
    for (int i = 0; i < count; i++) hidden[i] = relu(hidden[i] + inner[i]);
    to_rows(hidden, w.head, head_patches.v(), false);
    fold(head_patches.f(), w.head.padded, y, s.outputs);
  }

  // Adds to `d_mix` and to `d_weights`, which holds each weight by row.
  void backward(const float* x, const float* mix, const Vec* inner, const Vec* hidden,
                const float* dy, float* dx, float* d_mix, float* d_weights) {
    gradients = d_weights;
    run_stems(x);
    unfold(dy, s.outputs, head_patches.f(), w.head.padded);
    add_gradient(w.head, head_patches.f(), hidden, 1);
    Vec* d_sum = d_node[3].v();
    to_channels(head_patches.f(), w.head, d_sum, 1, false);
    for (int i = 0; i < count; i++) d_node[2].v()[i] = d_sum[i] = hidden[i] > 0 ? d_sum[i] : Vec{};
    for (int i = 0; i < 2; i++) std::fill_n(d_node[i].v(), count, Vec{});

    const Vec* node[3] = {stem[0].v(), stem[1].v(), inner};
    for (int k = s.candidates - 1; k >= 0; k--)
      if (int edge = candidates[k].edge, from = SOURCE[edge]; mix[k] != 0)
        d_mix[k] += differentiate(k, mix[k], node[from], d_node[edge < 2 ? 2 : 3].v(), d_node[from].v());

    for (int i = 0; i < 2; i++) {
      add_gradient(w.stem[i], patches.f(), d_node[i].v(), 1);
      const float one = 1;
      multiply({&one, 0, 0}, d_node[i].v(), gradient(w.bias[i]), 1, pixels, vecs, 1, true);
    }
    for (int i = 0; i < 2; i++) to_rows(d_node[i].v(), w.stem[i], patches.v(), i > 0);
    fold(patches.f(), w.stem[0].padded, dx, s.inputs);
  }

 private:
  const Sizes& s;
  const Candidate* candidates;
  const Weights& w;
  const int pixels, vecs, count, pitch;
  std::vector<int> position;  // of each pixel inside a frame of zeros
  Buffer ninths, patches, head_patches, stem[2], filtered, back, d_node[4], activated, framed;
  const Vec* activated_from = nullptr;
  float* gradients = nullptr;

  // target += mix * candidate(x)
  void apply(int k, float mix, const Vec* x, Vec* target) {
    const Candidate& c = candidates[k];
    switch (c.kind) {
      case IDENTITY: return add_scaled(x, mix, target);
      case AVERAGE: return add_scaled(average(x), mix, target);
      case MAXIMUM: return each_maximum(x, [&](int i, Vec best, Mask, const int*) { target[i] += mix * best; });
      case SEPARABLE: x = filter(activate(x), w.depthwise[k].by_row.v(), c.size, c.dilation); [[fallthrough]];
      case PROJECTION: return to_channels((const float*)x, w.pointwise[k], target, mix, true);
    }
  }

  // dx += the gradient through mix * candidate(x). Returns the gradient of mix.
  float differentiate(int k, float mix, const Vec* x, const Vec* dy, Vec* dx) {
    const Candidate& c = candidates[k];
    if (c.kind == MAXIMUM) {
      Vec total = {};
      each_maximum(x, [&](int i, Vec best, Mask winner, const int* window) {
        total += best * dy[i];
        for (int t = 0; t < 9; t++) dx[window[t]] += winner == t ? mix * dy[i] : Vec{};
      });
      return sum(total);
    }
    const Vec* features = x;
    if (c.kind == SEPARABLE) features = filter(activate(x), w.depthwise[k].by_row.v(), c.size, c.dilation);
    if (c.kind >= PROJECTION) {
      add_gradient(w.pointwise[k], (const float*)features, dy, mix);
      to_rows(dy, w.pointwise[k], back.v(), false);
      dy = back.v();
    }
    if (c.kind == AVERAGE) dy = average(dy);  // its own adjoint
    float d_mix = dot(dy, features);
    if (c.kind != SEPARABLE) return add_scaled(dy, mix, dx), d_mix;

    Vec* d_taps = gradient(w.depthwise[k]);
    c.size == 3 ? add_tap_gradient<3>(dy, c.dilation, mix, d_taps) : add_tap_gradient<5>(dy, c.dilation, mix, d_taps);
    const Vec* spread = filter(frame(dy), w.depthwise[k].by_row.v(), c.size, -c.dilation);
    for (int i = 0; i < count; i++) dx[i] += x[i] > 0 ? mix * spread[i] : Vec{};
    return d_mix;
  }

  void run_stems(const float* x) {
    activated_from = nullptr;
    unfold(x, s.inputs, patches.f(), w.stem[0].padded);
    for (int i = 0; i < 2; i++) {
      for (int p = 0; p < pixels; p++)
        for (int v = 0; v < vecs; v++) stem[i].v()[p * vecs + v] = w.bias[i].by_row.v()[v];
      to_channels(patches.f(), w.stem[i], stem[i].v(), 1, true);
    }
  }

  // The three products that a dense weight takes part in; `rows` is (pixels, weight.padded).
  void to_channels(const float* rows, const Weight& weight, Vec* target, float scale, bool add) {
    multiply({rows, weight.padded, 1}, weight.by_row.v(), target, pixels, weight.rows, vecs, scale, add);
  }
  void to_rows(const Vec* channels, const Weight& weight, Vec* rows, bool add) {
    multiply({(const float*)channels, s.width, 1}, weight.by_channel.v(), rows, pixels, s.width,
             weight.padded / LANES, 1, add);
  }
  void add_gradient(const Weight& weight, const float* rows, const Vec* channels, float scale) {
    constexpr int RUN = 64;  // pixels whose operands fit the first-level cache
    for (int p = 0; p < pixels; p += RUN)
      multiply({rows + p * weight.padded, 1, weight.padded}, channels + p * vecs, gradient(weight),
               weight.rows, std::min(RUN, pixels - p), vecs, scale, true);
  }
  Vec* gradient(const Weight& weight) { return (Vec*)(gradients + weight.offset); }

  // Calls visit(index in the planes, index in the patches) for each tap that lies inside the image.
  template <class Visit>
  void each_tap(int planes, int stride, Visit visit) {
    const int size = s.size, half = size / 2, rows = s.rows, columns = s.columns;
    for (int i = 0; i < rows; i++)
      for (int c = 0; c < planes; c++)
        for (int a = std::max(0, half - i); a < std::min(size, rows + half - i); a++)
          for (int b = 0; b < size; b++) {
            int from = (c * rows + i + a - half) * columns + b - half;
            int to = i * columns * stride + (c * size + a) * size + b;
            for (int j = std::max(0, half - b), end = std::min(columns, columns + half - b); j < end; j++)
              visit(from + j, to + j * stride);
          }
  }
  void unfold(const float* planes, int n, float* rows, int stride) {
    std::memset(rows, 0, sizeof(float) * pixels * stride);
    each_tap(n, stride, [=](int plane, int row) { rows[row] = planes[plane]; });
  }
  void fold(const float* rows, int stride, float* planes, int n) {
    std::memset(planes, 0, sizeof(float) * pixels * n);
    each_tap(n, stride, [=](int plane, int row) { planes[plane] += rows[row]; });
  }

  const Vec* activate(const Vec* x) {  // shared by the candidates of an edge
    if (activated_from != x)
      for (int p = 0; p < pixels; p++)
        for (int v = 0; v < vecs; v++) activated.v()[position[p] + v] = relu(x[p * vecs + v]);
    activated_from = x;
    return activated.v();
  }
  const Vec* frame(const Vec* x) {
    for (int p = 0; p < pixels; p++)
      for (int v = 0; v < vecs; v++) framed.v()[position[p] + v] = x[p * vecs + v];
    return framed.v();
  }
  const Vec* average(const Vec* x) { return filter(frame(x), ninths.v(), 3, 1); }

  // A depthwise convolution of a framed tensor. A negative dilation gives its adjoint.
  const Vec* filter(const Vec* x, const Vec* taps, int size, int dilation) {
    const long n = vecs, across = dilation * n, down = across * pitch;
    Vec* y = filtered.v();
    for (int p = 0; p < pixels; p += BLOCK)
      for (int v = 0; v < n; v++) {
        Vec total[BLOCK] = {};
        const Vec* corner[BLOCK];
        for (int r = 0; r < BLOCK; r++) corner[r] = x + position[p + r] + v - size / 2 * (down + across);
        for (int a = 0; a < size; a++)
          for (int b = 0; b < size; b++)
            for (int r = 0; r < BLOCK; r++)
              total[r] += taps[(a * size + b) * n + v] * corner[r][a * down + b * across];
        for (int r = 0; r < BLOCK; r++) y[(p + r) * n + v] = total[r];
      }
    return y;
  }

  template <int SIZE>
  void add_tap_gradient(const Vec* dy, int dilation, float mix, Vec* d_taps) {
    const long n = vecs, across = dilation * n, down = across * pitch;
    const int columns = s.columns;
    for (int i = 0; i < s.rows; i++)
      for (int v = 0; v < n; v++)
        for (int a = 0; a < SIZE; a++) {
          if (int row = i + (a - SIZE / 2) * dilation; row < 0 || row >= s.rows) continue;
          const Vec* x = activated.v() + position[i * columns] + v + (a - SIZE / 2) * down - SIZE / 2 * across;
          const Vec* d = dy + i * columns * n + v;
          Vec total[SIZE] = {};
          for (int j = 0; j < columns; j++)
            for (int b = 0; b < SIZE; b++) total[b] += d[j * n] * x[j * n + b * across];
          for (int b = 0; b < SIZE; b++) d_taps[(a * SIZE + b) * n + v] += mix * total[b];
        }
  }

  // Calls visit(index, maximum, its tap, the window's indices). The first of equals wins, as in torch.
  template <class Visit>
  void each_maximum(const Vec* x, Visit visit) {
    const int rows = s.rows, columns = s.columns, n = vecs;
    for (int i = 0; i < rows; i++)
      for (int j = 0; j < columns; j++) {
        int window[9];
        for (int t = 0; t < 9; t++)
          window[t] = (std::clamp(i + t / 3 - 1, 0, rows - 1) * columns + std::clamp(j + t % 3 - 1, 0, columns - 1)) * n;
        for (int v = 0; v < n; v++) {
          Vec best = x[window[0]];
          Mask winner = {};
          for (int t = 1; t < 9; t++) {
            winner = x[window[t]] > best ? Mask{} + t : winner;
            best = x[window[t]] > best ? x[window[t]] : best;
          }
          visit(window[4], best, winner, window);
          for (int& index : window) index++;
        }
      }
  }

  void add_scaled(const Vec* x, float scale, Vec* target) {
    for (int i = 0, n = count; i < n; i++) target[i] += scale * x[i];
  }
  float dot(const Vec* a, const Vec* b) {
    Vec even = {}, odd = {};
    int i = 0;
    for (; i + 1 < count; i += 2) even += a[i] * b[i], odd += a[i + 1] * b[i + 1];
    if (i < count) even += a[i] * b[i];
    return sum(even + odd);
  }
  static float sum(Vec x) {
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += x[lane];
    return total;
  }
};

}  // namespace

// Images come draw by draw, and `mix` is (draws, candidates). `nodes` is (images, 2, pixels, width),
// or null where no backward pass will follow.
extern "C" void cell_forward(const Sizes* sizes, const Candidate* candidates, const float* flat,
                             const float* x, const float* mix, float* nodes, float* y) {
  const Sizes& s = *sizes;
  const Weights weights(s, candidates, flat);
  const long pixels = s.rows * s.columns, node = pixels * s.width;
#pragma omp parallel num_threads(s.threads)
  {
    Worker worker(s, candidates, weights);
    Buffer scratch(nodes ? 0 : 2 * node);
#pragma omp for schedule(static, 1)
    for (int n = 0; n < s.images; n++) {
      float* own = nodes ? nodes + 2 * n * node : scratch.f();
      worker.forward(x + n * s.inputs * pixels, mix + n / (s.images / s.draws) * s.candidates,
                     (Vec*)own, (Vec*)(own + node), y + n * s.outputs * pixels);
    }
  }
}

// `d_mix` is (images, candidates) and `d_flat` is like `flat`; both arrive zeroed.
extern "C" void cell_backward(const Sizes* sizes, const Candidate* candidates, const float* flat,
                              const float* x, const float* mix, const float* nodes, const float* dy,
                              float* dx, float* d_mix, float* d_flat) {
  const Sizes& s = *sizes;
  const Weights weights(s, candidates, flat);
  const long pixels = s.rows * s.columns, node = pixels * s.width;
  std::vector<Buffer> partial(s.threads, Buffer(weights.floats));
#pragma omp parallel num_threads(s.threads)
  {
    Worker worker(s, candidates, weights);
#pragma omp for schedule(static, 1)
    for (int n = 0; n < s.images; n++)
      worker.backward(x + n * s.inputs * pixels, mix + n / (s.images / s.draws) * s.candidates,
                      (const Vec*)(nodes + 2 * n * node), (const Vec*)(nodes + (2 * n + 1) * node),
                      dy + n * s.outputs * pixels, dx + n * s.inputs * pixels, d_mix + n * s.candidates,
                      partial[omp_get_thread_num()].f());
  }
  // Summed in a fixed order, so that a run repeats bit for bit.
  for (const Buffer& part : partial)
    for (const Weight* weight : weights.all)
      for (int c = 0; c < s.width; c++)
        for (int r = 0; r < weight->rows; r++)
          d_flat[weight->offset + c * weight->rows + r] += part.f()[weight->offset + r * s.width + c];
}
