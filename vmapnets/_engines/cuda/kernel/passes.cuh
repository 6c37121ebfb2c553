// The forward pass, the backward pass and the gradient of one chunk of rows.
//
// Values lie as [unit][row] and weights as [input][unit]. Threads that are neighbours load either
// the same quad, or quads that lie an odd number of quads apart, which are in different banks.

// Chooses the rule once for four values, so that their arithmetic can overlap.
template <unsigned WHICH = 0>
STEP void activate(unsigned which, Quad& values, Quad& slopes) {
  if (which == WHICH) {
#pragma unroll
    for (unsigned i = 0; i < QUAD; ++i) {
      rule_activation(WHICH, values.at[i], &values.at[i], &slopes.at[i]);
    }
  } else if constexpr (WHICH + 1 < ACTIVATIONS) {
    activate<WHICH + 1>(which, values, slopes);
  }
}

STEP void drop_out(unsigned number, unsigned unit, unsigned row, Quad& values, Quad& slopes) {
  unsigned unit_key, draw;
  rule_dropout_unit_key(number, unit, &unit_key);
#pragma unroll
  for (unsigned i = 0; i < QUAD; ++i) {
    rule_dropout_draw(header().row_keys[row + i], unit_key, &draw);
    bool is_kept = draw >= recipe().drop_below;
    values.at[i] = is_kept ? values.at[i] * recipe().keep_scale : 0.0f;
    slopes.at[i] = is_kept ? slopes.at[i] * recipe().keep_scale : 0.0f;
  }
}

// Leaves each hidden layer's values in `above` and their slopes in `delta`, and ends in a barrier.
STEP void forward(const Block& block, unsigned rows, bool drops) {
  const unsigned pitch = network().pitch, across = quads(rows), depth = network().depth;
  const unsigned activation = network().activation;
#pragma unroll 1
  for (unsigned number = 0; number < depth; ++number) {
    const Layer layer = block.layers[number];
    SHARED_OUT(tile, quads(layer.outputs) * across) {
      const unsigned unit = tile / across * QUAD, row = tile % across * QUAD;
      const Quad biases = quad(block.weights + layer.biases + unit);
      Tile sums;
#pragma unroll
      for (unsigned i = 0; i < QUAD; ++i) {
        sums.row[i] = {{biases.at[i], biases.at[i], biases.at[i], biases.at[i]}};
      }
      const float* weights = block.weights + layer.weights + unit;
      multiply_add(sums, Operand<ALONG_THE_TILE>{weights, layer.stride},
                   Operand<ALONG_THE_TILE>{block.values + layer.below + row, pitch}, layer.inputs);
      const unsigned units = least(QUAD, layer.outputs - unit);
      float* above = block.values + layer.above + unit * pitch + row;
      float* delta = block.values + layer.delta + unit * pitch + row;
#pragma unroll
      for (unsigned i = 0; i < QUAD; ++i) {
        if (i < units) quad(above + i * pitch) = sums.row[i];
      }
      if (number + 1 == depth) continue;
      // From memory, a unit at a time: unrolled, every activation would be compiled four times.
#pragma unroll 1
      for (unsigned i = 0; i < units; ++i) {
        Quad values = quad(above + i * pitch), slopes{};
        activate(activation, values, slopes);
        if (drops) drop_out(number, unit + i, row, values, slopes);
        quad(above + i * pitch) = values;
        quad(delta + i * pitch) = slopes;
      }
    }
    __syncthreads();
  }
}

// From the last layer's `delta`, turns the slopes of each layer before it into its `delta`.
STEP void backward(const Block& block, unsigned rows) {
  const unsigned pitch = network().pitch, across = quads(rows);
#pragma unroll 1
  for (unsigned number = network().depth - 1; number > 0; --number) {
    const Layer layer = block.layers[number];
    float* slopes = block.values + block.layers[number - 1].delta;
    const unsigned apart = quads(layer.inputs);  // between the four inputs of a tile
    SHARED_OUT(tile, apart * across) {
      const unsigned input = tile / across, row = tile % across * QUAD;
      const float* weights = block.weights + layer.weights + input * layer.stride;
      Tile sums{};
      multiply_add(sums, Operand<ALONG_THE_SUM>{weights, apart * layer.stride},
                   Operand<ALONG_THE_TILE>{block.values + layer.delta + row, pitch}, layer.outputs);
#pragma unroll
      for (unsigned i = 0; i < QUAD; ++i) {
        float* address = slopes + (input + i * apart) * pitch + row;
        Quad delta = quad(address);
#pragma unroll
        for (unsigned j = 0; j < QUAD; ++j) delta.at[j] *= sums.row[i].at[j];
        quad(address) = delta;
      }
    }
    __syncthreads();
  }
}

// The tiles of all layers are dealt out as one list, since a small layer has too few for a warp.
STEP void add_weight_gradients(const Block& block, unsigned rows, bool is_first_chunk) {
  const unsigned pitch = network().pitch;
  const Layer* layer = block.layers;
  float* gradients = gradient_region();
  SHARED_OUT(tile, network().gradient_tiles) {
    while (tile >= layer->tiles_end) ++layer;
    const unsigned apart = quads(layer->inputs), own = tile - layer->tiles_start;
    const unsigned input = own % apart, unit = own / apart * QUAD, stride = layer->stride;
    float* gradient = gradients + layer->weights + input * stride + unit;
    Tile sums{};
    if (!is_first_chunk) {
#pragma unroll
      for (unsigned i = 0; i < QUAD; ++i) sums.row[i] = quad(gradient + i * apart * stride);
    }
    const float* below = block.values + layer->below + input * pitch;
    const float* delta = block.values + layer->delta + unit * pitch;
    multiply_add(sums, Operand<ALONG_THE_SUM>{below, apart * pitch},
                 Operand<ALONG_THE_SUM>{delta, pitch}, rows);
#pragma unroll
    for (unsigned i = 0; i < QUAD; ++i) quad(gradient + i * apart * stride) = sums.row[i];
  }
}

// The deltas of all layers lie end to end, and so do their biases.
STEP void add_bias_gradients(const Block& block, unsigned rows, bool is_first_chunk) {
  const Network& net = network();
  float* gradient = gradient_region() + net.biases;
  SHARED_OUT(unit, net.floats - net.biases) {
    const float* delta = block.values + block.layers[0].delta + unit * net.pitch;
    float sum = is_first_chunk ? 0.0f : gradient[unit];
#pragma unroll 2
    for (unsigned row = 0; row < rows; row += QUAD) {
      const Quad four = quad(delta + row);
      sum += (four.at[0] + four.at[1]) + (four.at[2] + four.at[3]);
    }
    gradient[unit] = sum;
  }
}
