// Plans as sums of the action prior's modes. Layouts are those of Modes in device.py, and host.py has the twins.

// One thread for each mode of each environment. `plan` counts the floats of a candidate.
extern "C" __global__ void project(float* centre, float* mean, const float* proposed, const float* base,
                                   const float* inverse, int envs, int plan, int count, float reach) {
    const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x, env = thread / count;
    if (env >= envs) return;
    float sum = 0.0f;
    for (int i = 0; i < plan; ++i)
        sum += (proposed[env * plan + i] - base[env * plan + i]) * inverse[(long long)i * count + thread % count];
    centre[thread] = mean[thread] = sum < -reach ? -reach : sum > reach ? reach : sum;
}

// One thread for each float of each candidate. `skip` counts those of the past actions before it.
extern "C" __global__ void expand(float* actions, float* costs, const float* draws, const float* centre,
                                  const float* base, const float* basis, int envs, int rows, int plan, int skip,
                                  int count, float penalty) {
    const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x, row = thread / plan;
    if (row >= rows) return;
    const long long env = row % envs, i = thread % plan;
    float sum = 0.0f, squares = 0.0f;
    for (int k = 0; k < count; ++k) {
        const float draw = draws[row * count + k], gap = draw - centre[env * count + k];
        sum += draw * basis[(long long)k * plan + i];
        squares += gap * gap;
    }
    actions[row * (skip + plan) + skip + i] = base[env * plan + i] + sum;
    if (i == 0) costs[row] = penalty * squares;
}

// One thread for each action dimension of each row, which walks through its steps.
extern "C" __global__ void limit(float* actions, const float* last, const float* limits, int envs, int rows,
                                 int plan, int skip, int dim, int limit_rows) {
    const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x, row = thread / dim;
    if (row >= rows) return;
    const int d = thread % dim;
    float before = last[row % envs * dim + d];
    const float change = limits[d], low = fminf(limits[dim + d], before), high = fmaxf(limits[2 * dim + d], before);
    float* own = actions + row * (skip + plan) + skip + d;
    for (int i = 0; i < plan; i += dim) {
        const float least = fmaxf(low, before - change), most = fminf(high, before + change);
        const float value = own[i] < least ? least : own[i] > most ? most : own[i];
        float nearest = value, best = 3e38f;
        for (int r = 3; r < limit_rows; ++r) {
            const float allowed = limits[r * dim + d], jump = fabsf(allowed - before);
            const float gap = fabsf(value - allowed) + (jump > change ? 1e6f * jump : 0.0f);
            if (gap < best) nearest = allowed, best = gap;  // false for NaN
        }
        own[i] = before = nearest;
    }
}
