#pragma once

#include <sstream>
#include <stdexcept>

namespace shardwright {

/// An input array breaks a rule. Python sees it as `ArrayError`.
struct InvalidArray : std::invalid_argument {
    using std::invalid_argument::invalid_argument;
};

/// Throws InvalidArray with the parts joined as its message.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(Parts... parts) {
    std::ostringstream message;
    (message << ... << parts);
    throw InvalidArray(message.str());
}

}  // namespace shardwright
