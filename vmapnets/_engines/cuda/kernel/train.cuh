// Trains a member a chunk of rows at a time, until it ends, pauses or runs out of time.
//
// A *sweep* is the chunks of one batch, or of one validation. A launch may end inside one, so that
// no batch is too long for it. Each thread holds its own copy of the progress and of the sweep,
// and all the copies in a team are alike.
//
// `Net` is the team's network, from registers.cuh or from the folder `block`. Either defines
// `open_net`, `each_parameter`, `gather`, `take_chunk`, `keep_gradient` and `descend`.

STEP bool is_active(const Progress& progress) {
  bool active;
  rule_is_active(progress.status, progress.epoch, recipe().pause_epoch, &active);
  return active;
}

// The fields that change only at an epoch's end are kept in the header, which frees five registers.
STEP Progress with_epoch_fields(Progress progress) {
  const Progress& last = header().progress;
  progress.best_loss = last.best_loss, progress.stale = last.stale;
  progress.kept_epoch = last.kept_epoch;
  progress.train_loss = last.train_loss, progress.val_loss = last.val_loss;
  return progress;
}

STEP unsigned val_rows() { return may_use(VALIDATION) ? recipe().val_rows : 0; }

STEP bool is_inside_a_step(const Progress& progress, const Sweep& sweep) {
  return may_use(LONG_BATCHES) && sweep.done > 0 && progress.batch < recipe().batches;
}

// Loads the member's weights and moments from global memory, or draws its initial weights.
STEP void take_up(Net& net, const Progress& progress, const Sweep& sweep) {
  const Member& own = member();
  const bool has_gradient = is_inside_a_step(progress, sweep);
  each_parameter(net, [&](const Parameter& it) INLINED {
    it.weight = own.begun ? in_global(own.weights)[it.saved] : first_weight(it.saved);
    if (!own.begun) return;
    it.first = in_global(own.moments)[it.saved];
    it.second = in_global(own.moments)[network().parameters + it.saved];
    if (has_gradient) it.gradient = in_global(own.gradient)[it.saved];
  });
  prepare_shuffle(progress.epoch);
  __syncthreads();
}

// Stores all that the next launch needs to continue.
STEP void put_down(Net& net, const Progress& progress, const Sweep& sweep) {
  const Member& own = member();
  const bool has_gradient = is_inside_a_step(progress, sweep);
  each_parameter(net, [&](const Parameter& it) INLINED {
    in_global(own.weights)[it.saved] = it.weight;
    in_global(own.moments)[it.saved] = it.first;
    in_global(own.moments)[network().parameters + it.saved] = it.second;
    if (has_gradient) in_global(own.gradient)[it.saved] = it.gradient;
  });
  if (rank() > 0) return;
  *in_global(own.progress) = with_epoch_fields(progress);
  *in_global(own.sweep) = sweep;
}

// Validation follows an epoch's last batch. A member that is not active gets no rows.
STEP Chunk next_chunk(const Progress& progress, const Sweep& sweep, bool active) {
  const Recipe own = recipe();
  const bool is_training = progress.batch < own.batches;
  const unsigned start = is_training ? progress.batch * own.batch_size : 0;
  const unsigned all = is_training ? least(own.batch_size, own.rows - start) : val_rows();
  const unsigned left = active ? all - sweep.done : 0;
  const bool is_whole = !may_use(LONG_BATCHES) && is_training;
  Chunk chunk = {start + sweep.done, least(left, network().chunk), progress.epoch};
  chunk.is_training = active && is_training;
  chunk.drops = is_training & has_dropout();
  chunk.is_first = is_whole || sweep.done == 0;
  chunk.is_last = is_whole || left <= network().chunk;
  return chunk;
}

// Adds a training chunk to the gradient, and takes a step if it is the last of its batch. Without
// clipping, that chunk's gradient goes straight into the weights and is never stored.
STEP void learn(Net& net, const Chunk& chunk, Progress& progress, const Sweep& sweep) {
  const bool ends = chunk.is_training && chunk.is_last;
  const bool moves = ends && sweep.weight > 0.0f;  // a batch of no weight changes nothing
  const bool clips = may_use(CLIPPING) && is_finite(recipe().clip);
  float scale = 1.0f / (sweep.counted * recipe().mean_weight);
  const bool keeps = may_use(LONG_BATCHES) ? clips || !chunk.is_last : clips;
  if (any_team(keeps)) {
    const float squares = keep_gradient(net, chunk, scale);
    if (any_team(clips && moves)) {
      __syncthreads();
      const float norm = sqrtf(team_sum({{squares}}).at[0]);
      if (norm > recipe().clip) scale *= recipe().clip / norm;
    }
  }
  if (any_team(moves)) {
    float poison = 0.0f;  // becomes NaN if a weight or the loss is not finite
    if (moves) {
      progress.updates += 1;
      progress.loss_sum += sweep.loss;
      progress.weight_sum += sweep.weight;
      poison = descend(net, chunk, step_of(progress, scale), clips) + progress.loss_sum * 0.0f;
    }
    if (any_thread(poison != 0.0f)) progress.status = DIVERGED;
  }
  progress.batch += ends;
}

// Keeps the best weights, writes the history and decides whether the member stops.
STEP void close_epoch(Net& net, Progress& progress, const Sweep& validation) {
  const Member& own = member();
  const unsigned closed = progress.epoch - own.history_start;
  const float val_loss = validation.loss / validation.weight;  // NaN where there are no rows
  float train_loss;
  bool is_best;
  rule_close_epoch(FIELDS_OF_PROGRESS(progress), true, val_loss, val_rows() ? recipe().patience : 0,
                   recipe().last_epoch, FIELDS_OF_PROGRESS(&progress), &train_loss, &is_best);
  if (rank() == 0) {
    header().progress = progress;
    in_global(own.train_losses)[closed] = train_loss;
    if (val_rows()) in_global(own.val_losses)[closed] = val_loss;
  }
  if (is_best) {
    float* best = in_global(own.best);
    each_parameter(net, [=](const Parameter& it) INLINED { best[it.saved] = it.weight; });
  }
  prepare_shuffle(progress.epoch);
}

STEP void train_member(const Member* members, unsigned count, unsigned cycles) {
  const Timer timer = start_timer(cycles);
  // The last warp may have teams to spare. They read the last member, and write nothing.
  const unsigned place = IN_REGISTERS ? (blockIdx.x * WARP + threadIdx.x) / TEAM : blockIdx.x;
  const bool is_spare = IN_REGISTERS && place >= count;
  fill_header(members[is_spare ? count - 1 : place]);
  Progress progress = header().progress;
  Sweep sweep = *in_global(member().sweep);
  Net net = open_net(true);
  take_up(net, progress, sweep);
  // If all the rows fit in one chunk, they are read once, unless dropout needs new keys for them.
  const bool has_one_chunk = !shuffles() && recipe().rows <= network().chunk && !val_rows();
  bool is_gathered = false;
  for (bool active; any_team(active = !is_spare && is_active(progress));) {
    const Chunk chunk = next_chunk(progress, sweep, active);
    if (any_team(chunk.rows > 0)) {
      if (chunk.rows > 0 && !is_gathered) {
        gather(net, chunk);
        is_gathered = has_one_chunk && !has_dropout();
      }
      add_to_sweep(take_chunk(net, chunk), sweep);
      sweep.done += chunk.rows;
    }
    if (any_team(chunk.is_training)) learn(net, chunk, progress, sweep);
    // Without validation rows, an epoch closes in the same turn as its last step.
    const bool is_trained = (progress.status != DIVERGED) & (progress.batch == recipe().batches);
    const bool closes = active & is_trained & (chunk.is_training ? !val_rows() : chunk.is_last);
    if (any_team(closes)) {
      progress = with_epoch_fields(progress);
      __syncthreads();
      if (closes) close_epoch(net, progress, chunk.is_training ? Sweep{} : sweep);
    }
    if (active && chunk.is_last) sweep = Sweep{};
    if (has_run_out(timer)) break;
  }
  if (!is_spare) put_down(net, progress, sweep);
}
