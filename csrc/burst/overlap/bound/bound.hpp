#pragma once

#include "burst/overlap/passes.hpp"
#include "common/interrupt.hpp"

namespace shardwright::burst {

/// No placement within the ceilings is faster, on any ranks for which the tables' costs hold.
/// No `Route` may cost less than an earlier one. `known` is the time of one, and the bound is at
/// most that.
Seconds bound_step(const Step& step, Ceilings ceilings, Seconds known, Interrupt interrupt);

}  // namespace shardwright::burst
