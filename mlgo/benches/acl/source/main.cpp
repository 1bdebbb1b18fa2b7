// mlgo's agent. It stays running on a device, and times Arm Compute Library through its public API.
//
//     mlgo-agent CACHE BUILDERS TARGET SCRATCH MARK
//
// CACHE keeps built programs between runs, and BUILDERS is how many processes make them. TARGET is a GPU for
// ACL to assume, such as G710, or - for none. Each reply stands between two MARKs, apart from whatever ACL and
// the driver print.

#include <poll.h>

#include <iostream>

#include "agent.h"
#include "arm_compute/core/CL/CLHelpers.h"
#include "arm_compute/core/GPUTarget.h"
#include "arm_compute/core/Version.h"

namespace mlgo {

// mlgo knows these exit codes.
enum Exit { usage = 2, no_library = 3, no_device = 4 };

GPUTarget target_named(const std::string &name) {
    static const std::map<std::string, GPUTarget> families = {
        {"MIDGARD", GPUTarget::MIDGARD}, {"BIFROST", GPUTarget::BIFROST}, {"VALHALL", GPUTarget::VALHALL}};
    return families.count(name) ? families.at(name) : get_target_from_name("Mali-" + name);
}

// A release build of ACL does not check this before it takes the first device of the first platform.
bool has_device() {
    cl_platform_id platform = nullptr;
    cl_device_id device = nullptr;
    return clGetPlatformIDs(1, &platform, nullptr) == CL_SUCCESS && platform &&
           clGetDeviceIDs(platform, CL_DEVICE_TYPE_DEFAULT, 1, &device, nullptr) == CL_SUCCESS;
}

// Returns what mlgo must know of the device.
Json start_acl(CLGEMMHeuristicsHandle &heuristics, const std::string &target) {
    CLScheduler &scheduler = CLScheduler::get();
    scheduler.default_init(nullptr, &heuristics);
    const std::string looked_up = string_from_target(scheduler.target());
    if (target != "-") {
        scheduler.set_target(target_named(target));  // after default_init, which would undo it
    }
    const cl::Device &device = CLKernelLibrary::get().get_device();
    scheduler.set_queue(cl::CommandQueue(scheduler.context(), device, CL_QUEUE_PROFILING_ENABLE));
    return Json()
        .add("version", std::string(MLGO_AGENT_VERSION))
        .add("build", build_information())
        .add("device", device.getInfo<CL_DEVICE_NAME>())
        .add("driver", device.getInfo<CL_DEVICE_VERSION>() + ", " + device.getInfo<CL_DRIVER_VERSION>())
        .add("looked_up", looked_up)
        .add("target", string_from_target(scheduler.target()))
        .add("cpu", device.getInfo<CL_DEVICE_TYPE>() & CL_DEVICE_TYPE_CPU)
        .add("half", fp16_supported(device))
        .add("images", image2d_from_buffer_supported(device));
}

double resident_bytes() {
    double pages = 0, resident = 0;
    std::ifstream("/proc/self/statm") >> pages >> resident;
    return resident * sysconf(_SC_PAGESIZE);
}

// However the link ends, and whatever the agent is doing, nothing is left running on the device.
void exit_on_hangup() {
    pollfd input = {STDIN_FILENO, POLLRDHUP, 0};
    while (poll(&input, 1, -1) <= 0) {
    }
    _exit(0);
}

}  // namespace mlgo

int main(int count, char **arguments) {
    using namespace mlgo;
    std::thread(exit_on_hangup).detach();
    if (count == 2 && arguments[1] == std::string(Builder::flag)) {
        CLScheduler::get().default_init();
        serve_builds(Compiler(CLScheduler::get().context(), CLKernelLibrary::get().get_device()));
        _exit(0);
    }
    if (count != 6) {
        std::cerr << "mlgo starts this program itself: mlgo tune MODEL --acl FOLDER\n";
        _exit(usage);
    }
    const std::string cache = arguments[1], target = arguments[3], scratch = arguments[4], mark = arguments[5];
    const auto reply = [&](Json json) {
        std::cout << mark + ":" + json.add("memory", resident_bytes()).str() + mark + " 0\n" << std::flush;
    };
    if (!opencl_is_available()) {
        _exit(no_library);
    }
    if (!has_device()) {
        _exit(no_device);
    }
    CLGEMMHeuristicsHandle heuristics;
    const Json greeting = start_acl(heuristics, target);
    Programs programs(CLScheduler::get().context(), CLKernelLibrary::get().get_device(), cache, scratch,
                      std::stoi(arguments[2]));
    Agent agent(heuristics, programs, scratch);
    reply(greeting);

    for (std::string line; std::getline(std::cin, line);) {
        const Request request(line);
        if (request.verb == "quit") {
            break;
        }
        alarm(request.number("limit_s"));  // its signal ends a process that hangs
        const Json answer = agent.answer(request);
        alarm(0);
        reply(answer);
    }
    _exit(0);  // builds may still be running, so nothing is destroyed
}
