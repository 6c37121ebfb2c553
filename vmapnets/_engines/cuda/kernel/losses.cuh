// Computes the loss of one target in one row, and its slopes with respect to the outputs.

// A row's outputs for one target: its classes, or its `copies`.
struct Outputs {
  float* first;
  unsigned apart, count;

  __device__ float& operator[](unsigned index) const { return first[index * apart]; }
};

#define EACH_OUTPUT(index, outputs) \
  _Pragma("unroll UNROLLED_OUTPUTS") for (unsigned index = 0; index < (outputs).count; ++index)

// `row` points at the row's first output, and the others follow it `pitch` floats apart.
STEP Outputs outputs_of(float* row, unsigned pitch, unsigned target) {
  const Network& net = network();
  const unsigned count = net.form == SOFTMAX ? net.outputs : net.copies;
  return {row + target * pitch, net.targets * pitch, count};
}

// A missing target is NaN, and has no weight.
STEP float weight_of(float truth, float row_weight) { return truth == truth ? row_weight : 0.0f; }

// A value of no weight may be infinite, and must not reach a sum.
STEP float weighted(float x, float weight) { return weight > 0.0f ? x * weight : 0.0f; }

template <bool SLOPES>
STEP float cross_entropy(const Outputs& logits, float label, float weight) {
  float top = logits[0], norm = 0.0f, chosen = 0.0f;
  EACH_OUTPUT(c, logits) top = top < logits[c] ? logits[c] : top;
  EACH_OUTPUT(c, logits) {
    const float logit = logits[c] - top, share = expf(logit);
    chosen = label == (float)c ? logit : chosen;
    norm += share;
    if (SLOPES) logits[c] = share;
  }
  if (SLOPES) {
    EACH_OUTPUT(c, logits) logits[c] = weighted(logits[c] / norm - (label == (float)c), weight);
  }
  return logf(norm) - chosen;
}

// Returns the loss. With SLOPES, the weighted slopes overwrite the outputs.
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
  EACH_OUTPUT(copy, outputs) {
    const float level = net.sorts ? in_global(member().levels)[copy] : 0.0f;
    rule_pointwise_loss(net.rule, outputs[copy], truth, level, &other, &slope);
    if (SLOPES) outputs[copy] = weighted(slope * share, weight);
    loss += other;
  }
  return loss * share;
}

// Leaves the slopes in `outputs`, and adds the target to a thread's share of a sweep's sums.
STEP void add_loss(const Outputs& outputs, float truth, float row_weight, Quad& sums) {
  const float weight = weight_of(truth, row_weight);
  sums.at[0] += weighted(loss_of<true>(outputs, truth, weight), weight);
  sums.at[1] += weight;
  sums.at[2] += weight > 0.0f;
}

STEP void add_to_sweep(const Quad& sums, Sweep& sweep) {
  sweep.loss += sums.at[0];
  sweep.weight += sums.at[1];
  sweep.counted += sums.at[2];
}
