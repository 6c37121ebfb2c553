// This is the one matrix product. Each thread works out a tile of 4 x 4 of it in its registers.
//
// That tile is the smallest whose operands all come in 16-byte loads: eight loads feed 64
// multiply-adds. A larger one would leave most of a warp idle on a layer of 16 units and 32 rows,
// which has just 32 of these.

struct Tile {
  Quad row[QUAD];
};

// The grain says which way the floats of an operand's quads run.
enum Grain { ALONG_THE_TILE, ALONG_THE_SUM };

// This points at an operand's first four quads, which lie `apart` floats from each other.
template <Grain GRAIN>
struct Operand {
  const float* from;
  unsigned apart;
};

// Loads the next four terms of the sum as [term][index in the tile]. Registers transpose for free.
template <Grain GRAIN>
STEP Tile next_terms(Operand<GRAIN>& operand) {
  Tile terms;
  const float* from = operand.from;
  EACH(i, QUAD) {
    const Quad loaded = quad(from);
    from += operand.apart;
    EACH(j, QUAD) {
      (GRAIN == ALONG_THE_TILE ? terms.row[i].at[j] : terms.row[j].at[i]) = loaded.at[j];
    }
  }
  operand.from = GRAIN == ALONG_THE_TILE ? from : operand.from + QUAD;
  return terms;
}

STEP void add_outer_product(Tile& sums, const Quad& left, const Quad& right) {
  EACH(i, QUAD) EACH(j, QUAD) sums.row[i].at[j] += left.at[i] * right.at[j];
}

template <Grain LEFT, Grain RIGHT>
STEP void take_turns(Tile& sums, Operand<LEFT>& left, Operand<RIGHT>& right, unsigned turns) {
  EACH(turn, turns) {
    const Tile a = next_terms(left), b = next_terms(right);
    EACH(term, QUAD) add_outer_product(sums, a.row[term], b.row[term]);
  }
}

// Adds a sum of `terms` products, padded to a quad. `left` gives the rows of the tile.
template <Grain LEFT, Grain RIGHT>
STEP void multiply_add(Tile& sums, Operand<LEFT> left, Operand<RIGHT> right, unsigned terms) {
  // Unrolling lets a turn's loads overlap the arithmetic of the turn before. In the general kernel
  // it would spill registers, and more than this would outgrow the instruction cache.
  const unsigned turns = quads(terms);
  const unsigned unrolled = turns % 4 == 0 ? 4 : turns % 3 == 0 ? 3 : least(turns, 2);
  const unsigned at_once = IS_SHAPED ? unrolled : 1;
  unsigned rounds = turns / at_once;
#pragma unroll 1
  do {
    take_turns(sums, left, right, at_once);
  } while (--rounds);
  take_turns(sums, left, right, turns % at_once);
}
