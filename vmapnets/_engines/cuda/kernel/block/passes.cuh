// The forward pass, the losses and the backward pass of one chunk of rows.
//
// Values lie as [unit][row] and weights as [input][unit]. The quads that a warp loads together lie
// side by side or an odd number of quads apart, and so are in different banks.
//
// A *narrow head* is a last layer of fewer than four outputs, which would leave most of each tile
// empty. Its weights lie as [unit][input], and it has products of its own.

STEP unsigned* row_keys_of(const Net& net) {
  return reinterpret_cast<unsigned*>(net.values + network().row_keys_at);
}

STEP Outputs outputs_of(const Net& net, unsigned target, unsigned row) {
  return outputs_of(net.values + network().outputs_at + row, network().pitch, target);
}

STEP float truth_of(const Net& net, unsigned target, unsigned row) {
  const Network& shape = network();
  return net.values[shape.inputs_at + (padded(shape.inputs) + target) * shape.pitch + row];
}

// Calls visit(unit, row) with the corner of each tile of so many units' values.
template <class Visit>
STEP void each_tile(unsigned units, Visit visit) {
  SHARED_OUT(tile, quads(units) * (network().chunk / QUAD)) {
    const Place place = place_of(tile, network().band, units);
    visit(place.unit, place.along * QUAD);
  }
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

// Takes a hidden layer's sums from their registers to its values, in `above`, and to their slopes,
// in `delta`.
STEP void activate(const Net& net, const Chunk& chunk, unsigned number, const Layer& layer,
                   unsigned unit, unsigned row, Tile& sums) {
  const unsigned pitch = network().pitch, units = least(QUAD, layer.outputs - unit);
  float* above = net.values + layer.above + unit * pitch + row;
  float* delta = net.values + layer.delta + unit * pitch + row;
  const bool is_dropping = drops(chunk);
  const auto finish = [&](unsigned rule, unsigned i, Quad values, bool may_drop) INLINED {
    Quad slopes;
    EACH(j, QUAD) rule_activation(rule, values.at[j], &values.at[j], &slopes.at[j]);
    if (may_drop && is_dropping) {
      unsigned unit_key;
      rule_dropout_unit_key(number, unit + i, &unit_key);
      EACH(j, QUAD) drop_out(row_keys_of(net)[row + j], unit_key, values.at[j], slopes.at[j]);
    }
    quad(above + i * pitch) = values;
    quad(delta + i * pitch) = slopes;
  };
  with_activation([&](unsigned rule) INLINED {
    if (SHORT_ACTIVATIONS >> rule & 1 && !is_dropping) {
      EACH(i, QUAD) if (i < units) finish(rule, i, sums.row[i], false);
      return;
    }
    // Long code is not unrolled. A loop cannot index registers, so the rows move up in each turn.
#pragma unroll 1
    for (unsigned i = 0; i < units; ++i) {
      finish(rule, i, sums.row[0], true);
      EACH(k, QUAD - 1) sums.row[k] = sums.row[k + 1];
    }
  });
}

// Four lanes share a quad of rows. Each takes every fourth quad of inputs, and ends with one row.
STEP void forward_narrow(const Net& net, const Layer& layer) {
  const unsigned pitch = network().pitch, chunk = network().chunk;
  SHARED_OUT(row, (chunk + WARP - 1) / WARP * WARP) {
    const float* below = net.values + layer.below + least(row, chunk - 1) / QUAD * QUAD;
#pragma unroll(IS_SHAPED ? QUAD : 1)
    for (unsigned unit = 0; unit < layer.outputs; ++unit) {
      const float* weights = net.weights + layer.weights + unit * layer.stride;
      Quad sums{};
#pragma unroll 1
      for (unsigned input = row % QUAD * QUAD; input < layer.inputs; input += QUAD * QUAD) {
        const Quad four = quad(weights + input);
        EACH(i, QUAD) {
          const Quad values = quad(below + (input + i) * pitch);
          EACH(j, QUAD) sums.at[j] += four.at[i] * values.at[j];
        }
      }
      sum_and_deal<QUAD, 1>(sums.at);
      const float output = sums.at[0] + net.weights[layer.biases + unit];
      if (row < chunk) net.values[layer.delta + unit * pitch + row] = output;
    }
  }
}

// Leaves the outputs in the last layer's `delta`, and ends in a barrier.
STEP void forward(const Net& net, const Chunk& chunk) {
  const unsigned pitch = network().pitch;
  each_layer([&](unsigned number) INLINED {
    const Layer layer = layer_of(net, number);
    if (is_narrow(layer)) {
      forward_narrow(net, layer);
    } else {
      each_tile(layer.outputs, [&](unsigned unit, unsigned row) INLINED {
        const Quad biases = quad(net.weights + layer.biases + unit);
        Tile sums;
        EACH(i, QUAD) EACH(j, QUAD) sums.row[i].at[j] = biases.at[i];
        const float* weights = net.weights + layer.weights + unit;
        multiply_add(sums, Operand<ALONG_THE_TILE>{weights, layer.stride},
                     Operand<ALONG_THE_TILE>{net.values + layer.below + row, pitch}, layer.inputs);
        if (number + 1 < network().depth) {
          return activate(net, chunk, number, layer, unit, row, sums);
        }
        float* outputs = net.values + layer.delta + unit * pitch + row;
        EACH(i, QUAD) if (unit + i < layer.outputs) quad(outputs + i * pitch) = sums.row[i];
      });
    }
    __syncthreads();
  });
}

// From the last layer's `delta`, turns the slopes of each layer before it into its `delta`.
STEP void backward(const Net& net) {
  const unsigned pitch = network().pitch;
  each_layer([&](unsigned from_the_top) INLINED {
    const unsigned number = network().depth - 1 - from_the_top;
    if (number == 0) return;
    const Layer layer = layer_of(net, number);
    float* slopes = net.values + layer.delta - padded(layer.inputs) * pitch;
    each_tile(layer.inputs, [&](unsigned input, unsigned row) INLINED {
      const float *weights = net.weights + layer.weights, *delta = net.values + layer.delta + row;
      Tile sums{};
      if (is_narrow(layer)) {
#pragma unroll(IS_SHAPED ? QUAD : 1)
        for (unsigned unit = 0; unit < layer.outputs; ++unit) {
          const Quad four = quad(weights + unit * layer.stride + input);
          add_outer_product(sums, four, quad(delta + unit * pitch));
        }
      } else {
        multiply_add(sums, Operand<ALONG_THE_SUM>{weights + input * layer.stride, layer.stride},
                     Operand<ALONG_THE_TILE>{delta, pitch}, layer.outputs);
      }
      float* own = slopes + input * pitch + row;
      Tile factors;
      EACH(i, QUAD) factors.row[i] = quad(own + i * pitch);
      EACH(i, QUAD) {
        EACH(j, QUAD) sums.row[i].at[j] *= factors.row[i].at[j];
        quad(own + i * pitch) = sums.row[i];
      }
    });
    __syncthreads();
  });
}

// Returns the chunk's sums. A training chunk leaves every layer's `delta` for the gradient.
STEP Quad take_chunk(const Net& net, const Chunk& chunk) {
  if (drops(chunk)) {
    SHARED_OUT(row, network().chunk) {
      rule_dropout_row_key(recipe().rng_key, chunk.epoch, chunk.first + row, row_keys_of(net) + row);
    }
    __syncthreads();
  }
  forward(net, chunk);
  Quad sums{};
  SHARED_OUT(index, network().targets * network().chunk) {
    const Quotient at = divide(index, network().chunk_rows);
    const unsigned target = at.whole, row = at.rest;
    add_loss(outputs_of(net, target, row), truth_of(net, target, row), row_weights_of(net)[row], sums);
  }
  sums = team_sum(sums);
  if (chunk.is_training) backward(net);
  return sums;
}
