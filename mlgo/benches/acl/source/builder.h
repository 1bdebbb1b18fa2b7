// A child process that compiles programs to disk. Threads would not do: a driver may build one at a time.
#pragma once

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <iostream>

#include "compiler.h"

namespace mlgo {

// The child's side: three lines in for each program, and one byte out. The agent repeats a build that fails.
inline void serve_builds(const Compiler &compiler) {
    std::string source_path, options, path;
    while (std::getline(std::cin, source_path) && std::getline(std::cin, options) && std::getline(std::cin, path)) {
        try {
            clReleaseProgram(compiler.compile(read_file(source_path), options, path));
        } catch (const Fault &) {
        }
        send(STDIN_FILENO, ".", 1, MSG_NOSIGNAL);
    }
}

class Builder {
public:
    static constexpr const char *flag = "--build";

    void build(const std::string &source_path, const std::string &options, const std::string &path) {
        if (!child_) {
            start();
        }
        const std::string order = source_path + "\n" + options + "\n" + path + "\n";
        char done = 0;
        send(socket_, order.data(), order.size(), MSG_NOSIGNAL);
        if (recv(socket_, &done, 1, 0) != 1 || ++builds_ == builds_per_child) {
            stop();
        }
    }

private:
    static constexpr int builds_per_child = 50;  // a driver keeps the memory that its builds took

    void start() {
        int ends[2] = {-1, -1};
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
        child_ = fork();
        if (child_ == 0) {
            const int nowhere = open("/dev/null", O_WRONLY);
            dup2(ends[1], STDIN_FILENO);
            dup2(nowhere, STDOUT_FILENO);
            dup2(nowhere, STDERR_FILENO);
            execl("/proc/self/exe", "mlgo-builder", flag, nullptr);
            _exit(1);
        }
        close(ends[1]);
        socket_ = ends[0];
    }

    // The child ends when its input does, as it does if the agent dies.
    void stop() {
        close(socket_);
        if (child_ > 0) {
            waitpid(child_, nullptr, 0);
        }
        child_ = 0;
        builds_ = 0;
    }

    pid_t child_ = 0;
    int socket_ = -1;
    int builds_ = 0;
};

}  // namespace mlgo
