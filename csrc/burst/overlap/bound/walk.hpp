#pragma once

#include "burst/overlap/bound/chain.hpp"

namespace shardwright::burst {

/// Adds the reductions and the update to a chain's passes. Tasks either stay in one group, and
/// queue for its link and its optimizer, or pay for a move. The result is at most `known`.
Seconds walk(const RelaxedChain& chain, Seconds known, Work& work);

}  // namespace shardwright::burst
