// Turns positions in a list of rows into a chunk's scaled inputs, targets and row weights.
//
// To find a row takes a long chain of arithmetic and then a load. So rows are looked up a
// *window* of several chunks ahead, and most chunks find theirs waiting.

// A thread asks for four rows of this many columns before it waits for any of them.
#if IS_SHAPED
constexpr unsigned COLUMNS_AT_ONCE =
    least(3, (network().inputs + network().targets - 1) / network().threads_a_quad.value + 1);
#else
constexpr unsigned COLUMNS_AT_ONCE = 3;
#endif

STEP unsigned window_size() { return network().window_size; }

STEP unsigned* window_rows(const Net& net) {
  return reinterpret_cast<unsigned*>(net.values + network().window_at);
}

STEP float* window_weights(const Net& net) {
  return net.values + network().window_at + window_size();
}

STEP unsigned char* window_inner_folds(const Net& net) {
  return reinterpret_cast<unsigned char*>(window_weights(net) + window_size());
}

// Past the chunk's end, its last row is repeated with no weight.
STEP unsigned window_place(const Net& net, const Chunk& chunk, unsigned row) {
  return chunk.first + window_size() - net.window_end + least(row, chunk.rows - 1);
}

STEP float row_weight(const Net& net, const Chunk& chunk, unsigned row) {
  const float weight = window_weights(net)[window_place(net, chunk, row)];
  return row < chunk.rows ? weight : 0.0f;
}

// Moves the window to the chunk unless it is inside already. The list has `count` positions, and
// `to_slots` turns an array of them into indices in the list.
template <class ToSlots>
STEP void look_ahead(Net& net, const Chunk& chunk, unsigned count, ToSlots to_slots) {
  if (chunk.first > 0 && chunk.first + chunk.rows <= net.window_end) return;
  net.window_end = chunk.first + window_size();
  const RowList& list = list_of(chunk);
  // The last threads do this, since the first have the losses to work out.
  const unsigned at = ROWS_AHEAD * (team_size() - 1 - rank());
  if (at < window_size() && chunk.first + at < count) {
    unsigned slots[ROWS_AHEAD], rows[ROWS_AHEAD];
    EACH(i, ROWS_AHEAD) slots[i] = least(chunk.first + at + i, count - 1);
    to_slots(slots);
    float weights[ROWS_AHEAD];
    look_up(list, slots, rows, weights);
    if (may_use(ENCODINGS) && list.inner_folds) {
      EACH(i, ROWS_AHEAD) window_inner_folds(net)[at + i] = in_global(list.inner_folds)[slots[i]];
    }
    EACH(i, ROWS_AHEAD) {
      window_rows(net)[at + i] = rows[i];
      window_weights(net)[at + i] = weights[i];
    }
  }
  __syncthreads();
}

// Fills the whole chunk with its inputs and targets, and ends in a barrier.
// A thread reads a quad of rows. Its neighbours read the next columns of the same rows, which lie
// in the same sectors of the cache.
STEP void read_rows(const Net& net, const Chunk& chunk) {
  const Network shape = network();
  const RowList& list = list_of(chunk);
  const Quotient place = divide(rank(), shape.threads_a_quad);
  const unsigned row = place.whole * QUAD, apart = shape.threads_a_quad.value;
  const unsigned columns = row < shape.chunk ? shape.targets + shape.inputs : 0;
  float* values = net.values + shape.inputs_at + row;
  unsigned rows[QUAD];
  EACH(i, QUAD) rows[i] = window_rows(net)[window_place(net, chunk, row + i)];
#pragma unroll 1
  for (unsigned first = place.rest; first < columns; first += COLUMNS_AT_ONCE * apart) {
    Reader readers[COLUMNS_AT_ONCE];
    Pair fetched[COLUMNS_AT_ONCE][QUAD];
    EACH(k, COLUMNS_AT_ONCE) {
      const unsigned column = least(first + k * apart, columns - 1);
      const Matrix matrix = column < shape.inputs ? list.x : list.y;
      readers[k] = readers_of(net)[column];
      EACH(i, QUAD) fetched[k][i] = fetch(matrix, rows[i], readers[k]);
    }
    EACH(k, COLUMNS_AT_ONCE) {
      Quad four;
      EACH(i, QUAD) four.at[i] = scaled(fetched[k][i], readers[k]);
      const unsigned column = first + k * apart;
      const unsigned unit = column < shape.inputs ? column : column + -shape.inputs % QUAD;
      if (column < columns) put(values + unit * shape.pitch, four);
    }
  }
  if (may_use(ENCODINGS) && member().encodes && columns > 0) {
#pragma unroll 1
    for (unsigned column = place.rest; column < shape.inputs; column += apart) {
      const Reader reader = readers_of(net)[column];
      if (reader.level == VALUE) continue;
      Quad four = quad(values + column * shape.pitch);
      EACH(i, QUAD) {
        const unsigned at = window_place(net, chunk, row + i);
        const unsigned inner_fold = reader.level == MEAN ? window_inner_folds(net)[at] : 0;
        four.at[i] = encoded(four.at[i], reader, list, inner_fold);
      }
      put(values + column * shape.pitch, four);
    }
  }
  __syncthreads();
}

// The rows' dropout keys are kept as the bits of floats.
STEP float* row_keys_of(const Net& net) { return net.values + network().row_keys_at; }

STEP void gather(Net& net, const Chunk& chunk) {
  SHARED_OUT(row, chunk.drops ? network().chunk : 0) {
    unsigned key;
    rule_dropout_row_key(recipe().rng_key, chunk.epoch, chunk.first + row, &key);
    row_keys_of(net)[row] = __uint_as_float(key);
  }
  const unsigned count = chunk.is_training ? recipe().rows : recipe().val_rows;
  look_ahead(net, chunk, count, [&](unsigned(&slots)[ROWS_AHEAD]) INLINED {
    if (chunk.is_training) to_training_slots(slots);
  });
  read_rows(net, chunk);
}
