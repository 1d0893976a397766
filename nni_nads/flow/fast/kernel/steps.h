// All steps of a level for one image: an affine map of the channels, then a coupling, and again.
// `GlowStep.forward` in steps.py is the specification.
#pragma once

#include "bounds.h"
#include "cell.h"

class StepsWorker {
 public:
  // Each step's part: the cell's tape, then the planes of its input, its output, its raw scales and its scales.
  static long step_floats(const Sizes& s) {
    return CellWorker::tape_floats(s) + (2L * s.outputs + 1 + 2 * s.inputs) * units(s.pixels(), LANES) * LANES;
  }

  // `maps` is (steps, channels, channels + 1): its last column meets a plane of ones.
  StepsWorker(const Sizes& s, float* const* tensors, const std::vector<Cell>& cells, const float* maps)
      : s(s), cells(cells), maps(maps), worker(s, tensors), channels(s.outputs), pixels(s.pixels()),
        vecs(units(pixels, LANES)), span(vecs * LANES), half(s.inputs * vecs), map_vecs(units(channels + 1, LANES)),
        state(channels * span), network(channels * span), clipped(s.inputs * span), volume(span),
        d_kept(s.inputs * span), transposed(pixels * map_vecs * LANES), d_map(channels * map_vecs * LANES) {}

  // With a `stride` of zero, each step overwrites the tape of the one before.
  void forward(const float* mix, const float* x, float* tape, long stride, float* y, float* log_det) {
    pad(x, channels, state);
    std::fill_n(volume.v(), vecs, Vec{});
    for (int k = 0; k < s.cells; k++) {
      const Record record = record_at(tape + k * stride);
      std::fill_n(std::copy_n(state.v(), 2 * half, record.input), vecs, Vec{} + 1);
      Product{{map(k), channels + 1, 1}, record.input, channels, channels + 1, vecs}.into<EXACT>(state.v(), nullptr);
      worker.forward(cells[k], mix, seen(state.v()), span, record.nodes, network.f());
      Vec *changed = state.v() + half, *total = volume.v();
      const Vec *shift = network.v(), *raw = shift + half;
      for (int c = 0, i = 0; c < s.inputs; c++)
        for (int v = 0; v < vecs; v++, i++) {
          Vec log_scale = {};
          for (const Cell::Operation& op : cells[k].bounds)
            if (mix[op.column] != 0) log_scale += mix[op.column] * bound(op.kind, raw[i]).log_scale;
          record.raw[i] = raw[i], record.scale[i] = MAX_SCALE * exp_of_negative(log_scale - MAX_LOG_SCALE);
          changed[i] = (changed[i] + shift[i]) * record.scale[i];
          total[v] += log_scale;
        }
      if (stride) std::copy_n(state.v(), 2 * half, record.output);
    }
    unpad(state, channels, y);
    unpad(volume, 1, log_det);
  }

  // Sets `dx`, and adds to `d_mix`, to each cell's `d_weights`, and to `d_maps`.
  void backward(const float* mix, float* tape, const float* dy, const float* d_log_det, float* dx, float* d_mix,
                const Buffer* d_weights, float* d_maps) {
    pad(dy, channels, state);
    pad(d_log_det, 1, volume);
    for (int k = s.cells - 1; k >= 0; k--) {
      const Record record = record_at(tape + k * step_floats(s));
      Vec *d_changed = state.v() + half, *d_shift = network.v(), *d_raw = d_shift + half;
      for (int c = 0, i = 0; c < s.inputs; c++)
        for (int v = 0; v < vecs; v++, i++) {
          const Vec d_log_scale = d_changed[i] * record.output[half + i] + volume.v()[v];
          d_raw[i] = Vec{};
          for (const Cell::Operation& op : cells[k].bounds)
            if (mix[op.column] != 0) {
              const Bounded bounded = bound(op.kind, record.raw[i]);
              d_raw[i] += mix[op.column] * bounded.slope * d_log_scale;
              if (d_mix) d_mix[op.column] += dot(&d_log_scale, &bounded.log_scale, 1);
            }
          d_shift[i] = d_changed[i] *= record.scale[i];
        }
      worker.backward(cells[k], mix, seen(record.output), span, record.nodes, network.f(), d_kept.f(), d_mix,
                      d_weights[k].f());
      for (int i = 0; s.clips && i < half; i++)
        d_kept.v()[i] = clipped.v()[i] == record.output[i] ? d_kept.v()[i] : Vec{};
      Vec* d_mixed = network.v();
      for (int i = 0; i < half; i++) d_mixed[i] = state.v()[i] + d_kept.v()[i], d_mixed[half + i] = d_changed[i];
      add_map_gradient((const float*)record.input, network.f(), d_maps + (map(k) - maps));
      Product{{map(k), 1, channels + 1}, d_mixed, channels, channels, vecs}.into<EXACT>(state.v(), nullptr);
    }
    unpad(state, channels, dx);
  }

 private:
  static constexpr float CLIP = 3;
  struct Record { Vec *nodes, *input, *output, *raw, *scale; };

  const Sizes s;
  const std::vector<Cell>& cells;
  const float* maps;
  CellWorker worker;
  const int channels, pixels, vecs, span, half, map_vecs;  // planes are padded to a span of whole vectors
  Buffer state, network, clipped, volume, d_kept, transposed, d_map;

  const float* map(int step) const { return maps + step * channels * (channels + 1); }

  // What a cell sees of the kept channels.
  const float* seen(const Vec* kept) {
    if (!s.clips) return (const float*)kept;
    const Vec limit = Vec{} + CLIP;
    for (int i = 0; i < half; i++) clipped.v()[i] = kept[i] > limit ? limit : kept[i] < -limit ? -limit : kept[i];
    return clipped.f();
  }

  Record record_at(float* tape) const {
    Vec *input = (Vec*)(tape + CellWorker::tape_floats(s)), *output = input + 2 * half + vecs;
    return {(Vec*)tape, input, output, output + 2 * half, output + 3 * half};
  }

  void add_map_gradient(const float* input, const float* d_mixed, float* gradient) {
    const int n = channels + 1, padded = map_vecs * LANES;
    transpose(input, span, n, pixels, transposed.f(), padded);
    Product{{d_mixed, span, 1}, transposed.v(), channels, pixels, map_vecs}.into<EXACT>(d_map.v(), nullptr);
    for (int r = 0; r < channels; r++)
      for (int c = 0; c < n; c++) gradient[r * n + c] += d_map.f()[r * padded + c];
  }

  void pad(const float* planes, int n, Buffer& to) const {
    for (int c = 0; c < n; c++)
      std::fill_n(std::copy_n(planes + c * pixels, pixels, to.f() + c * span), span - pixels, 0.0f);
  }
  void unpad(const Buffer& from, int n, float* planes) const {
    for (int c = 0; c < n; c++) std::copy_n(from.f() + c * span, pixels, planes + c * pixels);
  }
};
