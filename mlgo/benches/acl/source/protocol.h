// A request is one line, `# verb key=value ...`, and a reply is one JSON object.
//
// The agent shares its input with the shell that started it. If it dies, the shell reads the next request,
// and the # makes that a comment.
#pragma once

#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace mlgo {

// Ends one request, and not the agent. `kind` is a status of a timing table.
struct Fault {
    std::string kind;
    std::string detail;
};

class Request {
public:
    explicit Request(const std::string &line) {
        std::istringstream words(line);
        std::string word;
        words >> word >> verb;
        while (words >> word) {
            const size_t equals = word.find('=');
            fields_[word.substr(0, equals)] = word.substr(equals + 1);
        }
    }

    bool has(const std::string &key) const { return fields_.count(key) > 0; }
    std::string word(const std::string &key) const { return has(key) ? fields_.at(key) : ""; }
    unsigned number(const std::string &key) const { return has(key) ? std::stoul(fields_.at(key)) : 0; }

    // Text travels as hexadecimal, so that it stays one word.
    std::string text(const std::string &key) const {
        const std::string digits = word(key);
        std::string decoded;
        for (size_t i = 0; i < digits.size(); i += 2) {
            decoded += static_cast<char>(std::stoi(digits.substr(i, 2), nullptr, 16));
        }
        return decoded;
    }

    std::string verb;

private:
    std::map<std::string, std::string> fields_;
};

class Json {
public:
    template <typename T> Json &add(const std::string &key, const T &value) {
        members_ += (members_.empty() ? "" : ",") + encode(key) + ":" + encode(value);
        return *this;
    }

    std::string str() const { return "{" + members_ + "}"; }

private:
    static std::string encode(double number) { return std::to_string(number); }
    static std::string encode(const Json &object) { return object.str(); }

    static std::string encode(const std::string &text) {
        std::string quoted = "\"";
        for (const unsigned char c : text) {
            if (c == '"' || c == '\\') {
                quoted += {'\\', static_cast<char>(c)};
            } else if (c == '\n') {
                quoted += "\\n";
            } else if (c >= ' ') {
                quoted += static_cast<char>(c);
            }
        }
        return quoted + "\"";
    }

    template <typename T> static std::string encode(const std::vector<T> &items) {
        std::string list;
        for (const T &item : items) {
            list += (list.empty() ? "" : ",") + encode(item);
        }
        return "[" + list + "]";
    }

    std::string members_;
};

}  // namespace mlgo
