// Trains a network so small that it fits in the registers of a few lanes. Several share a warp.
//
// Each lane owns a share of the parameters, with their moments, and a few rows of the chunk. It
// borrows the other lanes' weights, takes its rows through the whole network alone, and deals the
// gradient back to the owners. Every index must be a constant, or its array would go to memory.

constexpr unsigned DEPTH = network().depth, INPUTS = network().inputs, TARGETS = network().targets;
constexpr unsigned PARAMETERS = network().parameters;
constexpr unsigned OWNED = (PARAMETERS + TEAM - 1) / TEAM, OWN_ROWS = network().chunk / TEAM;

STEP constexpr Layer layer(unsigned number) { return layer_of(nullptr, number); }

STEP constexpr unsigned widest(unsigned number = 0) {
  if (number == DEPTH) return INPUTS;
  const unsigned of_the_rest = widest(number + 1);
  return layer(number).outputs > of_the_rest ? layer(number).outputs : of_the_rest;
}

// Returns a bit for each parameter, which is set if weight decay applies: for a W, and not a bias.
STEP constexpr unsigned long long decaying(unsigned number = 0) {
  if (number == DEPTH) return 0;
  const Layer it = layer(number);
  return ((1ull << it.inputs * it.outputs) - 1) << it.saved | decaying(number + 1);
}

constexpr unsigned WIDEST = widest();
constexpr unsigned long long DECAYING = decaying();

struct Net {
  float weights[OWNED], gradient[OWNED], first[OWNED], second[OWNED];
  float columns[OWN_ROWS][INPUTS + TARGETS], row_weights[OWN_ROWS];
};

STEP Net open_net(bool) { return {}; }

template <class Visit>
STEP void each_parameter(Net& net, Visit visit) {
  EACH(i, OWNED) {
    const unsigned saved = rank() * OWNED + i;
    if (saved < PARAMETERS) {
      visit(Parameter{net.weights[i], net.gradient[i], net.first[i], net.second[i], saved});
    }
  }
}

STEP unsigned own_row(unsigned index) { return index * TEAM + rank(); }

// Past the chunk's end, a lane repeats the last row.
STEP void gather(Net& net, const Chunk& chunk) {
  const RowList& list = list_of(chunk);
  unsigned slots[OWN_ROWS], rows[OWN_ROWS];
  EACH(i, OWN_ROWS) slots[i] = chunk.first + least(own_row(i), chunk.rows - 1);
  if (chunk.is_training) to_training_slots(slots);
  look_up(list, slots, rows, net.row_weights);
  EACH(column, INPUTS + TARGETS) {
    const bool is_input = column < INPUTS;
    const Reader* readers = in_global(is_input ? member().x_readers : member().y_readers);
    const Reader reader = readers[is_input ? column : column - INPUTS];
    EACH(i, OWN_ROWS) {
      float value = scaled(fetch(is_input ? list.x : list.y, rows[i], reader), reader);
      if (may_use(ENCODINGS) && is_input) {
        value = encoded(value, reader, list,
                        list.inner_folds ? in_global(list.inner_folds)[slots[i]] : 0);
      }
      net.columns[i][column] = value;
    }
  }
}

// This holds one row's activations. Hidden layers leave their slopes in `delta`, and the last layer
// leaves its outputs there.
struct Row {
  float below[DEPTH][WIDEST], delta[DEPTH][WIDEST];
};

STEP void forward(const float* weights, const Chunk& chunk, unsigned position, Row& row) {
  each_layer(DEPTH, [&](unsigned number) INLINED {
    const Layer it = layer(number);
    const float* W = weights + it.saved;
    EACH(unit, it.outputs) {
      float sum = W[it.inputs * it.outputs + unit];
      EACH(input, it.inputs) sum += row.below[number][input] * W[input * it.outputs + unit];
      row.delta[number][unit] = sum;
    }
    if (number + 1 == DEPTH) return;
    float *values = row.below[number + 1], *slopes = row.delta[number];
    EACH(unit, it.outputs) {
      rule_activation(network().activation, slopes[unit], &values[unit], &slopes[unit]);
    }
    if (!chunk.drops) return;
    unsigned row_key, unit_key;
    rule_dropout_row_key(recipe().rng_key, chunk.epoch, position, &row_key);
    EACH(unit, it.outputs) {
      rule_dropout_unit_key(number, unit, &unit_key);
      drop_out(dropout(), row_key, unit_key, values[unit], slopes[unit]);
    }
  });
}

STEP void backward(const float* weights, Row& row, float* gradient) {
  each_layer(DEPTH, [&](unsigned from_the_top) INLINED {
    const unsigned number = DEPTH - 1 - from_the_top;
    const Layer it = layer(number);
    const float* delta = row.delta[number];
    EACH(unit, it.outputs) gradient[it.saved + it.inputs * it.outputs + unit] += delta[unit];
    EACH(input, it.inputs) {
      float sum = 0.0f;
      EACH(unit, it.outputs) {
        const unsigned at = it.saved + input * it.outputs + unit;
        gradient[at] += row.below[number][input] * delta[unit];
        sum += weights[at] * delta[unit];
      }
      if (number > 0) row.delta[number - 1][input] *= sum;
    }
  });
}

// Returns the chunk's sums, and adds its gradient to the owners'.
STEP Quad take_chunk(Net& net, const Chunk& chunk) {
  float weights[PARAMETERS], gradient[TEAM * OWNED] = {};
  EACH(i, PARAMETERS) {
    weights[i] = __shfl_sync(~0u, net.weights[i % OWNED], threadIdx.x - rank() + i / OWNED);
  }
  Quad sums{};
  EACH(i, OWN_ROWS) {
    Row row;
    EACH(input, INPUTS) row.below[0][input] = net.columns[i][input];
    forward(weights, chunk, chunk.first + own_row(i), row);
    const float weight = own_row(i) < chunk.rows ? net.row_weights[i] : 0.0f;
    EACH(target, TARGETS) {
      const Outputs outputs = outputs_of(row.delta[DEPTH - 1], 1, target);
      add_loss(outputs, net.columns[i][INPUTS + target], weight, sums);
    }
    backward(weights, row, gradient);
  }
  sum_and_deal<TEAM, OWNED>(gradient);
  EACH(i, OWNED) net.gradient[i] = chunk.is_first ? gradient[i] : net.gradient[i] + gradient[i];
  return team_sum(sums);
}

// Returns the lane's share of the gradient's squared norm. `take_chunk` has kept the gradient.
STEP float keep_gradient(Net& net, const Chunk&, float scale) {
  float squares = 0.0f;
  EACH(i, OWNED) squares += square(net.gradient[i] * scale);
  return squares;
}

STEP float descend(Net& net, const Chunk&, const Step& step, bool) {
  float poison = 0.0f;
  EACH(i, OWNED) {
    poison += update(step, !network().sgd, DECAYING >> (rank() * OWNED + i) & 1, net.gradient[i],
                     net.weights[i], net.first[i], net.second[i]);
  }
  return poison;
}
