"""The C functions from which a header is put together. `$p` is the prefix of its names."""

KERNELS = {
    "copy": """
static inline void ${p}_copy(const float *from, int n, float *to) {
  for (int i = 0; i < n; ++i) to[i] = from[i];
}""",
    "add": """
static inline void ${p}_add(const float *from, int n, float *to) {
  for (int i = 0; i < n; ++i) to[i] += from[i];
}""",
    "standardise": """
static inline void ${p}_standardise(
    float *x, int n, const float *mean, const float *scale, float limit) {
  for (int i = 0; i < n; ++i) x[i] = fminf(fmaxf((x[i] - mean[i]) * scale[i], -limit), limit);
}""",
    "one_hot": """
static inline void ${p}_one_hot(const float *from, int n, long first, int size, float *to) {
  for (int i = 0; i < n; ++i) {
    for (int k = 0; k < size; ++k) *to++ = from[i] == (float)(first + k) ? 1.0f : 0.0f;
  }
}""",
    "dense": """
static inline void ${p}_dense(
    const float *from, int n, const float *weight, const float *bias, int outputs, float *to) {
  for (int row = 0; row < outputs; ++row) {
    float sum = bias ? bias[row] : 0.0f;
    for (int i = 0; i < n; ++i) sum += *weight++ * from[i];
    to[row] = sum;
  }
}""",
    "affine": """
static inline void ${p}_affine(float *x, int n, const float *slope, const float *offset) {
  for (int i = 0; i < n; ++i) x[i] = x[i] * slope[i] + offset[i];
}""",
    "layer_norm": """
static inline void ${p}_layer_norm(float *x, int n, float eps) {
  float mean = 0.0f, variance = 0.0f;
  for (int i = 0; i < n; ++i) mean += x[i] / (float)n;
  for (int i = 0; i < n; ++i) variance += (x[i] - mean) * (x[i] - mean) / (float)n;
  const float scale = 1.0f / sqrtf(variance + eps);
  for (int i = 0; i < n; ++i) x[i] = (x[i] - mean) * scale;
}""",
    "tanh": """
static inline void ${p}_tanh(float *x, int n) {
  for (int i = 0; i < n; ++i) x[i] = tanhf(x[i]);
}""",
    "relu": """
static inline void ${p}_relu(float *x, int n) {
  for (int i = 0; i < n; ++i) x[i] = fmaxf(x[i], 0.0f);
}""",
    "elu": """
static inline void ${p}_elu(float *x, int n) {
  for (int i = 0; i < n; ++i) x[i] = x[i] > 0.0f ? x[i] : expm1f(x[i]);
}""",
    "gru": """
static inline void ${p}_gru(const float *in, const float *out, int n, float *state) {
  for (int i = 0; i < n; ++i) {
    const float reset = 1.0f / (1.0f + expf(-in[i] - out[i]));
    const float update = 1.0f / (1.0f + expf(-in[n + i] - out[n + i]));
    const float news = tanhf(in[2 * n + i] + reset * out[2 * n + i]);
    state[i] = news + update * (state[i] - news);
  }
}""",
    "lstm": """
static inline void ${p}_lstm(const float *in, const float *out, int n, float *state) {
  for (int i = 0; i < n; ++i) {
    const float admit = 1.0f / (1.0f + expf(-in[i] - out[i]));
    const float retain = 1.0f / (1.0f + expf(-in[n + i] - out[n + i]));
    const float news = tanhf(in[2 * n + i] + out[2 * n + i]);
    const float emit = 1.0f / (1.0f + expf(-in[3 * n + i] - out[3 * n + i]));
    state[n + i] = retain * state[n + i] + admit * news;
    state[i] = emit * tanhf(state[n + i]);
  }
}""",
    "duel": """
/* To each atom's logits, adds the state's, less their mean over the legal actions. */
static inline void ${p}_duel(
    float *x, int n, int atoms, const float *value, const unsigned char *mask) {
  for (int k = 0; k < atoms; ++k) {
    float sum = 0.0f, legal = 0.0f;
    for (int i = 0; i < n; ++i) {
      if (mask && !mask[i]) continue;
      sum += x[i * atoms + k];
      legal += 1.0f;
    }
    for (int i = 0; i < n; ++i) x[i * atoms + k] += value[k] - sum / fmaxf(legal, 1.0f);
  }
}""",
    "expect": """
/* From logits [n, atoms] to the n mean returns, in place. */
static inline void ${p}_expect(float *x, int n, int atoms, const float *returns) {
  for (int i = 0; i < n; ++i) {
    const float *logits = x + i * atoms;
    float top = logits[0], mass = 0.0f, sum = 0.0f;
    for (int k = 1; k < atoms; ++k) top = fmaxf(top, logits[k]);
    for (int k = 0; k < atoms; ++k) {
      const float share = expf(logits[k] - top);
      mass += share;
      sum += share * returns[k];
    }
    x[i] = sum / mass;
  }
}""",
    "best": """
static inline long ${p}_best(const float *scores, int n, const unsigned char *mask) {
  int best = -1;
  for (int i = 0; i < n; ++i) {
    if ((!mask || mask[i]) && (best < 0 || scores[i] > scores[best])) best = i;
  }
  return best < 0 ? 0 : best;
}""",
    "clip": """
static inline void ${p}_clip(float *x, int n, const float *low, const float *high) {
  for (int i = 0; i < n; ++i) x[i] = fminf(fmaxf(x[i], low[i]), high[i]);
}""",
}
