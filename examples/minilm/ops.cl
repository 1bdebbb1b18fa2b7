// What a transformer needs besides products. One work-group of GROUP work-items takes each row.

#define ROW get_global_id(1)
#define FOR_EACH_COLUMN(i) for (int i = get_local_id(0); i < width; i += GROUP)

// Shows each work-item's value to the whole group.
void share(float value, local float *values) {
    barrier(CLK_LOCAL_MEM_FENCE);
    values[get_local_id(0)] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
}

float group_sum(float value, local float *values) {
    share(value, values);
    float sum = 0;
    for (int i = 0; i < GROUP; i++) sum += values[i];
    return sum;
}

float group_max(float value, local float *values) {
    share(value, values);
    for (int i = 0; i < GROUP; i++) value = fmax(value, values[i]);
    return value;
}

kernel void look_up(int width, global float *out, global const float *table, global const int *tokens) {
    FOR_EACH_COLUMN(i) out[ROW * width + i] = table[tokens[ROW] * width + i];
}

kernel void add_and_norm(int width, global float *x, global const float *residual,
                         global const float *weight, global const float *bias) {
    local float values[GROUP];
    x += ROW * width;
    residual += ROW * width;

    float sum = 0;
    FOR_EACH_COLUMN(i) {
        x[i] += residual[i];
        sum += x[i];
    }
    float mean = group_sum(sum, values) / width;

    float squares = 0;
    FOR_EACH_COLUMN(i) squares += (x[i] - mean) * (x[i] - mean);
    float inverse_std = rsqrt(group_sum(squares, values) / width + 1e-12f);

    FOR_EACH_COLUMN(i) x[i] = (x[i] - mean) * inverse_std * weight[i] + bias[i];
}

kernel void softmax(int width, global float *x, float scale) {
    local float values[GROUP];
    x += ROW * width;

    float largest = -INFINITY;
    FOR_EACH_COLUMN(i) largest = fmax(largest, x[i]);
    largest = group_max(largest, values);

    float sum = 0;
    FOR_EACH_COLUMN(i) {
        x[i] = exp((x[i] - largest) * scale);
        sum += x[i];
    }
    sum = group_sum(sum, values);

    FOR_EACH_COLUMN(i) x[i] /= sum;
}

kernel void quantize(int width, global uchar *out, global const float *x, float scale, float zero_point) {
    FOR_EACH_COLUMN(i) out[ROW * width + i] = convert_uchar_sat(rint(x[ROW * width + i] / scale) + zero_point);
}
