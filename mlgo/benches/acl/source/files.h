#pragma once

#include <fstream>
#include <sstream>
#include <string>

namespace mlgo {

// Empty if there is no such file.
inline std::string read_file(const std::string &path) {
    std::ostringstream content;
    content << std::ifstream(path, std::ios::binary).rdbuf();
    return content.str();
}

inline bool write_file(const std::string &path, const std::string &content) {
    std::ofstream file(path, std::ios::binary);
    file << content;
    file.close();
    return file.good();
}

}  // namespace mlgo
