// Stands between ACL and the driver, in ACL's own table of OpenCL functions. It sees which kernels ACL makes
// and launches, and serves their programs from `Programs`.
#pragma once

#include <unordered_map>
#include <utility>

#include "arm_compute/core/CL/CLKernelLibrary.h"
#include "programs.h"
#include "protocol.h"

namespace mlgo {

struct Kernel {
    std::string name;
    std::string options;
    Program *program;
};

struct Launch {
    Kernel kernel;
    cl::Event event;
};

class Tap {
public:
    Tap(const cl::Context &context, const cl::Device &device, const std::string &cache)
        : driver_(arm_compute::CLSymbols::get()), programs(driver_, context, device, cache) {
        arm_compute::CLSymbols &acl = arm_compute::CLSymbols::get();
        tap_builds(acl);
        tap_kernels(acl);
        tap_launches(acl);
    }

    // Before a function is configured. In a dry run nothing is built, and every kernel is null.
    void reset(bool dry_run) {
        dry_run_ = dry_run;
        arm_compute::CLKernelLibrary::get().clear_programs_cache();
        orders_.clear();
        by_handle_.clear();
        launches_.clear();
        made.clear();
        failed_build = nullptr;
    }

    std::vector<Launch> take_launches() { return std::exchange(launches_, {}); }

private:
    // What ACL asked to have built. The program that it holds is an empty one, which stands for this.
    struct Order {
        const Source *source;
        std::string options;
    };

    void tap_builds(arm_compute::CLSymbols &acl) {
        acl.clCreateProgramWithSource_ptr = [this](cl_context context, cl_uint, const char **texts,
                                                   const size_t *, cl_int *error) {
            const auto [place, is_new] = sources_.try_emplace(texts[0]);
            if (is_new) {
                place->second = {place->first, digest(place->first)};
            }
            const char *empty = "\n";
            const cl_program token = driver_.clCreateProgramWithSource_ptr(context, 1, &empty, nullptr, error);
            orders_[token].source = &place->second;
            return token;
        };
        acl.clBuildProgram_ptr = [this](cl_program token, cl_uint, const cl_device_id *, const char *options,
                                        auto, void *) {
            orders_.at(token).options = options;
            return CL_SUCCESS;
        };
    }

    void tap_kernels(arm_compute::CLSymbols &acl) {
        acl.clCreateKernel_ptr = [this](cl_program token, const char *name, cl_int *error) -> cl_kernel {
            const Order &order = orders_.at(token);
            Program &program = programs.find(*order.source, order.options, name);
            made.push_back({name, order.options, &program});
            if (dry_run_) {
                *error = CL_SUCCESS;
                return nullptr;
            }
            programs.build(program);
            if (!program.handle) {
                failed_build = &program;
                *error = CL_INVALID_PROGRAM_EXECUTABLE;
                return nullptr;
            }
            const cl_kernel kernel = driver_.clCreateKernel_ptr(program.handle, name, error);
            by_handle_[kernel] = made.back();
            return kernel;
        };
        acl.clSetKernelArg_ptr = [this](cl_kernel kernel, auto... rest) {
            return kernel ? driver_.clSetKernelArg_ptr(kernel, rest...) : CL_SUCCESS;
        };
    }

    void tap_launches(arm_compute::CLSymbols &acl) {
        acl.clEnqueueNDRangeKernel_ptr = [this](cl_command_queue queue, cl_kernel kernel, cl_uint axes,
                                                const size_t *offset, const size_t *global, const size_t *local,
                                                cl_uint waits, const cl_event *wait_for, cl_event *wanted) {
            cl_event event = nullptr;
            const cl_int status = driver_.clEnqueueNDRangeKernel_ptr(queue, kernel, axes, offset, global, local,
                                                                     waits, wait_for, &event);
            if (status == CL_SUCCESS) {
                launches_.push_back({by_handle_.at(kernel), cl::Event(event, /*retain=*/wanted != nullptr)});
            }
            if (wanted) {
                *wanted = event;
            }
            return status;
        };
    }

    const arm_compute::CLSymbols driver_;  // a copy of the table as it was
    bool dry_run_ = false;
    std::unordered_map<std::string, Source> sources_;
    std::map<cl_program, Order> orders_;
    std::map<cl_kernel, Kernel> by_handle_;
    std::vector<Launch> launches_;

public:
    Programs programs;
    std::vector<Kernel> made;  // since the last reset
    const Program *failed_build = nullptr;
};

}  // namespace mlgo
