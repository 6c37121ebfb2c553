// Takes one chunk of rows through the forward pass, the losses and the backward pass.
//
// Values lie as [unit][row] and weights as [input][unit]. The quads that a warp loads together lie
// side by side or an odd number of quads apart, and so are in different banks.
//
// A *narrow head* is a last layer of fewer than four outputs, which would leave most of each tile
// empty. Its weights lie as [unit][input], and it has products of its own.

STEP Outputs outputs_of(const Net& net, unsigned target, unsigned row) {
  return outputs_of(net.values + network().outputs_at + row, network().pitch, target);
}

STEP float truth_of(const Net& net, unsigned target, unsigned row) {
  return net.values[network().targets_at + target * network().pitch + row];
}

// Calls visit(unit) with the first unit of each of the thread's tiles, in a layer of `units`. The
// tiles all have the same four rows, so that no division is needed to find them.
template <class Visit>
STEP void each_tile(const Net& net, unsigned units, Visit visit) {
  const unsigned at_once = network().units_at_once;
#pragma unroll 1
  for (unsigned unit = net.first_unit; unit < units; unit += at_once) visit(unit);
}

// Calls visit(rule) with the member's activation as a constant, so that the choice is made once
// for a whole tile.
template <unsigned WHICH = 0, class Visit>
STEP void with_activation(Visit visit) {
  if (network().activation == WHICH) {
    visit(WHICH);
  } else if constexpr (WHICH + 1 < ACTIVATIONS) {
    with_activation<WHICH + 1>(visit);
  }
}

// ReLU is short enough to unroll. Its slopes need not be stored, since they are the same at its
// values as at its arguments. That path writes the padding too, where an infinite input leaves NaN
// until the next chunk. So a member takes it for every chunk or for none.
STEP bool is_plain_relu() { return (network().activation == RELU) & !has_dropout(); }

// Takes a hidden layer's sums from their registers to its values, in `above`, and to their slopes,
// in `delta`.
STEP void activate(const Net& net, const Chunk& chunk, unsigned number, const Layer& layer,
                   unsigned unit, Tile& sums) {
  const unsigned pitch = network().pitch;
  float* above = net.values + layer.above + unit * pitch + net.own_row;
  float* delta = net.values + layer.delta + unit * pitch + net.own_row;
  if (is_plain_relu()) {
    EACH(i, QUAD) {
      Quad values, unused;
      EACH(j, QUAD) rule_relu(sums.row[i].at[j], &values.at[j], &unused.at[j]);
      put(above + i * pitch, values);
    }
    return;
  }
  const Quad row_keys = quad(row_keys_of(net) + net.own_row);
  const Dropout how = chunk.drops ? dropout() : Dropout{0, 1.0f};
  with_activation([&](unsigned rule) INLINED {
    // A loop cannot index registers, so the tile's rows move up in each turn.
#pragma unroll 1
    for (const unsigned end = least(unit + QUAD, layer.outputs); unit < end; ++unit) {
      Quad values, slopes;
      EACH(j, QUAD) rule_activation(rule, sums.row[0].at[j], &values.at[j], &slopes.at[j]);
      EACH(i, QUAD - 1) sums.row[i] = sums.row[i + 1];
      // Where it can be had without a branch, the hash overlaps the activation.
      if (IS_SHAPED ? may_use(DROPOUT) : chunk.drops) {
        unsigned unit_key;
        rule_dropout_unit_key(number, unit, &unit_key);
        EACH(j, QUAD) {
          drop_out(how, __float_as_uint(row_keys.at[j]), unit_key, values.at[j], slopes.at[j]);
        }
      }
      put(above, values), put(delta, slopes);
      above += pitch, delta += pitch;
    }
  });
}

// Multiplies by a head that has too few tiles to keep the threads busy. Four lanes share one output
// of a quad of rows. Each takes every fourth pair of inputs, which keeps them in different banks,
// and ends with one row. An output takes whole warps, since they shuffle.
STEP void forward_by_outputs(const Net& net, const Layer& layer) {
  static_assert(MOST_CHUNK == 2 * WARP);
  const unsigned pitch = network().pitch, chunk = network().chunk;
  const unsigned doubled = chunk > WARP;  // an output takes `WARP << doubled` threads
  const unsigned units_apart = is_narrow(layer) ? layer.stride : 1;
  const unsigned inputs_apart = is_narrow(layer) ? 1 : layer.stride;
  SHARED_OUT(index, layer.outputs * (WARP << doubled)) {
    const unsigned unit = (index / WARP) >> doubled, row = index & ((WARP << doubled) - 1);
    const float* below = net.values + layer.below + least(row, chunk - 1) / QUAD * QUAD;
    const float* weights = net.weights + layer.weights + unit * units_apart;
    const float bias = net.weights[layer.biases + unit];
    Quad sums{};
#pragma unroll(IS_SHAPED ? 4 : 2)
    for (unsigned done = 0; done < layer.inputs; done += 2 * QUAD) {
      const unsigned input = done + 2 * (row % QUAD);
      if (input >= layer.inputs) continue;
      EACH(i, 2) {
        const Quad values = quad(below + (input + i) * pitch);
        EACH(j, QUAD) sums.at[j] += weights[(input + i) * inputs_apart] * values.at[j];
      }
    }
    sum_and_deal<QUAD, 1>(sums.at);
    if (row < chunk) net.values[layer.delta + unit * pitch + row] = sums.at[0] + bias;
  }
}

// Leaves the outputs in the last layer's `delta`, and ends in a barrier.
STEP void forward(const Net& net, const Chunk& chunk) {
  const unsigned pitch = network().pitch, depth = network().depth;
  const unsigned tiled = depth - network().splits_head;
  each_layer(tiled, [&](unsigned number) INLINED {
    const Layer layer = layer_of(net, number);
    const float* below = net.values + layer.below + net.own_row;
    each_tile(net, layer.outputs, [&](unsigned unit) INLINED {
      const Quad biases = quad(net.weights + layer.biases + unit);
      Tile sums;
      EACH(i, QUAD) EACH(j, QUAD) sums.row[i].at[j] = biases.at[i];
      multiply_add(sums, Operand<ALONG_THE_TILE>{net.weights + layer.weights + unit, layer.stride},
                   Operand<ALONG_THE_TILE>{below, pitch}, layer.inputs);
      if (number + 1 < depth) return activate(net, chunk, number, layer, unit, sums);
      float* outputs = net.values + layer.delta + unit * pitch + net.own_row;
      EACH(i, QUAD) put(outputs + i * pitch, sums.row[i]);
    });
    __syncthreads();
  });
  if (tiled == depth) return;
  forward_by_outputs(net, layer_of(net, depth - 1));
  __syncthreads();
}

// Turns the slopes of the layer before this one into its `delta`, and ends in a barrier.
template <bool IS_NARROW>
STEP void backward_through(const Net& net, const Layer& layer) {
  const unsigned pitch = network().pitch;
  const float* weights = net.weights + layer.weights;
  float* delta = net.values + layer.delta + net.own_row;
  float* earlier_delta = delta - padded(layer.inputs) * pitch;
  const bool is_relu = is_plain_relu();
  const float* slopes = is_relu ? net.values + layer.below + net.own_row : earlier_delta;
  each_tile(net, layer.inputs, [&](unsigned input) INLINED {
    Tile sums{}, factors;
    EACH(i, QUAD) factors.row[i] = quad(slopes + (input + i) * pitch);
    if (IS_NARROW) {
      unsigned unit = 0;
#pragma unroll(IS_SHAPED ? QUAD : 1)
      do {
        const Quad four = quad(weights + unit * layer.stride + input);
        add_outer_product(sums, four, quad(delta + unit * pitch));
      } while (++unit < layer.outputs);
    } else {
      multiply_add(sums, Operand<ALONG_THE_SUM>{weights + input * layer.stride, layer.stride},
                   Operand<ALONG_THE_TILE>{delta, pitch}, layer.outputs);
    }
    EACH(i, QUAD) {
      EACH(j, QUAD) {
        float slope = factors.row[i].at[j], unused;
        if (is_relu) rule_relu(slope, &unused, &slope);
        sums.row[i].at[j] *= slope;
      }
      put(earlier_delta + (input + i) * pitch, sums.row[i]);
    }
  });
  __syncthreads();
}

STEP void backward(const Net& net) {
  const unsigned tiled = network().tiled_layers;
  if (tiled == 0) return;
  if (tiled < network().depth) backward_through<true>(net, layer_of(net, tiled));
  each_layer(tiled - 1, [&](unsigned from_the_top) INLINED {
    backward_through<false>(net, layer_of(net, tiled - 1 - from_the_top));
  });
}

// Returns the chunk's sums. A training chunk leaves every layer's `delta` for the gradient.
STEP Quad take_chunk(const Net& net, const Chunk& chunk) {
  forward(net, chunk);
  Quad sums{};
  SHARED_OUT(index, network().targets * network().chunk) {
    const Quotient at = divide(index, network().chunk_rows);
    const unsigned target = at.whole, row = at.rest;
    const float weight = row_weight(net, chunk, row);
    add_loss(outputs_of(net, target, row), truth_of(net, target, row), weight, sums);
  }
  sums = team_sum(sums);
  if (chunk.is_training) backward(net);
  return sums;
}
