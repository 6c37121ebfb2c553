// Defines where a block keeps its member's network, and which thread looks after which parameter.
//
// layout.py describes the regions. Most weights belong to a tile of 4 x 4, which one thread
// updates. The biases and the weights of a narrow head are *singles*, and are dealt out one by one.

struct Net {
  float *values, *weights;
  unsigned first_unit, own_row;  // of the thread's tiles of values: see `each_tile`
  unsigned window_end;  // the first position whose row has not been looked up: see gather.cuh
};

STEP float* region(unsigned which, unsigned start) {
  const bool is_on_chip = ON_CHIP || which < network().regions_on_chip;
  return (is_on_chip ? shared_memory[0].at : member().off_chip) + start;
}

// Stores a quad in a region. Left to itself, NVRTC splits many of these into four stores, which
// then collide in the banks of shared memory.
STEP void put(float* address, const Quad& it) {
#if ON_CHIP && defined(__CUDA_ARCH__)
  const unsigned place = __cvta_generic_to_shared(address);
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(place), "f"(it.at[0]), "f"(it.at[1]), "f"(it.at[2]), "f"(it.at[3])
               : "memory");
#else
  store(address, it);
#endif
}

// The values begin with copies of the layers' records and of the readers.
STEP Layer layer_of(const Net& net, unsigned number) {
  return layer_of(reinterpret_cast<const Layer*>(net.values), number);
}

STEP Reader* readers_of(const Net& net) {
  return reinterpret_cast<Reader*>(net.values + network().readers_at);
}

// The gradient and the two moments of a parameter are touched once in a step, by one thread, so
// they stay off chip and leave the shared memory to other members.
enum Kept { GRADIENT, FIRST, SECOND, KEPT_KINDS };

// The same quad of neighbouring tiles lies side by side, so that a warp reads whole lines.
STEP float* kept_of_tile(unsigned tile, Kept kind, unsigned row) {
  const unsigned first = tile / TILE_GROUP * TILE_GROUP * KEPT_KINDS * QUAD + tile % TILE_GROUP;
  return in_global(member().off_chip) + first * QUAD + (kind * QUAD + row) * TILE_GROUP * QUAD;
}

// A single has one quad, which `Kept` indexes.
STEP float* kept_of_single(unsigned single) {
  return in_global(member().off_chip) + (network().kept_singles + single * QUAD);
}

// A place is a tile's first unit, and its index along the other side: a quad of rows, or an input.
struct Place {
  unsigned unit, along;
};

// Tiles are numbered in bands of two quads of units, across the band first. Lanes that are next to
// each other then load the same quad of one operand, and lanes that are two apart the same quad of
// the other. Shared memory serves such a load in two passes, and any other in four.
STEP Place place_of(unsigned tile, const Divisor& tiles_in_a_band, unsigned units) {
  const Quotient band = divide(tile, tiles_in_a_band);
  const unsigned first = band.whole * 2 * QUAD;
  const unsigned is_wide = first + QUAD < units;  // the last band may be one quad wide
  return {first + (band.rest & is_wide) * QUAD, band.rest >> is_wide};
}

// This is the inverse of `place_of`.
STEP unsigned tile_at(const Place& place, const Divisor& tiles_in_a_band, unsigned units) {
  const unsigned band = place.unit / (2 * QUAD);
  const bool is_one_quad = band * 2 * QUAD + QUAD >= units;
  const unsigned within = is_one_quad ? place.along : 2 * place.along + place.unit / QUAD % 2;
  return band * tiles_in_a_band.value + within;
}

STEP bool is_narrow(const Layer& layer) { return layer.tiles_start == layer.tiles_end; }

// This runs once in a launch or an epoch, so it takes the shape as data in every kernel.
template <class Visit>
STEP void each_parameter(const Net& net, Visit visit) {
#pragma unroll 1
  for (unsigned number = 0; number < network().depth; ++number) {
    const Layer layer = reinterpret_cast<const Layer*>(net.values)[number];
    SHARED_OUT(index, (layer.inputs + 1) * layer.outputs) {
      const unsigned input = index / layer.outputs, unit = index % layer.outputs;
      unsigned at = layer.weights + input * layer.stride + unit, apart = 1;
      if (is_narrow(layer)) at = layer.weights + unit * layer.stride + input;
      if (input == layer.inputs) at = layer.biases + unit;
      float* kept;
      if (at >= network().singles_at) {
        kept = kept_of_single(at - network().singles_at);
      } else {
        const unsigned across = quads(layer.inputs), row = input / across;
        const unsigned tile = tile_at({unit, input - row * across}, layer.band, layer.outputs);
        kept = kept_of_tile(layer.tiles_start + tile, GRADIENT, row) + unit % QUAD;
        apart = QUAD * TILE_GROUP * QUAD;
      }
      visit(Parameter{net.weights[at], kept[GRADIENT * apart], kept[FIRST * apart],
                      kept[SECOND * apart], layer.saved + index});
    }
  }
}

STEP void fill(float* from, unsigned floats, float x) {
  SHARED_OUT(index, floats / QUAD) store(from + index * QUAD, {{x, x, x, x}});
}

// Zeroes the regions, and copies the records that a step reads. Padding then stays zero: its
// values are zero, and so is its gradient, and no optimizer moves it.
STEP Net open_net(bool is_training) {
  const Network& shape = network();
  // Threads that are left over by whole quads of units get no tiles of values.
  const Place own = place_of(rank(), shape.band, shape.units_at_once);
  const bool has_tiles = rank() < shape.units_at_once / QUAD * (shape.chunk / QUAD);
  const Net net = {region(VALUES, ON_CHIP ? HEADER_FLOATS : shape.values_start),
                   region(WEIGHTS, shape.weights_start), has_tiles ? own.unit : ~0u,
                   own.along * QUAD, 0};
  SHARED_OUT(number, shape.depth) {
    reinterpret_cast<Layer*>(net.values)[number] = in_global(member().layers)[number];
  }
  SHARED_OUT(column, shape.inputs + shape.targets) {
    const Reader* reader = column < shape.inputs ? member().x_readers + column
                                                 : member().y_readers + (column - shape.inputs);
    readers_of(net)[column] = *in_global(reader);
  }
  fill(net.values + shape.ones_at, shape.pitch, 1.0f);
  fill(net.values + shape.inputs_at, shape.values_end - shape.inputs_at, 0.0f);
  fill(net.weights, shape.weights_end, 0.0f);
  if (is_training) fill(in_global(member().off_chip), shape.kept_end, 0.0f);
  __syncthreads();
  return net;
}
