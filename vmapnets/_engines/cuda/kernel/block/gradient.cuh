// The gradient of a chunk, which is either kept or used for a step while it is in registers.

// What a tile of the gradient multiplies, and its four quads of weights. Its inputs lie a quarter
// of the layer apart, so that neighbouring lanes read neighbouring rows, in different banks.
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

// The deltas of all layers lie end to end, and so do their biases. A bias has inputs of one. So a
// quad of singles multiplies one row of `values` with four others. Its four lanes each take every
// fourth quad of the chunk, and end with the sum of one single.
STEP float gradient_of_single(const Net& net, const Chunk& chunk, unsigned single) {
  const Network shape = network();
  const Layer head = layer_of(net, shape.depth - 1);
  const unsigned first = single / QUAD * QUAD;
  const Quotient in_head = divide(first - shape.biases, head.band);
  const bool is_bias = first < shape.biases;
  const float* one = net.values + (is_bias ? shape.ones_at : head.delta + in_head.whole * shape.pitch);
  const float* four = net.values + (is_bias ? shape.deltas_at : head.below) +
                      (is_bias ? first : in_head.rest) * shape.pitch;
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

// Calls visit(single, whether it is the thread's own) in whole warps, since they shuffle. The last
// warp comes first, since it has the fewest tiles.
template <class Visit>
STEP void each_single(Visit visit) {
  const unsigned count = network().weights_end - network().singles_at;
#pragma unroll 1
  for (unsigned first = team_size() - WARP - rank() / WARP * WARP; first < count; first += team_size()) {
    const unsigned single = first + rank() % WARP;
    visit(least(single, count - 1), single < count);
  }
}

// Adds the chunk to the kept gradient. Returns the thread's share of the squared length of that
// gradient times `scale`.
STEP float keep_gradient(const Net& net, const Chunk& chunk, float scale) {
  float squares = 0.0f;
  SHARED_OUT(tile, network().gradient_tiles) {
    const WeightTile it = weight_tile(net, tile);
    Tile sums = chunk.is_first ? Tile{} : kept_tile(tile, GRADIENT);
    multiply_add(sums, it.below, it.delta, summed_rows(chunk));
    EACH(i, QUAD) store(kept_of_tile(tile, GRADIENT, i), sums.row[i]);
    if (!may_use(CLIPPING) || !chunk.is_last) continue;
    EACH(i, QUAD) EACH(j, QUAD) squares += (sums.row[i].at[j] * scale) * (sums.row[i].at[j] * scale);
  }
  each_single([&](unsigned single, bool is_own) INLINED {
    float& kept = kept_of_single(single)[GRADIENT];
    float sum = is_own && !chunk.is_first ? kept : 0.0f;
    sum += gradient_of_single(net, chunk, single);
    if (is_own) kept = sum, squares += (sum * scale) * (sum * scale);
  });
  return squares;
}

// Takes a step, with the chunk added to the kept gradient unless `is_kept` says that it has been.
// The moments are asked for first, so that they arrive during the product.
STEP float descend(const Net& net, const Chunk& chunk, const Step& step, bool is_kept) {
  const bool has_kept = is_kept || !chunk.is_first, is_adam = !network().sgd;
  float poison = 0.0f;
  SHARED_OUT(tile, network().gradient_tiles) {
    Tile sums = has_kept ? kept_tile(tile, GRADIENT) : Tile{};
    Tile first = kept_tile(tile, FIRST), second = kept_tile(tile, SECOND);
    const WeightTile it = weight_tile(net, tile);
    if (!is_kept) multiply_add(sums, it.below, it.delta, summed_rows(chunk));
    Tile weights;
    EACH(i, QUAD) weights.row[i] = quad(it.weights + i * it.apart);
    const auto update_tile = [&](bool with_adam) INLINED {
      EACH(i, QUAD) EACH(j, QUAD) {
        poison += update(step, with_adam, true, sums.row[i].at[j], weights.row[i].at[j],
                         first.row[i].at[j], second.row[i].at[j]);
      }
    };
    is_adam ? update_tile(true) : update_tile(false);
    EACH(i, QUAD) {
      store(it.weights + i * it.apart, weights.row[i]);
      store(kept_of_tile(tile, FIRST, i), first.row[i]);
      store(kept_of_tile(tile, SECOND, i), second.row[i]);
    }
  }
  each_single([&](unsigned single, bool is_own) INLINED {
    Quad kept = is_own ? quad(kept_of_single(single)) : Quad{};
    float sum = is_kept ? 0.0f : gradient_of_single(net, chunk, single);
    if (!is_own) return;
    if (has_kept) sum += kept.at[GRADIENT];
    poison += update(step, is_adam, single >= network().biases, sum,
                     net.weights[network().singles_at + single], kept.at[FIRST], kept.at[SECOND]);
    store(kept_of_single(single), kept);
  });
  return poison;
}
