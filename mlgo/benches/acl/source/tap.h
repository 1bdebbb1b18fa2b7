// Stands between ACL and the driver, in ACL's own table of OpenCL functions. It sees which kernels ACL makes
// and launches, and serves their programs from `Programs`.
#pragma once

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
    explicit Tap(Programs &programs) : programs_(programs), driver_(arm_compute::CLSymbols::get()) {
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
        made_.clear();
    }

    const std::vector<Kernel> &made() const { return made_; }  // since the last reset
    std::vector<Launch> take_launches() { return std::exchange(launches_, {}); }

private:
    // What ACL asked to have built. The program that it holds is an empty one, which stands for this.
    struct Order {
        std::string source;
        std::string options;
    };

    void tap_builds(arm_compute::CLSymbols &acl) {
        acl.clCreateProgramWithSource_ptr = [this](cl_context context, cl_uint, const char **texts,
                                                   const size_t *, cl_int *error) {
            const char *empty = "\n";
            const cl_program token = driver_.clCreateProgramWithSource_ptr(context, 1, &empty, nullptr, error);
            orders_[token].source = programs_.keep_source(texts[0]);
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
            Program &program = programs_.find(order.source, order.options, name);
            made_.push_back({name, order.options, &program});
            if (dry_run_) {
                *error = CL_SUCCESS;
                return nullptr;
            }
            const cl_kernel kernel = driver_.clCreateKernel_ptr(programs_.built(program), name, error);
            by_handle_[kernel] = made_.back();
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

    Programs &programs_;
    const arm_compute::CLSymbols driver_;  // a copy of the table as it was
    bool dry_run_ = false;
    std::map<cl_program, Order> orders_;
    std::map<cl_kernel, Kernel> by_handle_;
    std::vector<Launch> launches_;
    std::vector<Kernel> made_;
};

}  // namespace mlgo
