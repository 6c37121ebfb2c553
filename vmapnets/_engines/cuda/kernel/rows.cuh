// Finds the rows that a member takes next, and turns a value of the data into an input or a target.

// A chunk is the rows that go through the network together. They are part of a batch, of the
// validation rows, or of the rows that a member is scored on.
struct Chunk {
  unsigned first, rows;  // positions in the epoch's order, or among those other rows
  unsigned epoch;
  bool is_training, drops;
  bool is_first, is_last;  // of its batch, or of the validation
};

STEP bool has_dropout() { return may_use(DROPOUT) && recipe().drop_below > 0; }
STEP bool shuffles() { return may_use(SHUFFLING) && recipe().batches > 1; }

// Computes the keys of an epoch's row order. They are first read after the next barrier.
STEP void prepare_shuffle(unsigned epoch) {
  if (!shuffles()) return;
  SHARED_OUT(round, SHUFFLE_ROUNDS) {
    unsigned key, *keys = header().round_keys + 3 * round;
    rule_order_key(recipe().rng_key, epoch, &key);
    rule_round_keys(key, round, recipe().rows, keys, keys + 1, keys + 2);
  }
}

// Turns positions in an epoch into indices in the list of training rows. Each round of the shuffle
// waits for the one before, so a thread takes several positions through it side by side.
template <unsigned COUNT>
STEP void to_training_slots(unsigned (&slots)[COUNT]) {
  const unsigned rows = recipe().rows;
  if (shuffles()) {
#pragma unroll 2
    for (unsigned round = 0; round < SHUFFLE_ROUNDS; ++round) {
      const unsigned* keys = header().round_keys + 3 * round;
      EACH(i, COUNT) rule_swap(slots[i], keys[0], keys[1], keys[2], rows, &slots[i]);
    }
  }
  if (may_use(BOOTSTRAP) && recipe().bootstrap) {
    EACH(i, COUNT) rule_resampled(recipe().rng_key, slots[i], rows, &slots[i]);
  }
}

STEP const RowList& list_of(const Chunk& chunk) {
  return chunk.is_training || !may_use(VALIDATION) ? member().training : member().judged;
}

template <unsigned COUNT>
STEP void look_up(const RowList& list, const unsigned (&slots)[COUNT], unsigned (&rows)[COUNT],
                  float (&weights)[COUNT]) {
  EACH(i, COUNT) rows[i] = __ldg(list.rows + slots[i]), weights[i] = 1.0f;
  if (list.weights) EACH(i, COUNT) weights[i] = __ldg(list.weights + rows[i]);
}

// Most cards take 32 to 64 times as long over a float64 operation as over a float32 one. So each
// float64 of the data is replaced once, in place, by two floats that add up to it: see data.py.
struct alignas(8) Pair {
  float high, low;
};

STEP void to_pairs(const Doubles& piece) {
  SHARED_OUT(index, piece.count) {
    const double* unit = piece.units + index % piece.columns * 2;
    const double value = (piece.values[index] - unit[0]) * unit[1];
    const float high = (float)value, low = (float)(value - (double)high);
    reinterpret_cast<Pair*>(piece.values)[index] = {high, is_finite(high) ? low : 0.0f};
  }
}

STEP Pair fetch(const Matrix& matrix, unsigned row, const Reader& reader) {
  const char* column = matrix.values + reader.offset;
  const auto value = reinterpret_cast<const float*>(column + 1ull * row * matrix.row_bytes);
  return {__ldg(value), may_use(PAIRS) && matrix.has_pairs ? __ldg(value + 1) : 0.0f};
}

// The high parts cancel exactly where a value is near the mean. A missing value becomes the
// reader's fill, which for a target is NaN.
STEP float scaled(Pair value, Reader reader) {
  const float low = may_use(PAIRS) ? value.low - reader.mean_low : -reader.mean_low;
  const float centred = ((value.high - reader.mean_high) + low) * reader.factor;
  return centred == centred ? centred : reader.fill;
}

// Encodes a scaled value, unless the input is a plain number. For a flag, `value` is not scaled.
STEP float encoded(float value, const Reader& reader, const RowList& list, unsigned inner_fold) {
  if (reader.level == IS_MISSING) return value != value ? reader.flag : 0.0f;
  if (reader.level >= 0) return value == (float)reader.level ? reader.flag : 0.0f;
  if (reader.level == ROBUST) rule_squash(value, &value);
  if (reader.level == RAMP) rule_ramp(value, &value);
  if (reader.level != MEAN) return value;
  return in_global(list.means)[reader.means + (int)value * (int)(INNER_FOLDS + 1) +
                               (int)inner_fold];
}

struct Dropout {
  unsigned below;
  float scale;
};

STEP Dropout dropout() { return {recipe().drop_below, recipe().keep_scale}; }

STEP void drop_out(const Dropout& how, unsigned row_key, unsigned unit_key, float& value,
                   float& slope) {
  unsigned draw;
  rule_dropout_draw(row_key, unit_key, &draw);
  const float factor = draw >= how.below ? how.scale : 0.0f;
  value *= factor;
  slope *= factor;
}
