// From positions in a list of rows to a chunk's scaled inputs, targets and row weights.

constexpr int IDLE = -1;  // in place of a row, where a chunk is padded to whole quads

// Eight floats are one sector of the cache, so eight threads read side by side along a row.
constexpr unsigned READERS_OF_A_ROW = 8;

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

template <class Number>
STEP void read_as(const Matrix& matrix, const Reader* readers, unsigned count, float* to,
                  unsigned rows) {
  const unsigned sharing = count < QUAD ? 1 : READERS_OF_A_ROW, columns = matrix.columns;
  const unsigned first_row = count < QUAD ? threadIdx.x : threadIdx.x / READERS_OF_A_ROW;
  const unsigned rows_apart = count < QUAD ? blockDim.x : blockDim.x / READERS_OF_A_ROW;
#pragma unroll 1
  for (unsigned input = threadIdx.x & (sharing - 1); input < count; input += sharing) {
    const Reader reader = readers[input];
    const Number* column = static_cast<const Number*>(matrix.values) + reader.source;
    float* unit = to + input * network().pitch;
#pragma unroll 1
    for (unsigned first = first_row; first < rows; first += QUAD * rows_apart) {
      // Four loads are under way before the first is used, since each takes hundreds of cycles.
      int row[QUAD];
      Number raw[QUAD];
#pragma unroll
      for (unsigned i = 0; i < QUAD; ++i) {
        unsigned at = first + i * rows_apart;
        row[i] = at < rows ? header().rows[at] : IDLE;
        raw[i] = row[i] == IDLE ? 0 : column[(unsigned long long)row[i] * columns];
      }
#pragma unroll
      for (unsigned i = 0; i < QUAD; ++i) {
        unsigned at = first + i * rows_apart;
        if (at >= rows) break;
        float value = reader.level == VALUE ? scaled(raw[i], reader) : flag(raw[i], reader);
        unit[at] = row[i] == IDLE ? 0.0f : value;
      }
    }
  }
}

STEP void read(const Matrix& matrix, const Reader* readers, unsigned count, float* to,
               unsigned rows) {
  if (matrix.is_double) {
    read_as<double>(matrix, readers, count, to, rows);
  } else {
    read_as<float>(matrix, readers, count, to, rows);
  }
}

// Reads `rows` rows of a list. `slot_of` says where in the list the chunk's n-th row lies.
template <class SlotOf>
STEP void gather(const Block& block, const RowList& list, unsigned rows, SlotOf slot_of) {
  SHARED_OUT(at, padded(rows)) {
    int row = at < rows ? list.rows[slot_of(at)] : IDLE;
    header().rows[at] = row;
    header().row_weights[at] = row == IDLE ? 0.0f : list.weights ? list.weights[row] : 1.0f;
  }
  __syncthreads();
  const Network& net = network();
  read(list.x, member().x_readers, net.inputs, block.values + net.inputs_at, padded(rows));
  read(list.y, member().y_readers, net.targets, block.values + net.targets_at, padded(rows));
  __syncthreads();
}
