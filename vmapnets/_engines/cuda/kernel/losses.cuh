// The loss of one target in one row, and its sum over a chunk.

// A row's outputs for one target: its classes, or its `copies`.
struct Outputs {
  float* first;
  unsigned apart, count;

  __device__ float& operator[](unsigned index) const { return first[index * apart]; }
};

STEP Outputs outputs_of(const Block& block, unsigned target, unsigned row) {
  const Network& net = network();
  float* first = block.values + net.outputs_at + target * net.pitch + row;
  return {first, net.targets * net.pitch, net.form == SOFTMAX ? net.outputs : net.copies};
}

STEP float truth_of(const Block& block, unsigned target, unsigned row) {
  return block.values[network().targets_at + target * network().pitch + row];
}

// A missing target is NaN, and has no weight.
STEP float weight_of(float truth, unsigned row) {
  return truth == truth ? header().row_weights[row] : 0.0f;
}

// What has no weight may be infinite, and must not reach a sum.
STEP float weighted(float x, float weight) { return weight > 0.0f ? x * weight : 0.0f; }

template <bool SLOPES>
STEP float cross_entropy(const Outputs& logits, float label, float weight) {
  float top = logits[0], norm = 0.0f, chosen = 0.0f;
#pragma unroll 2
  for (unsigned c = 1; c < logits.count; ++c) top = top < logits[c] ? logits[c] : top;
#pragma unroll 2
  for (unsigned c = 0; c < logits.count; ++c) {
    const float logit = logits[c] - top, share = expf(logit);
    chosen = label == (float)c ? logit : chosen;
    norm += share;
    if (SLOPES) logits[c] = share;
  }
#pragma unroll 2
  for (unsigned c = 0; SLOPES && c < logits.count; ++c) {
    logits[c] = weighted(logits[c] / norm - (label == (float)c), weight);
  }
  return logf(norm) - chosen;
}

// With SLOPES, the weighted slopes take the place of the outputs.
template <bool SLOPES>
STEP float loss_of(const Outputs& outputs, float truth, float weight) {
  const Network& net = network();
  if (net.form == SOFTMAX) return cross_entropy<SLOPES>(outputs, truth, weight);
  float loss = 0.0f, slope = 0.0f, other = 0.0f;
  if (net.form == PAIRED) {
    rule_paired_loss(net.rule, outputs[0], outputs[1], truth, &loss, &slope, &other);
    if (SLOPES) outputs[0] = weighted(slope, weight), outputs[1] = weighted(other, weight);
    return loss;
  }
  const float share = 1.0f / outputs.count;
#pragma unroll 1
  for (unsigned copy = 0; copy < outputs.count; ++copy) {
    const float level = net.sorts ? member().levels[copy] : 0.0f;
    rule_pointwise_loss(net.rule, outputs[copy], truth, level, &other, &slope);
    if (SLOPES) outputs[copy] = weighted(slope * share, weight);
    loss += other;
  }
  return loss * share;
}

// Adds the chunk to the sweep's sums, leaves the last layer's `delta`, and ends in a barrier.
STEP void add_losses(const Block& block, unsigned rows, Sweep& sweep) {
  const unsigned across = padded(rows);
  float sums[3] = {};
  SHARED_OUT(index, network().targets * across) {
    const unsigned target = index / across, row = index % across;
    const float truth = truth_of(block, target, row), weight = weight_of(truth, row);
    sums[0] += weighted(loss_of<true>(outputs_of(block, target, row), truth, weight), weight);
    sums[1] += weight;
    sums[2] += weight > 0.0f;
  }
  block_sum(sums);
  sweep.loss += sums[0];
  sweep.weight += sums[1];
  sweep.counted += sums[2];
}
