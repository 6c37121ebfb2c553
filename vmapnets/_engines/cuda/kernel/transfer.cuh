// Between a member's vectors, which lie as in a State, and the block's padded regions.

// Calls visit(layer, its number, the parameter's place in the layer, its place in a region).
template <class Visit>
STEP void each_parameter(const Block& block, Visit visit) {
#pragma unroll 1
  for (unsigned number = 0; number < network().depth; ++number) {
    const Layer layer = block.layers[number];
    SHARED_OUT(index, (layer.inputs + 1) * layer.outputs) {
      unsigned input = index / layer.outputs, unit = index % layer.outputs;
      unsigned row = input < layer.inputs ? layer.weights + input * layer.stride : layer.biases;
      visit(layer, number, index, row + unit);
    }
  }
}

STEP void load(const Block& block, float* region, const float* vector) {
  each_parameter(block, [=](const Layer& layer, unsigned, unsigned index, unsigned place) {
    region[place] = vector[layer.saved + index];
  });
}

STEP void save(const Block& block, const float* region, float* vector) {
  each_parameter(block, [=](const Layer& layer, unsigned, unsigned index, unsigned place) {
    vector[layer.saved + index] = region[place];
  });
}

// The biases stay zero.
STEP void draw_weights(const Block& block) {
  each_parameter(block, [&](const Layer& layer, unsigned number, unsigned index, unsigned place) {
    unsigned draw;
    float unit;
    rule_weight_draw(recipe().rng_key, number, index, &draw);
    rule_centred((float)draw, &unit);
    if (place < network().biases) block.weights[place] = unit * member().limits[number];
  });
}

STEP void clear(float* from, unsigned floats) {
  SHARED_OUT(index, floats / QUAD) quad(from + index * QUAD) = Quad{};
}

// Copies the member's records to the header, and zeroes its regions. Padding then stays zero: no
// value is written to it, so its gradient is zero, and no optimizer moves it.
template <bool ON_CHIP>
STEP Block open_block(const Member& given, bool training) {
  if (threadIdx.x == 0) {
    header().member = given;
    header().recipe = *given.recipe;
    header().network = *given.network;
  }
  __syncthreads();
  const Block block = find_regions<ON_CHIP>();
  const Network& net = network();
  Layer* layers = reinterpret_cast<Layer*>(block.values);
  SHARED_OUT(number, net.depth) layers[number] = member().layers[number];
  clear(block.values + net.inputs_at, net.values_end - net.inputs_at);
  clear(block.weights, net.floats);
  if (training) {
    clear(gradient_region(), net.floats);
    clear(first_moments(), 2 * net.floats);
  }
  __syncthreads();
  return block;
}
