// A network's layers, configured as Arm NN configures them.
#pragma once

#include "arm_compute/runtime/CL/functions/CLConvolutionLayer.h"
#include "arm_compute/runtime/CL/functions/CLDeconvolutionLayer.h"
#include "arm_compute/runtime/CL/functions/CLDepthwiseConvolutionLayer.h"
#include "arm_compute/runtime/CL/functions/CLFullyConnectedLayer.h"
#include "job.h"

namespace mlgo {

// Returns the bias, or null if the layer has none. Scales decide no kernel's speed, so any will do.
inline CLTensor *init_tensors(Job &job, const Request &request, const TensorShape &input,
                              const TensorShape &weights, const TensorShape &output) {
    const DataType type = data_type(request);
    const bool quantized = is_data_type_quantized(type);
    const unsigned outputs = request.number("outputs");
    const auto init = [&](CLTensor &tensor, const TensorShape &shape, DataType own, const QuantizationInfo &scale) {
        TensorInfo info(shape, 1, own, quantized ? scale : QuantizationInfo());
        info.set_data_layout(request.word("layout") == "nchw" ? DataLayout::NCHW : DataLayout::NHWC);
        tensor.allocator()->init(info);
    };
    const float step = 1.0f / 32;
    init(job.input, input, type, {step, zero_point(type, false)});
    init(job.output, output, type, {step, zero_point(type, false)});
    if (quantized && request.number("per_channel")) {
        init(job.weights, weights, DataType::QSYMM8_PER_CHANNEL, std::vector<float>(outputs, step));
    } else {
        init(job.weights, weights, type, {step, zero_point(type, true)});
    }
    if (!request.number("bias")) {
        return nullptr;
    }
    init(job.bias, TensorShape(outputs), quantized ? DataType::S32 : type, {});
    return &job.bias;
}

inline CLTensor *init_images(Job &job, const Request &request) {
    const auto shape = [&](const std::string &name, unsigned channels, unsigned count) {
        const unsigned width = request.number(name + "_x"), height = request.number(name + "_y");
        return request.word("layout") == "nchw" ? TensorShape(width, height, channels, count)
                                                : TensorShape(channels, width, height, count);
    };
    const unsigned inputs = request.number("inputs"), outputs = request.number("outputs");
    const unsigned batch = request.number("batch");
    const TensorShape weights = request.word("job") == "depthwise"
                                    ? shape("kernel", outputs, 1)
                                    : shape("kernel", inputs / request.number("groups"), outputs);
    return init_tensors(job, request, shape("size", inputs, batch), weights, shape("output_size", outputs, batch));
}

inline PadStrideInfo pad_and_stride(const Request &request) {
    return PadStrideInfo(request.number("stride_x"), request.number("stride_y"), request.number("left"),
                         request.number("right"), request.number("top"), request.number("bottom"),
                         DimensionRoundingType::FLOOR);
}

inline void configure_conv(Job &job, const Request &request) {
    CLTensor *bias = init_images(job, request);
    const Size2D dilation(request.number("dilation_x"), request.number("dilation_y"));
    const unsigned fast_math = request.number("fast_math"), groups = request.number("groups");
    auto layer = std::make_unique<CLConvolutionLayer>();
    require(layer->validate(job.input.info(), job.weights.info(), bias ? bias->info() : nullptr,
                            job.output.info(), pad_and_stride(request), WeightsInfo(), dilation,
                            activation(request), fast_math, groups));
    layer->configure(&job.input, &job.weights, bias, &job.output, pad_and_stride(request), WeightsInfo(),
                     dilation, activation(request), fast_math, groups);
    job.function = std::move(layer);
}

inline void configure_depthwise(Job &job, const Request &request) {
    CLTensor *bias = init_images(job, request);
    // Arm NN keeps the axis of a batch of one, and ACL then builds another kernel.
    TensorShape batched = job.input.info()->tensor_shape();
    batched.set_num_dimensions(4);
    job.input.info()->set_tensor_shape(batched);
    const Size2D dilation(request.number("dilation_x"), request.number("dilation_y"));
    const unsigned multiplier = request.number("outputs") / request.number("inputs");
    auto layer = std::make_unique<CLDepthwiseConvolutionLayer>();
    require(layer->validate(job.input.info(), job.weights.info(), bias ? bias->info() : nullptr,
                            job.output.info(), pad_and_stride(request), multiplier, activation(request), dilation));
    layer->configure(&job.input, &job.weights, bias, &job.output, pad_and_stride(request), multiplier,
                     activation(request), dilation);
    job.function = std::move(layer);
}

inline void configure_transposed_conv(Job &job, const Request &request) {
    CLTensor *bias = init_images(job, request);
    auto layer = std::make_unique<CLDeconvolutionLayer>();
    require(layer->validate(job.input.info(), job.weights.info(), bias ? bias->info() : nullptr,
                            job.output.info(), pad_and_stride(request)));
    layer->configure(&job.input, &job.weights, bias, &job.output, pad_and_stride(request));
    job.function = std::move(layer);
}

// Before 21.11 a tensor could not say this, and the second overload is taken.
template <typename Info> auto mark_varying(Info &info, int) -> decltype(void(info.set_are_values_constant(false))) {
    info.set_are_values_constant(false);
}
template <typename Info> void mark_varying(Info &, long) {}

inline void configure_dense(Job &job, const Request &request) {
    const unsigned rows = request.number("rows");
    const unsigned inputs = request.number("inputs"), outputs = request.number("outputs");
    CLTensor *bias = init_tensors(job, request, TensorShape(inputs, rows), TensorShape(inputs, outputs),
                                  TensorShape(outputs, rows));
    if (!request.number("constant")) {
        mark_varying(*job.weights.info(), 0);
    }
    FullyConnectedLayerInfo info;
    info.activation_info = activation(request);
    info.weights_trained_layout = job.input.info()->data_layout();
    auto layer = std::make_unique<CLFullyConnectedLayer>();
    require(layer->validate(job.input.info(), job.weights.info(), bias ? bias->info() : nullptr,
                            job.output.info(), info));
    layer->configure(&job.input, &job.weights, bias, &job.output, info);
    job.function = std::move(layer);
}

}  // namespace mlgo
