#pragma once

#include <span>

#include "pipeline/step/memory.hpp"

namespace shardwright::pipeline {

/// How many settings one replay takes.
inline constexpr std::size_t lanes = 16;

/// Runs one schedule for up to `lanes` settings at once, one in each vector lane. Streams run in
/// order, so one pass over its program gives the times that the engine gives for `lower`'s graph.
/// A blocking send holds up the sender's next pass.
void replay(const Outline& outline, bool blocking_sends, std::span<Stages> settings,
            std::span<Measures> results);

}  // namespace shardwright::pipeline
