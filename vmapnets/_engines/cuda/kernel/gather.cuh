// From positions in a list of rows to a chunk's scaled inputs, targets and row weights.

// The keys of an epoch's row order. They are first read after the next barrier.
STEP void prepare_shuffle(unsigned epoch) {
  if (recipe().batches == 1 || threadIdx.x >= SHUFFLE_ROUNDS) return;
  unsigned key, *round = header().round_keys + 3 * threadIdx.x;
  rule_order_key(recipe().rng_key, epoch, &key);
  rule_round_keys(key, threadIdx.x, recipe().rows, round, round + 1, round + 2);
}

// Where in the training list the row lies that an epoch takes at `position`.
STEP unsigned training_slot(unsigned position) {
  unsigned slot = position;
  if (recipe().batches > 1) {
#pragma unroll
    for (unsigned index = 0; index < SHUFFLE_ROUNDS; ++index) {
      const unsigned* round = header().round_keys + 3 * index;
      rule_swap(slot, round[0], round[1], round[2], recipe().rows, &slot);
    }
  }
  if (recipe().bootstrap) rule_resampled(recipe().rng_key, slot, recipe().rows, &slot);
  return slot;
}

// A missing value becomes the reader's fill, which for a target is NaN.
STEP float scaled(double value, const Reader& reader) {
  float centred = (float)((value - reader.mean) * reader.factor);
  return centred == centred ? centred : reader.fill;
}

template <class Number>
STEP float flag(Number value, const Reader& reader) {
  bool is_on = reader.level == IS_MISSING ? value != value : value == (Number)reader.level;
  return is_on ? (float)reader.factor : 0.0f;
}

// The last step of an encoding, for the row at this place of the chunk.
STEP float finished(float value, const Reader& reader, const float* means, unsigned at) {
  if (reader.level == ROBUST) rule_squash(value, &value);
  if (reader.level == RAMP) rule_ramp(value, &value);
  if (reader.level != MEAN) return value;
  return means[reader.means + (int)value * (int)(LOTS + 1) + header().lots[at]];
}

// A thread reads one input of four rows, so four loads are under way at once. Its neighbours read
// the next inputs of the same rows, which lie in the same sectors of the cache.
template <class Number>
STEP void read_as(const Matrix& matrix, const Reader* readers, const float* means, unsigned count,
                  float* to, unsigned rows) {
  SHARED_OUT(piece, count * quads(rows)) {
    const unsigned input = piece % count, first = piece / count * QUAD;
    const Reader reader = readers[input];
    const Number* column = static_cast<const Number*>(matrix.values) + reader.source;
    Number raw[QUAD];
    Quad values;
#pragma unroll
    for (unsigned i = 0; i < QUAD; ++i) {
      raw[i] = column[(unsigned long long)header().rows[first + i] * matrix.columns];
    }
    if (reader.level >= 0 || reader.level == IS_MISSING) {
#pragma unroll
      for (unsigned i = 0; i < QUAD; ++i) values.at[i] = flag(raw[i], reader);
    } else {
#pragma unroll
      for (unsigned i = 0; i < QUAD; ++i) values.at[i] = scaled(raw[i], reader);
      if (reader.level != VALUE) {
#pragma unroll
        for (unsigned i = 0; i < QUAD; ++i) {
          values.at[i] = finished(values.at[i], reader, means, first + i);
        }
      }
    }
    quad(to + input * network().pitch + first) = values;
  }
}

STEP void read(const Matrix& matrix, const Reader* readers, const float* means, unsigned count,
               float* to, unsigned rows) {
  if (matrix.is_double) {
    read_as<double>(matrix, readers, means, count, to, rows);
  } else {
    read_as<float>(matrix, readers, means, count, to, rows);
  }
}

// Reads `rows` rows of a list, where `slot_of` gives the place of each. The last is repeated, with
// no weight, to fill its quad.
template <class SlotOf>
STEP void gather(const Block& block, const RowList& list, unsigned rows, SlotOf slot_of) {
  SHARED_OUT(at, padded(rows)) {
    const unsigned slot = slot_of(least(at, rows - 1));
    const unsigned row = header().rows[at] = list.rows[slot];
    if (list.lots) header().lots[at] = list.lots[slot];
    header().row_weights[at] = at >= rows ? 0.0f : list.weights ? list.weights[row] : 1.0f;
  }
  __syncthreads();
  const Network& net = network();
  read(list.x, member().x_readers, list.means, net.inputs, block.values + net.inputs_at, rows);
  read(list.y, member().y_readers, nullptr, net.targets, block.values + net.targets_at, rows);
  __syncthreads();
}
