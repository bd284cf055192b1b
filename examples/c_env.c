/* A batch of balls on beams, for c_env.py. Each action tilts a beam left, level or right. */
#include <math.h>
#include <stdint.h>

enum { kEpisodeSteps = 200 };

/* xorshift32, from -1 to 1. The state must not be 0. */
static float uniform(uint32_t* state) {
  *state ^= *state << 13;
  *state ^= *state >> 17;
  *state ^= *state << 5;
  return (float)*state / 2147483648.0f - 1;
}

/* An env whose time is -1 spends this step on its reset, as in Gymnasium's NEXT_STEP mode. */
void step(int64_t num_envs, const int64_t* actions, float* state, int32_t* time, uint32_t* rng,
          float* reward, uint8_t* terminated, uint8_t* truncated) {
  for (int64_t i = 0; i < num_envs; ++i) {
    float* position = &state[2 * i];
    float* speed = position + 1;
    if (time[i]++ < 0) {
      *position = 0.5f * uniform(&rng[i]);
      *speed = 0.05f * uniform(&rng[i]);
      reward[i] = terminated[i] = truncated[i] = 0;
      continue;
    }
    *speed += 0.01f * (float)(actions[i] - 1) + 0.002f * uniform(&rng[i]);
    *position += *speed;
    reward[i] = 1 - fabsf(*position);
    terminated[i] = fabsf(*position) > 1;
    truncated[i] = time[i] == kEpisodeSteps;
    if (terminated[i] || truncated[i]) time[i] = -1;
  }
}
