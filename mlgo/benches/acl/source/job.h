// A job is one ACL function with its tensors: a bare GEMM, or a layer of a network.
#pragma once

#include <memory>

#include "arm_compute/core/Types.h"
#include "arm_compute/core/Utils.h"
#include "arm_compute/runtime/CL/CLTensor.h"
#include "arm_compute/runtime/IFunction.h"
#include "protocol.h"

namespace mlgo {

using namespace arm_compute;

struct Job {
    CLTensor input, weights, bias, output;
    std::unique_ptr<IFunction> function;
};

inline DataType data_type(const Request &request) {
    static const std::map<std::string, DataType> types = {{"f32", DataType::F32},
                                                          {"f16", DataType::F16},
                                                          {"qasymm8", DataType::QASYMM8},
                                                          {"qasymm8_signed", DataType::QASYMM8_SIGNED}};
    return types.at(request.word("dtype"));
}

// As converters write them: signed weights are symmetric, so ACL needs no row sums for them.
inline int zero_point(DataType type, bool of_weights) {
    if (type == DataType::QASYMM8) {
        return 128;
    }
    return type == DataType::QASYMM8_SIGNED && !of_weights ? 3 : 0;
}

inline ActivationLayerInfo activation(const Request &request) {
    using Function = ActivationLayerInfo::ActivationFunction;
    static const std::map<std::string, ActivationLayerInfo> activations = {
        {"", {}},
        {"relu", {Function::RELU}},
        {"clip", {Function::LU_BOUNDED_RELU, 6, 0}},
        {"leaky_relu", {Function::LEAKY_RELU, 0.1f}},
        {"sigmoid", {Function::LOGISTIC}},
        {"tanh", {Function::TANH, 1, 1}},
        {"hard_swish", {Function::HARD_SWISH}},
    };
    return activations.at(request.word("activation"));
}

inline void require(const Status &status) {
    if (!status) {
        throw Fault{"invalid", status.error_description()};
    }
}

// Operands are whole numbers from -2 to 2, so that every sum is exact, even in f16.
inline int operand(uint32_t seed, size_t index) {
    uint32_t mixed = (static_cast<uint32_t>(index) + seed) * 0x9e3779b1u;
    mixed = (mixed ^ mixed >> 15) * 0x85ebca6bu;
    return static_cast<int>(uint64_t{mixed} * 5 >> 32) - 2;
}

constexpr uint32_t input_seed = 1, weights_seed = 0x40000000, bias_seed = 0x80000000, output_seed = 0xc0000000;

// Rows are counted through every axis but the first.
inline uint8_t *start_of_row(const CLTensor &tensor, size_t row) {
    const TensorShape &shape = tensor.info()->tensor_shape();
    return tensor.ptr_to_element(Coordinates(0, row % shape[1], row / shape[1] % shape[2], row / shape[1] / shape[2]));
}

template <typename T> void fill_as(CLTensor &tensor, uint32_t seed, int zero) {
    const T values[] = {T(zero - 2), T(zero - 1), T(zero), T(zero + 1), T(zero + 2)};
    const TensorShape &shape = tensor.info()->tensor_shape();
    const size_t width = shape[0];
    for (size_t row = 0; row < shape.total_size() / width; ++row) {
        T *elements = reinterpret_cast<T *>(start_of_row(tensor, row));
        for (size_t column = 0; column < width; ++column) {
            elements[column] = values[2 + operand(seed, row * width + column)];
        }
    }
}

inline void allocate_and_fill(CLTensor &tensor, uint32_t seed, int zero) {
    tensor.allocator()->allocate();
    tensor.map();
    switch (tensor.info()->data_type()) {
    case DataType::F32: fill_as<float>(tensor, seed, zero); break;
    case DataType::F16: fill_as<half>(tensor, seed, zero); break;
    case DataType::S32: fill_as<int32_t>(tensor, seed, zero); break;
    default: fill_as<uint8_t>(tensor, seed, zero);  // signed bytes wrap to the same bits
    }
    tensor.unmap();
}

// The output is filled too, so that a value that no kernel writes is not one left by an earlier job.
inline void allocate_and_fill(Job &job) {
    const DataType type = job.input.info()->data_type();
    allocate_and_fill(job.input, input_seed, zero_point(type, false));
    allocate_and_fill(job.weights, weights_seed, zero_point(type, true));
    allocate_and_fill(job.output, output_seed, zero_point(type, false));
    if (job.bias.info()->total_size() > 0) {
        allocate_and_fill(job.bias, bias_seed, 0);
    }
}

}  // namespace mlgo
