// Evaluates a member at its kept weights, giving its outputs and the sums for scores: see `Judged`.

struct Terms {
  float at[SUMS];
};

STEP void sort(const Outputs& outputs) {
#pragma unroll 1
  for (unsigned last = 1; last < outputs.count; ++last) {
    const float moved = outputs[last];
    unsigned place = last;
    for (; place > 0 && moved < outputs[place - 1]; --place) outputs[place] = outputs[place - 1];
    outputs[place] = moved;
  }
}

STEP unsigned likeliest(const Outputs& logits) {
  unsigned found = 0;
#pragma unroll 1
  for (unsigned c = 1; c < logits.count; ++c) found = logits[c] > logits[found] ? c : found;
  return found;
}

// Returns whether the row has some label, and none that is predicted wrongly.
STEP bool is_all_right(const Net& net, unsigned row) {
  bool has_any = false, is_right = true;
#pragma unroll 1
  for (unsigned label = 0; label < network().targets; ++label) {
    const float truth = truth_of(net, label, row);
    if (truth != truth) continue;
    has_any = true;
    is_right &= (outputs_of(net, label, row)[0] > 0.0f) == (truth > 0.0f);
  }
  return has_any && is_right;
}

STEP Terms terms_of(const Net& net, unsigned target, unsigned row, float row_weight) {
  const Network& shape = network();
  const Outputs outputs = outputs_of(net, target, row);
  const float truth = truth_of(net, target, row), weight = weight_of(truth, row_weight);
  if (shape.sorts) sort(outputs);
  const float loss = loss_of<false>(outputs, truth, weight);
  float error = loss, right = 0.0f, unused;
  if (shape.form == SOFTMAX) {
    right = (float)likeliest(outputs) == truth ? weight : 0.0f;
  } else if (shape.task == MULTILABEL) {
    rule_logistic(outputs[0], truth, 0.0f, &error, &unused);
    right = target == 0 && is_all_right(net, row) ? row_weight : 0.0f;
  } else {
    rule_link(shape.link, outputs[shape.middle], &error);
    error = (error - truth) * (error - truth);
  }
  Terms terms;
  terms.at[ERROR] = weighted(error, weight);
  terms.at[RIGHT] = right;
  terms.at[LOSS] = weighted(loss, weight);
  return terms;
}

STEP void write_outputs(const Net& net, unsigned target, unsigned row, unsigned done) {
  const Outputs outputs = outputs_of(net, target, row);
#pragma unroll 1
  for (unsigned copy = 0; copy < outputs.count; ++copy) {
    const unsigned long long unit = copy * network().targets + target;
    member().outputs[unit * member().judged_taken + done + row] = outputs[copy];
  }
}

// A warp takes a target. A chunk is summed in float32, and the chunks in float64.
STEP void add_sums(const Net& net, const Chunk& chunk) {
  const unsigned targets = network().targets, lane = threadIdx.x % WARP;
#pragma unroll 1
  for (unsigned target = threadIdx.x / WARP; target < targets; target += blockDim.x / WARP) {
    Terms sums{};
#pragma unroll 1
    for (unsigned row = lane; row < chunk.rows; row += WARP) {
      if (member().outputs) write_outputs(net, target, row, chunk.first);
      const Terms terms = terms_of(net, target, row, row_weight(net, chunk, row));
      EACH(i, SUMS) sums.at[i] += terms.at[i];
    }
    EACH(i, SUMS) {
      const float sum = lane_sum<WARP>(sums.at[i]);
      if (lane == 0) member().sums[i * targets + target] += (double)sum;
    }
  }
}

// Evaluates the member on `judged_taken` evenly spaced rows of the `judged_count` in the list.
STEP void judge_member(const Member& given, unsigned cycles) {
  const Timer timer = start_timer(cycles);
  unsigned done = given.sweep->done;
  fill_header(given);
  Net net = open_net(false);
  const bool has_best = is_finite(member().progress->best_loss);
  const float* kept = has_best ? member().best : member().weights;
  each_parameter(net, [&](const Parameter& it) INLINED { it.weight = kept[it.saved]; });
  const unsigned count = member().judged_count, taken = member().judged_taken;
  while (done < taken) {
    const Chunk chunk = {done, least(taken - done, network().chunk)};
    look_ahead(net, chunk, taken, [&](unsigned(&slots)[ROWS_AHEAD]) INLINED {
      EACH(i, ROWS_AHEAD) rule_spaced_position(slots[i], count, taken, &slots[i]);
    });
    read_rows(net, chunk);
    forward(net, chunk);
    add_sums(net, chunk);
    done += chunk.rows;
    if (has_run_out(timer)) break;
  }
  if (threadIdx.x == 0) member().sweep->done = done;
}
