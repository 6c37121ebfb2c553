// Computes a chunk's gradient, which is either stored or used for a step while it is in registers.

// This has the operands of a tile of the gradient, and its four quads of weights. Its inputs lie a
// quarter of the layer apart, so that neighbouring lanes read neighbouring rows in different banks.
struct WeightTile {
  Operand<ALONG_THE_SUM> below, delta;
  float* weights;
  unsigned apart;
};

// The tiles of all layers are dealt out as one list, since a small layer has too few for a warp.
STEP WeightTile weight_tile(const Net& net, unsigned tile) {
  const unsigned pitch = network().pitch;
  WeightTile found;
  const auto in_layer = [&](const Layer& layer) INLINED {
    const Place place = place_of(tile - layer.tiles_start, layer.band, layer.outputs);
    const unsigned apart = quads(layer.inputs);
    found = {{net.values + layer.below + place.along * pitch, apart * pitch},
             {net.values + layer.delta + place.unit * pitch, pitch},
             net.weights + layer.weights + place.along * layer.stride + place.unit,
             apart * layer.stride};
  };
  if (IS_SHAPED) {
    each_layer(network().tiled_layers, [&](unsigned number) INLINED {
      const Layer layer = layer_of(net, number);
      if (tile >= layer.tiles_start) in_layer(layer);
    });
  } else {
    unsigned number = 0;
    while (tile >= layer_of(net, number).tiles_end) ++number;
    in_layer(layer_of(net, number));
  }
  return found;
}

// The rows past a chunk's end add nothing, but a constant length lets the loop be unrolled.
STEP unsigned summed_rows(const Chunk& chunk) { return IS_SHAPED ? network().chunk : chunk.rows; }

STEP Tile kept_tile(unsigned tile, Kept kind) {
  Tile kept;
  EACH(i, QUAD) kept.row[i] = quad(kept_of_tile(tile, kind, i));
  return kept;
}

STEP unsigned singles() { return network().weights_end - network().singles_at; }

// The deltas of all layers lie end to end, and so do their biases. A bias has inputs of one. So a
// quad of singles multiplies one row of `values` with four others. Its four lanes each take every
// fourth quad of the chunk, and end with the sum of one single.
STEP float gradient_of_single(const Net& net, const Chunk& chunk, const Layer& head,
                              unsigned single) {
  const Network& shape = network();
  const unsigned first = least(single, singles() - 1) / QUAD * QUAD;
  const bool is_bias = first < shape.biases;
  const Quotient in_head = divide(first - shape.biases, head.band);
  const unsigned one_at = is_bias ? shape.ones_at : head.delta + in_head.whole * shape.pitch;
  const unsigned four_at = is_bias ? shape.deltas_at + first * shape.pitch
                                   : head.below + in_head.rest * shape.pitch;
  const float *one = net.values + one_at, *four = net.values + four_at;
  Quad sums{};
#pragma unroll(IS_SHAPED ? QUAD : 1)
  for (unsigned done = 0; done < summed_rows(chunk); done += QUAD * QUAD) {
    const unsigned row = done + rank() % QUAD * QUAD;
    if (row >= shape.chunk) continue;
    const Quad shared = quad(one + row);
    EACH(i, QUAD) {
      const Quad own = quad(four + i * shape.pitch + row);
      EACH(j, QUAD) sums.at[i] += shared.at[j] * own.at[j];
    }
  }
  sum_and_deal<QUAD, 1>(sums.at);
  return sums.at[0];
}

// Calls visit(single, its gradient in this chunk, its kept quad), and stores that quad again. Whole
// warps go through the loop, since they shuffle. The last come first: they have the fewest tiles.
template <class Visit>
STEP void each_single(const Net& net, const Chunk& chunk, bool wants_gradient, Visit visit) {
  constexpr unsigned AT_ONCE = IS_SHAPED ? 2 : 1;  // so that one single's waits overlap another's
  const Layer head = layer_of(net, network().depth - 1);
  const unsigned count = singles(), threads = network().threads_for_singles;
  const unsigned warp = team_size() - WARP - rank() / WARP * WARP;
  float* kept_singles = kept_of_single(0);
#pragma unroll 1
  for (unsigned first = warp < threads ? warp : count; first < count; first += AT_ONCE * threads) {
    Quad kept[AT_ONCE];
    float sums[AT_ONCE] = {};
    const auto single = [&](unsigned k) INLINED { return first + k * threads + rank() % WARP; };
    const auto exists = [&](unsigned k) INLINED { return k == 0 || count > threads; };
    EACH(k, AT_ONCE) {
      if (exists(k)) kept[k] = quad(kept_singles + single(k) * QUAD);
    }
    EACH(k, AT_ONCE) {
      if (exists(k) && wants_gradient) sums[k] = gradient_of_single(net, chunk, head, single(k));
    }
    EACH(k, AT_ONCE) {
      if (!exists(k) || single(k) >= count) continue;
      visit(single(k), sums[k], kept[k]);
      store(kept_singles + single(k) * QUAD, kept[k]);
    }
  }
}

// Adds the chunk to the kept gradient. Returns the thread's share of the squared norm of that
// gradient times `scale`.
STEP float keep_gradient(const Net& net, const Chunk& chunk, float scale) {
  float squares = 0.0f;
  SHARED_OUT(tile, network().gradient_tiles) {
    const WeightTile it = weight_tile(net, tile);
    Tile sums = chunk.is_first ? Tile{} : kept_tile(tile, GRADIENT);
    multiply_add(sums, it.below, it.delta, summed_rows(chunk));
    EACH(i, QUAD) store(kept_of_tile(tile, GRADIENT, i), sums.row[i]);
    if (!may_use(CLIPPING) || !chunk.is_last) continue;
    EACH(i, QUAD) EACH(j, QUAD) squares += square(sums.row[i].at[j] * scale);
  }
  each_single(net, chunk, true, [&](unsigned, float sum, Quad& kept) INLINED {
    if (!chunk.is_first) sum += kept.at[GRADIENT];
    kept.at[GRADIENT] = sum;
    squares += square(sum * scale);
  });
  return squares;
}

// Moments that are asked for before the product arrive during it, but they take 32 registers. Wide
// addresses or unrolled loops leave no room for that in 128, and then other warps fill the wait.
constexpr bool FETCHES_MOMENTS_EARLY =
    IS_SHAPED ? BLOCK_THREADS * RESIDENT_BLOCKS < MOST_THREADS : ON_CHIP;

// Takes a step, with the chunk added to the kept gradient unless `is_kept` says that it has been.
STEP float descend(const Net& net, const Chunk& chunk, const Step& step, bool is_kept) {
  const bool has_kept = is_kept || !chunk.is_first, is_adam = !network().sgd;
  float poison = 0.0f;
  SHARED_OUT(tile, network().gradient_tiles) {
    Tile sums = has_kept ? kept_tile(tile, GRADIENT) : Tile{};
    Tile first, second;
    if (FETCHES_MOMENTS_EARLY) first = kept_tile(tile, FIRST), second = kept_tile(tile, SECOND);
    const WeightTile it = weight_tile(net, tile);
    if (!is_kept) multiply_add(sums, it.below, it.delta, summed_rows(chunk));
    if (!FETCHES_MOMENTS_EARLY) first = kept_tile(tile, FIRST), second = kept_tile(tile, SECOND);
    // Weights that are off chip go a row at a time, since all four at once would spill registers.
    constexpr unsigned AT_ONCE = ON_CHIP ? QUAD : 1;
    const auto update_tile = [&](bool with_adam) INLINED {
      EACH(part, QUAD / AT_ONCE) {
        const unsigned top = part * AT_ONCE;
        Quad weights[AT_ONCE];
        EACH(i, AT_ONCE) weights[i] = quad(it.weights + (top + i) * it.apart);
        EACH(i, AT_ONCE) EACH(j, QUAD) {
          poison += update(step, with_adam, true, sums.row[top + i].at[j], weights[i].at[j],
                           first.row[top + i].at[j], second.row[top + i].at[j]);
        }
        EACH(i, AT_ONCE) put(it.weights + (top + i) * it.apart, weights[i]);
      }
    };
    is_adam ? update_tile(true) : update_tile(false);
    EACH(i, QUAD) {
      store(kept_of_tile(tile, FIRST, i), first.row[i]);
      store(kept_of_tile(tile, SECOND, i), second.row[i]);
    }
  }
  float* weights = net.weights + network().singles_at;
  const unsigned biases = network().biases;
  each_single(net, chunk, !is_kept, [&](unsigned single, float sum, Quad& kept) INLINED {
    if (has_kept) sum += kept.at[GRADIENT];
    poison += update(step, is_adam, single >= biases, sum, weights[single], kept.at[FIRST],
                     kept.at[SECOND]);
  });
  return poison;
}
