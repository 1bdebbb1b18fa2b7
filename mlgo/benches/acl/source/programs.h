// Builds are the price of a cell. So each OpenCL program is built once, kept on disk, and built ahead of
// need on every core.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "builder.h"

namespace mlgo {

// FNV-1a. Unlike std::hash, it is the same in every run.
inline std::string digest(const std::string &text) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const unsigned char c : text) {
        hash = (hash ^ c) * 0x100000001b3;
    }
    return std::to_string(hash);
}

struct Program {
    std::string source_path;
    std::string options;
    std::string path;  // of its binary
    bool queued = false;
    std::once_flag claimed;  // by a builder, or by the agent if it gets there first
    cl_program handle = nullptr;
};

class Programs {
public:
    Programs(const cl::Context &context, const cl::Device &device, const std::string &cache,
             const std::string &scratch, unsigned builders)
        : compiler_(context, device), cache_(cache), scratch_(scratch) {
        identity_ = device.getInfo<CL_DEVICE_NAME>() + device.getInfo<CL_DEVICE_VERSION>() +
                    device.getInfo<CL_DRIVER_VERSION>();
        trim_cache(cache);
        for (unsigned i = 0; i < builders; ++i) {
            std::thread(&Programs::drive_a_builder, this).detach();
        }
    }

    // The name by which `find` takes a source. It is that of a file, which the builders read.
    const std::string &keep_source(const std::string &text) {
        const auto [place, is_new] = sources_.try_emplace(text);
        if (is_new) {
            place->second = digest(text);
            if (!write_file(scratch_ + "/" + place->second, text)) {
                sources_.erase(place);
                throw Fault{"run-failed", "cannot write to " + scratch_};
            }
        }
        return place->second;
    }

    Program &find(const std::string &source, const std::string &options, const std::string &kernel) {
        const std::string name = digest(identity_ + source + options_that_matter(options, kernel));
        const auto [place, is_new] = programs_.try_emplace(name);
        if (is_new) {
            place->second.source_path = scratch_ + "/" + source;
            place->second.options = options;
            place->second.path = cache_ + "/" + name;
        }
        return place->second;
    }

    cl_program built(Program &program) {
        std::call_once(program.claimed, [] {});  // waits for a builder that is at it
        if (!program.handle) {
            program.handle = compiler_.restore(program.path, program.options);
        }
        if (!program.handle) {
            program.handle = compiler_.compile(read_file(program.source_path), program.options, program.path);
        }
        return program.handle;
    }

    void build_ahead(Program &program) {
        const std::lock_guard lock(mutex_);
        if (!std::exchange(program.queued, true)) {
            queue_.push_back(&program);
            ++unfinished_;
            changed_.notify_all();
        }
    }

    void wait_until_idle() {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return unfinished_ == 0; });
    }

private:
    // Every float multiply is told RHS_HEIGHT, which varies with the shape, but only those on images read it.
    static std::string options_that_matter(std::string options, const std::string &kernel) {
        const size_t start = options.find("-DRHS_HEIGHT=");
        if (start != std::string::npos && kernel.find("_texture") == std::string::npos) {
            options.erase(start, options.find(' ', start) - start);
        }
        return options;
    }

    void drive_a_builder() {
        Builder builder;
        std::unique_lock lock(mutex_);
        while (true) {
            changed_.wait(lock, [&] { return !queue_.empty(); });
            Program &program = *queue_.front();
            queue_.pop_front();
            lock.unlock();
            std::call_once(program.claimed, [&] {
                if (access(program.path.c_str(), R_OK) != 0) {
                    builder.build(program.source_path, program.options, program.path);
                }
            });
            lock.lock();
            --unfinished_;
            changed_.notify_all();
        }
    }

    Compiler compiler_;
    std::string cache_, scratch_, identity_;
    std::unordered_map<std::string, std::string> sources_;
    std::map<std::string, Program> programs_;

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<Program *> queue_;
    int unfinished_ = 0;
};

}  // namespace mlgo
