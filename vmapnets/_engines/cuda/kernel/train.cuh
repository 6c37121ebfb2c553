// A member's training: a chunk of rows at a time, until it ends, pauses or runs out of time.
//
// A *sweep* is the chunks of one batch, or of one validation. A launch may end inside one, so that
// no batch is too long for it. Each thread holds its own copy of the progress and of the sweep,
// and all the copies are alike.

STEP bool is_active(const Progress& progress) {
  bool active;
  rule_is_active(progress.status, progress.epoch, recipe().pause_epoch, &active);
  return active;
}

// The rows of the sweep that is due. Validation follows an epoch's last batch.
STEP unsigned sweep_rows(const Progress& progress) {
  const Recipe& own = recipe();
  if (progress.batch == own.batches) return own.val_rows;
  return least(own.batch_size, own.rows - progress.batch * own.batch_size);
}

STEP bool is_inside_a_step(const Progress& progress, const Sweep& sweep) {
  return sweep.done > 0 && progress.batch < recipe().batches;
}

STEP void take_up(const Block& block, const Progress& progress, const Sweep& sweep) {
  if (member().begun) {
    load(block, block.weights, member().weights);
    load(block, first_moments(), member().moments);
    load(block, second_moments(), member().moments + network().parameters);
  } else {
    draw_weights(block);
  }
  if (is_inside_a_step(progress, sweep)) load(block, gradient_region(), member().gradient);
  prepare_shuffle(progress.epoch);
  __syncthreads();
}

STEP void put_down(const Block& block, const Progress& progress, const Sweep& sweep) {
  save(block, block.weights, member().weights);
  save(block, first_moments(), member().moments);
  save(block, second_moments(), member().moments + network().parameters);
  if (is_inside_a_step(progress, sweep)) save(block, gradient_region(), member().gradient);
  if (threadIdx.x == 0) *member().progress = progress, *member().sweep = sweep;
}

// Takes the sweep's next rows through the network. `is_gathered` if they are there already.
STEP void take_chunk(const Block& block, const Progress& progress, Sweep& sweep, unsigned rows,
                     bool is_gathered) {
  const bool training = progress.batch < recipe().batches;
  const bool drops = training && recipe().drop_below > 0;
  const unsigned first = (training ? progress.batch * recipe().batch_size : 0) + sweep.done;
  if (drops) {
    SHARED_OUT(at, padded(rows)) {
      rule_dropout_row_key(recipe().rng_key, progress.epoch, first + at, header().row_keys + at);
    }
  }
  if (drops || !is_gathered) {
    gather(block, training ? member().training : member().judged, rows,
           [=](unsigned at) { return training ? training_slot(first + at) : first + at; });
  }
  forward(block, rows, drops);
  add_losses(block, rows, sweep);
  if (training) {
    backward(block, rows);
    add_weight_gradients(block, rows, sweep.done == 0);
    add_bias_gradients(block, rows, sweep.done == 0);
  }
  sweep.done += rows;
}

// A batch of no weight changes nothing.
STEP void close_step(const Block& block, Progress& progress, const Sweep& sweep) {
  if (sweep.weight > 0.0f) {
    progress.updates += 1;
    progress.loss_sum += sweep.loss;
    progress.weight_sum += sweep.weight;
    const bool is_sound = update(block, progress, sweep.counted * recipe().mean_weight);
    if (!is_sound || !is_finite(progress.loss_sum)) progress.status = DIVERGED;
  }
  progress.batch += 1;
}

// Keeps the best weights, writes the history and decides whether the member stops.
STEP void close_epoch(const Block& block, Progress& progress, const Sweep& validation) {
  const unsigned closed = progress.epoch - member().history_start;
  const float val_loss = validation.loss / validation.weight;  // NaN where there are no rows
  float train_loss;
  bool is_best;
  rule_close_epoch(FIELDS_OF_PROGRESS(progress), true, val_loss, recipe().patience,
                   recipe().last_epoch, FIELDS_OF_PROGRESS(&progress), &train_loss, &is_best);
  if (threadIdx.x == 0) {
    member().train_losses[closed] = train_loss;
    if (recipe().val_rows) member().val_losses[closed] = val_loss;
  }
  if (is_best) save(block, block.weights, member().best);
  prepare_shuffle(progress.epoch);
}

template <bool ON_CHIP>
STEP void train(const Member& given, unsigned cycles) {
  const Timer timer = start_timer(cycles);
  Progress progress = *given.progress;
  Sweep sweep = *given.sweep;
  const Block block = open_block<ON_CHIP>(given, true);
  take_up(block, progress, sweep);
  // With one chunk of rows in all, it is read once.
  const bool has_one_chunk =
      recipe().batches == 1 && recipe().rows <= network().chunk && recipe().val_rows == 0;
  bool is_gathered = false;
  while (is_active(progress)) {
    const unsigned left = sweep_rows(progress) - sweep.done;
    if (left > 0) {
      take_chunk(block, progress, sweep, least(left, network().chunk), is_gathered);
      is_gathered = has_one_chunk;
    }
    if (left <= network().chunk) {
      if (progress.batch < recipe().batches) {
        close_step(block, progress, sweep);
      } else {
        close_epoch(block, progress, sweep);
      }
      sweep = Sweep{};
    }
    if (has_run_out(timer)) break;
  }
  put_down(block, progress, sweep);
}
