// A step spends much of its time in these two functions. Each is good to six digits, and is shorter
// than CUDA's own. Near zero, where the exponential would cancel, they are polynomials.

// Returns 1 - exp(x) for a negative x.
STEP float one_less_exp(float x) {
  const float tail = 1.0f / 6 + x * (1.0f / 24 + x * (1.0f / 120 + x * (1.0f / 720)));
  return x > -0.25f ? -x * (1.0f + x * (0.5f + x * tail)) : 1.0f - __expf(x);
}

// The polynomial is a least-squares fit to the relative error. Far out, the result is exactly 1.
STEP float quick_tanh(float x) {
  const float u = x * x, near = x + x * u * (-0.33333115f + u * (0.13317188f + u * -0.050585133f));
  const float far = 1.0f - __fdividef(2.0f, exp2f(x * 2.88539008f) + 1.0f);  // 2 / log(2)
  return u < 0.09f ? near : far;
}

#define tanhf quick_tanh  // so that the generated rules call it
