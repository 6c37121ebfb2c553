// From positions in a list of rows to a chunk's scaled inputs, targets and row weights.
//
// To find a row takes a long chain of arithmetic and then a load. So all threads look up rows
// together, a *window* of several chunks ahead, and most chunks find theirs waiting.

// As many loads as this times four are under way in a thread before it waits for the first.
constexpr unsigned COLUMNS_AT_ONCE = 3;

STEP unsigned window_size() { return ROWS_AHEAD * team_size(); }

STEP unsigned* window_rows(const Net& net) {
  return reinterpret_cast<unsigned*>(net.values + network().window_at);
}

STEP unsigned char* window_lots(const Net& net) {
  return reinterpret_cast<unsigned char*>(window_rows(net) + window_size());
}

// Moves the window to the chunk unless it is inside already. The list has `count` positions, and
// `to_slots` turns an array of them into places in the list.
template <class ToSlots>
STEP void look_ahead(Net& net, const Chunk& chunk, unsigned count, ToSlots to_slots) {
  if (chunk.first > 0 && chunk.first + chunk.rows <= net.window_end) return;
  net.window_end = chunk.first + window_size();
  const RowList& list = list_of(chunk);
  const unsigned at = ROWS_AHEAD * rank();
  if (chunk.first + at < count) {
    unsigned slots[ROWS_AHEAD], rows[ROWS_AHEAD];
    EACH(i, ROWS_AHEAD) slots[i] = least(chunk.first + at + i, count - 1);
    to_slots(slots);
    EACH(i, ROWS_AHEAD) rows[i] = off_chip(list.rows)[slots[i]];
    if (may_use(ENCODINGS) && list.lots) {
      EACH(i, ROWS_AHEAD) window_lots(net)[at + i] = off_chip(list.lots)[slots[i]];
    }
    EACH(i, ROWS_AHEAD) window_rows(net)[at + i] = rows[i];
  }
  __syncthreads();
}

// Fills the whole chunk, where the last row is repeated with no weight, and ends in a barrier.
// A thread reads a quad of rows. Its neighbours read the next columns of the same rows, which lie
// in the same sectors of the cache.
STEP void read_rows(const Net& net, const Chunk& chunk) {
  const Network& shape = network();
  const RowList& list = list_of(chunk);
  const Quotient place = divide(rank(), shape.threads_a_quad);
  const unsigned row = place.whole * QUAD, apart = shape.threads_a_quad.value;
  const unsigned skipped = chunk.first + window_size() - net.window_end;
  const unsigned inputs = shape.inputs, columns = inputs + shape.targets;
  if (row < shape.chunk) {
    unsigned places[QUAD], rows[QUAD];
    Quad row_weights;
    EACH(i, QUAD) {
      places[i] = skipped + least(row + i, chunk.rows - 1);
      rows[i] = window_rows(net)[places[i]];
      row_weights.at[i] = row + i < chunk.rows ? weight_in(list, rows[i]) : 0.0f;
    }
#pragma unroll 1
    for (unsigned first = place.rest; first < columns; first += COLUMNS_AT_ONCE * apart) {
      Pair fetched[COLUMNS_AT_ONCE][QUAD];
      EACH(k, COLUMNS_AT_ONCE) {
        const unsigned column = least(first + k * apart, columns - 1);
        const Matrix matrix = column < inputs ? list.x : list.y;
        EACH(i, QUAD) fetched[k][i] = fetch(matrix, rows[i], readers_of(net)[column]);
      }
      EACH(k, COLUMNS_AT_ONCE) {
        const unsigned column = first + k * apart;
        if (column >= columns) break;
        Quad values;
        EACH(i, QUAD) values.at[i] = scaled(fetched[k][i], readers_of(net)[column]);
        const unsigned unit = column < inputs ? column : column - inputs + padded(inputs);
        quad(net.values + shape.inputs_at + unit * shape.pitch + row) = values;
      }
    }
    if (place.rest == 0) quad(row_weights_of(net) + row) = row_weights;
    if (may_use(ENCODINGS) && member().encodes) {
#pragma unroll 1
      for (unsigned input = place.rest; input < inputs; input += apart) {
        const Reader reader = readers_of(net)[input];
        if (reader.level == VALUE) continue;
        Quad& stored = quad(net.values + shape.inputs_at + input * shape.pitch + row);
        Quad values = stored;
        EACH(i, QUAD) {
          const unsigned lot = reader.level == MEAN ? window_lots(net)[places[i]] : 0;
          values.at[i] = encoded(values.at[i], reader, list, lot);
        }
        stored = values;
      }
    }
  }
  __syncthreads();
}

STEP void gather(Net& net, const Chunk& chunk) {
  const unsigned count = chunk.is_training ? recipe().rows : recipe().val_rows;
  look_ahead(net, chunk, count, [&](unsigned(&slots)[ROWS_AHEAD]) INLINED {
    if (chunk.is_training) to_training_slots(slots);
  });
  read_rows(net, chunk);
}
