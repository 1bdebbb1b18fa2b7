// A bare GEMM on constant weights, and the check of its product.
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

inline void configure_gemm(Job &job, const Request &request) {
    const DataType type = data_type(request);
    const bool quantized = is_data_type_quantized(type);
    const unsigned m = request.number("m"), n = request.number("n"), k = request.number("k");
    const unsigned b = request.number("b");
    // This function adds the offsets that it is given, where a layer subtracts its zero points.
    const auto init = [&](CLTensor &tensor, const TensorShape &shape, int zero) {
        tensor.allocator()->init(TensorInfo(shape, 1, type, quantized ? QuantizationInfo(1, -zero) : QuantizationInfo()));
    };
    init(job.input, TensorShape(k, m, b), zero_point(type, false));
    // Float batches come from Winograd, each with its own weights. 8-bit ones are images, which share them.
    init(job.weights, TensorShape(n, k, quantized ? 1 : b), zero_point(type, true));
    init(job.output, TensorShape(n, m, b), 0);

    GEMMInfo info(false, false, /*reshape_b_only_on_first_run=*/true);
    if (quantized) {
        GEMMLowpOutputStageInfo stage = halving_stage(type);
        info.set_gemmlowp_output_stage(stage);
        auto gemm = std::make_unique<CLGEMMLowpMatrixMultiplyCore>();
        require(gemm->validate(job.input.info(), job.weights.info(), nullptr, job.output.info(), info));
        gemm->configure(&job.input, &job.weights, nullptr, &job.output, info);
        job.function = std::move(gemm);
    } else {
        auto gemm = std::make_unique<CLGEMM>();
        require(gemm->validate(job.input.info(), job.weights.info(), nullptr, job.output.info(), 1, 0, info));
        gemm->configure(&job.input, &job.weights, nullptr, &job.output, 1, 0, info);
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

inline double value_at(const CLTensor &tensor, const Coordinates &place) {
    const uint8_t *element = tensor.ptr_to_element(place);
    switch (tensor.info()->data_type()) {
    case DataType::F32: return *reinterpret_cast<const float *>(element);
    case DataType::F16: return *reinterpret_cast<const half *>(element);
    case DataType::QASYMM8: return *element;
    default: return *reinterpret_cast<const int8_t *>(element);
    }
}

// Floats must match to the bit. A halved 8-bit value may round either way.
inline void check_product(Job &job) {
    const ITensorInfo &output = *job.output.info();
    const size_t n = output.dimension(0), m = output.dimension(1), k = job.input.info()->dimension(0);
    const bool quantized = is_data_type_quantized(output.data_type());
    const GEMMLowpOutputStageInfo stage = halving_stage(output.data_type());
    std::ostringstream mistake;
    job.output.map();
    for (const size_t batch : std::set<size_t>{0, output.dimension(2) - 1}) {
        for (const size_t row : places_to_check(m, 8)) {
            for (const size_t column : places_to_check(n, 16)) {
                const size_t left = (batch * m + row) * k, right = (quantized ? 0 : batch * k * n) + column;
                int sum = 0;
                for (size_t i = 0; i < k; ++i) {
                    sum += operand(input_seed, left + i) * operand(weights_seed, right + i * n);
                }
                const double halved = std::clamp<double>(sum / 2.0 + stage.gemmlowp_offset,
                                                         stage.gemmlowp_min_bound, stage.gemmlowp_max_bound);
                const double wanted = quantized ? halved : sum;
                const double found = value_at(job.output, Coordinates(column, row, batch));
                if (!(std::abs(found - wanted) <= (quantized ? 0.5 : 0)) && mistake.tellp() == 0) {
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
