#include <math.h>
#include <stdint.h>
#include <string.h>

static float to_bfloat16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    bits = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000u;
    memcpy(&x, &bits, 4);
    return x;
}

void gemv(const float *a, const float *x, float *y, long rows, long cols) {
    for (long i = 0; i < rows; i++) {
        float lane[4] = {0};
        for (long j = 0; j < cols; j++) lane[j % 4] += a[i * cols + j] * x[j];
        y[i] = (lane[0] + lane[1]) + (lane[2] + lane[3]);
    }
}

void gemv_packed(const float *a, const float *x, float *y, long rows, long cols) {
    for (long i = 0; i < rows; i++) {
        y[i] = 0;
        for (long j = 0; j < cols; j++) y[i] += to_bfloat16(a[i * cols + j]) * to_bfloat16(x[j]);
    }
}

void silu_and_mul(const float *x, float *y, long rows, long half) {
    for (long i = 0; i < rows; i++)
        for (long j = 0; j < half; j++) {
            float gate = x[2 * i * half + j];
            y[i * half + j] = gate * x[(2 * i + 1) * half + j] * (1 / (1 + expf(-gate)));
        }
}

void add_rms_norm(float *x, float *residual, long rows, long cols) {
    for (long i = 0; i < rows; i++, x += cols, residual += cols) {
        float squares = 0;
        for (long j = 0; j < cols; j++) {
            residual[j] += x[j];
            squares += residual[j] * residual[j];
        }
        float scale = 1 / sqrtf(squares / cols + 1e-6f);
        for (long j = 0; j < cols; j++) x[j] = residual[j] * scale;
    }
}

void row_variance(const float *x, float *y, long rows, long cols) {
    for (long i = 0; i < rows; i++, x += cols) {
        float sum = 0, squares = 0;
        for (long j = 0; j < cols; j++) {
            sum += x[j];
            squares += x[j] * x[j];
        }
        y[i] = squares / cols - (sum / cols) * (sum / cols);
    }
}

void max_pool(const float *x, float *y, long rows, long cols) {
    for (long i = 0; i < rows * cols / 4; i++) {
        float best = 0;
        for (long j = 0; j < 4; j++) best = fmaxf(best, x[4 * i + j]);
        y[i] = best;
    }
}

void fast_sigmoid(const float *x, float *y, long rows, long cols) {
    for (long i = 0; i < rows * cols; i++) {
        float t = -x[i] * 1.44269504f, whole = floorf(t), f = t - whole;
        float power = 1 + f * (0.69583354f + f * (0.22606716f + f * 0.07802452f));
        y[i] = 1 / (1 + ldexpf(power, (int)whole));
    }
}
