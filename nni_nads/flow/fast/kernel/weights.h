// The sizes that compiled.py passes, and torch's weights in the layouts that the kernel works in.
#pragma once

#include "products.h"
#include "windows.h"

struct Sizes {
  int images, draws;
  Grid grid;
  int inputs, outputs, width, size;  // of every cell
  int cells, candidates, threads;
  int clips;  // whether each coupling clips what its cell sees

  int pixels() const { return grid.rows * grid.columns; }
};

// As `_KINDS` in compiled.py: the bounds of a coupling's scale, then the operations of an edge.
enum Kind { SIGMOID, TANH, IDENTITY, AVERAGE, MAXIMUM, PROJECTION, DENSE, SEPARABLE };
struct Candidate { int cell, edge, kind; Filter filter; };

// A convolution's weight as a (rows, width) matrix, with a row for each (tap, plane) and one for a bias.
struct Weight {
  enum Role { STEM, HEAD, DEPTHWISE, POINTWISE } role;
  int tensor, planes, taps, width;  // a stem's bias is the next tensor
  long offset;                      // of its gradient among those of its cell
  Buffer by_row, by_channel;        // right operands: (rows, width) and (width, vecs)

  int rows() const { return planes * taps + (role == STEM); }
  int vecs() const { return units(planes * taps + (role != POINTWISE), LANES); }

  // Calls visit(row, channel, its tensor, its index there). The head runs as the adjoint of a
  // convolution, which wants its filters mirrored.
  template <class Visit>
  void each_entry(Visit visit) const {
    for (int tap = 0, row = 0; tap < taps; tap++)
      for (int plane = 0; plane < planes; plane++, row++) {
        const int first = role == HEAD ? plane * width * taps + taps - 1 - tap : plane * taps + tap;
        const int step = role == HEAD ? taps : planes * taps;
        for (int c = 0; c < width; c++) visit(row, c, tensor, first + c * step);
      }
    for (int c = 0; role == STEM && c < width; c++) visit(planes * taps, c, tensor + 1, c);
  }

  void load(float* const* tensors) {
    const int padded = vecs() * LANES;
    by_row = Buffer(rows() * width), by_channel = Buffer(width * padded);
    each_entry([&](int row, int c, int tensor, int index) {
      by_row.f()[row * width + c] = by_channel.f()[c * padded + row] = tensors[tensor][index];
    });
    if (role == DEPTHWISE) return;
    pair_rows(by_row.v(), rows(), width / LANES, by_row.v());
    pair_rows(by_channel.v(), width, vecs(), by_channel.v());
  }
};

// One cell's part of the tensors: each stem's weight and bias, the head's, and then each candidate's
// depthwise and pointwise weights. Its gradients are one array: the weights' by row, then the head's bias.
struct Cell {
  struct Operation : Candidate { int column, depthwise, pointwise; };  // in `mix`, and in `weights`

  std::vector<Weight> weights;     // the stems and the head come first
  std::vector<Operation> from[3];  // by the node that they read
  std::vector<Operation> bounds;   // of the coupling around the cell
  int head_bias;
  long floats = 0;

  Cell(const Sizes& s, const Candidate* candidates, int index, int& tensor) {
    auto take = [&](Weight::Role role, int planes, int size) {
      weights.push_back({role, tensor++, planes, size * size, s.width, floats});
      floats += weights.back().rows() * s.width;
      return int(weights.size()) - 1;
    };
    for (int i = 0; i < 2; i++, tensor++) take(Weight::STEM, s.inputs, s.size);
    take(Weight::HEAD, s.outputs, s.size);
    head_bias = tensor++;
    for (int k = 0; k < s.candidates; k++)
      if (const Candidate& c = candidates[k]; c.cell == index) {
        int depthwise = c.kind == SEPARABLE ? take(Weight::DEPTHWISE, 1, c.filter.size) : 0;
        int pointwise = c.kind >= PROJECTION ? take(Weight::POINTWISE, s.width, 1) : 0;
        (c.kind < IDENTITY ? bounds : from[c.edge == 4 ? 2 : c.edge % 2]).push_back({c, k, depthwise, pointwise});
      }
  }
};
