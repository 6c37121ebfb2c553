// One step of the optimizer.

STEP float rate_of(const Progress& progress) {
  const Recipe& own = recipe();
  if (own.schedule == 0 && own.warmup == 0.0f) return own.lr;
  float rise, left, share = 1.0f;
  rule_stage(progress.epoch, progress.batch, own.first_epoch, own.last_epoch, own.batches,
             own.warmup, &rise, &left);
  rule_schedule(own.schedule, left, &share);
  return own.lr * rise * share;
}

// `scale`, lowered where the scaled gradient would be longer than the member's limit.
STEP float clipped(const float* gradients, float scale) {
  const float limit = recipe().clip;
  if (!is_finite(limit)) return scale;
  float squares[1] = {};
  SHARED_OUT(index, network().floats / QUAD) {
    const Quad gradient = quad(gradients + index * QUAD);
#pragma unroll
    for (unsigned i = 0; i < QUAD; ++i) {
      const float scaled = gradient.at[i] * scale;
      squares[0] += scaled * scaled;
    }
  }
  block_sum(squares);
  const float norm = sqrtf(squares[0]);
  return norm > limit ? scale * limit / norm : scale;
}

// Returns whether all weights are still finite. It begins and ends with a barrier.
STEP bool update(const Block& block, const Progress& progress, float divisor) {
  __syncthreads();
  const Recipe own = recipe();
  const bool is_adam = !network().sgd;
  const unsigned floats = network().floats, biases = network().biases;
  const float* gradients = gradient_region();
  float *firsts = first_moments(), *seconds = second_moments();
  const float scale = clipped(gradients, 1.0f / divisor), plain_rate = rate_of(progress);
  float rate = plain_rate, share = 1.0f, epsilon = 0.0f;
  if (is_adam) {
    // The bias corrections go into the rate and epsilon, which saves two divisions a weight.
    const float count = (float)progress.updates;
    const float root = sqrtf(-expm1f(count * member().log_beta2));
    rate *= root / -expm1f(count * member().log_beta1);
    share = 1.0f - own.beta1;
    epsilon = ADAM_EPSILON * root;
  }
  float poison = 0.0f;
  SHARED_OUT(index, floats / QUAD) {
    const unsigned at = index * QUAD;
    const float penalty = at < biases ? own.penalty : 0.0f;
    const float shrink = at < biases ? plain_rate * own.decay : 0.0f;
    const Quad sums = quad(gradients + at);
    Quad weights = quad(block.weights + at), first = quad(firsts + at);
    Quad second = quad(seconds + at);
#pragma unroll
    for (unsigned i = 0; i < QUAD; ++i) {
      const float old = weights.at[i], gradient = sums.at[i] * scale + penalty * old;
      float change = first.at[i] = own.beta1 * first.at[i] + share * gradient;
      if (is_adam) {
        second.at[i] = own.beta2 * second.at[i] + (1.0f - own.beta2) * gradient * gradient;
        change = __fdividef(change, sqrtf(second.at[i]) + epsilon);
      }
      weights.at[i] = old - shrink * old - rate * change;
      poison += weights.at[i] * 0.0f;
    }
    quad(block.weights + at) = weights;
    quad(firsts + at) = first;
    quad(seconds + at) = second;
  }
  return !__syncthreads_or(poison != 0.0f);
}
