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
    each_layer([&](unsigned number) INLINED {
      const Layer layer = layer_of(net, number);
      if (!is_narrow(layer) && tile >= layer.tiles_start) in_layer(layer);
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
  EACH(i, QUAD) kept.row[i] = kept_of_tile(tile, kind, i);
  return kept;
}

// The deltas of all layers lie end to end, and so do their biases. A bias has inputs of one.
STEP float gradient_of_single(const Net& net, const Chunk& chunk, unsigned single) {
  const Network& shape = network();
  const float *below = net.values + shape.ones_at;
  const float *delta = net.values + shape.deltas_at + single * shape.pitch;
  if (single >= shape.biases) {
    const Layer head = layer_of(net, shape.depth - 1);
    const Quotient at = divide(single - shape.biases, head.band);
    below = net.values + head.below + at.rest * shape.pitch;
    delta = net.values + head.delta + at.whole * shape.pitch;
  }
  Quad sums{};
#pragma unroll(IS_SHAPED ? 8 : 2)
  for (unsigned row = 0; row < summed_rows(chunk); row += QUAD) {
    const Quad a = quad(below + row), b = quad(delta + row);
    EACH(i, QUAD) sums.at[i] += a.at[i] * b.at[i];
  }
  return (sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]);
}

// The singles are dealt out from the last thread down, since those have the fewest tiles.
#define EACH_SINGLE(single)                                                                  \
  _Pragma("unroll 1") for (unsigned single = (team_size() - WARP - rank() / WARP * WARP) +   \
                                             rank() % WARP;                                  \
                           single < network().weights_end - network().singles_at;            \
                           single += team_size())

// Adds the chunk to the kept gradient. Returns the thread's share of the squared length of that
// gradient times `scale`.
STEP float keep_gradient(const Net& net, const Chunk& chunk, float scale) {
  float squares = 0.0f;
  SHARED_OUT(tile, network().gradient_tiles) {
    const WeightTile it = weight_tile(net, tile);
    Tile sums = chunk.is_first ? Tile{} : kept_tile(tile, GRADIENT);
    multiply_add(sums, it.below, it.delta, summed_rows(chunk));
    EACH(i, QUAD) kept_of_tile(tile, GRADIENT, i) = sums.row[i];
    if (!may_use(CLIPPING) || !chunk.is_last) continue;
    EACH(i, QUAD) EACH(j, QUAD) squares += (sums.row[i].at[j] * scale) * (sums.row[i].at[j] * scale);
  }
  EACH_SINGLE(single) {
    float& kept = kept_of_single(single).at[GRADIENT];
    const float sum = (chunk.is_first ? 0.0f : kept) + gradient_of_single(net, chunk, single);
    kept = sum;
    squares += (sum * scale) * (sum * scale);
  }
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
      quad(it.weights + i * it.apart) = weights.row[i];
      kept_of_tile(tile, FIRST, i) = first.row[i];
      kept_of_tile(tile, SECOND, i) = second.row[i];
    }
  }
  EACH_SINGLE(single) {
    Quad kept = kept_of_single(single);
    float sum = is_kept ? 0.0f : gradient_of_single(net, chunk, single);
    if (has_kept) sum += kept.at[GRADIENT];
    poison += update(step, is_adam, single >= network().biases, sum,
                     net.weights[network().singles_at + single], kept.at[FIRST], kept.at[SECOND]);
    kept_of_single(single) = kept;
  }
  return poison;
}
