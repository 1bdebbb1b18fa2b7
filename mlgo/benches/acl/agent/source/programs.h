// Builds are the price of a cell. So each OpenCL program is built once, kept on disk, and built ahead of
// need on every core.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <map>
#include <mutex>
#include <thread>

#include "arm_compute/core/CL/OpenCL.h"
#include "files.h"

namespace mlgo {

// FNV-1a. Unlike std::hash, it is the same in every run.
inline std::string digest(const std::string &text) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const unsigned char c : text) {
        hash = (hash ^ c) * 0x100000001b3;
    }
    return std::to_string(hash);
}

struct Source {
    std::string text;
    std::string digest;
};

struct Program {
    const Source *source = nullptr;
    std::string options;
    std::string path;  // of its binary
    std::once_flag built;
    cl_program handle = nullptr;  // stays null if the build fails
    std::string log;
};

class Programs {
public:
    // `driver` holds the driver's own functions, which ACL's calls no longer reach.
    Programs(const arm_compute::CLSymbols &driver, const cl::Context &context, const cl::Device &device,
             const std::string &folder)
        : driver_(driver), context_(context()), device_(device()), folder_(folder) {
        identity_ = device.getInfo<CL_DEVICE_NAME>() + device.getInfo<CL_DEVICE_VERSION>() +
                    device.getInfo<CL_DRIVER_VERSION>();
        trim_folder();
        for (unsigned i = 0; i < cores(); ++i) {
            std::thread(&Programs::work, this).detach();
        }
    }

    static unsigned cores() { return std::max(std::thread::hardware_concurrency(), 1u); }

    Program &find(const Source &source, const std::string &options, const std::string &kernel) {
        const std::string name = digest(identity_ + source.digest + options_that_matter(options, kernel));
        const auto [place, is_new] = programs_.try_emplace(name);
        if (is_new) {
            place->second.source = &source;
            place->second.options = options;
            place->second.path = folder_ + "/" + name;
        }
        return place->second;
    }

    // Returns once it is built, by this thread or another.
    void build(Program &program) {
        std::call_once(program.built, [&] {
            if (!restore(program) && compile(program)) {
                save(program);
            }
        });
    }

    void build_ahead(Program &program) {
        const std::lock_guard lock(mutex_);
        queue_.push_back(&program);
        ++unfinished_;
        changed_.notify_all();
    }

    void wait_until_idle() {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return unfinished_ == 0; });
    }

private:
    static constexpr uintmax_t most_bytes_on_disk = uintmax_t{1} << 30;

    // Every float multiply is told RHS_HEIGHT, which varies with the shape, but only those on images read it.
    static std::string options_that_matter(std::string options, const std::string &kernel) {
        const size_t start = options.find("-DRHS_HEIGHT=");
        if (start != std::string::npos && kernel.find("_texture") == std::string::npos) {
            options.erase(start, options.find(' ', start) - start);
        }
        return options;
    }

    void work() {
        std::unique_lock lock(mutex_);
        while (true) {
            changed_.wait(lock, [&] { return !queue_.empty(); });
            Program &program = *queue_.front();
            queue_.pop_front();
            lock.unlock();
            build(program);
            lock.lock();
            --unfinished_;
            changed_.notify_all();
        }
    }

    bool restore(Program &program) {
        const std::string binary = read_file(program.path);
        const auto *bytes = reinterpret_cast<const unsigned char *>(binary.data());
        const size_t size = binary.size();
        return size > 0 && finish(program, driver_.clCreateProgramWithBinary_ptr(context_, 1, &device_, &size,
                                                                                 &bytes, nullptr, nullptr));
    }

    bool compile(Program &program) {
        const char *text = program.source->text.c_str();
        return finish(program, driver_.clCreateProgramWithSource_ptr(context_, 1, &text, nullptr, nullptr));
    }

    bool finish(Program &program, cl_program handle) {
        if (!handle) {
            return false;
        }
        if (driver_.clBuildProgram_ptr(handle, 1, &device_, program.options.c_str(), nullptr, nullptr) ==
            CL_SUCCESS) {
            program.handle = handle;
            return true;
        }
        size_t size = 0;
        clGetProgramBuildInfo(handle, device_, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
        program.log.resize(size);
        clGetProgramBuildInfo(handle, device_, CL_PROGRAM_BUILD_LOG, size, program.log.data(), nullptr);
        clReleaseProgram(handle);
        return false;
    }

    // A binary appears whole or not at all. If the disk is full, it is only built again next time.
    void save(const Program &program) {
        size_t size = 0;
        clGetProgramInfo(program.handle, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, nullptr);
        std::string binary(size, '\0');
        char *bytes = binary.data();
        const std::string draft = program.path + "." + std::to_string(getpid());
        if (clGetProgramInfo(program.handle, CL_PROGRAM_BINARIES, sizeof bytes, &bytes, nullptr) == CL_SUCCESS &&
            write_file(draft, binary)) {
            std::rename(draft.c_str(), program.path.c_str());
        }
        std::remove(draft.c_str());
    }

    // The oldest binaries go first.
    void trim_folder() {
        namespace fs = std::filesystem;
        std::error_code ignored;
        fs::create_directories(folder_, ignored);
        std::multimap<fs::file_time_type, fs::path, std::greater<>> newest_first;
        for (const fs::path &path : fs::directory_iterator(folder_, ignored)) {
            newest_first.emplace(fs::last_write_time(path, ignored), path);
        }
        uintmax_t bytes = 0;
        for (const auto &[time, path] : newest_first) {
            bytes += fs::file_size(path, ignored);
            if (bytes > most_bytes_on_disk) {
                fs::remove(path, ignored);
            }
        }
    }

    const arm_compute::CLSymbols &driver_;
    cl_context context_;
    cl_device_id device_;
    std::string folder_;
    std::string identity_;
    std::map<std::string, Program> programs_;

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<Program *> queue_;
    int unfinished_ = 0;
};

}  // namespace mlgo
