// Answers requests. None depends on an earlier one, so a restart loses nothing.
#pragma once

#include "arm_compute/runtime/CL/CLGEMMHeuristicsHandle.h"
#include "arm_compute/runtime/CL/CLScheduler.h"
#include "arm_compute/runtime/CL/CLTuner.h"
#include "gemm.h"
#include "layers.h"
#include "tap.h"

namespace mlgo {

class Agent {
public:
    // `heuristics` is the handle that ACL's scheduler was given.
    Agent(CLGEMMHeuristicsHandle &heuristics, Programs &programs, const std::string &scratch)
        : heuristics_(heuristics), programs_(programs), scratch_(scratch), tap_(programs) {}

    Json answer(const Request &request) {
        try {
            if (request.verb == "wait") {
                programs_.wait_until_idle();
                return Json();
            }
            return request.verb == "time" ? time(request) : plan(request);
        } catch (const Fault &fault) {
            return failure(fault);
        } catch (const cl::Error &error) {
            return failure({"run-failed", std::string(error.what()) + " gave " + std::to_string(error.err())});
        } catch (const std::exception &error) {
            return failure({"run-failed", error.what()});
        }
    }

private:
    static constexpr size_t fewest_samples = 3, most_samples = 5;
    static constexpr double enough_us = 5000;  // of samples; longer runs scatter less

    // The kernels that ACL would make for a job. `build` also starts their builds.
    Json plan(const Request &request) {
        Job job;
        configure(job, request, /*dry_run=*/true);
        if (request.verb == "build") {
            for (const Kernel &kernel : tap_.made()) {
                programs_.build_ahead(*kernel.program);
            }
        }
        return Json().add("kernels", describe(tap_.made()));
    }

    // Work-group sizes come from the request's table, and ACL's tuner adds those that it lacks.
    Json time(const Request &request) {
        Job job;
        configure(job, request, /*dry_run=*/false);
        allocate_and_fill(job);

        CLTuner tuner;
        tuner.set_tuner_mode(CLTunerMode::RAPID);
        const std::string table = scratch_ + "/work_groups.csv";
        write_file(table, request.text("work_groups"));
        tuner.load_from_file(table);

        std::vector<double> samples;
        if (request.has("cutoff_us")) {  // a clear loser is not worth tuning
            run(job);
            const double untuned_us = run(job);
            if (untuned_us > request.number("cutoff_us")) {
                samples = {untuned_us};
            }
        }
        if (samples.empty()) {
            samples = tuned_samples(job, tuner);
        }
        if (request.word("job") == "gemm") {
            check_product(job, request);
        }
        tuner.save_to_file(table);
        return Json()
            .add("kernels", describe(ran_))
            .add("samples_us", samples)
            .add("work_groups", read_file(table));
    }

    void configure(Job &job, const Request &request, bool dry_run) {
        static const std::map<std::string, void (*)(Job &, const Request &)> kinds = {
            {"gemm", configure_gemm},
            {"conv", configure_conv},
            {"depthwise", configure_depthwise},
            {"transposed_conv", configure_transposed_conv},
            {"dense", configure_dense},
        };
        CLScheduler::get().set_tuner(nullptr);
        tap_.reset(dry_run);
        load_heuristics(request.text("file"));
        kinds.at(request.word("job"))(job, request);
    }

    // A path that does not open leaves ACL with no file.
    void load_heuristics(const std::string &text) {
        const std::string path = scratch_ + "/heuristics.mlgo";
        if (text.empty()) {
            heuristics_.reload_from_file("");
        } else if (!write_file(path, text) || !heuristics_.reload_from_file(path)) {
            throw Fault{"run-failed", "ACL did not load " + path};
        }
    }

    std::vector<double> tuned_samples(Job &job, CLTuner &tuner) {
        CLScheduler::get().set_tuner(&tuner);
        run(job);  // packs the weights, tunes and warms up
        std::vector<double> samples;
        double total_us = 0;
        while (samples.size() < (total_us < enough_us ? most_samples : fewest_samples)) {
            total_us += samples.emplace_back(run(job));
        }
        return samples;
    }

    // The device's time in the kernels of one run.
    double run(Job &job) {
        job.function->run();
        CLScheduler::get().sync();
        cl_ulong nanoseconds = 0;
        ran_.clear();
        for (const Launch &launch : tap_.take_launches()) {
            nanoseconds += launch.event.getProfilingInfo<CL_PROFILING_COMMAND_END>() -
                           launch.event.getProfilingInfo<CL_PROFILING_COMMAND_START>();
            ran_.push_back(launch.kernel);
        }
        return nanoseconds / 1e3;
    }

    static std::vector<Json> describe(const std::vector<Kernel> &kernels) {
        std::vector<Json> described;
        for (const Kernel &kernel : kernels) {
            described.push_back(Json().add("name", kernel.name).add("options", kernel.options));
        }
        return described;
    }

    static Json failure(const Fault &fault) {
        return Json().add("fault", fault.kind).add("detail", fault.detail.substr(0, 2000));
    }

    CLGEMMHeuristicsHandle &heuristics_;
    Programs &programs_;
    std::string scratch_;
    Tap tap_;
    std::vector<Kernel> ran_;  // in the last run
};

}  // namespace mlgo
