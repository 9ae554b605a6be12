// The built-in costs. costs.py has their twins, and says what each one's `mode` and `table` hold.
// One warp takes each row, and adds `weight` times its cost to what the row has.

enum { LAST, MEAN, NEAREST };

// A row's share of the buffers. Sizes count floats, but for `horizon` and `past`, which count blocks.
struct Rollout {
    const float *path, *goal, *actions, *states, *start, *values, *start_value, *table;
    int lane, horizon, past, latent_dim, block_dim, state_dim, table_width, mode;
};

__device__ float warp_sum(float value) {
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(0xFFFFFFFFu, value, distance);
    return value;
}

// The lesser, or NaN if either is: a rollout that has failed must rank last.
__device__ float least(float a, float b) { return a < b || a != a ? a : b; }

__device__ float distance(Rollout r, const float* points, const float* target, const float* scale, int width) {
    float result = 0.0f;
    for (int t = r.mode == LAST ? r.horizon - 1 : 0; t < r.horizon; ++t) {
        float sum = 0.0f;
        for (int i = r.lane; i < width; i += 32) {
            const float gap = (points[t * width + i] - target[i]) * (scale ? scale[i] : 1.0f);
            sum += gap * gap;
        }
        sum = warp_sum(sum);
        result = r.mode != NEAREST ? result + sum : t ? least(result, sum) : sum;
    }
    return r.mode == MEAN ? result / r.horizon : result;
}

__device__ float goal(Rollout r) { return distance(r, r.path, r.goal, nullptr, r.latent_dim); }

__device__ float value(Rollout r) {
    if (*r.start_value <= r.table[0]) return goal(r);
    float sum = 0.0f;
    for (int t = r.lane; t < r.horizon; t += 32) {
        const float lag = r.values[t] - (*r.start_value - r.table[1] * (t + 1));
        sum += lag < 0.0f ? 0.0f : lag;
    }
    return r.table[2] * warp_sum(sum) / r.horizon;
}

__device__ float target(Rollout r) { return distance(r, r.states, r.table, r.table + r.state_dim, r.state_dim); }

__device__ float effort(Rollout r) {
    const int first = r.past * r.block_dim, count = r.horizon * r.block_dim;
    float sum = 0.0f;
    for (int i = r.lane; i < count; i += 32) {
        const float size = r.actions[first + i] - r.table[i % r.table_width];
        sum += size * size;
    }
    return warp_sum(sum) / count;
}

__device__ float smooth(Rollout r) {
    const int first = r.past * r.block_dim, count = r.horizon * r.block_dim;
    float sum = 0.0f;
    for (int i = first + r.lane; i < first + count; i += 32) {
        const float change = i < r.table_width ? 0.0f : r.actions[i] - r.actions[i - r.table_width];
        sum += change * change;
    }
    return warp_sum(sum) / count;
}

__device__ float keep_out(Rollout r) {
    const float *low = r.table, *high = r.table + r.state_dim;
    float sum = 0.0f;
    for (int point = r.lane; point < r.horizon * r.mode; point += 32) {
        const int t = point / r.mode;
        const float *after = r.states + t * r.state_dim, *before = t ? after - r.state_dim : r.start;
        const float share = (float)(point % r.mode + 1) / r.mode;
        float depth = 3e38f;
        for (int i = 0; i < r.state_dim; ++i) {
            const float place = before[i] + (after[i] - before[i]) * share;
            depth = least(depth, least(place - low[i], high[i] - place));
        }
        sum += depth < 0.0f ? 0.0f : depth;
    }
    return warp_sum(sum);
}

__device__ float keep_in(Rollout r) {
    float sum = 0.0f;
    for (int point = r.lane; point < r.horizon * r.state_dim; point += 32) {
        const int i = point % r.state_dim;
        const float low = fminf(r.table[i], r.start[i]), high = fmaxf(r.table[r.state_dim + i], r.start[i]);
        const float depth = least(r.states[point] - low, high - r.states[point]);
        sum -= depth > 0.0f ? 0.0f : depth;
    }
    return warp_sum(sum);
}

#define COST_KERNEL(name)                                                                                      \
    extern "C" __global__ void name##_cost(                                                                    \
        float* costs, const float* path, const float* latents, const float* actions, const float* states,      \
        const float* seen_states, const float* values, const float* start_values, const float* table, int envs,\
        int rows, int history, int horizon, int latent_dim, int block_dim, int state_dim, int table_width,     \
        int mode, float weight) {                                                                              \
        const long long row = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / 32;                         \
        if (row >= rows) return;                                                                               \
        const long long present = row % envs * (history + 1) + history - 1; /* the goal's latent follows it */ \
        const Rollout rollout = {path + row * horizon * latent_dim,                                            \
                                 latents + (present + 1) * latent_dim,                                         \
                                 actions + row * (history - 1 + horizon) * block_dim,                          \
                                 states + row * horizon * state_dim,                                           \
                                 seen_states + present * state_dim,                                            \
                                 values + row * horizon,                                                       \
                                 start_values + row % envs,                                                    \
                                 table,                                                                        \
                                 (int)(threadIdx.x % 32),                                                      \
                                 horizon, history - 1, latent_dim, block_dim, state_dim, table_width, mode};   \
        const float cost = name(rollout);                                                                      \
        if (rollout.lane == 0) costs[row] += weight * cost;                                                    \
    }

COST_KERNEL(goal)
COST_KERNEL(value)
COST_KERNEL(target)
COST_KERNEL(effort)
COST_KERNEL(smooth)
COST_KERNEL(keep_out)
COST_KERNEL(keep_in)
