// Draws a parameter's initial value, and takes one step of the optimizer.

// This refers to one parameter and its moments. `saved` is its offset in a vector of a State.
struct Parameter {
  float &weight, &gradient, &first, &second;
  unsigned saved;
};

// Returns the initial value of the parameter at the offset `saved`. Biases begin at zero.
STEP float first_weight(unsigned saved) {
  const Layer* layers = in_global(member().layers);
  unsigned number = network().depth - 1, draw;
#pragma unroll 1
  while (saved < layers[number].saved) --number;
  const unsigned index = saved - layers[number].saved;
  float unit;
  rule_weight_draw(recipe().rng_key, number, index, &draw);
  rule_centred((float)draw, &unit);
  const bool is_bias = index >= layers[number].inputs * layers[number].outputs;
  return is_bias ? 0.0f : unit * in_global(member().limits)[number];
}

STEP float rate_of(const Progress& progress) {
  const Recipe& own = recipe();
  if (!may_use(SCHEDULE) || (own.schedule == 0 && own.warmup == 0.0f)) return own.lr;
  float rise, left, share = 1.0f;
  rule_stage(progress.epoch, progress.batch, own.first_epoch, own.last_epoch, own.batches,
             own.warmup, &rise, &left);
  rule_schedule(own.schedule, left, &share);
  return own.lr * rise * share;
}

// These numbers are the same for all parameters in a step. `scale` turns a sum into the gradient.
struct Step {
  float scale, rate, shrink, epsilon;
};

STEP Step step_of(const Progress& progress, float scale) {
  const float rate = rate_of(progress);
  Step step = {scale, rate, rate * recipe().decay, 0.0f};
  if (!network().sgd) {
    // The bias corrections go into the learning rate and epsilon, saving two divisions a weight.
    const float count = (float)progress.updates;
    const float root = sqrtf(one_less_exp(count * member().log_beta2));
    step.rate *= root / one_less_exp(count * member().log_beta1);
    step.epsilon = ADAM_EPSILON * root;
  }
  return step;
}

// Returns zero, or NaN if the weight is no longer finite. Biases do not decay.
STEP float update(const Step& step, bool is_adam, bool decays, float sum, float& weight,
                  float& first, float& second) {
  const float penalty = recipe().penalty, beta1 = recipe().beta1, beta2 = recipe().beta2;
  float gradient = sum * step.scale;
  if (may_use(DECAY) && decays) gradient += penalty * weight, weight -= step.shrink * weight;
  float change = first = beta1 * first + (is_adam ? 1.0f - beta1 : 1.0f) * gradient;
  if (is_adam) {
    second = beta2 * second + (1.0f - beta2) * gradient * gradient;
    change = __fdividef(change, sqrtf(second) + step.epsilon);
  }
  weight -= step.rate * change;
  return weight * 0.0f;
}
