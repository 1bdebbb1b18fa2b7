// Turns sources into programs, and keeps their binaries on disk.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <map>

#include "arm_compute/core/CL/OpenCL.h"
#include "files.h"
#include "protocol.h"

namespace mlgo {

class Compiler {
public:
    // It keeps the driver's own functions, since ACL's table is then tapped.
    Compiler(const cl::Context &context, const cl::Device &device)
        : driver_(arm_compute::CLSymbols::get()), context_(context), device_(device()) {}

    // Null if there is no binary at `path`, or the driver does not take it.
    cl_program restore(const std::string &path, const std::string &options) const {
        const std::string binary = read_file(path);
        if (binary.empty()) {
            return nullptr;
        }
        const auto *bytes = reinterpret_cast<const unsigned char *>(binary.data());
        const size_t size = binary.size();
        const cl_program program =
            driver_.clCreateProgramWithBinary_ptr(context_(), 1, &device_, &size, &bytes, nullptr, nullptr);
        return program && build(program, options) ? program : nullptr;
    }

    cl_program compile(const std::string &source, const std::string &options, const std::string &path) const {
        const char *text = source.c_str();
        const cl_program program = driver_.clCreateProgramWithSource_ptr(context_(), 1, &text, nullptr, nullptr);
        if (!build(program, options)) {
            throw Fault{"build-failed", log_of(program)};
        }
        save(program, path);
        return program;
    }

private:
    bool build(cl_program program, const std::string &options) const {
        return driver_.clBuildProgram_ptr(program, 1, &device_, options.c_str(), nullptr, nullptr) == CL_SUCCESS;
    }

    std::string log_of(cl_program program) const {
        size_t size = 0;
        clGetProgramBuildInfo(program, device_, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
        std::string log(size, '\0');
        clGetProgramBuildInfo(program, device_, CL_PROGRAM_BUILD_LOG, size, log.data(), nullptr);
        return log;
    }

    // A binary appears whole or not at all. If the disk is full, it is only built again next time.
    static void save(cl_program program, const std::string &path) {
        size_t size = 0;
        clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, nullptr);
        std::string binary(size, '\0');
        char *bytes = binary.data();
        const std::string draft = path + "." + std::to_string(getpid());
        if (clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof bytes, &bytes, nullptr) == CL_SUCCESS &&
            write_file(draft, binary)) {
            std::rename(draft.c_str(), path.c_str());
        }
        std::remove(draft.c_str());
    }

    const arm_compute::CLSymbols driver_;
    cl::Context context_;
    cl_device_id device_;
};

// Makes the folder of binaries, and removes the oldest beyond 1 GiB.
inline void trim_cache(const std::string &folder) {
    namespace fs = std::filesystem;
    std::error_code ignored;
    fs::create_directories(folder, ignored);
    std::multimap<fs::file_time_type, fs::path, std::greater<>> newest_first;
    for (const fs::path &path : fs::directory_iterator(folder, ignored)) {
        newest_first.emplace(fs::last_write_time(path, ignored), path);
    }
    uintmax_t bytes = 0;
    for (const auto &[time, path] : newest_first) {
        bytes += fs::file_size(path, ignored);
        if (bytes > uintmax_t{1} << 30) {
            fs::remove(path, ignored);
        }
    }
}

}  // namespace mlgo
