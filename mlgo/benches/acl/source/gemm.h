// A GEMM on constant weights, alone but as its layer would run it, and the check of its product.
#pragma once

#include <algorithm>
#include <cmath>
#include <set>

#include "arm_compute/runtime/CL/functions/CLGEMM.h"
#include "arm_compute/runtime/CL/functions/CLGEMMLowpMatrixMultiplyCore.h"
#include "job.h"

namespace mlgo {

// An 8-bit product is halved and moved to the zero point, in the fixed-point stage that layers use.
inline GEMMLowpOutputStageInfo halving_stage(DataType type) {
    GEMMLowpOutputStageInfo stage;
    stage.type = GEMMLowpOutputStageType::QUANTIZE_DOWN_FIXEDPOINT;
    stage.output_data_type = type;
    stage.gemmlowp_offset = zero_point(type, false);
    stage.gemmlowp_multiplier = 1 << 30;
    stage.gemmlowp_multipliers = {stage.gemmlowp_multiplier};
    stage.gemmlowp_shifts = {0};
    stage.gemmlowp_min_bound = type == DataType::QASYMM8 ? 0 : -128;
    stage.gemmlowp_max_bound = stage.gemmlowp_min_bound + 255;
    return stage;
}

// Only the constructor sets this, and 21.08 put a flag for fast math before it.
template <typename Info> auto with_broadcast_bias(const Info &info, int) -> decltype(info.fast_math(), Info()) {
    return Info(false, false, true, info.depth_output_gemm3d(), info.reinterpret_input_as_3d(), false, {}, false,
                /*fast_math=*/false, /*broadcast_bias=*/true);
}
template <typename Info> Info with_broadcast_bias(const Info &info, long) {
    return Info(false, false, true, info.depth_output_gemm3d(), info.reinterpret_input_as_3d(), false, {}, false,
                /*broadcast_bias=*/true);
}

// An NHWC convolution writes the product's rows as an image of `height` lines, and a 1x1 one reads them so too.
// That changes the kernel, and which config is fastest.
inline void configure_gemm(Job &job, const Request &request) {
    const DataType type = data_type(request);
    const bool quantized = is_data_type_quantized(type), reads_image = request.number("reads_image");
    const unsigned m = request.number("m"), n = request.number("n"), k = request.number("k");
    const unsigned b = request.number("b"), height = request.number("height");
    const auto rows = [&](unsigned length, bool as_image) {
        return as_image ? TensorShape(length, m / height, height, b) : TensorShape(length, m, b);
    };
    // This function adds the offsets that it is given, where a layer subtracts its zero points.
    const auto init = [&](CLTensor &tensor, const TensorShape &shape, int zero) {
        const QuantizationInfo offset = quantized ? QuantizationInfo(1, -zero) : QuantizationInfo();
        tensor.allocator()->init(TensorInfo(shape, 1, type, offset));
    };
    init(job.input, rows(k, reads_image), zero_point(type, false));
    init(job.weights, TensorShape(n, k, request.number("weight_batches")), zero_point(type, true));
    init(job.output, rows(n, height > 0), 0);
    CLTensor *bias = request.number("bias") ? &job.bias : nullptr;
    if (bias) {
        bias->allocator()->init(TensorInfo(TensorShape(n), 1, quantized ? DataType::S32 : type));
    }

    GEMMInfo info(false, false, /*reshape_b_only_on_first_run=*/true, height, reads_image, false,
                  quantized ? halving_stage(type) : GEMMLowpOutputStageInfo());
    const ITensorInfo *bias_info = bias ? bias->info() : nullptr;
    if (quantized) {
        auto gemm = std::make_unique<CLGEMMLowpMatrixMultiplyCore>();
        require(gemm->validate(job.input.info(), job.weights.info(), bias_info, job.output.info(), info));
        gemm->configure(&job.input, &job.weights, bias, &job.output, info);
        job.function = std::move(gemm);
    } else {
        const float beta = request.has("bias") ? 1 : 0;  // a layer passes this even if it has no bias
        info = beta ? with_broadcast_bias(info, 0) : info;
        info.set_activation_info(activation(request));
        auto gemm = std::make_unique<CLGEMM>();
        require(gemm->validate(job.input.info(), job.weights.info(), bias_info, job.output.info(), 1, beta, info));
        gemm->configure(&job.input, &job.weights, bias, &job.output, 1, beta, info);
        job.function = std::move(gemm);
    }
}

// A whole tile at each end of an axis, where the ragged edges are, and a few places between.
inline std::set<size_t> places_to_check(size_t size, size_t tile) {
    std::set<size_t> places;
    for (size_t i = 0; i < std::min(size, tile); ++i) {
        places.insert({i, size - 1 - i});
    }
    for (size_t fifth = 1; fifth < 5; ++fifth) {
        places.insert(size * fifth / 5);
    }
    return places;
}

inline double value_at(const CLTensor &tensor, size_t row, size_t column) {
    const uint8_t *element = start_of_row(tensor, row) + column * tensor.info()->element_size();
    switch (tensor.info()->data_type()) {
    case DataType::F32: return *reinterpret_cast<const float *>(element);
    case DataType::F16: return *reinterpret_cast<const half *>(element);
    case DataType::QASYMM8: return *element;
    default: return *reinterpret_cast<const int8_t *>(element);
    }
}

// What the output should hold for a sum. Only these two activations keep it exact, so a GEMM has no other.
inline double finished(int sum, const Request &request) {
    const DataType type = data_type(request);
    if (is_data_type_quantized(type)) {
        const GEMMLowpOutputStageInfo stage = halving_stage(type);
        return std::clamp<double>(sum / 2.0 + stage.gemmlowp_offset, stage.gemmlowp_min_bound,
                                  stage.gemmlowp_max_bound);
    }
    const std::string name = request.word("activation");
    return name == "relu" ? std::max(sum, 0) : name == "clip" ? std::clamp(sum, 0, 6) : sum;
}

// Floats must match to the bit. A halved 8-bit value may round either way.
inline void check_product(Job &job, const Request &request) {
    const size_t m = request.number("m"), n = request.number("n"), k = request.number("k");
    const size_t b = request.number("b"), weight_batches = request.number("weight_batches");
    const bool has_bias = request.number("bias");
    const double tolerance = is_data_type_quantized(data_type(request)) ? 0.5 : 0;
    std::ostringstream mistake;
    job.output.map();
    for (const size_t batch : std::set<size_t>{0, b - 1}) {
        for (const size_t row : places_to_check(m, 8)) {
            for (const size_t column : places_to_check(n, 16)) {
                const size_t left = (batch * m + row) * k, right = batch % weight_batches * k * n + column;
                int sum = has_bias ? operand(bias_seed, column) : 0;
                for (size_t i = 0; i < k; ++i) {
                    sum += operand(input_seed, left + i) * operand(weights_seed, right + i * n);
                }
                const double wanted = finished(sum, request);
                const double found = value_at(job.output, batch * m + row, column);
                if (!(std::abs(found - wanted) <= tolerance) && mistake.tellp() == 0) {
                    mistake << "row " << row << ", column " << column << " is " << found << ", not " << wanted;
                }
            }
        }
    }
    job.output.unmap();
    if (mistake.tellp() > 0) {
        throw Fault{"wrong", mistake.str()};
    }
}

}  // namespace mlgo
