// Candidates. Layouts are those of Population in device.py, and host.py is the same arithmetic in NumPy.

typedef unsigned long long u64;

// Philox 4x64-10, as NumPy's bit generator: `block` counts groups of four words from zero.
__device__ void philox(u64 key0, u64 key1, u64 block, u64 iteration, u64 replan, u64* words) {
    u64 c0 = block + 1, c1 = iteration, c2 = replan, c3 = 0;
    for (int round = 0; round < 10; ++round) {
        const u64 m0 = 0xD2E7470EE14C6C93ull, m1 = 0xCA5A826395121157ull;
        const u64 next0 = __umul64hi(m1, c2) ^ c1 ^ key0, next2 = __umul64hi(m0, c0) ^ c3 ^ key1;
        c1 = m1 * c2;
        c3 = m0 * c0;
        c0 = next0;
        c2 = next2;
        key0 += 0x9E3779B97F4A7C15ull;
        key1 += 0xBB67AE8584CAA73Bull;
    }
    words[0] = c0, words[1] = c1, words[2] = c2, words[3] = c3;
}

// `count` standard normals of one environment's stream, from position `first` on.
__device__ void normals(const u64* key, int iteration, u64 first, int count, float* out) {
    u64 words[4];
    for (int i = 0; i < count; ++i) {
        const u64 position = first + i;
        if (i == 0 || position % 8 == 0) philox(key[0], key[1], position / 8, iteration, key[2], words);
        const u64 word = words[position % 8 / 2];
        const float radius = sqrtf(-2.0f * logf(((float)(word >> 40) + 1.0f) / 16777216.0f));
        const float angle = (float)(word >> 8 & 0xFFFFFF) * (6.283185307179586f / 16777216.0f);
        out[i] = radius * (position % 2 ? sinf(angle) : cosf(angle));
    }
}

// One thread for each action dimension of each row.
extern "C" __global__ void sample(float* actions, float* costs, const float* mean, const float* std,
                                  const float* elites, const u64* keys, const float* colour, const float* bounds,
                                  int envs, int samples, int past, int horizon, int width, int capacity,
                                  int bound_rows, int iteration, int with_mean, int kept, int rescale) {
    const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x, row = thread / width;
    const long long env = row % envs, slot = row / envs;
    const int dim = thread % width;
    if (slot >= samples) return;
    if (dim == 0) costs[row] = 0.0f;

    const long long plan = (long long)horizon * width, own = env * plan + dim;
    float values[MAX_HORIZON];
    if (slot < with_mean + kept) {
        const float* from = slot < with_mean ? mean + own : elites + (env * capacity + slot - with_mean) * plan + dim;
        for (int t = 0; t < horizon; ++t) values[t] = from[t * width];
    } else {
        float white[MAX_HORIZON], sum = 0.0f, squares = 0.0f, spread = 1.0f;
        normals(keys + env * 3, iteration, (slot * width + dim) * horizon, horizon, white);
        for (int t = 0; t < horizon; ++t) {
            float value = 0.0f;
            for (int k = 0; k < horizon; ++k) value += white[k] * colour[k * horizon + t];
            values[t] = value;
            sum += value;
        }
        if (rescale && horizon > 1) {
            for (int t = 0; t < horizon; ++t) squares += (values[t] - sum / horizon) * (values[t] - sum / horizon);
            spread = fmaxf(sqrtf(squares / (horizon - 1)), 1e-8f);
        }
        for (int t = 0; t < horizon; ++t) values[t] = values[t] / spread * std[own + t * width] + mean[own + t * width];
    }
    const float low = bounds[dim], high = bounds[width + dim];
    float* out = actions + (row * (past + horizon) + past) * width + dim;
    for (int t = 0; t < horizon; ++t) {
        const float value = values[t] < low ? low : values[t] > high ? high : values[t];
        float nearest = value, gap = 3e38f;
        for (int row = 2; row < bound_rows; ++row) {
            const float allowed = bounds[row * width + dim];
            if (fabsf(value - allowed) < gap) nearest = allowed, gap = fabsf(value - allowed);  // false for NaN
        }
        out[t * width] = nearest;
    }
}

// One block for each row. Sizes count floats.
extern "C" __global__ void spread(float* observed, float* actions, float* goals, float* present, float* goal,
                                  const float* latents, const float* past, int envs, int observed_size, int past_size,
                                  int actions_size, int goals_size, int latent_dim) {
    const long long row = blockIdx.x, env = row % envs;
    const float *own = latents + env * (observed_size + latent_dim), *own_goal = own + observed_size;
    for (int i = threadIdx.x; i < observed_size; i += blockDim.x) observed[row * observed_size + i] = own[i];
    for (int i = threadIdx.x; i < past_size; i += blockDim.x) actions[row * actions_size + i] = past[env * past_size + i];
    for (int i = threadIdx.x; i < goals_size; i += blockDim.x) goals[row * goals_size + i] = own_goal[i % latent_dim];
    for (int i = threadIdx.x; row < envs && i < latent_dim; i += blockDim.x) {
        present[env * latent_dim + i] = own_goal[i - latent_dim];
        goal[env * latent_dim + i] = own_goal[i];
    }
}
